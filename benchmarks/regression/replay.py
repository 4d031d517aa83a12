"""Step-by-step replay of the boxes that another implementation of a tracker wrote."""

import math
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, product
from typing import NamedTuple

import numpy as np
from pydantic import Field

from siamedge.data.formats import DATASET_FORMATS
from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation.segments import BoxTuple, read_uniform_frames
from siamedge.runtime.boxes import Box, CenterBox, compute_iou
from siamedge.runtime.bundle.settings import FrozenModel
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.preprocessing.geometry import CropGeometry, Rectangle
from siamedge.runtime.tracking.local_search import Detection, LocalSearch

TOLERANCE_PX = 0.5
# For a tracker that rounds its own boxes, arithmetic noise changes a coordinate by a whole pixel.
INTEGER_TRACKER_TOLERANCE_PX = 1.0
# For a file that was converted to integers, this is added to the one pixel that a saved value covers.
INTEGER_FILE_TOLERANCE_PX = 0.25
# Arithmetic noise decides a near tie between two peaks, so this fraction of the steps, rounded up, may differ.
MAX_MISMATCH_FRACTION = 0.025
# A crop's corner and side are rounded, so a change in a row's second decimal can move them by a whole pixel.
DECIMAL_UNCERTAINTY_PX = 0.006
# With the original's own crop, the error is below this. Otherwise other crops are tried.
SAME_CROP_ERROR_PX = 0.1
MAX_CROP_COUNT, SAMPLE_COUNT = 48, 256
# Irrational steps, which fill the four dimensions of a box evenly.
SAMPLE_STEPS = np.sqrt([2, 3, 5, 7])
POSITION_MASK = np.array([1, 1, 0, 0])


class StepMismatch(FrozenModel):
    """A step that differs from the original's. Both boxes are in the coordinates of the original's file."""

    frame: int
    """The 0-based frame index."""
    box: BoxTuple
    original_box: BoxTuple


class SequenceReplay(FrozenModel):
    """The replay of one sequence. It stops at the first mismatch over `max_mismatch_count`."""

    name: str
    pixel_origin: int
    """The coordinate that the original tracker gave to the first pixel."""
    step_count: int
    max_mismatch_count: int
    mismatches: list[StepMismatch]
    step_ious: list[float] = Field(default_factory=list, exclude=True)

    @property
    def is_match(self) -> bool:
        return len(self.mismatches) <= self.max_mismatch_count


class _BoxRange(NamedTuple):
    """The boxes that the original tracker would have saved as one row, and the error that is allowed beyond them."""

    low: np.ndarray
    high: np.ndarray
    tolerance_px: float

    def clip_box(self, box: Box | np.ndarray) -> Box:
        return Box(*np.clip(box, self.low, self.high).tolist())

    def compute_error(self, box: Box) -> float:
        return float(np.abs(np.subtract(box, self.clip_box(box))).max())

    def sample_boxes(self, estimate: Box) -> Iterator[Box]:
        """Yield boxes in this range, at growing distances from `estimate`."""
        for index in range(1, SAMPLE_COUNT + 1):
            sample = self.low + (self.high - self.low) * (index * SAMPLE_STEPS % 1)
            yield self.clip_box(estimate + (sample - estimate) * min(4 * index / SAMPLE_COUNT, 1))


class _FileConvention(NamedTuple):
    """One interpretation of a result file. `start_box` and `ranges` are 0-based."""

    pixel_origin: int
    start_box: Box
    ranges: list[_BoxRange]


def replay_sequence(network: LoadedNetwork, sequence: TrackingSequence, rows: np.ndarray) -> SequenceReplay:
    """Search each frame around the previous row, and compare the result with the frame's own row.

    Args:
        network: The FP32 tracker. Its state and online template advance with the steps.
        sequence: The frames.
        rows: The original's valid x, y, w, h for the first frames, as its file has them.

    Returns:
        The replay under the first of the file's possible conventions that matches, or else the longest replay.

    Raises:
        InputError: A frame is unreadable, or differs in size from the first.
    """
    replays = []
    with closing(LocalSearch(network)) as local_search:
        for convention in _list_conventions(network.decoder.geometry, sequence, rows):
            replays.append(_replay_rows(local_search, sequence, rows, convention))
            if replays[-1].is_match:
                return replays[-1]
    return max(replays, key=lambda replay: replay.step_count)


def _list_conventions(
    geometry: CropGeometry, sequence: TrackingSequence, rows: np.ndarray
) -> Iterator[_FileConvention]:
    """Yield the conventions that `rows` may follow, the most common first.

    The dataset does not determine the pixel origin: most trackers take any dataset's numbers as 0-based, and some
    take them as 1-based. pytracking saves truncated boxes, including the first, which it read from the annotation.
    """
    if (rows != rows.round()).any():
        limits = [(rows - DECIMAL_UNCERTAINTY_PX, rows + DECIMAL_UNCERTAINTY_PX, TOLERANCE_PX)]
    elif _has_integer_boxes(geometry):
        limits = [(rows, rows, INTEGER_TRACKER_TOLERANCE_PX)]
    else:
        truncated, rounded = (rows - (rows <= 0), rows + (rows >= 0)), (rows - 0.5, rows + 0.5)
        limits = [(low, high, INTEGER_FILE_TOLERANCE_PX) for low, high in (truncated, rounded)]
    annotation = sequence.boxes[0] + POSITION_MASK * DATASET_FORMATS[sequence.dataset].pixel_origin
    for (low, high, tolerance_px), pixel_origin in product(limits, (0, 1)):
        offset = POSITION_MASK * pixel_origin
        ranges = [_BoxRange(*pair, tolerance_px) for pair in zip(low - offset, high - offset, strict=True)]
        may_be_annotation = ((low[0] <= annotation) & (annotation < high[0])).all() and (annotation != rows[0]).any()
        for start_box in (annotation, rows[0]) if may_be_annotation else (rows[0],):
            yield _FileConvention(pixel_origin, Box(*(start_box - offset).tolist()), ranges)


def _has_integer_boxes(geometry: CropGeometry) -> bool:
    box = geometry.to_box(geometry.clip_to_frame(CenterBox(500.3, 500.3, 100.3, 100.3), 1000, 1000))
    return all(value.is_integer() for value in box)


def _replay_rows(
    local_search: LocalSearch, sequence: TrackingSequence, rows: np.ndarray, convention: _FileConvention
) -> SequenceReplay:
    geometry, (pixel_origin, start_box, ranges) = local_search.decoder.geometry, convention
    max_mismatch_count, mismatches, ious = math.ceil(MAX_MISMATCH_FRACTION * (len(rows) - 1)), [], []
    for index, frame in read_uniform_frames(sequence, range(len(rows))):
        if index == 0:
            previous_box = local_search.set_template(frame, start_box)
            continue
        detection = _find_nearest_detection(local_search, frame, previous_box, ranges[index - 1], ranges[index])
        box = geometry.to_box(detection.center_box)
        if ranges[index].compute_error(box) > ranges[index].tolerance_px:
            file_box = (POSITION_MASK * pixel_origin + box).tolist()
            mismatches.append(StepMismatch(frame=index, box=file_box, original_box=rows[index].tolist()))
        # Within the row's range, this tracker's own box is the best estimate of the digits that were not saved.
        nearest_box = ranges[index].clip_box(box)
        ious.append(float(compute_iou(box, nearest_box)))
        if len(mismatches) > max_mismatch_count:
            break
        previous_box = geometry.from_box(nearest_box)
        local_search.finish_frame(frame, previous_box, detection.score, detection.next_state)
    return SequenceReplay(
        name=sequence.name,
        pixel_origin=pixel_origin,
        step_count=len(ious),
        max_mismatch_count=max_mismatch_count,
        mismatches=mismatches,
        step_ious=ious,
    )


def _find_nearest_detection(
    local_search: LocalSearch, frame: np.ndarray, previous_box: CenterBox, previous: _BoxRange, expected: _BoxRange
) -> Detection:
    """Search around `previous_box`, then try the other crops that `previous` allows until one gives `expected`."""
    decoder, geometry = local_search.decoder, local_search.decoder.geometry
    searches: dict[tuple[Rectangle, ...], tuple[float, Detection]] = {}
    for box in chain([previous_box], map(geometry.from_box, previous.sample_boxes(geometry.to_box(previous_box)))):
        crops = tuple(
            geometry.compute_search_rectangle(box, decoder.settings.search_px, factor)
            for factor in decoder.scale_factors
        )
        if crops not in searches:
            detection = local_search.detect_target(frame, box)
            searches[crops] = expected.compute_error(geometry.to_box(detection.center_box)), detection
            if searches[crops][0] <= SAME_CROP_ERROR_PX or len(searches) == MAX_CROP_COUNT:
                break
    return min(searches.values(), key=lambda search: search[0])[1]
