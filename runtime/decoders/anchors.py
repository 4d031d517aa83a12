"""The anchor-based decoder of SiamRPN and SiamRPN++."""

import math

import numpy as np

from siamedge.runtime.bundle.settings import AnchorsSettings
from siamedge.runtime.decoders.proposals import ArgmaxDecoder


class AnchorsDecoder(ArgmaxDecoder[AnchorsSettings]):
    def __init__(self, settings: AnchorsSettings, score_map_size: int) -> None:
        super().__init__(settings, score_map_size)
        self._anchor_sizes = np.array(settings.anchors, np.float32).T[:, :, None, None]

    def compute_sizes(self, loc: np.ndarray) -> np.ndarray:
        return self._anchor_sizes * np.exp(np.minimum(loc[2:], math.log(1e6)))

    def compute_offset(self, loc: list[float], anchor: int, row: int, column: int) -> tuple[float, float]:
        w, h = self.settings.anchors[anchor]
        return loc[0] * w, loc[1] * h
