"""The confidence features that need no further inference, and their running averages."""

import math
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from siamedge.runtime.boxes import CenterBox
from siamedge.runtime.decoders import Decoder
from siamedge.runtime.preprocessing.geometry import CropGeometry
from siamedge.runtime.tracking.confidence.classifier import FeatureVector
from siamedge.runtime.tracking.local_search import Detection


class Thumbnail(NamedTuple):
    """A small image of a box."""

    pattern: np.ndarray
    """Its pixels minus their mean color, as a unit vector."""
    contrast: float
    """Their standard deviation, on a logarithmic scale."""


class ConfidenceFeatures(NamedTuple):
    """The measurements of one detection."""

    score: float
    """The network's score, on a logarithmic scale. 0 for a head without a score."""
    peak: float
    """The score's distance from the mean of the score map, in standard deviations. 0 for a head without a map."""
    displacement: float
    """The distance from the previous box, in box sizes, up to 1."""
    thumbnail: Thumbnail


def compute_template_fractions(geometry: CropGeometry, box: CenterBox) -> tuple[float, float]:
    """Return the width and height of `box` as fractions of its template crop, whose scale is not the search crop's."""
    _, _, width, height = geometry.compute_template_rectangle(box)
    side_px, stretch = geometry.compute_template_crop_size(box.w, box.h), math.sqrt(width / height)
    return box.w / (side_px * stretch), box.h / (side_px / stretch)


@cache
def _get_mean_weights(count: int) -> np.ndarray:
    """A product with these takes a fraction of the time of `mean`, on so few values."""
    return np.full(count, 1 / count, np.float32)


def extract_thumbnail(crop: np.ndarray, box: CenterBox, size_px: int) -> Thumbnail:
    """Return the thumbnail of `box`, which is in the pixels of `crop` and relative to its center."""
    x, y, max_index = len(crop) / 2 + box.cx, len(crop) / 2 + box.cy, len(crop) - 2
    left, top = min(max(round(x - box.w / 2), 0), max_index), min(max(round(y - box.h / 2), 0), max_index)
    region = crop[top : max(round(y + box.h / 2), top + 2), left : max(round(x + box.w / 2), left + 2)]
    # Halving a sparse sample is nearly as smooth as INTER_AREA, at a fifth of its cost.
    image = cv2.resize(cv2.resize(region, (2 * size_px, 2 * size_px)), (size_px, size_px))
    pattern = image.astype(np.float32).reshape(-1, 3)
    pattern = (pattern - _get_mean_weights(len(pattern)).dot(pattern)).ravel()
    norm = math.sqrt(pattern.dot(pattern)) + 1e-3
    pattern /= norm
    return Thumbnail(pattern, math.log(norm / math.sqrt(pattern.size) + 2))


def extract_confidence_features(detection: Detection, decoder: Decoder, thumbnail_px: int) -> ConfidenceFeatures:
    """Return the features of `detection`. Call this before the next search overwrites its buffers."""
    box, raw_score, score_map, (session, previous_box, crop_box, _, slot), _ = detection
    thumbnail = extract_thumbnail(session.crops[slot], decoder.geometry.map_to_crop(crop_box, box), thumbnail_px)
    mean, deviation = cv2.meanStdDev(score_map)
    peak_height = raw_score - mean.item()
    peak = peak_height / (deviation.item() + 1e-9) if decoder.has_score_map else 0.0
    if not decoder.has_score:
        score = 0.0
    elif decoder.scores_probability:
        probability = min(max(raw_score, 1e-4), 1 - 1e-4)
        score = math.log(probability / (1 - probability)) / 4
    else:
        score = 2 * math.log(max(peak_height, 1e-6))
    distance_px = math.hypot(box.cx - previous_box.cx, box.cy - previous_box.cy)
    displacement = min(distance_px / math.sqrt(previous_box.w * previous_box.h), 1.0)
    return ConfidenceFeatures(score, peak, displacement, thumbnail)


class FeatureHistory:
    """Running averages of the features of a confirmed track, starting from the template's thumbnail."""

    def __init__(self, template: Thumbnail) -> None:
        self._pattern, self._contrast = template.pattern.copy(), template.contrast
        self._score = self._peak = self._initial_score = math.nan  # The first frame is not searched.

    def compute_stage1_features(self, features: ConfidenceFeatures) -> FeatureVector:
        """Return `features` relative to the averages, in the order of `STAGE1_FEATURES`."""
        if math.isnan(self._initial_score):
            self._score, self._peak, self._initial_score = features.score, features.peak, features.score
        pattern, contrast = features.thumbnail
        return (
            1.0,
            float(pattern.dot(self._pattern)) / (math.sqrt(self._pattern.dot(self._pattern)) + 1e-6),
            _clip_score_change(features.score - self._score),
            min(max(features.peak - self._peak, -4.0), 1.0),
            abs(contrast - self._contrast),
            features.displacement,
        )

    def compute_relative_score(self, features: ConfidenceFeatures) -> float:
        """Return the score relative to that of the track's first detection."""
        return _clip_score_change(features.score - self._initial_score)

    def update_averages(self, features: ConfidenceFeatures, rate: float) -> None:
        """Move the averages toward `features` by the fraction `rate`."""
        self._score += rate * (features.score - self._score)
        self._peak += rate * (features.peak - self._peak)
        self._contrast += rate * (features.thumbnail.contrast - self._contrast)
        cv2.accumulateWeighted(features.thumbnail.pattern, self._pattern, rate)


def _clip_score_change(change: float) -> float:
    return min(max(change, -3.0), 0.5)
