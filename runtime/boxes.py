"""Boxes: 0-based x, y, w, h in frame pixels."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from siamedge.runtime.errors import InputError

MAX_BOX_TO_FRAME_RATIO = 10


class Box(NamedTuple):
    """The top-left corner and the size, in 0-based frame pixels."""

    x: float
    y: float
    w: float
    h: float

    @classmethod
    def from_corners(cls, left: float, top: float, right: float, bottom: float) -> "Box":
        """Return the box with these edges, which is how most detectors give it."""
        return cls(float(left), float(top), float(right) - float(left), float(bottom) - float(top))

    def to_corners(self) -> tuple[float, float, float, float]:
        """Return the left, top, right and bottom edges. The right edge is x + w."""
        return self.x, self.y, self.x + self.w, self.y + self.h

    def to_ints(self) -> tuple[int, int, int, int]:
        """Return x, y, w and h with each edge rounded to the nearest pixel. x and y can be negative."""
        left, top, right, bottom = (math.floor(edge + 0.5) for edge in self.to_corners())
        return left, top, right - left, bottom - top


class CenterBox(NamedTuple):
    """The center and the size, in frame pixels."""

    cx: float
    cy: float
    w: float
    h: float


def boxes_overlap(first: CenterBox, second: CenterBox) -> bool:
    """Return whether, on both axes, the centers are closer than a third of the summed sizes."""
    return abs(first.cx - second.cx) < (first.w + second.w) / 3 and abs(first.cy - second.cy) < (first.h + second.h) / 3


def validate_box(values: Iterable[float], width: int, height: int) -> Box:
    """Return `values` as a box in a frame of `width` × `height` pixels.

    Raises:
        InputError: If they are not four finite numbers, or the box is too small, too large or outside the frame.
    """
    try:
        if isinstance(values, str | bytes):
            raise TypeError("text is not a box")
        box = Box(*map(float, values))
    except (TypeError, ValueError) as error:
        raise InputError(f"A box is four numbers, x, y, w, h, but this is {values!r:.80}.") from error
    if not all(map(math.isfinite, box)):
        problem = "is not finite"
    elif box.w < 1 or box.h < 1:
        problem = "is less than one pixel wide or high"
    elif box.x >= width or box.y >= height or box.x + box.w <= 0 or box.y + box.h <= 0:
        problem = f"lies outside the {width}×{height} frame"
    elif box.w > MAX_BOX_TO_FRAME_RATIO * width or box.h > MAX_BOX_TO_FRAME_RATIO * height:
        problem = f"is over {MAX_BOX_TO_FRAME_RATIO} times the size of the {width}×{height} frame"
    else:
        return box
    raise InputError(f"The box {','.join(f'{v:g}' for v in box)} {problem}. Give the target's x,y,w,h in pixels.")


def validate_boxes(rows: Iterable[Iterable[float]], width: int, height: int) -> list[Box]:
    """Return each of `rows` as by `validate_box`."""
    return [validate_box(row, width, height) for row in list_box_rows(rows)]


def list_box_rows(boxes: Iterable[Iterable[float]]) -> list[Iterable[float]]:
    """Return `boxes` as a list. Raises InputError if it is not a collection of boxes, such as a single box."""
    rows = list(boxes) if np.iterable(boxes) else None
    if rows is None or not all(np.iterable(row) and not isinstance(row, str) for row in rows):
        raise InputError(f"boxes must be a list or an (N, 4) array, such as [(x, y, w, h)], but is {boxes!r:.80}.")
    return rows


def format_box(box: Iterable[float]) -> str:
    """Return `box` as comma-separated numbers with three decimals."""
    return ",".join(f"{value:.3f}" for value in box)


def compute_iou(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    """Return the IoU of x, y, w, h boxes along the last axis. It is NaN where either box is NaN."""
    a, b = np.asarray(first, np.float64), np.asarray(second, np.float64)
    intersection_size = np.minimum(a[..., :2] + a[..., 2:], b[..., :2] + b[..., 2:]) - np.maximum(
        a[..., :2], b[..., :2]
    )
    intersection = np.maximum(intersection_size, 0).prod(-1)
    return np.minimum(intersection / np.maximum(a[..., 2:].prod(-1) + b[..., 2:].prod(-1) - intersection, 1e-12), 1)
