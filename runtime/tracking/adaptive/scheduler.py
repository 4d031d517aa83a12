"""Adaptive scheduling: frame skipping, a smaller crop at the predicted position, and fewer scales."""

from collections.abc import Callable

from siamedge.runtime.boxes import CenterBox
from siamedge.runtime.bundle.manifest import AdaptivePolicy
from siamedge.runtime.preprocessing.frames import Frame
from siamedge.runtime.tracking.adaptive.ncc_tracker import NccTracker
from siamedge.runtime.tracking.confidence.confirmation import TrackStatus
from siamedge.runtime.tracking.confidence.estimator import ScoredDetection
from siamedge.runtime.tracking.local_search import Detection, LocalSearch

Displacement = tuple[float, float]
"""In rows and columns of the score map."""


class AdaptiveScheduler:
    """Selects how much inference each frame of one target gets. `run_stage1` is the first-stage classifier."""

    def __init__(
        self, local_search: LocalSearch, policy: AdaptivePolicy, run_stage1: Callable[[Detection], ScoredDetection]
    ) -> None:
        self._local_search, self._policy, self._run_stage1 = local_search, policy, run_stage1
        self._decoder, self._settings = local_search.decoder, local_search.network.stages.adaptive
        span_cells = self._decoder.span_px / self._decoder.settings.stride_px
        self._max_error_cells = policy.reach * (span_cells / 2 - local_search.margin_cells)
        self._single_scale_countdown = self._unconfirmed_frame_count = self._skipped_frame_count = 0
        self._ncc_tracker: NccTracker | None = None
        self._velocity: Displacement = (0.0, 0.0)
        self._is_motion_steady = True

    def track_by_ncc(self, frame: Frame, previous_box: CenterBox, status: TrackStatus) -> CenterBox | None:
        """Return the next box if NCC matching finds it, or None if `frame` needs the network."""
        if not self._ncc_tracker or self._skipped_frame_count >= self._policy.coast_frames:
            return None
        settings, stride_px, (rows, columns) = self._settings, self._decoder.settings.stride_px, self._velocity
        offset = CenterBox(columns * stride_px, rows * stride_px, 0, 0)
        cx, cy, _, _ = self._decoder.geometry.map_to_frame(previous_box, offset)
        threshold = settings.unconfirmed_match_threshold if status.is_unconfirmed else settings.match_threshold
        matched_box = self._ncc_tracker.match_patch(frame, CenterBox(cx, cy, previous_box.w, previous_box.h), threshold)
        if matched_box is None:
            return None
        self._skipped_frame_count += 1
        self._single_scale_countdown = max(self._single_scale_countdown - 1, 0)
        self._update_velocity(self._compute_displacement(previous_box, matched_box))
        self._local_search.stats.skipped_frames += 1
        return self._local_search.cropper.clip_to_frame(matched_box)

    def detect_target(self, frame: Frame, previous_box: CenterBox, status: TrackStatus) -> ScoredDetection:
        """Search with the small crop, the full crop or both, and return the result with its first-stage estimate."""
        policy, is_unconfirmed = self._policy, status.is_unconfirmed
        scale_count = 1 if self._single_scale_countdown or is_unconfirmed else None
        self._unconfirmed_frame_count = self._unconfirmed_frame_count + 1 if is_unconfirmed else 0
        needs_full_crop = is_unconfirmed and self._unconfirmed_frame_count % policy.doubt_period == 0
        needs_full_crop |= policy.full_after_coast and self._skipped_frame_count > 0
        detection = None
        if self._local_search.margin_cells and self._is_motion_steady and not needs_full_crop:
            detection = self._search_small_crop(frame, previous_box, scale_count, status)
        if detection is None:
            detection = self._run_stage1(self._local_search.detect_target(frame, previous_box, scale_count=scale_count))
        if scale_count:
            self._single_scale_countdown = max(self._single_scale_countdown - 1, 0)
        elif detection.center_box.w == previous_box.w:  # While the size changes, every frame gets all scales.
            self._single_scale_countdown = policy.scale_period - 1
        self._update_velocity(self._compute_displacement(previous_box, detection.center_box))
        if self._skipped_frame_count:
            return detection._replace(center_box=self._compensate_scale(previous_box, detection.center_box))
        return detection

    def finish_frame(self, frame: Frame, center_box: CenterBox, *, allow_skipping: bool) -> None:
        """After the network has run, store the patch at `center_box` if the next frames may be skipped."""
        can_skip = allow_skipping and self._policy.coast_frames
        self._ncc_tracker = NccTracker(self._local_search, frame, center_box) if can_skip else None
        self._skipped_frame_count = 0

    def discard_patch(self) -> None:
        """Run the network on the next frame."""
        self._ncc_tracker = None

    def _search_small_crop(
        self, frame: Frame, previous_box: CenterBox, scale_count: int | None, status: TrackStatus
    ) -> ScoredDetection | None:
        """Return the small graph's detection, or None if its confidence is low or it is far from the prediction."""
        margin = self._local_search.margin_cells
        top, left = (min(max(round(margin + speed), 0), int(2 * margin)) for speed in self._velocity)
        detection = self._run_stage1(
            self._local_search.detect_target(frame, previous_box, scale_count=scale_count, region_origin=(top, left))
        )
        is_confident = status.is_unconfirmed or detection.estimate.confidence >= self._policy.min_confidence
        displacement = self._compute_displacement(previous_box, detection.center_box)
        return detection if is_confident and self._is_near(displacement, (top - margin, left - margin)) else None

    def _compensate_scale(self, previous_box: CenterBox, box: CenterBox) -> CenterBox:
        """Return `box` with the additional change in size that the network would have made on the skipped frames."""
        rate = max(self._decoder.max_size_rate, 1e-6)
        exponent = (1 - (1 - rate) ** (self._skipped_frame_count + 1)) / rate
        w = previous_box.w * (box.w / previous_box.w) ** exponent
        h = previous_box.h * (box.h / previous_box.h) ** exponent
        return self._local_search.cropper.clip_to_frame(CenterBox(box.cx, box.cy, w, h))

    def _update_velocity(self, displacement: Displacement) -> None:
        # After an abrupt move the small crop would probably be rejected, so the next frame starts with the full one.
        self._is_motion_steady = self._is_near(displacement, self._velocity)
        rate, (rows, columns) = self._settings.velocity_rate, self._velocity
        self._velocity = (rows + rate * (displacement[0] - rows), columns + rate * (displacement[1] - columns))

    def _compute_displacement(self, previous_box: CenterBox, box: CenterBox) -> Displacement:
        dx, dy, _, _ = self._decoder.geometry.map_to_crop(previous_box, box)
        return dy / self._decoder.settings.stride_px, dx / self._decoder.settings.stride_px

    def _is_near(self, actual: Displacement, predicted: Displacement) -> bool:
        return max(abs(actual[0] - predicted[0]), abs(actual[1] - predicted[1])) <= self._max_error_cells
