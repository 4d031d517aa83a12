"""Speed as a ratio to a fixed workload, which cancels the effect of system load."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import cv2
import numpy as np

from siamedge.benchmarks.profiling.clip import PreloadedClip
from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation.segments import Segment
from siamedge.runtime.boxes import Box
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.timing import time_interleaved
from siamedge.runtime.tracking.track import Track

Job = Callable[[], object]

CLIP_STEPS = 12
ROUND_SECONDS = 1.5
# System load only adds time, so a low percentile is least affected by it.
LATENCY_PERCENTILE = 10
_IMAGE = np.random.default_rng(0).random((96, 96, 4), np.float32)
_KERNEL = np.full((5, 5), 1 / 25, np.float32)


def create_workload(repeats: int) -> Job:
    """Return a job of `repeats` convolutions, whose cost does not depend on the SiamEdge or engine version."""
    output = np.empty_like(_IMAGE)

    def run_workload() -> None:
        for _ in range(repeats):
            cv2.filter2D(_IMAGE, -1, _KERNEL, output)

    return run_workload


@contextmanager
def open_update_job(network: LoadedNetwork, sequence: TrackingSequence, segment: Segment) -> Iterator[Job]:
    """Yield a job that runs one update on the first frames of `segment`."""
    frames = [
        frame
        for _, frame in sequence.read_frames(range(segment.start, segment.start + 1 + min(segment.steps, CLIP_STEPS)))
    ]
    with closing(Track(network)) as track:
        yield PreloadedClip(frames, Box(*segment.box)).create_update_job(track)


def measure_undisturbed_ms(job: Job, other_job: Job) -> tuple[float, float]:
    """Return the LATENCY_PERCENTILE times of the two jobs, measured interleaved."""
    times = time_interleaved({0: job, 1: other_job}, ROUND_SECONDS, min_rounds=6)
    return float(np.percentile(times[0], LATENCY_PERCENTILE)), float(np.percentile(times[1], LATENCY_PERCENTILE))


def measure_ratio(job: Job, other_job: Job, rounds: int = 3) -> tuple[float, float]:
    """Return the time of `job` in ms and its ratio to that of `other_job`, from the median of `rounds` rounds."""
    round_times = [measure_undisturbed_ms(job, other_job) for _ in range(rounds)]
    ms, other_ms = sorted(round_times, key=lambda pair: pair[0] / pair[1])[rounds // 2]
    return ms, ms / other_ms


def find_matching_repeats(job: Job) -> int:
    """Return the repeats at which the workload takes as long as `job`, so that both are preempted equally often."""
    ms, unit_ms = measure_undisturbed_ms(job, create_workload(1))
    return max(1, round(ms / unit_ms))
