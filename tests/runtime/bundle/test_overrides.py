import pickle

import numpy as np
import pytest
from helpers import read_directory, stack_boxes, track_frames

from siamedge.pipeline.tuning.search import get_tunable_values
from siamedge.runtime import Bundle, MultiTracker, Tracker
from siamedge.runtime.bundle.overrides import get_stored_bundle, list_overridable_keys, override_settings
from siamedge.runtime.bundle.settings import AnchorsSettings, BoxSettings, CenternessSettings, PointsSettings
from siamedge.runtime.errors import InputError


def test_overrides_change_the_track_and_not_the_bundle(toy, scene):
    bundle, files, frames = Bundle(toy), read_directory(toy), [scene.render_frame(index) for index in range(6)]
    with Tracker(bundle, "onnxruntime", settings={"window_influence": 1, "size_rate": 0}) as tracker:
        boxes = stack_boxes(track_frames(tracker, frames, scene.boxes[0]))
    np.testing.assert_allclose(boxes, np.tile(scene.boxes[0], (6, 1)), atol=1.5)  # Only the window is left.
    assert np.abs(np.subtract(scene.boxes[5], scene.boxes[0])).max() > 5
    with MultiTracker(bundle, backend="onnxruntime", settings={"window_influence": 1, "size_rate": 0}) as tracker:
        target_id = tracker.add(frames[0], scene.boxes[0])
        np.testing.assert_array_equal([tracker.update(frame)[target_id].box for frame in frames[1:]], boxes[1:])
    assert bundle.manifest == Bundle(toy).manifest
    assert read_directory(toy) == files


def test_peak_only_graph_fixes_the_penalty_and_follows_the_window(exported, scene):
    bundle, frames = exported("fear_xs"), [scene.render_frame(index) for index in (0, 6)]
    assert bundle.get_fp32_graph_entry("search").outputs["loc"] == (1, 4, 1, 1)
    with pytest.raises(InputError, match=r"graphs fix penalty_k=0\.0"):
        override_settings(bundle, {"penalty_k": 0.1})
    assert list(get_tunable_values(bundle.manifest.tracking, list_overridable_keys(bundle))) == ["window_influence"]
    scores = []
    for window_influence in (0, 1):
        with Tracker(bundle, "onnxruntime", settings={"window_influence": window_influence}) as tracker:
            scores.append(track_frames(tracker, frames, scene.boxes[0])[-1].score)
    assert scores[0] > scores[1]


def test_overrides_accumulate_and_survive_pickling(toy):
    stored = Bundle(toy)
    bundle = override_settings(override_settings(stored, {"size_rate": 0.1}), {"scale_count": 1})
    assert get_stored_bundle(bundle) is stored
    restored = pickle.loads(pickle.dumps(bundle))
    assert (restored.manifest.tracking.size_rate, restored.manifest.tracking.scale_count) == (0.1, 1)
    assert restored.hash_tracker() == bundle.hash_tracker() != stored.hash_tracker()


@pytest.mark.parametrize("settings", [None, {}, {"search_px": 255, "decoder": "response", "size_rate": 0.59}])
def test_unchanged_values_return_the_same_bundle(toy, settings):
    bundle = Bundle(toy)
    assert override_settings(bundle, settings) is bundle


@pytest.mark.parametrize(
    ("tracking", "settings", "message"),
    [
        (PointsSettings(), {"window": 0.3}, "no setting window. These can be changed: .*window_influence"),
        (PointsSettings(), {"search_px": 287}, "graphs fix search_px=255"),
        (PointsSettings(), {"stride_px": 8}, "graphs fix stride_px=16"),
        (PointsSettings(), {"decoder": "center"}, "graphs fix decoder='points'"),
        (PointsSettings(), {"box_type": "corners"}, "graphs fix box_type"),
        (PointsSettings(), {"size_rate": 1.5}, "size_rate: Input should be less than or equal to 1"),
        (PointsSettings(), {"penalty_k": float("nan")}, "penalty_k"),
        (PointsSettings(), {"search_factor": 4}, "need another crop"),
        (PointsSettings(), "size_rate=0.3", "must map names to values"),
        (AnchorsSettings(), {"anchors": [[64, 64]] * 5}, "graphs fix anchors"),
        (CenternessSettings(smooth_size=False), {"size_rate": 0.7}, "size_rate would have no effect"),
        (BoxSettings(has_score=True), {"online_template_interval": 10}, "other inputs or outputs"),
    ],
)
def test_invalid_overrides_are_refused(toy, tracking, settings, message):
    bundle = Bundle(toy)
    bundle.manifest = bundle.manifest.model_copy(update={"tracking": tracking})
    with pytest.raises(InputError, match=message):
        override_settings(bundle, settings)
