"""The selection between an unconfirmed track and the result of the global search."""

from collections.abc import Callable
from typing import NamedTuple

from siamedge.runtime.boxes import CenterBox, boxes_overlap
from siamedge.runtime.preprocessing.frames import Frame
from siamedge.runtime.tracking.confidence.confirmation import TrackStatus
from siamedge.runtime.tracking.confidence.estimator import ConfidenceEstimator, ScoredDetection
from siamedge.runtime.tracking.local_search import LocalSearch
from siamedge.runtime.tracking.redetection.background_model import BackgroundModel
from siamedge.runtime.tracking.redetection.tile_search import TileSearch


class Selection(NamedTuple):
    """The outcome of re-detection for one frame."""

    tracked: ScoredDetection
    """The detection from which the track continues."""
    hypothesis: ScoredDetection | None = None
    """The detection to report instead, if there is one."""

    @property
    def reported(self) -> ScoredDetection:
        """The detection to report."""
        return self.hypothesis or self.tracked


class Redetector:
    """From a loss until the track is confirmed again, searches tiles and tracks the best detection as a hypothesis.

    The track continues unchanged until a hypothesis elsewhere has been reported in `switch_frame_count` frames. A
    false alarm, or a distractor during an occlusion, therefore affects only the unconfirmed frames.
    """

    def __init__(
        self, local_search: LocalSearch, estimator: ConfidenceEstimator, frame: Frame, initial_box: CenterBox
    ) -> None:
        self._local_search, self._estimator = local_search, estimator
        stages = local_search.network.stages
        self._settings, self._confidence_settings = stages.redetection, stages.confidence
        self._confirmed_box = self._hypothesis_box = self._held_size_box = initial_box
        self._tile_search: TileSearch | None = None
        self._reported_frame_count = 0
        self._background: BackgroundModel | None = None
        self._store_background(frame, local_search.cropper.clip_to_frame(initial_box))

    def rescale(self, scale_box: Callable[[CenterBox], CenterBox]) -> None:
        """Map the stored boxes to a new frame size. The background is stored again on the next confirmed frame."""
        boxes = (self._confirmed_box, self._hypothesis_box, self._held_size_box)
        self._confirmed_box, self._hypothesis_box, self._held_size_box = map(scale_box, boxes)
        self._tile_search = self._tile_search and TileSearch(self._local_search, self._confirmed_box)
        self._background = None

    def select_detection(self, frame: Frame, tracked: ScoredDetection, status: TrackStatus) -> Selection:
        """Run this frame's part of the global search, if one is active, and compare its result with `tracked`."""
        if not (tile_search := self._tile_search):
            return Selection(tracked)
        tracked = self._suppress_background(frame, tracked)
        hypothesis = self._update_hypothesis(frame, tile_search, status)
        if self._is_lost(hypothesis):
            self._reported_frame_count = 0
        is_other_object = not boxes_overlap(hypothesis.center_box, tracked.center_box)
        if is_other_object:  # If the track is plausible too, continuity decides.
            is_better = tracked.estimate.confidence < self._confidence_settings.tracking_threshold
        else:
            is_better = _compute_rank_score(hypothesis, tile_search) > _compute_rank_score(tracked, tile_search)
        if not is_better or hypothesis.estimate.confidence < self._settings.report_threshold:
            return Selection(tracked)
        if not self._reported_frame_count and self._is_distractor(hypothesis.center_box, status):
            self._hypothesis_box = self._confirmed_box
            return Selection(tracked)
        self._reported_frame_count += 1
        if is_other_object and self._reported_frame_count < self._settings.switch_frame_count:
            return Selection(tracked, hypothesis)
        return Selection(hypothesis)

    def finish_frame(self, frame: Frame, selection: Selection, status: TrackStatus) -> CenterBox:
        """Start or stop the global search according to the track's new `status`, and return the box to report."""
        box = selection.reported.center_box
        if not status.is_unconfirmed:
            self._confirmed_box = self._hypothesis_box = box
            self._tile_search, self._reported_frame_count = None, 0
            self._background_age += 1
            if not self._background or self._background_age >= self._settings.background.update_interval:
                self._store_background(frame, box)
        elif self._is_lost(selection.reported):
            self._tile_search = self._tile_search or TileSearch(self._local_search, self._confirmed_box)
            box = self._hold_size(box)
        if not selection.hypothesis:  # A hypothesis that is discarded later must not change the held size.
            self._held_size_box = box
        return box

    def _update_hypothesis(self, frame: Frame, tile_search: TileSearch, status: TrackStatus) -> ScoredDetection:
        """Return the hypothesis in `frame`, or the best new candidate if that ranks higher."""
        estimator, settings = self._estimator, self._settings
        hypothesis = self._detect_candidate(frame, self._hypothesis_box)
        hypothesis = self._suppress_background(frame, estimator.score_candidate(frame, hypothesis, status))
        is_refining = not self._is_lost(hypothesis)
        tiles = tile_search.get_next_tiles(is_refining=is_refining)
        refinements = [tile_search.get_next_refinement(hypothesis.center_box)] if is_refining else []
        candidates = list(map(estimator.run_stage1, self._local_search.detect_in_batch(frame, tiles + refinements)))
        candidates[: len(tiles)] = sorted(
            candidates[: len(tiles)], key=lambda candidate: _compute_rank_score(candidate, tile_search)
        )
        for candidate in candidates[-settings.scored_candidate_count :]:
            candidate = estimator.score_candidate(frame, candidate, status)
            is_other_object = not boxes_overlap(candidate.center_box, hypothesis.center_box)
            min_score = _compute_rank_score(hypothesis, tile_search) + is_other_object * settings.competitor_margin
            if _compute_rank_score(candidate, tile_search) <= min_score:
                continue  # Suppression can only lower the score, so its cost is avoided.
            candidate = self._suppress_background(frame, candidate)
            if _compute_rank_score(candidate, tile_search) > min_score:
                hypothesis = candidate
                if is_other_object:
                    self._reported_frame_count = 0
        self._hypothesis_box = self._get_next_search_box(hypothesis)
        return hypothesis

    def _detect_candidate(self, image: Frame, box: CenterBox) -> ScoredDetection:
        return self._estimator.run_stage1(self._local_search.detect_target(image, box, scale_count=1))

    def _get_next_search_box(self, hypothesis: ScoredDetection) -> CenterBox:
        """Return the box of `hypothesis`, with the confirmed size if it is lost, since its own size then drifts."""
        box = hypothesis.center_box
        return self._confirmed_box._replace(cx=box.cx, cy=box.cy) if self._is_lost(hypothesis) else box

    def _suppress_background(self, frame: Frame, detection: ScoredDetection) -> ScoredDetection:
        """Return `detection` with a confidence of 0 if its pixels are in the background model."""
        background = self._background
        if background and not self._is_lost(detection) and background.matches_background(frame, detection.center_box):
            return detection._replace(estimate=detection.estimate._replace(confidence=0.0))
        return detection

    def _is_distractor(self, box: CenterBox, status: TrackStatus) -> bool:
        """Return whether the network finds an object similar to the target near `box` in the background model."""
        background = self._background
        if not background or (image_box := background.find_image_box(box)) is None:
            return False
        candidate = self._detect_candidate(background.image, image_box)
        if background.overlaps_target(candidate.center_box):
            return False
        return not self._is_lost(self._estimator.score_candidate(background.image, candidate, status))

    def _hold_size(self, box: CenterBox) -> CenterBox:
        return self._local_search.cropper.clip_to_frame(self._held_size_box._replace(cx=box.cx, cy=box.cy))

    def _is_lost(self, detection: ScoredDetection) -> bool:
        return detection.estimate.confidence < self._confidence_settings.lost_threshold

    def _store_background(self, frame: Frame, target_box: CenterBox) -> None:
        self._background, self._background_age = BackgroundModel(self._local_search, frame, target_box), 0


def _compute_rank_score(detection: ScoredDetection, tile_search: TileSearch) -> float:
    return detection.estimate.log_odds - tile_search.compute_penalty(detection.center_box)
