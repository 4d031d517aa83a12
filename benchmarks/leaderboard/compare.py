"""Scoring bundles, other trackers' result files and KCF on one dataset."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from siamedge.benchmarks.evaluate import evaluate
from siamedge.benchmarks.external import evaluate_results, evaluate_tracker
from siamedge.benchmarks.leaderboard import sources
from siamedge.benchmarks.leaderboard.kcf import KCF_HINT, KCF_NAME, KcfTracker, has_kcf
from siamedge.benchmarks.leaderboard.result import Leaderboard, LeaderboardEntry, rank_entries
from siamedge.data.datasets import Data, list_data_paths
from siamedge.evaluation.protocols.result import read_evaluation_data
from siamedge.runtime import defaults
from siamedge.runtime.bundle.overrides import override_settings
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.errors import InputError
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.io.overwrite import check_outputs
from siamedge.runtime.options import RunOptions

log = logging.getLogger("siamedge")


def compare_trackers(
    trackers: Iterable[sources.TrackerSource],
    data: Data,
    options: RunOptions | None = None,
    *,
    names: Sequence[str] = (),
    kcf: bool | None = None,
    output: str | Path | None = None,
    resets: bool = True,
    recover: bool = False,
    eao_range: tuple[int, int] | None = None,
    jobs: int = defaults.EVALUATION_JOBS,
    scheduler: str | None = None,
    settings: Mapping[str, Any] | None = None,
    format: str | None = None,
    track: int | None = None,
    allow_partial: bool = False,
) -> Leaderboard:
    """Score several trackers on the same sequences. The other arguments are those of `evaluate`, for every bundle.

    Args:
        trackers: Bundles, and directories of other trackers' result files.
        data: A dataset directory, a video, or sequences.
        options: The variant to run of each bundle, and how.
        names: One name for each of `trackers`. By default they are derived from the paths.
        kcf: Whether to add OpenCV's KCF. By default it is added if this OpenCV has it.
        output: The directory that gets a subdirectory of result files for each tracker that is run.
        allow_partial: Whether to return totals over the sequences that all trackers have, if some lack others.

    Raises:
        InputError: If an argument is invalid, `output` would replace an input, or a sequence is invalid or has no
            result file and `allow_partial` is False.
        BundleError: If a bundle is missing or damaged.
        EngineError: If the requested variant of a bundle cannot run.
    """
    options = options or RunOptions()
    data_name = Path(data).resolve().stem if isinstance(data, str | Path) else None
    named_sources = sources.open_sources(trackers, names, data_name)
    bundles = {
        name: _prepare_bundle(name, source, settings, options)
        for name, source in named_sources.items()
        if isinstance(source, Bundle)
    }
    if settings and not bundles:
        raise InputError("`settings` changes how a bundle tracks, but there are only result directories. Omit it.")
    includes_kcf = _should_include_kcf(kcf, list(named_sources))
    directories = {
        name: Path(output, sources.get_directory_name(name)) if output else None
        for name in [*bundles, *[KCF_NAME] * includes_kcf]
    }
    dataset, input_paths = (
        read_evaluation_data(data, eao_range, format, track),
        list(map(sources.get_source_path, named_sources.values())),
    )
    _check_directories(list(filter(None, directories.values())), input_paths)
    check_outputs(
        [], [*input_paths, *list_data_paths(data, dataset.sequences)], output_directories=directories.values()
    )

    arguments: dict[str, Any] = {"resets": resets, "eao_range": eao_range, "allow_partial": True}
    entries = []
    for name, source in named_sources.items():  # These come first, because they fail fastest.
        if isinstance(source, Path):
            result = evaluate_results(source, dataset, name=name, **arguments)
            entries.append(LeaderboardEntry(name=name, kind="results", result=result))
    for name, bundle in bundles.items():
        log.info("Evaluating %s", name)
        run_arguments: dict[str, Any] = {"recover": recover, "jobs": jobs, "scheduler": scheduler}
        result = evaluate(bundle, dataset, options, output=directories[name], **run_arguments, **arguments)
        entries.append(LeaderboardEntry(name=name, kind="bundle", result=result))
    if includes_kcf:
        log.info("Evaluating %s", KCF_NAME)
        result = evaluate_tracker(KcfTracker, dataset, name=KCF_NAME, output=directories[KCF_NAME], **arguments)
        entries.append(LeaderboardEntry(name=KCF_NAME, kind="kcf", result=result))
    leaderboard = rank_entries(entries, eao_range, settings)
    if leaderboard.partial and not allow_partial:
        raise InputError(f"{leaderboard.errors[0]} Set allow_partial=True to compare the trackers on the rest.")
    return leaderboard


def _prepare_bundle(name: str, bundle: Bundle, settings: Mapping[str, Any] | None, options: RunOptions) -> Bundle:
    """Apply `settings` and check `options` now, so that the last bundle cannot fail after hours of the others."""
    try:
        bundle = override_settings(bundle, settings)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    VariantSelector(bundle, options).list_candidates()
    return bundle


def _should_include_kcf(kcf: bool | None, names: list[str]) -> bool:
    if kcf:
        if not has_kcf():
            raise InputError(f"kcf=True cannot be met, because this OpenCV has no KCF. {KCF_HINT}")
        sources.check_names([*names, KCF_NAME])
    if kcf is not None:
        return kcf
    if KCF_NAME.casefold() in map(str.casefold, names):
        return False
    if not has_kcf():
        log.info("This OpenCV has no KCF, so the table has no row for it. %s", KCF_HINT)
    return has_kcf()


def _check_directories(output_directories: list[Path], input_paths: list[Path]) -> None:
    for directory in output_directories:
        for path in input_paths:
            if directory.resolve().is_relative_to(path.resolve()):
                raise InputError(
                    f"The result files in {directory} would change the input {path}. Choose another `output`."
                )
