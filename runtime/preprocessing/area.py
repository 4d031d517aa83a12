"""The crop of OSTrack and the trackers that follow it: a square whose area is a multiple of the box's."""

import math

from siamedge.runtime.boxes import CenterBox
from siamedge.runtime.preprocessing.geometry import FactorGeometry, Rectangle


class AreaGeometry(FactorGeometry):
    """The side is `ceil(factor × sqrt(w × h))`. The box keeps `min_size_px` inside the frame."""

    default_padding = "black"
    # The published code pads the frame's last row and column too.
    excluded_border_px = 1

    def compute_template_crop_size(self, width: float, height: float) -> float:
        return self.template_factor * math.sqrt(width * height)

    def compute_search_scale(self, center_box: CenterBox) -> tuple[float, float]:
        scale = self._compute_side(center_box, self.search_factor) / self.settings.search_px
        return scale, scale

    def compute_template_rectangle(self, center_box: CenterBox) -> Rectangle:
        return self._center_square(center_box, self._compute_side(center_box, self.template_factor))

    def compute_search_rectangle(self, center_box: CenterBox, crop_px: int, scale_factor: float) -> Rectangle:
        side = self._compute_side(center_box, self.search_factor) * crop_px / self.settings.search_px * scale_factor
        return self._center_square(center_box, max(1, round(side)))

    def _clip_finite(self, center_box: CenterBox, width: int, height: int) -> CenterBox:
        cx, w = self._clip_interval(center_box.cx, center_box.w, width)
        cy, h = self._clip_interval(center_box.cy, center_box.h, height)
        return CenterBox(cx, cy, w, h)

    def _clip_interval(self, center: float, size: float, limit: int) -> tuple[float, float]:
        margin = min(self.settings.min_size_px, limit)
        start, end = min(max(center - size / 2, 0), limit - margin), min(max(center + size / 2, margin), limit)
        size = float(max(end - start, margin))
        return start + size / 2, size

    @staticmethod
    def _compute_side(center_box: CenterBox, factor: float) -> int:
        return max(1, math.ceil(math.sqrt(center_box.w * center_box.h) * factor))

    @staticmethod
    def _center_square(center_box: CenterBox, side: int) -> Rectangle:
        return Rectangle(round(center_box.cx - side / 2), round(center_box.cy - side / 2), side, side)
