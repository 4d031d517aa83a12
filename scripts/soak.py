"""A soak test on real, black and noise frames. Exits with 1 on an invalid box, memory growth or latency drift."""

import time
from pathlib import Path

import numpy as np
import psutil
from common import create_parser, print_table

from siamedge.benchmarks.profiling.clip import load_clips
from siamedge.benchmarks.regression.speed import create_workload
from siamedge.runtime import Tracker
from siamedge.runtime.boxes import compute_iou

PHASE_FRAME_COUNT, MEASUREMENT_COUNT = 100, 10
MAX_GROWTH_MB, MAX_DRIFT = 5, 0.1


def main() -> int:
    parser = create_parser(__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("video", type=Path)
    parser.add_argument("--frames", type=int, default=200_000)
    parser.add_argument("--adaptive", action="store_true")
    arguments = parser.parse_args()
    clip, rng = next(load_clips(arguments.video, None)[1]), np.random.default_rng(0)
    height, width = clip.frames[0].shape[:2]
    real_frames = clip.frames + clip.frames[::-1]
    noise_frames = [rng.integers(0, 256, real_frames[0].shape, np.uint8) for _ in range(4)]
    # The scene and the target move out of the frame.
    exit_frames = [
        np.pad(real_frames[0], ((0, 0), (step * width // PHASE_FRAME_COUNT, 0), (0, 0)))[:, :width].copy()
        for step in range(PHASE_FRAME_COUNT)
    ]
    phases = [
        real_frames,
        real_frames,
        [np.zeros_like(real_frames[0])],
        real_frames,
        noise_frames,
        real_frames,
        exit_frames,
        real_frames,
        real_frames,
        real_frames,
    ]

    rows, invalid_box_count, run_fixed_workload = [], 0, create_workload(10)
    with Tracker(arguments.bundle, recover=True, adaptive=arguments.adaptive) as tracker:
        for _ in range(MEASUREMENT_COUNT):
            update_times, workload_times = [], []
            for index in range(arguments.frames // MEASUREMENT_COUNT):
                phase_index, offset = divmod(index % (PHASE_FRAME_COUNT * len(phases)), PHASE_FRAME_COUNT)
                if offset == 0 and phase_index in (0, 5, 8):
                    tracker.init(real_frames[0], clip.box)
                start_time = time.perf_counter()
                box = tracker.update(phases[phase_index][offset % len(phases[phase_index])]).box
                end_time = time.perf_counter()
                invalid_box_count += not (
                    compute_iou(box, (0, 0, width, height)) > 0 and box.w <= width and box.h <= height
                )
                if phase_index == 0:
                    run_fixed_workload()
                    update_times.append(end_time - start_time)
                    workload_times.append(time.perf_counter() - end_time)
            memory, seconds = psutil.Process().memory_info(), np.median(update_times)
            rows.append((memory.rss / 1e6, memory.shared / 1e6, seconds * 1e3, seconds / np.median(workload_times)))
    headers = ("Resident MB", "Of that, files", "Median ms", "Over a fixed workload")
    print_table(headers, ([f"{value:.2f}" for value in row] for row in rows))
    resident, file_backed, _, relative = np.array(rows).T
    # The kernel can evict idle file-backed pages at any time. That must neither count as growth nor mask a leak.
    growth = max(np.ptp(resident - file_backed), (resident - np.minimum.accumulate(resident)).max())
    drift = np.median(relative[-3:]) / np.median(relative[:3]) - 1
    print(
        f"{invalid_box_count} invalid boxes in {arguments.frames} frames; "
        f"memory within {growth:.1f} MB; latency drift {drift:+.1%}"
    )
    return int(invalid_box_count > 0 or growth > MAX_GROWTH_MB or drift > MAX_DRIFT)


if __name__ == "__main__":
    raise SystemExit(main())
