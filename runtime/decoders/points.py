"""The anchor-free decoder of NanoTrack, SiamBAN, FEAR, LightTrack and SiamFC++."""

import numpy as np

from siamedge.runtime.bundle.settings import PointsSettings
from siamedge.runtime.decoders.base import Maps, check_fractions
from siamedge.runtime.decoders.proposals import ArgmaxDecoder


class PointsDecoder(ArgmaxDecoder[PointsSettings]):
    def __init__(self, settings: PointsSettings, score_map_size: int) -> None:
        super().__init__(settings, score_map_size)
        self.max_size_rate = self.compute_size_rate(1.0)
        if not settings.penalty_k:  # Adding this to the scores ranks them as `apply_window` does.
            self.peak_window = self._window / np.float32(max(1 - settings.window_influence, 1e-6))

    def validate_outputs(self, maps: Maps) -> None:
        super().validate_outputs(maps)
        if self.settings.score_type == "probability":
            check_fractions(maps, "cls")

    def compute_scores(self, logits: np.ndarray) -> np.ndarray:
        if self.settings.score_type == "softmax":
            return super().compute_scores(logits)
        return 1 / (1 + np.exp(np.minimum(-logits[0], 80))) if self.settings.score_type == "logit" else logits[0]

    def compute_sizes(self, loc: np.ndarray) -> np.ndarray:
        return loc[2:] - loc[:2] + 1 if self.settings.box_type == "corners" else super().compute_sizes(loc)

    def compute_size_rate(self, penalized_score: float) -> float:
        settings = self.settings
        return super().compute_size_rate(penalized_score) ** settings.size_rate_power if settings.smooth_size else 1.0

    def compute_offset(self, loc: list[float], anchor: int, row: int, column: int) -> tuple[float, float]:
        if self.settings.box_type == "distances":
            return (loc[2] - loc[0]) / 2, (loc[3] - loc[1]) / 2
        # Corners are measured from the crop's top left, where the first cell has one position for every crop size.
        stride_px = self.settings.stride_px
        first_cell_px = self.settings.search_px // 2 - self.score_map_size // 2 * stride_px
        cell_x, cell_y = first_cell_px + column * stride_px, first_cell_px + row * stride_px
        return (loc[0] + loc[2]) / 2 - cell_x, (loc[1] + loc[3]) / 2 - cell_y
