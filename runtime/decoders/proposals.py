"""What decoders share that choose among one regressed box for each cell or anchor."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from siamedge.runtime.boxes import CenterBox
from siamedge.runtime.bundle.manifest import PEAK_INDEX
from siamedge.runtime.bundle.settings import ProposalSettings
from siamedge.runtime.decoders.base import DecodedBox, Decoder, Maps
from siamedge.runtime.errors import ExportError

Settings = TypeVar("Settings", bound=ProposalSettings)
MIN_SIZE_PX, MAX_SIZE_PX = np.float32(1e-3), np.float32(1e9)
# Penalizing this many proposals one by one costs about as much as penalizing the whole map.
MAX_SCALAR_PENALTIES = 8


class ProposalDecoder(Decoder[Settings]):
    """Prefers boxes that are near the previous one and keep its size and aspect ratio."""

    def __init__(self, settings: Settings, score_map_size: int) -> None:
        super().__init__(settings, score_map_size)
        hann = np.hanning(score_map_size)
        self._window = (np.outer(hann, hann) * settings.window_influence).astype(np.float32)

    def validate_outputs(self, maps: Maps) -> None:
        super().validate_outputs(maps)
        cls = maps["cls"]
        if cls.shape[1] > 1 and cls.min() >= 0 and np.allclose(sum(np.split(cls, 2, axis=1)), 1, atol=1e-4):
            raise ExportError("'cls' holds probabilities, but the decoder reads logits. Return it before the softmax.")

    def compute_scores(self, logits: np.ndarray) -> np.ndarray:
        """Return the softmax of the second half of the channels against the first."""
        half = logits.shape[1] // 2
        return 1 / (1 + np.exp(np.minimum(logits[0, :half] - logits[0, half:], 80)))

    def compute_sizes(self, loc: np.ndarray) -> np.ndarray:
        """Return widths and heights from distances to the left, top, right and bottom."""
        return loc[:2] + loc[2:]

    def compute_penalty(self, sizes: np.ndarray, previous: CenterBox) -> np.ndarray:
        """Return the scale and aspect penalty of (2, ...) widths and heights in crop pixels."""
        w, h = np.minimum(np.maximum(sizes, MIN_SIZE_PX), MAX_SIZE_PX)
        return self._penalize_size(w, h, previous, np.maximum)

    def _penalize_size(self, w: Any, h: Any, previous: CenterBox, maximum: Callable[[Any, Any], Any]) -> Any:
        """Return the penalty, which is at most 1, of float32 arrays or scalars. `maximum` is that of their type."""
        settings = self.settings
        margin, aspect = settings.context * (w + h), w / h * (previous.h / previous.w)
        scale = np.sqrt((w + margin) * (h + margin)) / settings.template_px
        return np.exp((1 - maximum(aspect, 1 / aspect) * maximum(scale, 1 / scale)) * settings.penalty_k)

    def apply_window(self, scores: np.ndarray, top: int = 0, left: int = 0) -> np.ndarray:
        size = scores.shape[-1]
        return scores * (1 - self.settings.window_influence) + self._window[top : top + size, left : left + size]


class ArgmaxDecoder(ProposalDecoder[Settings]):
    """Takes the box of the best cell and anchor, with no upsampling."""

    def decode(self, maps: Maps, previous: CenterBox, *, windowed: bool = True) -> DecodedBox:
        return self.decode_region(maps, previous, 0, 0, windowed=windowed)

    def decode_region(
        self, maps: Maps, previous: CenterBox, top: int, left: int, *, windowed: bool = True
    ) -> DecodedBox:
        settings, scores, full_size = self.settings, self.compute_scores(maps["cls"]), self.score_map_size
        size, loc = scores.shape[-1], maps["loc"].reshape(4, len(scores), *maps["loc"].shape[2:])
        sizes = self.compute_sizes(loc)
        if PEAK_INDEX in maps:  # The graph regressed only this cell.
            best, box_index = maps[PEAK_INDEX].item(0), 0
            penalized_score = scores.item(best)
        else:
            best, penalized_score = self._find_best(scores, sizes, previous, (top, left) if windowed else None)
            box_index = best
        anchor, cell = divmod(best, size * size)
        row, column = divmod(cell, size)
        dx, dy = self.compute_offset(loc.reshape(4, -1)[:, box_index].tolist(), anchor, row, column)
        dx += (left + column - full_size // 2) * settings.stride_px
        dy += (top + row - full_size // 2) * settings.stride_px
        w, h = sizes.reshape(2, -1)[:, box_index].tolist()
        size_rate = self.compute_size_rate(penalized_score) if windowed else 1.0
        score_map = scores[anchor]
        if size < full_size:
            score_map = np.zeros((full_size, full_size), np.float32)
            score_map[top : top + size, left : left + size] = scores[anchor]
        return DecodedBox(self.blend_box(previous, CenterBox(dx, dy, w, h), size_rate), scores.item(best), score_map)

    def _find_best(
        self, scores: np.ndarray, sizes: np.ndarray, previous: CenterBox, window_origin: tuple[int, int] | None
    ) -> tuple[int, float]:
        """Return the flat index of the best proposal after the penalty and the window, and its penalized score.

        The penalty only lowers a score, so it is applied to the leading proposal until the leader already has it.
        """
        ranks = self.apply_window(scores, *window_origin) if window_origin else scores.copy()
        size, settings = scores.shape[-1], self.settings
        penalized: dict[int, float] = {}
        while (best := int(ranks.argmax())) not in penalized and len(penalized) < MAX_SCALAR_PENALTIES:
            if not settings.penalty_k:
                return best, scores.item(best)
            w = min(max(sizes.flat[best], MIN_SIZE_PX), MAX_SIZE_PX)
            h = min(max(sizes.flat[best + scores.size], MIN_SIZE_PX), MAX_SIZE_PX)
            rank = self._penalize_size(w, h, previous, max) * scores.flat[best]
            penalized[best] = float(rank)
            if window_origin:
                row, column = window_origin[0] + best // size % size, window_origin[1] + best % size
                rank = rank * (1 - settings.window_influence) + self._window[row, column]
            ranks.flat[best] = rank
        if best in penalized:
            return best, penalized[best]
        scores = self.compute_penalty(sizes, previous) * scores
        best = int((self.apply_window(scores, *window_origin) if window_origin else scores).argmax())
        return best, scores.item(best)

    def compute_size_rate(self, penalized_score: float) -> float:
        return penalized_score * self.settings.size_rate

    @abstractmethod
    def compute_offset(self, loc: list[float], anchor: int, row: int, column: int) -> tuple[float, float]:
        """Return the offset in crop pixels to a box's center from its cell, which is at `row` and `column`."""
