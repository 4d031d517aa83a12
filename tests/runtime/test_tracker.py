import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
from helpers import read_directory, stack_boxes, track_frames, write_images

from siamedge.data.synthetic import SyntheticSequence
from siamedge.runtime import MultiTracker, Tracker, TrackState, track
from siamedge.runtime.boxes import compute_iou
from siamedge.runtime.errors import EngineError, InputError
from siamedge.runtime.inference import autotuning, selection
from siamedge.runtime.inference.encoder import TemplateEncoder
from siamedge.runtime.options import RunOptions
from siamedge.runtime.tracker import MAX_TARGETS


@pytest.fixture(scope="module")
def tracker(toy):
    with Tracker(toy, "openvino", "fp32") as loaded:
        yield loaded


def make_read_only(frame):
    frame.flags.writeable = False
    return frame


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: cv2.cvtColor(frame, cv2.COLOR_BGR2BGRA),
        lambda frame: frame[..., ::-1].copy()[..., ::-1],
        np.asfortranarray,
        make_read_only,
    ],
    ids=["bgra", "reversed view", "column-major", "read-only"],
)
def test_other_layouts_give_the_same_boxes(convert, tracker, scene):
    box = (5, 150, 60, 60)  # Its crops leave the frame.
    np.testing.assert_array_equal(
        stack_boxes(track_frames(tracker, map(convert, scene), box)), stack_boxes(track_frames(tracker, scene, box))
    )


def test_grayscale_and_thermal_frames(tracker, scene):
    gray = [cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY) for frame in scene]
    expected = stack_boxes(
        track_frames(tracker, (cv2.cvtColor(frame, cv2.COLOR_GRAY2BGR) for frame in gray), scene.boxes[0])
    )
    for frames in (gray, [frame[..., None] for frame in gray]):
        np.testing.assert_array_equal(stack_boxes(track_frames(tracker, frames, scene.boxes[0])), expected)
    thermal = [frame.astype(np.uint16) * 3 + 29_000 for frame in gray]
    assert compute_iou(stack_boxes(track_frames(tracker, thermal, scene.boxes[0])), scene.boxes).mean() > 0.7


def test_invalid_input_leaves_the_tracker_unchanged(tracker, scene):
    frame, box = scene.render_frame(0), scene.boxes[0]
    expected = track_frames(tracker, [frame, scene.render_frame(1)], box)[1]
    tracker.init(frame, box)
    for call, message in [
        (lambda: tracker.update(frame[:100]), "Call init again"),
        (lambda: tracker.update(frame / 255), "float64"),
        (lambda: tracker.update(None), "NoneType"),
        (lambda: tracker.update(frame, around=(1, 2, 3)), "four numbers"),
        (lambda: tracker.init(frame[:0], box), "shape"),
        (lambda: tracker.init(frame, "1234"), "four numbers"),
        (lambda: tracker.init(frame, (10, 10, 0, 5)), "less than one pixel"),
        (lambda: tracker.init(frame, (np.nan, 10, 5, 5)), "not finite"),
        (lambda: tracker.init(frame, (700, 10, 5, 5)), "outside the 640×360 frame"),
        (lambda: tracker.init(frame, (0, 0, 1e9, 1e9)), "times the size"),
        (lambda: tracker.init(np.zeros((2, 20_000), np.uint8), box), "limit of 16384"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    assert tracker.update(scene.render_frame(1)) == expected


def test_update_before_init_and_after_close(toy, scene):
    with Tracker(toy) as tracker, pytest.raises(InputError, match="Call init"):
        tracker.update(scene.render_frame(0))
    with pytest.raises(InputError, match="closed"):
        tracker.init(scene.render_frame(0), scene.boxes[0])


def test_around_replays_a_step(tracker, scene):
    results = track_frames(tracker, scene, scene.boxes[0])
    assert tracker.update(scene.render_frame(20), around=results[19].box).box == pytest.approx(results[20].box)


def test_an_explicit_variant_never_falls_back(toy):
    with pytest.raises(EngineError, match=r"has no int8.*--target openvino"):
        Tracker(toy, "openvino", "int8")
    with pytest.raises(EngineError, match="onnxruntime has no bf16"):
        Tracker(toy, "onnxruntime", "bf16")
    with pytest.raises(EngineError, match="no device 'TPU'"):
        Tracker(toy, "openvino", device="TPU")
    with pytest.raises(EngineError, match="adaptive policy"):
        Tracker(toy, adaptive=True)
    with pytest.raises(InputError, match="no precision 'int4'"):
        Tracker(toy, precision="int4")


@pytest.mark.parametrize(("one_thread_ms", "threads"), [(1.2, 1), (1.3, None)])
def test_a_small_network_takes_more_threads_only_for_a_clear_gain(one_thread_ms, threads, toy, tmp_path, monkeypatch):
    monkeypatch.setattr(autotuning, "get_cpu_count", lambda: 2)
    monkeypatch.setattr(
        autotuning,
        "time_interleaved",
        lambda jobs, **_: {key: job() or [one_thread_ms if key[1] == 1 else 1.0] for key, job in jobs.items()},
    )
    (timing,) = selection.build_engines(toy, selection.RunOptions("openvino", "fp32", cache_dir=tmp_path))
    assert timing.threads == threads


def test_a_damaged_cache_is_rebuilt_and_the_bundle_is_not_written_to(toy, scene, tmp_path):
    before = read_directory(toy)
    expected = stack_boxes(track_frames(Tracker(toy, "openvino", threads=1, cache_dir=tmp_path), scene, scene.boxes[0]))
    assert list(tmp_path.glob("*.blob"))
    for file in tmp_path.iterdir():
        file.write_bytes(file.read_bytes()[:-20])
    np.testing.assert_array_equal(
        stack_boxes(track_frames(Tracker(toy, "openvino", threads=1, cache_dir=tmp_path), scene, scene.boxes[0])),
        expected,
    )
    assert read_directory(toy) == before


def test_cache_without_a_home_directory(toy, tmp_path):
    environment = {key: value for key, value in os.environ.items() if "CACHE" not in key}
    environment |= {"HOME": "/dev/null/none", "TMPDIR": str(tmp_path)}
    script = "import sys; from siamedge.runtime import Tracker; Tracker(sys.argv[1], 'openvino')"
    subprocess.run([sys.executable, "-c", script, toy], env=environment, check=True)
    assert list(tmp_path.glob("siamedge-*/*.blob"))


def test_several_targets_match_single_runs(toy, tracker, scene):
    starts = [scene.boxes[0], (20, 30, 50, 40), (400, 200, 70, 90)]
    with MultiTracker(toy, backend="openvino", precision="fp32", threads=2) as multi:
        first, second = (multi.add(scene.render_frame(0), box) for box in starts[:2])
        tracks = {target_id: [] for target_id in (1, 2, 3)}
        for index in range(1, 20):
            for target_id, result in multi.update(scene.render_frame(index)).items():
                tracks[target_id].append(result.box)
            if index == 9:
                multi.remove(second)
                assert multi.add(scene.render_frame(9), starts[2]) == 3
        with pytest.raises(InputError, match="no target 2"):
            multi.remove(second)
        with pytest.raises(InputError, match="Call init again"):
            multi.update(scene.render_frame(0)[:99])
        assert multi.ids == [first, 3]
    for (target_id, boxes), box, frames in zip(
        tracks.items(), starts, (range(20), range(10), range(9, 20)), strict=True
    ):
        assert (
            compute_iou(boxes, stack_boxes(track_frames(tracker, map(scene.render_frame, frames), box))[1:]).mean()
            > 0.99
        ), target_id


def test_the_limit_on_targets(toy, scene):
    frame = scene.render_frame(0)
    with MultiTracker(toy) as multi:
        for _ in range(MAX_TARGETS):
            multi.add(frame, scene.boxes[0])
        with pytest.raises(InputError, match="limit"):
            multi.add(frame, scene.boxes[0])


def test_trackers_in_separate_threads(toy):
    def track_scene(seed):
        scene = SyntheticSequence(25, seed=seed)
        with Tracker(toy, "openvino", "fp32", threads=1) as tracker:
            return stack_boxes(track_frames(tracker, scene, scene.boxes[0]))

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(track_scene, range(4))), list(map(track_scene, range(4))))


@pytest.mark.parametrize("recover", [False, True])
def test_boxes_stay_in_the_frame_for_any_content(recover, toy, scene):
    rng = np.random.default_rng(0)
    frames = [np.zeros((360, 640, 3), np.uint8), rng.integers(0, 256, (360, 640, 3), np.uint8), scene.render_frame(0)]
    with Tracker(toy, recover=recover) as tracker:
        for box in [(-50, -50, 51, 51), (639, 359, 1, 1), (-999, -999, 3000, 3000), scene.boxes[0]]:
            boxes = stack_boxes(track_frames(tracker, (frames[rng.integers(3)] for _ in range(40)), box))[1:]
            assert (compute_iou(boxes, (0, 0, 640, 360)) > 0).all()
            assert (boxes[:, 2:] <= (640, 360)).all()


@pytest.mark.parametrize("text", ["tracking", "uncertain", "lost"])
def test_states_behave_as_strings(text):
    state = TrackState(text)
    assert state == text
    assert {text: 1}[state] == 1
    assert (str(state), repr(state), f"{state:>10}") == (text, repr(text), f"{text:>10}")
    assert json.dumps({state: state}) == json.dumps({text: text})
    assert pickle.loads(pickle.dumps(state)) is state


def test_without_confidence_the_boxes_are_equal_and_no_features_are_computed(
    toy, tracker, scene, tmp_path, monkeypatch
):
    frames, box = [*map(scene.render_frame, range(3)), np.zeros((360, 640, 3), np.uint8)], scene.boxes[0]
    expected = track_frames(tracker, frames, box)
    assert expected[-1].state is TrackState.LOST
    monkeypatch.setattr(TemplateEncoder, "_compute_features", Mock(side_effect=AssertionError))
    monkeypatch.setattr(cv2, "meanStdDev", Mock(side_effect=AssertionError))
    with Tracker(toy, "openvino", "fp32", confidence=False) as plain:
        results = track_frames(plain, frames, box)
    assert results == [result._replace(state="tracking", confidence=1.0) for result in expected]
    write_images(tmp_path / "frames", frames)
    summary = track(toy, tmp_path / "frames", [box, box], RunOptions("openvino", "fp32"), confidence=False)
    assert (summary.frames, summary.lost) == (4, 0)


@pytest.mark.parametrize("tracker_type", [Tracker, MultiTracker])
@pytest.mark.parametrize("stage", ["recover", "adaptive"])
def test_dependent_stages_are_rejected_without_confidence(stage, tracker_type, toy):
    with pytest.raises(InputError, match=f"{stage}=True depends on the confidence stage.*confidence=False"):
        tracker_type(toy, confidence=False, **{stage: True})


FORK_SCRIPT = """
import os, signal, sys
from siamedge.runtime import MultiTracker, SiamEdgeError, Tracker
from siamedge.data.synthetic import SyntheticSequence

scene, options = SyntheticSequence(2), {"bundle": sys.argv[1], "backend": sys.argv[2], "precision": "fp32"}
single, multi = Tracker(threads=2, **options), MultiTracker(**options)
for start in (single.init, multi.add, multi.add):
    start(scene.render_frame(0), scene.boxes[0])
expected_box = single.update(scene.render_frame(1)).box
multi.update(scene.render_frame(1))
if os.fork():
    multi.update(scene.render_frame(1))
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(30)
for tracker in (multi, single):
    try:
        tracker.update(scene.render_frame(1))
    except SiamEdgeError as error:
        print(error)
    tracker.close()
del tracker, single, multi
try:
    with Tracker(threads=2, **options) as tracker:
        tracker.init(scene.render_frame(0), scene.boxes[0])
        assert tracker.update(scene.render_frame(1)).box == expected_box
except SiamEdgeError as error:
    print(error)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork()")
@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_a_forked_child_gets_an_error_or_a_correct_result(backend, toy):
    process = subprocess.run([sys.executable, "-c", FORK_SCRIPT, toy, backend], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("created before fork()") == 2
    assert ("has used OpenVINO" in process.stdout) == (backend == "openvino")
