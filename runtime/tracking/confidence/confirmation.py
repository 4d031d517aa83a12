"""The state machine that decides whether a track is confirmed. Its transitions are pure functions."""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from siamedge.runtime.bundle.stages import ConfidenceSettings
from siamedge.runtime.tracking.confidence.classifier import ConfidenceEstimate


class TrackPhase(Enum):
    """Unlike the reported `TrackState`, the phase has hysteresis. Only a confirmed track learns the appearance."""

    CONFIRMED = auto()
    UNCONFIRMED = auto()
    """The second-stage confidence is below `tracking_threshold`."""
    SUSPECT = auto()
    """It has also been below `suspect_threshold`, so confirmation needs `reconfirmation_threshold`."""


class TrackStatus(NamedTuple):
    """What the stages know about a track at the start of a frame."""

    phase: TrackPhase = TrackPhase.CONFIRMED
    reference_age: int = 0
    """The number of frames since the appearance reference was taken."""
    plausible_frame_count: int = 0
    """The number of consecutive unconfirmed frames with a confidence of at least `suspect_threshold`."""

    @property
    def is_unconfirmed(self) -> bool:
        """Whether the phase is `UNCONFIRMED` or `SUSPECT`."""
        return self.phase is not TrackPhase.CONFIRMED


def advance_frame(status: TrackStatus) -> TrackStatus:
    """Return the status after a frame that gives no estimate for the track itself."""
    return status._replace(reference_age=status.reference_age + 1) if status.is_unconfirmed else status


def discount_confidence(confidence: float, status: TrackStatus, settings: ConfidenceSettings) -> float:
    """Return the confidence to report, which for a suspect track is "tracking" only if it would confirm the track.

    During a loss, the tracker moves to whatever resembles the target most, so high estimates occur by chance.
    """
    if status.phase is not TrackPhase.SUSPECT or confidence <= settings.lost_threshold:
        return confidence
    estimates = (settings.lost_threshold, settings.reconfirmation_threshold, 1)
    return float(np.interp(confidence, estimates, (settings.lost_threshold, settings.tracking_threshold, 1)))


def compute_next_status(status: TrackStatus, estimate: ConfidenceEstimate, settings: ConfidenceSettings) -> TrackStatus:
    """Return the status after a frame with `estimate`. A `reference_age` of 0 selects that frame as the reference."""
    confidence, age = estimate.confidence, status.reference_age + 1
    if not estimate.stage2_features:
        is_reference = confidence >= settings.reconfirmation_threshold and age >= settings.appearance_update_interval
        return TrackStatus(status.phase, 0 if is_reference else age)
    if confidence < settings.suspect_threshold:
        return TrackStatus(TrackPhase.SUSPECT, age)
    is_suspect, frame_count = status.phase is TrackPhase.SUSPECT, status.plausible_frame_count + 1
    threshold = settings.reconfirmation_threshold if is_suspect else settings.tracking_threshold
    if confidence >= threshold or frame_count >= settings.reconfirmation_timeout_frames:
        return TrackStatus()
    return TrackStatus(TrackPhase.SUSPECT if is_suspect else TrackPhase.UNCONFIRMED, age, frame_count)
