"""No output replaces an input or another output, and only whole outputs are published."""

import os
import resource
import shutil
import signal
import threading

import click
import numpy as np
import pytest
from helpers import read_directory, write_images
from media import write_video

from siamedge.cli.main import cli
from siamedge.data.datasets import read_sequences
from siamedge.data.synthetic import SyntheticSequence
from siamedge.runtime import track
from siamedge.runtime.errors import InputError
from siamedge.runtime.io.video import VideoFile

SCENE = SyntheticSequence(8, 320, 180, seed=20)
BOX = ",".join(map(str, SCENE.boxes[0]))
ROWS = "".join(f"{box.x:g},{box.y:g},{box.w:g},{box.h:g}\n" for box in SCENE.boxes)


@pytest.fixture(scope="module")
def template_directory(toy, tmp_path_factory):
    root = tmp_path_factory.mktemp("workspace")
    shutil.copytree(toy, root / "B")
    write_video(root / "clip.mp4", SCENE)
    write_images(root / "data" / "stills" / "img", SCENE)
    for name in ("data/seq", "bare", "linked"):
        (root / name).mkdir()
        shutil.copy(root / "clip.mp4", root / name / "video.mp4")
    for name in ("data/seq/groundtruth.txt", "data/stills/groundtruth.txt", "labels.txt", "t.pth", "b.json", "net.py"):
        (root / name).write_text(ROWS)
    return root


@pytest.fixture
def workspace(template_directory, tmp_path, monkeypatch):
    root = shutil.copytree(template_directory, tmp_path / "workspace")
    monkeypatch.chdir(root)
    (root / "linked" / "groundtruth.txt").symlink_to(root / "labels.txt")
    (root / "symlink.txt").symlink_to(root / "clip.mp4")
    (root / "dangling.txt").symlink_to(root / "bare" / "groundtruth.txt")
    (root / "alias").symlink_to(root / "data" / "seq")
    os.link(root / "data" / "seq" / "groundtruth.txt", root / "hardlink.txt")
    (root / "results").mkdir()
    (root / "results" / "one-pass").symlink_to(root / "bare")
    return root


def invoke_command(line):
    """Run the command line in this process, and restore the signal handlers that it replaces."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    name, *arguments = line.split()
    try:
        command = cli.get_command(click.Context(cli), name)
        return command.main(arguments + ["--box", BOX] * (name == "track"), standalone_mode=False)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@pytest.mark.parametrize(
    "line",
    [
        "track B data/seq --video data/seq/video.mp4",
        "track B data/seq --video data/seq/second.mp4",
        "track B data/seq -o data/seq/groundtruth.txt",
        "track B data/seq -o alias/groundtruth.txt",
        "track B data/seq --json missing/../data/seq/groundtruth.txt",
        "track B data/seq/video.mp4 --json hardlink.txt",
        "track B data/stills/img --json data/stills/groundtruth.txt",
        "track B data/stills -o data/stills/img/0009.jpg",
        "track B bare -o bare/boxes.txt",
        "track B bare --json dangling.txt",
        "track B linked -o labels.txt",
        "track B clip.mp4 -o clip.txt",
        "track B clip.mp4 -o bare/groundtruth.txt",
        "track B clip.mp4 --json clip.mp4",
        "track B clip.mp4 --json symlink.txt",
        "track B clip.mp4 -o x.txt --json x.txt",
        "track B clip.mp4 -o x --json x/run.json",
        "info B --json B/manifest.json",
        "build B --json B/template.onnx",
        "bench B clip.mp4 --json clip.mp4",
        "calibrate B data --json data/seq/video.mp4",
        "export t.pth -o new --json new/manifest.json",
        "export B/search.onnx -o B",
        "export B/search.onnx -o new --json B/weights.bin",
        "compile t.pth data -o new --report t.pth",
        "compile t.pth data -o new --json new.report.html",
        "verify B data --baseline b.json --json b.json",
        "verify B data --reference b.json --save-baseline b.json",
        "verify B data --record x --junit x",
        "evaluate B bare -o results",
        "evaluate B data -o out --json out/got10k.zip",
        "evaluate B data --json results/B/data/got10k.zip",
        "demo -o demo --json demo/report.html",
        "export t.pth --model net:build -o new --json net.py",
        "train siamfc data --init t.pth -o t.pth",
    ],
)
def test_destructive_output_is_refused(line, workspace):
    expected = read_directory(workspace)
    with pytest.raises(InputError, match="output"):
        invoke_command(line)
    assert read_directory(workspace) == expected


def test_track_function_checks_its_outputs(workspace):
    with pytest.raises(InputError, match="part of the input"):
        track("B", "data/seq", SCENE.boxes[:1], video="data/seq/video.mp4")


@pytest.mark.parametrize(
    "line",
    [
        "track B data/stills -o data/stills/boxes.txt --video data/stills/out.mp4 --json data/stills/run.json",
        "track B data/seq/video.mp4 -o data/seq/tracked.txt --video data/seq/out.mp4 --json B/run.json",
        "evaluate B data -o data/results --json data/results/scores.json --no-resets",
    ],
)
def test_harmless_output_can_be_written_twice_and_leaves_the_dataset_unchanged(line, workspace):
    expected = [(sequence.name, sequence.media, sequence.boxes.tolist()) for sequence in read_sequences("data")]
    file_count = len(read_directory(workspace))
    invoke_command(line)
    invoke_command(line)
    assert len(read_directory(workspace)) >= file_count + 3
    assert [(sequence.name, sequence.media, sequence.boxes.tolist()) for sequence in read_sequences("data")] == expected


@pytest.mark.parametrize("name", ["boxes.txt", "video.txt"])
def test_tracking_output_is_not_ground_truth(name, workspace):
    track("B", "clip.mp4", SCENE.boxes[:1], output="boxes.txt")
    shutil.copy("boxes.txt", f"bare/{name}")
    with pytest.raises(InputError, match=f"{name} has the format of SiamEdge's tracking output"):
        read_sequences("bare")


def test_source_named_like_a_partial_file_is_kept(workspace):
    shutil.copy("clip.mp4", "cam.partial.mp4")
    track("B", "cam.partial.mp4", SCENE.boxes[:1], video="cam.mp4")
    assert (workspace / "cam.partial.mp4").read_bytes() == (workspace / "clip.mp4").read_bytes()
    assert len(list(VideoFile(workspace / "cam.mp4"))) == 8


def test_overlapping_runs_do_not_mix_their_rows(workspace):
    class OverlappingRun(threading.Event):
        """Polled after each frame. The first poll starts and finishes a second run."""

        summary = None

        def is_set(self):
            self.summary = self.summary or track("B", "clip.mp4", [(10, 10, 40, 40)], output="out.txt")
            return False

    track("B", "clip.mp4", SCENE.boxes[:1], output="expected.txt")
    track("B", "clip.mp4", SCENE.boxes[:1], output="out.txt", stop=OverlappingRun())
    assert (workspace / "out.txt").read_text() == (workspace / "expected.txt").read_text()


@pytest.mark.parametrize("suffix", [".mkv", ".mp4", ".avi"])
@pytest.mark.parametrize("fraction", [0.5, 0.999])
def test_video_with_a_failed_write_is_not_published(suffix, fraction, workspace):
    output = workspace / f"out{suffix}"
    track("B", "clip.mp4", SCENE.boxes[:1], video=output)
    expected, limits = output.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(len(expected) * fraction), limits[1]))  # Acts as a full disk.
    try:
        with pytest.raises(InputError, match="Cannot write the video"):
            track("B", "clip.mp4", SCENE.boxes[:1], video=output)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert output.read_bytes() == expected


def test_boxes_may_be_an_array(workspace):
    assert track("B", "clip.mp4", np.array(SCENE.boxes[:2])).frames == 8
    with pytest.raises(InputError, match=r"boxes must be a list or an \(N, 4\) array"):
        track("B", "clip.mp4", np.array(SCENE.boxes[0]))
