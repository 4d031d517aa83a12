"""Measure the step agreement of NV12 and I420 with BGR, and the time of `update` at 360p and at 4K."""

import time
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np
from common import create_parser, print_table

from siamedge.data.datasets import read_sequences
from siamedge.data.sequence import TrackingSequence
from siamedge.runtime import Tracker
from siamedge.runtime.boxes import compute_iou

FORMATS = ("bgr", "nv12", "i420")
ROUND_COUNT = 100


def encode_frame(frame: np.ndarray, pixel_format: str) -> np.ndarray:
    """Return the BGR `frame` in `pixel_format`."""
    if pixel_format == "bgr":
        return frame
    planes, height = cv2.cvtColor(frame, cv2.COLOR_BGR2YUV_I420), len(frame)
    if pixel_format == "nv12":
        planes[height:] = planes[height:].reshape(2, -1).T.reshape(height // 2, -1)
    return planes


def measure_step_ious(trackers: dict[str, Tracker], sequence: TrackingSequence, frame_count: int) -> list[np.ndarray]:
    """Return each frame's IoU of the YUV trackers with the BGR one, when all search around its previous box.

    A video's YUV frames are the decoder's own. Images are encoded, and the BGR tracker gets them decoded again.
    """
    source, previous_box, ious = sequence.open_source(), None, []
    for frame, (_, unconverted) in islice(zip(source, source.read_unconverted_frames(), strict=True), frame_count):
        if isinstance(unconverted, np.ndarray):
            even = frame[: len(frame) // 2 * 2, : frame.shape[1] // 2 * 2]
            frames = {name: encode_frame(even, name) for name in FORMATS[1:]}
            frames["bgr"] = cv2.cvtColor(frames["i420"], cv2.COLOR_YUV2BGR_I420)
        else:
            frames = {"bgr": frame, "nv12": unconverted, "i420": unconverted}
        if previous_box is None:
            boxes = [trackers[name].init(frames[name], sequence.boxes[0]).box for name in FORMATS]
        else:
            boxes = [trackers[name].update(frames[name], around=previous_box).box for name in FORMATS]
            ious.append(compute_iou(boxes[1:], boxes[0]))
        previous_box = boxes[0]
    return ious


def measure_update_ms(bundle: Path, sequence: TrackingSequence, pixel_format: str) -> list[str]:
    """Return the median CPU time of `update` at 360p, with the same pixels inside a 4K frame, and upscaled to 4K."""
    zoom = 360 / sequence.frame_size[1]
    size, box = (round(sequence.frame_size[0] * zoom / 2) * 2, 360), sequence.boxes[0] * zoom
    small = [cv2.resize(frame, size) for frame in islice(sequence.open_source(), 4)]
    cases = [
        (small, box),
        (
            [np.pad(f, ((900, 900), (1600, 2240 - size[0]), (0, 0)), "edge") for f in small],
            np.add(box, (1600, 900, 0, 0)),
        ),
        ([cv2.resize(frame, None, fx=6, fy=6) for frame in small], box * 6),
    ]
    with ExitStack() as stack:
        jobs = []
        for frames, first_box in cases:
            tracker = stack.enter_context(Tracker(bundle, "openvino", threads=1, pixel_format=pixel_format))
            encoded = cycle([encode_frame(frame, pixel_format) for frame in frames])
            tracker.init(next(encoded), first_box)
            jobs.append((tracker, encoded))
        seconds = []
        for tracker, encoded in jobs * ROUND_COUNT:
            start_time = time.process_time()
            tracker.update(next(encoded))
            seconds.append(time.process_time() - start_time)
    return [f"{median * 1e3:.2f} ms" for median in np.median(np.reshape(seconds, (ROUND_COUNT, -1)), 0)]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--frames", type=int, default=60, help="the number of frames of each sequence")
    arguments = parser.parse_args()
    sequences = read_sequences(arguments.data)
    trackers = {name: Tracker(arguments.bundle, "openvino", threads=1, pixel_format=name) for name in FORMATS}
    ious = np.array([iou for sequence in sequences for iou in measure_step_ious(trackers, sequence, arguments.frames)])
    agreements = ["", *(f"{value:.4f} in {len(ious)} frames" for value in ious.mean(0))]
    rows = (
        [name, agreement, *measure_update_ms(arguments.bundle, sequences[0], name)]
        for name, agreement in zip(FORMATS, agreements, strict=True)
    )
    print_table(("Format", "Step agreement with BGR", "360p", "4K", "4K, target 6× as large"), rows)


if __name__ == "__main__":
    main()
