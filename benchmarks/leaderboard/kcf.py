"""OpenCV's KCF, the correlation filter that papers compare with."""

from collections.abc import Iterable

import cv2
import numpy as np

from siamedge.runtime.boxes import Box
from siamedge.runtime.errors import InputError, summarize_error
from siamedge.runtime.preprocessing.pixels import convert_to_bgr, estimate_levels

KCF_NAME = "KCF"
KCF_HINT = "It is only in the contrib builds, such as opencv-contrib-python-headless."


def has_kcf() -> bool:
    """Return whether the installed OpenCV includes KCF."""
    return hasattr(cv2, "TrackerKCF")


class KcfTracker:
    """KCF with OpenCV's default parameters, in the interface that `evaluate_tracker` runs."""

    def init(self, frame: np.ndarray, box: Iterable[float]) -> None:
        """Start from `box`, rounded to whole pixels as OpenCV requires."""
        x, y, w, h = map(round, box)
        self._levels = estimate_levels(frame)
        self._tracker = cv2.TrackerKCF.create()  # type: ignore[attr-defined]
        try:
            self._tracker.init(convert_to_bgr(frame, self._levels), (x, y, max(w, 1), max(h, 1)))
        except cv2.error as error:
            raise InputError(f"KCF cannot start from the box {x},{y},{w},{h}: {summarize_error(error)}.") from error

    def update(self, frame: np.ndarray) -> Box | None:
        """Return the box, or None if KCF reports a failure."""
        try:
            is_found, box = self._tracker.update(convert_to_bgr(frame, self._levels))
        except cv2.error as error:
            raise InputError(f"KCF failed: {summarize_error(error)}.") from error
        return Box(*map(float, box)) if is_found else None
