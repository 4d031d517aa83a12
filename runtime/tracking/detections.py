"""Conversion of results for the `supervision` package, whose annotators and zones many applications use."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from siamedge.runtime.errors import SiamEdgeError, summarize_error
from siamedge.runtime.tracking.state import TrackingResult

if TYPE_CHECKING:
    from supervision import Detections


def to_detections(results: TrackingResult | Mapping[int, TrackingResult]) -> "Detections":
    """Return `results` as `supervision.Detections`, including those of lost targets.

    Args:
        results: What `MultiTracker.update` returns, or one result, which gets the ID 1.

    Returns:
        Detections with `xyxy`, `confidence`, `tracker_id`, a `class_id` of 0, and `state` and `score` in `data`.

    Raises:
        SiamEdgeError: `supervision` is not installed.
    """
    try:
        from supervision import Detections
    except ImportError as error:
        raise SiamEdgeError(f"{summarize_error(error)}. Install it: pip install supervision.") from error
    by_id = {1: results} if isinstance(results, TrackingResult) else results
    return Detections(
        xyxy=np.array([result.box.to_corners() for result in by_id.values()], np.float32).reshape(-1, 4),
        confidence=np.array([result.confidence for result in by_id.values()], np.float32),
        class_id=np.zeros(len(by_id), int),
        tracker_id=np.array(list(by_id), int),
        data={
            "state": np.array([result.state.value for result in by_id.values()], str),
            "score": np.array([result.score for result in by_id.values()], np.float32),
        },
    )
