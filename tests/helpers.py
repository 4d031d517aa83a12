import itertools
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np

from siamedge.runtime.io.video import open_file_source

ROOT = Path(__file__).parent.parent
CHECKPOINTS = ("nanotrackv1", "nanotrackv2", "nanotrackv3", "siamfc_narrow", "siamfc_attention", "siamcar", "siamdcff")
ONNX_PRESETS = {"vittrack": "vittrack", "lightfc": "lightfc", "fear_xs": "fear"}
COMMAND = [sys.executable, "-m", "siamedge.cli"]


def run_command(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)


def assert_refused(process, *fragments):
    """Assert exit code 2, no traceback, and a last line of stderr that contains all `fragments`."""
    assert process.returncode == 2, process.stderr
    assert "Traceback" not in process.stderr
    message = process.stderr.splitlines()[-1]
    assert message.startswith("Error: ")
    for fragment in fragments:
        assert fragment in message


def track_frames(tracker, frames, box):
    frames = iter(frames)
    return [tracker.init(next(frames), box), *map(tracker.update, frames)]


def stack_boxes(results):
    return np.array([result.box for result in results])


def compute_relative_error(actual, expected):
    return np.abs(actual - expected).max() / np.abs(expected).max()


def write_images(directory, frames, name="{:04d}.jpg", first=1):
    directory.mkdir(parents=True, exist_ok=True)
    for index, frame in enumerate(frames, first):
        (directory / name.format(index)).write_bytes(cv2.imencode(Path(name).suffix.lower(), frame)[1].tobytes())


def format_box_argument(box):
    return ",".join(map(str, box))


def count_published_steps(shared, name, sequence, track, tolerance_px=0.5):
    """Return how many of the 39 steps of the published track `track` reproduces within `tolerance_px`."""
    rows = np.loadtxt(shared / "expected" / "tracks" / f"{name}_{sequence}.txt", delimiter=",")
    frames = list(itertools.islice(open_file_source(shared / "sequences" / "evaluation" / sequence), len(rows)))
    track.init(frames[0], rows[0])
    boxes = [track.update(frames[i], around=rows[i - 1] if i > 1 else None).box for i in range(1, len(rows))]
    return int((np.abs(np.array(boxes) - rows[1:]).max(1) <= tolerance_px).sum())


def read_directory(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
