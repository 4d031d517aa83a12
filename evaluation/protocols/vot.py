"""Accuracy, robustness and expected average overlap (EAO), as vot-toolkit computes them."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from siamedge.data.formats import ScoringConventions
from siamedge.data.sequence import TrackingSequence
from siamedge.data.trajectory import FAILED, INITIALIZED, AnchorRun, TrackedSequence, Trajectory

# The reset protocol's robustness is the probability of tracking this many frames without a failure.
SENSITIVITY_FRAMES = 30
# A run from an anchor fails where this many consecutive frames have at most this overlap.
FAILURE_FRAME_COUNT = 10
FAILURE_OVERLAP = 0.1

Scores = dict[str, float | None]


class Fragment(NamedTuple):
    """The overlaps after an initialization, and whether the tracker failed."""

    overlaps: list[float]
    failed: bool


def compute_eao_curve(fragments: Iterable[Fragment], max_length: int, padded_length_offset: int = 0) -> np.ndarray:
    """Return the expected overlap over the first 1 to `max_length` frames after an initialization.

    A failed fragment is padded with zeros. Any other counts only for the lengths that it reached, and the curve is NaN
    where no fragment counts. `padded_length_offset` is added to the divisor of a padded fragment's mean.
    """
    lengths = np.arange(1, max_length + 1)
    totals, counts = np.zeros(max_length), np.zeros(max_length)
    for overlaps, failed in fragments:
        padded = np.zeros(max_length)
        padded[: len(overlaps)] = overlaps[:max_length]
        is_padded = lengths > len(overlaps)
        is_counted = failed | ~is_padded
        totals += is_counted * padded.cumsum() / np.maximum(lengths + is_padded * padded_length_offset, 1)
        counts += is_counted
    return totals / np.where(counts, counts, np.nan)


def score_resets(
    results: Sequence[TrackedSequence], scorings: Sequence[ScoringConventions], eao_range: tuple[int, int] | None
) -> Scores:
    """Score the reset protocol. Accuracy and the failure rate weight each sequence's value by its frame count."""
    fragments, accuracies, failure_counts = [], [], []
    for (_, trajectory), scoring in zip(results, scorings, strict=True):
        repetitions = (run for run in (trajectory, *trajectory.repetitions) if run.resets)
        runs = [_split_fragments(run, scoring.burn_in_frames) for run in repetitions]
        fragments += [fragment for run_fragments, _ in runs for fragment in run_fragments]
        accuracies.append(np.mean([accuracy for _, accuracy in runs]))
        failure_counts.append(np.mean([sum(item.failed for item in run_fragments) for run_fragments, _ in runs]))
    lengths, failure_count = [len(sequence) for sequence, _ in results], float(sum(failure_counts))
    failure_rate = np.average(failure_counts, weights=lengths) / np.mean(lengths)
    eao = None
    if eao_range:
        low, high = eao_range
        if all(scoring.is_vot_dataset for scoring in scorings):
            high = min(high, max((len(fragment.overlaps) for fragment in fragments), default=0))
        values = compute_eao_curve(fragments, high)[low - 1 :]
        eao = float(np.nanmean(values)) if np.isfinite(values).any() else None
    return {
        "accuracy": float(np.average(accuracies, weights=lengths)),
        "failures": int(failure_count) if failure_count.is_integer() else failure_count,
        "robustness": math.exp(-SENSITIVITY_FRAMES * failure_rate),
        "eao": eao,
    }


def _split_fragments(trajectory: Trajectory, burn_in_frames: int) -> tuple[list[Fragment], float]:
    """Return the fragments between resets, and the mean overlap after the burn-in, which is 0 without any."""
    fragments: list[Fragment] = []
    accuracy_overlaps, start_index = [], 0
    for index, (row, overlap) in enumerate(zip(trajectory.resets, trajectory.reset_overlaps, strict=True)):
        if row == INITIALIZED:
            start_index = index
            fragments.append(Fragment([], failed=False))
        elif row == FAILED:
            fragments[-1] = fragments[-1]._replace(failed=True)
        elif overlap is not None:
            fragments[-1].overlaps.append(overlap)
            if index - start_index >= burn_in_frames:
                accuracy_overlaps.append(overlap)
    return fragments, float(np.mean(accuracy_overlaps or [0]))


def score_anchors(results: Sequence[TrackedSequence], eao_range: tuple[int, int] | None) -> Scores:
    """Score the anchor protocol.

    Accuracy is pooled over the frames before the failures. Robustness is the fraction of such frames in each sequence,
    weighted by its frame count.
    """
    fragments, tracked_overlaps, tracked_fractions = [], [], []
    for sequence, trajectory in results:
        tracked_count = 0
        for run in trajectory.anchor_runs:
            failure_index = _find_failure_index(run, sequence)
            overlaps = run.overlaps[:failure_index] + [0.0] * (len(run.overlaps) - failure_index)
            fragments.append(Fragment(overlaps[1:], failed=failure_index < len(overlaps)))
            tracked_overlaps += overlaps[:failure_index]
            tracked_count += failure_index
        tracked_fractions.append(tracked_count / sum(len(run.overlaps) for run in trajectory.anchor_runs))
    eao = None
    if eao_range:
        # The toolkit's curve ends before the range's last length, is 0 where no run counts, and divides a padded run's
        # sum by one frame less than its length.
        values = compute_eao_curve(fragments, eao_range[1] - 1, padded_length_offset=-1)[eao_range[0] - 1 :]
        eao = float(np.nan_to_num(values).mean()) if np.isfinite(values).any() else None
    return {
        "accuracy": float(np.mean(tracked_overlaps or [0])),
        "robustness": float(np.average(tracked_fractions, weights=[len(sequence) for sequence, _ in results])),
        "eao": eao,
    }


def _find_failure_index(run: AnchorRun, sequence: TrackingSequence) -> int:
    """Return the index in `run` of the first frame of its failure, or else its length. An absent target is no miss."""
    assert sequence.anchors is not None
    has_box = sequence.has_box[run.frame_index :: sequence.anchors[run.frame_index]]
    miss_count = 0
    for index, is_miss in enumerate(has_box & (np.array(run.overlaps) <= FAILURE_OVERLAP)):
        miss_count = miss_count + 1 if is_miss else 0
        if miss_count == FAILURE_FRAME_COUNT:
            return index + 1 - FAILURE_FRAME_COUNT
    return len(run.overlaps)
