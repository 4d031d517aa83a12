"""An image of the target's surroundings from a frame in which the track was confirmed."""

import math
from functools import cached_property

import cv2
import numpy as np

from siamedge.runtime.boxes import CenterBox, boxes_overlap
from siamedge.runtime.preprocessing.frames import Frame
from siamedge.runtime.preprocessing.geometry import Rectangle
from siamedge.runtime.tracking.local_search import LocalSearch


class BackgroundModel:
    """A copy of the region of `frame` around `target_box`, downscaled to a bounded size."""

    def __init__(self, local_search: LocalSearch, frame: Frame, target_box: CenterBox) -> None:
        self._settings = settings = local_search.network.stages.redetection.background
        cx, cy, w, h = target_box
        side_px = max(local_search.decoder.geometry.compute_template_crop_size(w, h), 1.0)
        radius_px = settings.radius_sides * side_px
        self._cropper, self._step_px = local_search.cropper, side_px / settings.template_side_px
        self._left, self._top = max(int(cx - radius_px), 0), max(int(cy - radius_px), 0)
        bottom, right = min(int(cy + radius_px), frame.shape[0]), min(int(cx + radius_px), frame.shape[1])
        region = frame[self._top : bottom, self._left : right]
        self._scale = min(settings.max_size_px / max(region.shape), 1.0)
        size = [max(round(length * self._scale), 1) for length in region.shape[1::-1]]
        image = region if self._scale == 1 else cv2.resize(region, size).reshape(*size[::-1], *region.shape[2:])
        self.image = image.copy() if isinstance(frame, np.ndarray) else frame.convert_pixels(image)
        self._target_box = self._map_to_image(target_box)

    def find_image_box(self, frame_box: CenterBox) -> CenterBox | None:
        """Return `frame_box` in the pixels of `image`, or None if its center is outside `image`."""
        box = self._map_to_image(frame_box)
        return box if 0 <= box.cx <= self.image.shape[1] and 0 <= box.cy <= self.image.shape[0] else None

    def overlaps_target(self, image_box: CenterBox) -> bool:
        """Return whether `image_box`, in the pixels of `image`, is on the target."""
        return boxes_overlap(image_box, self._target_box)

    def matches_background(self, frame: Frame, frame_box: CenterBox) -> bool:
        """Return whether the patch at `frame_box` occurs in `image` away from the target, at any camera offset."""
        settings, target = self._settings, self._target_box
        half_px = settings.patch_px * self._step_px / 2
        patch = self._resample(frame, frame_box.cx - half_px, frame_box.cy - half_px, self._step_px, settings.patch_px)
        scores: np.ndarray = cv2.matchTemplate(self._matching_image, patch, cv2.TM_CCOEFF_NORMED)
        centers = np.arange(len(scores)) * (self._step_px * self._scale)
        _, peak, _, (column, row) = cv2.minMaxLoc(scores)
        matched_box = target._replace(cx=centers[column], cy=centers[row])
        return peak >= settings.match_threshold and not self.overlaps_target(matched_box)

    @cached_property
    def _matching_image(self) -> np.ndarray:
        """`image` at the patches' resolution, padded by half a patch so that a match's index is its center."""
        step_px, patch_px = self._step_px * self._scale, self._settings.patch_px
        size, corner = math.ceil(max(self.image.shape[:2]) / step_px) + patch_px, -patch_px * step_px / 2
        return self._resample(self.image, corner, corner, step_px, size)

    def _resample(self, image: Frame, left: float, top: float, step_px: float, size: int) -> np.ndarray:
        oversampled = np.empty((2 * size, 2 * size, 3), np.uint8)  # Halving this aliases less than a sparse sample.
        side_px = max(round(size * step_px), 1)
        self._cropper.crop_rectangle(image, Rectangle(round(left), round(top), side_px, side_px), oversampled)
        return cv2.resize(oversampled, (size, size))

    def _map_to_image(self, box: CenterBox) -> CenterBox:
        return CenterBox(*(self._scale * value for value in (box.cx - self._left, box.cy - self._top, box.w, box.h)))
