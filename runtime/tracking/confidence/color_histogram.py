"""Color histograms of a box and its surroundings. Unlike a thumbnail, they tolerate rotation and deformation."""

import math
from functools import cache

import cv2
import numpy as np

from siamedge.runtime.bundle.stages import ColorSettings

# From BGR to brightness, red against green, and blue against yellow.
_OPPONENT_TRANSFORM = np.array([[1 / 3, 0, 1.5], [1 / 3, -1.5, -0.75], [1 / 3, 1.5, -0.75]], np.float32)


class _OpponentBins:
    """The lookup tables that depend only on the settings."""

    def __init__(self, settings: ColorSettings) -> None:
        self._bin_count = count = settings.bin_count
        self.pixel_offsets = (np.arange(settings.sample_px, dtype=np.float32) + 0.5) / settings.sample_px - 0.5
        self._transform = _OPPONENT_TRANSFORM * (count / 256)
        self._origins = np.tile(np.array([0, count / 2, count / 2], np.float32), (settings.sample_px**2, 1))
        self._strides = np.array([count**2, count, 1], np.float32)  # An integer product would not use BLAS.
        bin_distances = np.arange(count)[:, None] - np.arange(count)
        self._kernel = np.exp(-0.5 * (bin_distances / settings.smoothing_bins) ** 2).astype(np.float32)
        self._kernel /= self._kernel.sum(0)

    def compute_histogram(self, pixels: np.ndarray, weights: np.ndarray, gain: float) -> np.ndarray:
        """Return the square root of the smoothed histogram of `gain * pixels`, which is a unit vector."""
        count, kernel = self._bin_count, self._kernel
        coordinates = np.floor(pixels @ (gain * self._transform) + self._origins)
        indices = (coordinates.clip(0, count - 1) @ self._strides).astype(np.intp)
        totals = np.bincount(indices, weights, count**3).astype(np.float32).reshape(count, -1)
        return np.sqrt(kernel @ (kernel @ totals).reshape(count, count, count) @ kernel.T).ravel()


_get_bins = cache(_OpponentBins)


class ColorHistogram:
    """The histograms for a box at the center of a BGR `crop`. `width` and `height` are fractions of its side."""

    def __init__(self, crop: np.ndarray, width: float, height: float, settings: ColorSettings) -> None:
        self._bins = _get_bins(settings)
        sample = cv2.resize(cv2.resize(crop, (2 * settings.sample_px,) * 2), (settings.sample_px,) * 2)
        self._pixels, offsets = sample.reshape(-1, 3).astype(np.float32), self._bins.pixel_offsets
        squared_radii = ((2 / width * offsets) ** 2 + (2 / height * offsets[:, None]) ** 2).ravel()
        self._box_weights = _normalize_weights(np.maximum(1 - squared_radii, 0))
        outer_weights = _normalize_weights((squared_radii > settings.surroundings_radius**2).astype(np.float32))
        self._gain = settings.normalized_level / (
            sum((outer_weights @ self._pixels).tolist()) / 3 + settings.dark_level
        )
        self._box = self._bins.compute_histogram(self._pixels, self._box_weights, self._gain)
        self._surroundings = self._bins.compute_histogram(self._pixels, outer_weights, self._gain)

    def compute_distances(self, reference: "ColorHistogram") -> tuple[float, float]:
        """Return the Hellinger distances, from 0 to 1, of this box to the box and the surroundings of `reference`.

        Brighter surroundings can mean more light or another background, so the box is normalized with its own gain
        and with that of `reference`, and the result with the smaller box distance is returned.
        """
        boxes = (self._box, self._bins.compute_histogram(self._pixels, self._box_weights, reference._gain))
        return min(
            (_compute_hellinger(box, reference._box), _compute_hellinger(box, reference._surroundings)) for box in boxes
        )


def _normalize_weights(weights: np.ndarray) -> np.ndarray:
    weights += 1e-9  # An empty region becomes uniform.
    return weights / weights.sum()


def _compute_hellinger(first: np.ndarray, second: np.ndarray) -> float:
    return math.sqrt(max(1 - float(first @ second), 0))
