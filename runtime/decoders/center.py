"""The center head of OSTrack, VitTrack and LightFC."""

import numpy as np

from siamedge.runtime.boxes import CenterBox
from siamedge.runtime.bundle.manifest import PEAK_INDEX
from siamedge.runtime.bundle.settings import CenterSettings
from siamedge.runtime.decoders.base import DecodedBox, Decoder, Maps, check_fractions


class CenterDecoder(Decoder[CenterSettings]):
    scores_heatmap = True

    def __init__(self, settings: CenterSettings, score_map_size: int) -> None:
        super().__init__(settings, score_map_size)
        hann = np.hanning(score_map_size + 2)[1:-1]
        self.peak_window: np.ndarray = (1 + settings.window_influence * (np.outer(hann, hann) - 1)).astype(np.float32)

    def validate_outputs(self, maps: Maps) -> None:
        super().validate_outputs(maps)
        check_fractions(maps, "score", "size")

    def decode(self, maps: Maps, previous: CenterBox, *, windowed: bool = True) -> DecodedBox:
        scores, map_size, search_px = maps["score"][0, 0], self.score_map_size, self.settings.search_px
        if PEAK_INDEX in maps:  # The graph regressed only this cell. A second argmax could round to another.
            peak, index = maps[PEAK_INDEX].item(0), 0
        else:
            peak = index = int((scores * self.peak_window if windowed else scores).argmax())
        (row, column), offsets, sizes = divmod(peak, map_size), maps["offset"], maps["size"]
        second = index + sizes.shape[2] * sizes.shape[3]
        dx, dy, w, h = offsets.item(index), offsets.item(second), sizes.item(index), sizes.item(second)
        cx, cy = ((column + dx) / map_size - 0.5) * search_px, ((row + dy) / map_size - 0.5) * search_px
        size_rate = self.settings.size_rate if windowed else 1.0
        center_box = self.blend_box(previous, CenterBox(cx, cy, w * search_px, h * search_px), size_rate)
        return DecodedBox(center_box, scores.item(row, column), scores)
