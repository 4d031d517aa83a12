"""The crop of SiamFC and the pysot trackers: a square around the box plus a margin of context."""

import math

from siamedge.runtime.boxes import Box, CenterBox
from siamedge.runtime.bundle.settings import DecoderSettings
from siamedge.runtime.errors import InputError
from siamedge.runtime.preprocessing.geometry import CropGeometry, Rectangle


class ContextGeometry(CropGeometry):
    """Both crops have one magnification."""

    def __init__(self, settings: DecoderSettings) -> None:
        super().__init__(settings)
        if settings.template_factor or settings.search_factor:
            raise InputError(
                "crop='context' is sized by `context`. template_factor and search_factor need another crop."
            )

    def compute_template_crop_size(self, width: float, height: float) -> float:
        margin = self.settings.context * (width + height)
        return math.sqrt((width + margin) * (height + margin))

    def compute_search_scale(self, center_box: CenterBox) -> tuple[float, float]:
        scale = self.compute_template_crop_size(center_box.w, center_box.h) / self.settings.template_px
        return scale, scale

    def compute_template_rectangle(self, center_box: CenterBox) -> Rectangle:
        return self.compute_search_rectangle(center_box, self.settings.template_px, 1.0)

    def compute_search_rectangle(self, center_box: CenterBox, crop_px: int, scale_factor: float) -> Rectangle:
        cx, cy, w, h = center_box
        side = max(
            1, round(self.compute_template_crop_size(w, h) * (crop_px / self.settings.template_px) * scale_factor)
        )
        if self.settings.centers_on_pixels:
            return Rectangle(round(cx - (side - 1) / 2), round(cy - (side - 1) / 2), side, side)
        return Rectangle(math.floor(cx - (side + 1) / 2 + 0.5), math.floor(cy - (side + 1) / 2 + 0.5), side, side)

    def from_initial_box(self, box: Box) -> CenterBox:
        return CenterBox(box.x + (box.w - 1) / 2, box.y + (box.h - 1) / 2, box.w, box.h)

    def from_box(self, box: Box) -> CenterBox:
        return self.from_initial_box(box) if self.settings.centers_on_pixels else super().from_box(box)

    def to_box(self, center_box: CenterBox) -> Box:
        cx, cy, w, h = center_box
        if self.settings.centers_on_pixels:
            return Box(cx - (w - 1) / 2, cy - (h - 1) / 2, w, h)
        return super().to_box(center_box)
