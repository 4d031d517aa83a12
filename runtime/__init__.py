"""Tracking with a bundle. Needs NumPy, OpenCV and one engine, and no PyTorch."""

from typing import TYPE_CHECKING

from siamedge.runtime.lazy_imports import create_lazy_exports

if TYPE_CHECKING:
    from siamedge.runtime.boxes import Box
    from siamedge.runtime.bundle.reader import Bundle
    from siamedge.runtime.errors import SiamEdgeError
    from siamedge.runtime.io.playback import track
    from siamedge.runtime.options import RunOptions
    from siamedge.runtime.preprocessing.yuv import YuvFrame
    from siamedge.runtime.tracker import MultiTracker, Tracker
    from siamedge.runtime.tracking.detections import to_detections
    from siamedge.runtime.tracking.state import TrackingResult, TrackState

__all__ = [
    "Box",
    "Bundle",
    "MultiTracker",
    "RunOptions",
    "SiamEdgeError",
    "TrackState",
    "Tracker",
    "TrackingResult",
    "YuvFrame",
    "to_detections",
    "track",
]

# Lazy, so that `info` and `doctor` work without OpenCV.
__getattr__, __dir__ = create_lazy_exports(
    __name__,
    {
        "Box": "boxes:Box",
        "Bundle": "bundle.reader:Bundle",
        "MultiTracker": "tracker:MultiTracker",
        "RunOptions": "options:RunOptions",
        "SiamEdgeError": "errors:SiamEdgeError",
        "Tracker": "tracker:Tracker",
        "TrackState": "tracking.state:TrackState",
        "TrackingResult": "tracking.state:TrackingResult",
        "YuvFrame": "preprocessing.yuv:YuvFrame",
        "to_detections": "tracking.detections:to_detections",
        "track": "io.playback:track",
    },
)
