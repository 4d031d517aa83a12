"""A variant's load time and peak memory, measured in a separate process."""

import json
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

import psutil

from siamedge.data.synthetic import SyntheticSequence
from siamedge.runtime.errors import EngineError
from siamedge.runtime.options import RunOptions
from siamedge.runtime.system.hardware import read_system_file
from siamedge.runtime.tracker import Tracker


def measure_footprint(bundle: Path, options: RunOptions) -> tuple[float, float]:
    """Return the load time in ms, including the engine's import, and the peak resident MB while tracking.

    Raises:
        EngineError: The process failed.
    """
    request = json.dumps([str(bundle.absolute()), asdict(options)], default=str)
    process = subprocess.run([sys.executable, "-m", __name__, request], capture_output=True, text=True, check=False)
    if process.returncode:
        raise EngineError(f"Loading the bundle in a new process failed: {' '.join(process.stderr.split()[-40:])}")
    load_ms, peak_mb = json.loads(process.stdout.splitlines()[-1])
    return load_ms, peak_mb


def get_peak_mb() -> float:
    """Return VmHWM on Linux, since `ru_maxrss` includes the parent's size. Elsewhere, return the current RSS."""
    for line in read_system_file("/proc/self/status").splitlines():
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * 1024 / 1e6
    return psutil.Process().memory_info().rss / 1e6


def _print_footprint(bundle: str, options: dict) -> None:
    start_time = time.perf_counter()
    with Tracker(bundle, **options) as tracker:
        load_ms, scene = (time.perf_counter() - start_time) * 1e3, SyntheticSequence(4)
        tracker.init(scene.render_frame(0), scene.boxes[0])
        for frame in scene:
            tracker.update(frame)
        print(json.dumps([load_ms, get_peak_mb()]))


if __name__ == "__main__":
    _print_footprint(*json.loads(sys.argv[1]))
