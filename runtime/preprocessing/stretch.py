"""FEAR's crop: a multiple of the box's width and height, stretched to a square."""

import math

from siamedge.runtime.boxes import CenterBox
from siamedge.runtime.preprocessing.geometry import FactorGeometry, Rectangle


class StretchGeometry(FactorGeometry):
    """The axes have separate scales, and boxes are whole pixels inside the frame."""

    rounds_padding = True

    def compute_template_crop_size(self, width: float, height: float) -> float:
        return self.template_factor * math.sqrt(width * height)

    def compute_search_scale(self, center_box: CenterBox) -> tuple[float, float]:
        _, _, width, height = self._extend_box(center_box, self.search_factor)
        return width / self.settings.search_px, height / self.settings.search_px

    def compute_search_center(self, center_box: CenterBox) -> tuple[float, float]:
        left, top, width, height = self._extend_box(center_box, self.search_factor)
        return left + width / 2, top + height / 2

    def compute_template_rectangle(self, center_box: CenterBox) -> Rectangle:
        return self._extend_box(center_box, self.template_factor)

    def compute_search_rectangle(self, center_box: CenterBox, crop_px: int, scale_factor: float) -> Rectangle:
        return self._extend_box(center_box, self.search_factor * (crop_px / self.settings.search_px) * scale_factor)

    def _clip_finite(self, center_box: CenterBox, width: int, height: int) -> CenterBox:
        cx, w = self._clip_interval(center_box.cx, center_box.w, width)
        cy, h = self._clip_interval(center_box.cy, center_box.h, height)
        return CenterBox(cx, cy, w, h)

    def _clip_interval(self, center: float, size: float, limit: int) -> tuple[float, float]:
        """As published, a box that starts outside the frame is shifted into it, and one that ends outside is cut."""
        min_px = min(math.ceil(self.settings.min_size_px), limit)
        start = min(max(round(center - size / 2), 0), limit - min_px)
        size = float(min(max(round(size), min_px), limit - start))
        return start + size / 2, size

    def _extend_box(self, center_box: CenterBox, factor: float) -> Rectangle:
        # The result is truncated, so the margin must be the published decimal, not one a rounding error below it.
        (x, y, w, h), margin = self.to_box(center_box), round((factor - 1) / 2, 9)
        return Rectangle(int(x - w * margin), int(y - h * margin), max(1, int(w * factor)), max(1, int(h * factor)))
