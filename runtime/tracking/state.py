"""The reported state of a track, and the result of one frame."""

from enum import Enum
from typing import NamedTuple

from siamedge.runtime.boxes import Box
from siamedge.runtime.bundle.stages import ConfidenceSettings


class TrackState(str, Enum):
    """Whether the box is on the target. Members compare equal to, print as and serialize as their values."""

    TRACKING = "tracking"
    UNCERTAIN = "uncertain"
    LOST = "lost"

    # enum.StrEnum needs Python 3.11.
    __str__ = str.__str__
    __repr__ = str.__repr__


class TrackingResult(NamedTuple):
    """The output of a tracker for one frame."""

    box: Box
    """0-based x, y, w, h in frame pixels."""
    score: float
    """The network's own score: a probability, or for SiamFC the response."""
    state: TrackState
    """Always "tracking" with `confidence=False`."""
    confidence: float
    """From 0 to 1, that the box is on the target. Always 1 with `confidence=False`."""


def classify_confidence(confidence: float, settings: ConfidenceSettings) -> TrackState:
    """Return the state that is reported for `confidence`."""
    if confidence < settings.lost_threshold:
        return TrackState.LOST
    return TrackState.TRACKING if confidence >= settings.tracking_threshold else TrackState.UNCERTAIN
