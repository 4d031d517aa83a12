"""The data that all targets of a calibration share."""

import logging
from dataclasses import dataclass, replace

from siamedge.calibration.holdout import HoldoutValidator, subsample_sequences
from siamedge.calibration.samples import CalibrationSample, collect_samples, limit_sequences
from siamedge.data.labeling import label_start_boxes, propose_other_targets
from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation.acceptance import create_rule
from siamedge.evaluation.comparison import compute_reference_tracks
from siamedge.evaluation.holdout import split_holdout
from siamedge.evaluation.segments import plan_segments
from siamedge.evaluation.variants import REFERENCE_VARIANT, choose_thread_count
from siamedge.runtime.bundle.manifest import WorkBudget
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.engines import Engine, EngineOptions, open_engine
from siamedge.runtime.inference.cache import Cache
from siamedge.runtime.inference.network import LoadedNetwork, load_network
from siamedge.runtime.system.hardware import get_cpu_count

log = logging.getLogger("siamedge")


@dataclass(frozen=True)
class CalibrationDataset:
    """The FP32 tracker, and the samples and tracks that were recorded from it."""

    engine: Engine
    reference: LoadedNetwork
    sequences: list[TrackingSequence]
    """All sequences, with start boxes."""
    other_targets: list[TrackingSequence]
    """The held-out sequences, with automatically selected targets instead of their own."""
    range_samples: list[CalibrationSample]
    held_out_samples: list[CalibrationSample]
    validator: HoldoutValidator


def create_engine_options(bundle: Bundle) -> EngineOptions:
    """Return calibration's engine options. A small network tracks one sequence on each core."""
    thread_count = choose_thread_count(bundle)
    return EngineOptions(threads=thread_count, streams=get_cpu_count() if thread_count else 1)


def collect_dataset(
    bundle: Bundle, sequences: list[TrackingSequence], budget: WorkBudget, cache: Cache
) -> CalibrationDataset:
    """Run the FP32 tracker of `bundle` on `sequences`, for the counts in `budget`. `cache` holds its tracks.

    Raises:
        InputError: The sequences have no target to track.
    """
    engine = open_engine(REFERENCE_VARIANT.backend, create_engine_options(bundle))
    reference = replace(load_network(bundle, engine, REFERENCE_VARIANT), confidence=None)
    count, seed, step_count = budget.sample_count, budget.seed, budget.validation_steps
    log.info("Calibrating on %d sequences, with %d samples and %d validation steps", len(sequences), count, step_count)

    sequences = label_start_boxes(sequences, reference, budget.labeling_steps)
    range_sequences, held_out = split_holdout(sequences, "calibration")
    # The network may have been trained on the annotated targets, so automatically selected ones are added.
    range_sequences = limit_sequences(range_sequences, count // 2)
    range_samples = collect_samples(reference, range_sequences + propose_other_targets(range_sequences), count, seed)
    other_targets = propose_other_targets(limit_sequences(held_out, count)) or held_out
    held_out_samples = collect_samples(reference, other_targets, count, seed)
    planned = plan_segments(subsample_sequences(held_out), step_count)
    rule = create_rule(bundle, reference, compute_reference_tracks(bundle, reference, planned, cache))
    validator = HoldoutValidator(rule)
    return CalibrationDataset(engine, reference, sequences, other_targets, range_samples, held_out_samples, validator)
