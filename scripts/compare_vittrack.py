"""Compare a VitTrack bundle with cv2.TrackerVit: the time of `update()` on the same frames, and the short-run AUC."""

import time
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
from common import create_parser, print_table

from siamedge.data.datasets import read_sequences
from siamedge.evaluation.metrics import compute_success_curve
from siamedge.evaluation.segments import sample_segments
from siamedge.runtime import Tracker

SEGMENT_COUNT, SEGMENT_STEPS = 2, 39
OPENCV = "cv2.TrackerVit"


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("onnx_file", type=Path, help="the file that the bundle was exported from")
    parser.add_argument("data", type=Path, help="annotated sequences")
    parser.add_argument("--precisions", nargs="+", default=["auto"])
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    cv2.setNumThreads(arguments.threads)
    parameters = cv2.TrackerVit_Params()
    parameters.net = str(arguments.onnx_file)
    trackers = {OPENCV: cv2.TrackerVit.create(parameters)} | {
        precision: Tracker(arguments.bundle, backend="openvino", precision=precision, threads=arguments.threads)
        for precision in arguments.precisions
    }
    # CPU time ignores other processes, but adds up the time of several threads.
    clock = time.process_time if arguments.threads == 1 else time.perf_counter
    durations, aucs = defaultdict(list), defaultdict(list)
    for sequence in read_sequences(arguments.data):
        for segment in sample_segments(sequence, SEGMENT_COUNT, SEGMENT_STEPS):
            first, *frames = (frame for _, frame in sequence.read_frames(range(segment.start, segment.frames.stop)))
            boxes = defaultdict(list)
            for name, tracker in trackers.items():
                tracker.init(first, tuple(map(round, segment.box)) if name == OPENCV else segment.box)
            for index, frame in enumerate(frames):
                # The first tracker to read a frame loads it into the cache, so the order alternates.
                for name in list(trackers)[:: (-1) ** index]:
                    start_time = clock()
                    result = trackers[name].update(frame)
                    durations[name].append(clock() - start_time)
                    boxes[name].append(result[1] if name == OPENCV else result.box)
            is_annotated = sequence.has_box[segment.frames]
            for name in trackers if is_annotated.any() else ():
                tracked, ground_truth = np.array(boxes[name], float), sequence.boxes[segment.frames]
                aucs[name].append(compute_success_curve(tracked[is_annotated], ground_truth[is_annotated]).mean())
    mean_ms = {name: 1e3 * np.mean(values) for name, values in durations.items()}
    print(f"OpenCV {cv2.__version__}, {len(aucs[OPENCV])} segments, {len(durations[OPENCV])} frames")
    print_table(
        ("Tracker", "Mean ms", "Speed", "AUC"),
        (
            [name, f"{ms:.2f}", f"{mean_ms[OPENCV] / ms:.2f}×", f"{np.mean(aucs[name]):.3f}"]
            for name, ms in mean_ms.items()
        ),
    )


if __name__ == "__main__":
    main()
