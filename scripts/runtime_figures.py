"""Measure startup, cropping at two frame sizes, sixteen targets, stream latency, and OpenCV's NanoTrack."""

import subprocess
import sys
import tempfile
import time
from contextlib import closing
from itertools import cycle
from pathlib import Path

import cv2
import numpy as np
import torch
from common import create_parser, print_table

from siamedge.benchmarks.profiling.clip import PreloadedClip, load_clips
from siamedge.export.frontends.trace import suppress_exporter_warnings
from siamedge.models.registry import load_model
from siamedge.runtime import Bundle, MultiTracker, RunOptions, Tracker
from siamedge.runtime.boxes import Box, compute_iou
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.io.live import open_source
from siamedge.runtime.timing import time_interleaved
from siamedge.runtime.tracking.track import Track

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from camera import Camera

STARTUP_SCRIPT = """
import sys, numpy as np
from siamedge.runtime import Tracker
tracker, frame = Tracker(sys.argv[1]), np.zeros((720, 1280, 3), np.uint8)
tracker.init(frame, (600, 300, 80, 80)); tracker.update(frame)
print([line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line][0], flush=True)
"""


def measure_startup(bundle: Path) -> str:
    durations = []
    for _ in range(4):
        start_time = time.perf_counter()
        with subprocess.Popen([sys.executable, "-c", STARTUP_SCRIPT, bundle], stdout=subprocess.PIPE) as process:
            kilobytes = int(process.stdout.readline())
            durations.append(time.perf_counter() - start_time)
    return f"{np.median(durations[1:]):.2f} s, {kilobytes * 1024 / 1e6:.0f} MB"


def measure_crop_and_decode(bundle: Path, clip: PreloadedClip) -> list[str]:
    """Time cropping and decoding at 360p, with the same pixels centered in a 4K frame, and upscaled to 4K."""
    zoom = 360 / len(clip.frames[0])
    small, box = [cv2.resize(frame, None, fx=zoom, fy=zoom) for frame in clip.frames[:8]], np.array(clip.box) * zoom
    framed = [np.pad(frame, ((900, 900), (1600, 2240 - frame.shape[1]), (0, 0)), "edge") for frame in small]
    large = [cv2.resize(frame, None, fx=6, fy=6) for frame in small]
    with closing(VariantSelector(Bundle(bundle), RunOptions()).load_best_network()) as network:
        cases = [
            PreloadedClip(small, Box(*box)),
            PreloadedClip(framed, Box(*box + np.array([1600, 900, 0, 0]))),
            PreloadedClip(large, Box(*box * 6)),
        ]
        tracks = [Track(network) for _ in cases]
        time_interleaved({track: case.create_update_job(track) for track, case in zip(tracks, cases, strict=True)}, 3)
    all_stats = [track.local_search.stats for track in tracks]
    return [f"{(stats.crop_s + stats.decode_s) / stats.full_passes * 1e3:.2f} ms" for stats in all_stats]


def measure_sixteen_targets(bundle: Path, clip: PreloadedClip) -> str:
    boxes = [np.array(clip.box) + np.array([dx, dy, 0, 0]) for dx in (-30, -10, 10, 30) for dy in (-30, -10, 10, 30)]
    multi, singles = MultiTracker(bundle), [Tracker(bundle) for _ in boxes]
    for single, box in zip(singles, boxes, strict=True):
        multi.add(clip.frames[0], box)
        single.init(clip.frames[0], box)
    overlaps, previous = [], [None] * len(boxes)
    for frame in clip.frames[1:]:
        multi_boxes = [result.box for result in multi.update(frame).values()]
        overlaps += compute_iou(
            multi_boxes, [s.update(frame, around=box).box for s, box in zip(singles, previous, strict=True)]
        ).tolist()
        previous = multi_boxes
    first, second = (cycle(clip.frames[::-1] + clip.frames) for _ in range(2))
    jobs = {
        "multi": lambda: multi.update(next(first)),
        "singles": lambda: [s.update(f) for f in [next(second)] for s in singles],
    }
    ms = {name: np.mean(times) for name, times in time_interleaved(jobs, 4).items()}
    return f"{ms['singles'] / ms['multi']:.2f}× ({ms['multi']:.1f} ms a frame), step agreement {np.mean(overlaps):.4f}"


def measure_stream_latency(bundle: Path) -> str:
    """Return the delay from sending a frame to receiving it, in frame periods."""
    with closing(Camera()) as camera, Tracker(bundle) as tracker, closing(iter(open_source(camera.address))) as frames:
        tracker.init(next(frames), (200, 150, 60, 60))
        latencies = []
        for _ in range(60):
            frame = next(frames)
            latencies.append(
                (time.perf_counter() - camera.sent_at[Camera.decode_frame_number(frame)]) / Camera.FRAME_SECONDS
            )
            tracker.update(frame)
    return f"{np.median(latencies):.1f} frames, at most {max(latencies):.1f}"


def compare_with_opencv(bundle: Path, checkpoint: Path, clip: PreloadedClip) -> str:
    class Head(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, z: torch.Tensor, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
            return tuple(self.network(z, x).values())

    network, settings = load_model(checkpoint).network, cv2.TrackerNano_Params()
    with tempfile.TemporaryDirectory() as directory, suppress_exporter_warnings():
        settings.backbone, settings.neckhead = f"{directory}/backbone.onnx", f"{directory}/head.onnx"
        dynamic_options = {"input_names": ["input"], "dynamic_axes": {"input": {2: "h", 3: "w"}}}
        torch.onnx.export(
            network.backbone["features"],
            (torch.zeros(1, 3, 255, 255),),
            settings.backbone,
            dynamo=False,
            **dynamic_options,
        )
        network.backbone["features"] = torch.nn.Identity()
        names = {"input_names": ["input1", "input2"], "output_names": ["output1", "output2"]}
        torch.onnx.export(
            Head().eval(),
            (torch.zeros(1, 48, 8, 8), torch.zeros(1, 48, 16, 16)),
            settings.neckhead,
            dynamo=False,
            **names,
        )
        opencv_tracker = cv2.TrackerNano.create(settings)
    opencv_tracker.init(clip.frames[0], tuple(map(int, clip.box)))
    order, track = (
        cycle(clip.frames + clip.frames[::-1]),
        Track(VariantSelector(Bundle(bundle), RunOptions()).load_best_network()),
    )
    times = time_interleaved(
        {"opencv": lambda: opencv_tracker.update(next(order)), "siamedge": clip.create_update_job(track)}, 5
    )
    ms = {name: np.mean(values) for name, values in times.items()}
    return f"{ms['opencv'] / ms['siamedge']:.2f}× ({ms['siamedge']:.2f} ms against {ms['opencv']:.2f} ms)"


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("video", type=Path, help="an annotated sequence")
    parser.add_argument("bundles", type=Path, nargs="+")
    parser.add_argument("--nanotrack-v2", type=Path, nargs=2, metavar=("BUNDLE", "CHECKPOINT"))
    arguments = parser.parse_args()
    clip, bundles = next(load_clips(arguments.video, None)[1]), arguments.bundles
    headers = ("Bundle", "First box", "Crop and decode, 360p", "4K", "4K, target 6× as large")
    print_table(headers, ([path.name, measure_startup(path), *measure_crop_and_decode(path, clip)] for path in bundles))
    print(f"Sixteen targets against sixteen trackers, {bundles[0].name}: {measure_sixteen_targets(bundles[0], clip)}")
    print(f"Lag behind a 50 FPS stream, {bundles[-1].name}: {measure_stream_latency(bundles[-1])}")
    if arguments.nanotrack_v2:
        print(f"Against cv2.TrackerNano: {compare_with_opencv(*arguments.nanotrack_v2, clip)}")


if __name__ == "__main__":
    main()
