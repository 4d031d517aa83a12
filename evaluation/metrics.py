"""The metrics of OTB, LaSOT and GOT-10k. Boxes are (frames, 4) arrays of x, y, w, h."""

import numpy as np

from siamedge.data.formats import ScoringConventions
from siamedge.runtime.boxes import compute_iou

OVERLAP_THRESHOLDS = np.linspace(0, 1, 21)
DISTANCE_THRESHOLDS = np.arange(51)
NORMALIZED_THRESHOLDS = DISTANCE_THRESHOLDS / 100
PRECISION_PX = ScoringConventions().precision_px


def compute_success_curve(boxes: np.ndarray, ground_truth: np.ndarray) -> np.ndarray:
    """Return the fraction of frames whose IoU exceeds each of `OVERLAP_THRESHOLDS`. Its mean is the AUC."""
    return (compute_iou(boxes, ground_truth)[:, None] > OVERLAP_THRESHOLDS).mean(0)


def compute_center_offsets(boxes: np.ndarray, ground_truth: np.ndarray) -> np.ndarray:
    """Return the (frames, 2) offsets in pixels of the centers of `boxes` from those of `ground_truth`."""
    return boxes[:, :2] - ground_truth[:, :2] + (boxes[:, 2:] - ground_truth[:, 2:]) / 2


def compute_precision_curve(
    boxes: np.ndarray, ground_truth: np.ndarray, thresholds_px: np.ndarray = DISTANCE_THRESHOLDS
) -> np.ndarray:
    """Return the fraction of frames whose center error is at most each of `thresholds_px`."""
    return (np.hypot(*compute_center_offsets(boxes, ground_truth).T)[:, None] <= thresholds_px).mean(0)


def compute_normalized_precision_curve(
    boxes: np.ndarray, ground_truth: np.ndarray, thresholds: np.ndarray
) -> np.ndarray:
    """Return the fraction of frames whose center error, divided by the target's size, is at most each threshold."""
    errors = np.hypot(*(compute_center_offsets(boxes, ground_truth) / ground_truth[:, 2:]).T)
    return (errors[:, None] <= thresholds).mean(0)


def clip_boxes_to_frame(boxes: np.ndarray, frame_size: tuple[int, int]) -> np.ndarray:
    """Clip as the GOT-10k toolkit does: move the top-left corner into the frame, then crop at the far edges."""
    start = np.clip(boxes[:, :2], 0, frame_size)
    return np.hstack([start, np.clip(boxes[:, 2:], 0, frame_size - start)])
