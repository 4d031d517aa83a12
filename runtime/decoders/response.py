"""SiamFC's decoder."""

import math

import cv2
import numpy as np

from siamedge.runtime.boxes import CenterBox
from siamedge.runtime.bundle.settings import ResponseSettings
from siamedge.runtime.decoders.base import DecodedBox, Decoder, Maps
from siamedge.runtime.decoders.upsample import BicubicPeakFinder, compute_upper_bound, find_maximum


class ResponseDecoder(Decoder[ResponseSettings]):
    scores_probability = False
    regresses_size = False

    def __init__(self, settings: ResponseSettings, score_map_size: int) -> None:
        super().__init__(settings, score_map_size)
        half = settings.scale_count // 2
        self.scale_factors = tuple(settings.scale_step**power for power in sorted(range(-half, half + 1), key=abs))
        self._finder = BicubicPeakFinder(score_map_size, score_map_size * settings.upsample)
        hann = np.hanning(self._finder.size)
        self._hann = (hann / hann.sum()).astype(np.float32)
        self._coarse_window = cv2.resize(np.outer(self._hann, self._hann), (2 * score_map_size, 2 * score_map_size))

    def get_fill_value(self, name: str, region: np.ndarray) -> np.ndarray:
        """The border's mean keeps the map's sum, and so the window's weight, near those of the full map."""
        rows, columns = region[:, :, [0, -1]], region[..., [0, -1]]
        return (rows.mean((2, 3), keepdims=True) + columns.mean((2, 3), keepdims=True)) / 2

    def _select_scale(self, responses: np.ndarray, coarse_maps: list[np.ndarray]) -> int:
        """Return the scale with the highest penalized peak. Bounds from the coarse maps usually leave only one."""
        if len(coarse_maps) == 1:
            return 0
        gains = [1.0, *[self.settings.scale_penalty] * (len(coarse_maps) - 1)]
        lower_bounds = [gain * cv2.minMaxLoc(coarse)[1] for gain, coarse in zip(gains, coarse_maps, strict=True)]
        best = lower_bounds.index(max(lower_bounds))
        candidates = [
            index
            for index, coarse in enumerate(coarse_maps)
            if index == best or gains[index] * cv2.minMaxLoc(compute_upper_bound(coarse))[1] >= lower_bounds[best]
        ]
        if len(candidates) == 1:
            return best
        return max(candidates, key=lambda i: gains[i] * self._finder.find_peak(responses[i], coarse_maps[i])[0])

    def decode(self, maps: Maps, previous: CenterBox, *, windowed: bool = True) -> DecodedBox:
        settings, finder, responses = self.settings, self._finder, maps["response"][:, 0]
        if not math.isfinite(responses.sum()):
            return DecodedBox(CenterBox(*[math.nan] * 4), math.nan, responses[0])
        coarse_maps = [finder.upsample_coarsely(response) for response in responses]
        best = self._select_scale(responses, coarse_maps)
        response, coarse, scale_factor = responses[best], coarse_maps[best], self.scale_factors[best]

        if windowed:
            minimum, influence = finder.estimate_minimum(response, coarse), settings.window_influence
            shifted = response - minimum
            gain = (1 - influence) / (finder.compute_sum(shifted) + 1e-16)
            rows, columns = finder.find_peak_region(
                cv2.addWeighted(coarse, gain, self._coarse_window, influence, -gain * minimum)
            )
            window = self._hann[rows, None] * (self._hann[columns] * influence)
            _, row, column = find_maximum(finder.upsample_region(shifted * gain, rows, columns) + window, rows, columns)
            score = float(finder.interpolate(response, row, column))
        else:
            score, row, column = finder.find_peak(response, coarse)

        center, step_px = (finder.size - 1) / 2, settings.stride_px / settings.upsample * scale_factor
        offset = CenterBox((column - center) * step_px, (row - center) * step_px, 0, 0)
        cx, cy, _, _ = self.geometry.map_to_frame(previous, offset)
        growth = 1 + settings.size_rate * (scale_factor - 1)
        return DecodedBox(CenterBox(cx, cy, previous.w * growth, previous.h * growth), score, response)
