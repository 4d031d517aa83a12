"""Loss detection and re-detection on real networks."""

from unittest.mock import Mock

import cv2
import numpy as np
import pytest
from helpers import stack_boxes, track_frames
from hypothesis import given
from hypothesis import strategies as st

from siamedge.data.synthetic import SyntheticSequence
from siamedge.runtime import Tracker
from siamedge.runtime.boxes import Box, CenterBox, compute_iou
from siamedge.runtime.bundle.stages import ConfidenceSettings, RedetectionSettings
from siamedge.runtime.preprocessing.texture import generate_texture
from siamedge.runtime.tracking.confidence.classifier import ConfidenceClassifier, ConfidenceEstimate
from siamedge.runtime.tracking.confidence.color_histogram import ColorHistogram
from siamedge.runtime.tracking.local_search import LocalSearch
from siamedge.runtime.tracking.redetection.background_model import BackgroundModel


def draw_disc(colors, background):
    """Return a template crop of a disc with two colored halves."""
    crop = np.full((127, 127, 3), background, np.uint8)
    for start, color in zip((0, 180), colors, strict=True):
        cv2.ellipse(crop, (63, 63), (33, 33), 0, start, start + 180, color, -1)
    return crop


COLORS = ((40, 40, 180), (170, 90, 30))
BALL = draw_disc(COLORS, 120)
SETTINGS = ConfidenceSettings()


@pytest.mark.parametrize(
    ("crop", "is_same"),
    [
        (np.rot90(BALL).copy(), True),
        (BALL // 2, True),
        (draw_disc(COLORS, 30), True),
        (draw_disc(((40, 180, 40), (30, 200, 220)), 120), False),
        (np.full_like(BALL, 120), False),
    ],
    ids=["rotated", "half brightness", "dark background", "other colors", "absent"],
)
def test_histogram_tolerates_rotation_brightness_and_background(crop, is_same):
    box_distance, surroundings_distance = ColorHistogram(crop, 0.5, 0.5, SETTINGS.color).compute_distances(
        ColorHistogram(BALL, 0.5, 0.5, SETTINGS.color)
    )
    assert box_distance < 0.5 < surroundings_distance if is_same else box_distance > 0.9


@given(width=st.floats(1e-4, 2), height=st.floats(1e-4, 2), level=st.sampled_from([0, 1, 255]))
def test_histogram_distances_are_bounded_for_any_box(width, height, level):
    histogram = ColorHistogram(np.full_like(BALL, level), width, height, SETTINGS.color)
    assert histogram.compute_distances(histogram)[0] < 0.01
    assert all(
        0 <= distance <= 1
        for distance in histogram.compute_distances(ColorHistogram(BALL, width, height, SETTINGS.color))
    )


@pytest.mark.parametrize("name", ["nanotrackv3", "siamfc_narrow"])
def test_rotated_target_is_recognized_but_other_colors_are_not(name, exported):
    def render_frame(target):
        frame = generate_texture(640, 360, np.random.default_rng(3))
        frame[140:220, 280:360] = target
        return frame

    target = draw_disc(COLORS, (30, 160, 220))[23:103, 23:103]
    before = [render_frame(target)] * 10 + [generate_texture(640, 360, np.random.default_rng(3))] * 20
    with Tracker(exported(name), precision="fp32") as tracker:
        for returned, is_target in ((np.rot90(target), True), (255 - np.rot90(target)[..., [1, 2, 0]], False)):
            assert track_frames(tracker, before, (280, 140, 80, 80))[-1].state == "lost"
            results = [
                tracker.update(render_frame(returned), around=(280, 140, 80, 80))
                for _ in range(SETTINGS.lost_embedding_interval)
            ]
            is_recognized = tracker._track.confidence_estimate.confidence >= RedetectionSettings().report_threshold
            assert is_recognized == is_target
            assert results[-1].state != ("lost" if is_target else "tracking")


@pytest.mark.parametrize("zoom", [1, 4])
@pytest.mark.parametrize("convert", [np.asarray, lambda frame: frame[..., 1].astype(np.uint16) * 3 + 29_000])
def test_background_matches_after_camera_motion(convert, zoom, toy):
    target, other = (cv2.resize(generate_texture(200, 200, np.random.default_rng(seed)), (60, 60)) for seed in (1, 2))
    before, after = (generate_texture(640, 360, np.random.default_rng(3)) for _ in range(2))
    before[150:210, 290:350] = after[50:110, 400:460] = target
    before[220:280, 130:190] = after[220:280, 130:190] = other
    before, after = (
        convert(cv2.resize(f, None, fx=zoom, fy=zoom)) for f in (before, np.roll(after, (-40, 70), (0, 1)))
    )
    with Tracker(toy) as tracker:
        local_search = LocalSearch(tracker.network)
        first = local_search.set_template(before, Box(*np.multiply((290, 150, 60, 60), zoom)))
        background = BackgroundModel(local_search, before, first)
        assert background.matches_background(after, CenterBox(230 * zoom, 210 * zoom, first.w, first.h))
        assert not background.matches_background(after, CenterBox(500 * zoom, 40 * zoom, first.w, first.h))
        assert not background.matches_background(before, first)


@pytest.mark.parametrize("zoom", [0.78, 1.28])
def test_siamfc_redetects_a_target_between_the_tile_sizes(zoom, exported):
    scene = SyntheticSequence(1, 960, 540, seed=3)
    x, y, w, h = map(int, scene.boxes[0])
    visible, empty = scene.render_frame(0), generate_texture(960, 540, np.random.default_rng(3))
    returned, expected = empty.copy(), (x - 250, y + 150, round(w * zoom), round(h * zoom))
    returned[y + 150 :, x - 250 :][: expected[3], : expected[2]] = cv2.resize(
        visible[y : y + h, x : x + w], expected[2:]
    )
    with Tracker(exported("siamfc_narrow"), precision="fp32", recover=True) as tracker:
        results = track_frames(tracker, [visible] * 4 + [empty] * 4 + [returned] * 15, scene.boxes[0])
    ious = compute_iou(stack_boxes(results), expected)
    first_index = int((ious > 0.3).argmax())
    assert ious[first_index : first_index + 6].max() > 0.85


def test_global_search_has_a_bounded_inference_count(toy, monkeypatch):
    scene, rng = SyntheticSequence(1, 1920, 1080), np.random.default_rng(0)
    with Tracker(toy, recover=True) as tracker:
        track_frames(
            tracker, [scene.render_frame(0)] * 2 + [np.zeros((1080, 1920, 3), np.uint8)] * 2, (900, 500, 20, 20)
        )
        compute_embedding, searches = (
            Mock(wraps=tracker.network.encoder.compute_embedding),
            Mock(wraps=LocalSearch.prepare_crops),
        )
        monkeypatch.setattr(tracker.network.encoder, "compute_embedding", compute_embedding)
        monkeypatch.setattr(LocalSearch, "prepare_crops", lambda *arguments, **options: searches(*arguments, **options))
        counts = [(0, 0)]
        for _ in range(20):
            tracker.update(np.roll(scene.render_frame(0), rng.integers(30, 300), 1))
            counts.append((searches.call_count, compute_embedding.call_count))
    max_search_count, max_embedding_count = np.diff(counts, axis=0).max(0)
    assert 6 <= max_search_count <= 7
    assert 3 <= max_embedding_count <= 5


def test_absent_target_is_lost_and_redetected_elsewhere(exported):
    scene = SyntheticSequence(200, 1920, 540, seed=3)
    x, y, w, h = map(int, scene.boxes[19])
    distant_index = max(range(180), key=lambda index: abs(scene.boxes[index + 10].x - x))
    assert min(abs(box.x - x) for box in scene.boxes[distant_index : distant_index + 20]) > 3 * w
    empty = scene.render_frame(19)
    empty[y : y + h, x : x + w] = scene.render_frame(distant_index)[y : y + h, x : x + w]
    frames = [
        *map(scene.render_frame, range(20)),
        *[empty] * 15,
        *map(scene.render_frame, range(distant_index, distant_index + 20)),
    ]
    for recover in (False, True):
        with Tracker(exported("nanotrackv3"), precision="fp32", recover=recover) as tracker:
            results = track_frames(tracker, frames, scene.boxes[0])
        assert {result.state for result in results[:20]} == {"tracking"}
        assert {result.state for result in results[22:35]} == {"lost"}
        assert (compute_iou(results[-1].box, scene.boxes[distant_index + 19]) > 0.5) == recover
    assert len({result.box[2:] for result in results[22:35]}) == 1
    assert results[-1].state == "tracking"


def test_false_loss_holds_the_size_and_leaves_the_center_unchanged(exported, scene, monkeypatch):
    monkeypatch.setattr(ConfidenceClassifier, "run_stage2", lambda *_: ConfidenceEstimate(0.0, stage2_features=(1.0,)))
    monkeypatch.setattr(ConfidenceClassifier, "run_stage1", lambda *_: ConfidenceEstimate(0.0))
    tracks = []
    for recover in (False, True):
        with Tracker(exported("nanotrackv3"), precision="fp32", recover=recover) as tracker:
            tracks.append(stack_boxes(track_frames(tracker, scene, scene.boxes[0])))
    plain, held = tracks
    assert np.ptp(plain[:, 2]) > 1
    assert (held[:, 2:] == held[0, 2:]).all()
    np.testing.assert_allclose(held[:, :2] + held[:, 2:] / 2, plain[:, :2] + plain[:, 2:] / 2)


def test_larger_target_is_redetected(exported):
    scene = SyntheticSequence(1, 960, 540, seed=3)
    x, y, w, h = map(int, scene.boxes[0])
    visible, empty = scene.render_frame(0), generate_texture(960, 540, np.random.default_rng(3))
    returned, expected = empty.copy(), ((x + 400) % 700, 150, w * 3 // 2, h * 3 // 2)
    returned[150 : 150 + expected[3], expected[0] : expected[0] + expected[2]] = cv2.resize(
        visible[y : y + h, x : x + w], expected[2:]
    )
    with Tracker(exported("nanotrackv3"), precision="fp32", recover=True) as tracker:
        results = track_frames(tracker, [visible] * 8 + [empty] * 10 + [returned] * 15, scene.boxes[0])
    assert results[17].state == "lost"
    assert results[-1].state == "tracking"
    assert compute_iou(results[-1].box, expected) > 0.7


@pytest.mark.parametrize("is_in_background", [False, True])
@pytest.mark.parametrize("zoom", [1, 4])
def test_distractor_in_the_background_model_is_rejected(is_in_background, zoom, exported):
    scene = SyntheticSequence(1, 960, 540, seed=3)
    x, y, w, h = map(int, scene.boxes[0])
    before, after = scene.render_frame(0), generate_texture(960, 540, np.random.default_rng(3))
    left = x + 3 * w if x < 480 else x - 3 * w
    for frame in (after, before)[: 1 + is_in_background]:
        frame[y : y + h, left : left + w] = before[y : y + h, x : x + w]
    before, after = (cv2.resize(frame, None, fx=zoom, fy=zoom) for frame in (before, after))
    with Tracker(exported("nanotrackv3"), precision="fp32", recover=True) as tracker:
        *results, last = track_frames(tracker, [before] * 10 + [after] * 20, np.multiply(scene.boxes[0], zoom))
    assert compute_iou(results[9].box, results[0].box) > 0.7
    assert (compute_iou(last.box, np.multiply((left, y, w, h), zoom)) > 0.5) != is_in_background
    assert last.state == ("lost" if is_in_background else "tracking")


@pytest.mark.parametrize(("occluded_frame_count", "returns"), [(12, True), (70, False)])
def test_track_switches_to_a_hypothesis_only_after_enough_frames(occluded_frame_count, returns, exported):
    scene = SyntheticSequence(1, 960, 540, seed=3)
    x, y, w, h = map(int, scene.boxes[0])
    target_only, both, distractor_only = (
        scene.render_frame(0),
        scene.render_frame(0),
        generate_texture(960, 540, np.random.default_rng(3)),
    )
    left = x + 4 * w if x < 480 else x - 4 * w
    for frame in (both, distractor_only):
        frame[y : y + h, left : left + w] = target_only[y : y + h, x : x + w]
    with Tracker(exported("nanotrackv3"), precision="fp32", recover=True) as tracker:
        results = track_frames(
            tracker, [target_only] * 10 + [distractor_only] * occluded_frame_count + [both] * 5, scene.boxes[0]
        )
    assert compute_iou(results[-6].box, (left, y, w, h)) > 0.5
    assert compute_iou(results[-1].box, scene.boxes[0] if returns else (left, y, w, h)) > 0.5
    assert results[-1].state == "tracking"


def test_embedding_is_skipped_while_confirmed_and_cached_for_static_frames(exported, scene, monkeypatch):
    with Tracker(exported("nanotrackv3"), precision="fp32") as tracker:
        compute_embedding = Mock(wraps=tracker.network.encoder.compute_embedding)
        monkeypatch.setattr(tracker.network.encoder, "compute_embedding", compute_embedding)
        track_frames(tracker, map(scene.render_frame, range(20)), scene.boxes[0])
        assert compute_embedding.call_count == 0
        states = {tracker.update(np.full((360, 640, 3), 90, np.uint8)).state for _ in range(40)}
    assert states == {"lost"}
    assert 2 <= compute_embedding.call_count <= 7


def test_embedding_is_throttled_while_target_is_lost(exported, scene, monkeypatch):
    others = [generate_texture(640, 360, np.random.default_rng(seed)) for seed in range(30)]
    with Tracker(exported("nanotrackv3"), precision="fp32") as tracker:
        track_frames(tracker, [scene.render_frame(0)] * 5, scene.boxes[0])
        compute_embedding = Mock(wraps=tracker.network.encoder.compute_embedding)
        monkeypatch.setattr(tracker.network.encoder, "compute_embedding", compute_embedding)
        for frame in others:
            assert tracker.update(frame, around=scene.boxes[0]).state != "tracking"
        assert compute_embedding.call_count < 24
        assert tracker.update(scene.render_frame(0), around=scene.boxes[0]).state == "tracking"
