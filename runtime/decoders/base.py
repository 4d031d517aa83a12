"""The contract of a decoder."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from siamedge.runtime.boxes import CenterBox
from siamedge.runtime.bundle.settings import DecoderSettings
from siamedge.runtime.errors import ExportError
from siamedge.runtime.preprocessing.geometry import create_geometry

Maps = Mapping[str, np.ndarray]
Settings = TypeVar("Settings", bound=DecoderSettings)
NO_SCORE_MAP = np.zeros((1, 1), np.float32)


class DecodedBox(NamedTuple):
    center_box: CenterBox
    """In frame pixels, before clipping."""
    score: float
    """The network's own score at the peak."""
    scores: np.ndarray = NO_SCORE_MAP
    """The score of every cell, for a head that has a score map."""


def check_fractions(maps: Maps, *names: str) -> None:
    """Raise ExportError unless these outputs lie from 0 to 1."""
    for name in names:
        if maps[name].min() < 0 or maps[name].max() > 1:
            raise ExportError(
                f"{name!r} has values from {maps[name].min():.3g} to {maps[name].max():.3g}, but the decoder reads it "
                "after a sigmoid. Check [outputs] and the decoder's settings."
            )


class Decoder(ABC, Generic[Settings]):
    """Turns a network's outputs into the next box. It has no state, so targets and threads share one."""

    scores_probability = True
    """Whether `DecodedBox.score` is from 0 to 1."""
    scores_heatmap = False
    """Whether the scores were trained as a Gaussian at the center, whose peak is far below a classifier's."""
    has_score = has_score_map = True
    """Whether `DecodedBox.score` and `DecodedBox.scores` come from the network. Otherwise they are constants."""
    regresses_size = True
    """Whether one crop's outputs give the target's size. Otherwise the size comes from comparing scales."""
    scale_factors: tuple[float, ...] = (1.0,)
    """The scale of each search crop. The first is 1."""
    peak_window: np.ndarray | None = None
    """The PEAK_WEIGHTS with which a search graph finds the peak by itself. None if the peak depends on the boxes."""

    def __init__(self, settings: Settings, score_map_size: int) -> None:
        self.settings, self.score_map_size = settings, score_map_size
        self.geometry = create_geometry(settings)
        self.max_size_rate = settings.size_rate
        """The largest fraction of a change in size that one frame applies."""
        self.span_px = float((score_map_size - 1) * settings.stride_px)
        """The width of the part of the search crop in which the target's center can be found."""

    @abstractmethod
    def decode(self, maps: Maps, previous: CenterBox, *, windowed: bool = True) -> DecodedBox:
        """Decode the outputs for the search crops around `previous`.

        Args:
            maps: Each output, with shape (crops, channels, score_map_size, score_map_size).
            previous: The box that the crops were cut around.
            windowed: Whether to apply the cosine window and the size smoothing, which favor `previous`.
        """

    def decode_region(self, maps: Maps, previous: CenterBox, top: int, left: int) -> DecodedBox:
        """Decode the maps of a smaller crop, whose first cell is at row `top` and column `left` of the full maps."""
        padded = {}
        for name, region in maps.items():
            size = region.shape[2]
            padded[name] = np.empty((*region.shape[:2], self.score_map_size, self.score_map_size), np.float32)
            padded[name][:] = self.get_fill_value(name, region)
            padded[name][:, :, top : top + size, left : left + size] = region
        return self.decode(padded, previous)

    def blend_box(self, previous: CenterBox, crop_box: CenterBox, size_rate: float) -> CenterBox:
        """Return `crop_box` in frame pixels, with its size blended into that of `previous` at `size_rate`."""
        cx, cy, w, h = self.geometry.map_to_frame(previous, crop_box)
        return CenterBox(cx, cy, previous.w + size_rate * (w - previous.w), previous.h + size_rate * (h - previous.h))

    def get_fill_value(self, name: str, region: np.ndarray) -> np.ndarray | float:
        """Return the value of the output `name` for the cells outside `region`."""
        return float(region.min())

    def validate_outputs(self, maps: Maps) -> None:
        """Check the source network's outputs at export.

        Raises:
            ExportError: They cannot be what this decoder reads.
        """
        if len({size for array in maps.values() for size in array.shape[2:]}) > 1:
            raise ExportError(
                f"The maps must be square and alike, but are {[array.shape[1:] for array in maps.values()]}."
            )
        for name in self.settings.distance_outputs:
            if maps[name].min() < 0:
                raise ExportError(
                    f"{name!r} has negative values, but the decoder reads distances. "
                    "Return them after exp, or check the decoder."
                )
