"""The confidence stage: a first-stage classifier on every frame, and a second one when its confidence is low."""

import copy
import math
from typing import NamedTuple

import cv2
import numpy as np

from siamedge.runtime.boxes import CenterBox
from siamedge.runtime.engines import Arrays
from siamedge.runtime.preprocessing.frames import Frame
from siamedge.runtime.tracking.confidence.appearance import AppearanceDistances, AppearanceModel
from siamedge.runtime.tracking.confidence.classifier import (
    ConfidenceClassifier,
    ConfidenceEstimate,
    get_default_weights,
)
from siamedge.runtime.tracking.confidence.confirmation import TrackStatus, compute_next_status
from siamedge.runtime.tracking.confidence.features import (
    ConfidenceFeatures,
    FeatureHistory,
    compute_template_fractions,
    extract_confidence_features,
    extract_thumbnail,
)
from siamedge.runtime.tracking.local_search import Detection, LocalSearch


class ScoredDetection(NamedTuple):
    """A detection with its confidence. It refers to no session buffer, so it stays valid after later searches."""

    center_box: CenterBox
    score: float
    features: ConfidenceFeatures
    estimate: ConfidenceEstimate
    next_state: Arrays


class _CachedAppearance(NamedTuple):
    """The last frame on which the template graph ran for the track since it became unconfirmed."""

    pattern: np.ndarray
    reference_age: int
    distances: AppearanceDistances
    confidence: float


class ConfidenceEstimator:
    """Scores one target's detections. Methods that take a `ScoredDetection` expect the result of `run_stage1`."""

    def __init__(self, local_search: LocalSearch, initial_box: CenterBox) -> None:
        network, decoder = local_search.network, local_search.decoder
        self._decoder, self._settings = decoder, network.stages.confidence
        self._classifier = ConfidenceClassifier(network.confidence or get_default_weights(decoder))
        self.reset_appearance(local_search, initial_box)

    def reset_appearance(self, local_search: LocalSearch, initial_box: CenterBox) -> None:
        """Restart the appearance model and the averages from the current template, which is of `initial_box`."""
        self._appearance = AppearanceModel(local_search, initial_box)
        crop, (width, height) = (
            local_search.template_crop,
            compute_template_fractions(self._decoder.geometry, initial_box),
        )
        crop_box = CenterBox(0, 0, width * len(crop), height * len(crop))
        self._history = FeatureHistory(extract_thumbnail(crop, crop_box, self._settings.thumbnail_px))
        self._cached: _CachedAppearance | None = None

    def fork(self) -> "ConfidenceEstimator":
        """Return a copy for scoring candidates. Scoring one with this estimator could start its averages."""
        estimator = copy.copy(self)
        estimator._history = copy.copy(self._history)
        return estimator

    def run_stage1(self, detection: Detection) -> ScoredDetection:
        """Return the result of the latest search with its features and its first-stage estimate."""
        features = extract_confidence_features(detection, self._decoder, self._settings.thumbnail_px)
        estimate = self._classifier.run_stage1(self._history.compute_stage1_features(features))
        return ScoredDetection(detection.center_box, detection.score, features, estimate, detection.next_state)

    def estimate_confidence(self, frame: Frame, detection: ScoredDetection, status: TrackStatus) -> ScoredDetection:
        """Return the track's own `detection` with its final estimate, from the second stage if that is needed."""
        if not status.is_unconfirmed and detection.estimate.confidence >= self._settings.stage2_threshold:
            return detection
        if self._cached:
            rescored = self._run_stage2(detection, self._cached.distances, status)
            if self._is_cache_valid(self._cached, rescored, status):
                return rescored
        distances = self._appearance.compute_distances(frame, detection.center_box)
        rescored = self._run_stage2(detection, distances, status)
        self._cached = _CachedAppearance(
            detection.features.thumbnail.pattern, status.reference_age, distances, rescored.estimate.confidence
        )
        if status.is_unconfirmed:
            return rescored
        # The first stage decided that the second would run, so calibration needs its features too.
        return rescored._replace(
            estimate=rescored.estimate._replace(stage1_features=detection.estimate.stage1_features)
        )

    def score_candidate(self, frame: Frame, candidate: ScoredDetection, status: TrackStatus) -> ScoredDetection:
        """Return a re-detection `candidate` with its second-stage estimate."""
        return self._run_stage2(candidate, self._appearance.compute_distances(frame, candidate.center_box), status)

    def update_appearance_model(self, frame: Frame, detection: ScoredDetection, status: TrackStatus) -> TrackStatus:
        """Return the status after the track's final `detection`, and learn from it if that status is confirmed."""
        status = compute_next_status(status, detection.estimate, self._settings)
        if not status.is_unconfirmed:
            self._cached = None
            if status.reference_age == 0:
                self._appearance.set_reference(frame, detection.center_box)
            rate = self._settings.learning_rate * detection.estimate.confidence
            self._history.update_averages(detection.features, rate)
        return status

    def _is_cache_valid(self, cached: _CachedAppearance, rescored: ScoredDetection, status: TrackStatus) -> bool:
        settings, frame_count = self._settings, status.reference_age - cached.reference_age
        limit = min(settings.lost_embedding_threshold, settings.recheck_confidence_ratio * cached.confidence)
        if frame_count < settings.lost_embedding_interval and rescored.estimate.confidence < limit:
            return True
        return (
            frame_count < settings.embedding_interval
            and cv2.norm(rescored.features.thumbnail.pattern, cached.pattern) <= settings.max_pattern_distance
        )

    def _run_stage2(
        self, detection: ScoredDetection, distances: AppearanceDistances, status: TrackStatus
    ) -> ScoredDetection:
        features = detection.features
        level = features.score if self._decoder.scores_probability else self._history.compute_relative_score(features)
        age = math.log1p(min(status.reference_age + 1, self._settings.max_reference_age)) / 3
        vector = (*detection.estimate.stage1_features[:-1], level, *distances, age, float(not status.is_unconfirmed))
        return detection._replace(estimate=self._classifier.run_stage2(vector))
