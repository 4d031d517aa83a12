"""Pixel formats: validating frames, and converting them to uint8 BGR."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cv2
import numpy as np

from siamedge.runtime.boxes import Box
from siamedge.runtime.errors import InputError
from siamedge.runtime.preprocessing.frames import Frame, RgbFrame, UnconvertedFrame
from siamedge.runtime.preprocessing.yuv import Planes, YuvFrame

MAX_FRAME_PX = 16384
# 16-bit levels are measured on a grid of at most this many samples a side.
LEVEL_SAMPLES = 48
# A value further than this many interdecile ranges outside the deciles is an outlier, and saturates.
OUTLIER_FENCE = 2
FrameLike = Frame | Planes
PIXEL_FORMATS: dict[str, Callable[[Any], Frame]] = {
    "bgr": lambda frame: frame,
    "rgb": RgbFrame,
    "nv12": partial(YuvFrame, pixel_format="nv12"),
    "i420": partial(YuvFrame, pixel_format="i420"),
}


def wrap_frame(frame: FrameLike, pixel_format: str) -> Frame:
    """Return `frame` as an image in `pixel_format`, without copying it. A `YuvFrame` has its own format."""
    return frame if isinstance(frame, UnconvertedFrame) else PIXEL_FORMATS[pixel_format](frame)


def check_frame(frame: Frame) -> None:
    """Raise InputError unless `frame` is an image in a supported format and within the size limit."""
    if not isinstance(frame, Frame):
        hint = "Planes need pixel_format='nv12' or 'i420'." if isinstance(frame, tuple) else "Check that it was read."
        raise InputError(f"A frame is a NumPy array, but this is {type(frame).__name__}. {hint}")
    if frame.dtype not in (np.uint8, np.uint16):
        raise InputError(f"The frame holds {frame.dtype}. Convert it to uint8 (0 to 255) or uint16.")
    if len(frame.shape) not in (2, 3) or frame.shape[2:] not in ((), (1,), (3,), (4,)) or 0 in frame.shape:
        raise InputError(f"The frame has shape {frame.shape}. Give (height, width), with 1, 3 (BGR) or 4 channels.")
    if max(frame.shape[:2]) > MAX_FRAME_PX:
        raise InputError(f"The frame is {frame.shape[1]}×{frame.shape[0]}, past the limit of {MAX_FRAME_PX} a side.")


def _sample_pixels(frame: np.ndarray, box: Box, margin: float) -> np.ndarray:
    """Return values from `box`, extended by `margin` times its size on each side, without dead or saturated ones."""
    left, top = max(int(box.x - margin * box.w), 0), max(int(box.y - margin * box.h), 0)
    right, bottom = (max(int(start + (1 + margin) * size) + 1, 0) for start, size in ((box.x, box.w), (box.y, box.h)))
    region = frame[top:bottom, left:right]
    grid = region[:: region.shape[0] // LEVEL_SAMPLES + 1, :: region.shape[1] // LEVEL_SAMPLES + 1]
    values = (grid[..., :3] if grid.ndim == 3 else grid).ravel()
    return values[(values > 0) & (values < np.iinfo(np.uint16).max)]


def estimate_levels(frame: Frame, box: Box | None = None) -> tuple[float, float]:
    """Return the values to map to black and white. A thermal camera uses a narrow part of its 16 bits.

    They span the surroundings of `box`, or the whole frame, without outliers such as a dead row or a hot spot.
    """
    if not isinstance(frame, np.ndarray) or frame.dtype == np.uint8:
        return 0, 255
    values = np.sort(_sample_pixels(frame, box or Box(0, 0, frame.shape[1], frame.shape[0]), margin=1))
    if not values.size:
        return estimate_levels(frame) if box else (0, np.iinfo(np.uint16).max)
    low, high = float(values[values.size // 10]), float(values[-1 - values.size // 10])
    if box and (target := np.sort(_sample_pixels(frame, box, margin=0))).size:  # A hot target is no outlier.
        low, high = min(low, float(target[target.size // 4])), max(high, float(target[-1 - target.size // 4]))
    fence = OUTLIER_FENCE * (high - low)
    inliers = values[(values >= low - fence) & (values <= high + fence)]
    return float(inliers.min(initial=int(low))) - 0.5, float(inliers.max(initial=int(high))) + 0.5


def convert_to_bgr(pixels: Frame, levels: tuple[float, float]) -> np.ndarray:
    """Return `pixels` as uint8 BGR. 16-bit values are mapped linearly from `levels` to 0 and 255."""
    if not isinstance(pixels, np.ndarray):
        return pixels.to_bgr()
    if pixels.dtype != np.uint8:
        low, high = levels
        pixels = np.clip((pixels - np.float32(low)) * np.float32(255 / (high - low)) + 0.5, 0, 255).astype(np.uint8)
    if pixels.shape[2:] == (3,):
        return pixels
    return cv2.cvtColor(pixels, cv2.COLOR_BGRA2BGR if pixels.shape[2:] == (4,) else cv2.COLOR_GRAY2BGR)
