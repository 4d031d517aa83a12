"""Initial boxes for video without ground truth. They are model-labeled, and never used for scoring."""

from contextlib import closing
from dataclasses import replace

import cv2
import numpy as np

from siamedge.data.sequence import TrackingSequence
from siamedge.runtime.boxes import Box
from siamedge.runtime.errors import InputError
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.preprocessing.pixels import convert_to_bgr, estimate_levels
from siamedge.runtime.tracking.track import Track

PROPOSAL_COUNT = 32
WORKING_PX = 160
# Proposal widths and heights, as fractions of the frame's shorter side.
PROPOSAL_SIZES = ((0.1, 0.1), (0.08, 0.18), (0.2, 0.12), (0.2, 0.2), (0.16, 0.32))
MIN_CORNERNESS = 1e-5


def propose_box(frame: np.ndarray, next_frame: np.ndarray, size_index: int = 0) -> Box | None:
    """Return the region with the highest product of cornerness, contrast and motion, or None in a blank frame.

    Args:
        frame: The frame to propose a box in.
        next_frame: A later frame, for the motion term.
        size_index: Selects the box size from `PROPOSAL_SIZES`, cyclically.
    """
    scale = WORKING_PX / min(frame.shape[:2])
    current_image, next_image = (
        cv2.resize(
            convert_to_bgr(image, estimate_levels(frame)), None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA
        ).astype(np.float32)
        / 255
        for image in (frame, next_frame)
    )
    w, h = (round(fraction * WORKING_PX) for fraction in PROPOSAL_SIZES[size_index % len(PROPOSAL_SIZES)])
    cornerness = cv2.blur(cv2.cornerMinEigenVal(cv2.cvtColor(current_image, cv2.COLOR_BGR2GRAY), 3), (w, h))
    contrast = np.linalg.norm(cv2.blur(current_image, (w, h)) - cv2.blur(current_image, (3 * w, 3 * h)), axis=2)
    motion = cv2.blur(np.abs(current_image - next_image).mean(2), (w, h))
    scores = (np.sqrt(np.maximum(cornerness, 0)) * (contrast + 0.02) * (motion + 0.01))[h:-h, w:-w]
    row, column = np.unravel_index(scores.argmax(), scores.shape)
    if cornerness[row + h, column + w] < MIN_CORNERNESS:
        return None
    return Box(*(float(value / scale) for value in (column + w / 2, row + h / 2, w, h)))


def label_start_boxes(
    sequences: list[TrackingSequence], network: LoadedNetwork, max_tracked: int
) -> list[TrackingSequence]:
    """Return the `sequences` that have a valid start, after labeling those without ground truth.

    A sequence with an initial box is tracked with `network`, for `max_tracked` frames over all sequences. The
    remaining frames get proposals.

    Raises:
        InputError: If no sequence has a valid start.
    """
    frames_per_sequence = max(2, max_tracked // len(sequences))
    labeled = [
        sequence
        if sequence.has_ground_truth
        else _label_by_tracking(sequence, network, frames_per_sequence)
        if sequence.has_box[0]
        else _label_by_proposal(sequence)
        for sequence in sequences
    ]
    if not (usable := [sequence for sequence in labeled if sequence.is_valid_start[:-1].any()]):
        raise InputError(f"There is nothing to track in {sequences[0].name}. Give video with more texture, or `box`.")
    return usable


def propose_other_targets(sequences: list[TrackingSequence]) -> list[TrackingSequence]:
    """Return the same frame ranges as `sequences`, with proposed boxes instead of their own."""
    relabeled = []
    for sequence in sequences:
        unlabeled = replace(sequence.replace_boxes(np.full_like(sequence.boxes, np.nan)), has_ground_truth=False)
        relabeled.append(_label_by_proposal(unlabeled).slice_frames(int(sequence.has_box.argmax()), len(sequence)))
    return [sequence for sequence in relabeled if sequence.is_valid_start[:-1].any()]


def _label_by_tracking(sequence: TrackingSequence, network: LoadedNetwork, frame_limit: int) -> TrackingSequence:
    """Frames beyond `frame_limit`, or whose state is not "tracking", are left to `propose_box`."""
    boxes = sequence.boxes.copy()
    with closing(Track(network)) as track:
        for index, frame in sequence.read_frames(range(min(frame_limit, len(sequence)))):
            result = track.update(frame) if index else track.init(frame, boxes[0])
            boxes[index] = result.box if result.state == "tracking" else np.nan
    return _label_by_proposal(replace(sequence, boxes=boxes))


def _label_by_proposal(sequence: TrackingSequence) -> TrackingSequence:
    boxes, has_box = sequence.boxes.copy(), sequence.has_box
    start_indices = {
        int(index)
        for index in np.linspace(0, len(sequence) - 2, PROPOSAL_COUNT)
        if index >= 0 and not has_box[int(index)]
    }
    previous_frame = np.empty(0)
    for index, frame in sequence.read_frames(start_indices | {start + 1 for start in start_indices}):
        if index - 1 in start_indices and (
            box := propose_box(previous_frame, frame, int(np.isfinite(boxes[:, 0]).sum()))
        ):
            boxes[index - 1] = box
        previous_frame = frame
    return replace(sequence, boxes=boxes)
