"""The tracking of one target on a loaded network."""

import copy
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from siamedge.runtime.boxes import Box, CenterBox, compute_iou, validate_box, validate_boxes
from siamedge.runtime.errors import InputError
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.preprocessing.frames import Frame
from siamedge.runtime.preprocessing.pixels import check_frame
from siamedge.runtime.tracking.adaptive.scheduler import AdaptiveScheduler
from siamedge.runtime.tracking.confidence.classifier import ConfidenceEstimate
from siamedge.runtime.tracking.confidence.confirmation import (
    TrackPhase,
    TrackStatus,
    advance_frame,
    discount_confidence,
)
from siamedge.runtime.tracking.confidence.estimator import ConfidenceEstimator, ScoredDetection
from siamedge.runtime.tracking.local_search import Detection, LocalSearch, PendingSearch
from siamedge.runtime.tracking.memory import create_memory
from siamedge.runtime.tracking.redetection.redetector import Redetector, Selection
from siamedge.runtime.tracking.redetection.tile_search import MAX_SEARCHES_PER_FRAME
from siamedge.runtime.tracking.state import TrackingResult, TrackState, classify_confidence

# A candidate counts as the object that the network finds near it from this IoU. Below it, its score is scaled down.
CANDIDATE_IOU = 0.5


def check_stage_options(*, confidence: bool, recover: bool, adaptive: bool) -> None:
    """Raise `InputError` if a stage that depends on the confidence stage is enabled without it."""
    if not confidence and (recover or adaptive):
        raise InputError(
            f"{'recover' if recover else 'adaptive'}=True depends on the confidence stage, so it cannot be combined "
            "with confidence=False. Remove one of the two."
        )


class PendingUpdate(NamedTuple):
    """An update whose track is still unchanged."""

    frame: Frame
    previous_box: CenterBox
    search: PendingSearch | None
    """None if the adaptive scheduler selects the search."""


class Track:
    """One target's state, and the order of the stages. Tracks can share a network, each in one thread at a time.

    Args:
        network: The graphs and settings. If it has an adaptive policy, adaptive scheduling is enabled.
        recover: Enables re-detection.
        confidence: Enables the confidence stage.

    Raises:
        InputError: `confidence` is False while another stage is enabled.
    """

    def __init__(self, network: LoadedNetwork, *, recover: bool = False, confidence: bool = True) -> None:
        check_stage_options(confidence=confidence, recover=recover, adaptive=network.policy is not None)
        if confidence:
            network.encoder.prepare_embeddings(network.stages.confidence.negative_sample_count)
        self.network, self.local_search = network, LocalSearch(network, MAX_SEARCHES_PER_FRAME if recover else 1)
        self._has_redetection, self._has_confidence = recover, confidence
        self._confidence_estimator: ConfidenceEstimator | None = None
        self._scheduler: AdaptiveScheduler | None = None
        self._redetector: Redetector | None = None
        self.center_box: CenterBox | None = None
        """The box that the next frame is searched around."""
        self.status = TrackStatus()
        self.confidence_estimate = ConfidenceEstimate(1.0)
        self.last_detection: Detection | ScoredDetection
        """The detection that was reported for the last frame on which the network ran."""

    def init(self, frame: Frame, box: Iterable[float]) -> TrackingResult:
        """Start tracking the target in `box`, and return a result that holds that box.

        Raises:
            InputError: `frame` or `box` is invalid. The track is unchanged.
        """
        check_frame(frame)
        box = validate_box(box, frame.shape[1], frame.shape[0])
        local_search, policy = self.local_search, self.network.policy
        self.center_box = center_box = local_search.set_template(frame, box)
        self.status, self.confidence_estimate = TrackStatus(), ConfidenceEstimate(1.0)
        if self._has_confidence:
            self._confidence_estimator = estimator = ConfidenceEstimator(local_search, center_box)
            self._scheduler = AdaptiveScheduler(local_search, policy, estimator.run_stage1) if policy else None
            self._redetector = Redetector(local_search, estimator, frame, center_box) if self._has_redetection else None
        return TrackingResult(box, 1.0, TrackState.TRACKING, 1.0)

    def update_template(self, frame: Frame, box: Iterable[float]) -> None:
        """Replace the template, and all that is derived from it, by the target in `box`. The position is kept.

        Raises:
            InputError: `init` has not been called, or `frame` or `box` is invalid. The track is unchanged.
        """
        self._get_center_box("update_template")
        local_search = self.local_search
        local_search.cropper.check_frame(frame)
        template_box = local_search.decoder.geometry.from_initial_box(validate_box(box, frame.shape[1], frame.shape[0]))
        local_search.bind_memory(create_memory(self.network, local_search.crop_template(frame, template_box)))
        if estimator := self._confidence_estimator:
            estimator.reset_appearance(local_search, template_box)
            self.status = self.status._replace(reference_age=0)
            if self._redetector:  # Its background model could contain the new target.
                self._redetector = Redetector(local_search, estimator, frame, template_box)

    def update(self, frame: Frame, around: Iterable[float] | None = None) -> TrackingResult:
        """Locate the target in the next frame, near its last box or near the box `around`.

        Raises:
            InputError: `init` has not been called, or `frame` or `around` is invalid. The track is unchanged.
        """
        return self.finish_update(self.start_update(frame, around))

    def start_update(self, frame: Frame, around: Iterable[float] | None = None) -> PendingUpdate:
        """Run the part of `update` that does not wait for the engine, so that several tracks' searches can overlap."""
        geometry, previous_box = self.local_search.decoder.geometry, self._get_center_box("update")
        self.local_search.cropper.check_frame(frame)
        if around is not None:
            previous_box = geometry.from_box(validate_box(around, frame.shape[1], frame.shape[0]))
        search = None if self._scheduler else self.local_search.start_search(frame, previous_box)
        return PendingUpdate(frame, previous_box, search)

    def finish_update(self, update: PendingUpdate) -> TrackingResult:
        """Run the rest of the update that `start_update` returned."""
        frame, previous_box, search = update
        if search and self._confidence_estimator is None:
            detection = self.local_search.finish_search(search)
            self.local_search.finish_frame(frame, detection.center_box, detection.score, detection.next_state)
            self.last_detection = detection
            self.center_box = reported_box = detection.center_box
        elif self._scheduler and (matched_box := self._scheduler.track_by_ncc(frame, previous_box, self.status)):
            self.local_search.finish_frame(frame, matched_box, score=0.0, next_state={})
            self.center_box = reported_box = matched_box
            self.status = advance_frame(self.status)
        else:
            reported_box = self._run_stages(update)
        settings = self.network.stages.confidence
        confidence = discount_confidence(self.confidence_estimate.confidence, self.status, settings)
        state = classify_confidence(confidence, settings)
        box = self.local_search.decoder.geometry.to_box(reported_box)
        return TrackingResult(box, self.last_detection.score, state, confidence)

    def score_boxes(self, frame: Frame, boxes: Iterable[Iterable[float]]) -> np.ndarray:
        """Return the confidence that each of `boxes` is the target. The track is unchanged.

        Raises:
            InputError: `init` has not been called, the confidence stage is off, or `frame` or a box is invalid.
        """
        self._get_center_box("score_boxes")
        if self._confidence_estimator is None:
            raise InputError("score_boxes depends on the confidence stage. Create the tracker with confidence=True.")
        local_search, cropper = self.local_search, self.local_search.cropper
        cropper.check_frame(frame)
        geometry, scores = cropper.geometry, []
        status = self.status._replace(phase=TrackPhase.UNCONFIRMED)  # A candidate does not continue the track.
        try:
            for box in validate_boxes(boxes, cropper.width, cropper.height):
                local_search.cropper = copy.copy(cropper)  # A search shifts the levels of 16-bit frames.
                estimator = self._confidence_estimator.fork()
                detection = local_search.detect_target(frame, geometry.from_box(box), scale_count=1)
                candidate = estimator.score_candidate(frame, estimator.run_stage1(detection), status)
                overlap = float(compute_iou(box, geometry.to_box(candidate.center_box)))
                scores.append(candidate.estimate.confidence * min(overlap / CANDIDATE_IOU, 1.0))
        finally:
            local_search.cropper = cropper
        return np.array(scores, np.float64)

    def rescale(self, frame: Frame) -> None:
        """Expect frames of the size of `frame`, which show the same field of view, and scale the position to it.

        Raises:
            InputError: `init` has not been called, or `frame` is invalid or of another type. The track is unchanged.
        """
        center_box, previous = self._get_center_box("rescale"), self.local_search.cropper
        cropper, geometry = previous.copy_for_size(frame), previous.geometry
        x_scale, y_scale = cropper.width / previous.width, cropper.height / previous.height
        if x_scale == y_scale == 1:
            return

        def scale_box(box: CenterBox) -> CenterBox:
            x, y, w, h = geometry.to_box(box)
            return cropper.clip_to_frame(geometry.from_box(Box(x * x_scale, y * y_scale, w * x_scale, h * y_scale)))

        self.local_search.cropper, self.center_box = cropper, scale_box(center_box)
        if self._scheduler:
            self._scheduler.discard_patch()
        if self._redetector:
            self._redetector.rescale(scale_box)

    def _get_center_box(self, method_name: str) -> CenterBox:
        if self.center_box is None:
            raise InputError(f"The tracker has no target. Call init(frame, box) before {method_name}.")
        return self.center_box

    def _run_stages(self, update: PendingUpdate) -> CenterBox:
        """Run the network and the enabled stages, and return the box to report."""
        (frame, previous_box, search), estimator = update, self._confidence_estimator
        scheduler, redetector, status = self._scheduler, self._redetector, self.status
        assert estimator is not None
        if search:
            detection = estimator.run_stage1(self.local_search.finish_search(search))
        else:
            assert scheduler is not None
            detection = scheduler.detect_target(frame, previous_box, status)
        detection = estimator.estimate_confidence(frame, detection, status)
        selection = redetector.select_detection(frame, detection, status) if redetector else Selection(detection)
        if selection.hypothesis:
            status = advance_frame(status)
        else:
            status = estimator.update_appearance_model(frame, selection.tracked, status)
        tracked = selection.tracked
        self.local_search.finish_frame(frame, tracked.center_box, tracked.score, tracked.next_state)
        self.status, self.center_box = status, tracked.center_box
        self.last_detection, self.confidence_estimate = selection.reported, selection.reported.estimate
        if scheduler:  # The global search needs every frame.
            scheduler.finish_frame(frame, self.center_box, allow_skipping=not (redetector and status.is_unconfirmed))
        return redetector.finish_frame(frame, selection, status) if redetector else self.center_box

    def close(self) -> None:
        """Release the track's sessions. The network stays open."""
        self.local_search.close()
