"""Tuning a bundle's tracking settings, with a test of the gain on held-out videos."""

import logging
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from siamedge.data.datasets import Data, list_data_paths, read_sequences
from siamedge.evaluation import gate
from siamedge.evaluation.variants import choose_reference, create_selector
from siamedge.export.staging import list_owned_files, stage_bundle
from siamedge.export.writer import BundleWriter
from siamedge.pipeline.tuning.search import Trial, get_tunable_values, revert_minor_changes, search_settings
from siamedge.pipeline.tuning.segment_set import split_segments
from siamedge.runtime import defaults
from siamedge.runtime.bundle.manifest import Manifest, VariantKey
from siamedge.runtime.bundle.overrides import list_overridable_keys, override_settings
from siamedge.runtime.bundle.reader import Bundle, open_bundle
from siamedge.runtime.bundle.settings import FrozenModel
from siamedge.runtime.errors import InputError
from siamedge.runtime.inference.network import LoadedNetwork, create_bundle_decoder
from siamedge.runtime.io.overwrite import check_outputs
from siamedge.runtime.options import RunOptions

log = logging.getLogger("siamedge")

# The manifest fields that stay valid under other tracking settings. Everything else that calibration adds does not.
SETTINGS_INDEPENDENT_FIELDS = ("format", "model", "stages", "tools", "files", "calibrated_on")


class HeldOutScore(FrozenModel):
    """The success AUC of one held-out video, with the original and with the best settings."""

    name: str
    original_auc: float
    tuned_auc: float


class TuningResult(FrozenModel):
    """The outcome of `tune`. `output` is the new bundle, or None if the gain was not significant."""

    original: Trial
    best: Trial
    """The candidate, with its AUC on the search videos, which overstates its gain. `original` if there is none."""
    trials: list[Trial]
    search_sequences: list[str]
    held_out: list[HeldOutScore]
    gain: gate.ConfidenceInterval | None
    """The paired AUC gain on the held-out videos. None if there was no candidate."""
    reason: str
    output: str | None


def tune(
    bundle: Bundle | str | Path,
    data: Data,
    output: str | Path,
    options: RunOptions | None = None,
    *,
    trials: int = defaults.TUNING_TRIALS,
    frames: int = defaults.TUNING_FRAMES,
    min_gain: float = defaults.TUNING_MIN_GAIN,
    seed: int = 0,
) -> TuningResult:
    """Search the tracking settings on a third of the videos, and write a bundle if they gain on the others.

    The new bundle has only the float graphs, because INT8 variants, verdicts, adaptive policies and confidence
    weights were fitted to the original settings. `calibrate` adds them again.

    Args:
        bundle: The bundle, or its path. It is not modified.
        data: At least six annotated videos. Of a dataset's root, only the training split is used.
        output: The bundle directory to write.
        options: The engine to track with. By default it is the FP32 reference.
        trials: The number of settings to evaluate, including the original ones.
        frames: The approximate number of frames that each trial tracks.
        min_gain: The smallest mean AUC gain on the held-out videos for which `output` is written. The gain's
            one-sided 95% lower bound must also be above 0.
        seed: The seed of the search.

    Raises:
        InputError: If an argument is invalid, `data` has too few videos, or `output` would replace an input.
        BundleError: If `bundle` is damaged, or `output` exists and is not a bundle.
        EngineError: If the requested variant cannot run.
    """
    bundle, options = open_bundle(bundle), options or RunOptions()
    _check_arguments(options, trials, frames, min_gain, seed)
    initial = get_tunable_values(bundle.manifest.tracking, list_overridable_keys(bundle))
    sequences = read_sequences(data, split="train")
    if Path(output).resolve() == bundle.path.resolve():
        raise InputError(f"`output` is the bundle {bundle.path} itself. Choose another path.")
    check_outputs([], [bundle.path, *list_data_paths(data, sequences)], output_directories=[output])
    list_owned_files(Path(output))
    search_set, held_out_set = split_segments(sequences, frames)
    log.info("Searching on %d frames of %d videos", search_set.step_count, len(search_set.videos))

    with closing(_load_network(bundle, options)) as network:

        def apply_settings(values: dict[str, float]) -> LoadedNetwork:
            return replace(network, decoder=create_bundle_decoder(override_settings(bundle, values)))

        def measure_auc(values: dict[str, float]) -> float:
            return float(np.mean(search_set.measure_aucs(apply_settings(values))))

        history = search_settings(measure_auc, initial, trials, seed)
        best, held_out = revert_minor_changes(measure_auc, history, min_gain), []
        if best is not history[0]:
            log.info("Testing on %d frames of %d held-out videos", held_out_set.step_count, len(held_out_set.videos))
            aucs = (held_out_set.measure_aucs(apply_settings(values)) for values in (initial, best.settings))
            held_out = [
                HeldOutScore(name=video.sequences[0].name, original_auc=original_auc, tuned_auc=tuned_auc)
                for video, original_auc, tuned_auc in zip(held_out_set.videos, *aucs, strict=True)
            ]
    gain = gate.compute_interval([score.tuned_auc - score.original_auc for score in held_out])
    is_significant, reason = check_gain(gain, min_gain)
    if is_significant:
        _write_bundle(override_settings(bundle, best.settings), Path(output), set(best.settings))
    return TuningResult(
        original=history[0],
        best=best,
        trials=history,
        search_sequences=[sequence.name for sequence in search_set.segments],
        held_out=held_out,
        gain=gain,
        reason=reason,
        output=str(output) if is_significant else None,
    )


def check_gain(gain: gate.ConfidenceInterval | None, min_gain: float) -> tuple[bool, str]:
    """Return whether the held-out `gain` justifies a new bundle, and the reason."""
    if gain is None:
        return False, f"No trial beat the original settings by {min_gain:g} on the search videos"
    subject = f"The AUC gain of {gain} on {gain.sequences} held-out videos"
    if gain.low is None or gain.low <= 0:
        return False, f"{subject} is not significantly above 0; more videos would narrow its interval"
    if gain.mean < min_gain:
        return False, f"{subject} is under the minimum of {min_gain:g}"
    return True, f"{subject} is significant"


def _check_arguments(options: RunOptions, trials: int, frames: int, min_gain: float, seed: int) -> None:
    if options.adaptive:
        raise InputError("adaptive=True cannot be tuned, because the policy is fitted to the original settings.")
    for name, value, minimum in (("trials", trials, 2), ("frames", frames, gate.MIN_STEPS)):
        if value < minimum:
            raise InputError(f"`{name}` is {value}. Give at least {minimum}.")
    if not 0 <= min_gain < 1:
        raise InputError(f"`min_gain` is {min_gain}. Give an AUC gain from 0 to 1, such as 0.01.")
    if not 0 <= seed < 2**32:
        raise InputError(f"`seed` is {seed}. Give an integer from 0 to {2**32 - 1}.")


def _load_network(bundle: Bundle, options: RunOptions) -> LoadedNetwork:
    """Load the variant that `options` name. `auto` means the FP32 reference, so that no timing affects the result."""
    variant_key = VariantKey.model_validate(
        {
            "backend": choose_reference(bundle, options).backend if options.backend == "auto" else options.backend,
            "precision": "fp32" if options.precision == "auto" else options.precision,
            "compressed": bool(options.compressed),
        }
    )
    return create_selector(bundle, options, variant_key).load_best_network()


def _write_bundle(bundle: Bundle, output: Path, tuned_keys: set[str]) -> None:
    manifest = bundle.manifest
    default_settings = tuple(key for key in manifest.model.default_settings if key not in tuned_keys)
    cleared_fields = {
        name: field.get_default(call_default_factory=True)
        for name, field in Manifest.model_fields.items()
        if name not in SETTINGS_INDEPENDENT_FIELDS
    }
    changes = {
        "tracking": manifest.tracking,
        "model": manifest.model.model_copy(update={"default_settings": default_settings}),
        "graphs": [graph for graph in manifest.graphs if graph.precision != "int8" and not graph.compressed],
    }
    with stage_bundle(output) as directory:
        BundleWriter(directory, bundle).update(**cleared_fields | changes)
