"""Cutting crops from frames, with padding outside the frame."""

import copy
from collections.abc import Callable
from functools import partial

import cv2
import numpy as np

from siamedge.runtime.boxes import Box, CenterBox
from siamedge.runtime.errors import InputError
from siamedge.runtime.preprocessing.frames import WARP_FLAGS, Frame
from siamedge.runtime.preprocessing.geometry import CropGeometry, Rectangle
from siamedge.runtime.preprocessing.pixels import check_frame, convert_to_bgr, estimate_levels

# Up to this side a crop is copied, padded and resized, exactly as the published trackers do it. A larger one that
# leaves the frame, or is not BGR, is sampled directly, within one intensity level of that, so that time and memory
# stay bounded.
MAX_PADDED_PX = 768
# A copy reads a frame that is not in the cache far faster than resize does, until resize skips most rows.
MAX_COPY_RATIO = 3


class Cropper:
    """Crops frames of the size and type of `first_frame`. Every `out` is a uint8 BGR array that is overwritten.

    16-bit frames are mapped to 8 bits between two levels, and padded with the value halfway between them.
    """

    def __init__(self, first_frame: Frame, box: Box, geometry: CropGeometry) -> None:
        self.geometry = geometry
        self._shape, self._dtype = first_frame.shape, first_frame.dtype
        self.height: int = first_frame.shape[0]
        self.width: int = first_frame.shape[1]
        mean_color = cv2.mean(first_frame) if isinstance(first_frame, np.ndarray) else first_frame.compute_mean_color()
        self._padding = tuple(geometry.get_padding_color(mean_color))
        self._has_levels = first_frame.dtype != np.uint8
        self._is_color8 = not self._has_levels and first_frame.shape[2:] == (3,)
        self._levels = estimate_levels(first_frame, box)
        self._min_level_range = self._levels[1] - self._levels[0]
        self._shift_levels(first_frame, box)

    def update_levels(self, frame: Frame, center_box: CenterBox) -> None:
        """Shift the levels of 16-bit frames by the least amount that covers the surroundings of `center_box`.

        Their range never falls below the first frame's, so that a flat background's noise is not amplified.
        """
        if self._has_levels:
            self._shift_levels(frame, self.geometry.to_box(center_box))

    def _shift_levels(self, frame: Frame, box: Box) -> None:
        if self._has_levels:
            darkest, brightest = estimate_levels(frame, box)
            level_range = max(brightest - darkest, self._min_level_range)
            low = min(max(self._levels[0], brightest - level_range), darkest)
            self._levels, self._padding = (low, low + level_range), (low + level_range / 2,) * 4

    def check_frame(self, frame: Frame) -> None:
        """Raise InputError unless `frame` has the size and type of the first frame."""
        if not isinstance(frame, Frame) or frame.shape != self._shape or frame.dtype != self._dtype:
            check_frame(frame)
            is_resized = frame.dtype == self._dtype and frame.shape[2:] == self._shape[2:]
            raise InputError(
                f"The frame is {frame.dtype} {frame.shape}, but the first was {self._dtype} {self._shape}. "
                f"Call init again{', or rescale(frame) to keep the template' * is_resized}."
            )

    def copy_for_size(self, frame: Frame) -> "Cropper":
        """Return a cropper for frames of the size of `frame`. Raises InputError if its type is not the first's."""
        check_frame(frame)
        if frame.dtype != self._dtype or frame.shape[2:] != self._shape[2:]:
            self.check_frame(frame)
        cropper = copy.copy(self)
        cropper._shape, (cropper.height, cropper.width) = frame.shape, frame.shape[:2]
        return cropper

    def clip_to_frame(self, center_box: CenterBox) -> CenterBox:
        return self.geometry.clip_to_frame(center_box, self.width, self.height)

    def crop_template(self, frame: Frame, center_box: CenterBox, out: np.ndarray) -> None:
        self.crop_rectangle(frame, self.geometry.compute_template_rectangle(center_box), out)

    def defer_template(self, frame: Frame, center_box: CenterBox, side_px: int) -> Callable[[], np.ndarray]:
        """Return a function that returns the template crop, also after the caller has overwritten `frame`.

        Where copying the pixels is cheaper than resizing them, the resize runs only in that function.
        """
        left, top, width, height = rectangle = self.geometry.compute_template_rectangle(center_box)
        border = self.geometry.excluded_border_px
        is_inside = 0 <= left <= self.width - border - width and 0 <= top <= self.height - border - height
        if is_inside and self._is_color8 and isinstance(frame, np.ndarray) and height <= MAX_COPY_RATIO * side_px:
            return partial(cv2.resize, frame[top : top + height, left : left + width].copy(), (side_px, side_px))
        crop = np.empty((side_px, side_px, 3), np.uint8)
        self.crop_rectangle(frame, rectangle, crop)
        return lambda: crop

    def crop_search(self, frame: Frame, center_box: CenterBox, out: np.ndarray, scale_factor: float = 1.0) -> None:
        self.crop_rectangle(frame, self.geometry.compute_search_rectangle(center_box, len(out), scale_factor), out)

    def crop_rectangle(self, frame: Frame, rectangle: Rectangle, out: np.ndarray) -> None:
        """Resize `rectangle` of `frame` into `out`."""
        left, top, width, height = rectangle
        size, shape, border = out.shape[1::-1], frame.shape, self.geometry.excluded_border_px
        x0, y0 = max(left, 0), max(top, 0)
        x1, y1 = min(left + width, shape[1] - border), min(top + height, shape[0] - border)
        is_inside, is_large = x1 - x0 == width and y1 - y0 == height, width * height > MAX_PADDED_PX**2
        if x1 <= x0 or y1 <= y0:
            color = np.array(self._padding[: shape[2] if len(shape) == 3 else 1], frame.dtype)
            out[:] = convert_to_bgr(color[None, None], self._levels)
            return
        direct, padding = out if self._is_color8 else None, self._padding
        if not isinstance(frame, np.ndarray):
            direct, padding = None, frame.encode_color(padding)
        if is_inside and isinstance(frame, np.ndarray):
            inside = frame[y0:y1, x0:x1]
            pixels = cv2.resize(inside.copy() if height <= MAX_COPY_RATIO * size[1] else inside, size, direct)
        elif not is_large:
            pixels = frame[y0:y1, x0:x1]
            if not is_inside:
                margins = (y0 - top, top + height - y1, x0 - left, left + width - x1)
                pixels = cv2.copyMakeBorder(pixels, *margins, cv2.BORDER_CONSTANT, value=padding)
            pixels = cv2.resize(pixels, size, direct)
        else:
            x_step, y_step, region = width / size[0], height / size[1], (slice(y0, y1), slice(x0, x1))
            to_region = np.array([[x_step, 0, left - x0 + (x_step - 1) / 2], [0, y_step, top - y0 + (y_step - 1) / 2]])
            if isinstance(frame, np.ndarray):
                pixels = cv2.warpAffine(frame[region], to_region, size, direct, WARP_FLAGS, borderValue=padding)
            else:
                pixels = frame.warp_region(region, to_region, size, padding)
        if pixels is out:
            return
        if isinstance(frame, np.ndarray):
            out[:] = convert_to_bgr(pixels, self._levels)
        else:
            frame.convert_pixels(pixels, out)


def crop_center(crops: np.ndarray, side_px: int) -> np.ndarray:
    """Return the central square of (N, H, W, 3) crops."""
    offset = (crops.shape[1] - side_px) // 2
    return crops[:, offset : offset + side_px, offset : offset + side_px]
