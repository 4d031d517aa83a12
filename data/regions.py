"""Polygons and segmentation masks, and the boxes that stand for them."""

import re
from typing import NamedTuple

import numpy as np

from siamedge.runtime.errors import InputError

MASK_ROW = re.compile(r"m-?\d+,-?\d+(,\d+){2,},?")
MAX_MASK_PIXELS = 1 << 27


class Mask(NamedTuple):
    """VOT's run-length encoded mask: the rectangle that holds it, and alternating run lengths of zeros and ones."""

    x: int
    y: int
    width: int
    height: int
    run_lengths: np.ndarray

    def decode_pixels(self) -> np.ndarray:
        """Return the (height, width) boolean pixels."""
        pixels = np.zeros(self.width * self.height, bool)
        runs = np.repeat(np.arange(len(self.run_lengths)) % 2 == 1, self.run_lengths)
        pixels[: len(runs)] = runs
        return pixels.reshape(self.height, self.width)


# A mask, or the numbers of a box (4) or of a polygon (6 or more).
Region = Mask | np.ndarray


def create_mask(values: list[int]) -> Mask:
    """Return the mask with the x, y, width, height and run lengths in `values`.

    Raises:
        InputError: If the runs exceed the rectangle, or it has more than `MAX_MASK_PIXELS`.
    """
    x, y, width, height, *run_lengths = values
    if not sum(run_lengths) <= width * height <= MAX_MASK_PIXELS or max(map(abs, values)) > MAX_MASK_PIXELS:
        raise InputError(f"is an invalid mask: its runs have {sum(run_lengths)} pixels, for {width}×{height}.")
    return Mask(x, y, width, height, np.array(run_lengths, np.int32))


def parse_region(text: str) -> Region:
    """Return the region or the status code in one row of a VOT file or a result file.

    Raises:
        InputError: If `text` is none of these. The message continues a sentence whose subject is the row.
    """
    text = text.strip().strip("[]()")
    if MASK_ROW.fullmatch(text):
        return create_mask([int(cell) for cell in text[1:].rstrip(",").split(",")])
    try:
        values = np.array(re.split(r"\s*,\s*|\s+", text.rstrip(", ")), float)
    except ValueError:
        values = np.empty(0)
    if len(values) == 1 or (len(values) >= 4 and len(values) % 2 == 0):
        return values
    raise InputError("is not a box, a polygon or a mask.")


def compute_mask_box(pixels: np.ndarray, x: int, y: int) -> np.ndarray:
    """Return the box that encloses the nonzero `pixels`, whose first is at (`x`, `y`). It is NaN if there are none."""
    rows, columns = np.flatnonzero(pixels.any(1)), np.flatnonzero(pixels.any(0))
    if not len(rows):
        return np.full(4, np.nan)
    return np.array([x + columns[0], y + rows[0], columns[-1] - columns[0] + 1, rows[-1] - rows[0] + 1], float)


def compute_area_preserving_boxes(polygons: np.ndarray) -> np.ndarray:
    """Return got10k's boxes for (frames, 8) rotated rectangles.

    Each has the polygon's center and area and the aspect ratio of its enclosing box, and is then one pixel larger.
    """
    corners = polygons.reshape(-1, 4, 2)
    enclosing_sizes = np.ptp(corners, axis=1)
    areas = np.linalg.norm(np.diff(corners[:, :3], axis=1), axis=2).prod(1, keepdims=True)
    with np.errstate(invalid="ignore", divide="ignore"):
        sizes = enclosing_sizes * np.sqrt(areas / enclosing_sizes.prod(1, keepdims=True)) + 1
    return np.hstack([corners.mean(1) - sizes / 2, sizes])


def convert_to_box(region: Region) -> np.ndarray:
    """Return the x, y, w, h that stands for `region`. It is NaN for a status code or an empty mask."""
    if isinstance(region, Mask):
        return compute_mask_box(region.decode_pixels(), region.x, region.y)
    if len(region) == 8:
        return compute_area_preserving_boxes(region)[0]
    if len(region) > 4:
        corners = region.reshape(-1, 2)
        return np.hstack([corners.min(0), np.ptp(corners, axis=0)])
    return region if len(region) == 4 else np.full(4, np.nan)
