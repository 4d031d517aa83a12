"""Track a target, and let a detector re-acquire it when the tracker is not sure of it.

    python detector_loop.py my.bundle clip.mp4 --box 120,80,40,60 [--detector my_module:detect]

A detector is any callable from a BGR frame to a list or an array of x, y, w, h boxes. The default one finds what
differs from the first frame, so it needs a fixed camera.
"""

import argparse
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pkgutil import resolve_name

import cv2
import numpy as np

from siamedge.runtime import Tracker, TrackingResult

Detector = Callable[[np.ndarray], Sequence[Sequence[float]]]
MIN_SCORE = 0.85  # The best of several candidates has a moderate score by chance.


def track_with_detector(
    tracker: Tracker, frames: Iterable[np.ndarray], box: Iterable[float], detect: Detector, min_score: float = MIN_SCORE
) -> Iterator[TrackingResult]:
    """Yield a result for each of `frames`. `detect` runs only while the state is not "tracking"."""
    frames = iter(frames)
    result = tracker.init(next(frames), box)
    yield result
    for frame in frames:
        around = None
        if result.state != "tracking" and len(candidates := detect(frame)):
            scores = tracker.score_boxes(frame, candidates)
            if scores.max() >= min_score:
                around = candidates[scores.argmax()]
        result = tracker.update(frame, around=around)
        yield result


def detect_changes(background: np.ndarray, frame: np.ndarray, max_count: int = 8) -> list[Sequence[int]]:
    """Return the boxes of the largest regions in which `frame` differs from `background`."""
    difference = cv2.blur(cv2.absdiff(frame, background).max(axis=2), (5, 5))
    contours, _ = cv2.findContours((difference > 25).view("uint8"), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return [cv2.boundingRect(contour) for contour in sorted(contours, key=cv2.contourArea)[-max_count:]]


def read_frames(path: str) -> Iterator[np.ndarray]:
    capture = cv2.VideoCapture(path)
    while (frame := capture.read()[1]) is not None:
        yield frame


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("video")
    parser.add_argument("--box", required=True, help="the target's x,y,w,h in the first frame")
    parser.add_argument("--detector", type=resolve_name, help="a callable, as module:name")
    arguments = parser.parse_args()
    frames = read_frames(arguments.video)
    if (first_frame := next(frames, None)) is None:
        parser.error(f"{arguments.video} is not a video that OpenCV can read")
    detect = arguments.detector or partial(detect_changes, first_frame)
    with Tracker(arguments.bundle) as tracker:
        for result in track_with_detector(tracker, chain([first_frame], frames), arguments.box.split(","), detect):
            print(*result.box.to_ints(), result.state, sep=",")


if __name__ == "__main__":
    main()
