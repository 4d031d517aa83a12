"""Each re-detection rule, with scripted confidences. test_lost.py runs the rules on real networks."""

from contextlib import closing

import numpy as np
import pytest

from siamedge.data.synthetic import SyntheticSequence
from siamedge.runtime import Tracker
from siamedge.runtime.boxes import Box, CenterBox
from siamedge.runtime.tracking.confidence.classifier import ConfidenceEstimate
from siamedge.runtime.tracking.confidence.estimator import ConfidenceEstimator
from siamedge.runtime.tracking.local_search import LocalSearch
from siamedge.runtime.tracking.redetection.redetector import Redetector
from siamedge.runtime.tracking.redetection.tile_search import TileSearch

SCENE = SyntheticSequence(1, 960, 540, seed=3)
HYPOTHESIS_OFFSET_PX = 300


@pytest.fixture
def run_frame(toy, monkeypatch):
    """Return a function that updates a lost tracker. The hypothesis is the track's detection, shifted and scaled."""
    frame, script = SCENE.render_frame(0), {}

    def estimate_confidence(_estimator, _frame, detection, _status):
        script["detection"] = detection
        return detection._replace(estimate=ConfidenceEstimate(script["tracked"], stage2_features=(1.0,)))

    def update_hypothesis(*_):
        cx, cy, w, h = script["detection"].center_box
        box = CenterBox((cx + script["shift"]) % 960, cy, w * script["scale"], h * script["scale"])
        estimate = ConfidenceEstimate(script["hypothesis"], stage2_features=(1.0,))
        return script["detection"]._replace(center_box=box, estimate=estimate)

    monkeypatch.setattr(ConfidenceEstimator, "estimate_confidence", estimate_confidence)
    monkeypatch.setattr(Redetector, "_update_hypothesis", update_hypothesis)
    monkeypatch.setattr(Redetector, "_suppress_background", lambda _redetector, _frame, detection: detection)
    monkeypatch.setattr(Redetector, "_is_distractor", lambda *_: False)
    with Tracker(toy, "onnxruntime", "fp32", threads=1, recover=True) as tracker:

        def run_frame(tracked, hypothesis=0.0, shift=HYPOTHESIS_OFFSET_PX, scale=1.0):
            script.update(tracked=tracked, hypothesis=hypothesis, shift=shift, scale=scale)
            return tracker.update(frame)

        tracker.init(frame, SCENE.boxes[0])
        assert run_frame(0.001).state == "lost"
        yield run_frame


def is_hypothesis(result):
    return abs(result.box.x - SCENE.boxes[0].x) > HYPOTHESIS_OFFSET_PX / 2


def test_hypothesis_is_reported_from_the_report_threshold(run_frame):
    results = [run_frame(0.001, confidence) for confidence in (0.8, 0.86, 0.96, 0.84, 0.3)]
    assert [is_hypothesis(result) for result in results] == [False, True, True, False, False]
    assert [result.state for result in results] == ["lost", "uncertain", "tracking", "lost", "lost"]


def test_plausible_track_is_preferred_to_another_object(run_frame):
    assert not is_hypothesis(run_frame(0.65, 0.99))
    assert is_hypothesis(run_frame(0.55, 0.9))


def test_suspect_track_is_uncertain_until_it_is_confirmed(run_frame):
    states = [run_frame(confidence).state for confidence in (0.09, 0.11, 0.7, 0.94, 0.96, 0.7)]
    assert states == ["lost", "uncertain", "uncertain", "uncertain", "tracking", "tracking"]


def test_discarded_hypothesis_does_not_change_the_held_size(run_frame):
    held_box = run_frame(0.001).box
    assert run_frame(0.001, 0.9, scale=0.6).box.w < 0.7 * held_box.w
    assert run_frame(0.001).box[2:] == held_box[2:]


def test_track_takes_the_size_of_a_better_overlapping_hypothesis(run_frame):
    initial_width = run_frame(0.65).box.w
    run_frame(0.65, 0.9, shift=0, scale=1.2)
    assert run_frame(0.65).box.w > 1.1 * initial_width


def test_very_unlikely_detections_are_ranked_by_confidence():
    assert ConfidenceEstimate(1e-4).log_odds - ConfidenceEstimate(1e-5).log_odds == pytest.approx(np.log(10), abs=0.1)


@pytest.fixture
def create_tile_search(toy):
    with Tracker(toy) as tracker, closing(LocalSearch(tracker.network)) as local_search:

        def create_tile_search(frame_px):
            frame, box = np.zeros((frame_px, frame_px, 3), np.uint8), Box(frame_px / 2, frame_px / 2, 20, 20)
            return TileSearch(local_search, local_search.set_template(frame, box))

        yield create_tile_search


@pytest.mark.parametrize("frame_px", [60, 120, 180, 240, 1000])
def test_scaled_tiles_are_searched_during_refinement(frame_px, create_tile_search):
    tile_search = create_tile_search(frame_px)
    frames = [tile_search.get_next_tiles(is_refining=True) for _ in range(6)]
    assert max(map(len, frames)) <= 3
    assert {round(tile.w) for tiles in frames for tile in tiles} == {12, 20, 32}


def test_penalty_depends_only_on_the_size_change(create_tile_search):
    compute_penalty = create_tile_search(1000).compute_penalty
    unmoved, near, far = (compute_penalty(CenterBox(509.5 + shift, 509.5, 20, 20)) for shift in (0, 50, 400))
    assert 0 == unmoved == near == far
    doubled, halved = (compute_penalty(CenterBox(509.5, 509.5, size, size)) for size in (40, 10))
    assert doubled == pytest.approx(halved)
    assert doubled == pytest.approx(4 * np.log(2) ** 2)
