"""The box head of HiT, AsymTrack and MixFormerV2: one box, no window, and at most one score."""

import math

from siamedge.runtime.boxes import CenterBox
from siamedge.runtime.bundle.settings import BoxSettings
from siamedge.runtime.decoders.base import DecodedBox, Decoder, Maps
from siamedge.runtime.errors import ExportError

# A regressed fraction may leave [0, 1] a little. Pixel coordinates leave it by far more than this.
MAX_FRACTION = 2


class BoxDecoder(Decoder[BoxSettings]):
    has_score_map = False

    def __init__(self, settings: BoxSettings, score_map_size: int) -> None:
        super().__init__(settings, score_map_size)
        self.has_score, self.span_px = settings.has_score, settings.search_px - settings.template_px / 2

    def validate_outputs(self, maps: Maps) -> None:
        if any(array.shape[2:] != (1, 1) for array in maps.values()):
            raise ExportError(f"The box decoder reads one box, but the outputs are {[a.shape for a in maps.values()]}.")
        if abs(maps["box"]).max() > MAX_FRACTION:
            raise ExportError("'box' must hold cx, cy, w and h as fractions of the search crop, not as pixels.")

    def decode(self, maps: Maps, previous: CenterBox, *, windowed: bool = True) -> DecodedBox:
        search_px = self.settings.search_px
        cx, cy, w, h = (value * search_px for value in maps["box"][0].ravel().tolist())
        crop_box = CenterBox(cx - search_px / 2, cy - search_px / 2, w, h)
        score = (1 + math.tanh(maps["score"].item(0) / 2)) / 2 if self.has_score else 1.0
        return DecodedBox(self.blend_box(previous, crop_box, self.settings.size_rate if windowed else 1.0), score)
