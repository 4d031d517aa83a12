"""Interleaved timing, so that drift in a machine's speed affects all jobs equally."""

import time
from collections.abc import Callable, Container, Mapping
from typing import TypeVar

Key = TypeVar("Key")

# Long enough that a time slice is not dominated by the cache and thread state of the previous job.
SLICE_SECONDS = 0.03
# A multiple of the periods 2, 3 and 4. A shorter slice could sample only a periodic job's cheap calls.
MIN_PERIODIC_CALLS = 12


def time_interleaved(
    jobs: Mapping[Key, Callable[[], object]], seconds: float, min_rounds: int = 3, periodic_jobs: Container[Key] = ()
) -> dict[Key, list[float]]:
    """Time `jobs` in round-robin slices.

    Args:
        jobs: The functions to time.
        seconds: The approximate total duration.
        min_rounds: The minimum number of slices for each job.
        periodic_jobs: The keys of the jobs whose cost varies periodically between calls.

    Returns:
        Each job's latencies in milliseconds, without the first call of each slice.
    """
    latencies_ms: dict[Key, list[float]] = {key: [] for key in jobs}
    deadline, round_count = time.perf_counter() + seconds, 0
    while round_count < min_rounds or time.perf_counter() < deadline:
        round_count += 1
        for key, job in jobs.items():
            job()
            now = time.perf_counter()
            slice_end, min_sample_count = (
                now + SLICE_SECONDS,
                len(latencies_ms[key]) + MIN_PERIODIC_CALLS * (key in periodic_jobs),
            )
            while now < slice_end or len(latencies_ms[key]) < min_sample_count:
                start = now
                job()
                now = time.perf_counter()
                latencies_ms[key].append((now - start) * 1e3)
    return latencies_ms
