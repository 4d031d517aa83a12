"""The scores of trajectories, by the conventions of each sequence's dataset."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from siamedge.data.formats import DATASET_FORMATS, ScoringConventions
from siamedge.data.sequence import TrackingSequence
from siamedge.data.trajectory import TrackedSequence
from siamedge.evaluation import metrics
from siamedge.evaluation.protocols.vot import Scores, score_anchors, score_resets
from siamedge.runtime.boxes import compute_iou
from siamedge.runtime.bundle.settings import FrozenModel


class MetricCurves(FrozenModel):
    """The one-pass curves, at `OVERLAP_THRESHOLDS`, `DISTANCE_THRESHOLDS` and `NORMALIZED_THRESHOLDS`."""

    success: list[float]
    precision: list[float]
    normalized_precision: list[float]


class TrackingMetrics(FrozenModel):
    """The scores of a sequence or a dataset. A score is None without ground truth, or if its protocol was not run."""

    name: str
    frames: int
    auc: float | None = None
    precision: float | None = None
    normalised_precision: float | None = None
    ao: float | None = None
    sr50: float | None = None
    sr75: float | None = None
    accuracy: float | None = None
    failures: int | float | None = None
    eao: float | None = None
    robustness: float | None = None
    sequence_count: int = 1
    curves: MetricCurves | None = None


def get_scoring(sequence: TrackingSequence) -> ScoringConventions:
    """Return the scoring conventions of the dataset format of `sequence`."""
    return DATASET_FORMATS.get_required(sequence.dataset).scoring


def compute_metrics(
    name: str, results: Sequence[TrackedSequence], eao_range: tuple[int, int] | None = None
) -> TrackingMetrics:
    """Score those `results` that have ground truth. A protocol is scored only if all of them were run under it.

    Args:
        name: The name of the returned scores.
        results: Sequences and their trajectories.
        eao_range: The inclusive range of lengths that EAO averages over. By default it is that of the sequences'
            format, and there is no EAO if their ranges differ.
    """
    scored = [(sequence, trajectory) for sequence, trajectory in results if sequence.has_ground_truth]
    scores = _score_one_pass(scored) | _score_vot(scored, eao_range) if scored else {}
    frame_count = sum(len(sequence) for sequence, _ in results)
    return TrackingMetrics(name=name, frames=frame_count, sequence_count=len(results), **scores)


def _score_one_pass(results: Sequence[TrackedSequence]) -> dict[str, Any]:
    """The curves, AUC and the precisions are means over sequences. GOT-10k's scores are pooled over all frames."""
    if not all(trajectory.boxes for _, trajectory in results):
        return {}
    sequence_curves, overlaps = [], []
    for sequence, trajectory in results:
        ground_truth = sequence.reference_boxes[sequence.has_box]
        runs = [np.array(run.boxes)[sequence.has_box] for run in (trajectory, *trajectory.repetitions) if run.boxes]
        sequence_curves.append(_average_curves([_compute_curves(boxes, ground_truth, sequence) for boxes in runs]))
        for boxes in runs:  # GOT-10k excludes the initial frame, and clips both boxes.
            clipped = (metrics.clip_boxes_to_frame(rows[1:], sequence.frame_size) for rows in (boxes, ground_truth))
            overlaps += compute_iou(*clipped).tolist()
    if not overlaps:
        return {}
    success, precision, normalized = (curve.tolist() for curve in _average_curves(sequence_curves))
    return {
        "auc": float(np.mean(success)),
        "precision": precision.pop(),
        "normalised_precision": normalized.pop(),
        "ao": float(np.mean(overlaps)),
        "sr50": float(np.greater(overlaps, 0.5).mean()),
        "sr75": float(np.greater(overlaps, 0.75).mean()),
        "curves": MetricCurves(success=success, precision=precision, normalized_precision=normalized),
    }


def _compute_curves(boxes: np.ndarray, ground_truth: np.ndarray, sequence: TrackingSequence) -> list[np.ndarray]:
    """Return the success, precision and normalized precision curves. The last two end with the format's score."""
    scoring = get_scoring(sequence)
    absent_fraction = 1 - len(boxes) / len(sequence) if scoring.counts_absent_frames else 0
    precisions = (
        metrics.compute_precision_curve(
            boxes, ground_truth, np.append(metrics.DISTANCE_THRESHOLDS, scoring.precision_px)
        ),
        metrics.compute_normalized_precision_curve(
            boxes, ground_truth, np.append(metrics.NORMALIZED_THRESHOLDS, scoring.normalized_precision)
        ),
    )
    return [
        metrics.compute_success_curve(boxes, ground_truth) * (1 - absent_fraction),
        *(curve * (1 - absent_fraction) + absent_fraction * scoring.is_precise_when_absent for curve in precisions),
    ]


def _average_curves(curve_sets: list[list[np.ndarray]]) -> list[np.ndarray]:
    return [np.mean(curves, 0) for curves in zip(*curve_sets, strict=True)]


def _score_vot(results: Sequence[TrackedSequence], eao_range: tuple[int, int] | None) -> Scores:
    scorings = [get_scoring(sequence) for sequence, _ in results]
    if eao_range is None and len({scoring.eao_range for scoring in scorings}) == 1:
        eao_range = scorings[0].eao_range
    if all(trajectory.resets for _, trajectory in results):
        return score_resets(results, scorings, eao_range)
    return score_anchors(results, eao_range) if all(trajectory.anchor_runs for _, trajectory in results) else {}
