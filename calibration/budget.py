"""Conversion of a nominal time to the counts that determine a calibration."""

from siamedge.evaluation import cost
from siamedge.evaluation.comparison import PASSES_PER_STEP
from siamedge.evaluation.gate import MIN_SEQUENCES
from siamedge.runtime.bundle.manifest import Backend, WorkBudget
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.inference.network import create_bundle_decoder

SEED = 0
MIN_SAMPLES, MAX_SAMPLES, RANKING_SAMPLES = 16, 128, 16
MAX_LABELING_STEPS = 3000
# Fractions of one target's time budget.
LABELING_FRACTION, SAMPLES_FRACTION, RANKING_FRACTION = 0.1, 0.04, 0.1
VALIDATION_FRACTION, CONFIDENCE_FRACTION = 0.4, 0.12
# Compression adds to that time. One of its samples takes about this many forward passes of one crop.
COMPRESSION_FRACTION, PASSES_PER_COMPRESSION_SAMPLE = 0.4, 5
MIN_COMPRESSION_SAMPLES, MAX_COMPRESSION_SAMPLES = 32, 256
PRECISION_TRIALS, POLICY_TRIALS = 3, 3
# Segments overlap, so these exceed the distinct frame counts that a pass requires.
MIN_VALIDATION_STEPS, MIN_VALIDATION_STEPS_FEW_VIDEOS = 150, 400


def compute_default_minutes(bundle: Bundle) -> float:
    """Return the default time budget of one target, which grows with the network up to 8 nominal minutes."""
    return min(8.0, 1.2 + 30 * cost.estimate_frame_seconds(bundle))


def get_min_steps(video_count: int) -> int:
    """Return the minimum step count to plan for a verdict on `video_count` videos."""
    return MIN_VALIDATION_STEPS if video_count >= MIN_SEQUENCES else MIN_VALIDATION_STEPS_FEW_VIDEOS


def plan_budget(
    bundle: Bundle, target: Backend, minutes: float | None, held_out_count: int, compress: bool = False
) -> WorkBudget:
    """Return the counts for calibrating `target` in nominal `minutes`, with `held_out_count` held-out videos."""
    seconds = 60 * (minutes or compute_default_minutes(bundle))
    frame_seconds, int8_seconds = cost.estimate_frame_seconds(bundle), cost.estimate_frame_seconds(bundle, "int8")
    frame_count = seconds / frame_seconds
    ranking_trial_seconds = cost.estimate_load_seconds(bundle) + RANKING_SAMPLES * frame_seconds
    # One FP32 pass and one validation of a variant, which takes about half as long per frame.
    validation_steps = int(VALIDATION_FRACTION * frame_count / (1 + PASSES_PER_STEP / 2))
    crop_count = frame_count * len(create_bundle_decoder(bundle).scale_factors)
    compression_samples = int(COMPRESSION_FRACTION * crop_count / PASSES_PER_COMPRESSION_SAMPLE)
    return WorkBudget(
        target=target,
        seed=SEED,
        labeling_steps=int(min(max(LABELING_FRACTION * frame_count, 1), MAX_LABELING_STEPS)),
        sample_count=int(min(max(SAMPLES_FRACTION * frame_count, MIN_SAMPLES), MAX_SAMPLES)),
        ranking_trials=max(2, int(RANKING_FRACTION * seconds / ranking_trial_seconds)),
        validation_steps=max(get_min_steps(held_out_count), validation_steps),
        precision_trials=PRECISION_TRIALS,
        policy_trials=POLICY_TRIALS,
        confidence_steps=max(1, int(CONFIDENCE_FRACTION * seconds / int8_seconds)),
        compression_samples=compress * min(max(compression_samples, MIN_COMPRESSION_SAMPLES), MAX_COMPRESSION_SAMPLES),
    )
