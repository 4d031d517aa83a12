"""Tracking without the network, by normalized cross-correlation (NCC) of the box's pixels."""

import cv2
import numpy as np

from siamedge.runtime.boxes import CenterBox
from siamedge.runtime.preprocessing.frames import Frame
from siamedge.runtime.preprocessing.geometry import Rectangle
from siamedge.runtime.tracking.local_search import LocalSearch


class NccTracker:
    """Stores the patch at `center_box` in `frame`, and matches it in later frames."""

    def __init__(self, local_search: LocalSearch, frame: Frame, center_box: CenterBox) -> None:
        self._settings = settings = local_search.network.stages.adaptive
        self._cropper, self._center_box = local_search.cropper, center_box
        cx, cy, w, h = center_box
        self._side_px = side_px = max(1, round(local_search.decoder.geometry.compute_template_crop_size(w, h)))
        self._corner = (round(cx - side_px / 2), round(cy - side_px / 2))
        sizes = (
            max(settings.patch_fraction * size * settings.sample_px / side_px, settings.min_patch_px) for size in (w, h)
        )
        self._margins = [max(round((settings.sample_px - size) / 2), settings.search_radius_px) for size in sizes]
        self._patch = self._crop_patch(frame, 0, 0, 0)

    def match_patch(self, frame: Frame, predicted_box: CenterBox, threshold: float) -> CenterBox | None:
        """Return `predicted_box` moved to the best match, or None if that is below `threshold` or out of range."""
        origin, radius = self._center_box, self._settings.search_radius_px
        dx, dy = round(predicted_box.cx - origin.cx), round(predicted_box.cy - origin.cy)
        scores = cv2.matchTemplate(self._crop_patch(frame, dx, dy, radius), self._patch, cv2.TM_CCOEFF_NORMED)
        _, peak, _, (x, y) = cv2.minMaxLoc(scores)
        if not (0 < x < 2 * radius and 0 < y < 2 * radius and peak >= threshold):
            return None
        offset_x = x - radius + _fit_parabola_peak(scores.item(y, x - 1), peak, scores.item(y, x + 1))
        offset_y = y - radius + _fit_parabola_peak(scores.item(y - 1, x), peak, scores.item(y + 1, x))
        scale = self._side_px / self._settings.sample_px
        return CenterBox(
            origin.cx + dx + offset_x * scale, origin.cy + dy + offset_y * scale, predicted_box.w, predicted_box.h
        )

    def _crop_patch(self, frame: Frame, dx: int, dy: int, border_px: int) -> np.ndarray:
        """Return the patch's region in grayscale, moved by (`dx`, `dy`) frame pixels and padded by `border_px`."""
        size = self._settings.sample_px
        sample = np.empty((size, size, 3), np.uint8)
        rectangle = Rectangle(self._corner[0] + dx, self._corner[1] + dy, self._side_px, self._side_px)
        self._cropper.crop_rectangle(frame, rectangle, sample)
        left, top = (margin - border_px for margin in self._margins)
        return cv2.cvtColor(sample[top : size - top, left : size - left], cv2.COLOR_BGR2GRAY)


def _fit_parabola_peak(left: float, center: float, right: float) -> float:
    """Return the sub-pixel offset of the peak from `center`, in [-0.5, 0.5], by quadratic interpolation."""
    return (right - left) / (2 * (2 * center - left - right) + 1e-9)
