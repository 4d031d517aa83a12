"""Running a tracker under the one-pass protocol and VOT's reset and anchor protocols."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from siamedge.data.formats import ScoringConventions
from siamedge.data.regions import Region
from siamedge.data.sequence import TrackingSequence
from siamedge.data.trajectory import FAILED, INITIALIZED, SKIPPED, AnchorRun, Trajectory
from siamedge.evaluation.protocols.overlap import compute_region_overlap
from siamedge.runtime.boxes import Box
from siamedge.runtime.errors import InputError

# The precision of the result files. Overlaps use it too, so that a toolkit computes the same from those files.
RESULT_DECIMALS = 3


class BoxTracker(Protocol):
    """Any single-target tracker. If it has a `close` method, that is called after its last frame."""

    def init(self, frame: Any, box: Box, /) -> Any:
        """Start from the 0-based `box` in `frame`."""

    def update(self, frame: Any, /) -> Any:
        """Return the next x, y, w, h, or an object that has them as `box`, or None to repeat the last box."""


TrackerFactory = Callable[[], BoxTracker]


class _TrackerRun:
    """A tracker from one initialization on. `box` is its last result, and `seconds` the time that this took."""

    def __init__(self, create_tracker: TrackerFactory) -> None:
        self._tracker = create_tracker()
        self.box, self.seconds = [0.0] * 4, 0.0

    def start_tracking(self, frame: Any, box: np.ndarray) -> None:
        start_time, self.box = time.perf_counter(), box.tolist()
        self._tracker.init(frame, Box(*self.box))
        self.seconds = time.perf_counter() - start_time

    def track_frame(self, frame: Any) -> list[float]:
        start_time = time.perf_counter()
        result = self._tracker.update(frame)
        self.seconds = time.perf_counter() - start_time
        if result is not None:
            try:
                box = np.asarray_chkfinite(getattr(result, "box", result), float).reshape(4)
            except (TypeError, ValueError) as error:
                raise InputError(f"update() returned {result!r:.80}, which is not a finite x, y, w, h.") from error
            self.box = box.round(RESULT_DECIMALS).tolist()
        return self.box

    def close(self) -> None:
        if close := getattr(self._tracker, "close", None):
            close()


def run_protocols(
    create_tracker: TrackerFactory,
    sequence: TrackingSequence,
    scoring: ScoringConventions,
    *,
    resets: bool,
    accepts_yuv: bool = False,
) -> Trajectory:
    """Run the one-pass protocol and, on a sequence with ground truth, the VOT protocol of `scoring`.

    Args:
        create_tracker: Returns a new tracker. It is called for each initialization.
        sequence: A sequence with at least one box. Tracking starts at the first.
        scoring: The sequence's conventions. They are passed in because a worker process may lack a registered format.
        resets: Whether to run the VOT protocol.
        accepts_yuv: Whether the tracker takes a video's frames as `YuvFrame`. Otherwise they are converted to BGR.

    Raises:
        InputError: If a frame or an initial box is invalid, or the anchor protocol has no anchors.
    """
    resets = resets and sequence.has_ground_truth
    frames = sequence.read_unconverted_frames() if accepts_yuv else sequence.read_frames()
    if not resets or scoring.vot_protocol == "resets":
        return _run_one_pass(create_tracker, sequence, frames, scoring, resets)
    anchor_indices = list_anchor_indices(sequence)
    trajectory = _run_one_pass(create_tracker, sequence, frames, scoring, resets=False)
    runs = []
    for indices in anchor_indices:
        is_one_pass = indices == range(len(sequence))
        boxes = trajectory.boxes[1:] if is_one_pass else list(_track_from_anchor(create_tracker, sequence, indices))
        rows = [INITIALIZED, *boxes]
        overlaps = compute_run_overlaps(list(map(np.array, rows)), sequence, indices)
        runs.append(AnchorRun(frame_index=indices[0], rows=rows, overlaps=overlaps))
    return trajectory.model_copy(update={"anchor_runs": tuple(runs)})


def list_anchor_indices(sequence: TrackingSequence) -> list[range]:
    """Return the frame indices of each run of the anchor protocol, in tracking order.

    Raises:
        InputError: If `sequence` has no anchors.
    """
    if sequence.anchors is None or not sequence.anchors.any():
        raise InputError(
            f"{sequence.annotation_file} has no anchor.value with anchors beside it, which VOT's protocol needs from "
            "2020 on. Restore that file, give another `format`, or score one pass only with resets=False."
        )
    return [
        range(index, len(sequence)) if direction > 0 else range(index, -1, -1)
        for index, direction in enumerate(sequence.anchors)
        if direction
    ]


def compute_run_overlaps(regions: list[Region], sequence: TrackingSequence, indices: range) -> list[float]:
    """Return the overlap of each of `regions` with the ground truth in the corresponding frame of `indices`."""
    return [
        compute_region_overlap(region, sequence.regions[index], sequence.frame_size)
        for region, index in zip(regions, indices, strict=True)
    ]


def _run_one_pass(
    create_tracker: TrackerFactory,
    sequence: TrackingSequence,
    frames: Iterator[tuple[int, Any]],
    scoring: ScoringConventions,
    resets: bool,
) -> Trajectory:
    """The reset protocol shares the frames and, until the first failure, the tracker."""
    has_box, is_valid_start = sequence.has_box, sequence.is_valid_start
    start_index = restart_index = int(has_box.argmax())
    trajectory = Trajectory(boxes=[], seconds=[], resets=[], reset_overlaps=[])
    with closing(_TrackerRun(create_tracker)) as one_pass_run, ExitStack() as restarted_runs:
        active_run: _TrackerRun | None = None
        for index, frame in frames:
            if index == start_index:
                one_pass_run.start_tracking(frame, sequence.reference_boxes[index])
            elif index > start_index:
                one_pass_run.track_frame(frame)
            trajectory.boxes.append(one_pass_run.box)
            trajectory.seconds.append(one_pass_run.seconds)
            if not resets:
                continue
            row, overlap = SKIPPED, None
            if active_run:
                row = one_pass_run.box if active_run is one_pass_run else active_run.track_frame(frame)
                if has_box[index] or scoring.is_vot_dataset:
                    overlap = compute_region_overlap(np.array(row), sequence.regions[index], sequence.frame_size)
                    if overlap == 0:
                        row, active_run, restart_index = FAILED, None, index + scoring.reset_delay_frames
                        restarted_runs.close()
            elif index == start_index:
                row, active_run = INITIALIZED, one_pass_run
            elif index >= restart_index and is_valid_start[index]:
                row, active_run = INITIALIZED, restarted_runs.enter_context(closing(_TrackerRun(create_tracker)))
                active_run.start_tracking(frame, sequence.reference_boxes[index])
            trajectory.resets.append(row)
            trajectory.reset_overlaps.append(overlap)
    return trajectory


def _track_from_anchor(
    create_tracker: TrackerFactory, sequence: TrackingSequence, indices: range
) -> Iterator[list[float]]:
    """Yield the box in each frame of `indices` after the first."""
    if isinstance(sequence.media, Path):
        raise InputError(f"{sequence.media} cannot be read backward from an anchor. Extract its frames as images.")
    if not sequence.has_box[indices[0]]:
        raise InputError(f"{sequence.annotation_file} has no region in frame {indices[0] + 1}, which is an anchor.")
    boxes = sequence.reference_boxes[indices]
    reordered = replace(sequence.replace_boxes(boxes), media=tuple(sequence.media[index] for index in indices))
    with closing(_TrackerRun(create_tracker)) as run:
        for offset, frame in reordered.read_frames():
            if offset:
                yield run.track_frame(frame)
            else:
                run.start_tracking(frame, boxes[0])
