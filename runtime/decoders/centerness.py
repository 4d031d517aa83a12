"""The decoder of SiamCAR and SiamDCFF."""

import math

import numpy as np

from siamedge.runtime.boxes import CenterBox
from siamedge.runtime.bundle.settings import CenternessSettings
from siamedge.runtime.decoders.base import DecodedBox, Maps
from siamedge.runtime.decoders.proposals import ProposalDecoder
from siamedge.runtime.decoders.upsample import BicubicPeakFinder, find_maximum

# The limits on the distances that bound the second, finer peak search, as fractions of the template's side.
REGION_FRACTIONS = (0.1, 0.44)
_BACKGROUND_LOGITS = np.array([20, 0], np.float32)[:, None, None]


class CenternessDecoder(ProposalDecoder[CenternessSettings]):
    def __init__(self, settings: CenternessSettings, score_map_size: int) -> None:
        super().__init__(settings, score_map_size)
        self._finder = BicubicPeakFinder(score_map_size, (score_map_size - 1) * settings.stride_px + 1)
        self.max_size_rate = settings.size_rate if settings.smooth_size else 1.0
        self._region_px = [int(fraction * settings.template_px) for fraction in REGION_FRACTIONS]

    def get_fill_value(self, name: str, region: np.ndarray) -> np.ndarray | float:
        return float(region.min()) if name == "cen" else _BACKGROUND_LOGITS if name == "cls" else 1.0

    def decode(self, maps: Maps, previous: CenterBox, *, windowed: bool = True) -> DecodedBox:
        settings, finder, map_size = self.settings, self._finder, self.score_map_size
        loc, logits, scores = maps["loc"][0], maps["cen"][0, 0], self.compute_scores(maps["cls"])[0]
        minimum = logits.item(logits.argmin())
        spread = logits.item(logits.argmax()) - minimum
        centerness = (logits - minimum) / spread if spread != 0 else np.ones_like(logits)
        penalized = self.compute_penalty(self.compute_sizes(loc), previous) * scores * centerness
        if not math.isfinite(penalized.item(penalized.argmax())):
            return DecodedBox(CenterBox(*[math.nan] * 4), math.nan, scores)

        _, row, column = finder.find_peak(self.apply_window(penalized) if windowed else penalized)
        cell = [min(map_size - 1, round(index * map_size / finder.size)) for index in (row, column)]
        min_px, max_px = self._region_px
        margins = (column, row, finder.size - column, finder.size - row)
        distances = zip(loc[:, cell[0], cell[1]].tolist(), margins, strict=True)
        left, top, right, bottom = (int(min(max(d, min_px), max_px, margin) / 2) for d, margin in distances)
        rows, columns = slice(row - top, row + bottom + 1), slice(column - left, column + right + 1)
        if spread != 0:  # A flat map has no peak of its own to move to.
            _, row, column = find_maximum(finder.upsample_region(penalized, rows, columns), rows, columns)

        size = self.compute_sizes(finder.interpolate(loc, row, column))
        score, size_rate = float(finder.interpolate(scores, row, column)), 1.0
        if settings.smooth_size and windowed:
            # This penalty takes the size in frame pixels: a quirk that the published settings are tuned to.
            frame_size = size * np.array(self.geometry.compute_search_scale(previous), size.dtype)
            size_rate = float(self.compute_penalty(frame_size, previous)) * score * settings.size_rate
        center = (finder.size - 1) / 2
        crop_box = CenterBox(column - center, row - center, float(size[0]), float(size[1]))
        return DecodedBox(self.blend_box(previous, crop_box, size_rate), score, scores)
