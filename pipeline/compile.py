"""Export, calibrate, verify and report, in one step."""

import logging
import tempfile
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from siamedge.benchmarks.bench import BenchmarkResult, bench
from siamedge.benchmarks.regression.result import VerificationResult, merge_verifications
from siamedge.benchmarks.regression.variant_checks import (
    count_steps,
    create_parallel_selector,
    select_unseen,
    track_reference,
    verify_variant,
)
from siamedge.calibration.budget import compute_default_minutes, get_min_steps
from siamedge.calibration.calibrate import calibrate, validate_targets
from siamedge.data.datasets import Data, list_data_paths, read_sequences
from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation import cost, gate, variants
from siamedge.evaluation.comparison import PASSES_PER_STEP
from siamedge.evaluation.holdout import split_holdout
from siamedge.evaluation.independence import group_by_fingerprint
from siamedge.export.exporter import export
from siamedge.export.frontends.sources import load_export_source
from siamedge.export.staging import stage_bundle
from siamedge.export.writer import BundleWriter
from siamedge.models.spec import resolve_spec
from siamedge.pipeline.report.page import render_report
from siamedge.runtime import defaults
from siamedge.runtime.bundle.manifest import Verdict
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.bundle.settings import FrozenModel
from siamedge.runtime.files import write_text
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.io.overwrite import check_outputs
from siamedge.runtime.options import RunOptions

log = logging.getLogger("siamedge")

VERIFICATION_TIME_FRACTION = 0.4
TIMED_SEQUENCE_COUNT = 3


class CompileResult(FrozenModel):
    """The paths that `compile_bundle` wrote, and its measurements."""

    bundle: str
    report: str
    verdict: Verdict
    """The worst verdict among the FP32 tracker and the variants that `auto` may select."""
    auto: str
    """The variant that `auto` selects on this machine."""
    verifications: list[VerificationResult]
    benchmark: BenchmarkResult


def compile_bundle(
    source: Any,
    data: Data,
    output: str | Path,
    targets: Iterable[str] = defaults.CALIBRATION_TARGETS,
    *,
    verify_data: Data | None = None,
    box: Iterable[float] | None = None,
    max_drop: float = gate.DEFAULT_MAX_DROP,
    max_minutes: float | None = None,
    adaptive: bool = True,
    compress: bool = False,
    allow_untrained: bool = False,
    report: str | Path | None = None,
    cache_dir: str | Path | None = None,
    **source_options: Any,
) -> CompileResult:
    """Export `source`, calibrate and verify the bundle, and write an HTML report. `output` is replaced atomically.

    Args:
        source: Anything that `export` accepts.
        data: The calibration sequences or video.
        output: The bundle directory.
        targets: The backends to calibrate for.
        verify_data: The verification sequences. By default they are held out from `data`.
        box: The first box, when `data` is one video.
        max_drop: The maximum paired AUC drop.
        max_minutes: The nominal calibration time of each target. Verification adds 40% of it.
        adaptive: Whether to export smaller search graphs and tune an adaptive policy.
        compress: As for `calibrate`.
        allow_untrained: As for `export`.
        report: The report's path. By default `<output>.report.html`.
        cache_dir: The cache directory.
        **source_options: The options of `export` that describe `source`, such as `spec`.

    Returns:
        The verdict and the measurements. The verdict is a regression if the FP32 tracker does not track.

    Raises:
        InputError: An argument is invalid, or an output would replace an input.
        ExportError: `source` cannot be exported.
    """
    targets, output, options = validate_targets(targets), Path(output), RunOptions(cache_dir=cache_dir)
    gate.check_budget(max_drop, max_minutes)
    report = Path(report) if report else defaults.get_report_path(output)
    to_calibrate, to_verify, data_paths = _read_data(data, verify_data, box)
    inputs = [source, resolve_spec(source_options.get("spec")), source_options.get("head"), *data_paths]
    check_outputs([report], inputs, output_directories=[output])

    with stage_bundle(output) as directory, tempfile.TemporaryDirectory(dir=directory.parent) as work_directory:
        path, export_source = Path(work_directory) / "bundle", load_export_source(source, **source_options)
        export(export_source, path, adaptive=adaptive, allow_untrained=allow_untrained)
        bundle = calibrate(
            path,
            to_calibrate,
            targets,
            max_drop=max_drop,
            max_minutes=max_minutes,
            adaptive=adaptive,
            compress=compress,
            cache_dir=cache_dir,
        )
        verifications = _verify_variants(bundle, options, to_verify, max_drop, max_minutes)
        bundle = _record_verdicts(bundle, verifications, directory)
        selector = VariantSelector(bundle, options)
        decisive, auto = _select_decisive(selector, verifications), str(selector.find_best_variant())
        log.info("Timing the variants")
        timed_sequences = to_verify[:TIMED_SEQUENCE_COUNT]
        benchmark = bench(bundle, timed_sequences, options, model=export_source.model, seconds=1, details=False)
        page = render_report(bundle.manifest, verifications, decisive, auto, benchmark, to_verify)
    write_text(report, page)
    return CompileResult(
        bundle=str(output),
        report=str(report),
        verdict=decisive.verdict,
        auto=auto,
        verifications=verifications,
        benchmark=benchmark,
    )


def _read_data(
    data: Data, verify_data: Data | None, box: Iterable[float] | None
) -> tuple[list[TrackingSequence], list[TrackingSequence], list[str | Path]]:
    """Return the calibration sequences, the verification sequences, and the paths that they are read from."""
    sequences = read_sequences(data, box, split="train")
    paths = list(list_data_paths(data, sequences))
    if not verify_data:
        return *split_holdout(sequences, "verification"), paths
    to_verify = read_sequences(verify_data)
    return sequences, to_verify, [*paths, *list_data_paths(verify_data, to_verify)]


def _verify_variants(
    bundle: Bundle, options: RunOptions, sequences: list[TrackingSequence], max_drop: float, max_minutes: float | None
) -> list[VerificationResult]:
    """Verify each calibrated variant that this machine can run, and then the FP32 tracker."""
    available = VariantSelector(bundle, options).list_available_variants()
    cases = [(record.choice, record.adaptive) for record in bundle.manifest.measurements if record.choice in available]
    sequences = select_unseen(bundle, sequences) or sequences
    minutes = VERIFICATION_TIME_FRACTION * (max_minutes or compute_default_minutes(bundle))
    variant_seconds = PASSES_PER_STEP * sum(cost.estimate_frame_seconds(bundle, key.precision) for key, _ in cases)
    step_count = max(count_steps(bundle, minutes, variant_seconds), get_min_steps(len(group_by_fingerprint(sequences))))
    rule, verifications = track_reference(bundle, options, sequences, step_count), []
    for variant_key, adaptive in (*cases, (variants.REFERENCE_VARIANT, False)):
        selector = create_parallel_selector(bundle, replace(options, adaptive=adaptive), variant_key)
        with closing(selector.load_best_network(concurrent=True)) as network:
            budget = max_drop * (gate.ADAPTIVE_FACTOR if adaptive else 1)
            verifications.append(verify_variant(selector, network, rule, budget))
    return verifications


def _select_decisive(selector: VariantSelector, verifications: list[VerificationResult]) -> VerificationResult:
    """Return the first result with the worst verdict among the candidates of `auto`, regardless of their speed."""
    candidates = (*selector.list_candidates(), variants.REFERENCE_VARIANT)
    return merge_verifications([item for item in verifications if not item.adaptive and item.choice in candidates])


def _record_verdicts(bundle: Bundle, verifications: list[VerificationResult], directory: Path) -> Bundle:
    """Copy `bundle` to `directory`. A pass or regression on unseen video replaces the verdict of calibration."""
    records = {(record.choice, record.adaptive): record for record in bundle.manifest.measurements}
    for result in verifications:
        key = (result.choice, result.adaptive)
        if result.verdict != "undecided" and key in records:
            records[key] = result.comparison.to_accuracy_record(
                result.choice, result.hardware, result.max_drop, result.verdict, adaptive=result.adaptive
            )
    return BundleWriter(directory, bundle).update(measurements=list(records.values()))
