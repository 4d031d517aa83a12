"""VOT's overlap, which counts the pixels of regions whose coordinates are rounded."""

from typing import NamedTuple

import numpy as np

from siamedge.data.regions import Mask, Region


class _Raster(NamedTuple):
    """The boolean `pixels` of a region inside the frame. The first is at (`x`, `y`)."""

    x: int
    y: int
    pixels: np.ndarray

    def crop_pixels(self, left: int, top: int, right: int, bottom: int) -> np.ndarray:
        """Return the pixels in a rectangle of the frame, whose `right` and `bottom` are exclusive."""
        rows = slice(max(top - self.y, 0), max(bottom - self.y, 0))
        return self.pixels[rows, max(left - self.x, 0) : max(right - self.x, 0)]

    def get_bounds(self) -> tuple[int, int, int, int]:
        """Return the left, top, right and bottom of `pixels` in the frame."""
        return self.x, self.y, self.x + self.pixels.shape[1], self.y + self.pixels.shape[0]


def compute_region_overlap(first: Region, second: Region, frame_size: tuple[int, int]) -> float:
    """Return the IoU of two boxes, convex polygons or masks inside the frame. A status code or NaN has no overlap."""
    a, b = _rasterize_region(first, frame_size), _rasterize_region(second, frame_size)
    intersection = np.count_nonzero(a.crop_pixels(*b.get_bounds()) & b.crop_pixels(*a.get_bounds()))
    union = np.count_nonzero(a.pixels) + np.count_nonzero(b.pixels) - intersection
    return float(intersection / union) if intersection else 0.0


def _rasterize_region(region: Region, frame_size: tuple[int, int]) -> _Raster:
    if isinstance(region, Mask):
        pixels = _Raster(region.x, region.y, region.decode_pixels()).crop_pixels(0, 0, *frame_size)
        return _Raster(max(region.x, 0), max(region.y, 0), pixels)
    if len(region) < 4 or not np.isfinite(region).all():
        return _Raster(0, 0, np.zeros((0, 0), bool))
    points = np.round(region).reshape(-1, 2)
    is_box = len(points) == 2
    start, stop = (points[0], points.sum(0)) if is_box else (points.min(0), points.max(0) + 1)
    (left, top), (right, bottom) = np.clip([start, np.maximum(start, stop)], 0, frame_size).astype(int).tolist()
    if is_box:
        return _Raster(left, top, np.ones((bottom - top, right - left), bool))
    return _Raster(left, top, _fill_polygon(points, np.arange(left, right), np.arange(top, bottom)[:, None]))


def _fill_polygon(points: np.ndarray, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Fill each row from its first to its last crossing of an edge, both truncated and both included."""
    (x, y), (dx, dy) = points.T, (np.roll(points, 1, 0) - points).T
    is_crossed = (np.minimum(y, y + dy) <= rows) & (rows <= np.maximum(y, y + dy))
    crossings = np.trunc(x + (rows - y) * dx / np.where(dy, dy, 1))
    first = np.where(is_crossed, crossings, np.inf).min(1, keepdims=True)
    last = np.where(is_crossed, crossings, -np.inf).max(1, keepdims=True)
    return (first <= columns) & (columns <= last)
