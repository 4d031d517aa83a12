"""The calls through which a detector rates, corrects and restarts tracks, and the conversions of their results."""

import sys

import cv2
import numpy as np
import pytest
from helpers import stack_boxes, track_frames

from siamedge.data.synthetic import SyntheticSequence, draw_target, generate_target
from siamedge.runtime import Box, MultiTracker, SiamEdgeError, Tracker, TrackingResult, TrackState, to_detections
from siamedge.runtime.boxes import compute_iou
from siamedge.runtime.errors import InputError

SCENE = SyntheticSequence(8, seed=1)
FRAMES = list(SCENE)
OTHER_BOX = Box(20, 20, 60, 60)
TWO_TARGETS = [draw_target(frame, generate_target(np.random.default_rng(7)), OTHER_BOX) for frame in FRAMES]


@pytest.fixture(scope="module")
def tracker(toy):
    with Tracker(toy, "onnxruntime", recover=True) as loaded:
        yield loaded


@pytest.fixture
def multi_tracker(toy):
    with MultiTracker(toy, backend="onnxruntime") as loaded:
        assert [loaded.add(TWO_TARGETS[0], box) for box in (SCENE.boxes[0], OTHER_BOX)] == [1, 2]
        yield loaded


def test_only_the_target_scores_high(tracker):
    track_frames(tracker, TWO_TARGETS[:3], SCENE.boxes[0])
    x, y, w, h = box = SCENE.boxes[3]
    target, other, background, adjacent = tracker.score_boxes(
        TWO_TARGETS[3], np.array([box, OTHER_BOX, (40, 250, w, h), (x + w, y, w, h)])
    )
    assert target > 0.6
    assert max(other, background, adjacent) < 0.1
    assert tracker.score_boxes(FRAMES[3], []).shape == tracker.score_boxes(FRAMES[3], np.empty((0, 4))).shape == (0,)


@pytest.mark.parametrize("convert", [np.asarray, lambda frame: frame[..., 1].astype(np.uint16) * 9 + 20_000])
def test_scoring_leaves_the_track_unchanged(convert, tracker):
    frames = [convert(frame) for frame in FRAMES[:4]]
    expected = track_frames(tracker, frames, SCENE.boxes[0])
    results = [tracker.init(frames[0], SCENE.boxes[0])]
    for frame in frames[1:]:
        tracker.score_boxes(frame // 2, [OTHER_BOX, SCENE.boxes[0]])
        results.append(tracker.update(frame))
    assert results == expected


def test_invalid_candidates_and_calls_are_refused(tracker, toy):
    tracker.init(FRAMES[0], SCENE.boxes[0])
    for frame, boxes, message in [
        (FRAMES[1], SCENE.boxes[1], r"\(N, 4\) array"),
        (FRAMES[1], [(1, 2, 3, 4, 0.9, 0)], "four numbers"),
        (FRAMES[1], [(700, 0, 9, 9)], "outside the 640×360 frame"),
        (FRAMES[1][::2], [], r"rescale\(frame\)"),
    ]:
        with pytest.raises(InputError, match=message):
            tracker.score_boxes(frame, boxes)
    with pytest.raises(InputError, match=r"uint8 \(180, 640\).*Call init again\."):
        tracker.rescale(FRAMES[1][::2, :, 0])
    with Tracker(toy, "onnxruntime", confidence=False) as plain:
        with pytest.raises(InputError, match="before rescale"):
            plain.rescale(FRAMES[0])
        plain.init(FRAMES[0], SCENE.boxes[0])
        with pytest.raises(InputError, match="confidence=True"):
            plain.score_boxes(FRAMES[1], [])


@pytest.mark.parametrize("scale", [(0.5, 0.5), (2, 2), (1.1, 1)])
def test_rescale_keeps_the_template_and_scales_the_position(scale, tracker):
    track_frames(tracker, FRAMES[:4], SCENE.boxes[0])
    template_features = tracker._track.local_search.memory.inputs
    frames = [cv2.resize(frame, None, fx=scale[0], fy=scale[1]) for frame in FRAMES[4:]]
    tracker.rescale(frames[0])
    results = [tracker.update(frame) for frame in frames]
    assert compute_iou(stack_boxes(results), np.multiply(SCENE.boxes[4:], scale * 2)).min() > 0.75
    assert {result.state for result in results} == {"tracking"}
    assert tracker._track.local_search.memory.inputs is template_features


@pytest.mark.slow
def test_lost_target_is_redetected_after_rescale(tracker):
    empty = SCENE._background
    assert track_frames(tracker, [*FRAMES[:3], empty, empty], SCENE.boxes[0])[-1].state == "lost"
    moved = cv2.resize(draw_target(empty, SCENE._target, SCENE.boxes[2]._replace(x=40)), None, fx=2, fy=2)
    tracker.rescale(moved)
    results = [tracker.update(moved) for _ in range(12)]
    assert compute_iou(results[-1].box, np.multiply(SCENE.boxes[2]._replace(x=40), 2)) > 0.6


def test_reinit_keeps_the_id_and_replaces_the_template(multi_tracker):
    assert multi_tracker.score_boxes(1, TWO_TARGETS[1], [SCENE.boxes[1], OTHER_BOX]).argmax() == 0
    assert multi_tracker.reinit(1, TWO_TARGETS[1], OTHER_BOX).box == OTHER_BOX
    results = multi_tracker.update(TWO_TARGETS[2])
    assert list(results) == multi_tracker.ids == [1, 2]
    assert compute_iou(results[1].box, OTHER_BOX) > 0.8
    assert multi_tracker.score_boxes(1, TWO_TARGETS[2], [SCENE.boxes[2], OTHER_BOX]).argmax() == 1
    assert multi_tracker.add(TWO_TARGETS[2], SCENE.boxes[2]) == 3


def test_around_and_rescale_apply_to_their_targets(multi_tracker):
    moved_box = OTHER_BOX._replace(y=280)
    frame = draw_target(FRAMES[1], generate_target(np.random.default_rng(7)), moved_box)[::2, ::2]
    multi_tracker.rescale(frame)
    results = multi_tracker.update(frame, around={2: np.divide(moved_box, 2)})
    assert compute_iou(stack_boxes(results.values()) * 2, [SCENE.boxes[1], moved_box]).min() > 0.75


def test_invalid_correction_moves_no_target(multi_tracker):
    before = [track.center_box for track in multi_tracker._tracks.values()]
    for call, message in [
        (lambda: multi_tracker.update(TWO_TARGETS[5], {3: OTHER_BOX}), "no target 3"),
        (lambda: multi_tracker.update(TWO_TARGETS[5], {2: (0, 0, 0, 0)}), "less than one pixel"),
        (lambda: multi_tracker.update(TWO_TARGETS[5], OTHER_BOX), "map IDs to boxes"),
        (lambda: multi_tracker.reinit(3, TWO_TARGETS[5], OTHER_BOX), "no target 3"),
        (lambda: multi_tracker.reinit(2, TWO_TARGETS[5][::2], OTHER_BOX), "rescale"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    assert [track.center_box for track in multi_tracker._tracks.values()] == before


def test_box_converts_to_corners_and_integers():
    box = Box(-0.6, 10.5, 20.2, 4.9)
    assert box.to_corners() == pytest.approx((-0.6, 10.5, 19.6, 15.4))
    assert Box.from_corners(*np.float32(box.to_corners())) == pytest.approx(box)
    assert repr(box.to_ints()) == "(-1, 11, 21, 4)"


@pytest.mark.slow
def test_results_convert_to_supervision_detections():
    supervision = pytest.importorskip("supervision")
    results = {
        4: TrackingResult(Box(10, 20, 30, 40), 0.75, TrackState.TRACKING, 0.5),
        7: TrackingResult(OTHER_BOX, 0.25, TrackState.LOST, 0.0),
    }
    detections = to_detections(results)
    assert detections.tracker_id.tolist() == [4, 7]
    visible = detections[detections["state"] != "lost"]
    assert (visible.xyxy.tolist(), visible.confidence[0], visible["score"][0]) == ([[10, 20, 40, 60]], 0.5, 0.75)
    assert supervision.BoxAnnotator().annotate(np.zeros_like(FRAMES[0]), visible)[20, 10:40].any(axis=1).all()
    assert to_detections(results[7]).tracker_id.tolist() == [1]
    assert len(to_detections({})) == 0


def test_missing_supervision_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "supervision", None)
    with pytest.raises(SiamEdgeError, match="pip install supervision"):
        to_detections({})
