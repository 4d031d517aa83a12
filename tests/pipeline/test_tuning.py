import json
import shutil

import numpy as np
import pytest
from helpers import assert_refused, read_directory, run_command, write_images

from siamedge.data.datasets import read_sequences
from siamedge.data.synthetic import SyntheticSequence
from siamedge.evaluation.gate import compute_interval
from siamedge.export.writer import BundleWriter
from siamedge.pipeline.tuning.search import Trial, get_tunable_values, revert_minor_changes
from siamedge.pipeline.tuning.segment_set import SegmentSet, split_segments
from siamedge.pipeline.tuning.tune import check_gain, tune
from siamedge.runtime import Bundle
from siamedge.runtime.bundle import settings
from siamedge.runtime.bundle.reader import validate_bundle
from siamedge.runtime.errors import InputError


@pytest.fixture(scope="module")
def videos(build_once):
    """Six short, small videos: the fewest that `tune` accepts."""

    def write_videos(directory):
        for seed in range(6):
            scene = SyntheticSequence(30, 320, 180, seed)
            write_images(directory / f"scene{seed}" / "img", scene)
            np.savetxt(directory / f"scene{seed}" / "groundtruth.txt", scene.boxes, "%d", ",")

    return build_once("tuning-videos", write_videos)


def copy_with_settings(bundle_path, directory, **changes):
    directory.mkdir()
    bundle = Bundle(bundle_path)
    return BundleWriter(directory, bundle).update(tracking=bundle.manifest.tracking.model_copy(update=changes)).path


@pytest.mark.slow
def test_tune_recovers_from_a_bad_window_and_drops_the_calibration(calibrated, toy, videos, tmp_path):
    bad = copy_with_settings(calibrated, tmp_path / "bad.bundle", window_influence=1.0)
    before, original = read_directory(bad), Bundle(bad).manifest
    assert original.variants and original.measurements and original.policies and original.confidence
    process = run_command("tune", bad, videos, "--trials", 4, "--frames", 100, "--json", tmp_path / "result.json")
    assert process.returncode == 0, process.stderr
    result, tuned = json.loads((tmp_path / "result.json").read_text()), validate_bundle(tmp_path / "bad-tuned.bundle")
    assert result["gain"]["mean"] > 0.2 and "is significant" in process.stdout
    assert not {score["name"] for score in result["held_out"]} & set(result["search_sequences"])
    assert get_tunable_values(tuned.tracking) == result["best"]["settings"]
    assert tuned.tracking.window_influence < 0.8
    differing_fields = {name for name, value in Bundle(toy).manifest if getattr(tuned, name) != value}
    assert differing_fields <= {"tracking", "graphs", "files", "tools", "calibrated_on", "model"}
    assert not any(graph.precision == "int8" or graph.compressed for graph in tuned.graphs)
    assert read_directory(bad) == before


@pytest.mark.slow
def test_tune_declines_a_gain_that_is_noise(toy, videos, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(SegmentSet, "measure_aucs", lambda self, _: rng.normal(0.6, 0.05, len(self.videos)).tolist())
    result = tune(toy, videos, tmp_path / "tuned.bundle", frames=100)
    assert result.best.auc > result.original.auc + 0.01
    assert result.output is None and "not significantly above 0" in result.reason and not any(tmp_path.iterdir())


@pytest.mark.slow
def test_tune_keeps_settings_that_no_trial_beats(toy, videos, tmp_path):
    result = tune(toy, videos, tmp_path / "tuned.bundle", trials=2, frames=100)
    assert result.trials[1].auc < result.original.auc
    assert (result.best, result.gain, result.output) == (result.original, None, None)


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ([0.05, 0.06, 0.04], True),
        ([0.3, -0.1, 0.0], False),
        ([0.002, 0.002, 0.002], False),
        ([0.5, 0.5], False),
        ([], False),
    ],
)
def test_gain_must_be_significant_and_above_the_minimum(gains, expected):
    assert check_gain(compute_interval(gains), 0.01)[0] is expected


@pytest.mark.parametrize(
    ("tracking", "expected_keys"),
    [
        (settings.ResponseSettings(), "window_influence size_rate scale_penalty scale_step"),
        (settings.ResponseSettings(scale_count=1), "window_influence"),
        (settings.PointsSettings(), "window_influence size_rate penalty_k"),
        (settings.CenternessSettings(smooth_size=False), "window_influence penalty_k"),
        (settings.BoxSettings(), "size_rate"),
    ],
)
def test_only_effective_settings_are_searched(tracking, expected_keys):
    assert list(get_tunable_values(tracking)) == expected_keys.split()


@pytest.mark.slow
def test_a_copy_of_a_video_does_not_count_as_independent(videos, tmp_path):
    data = shutil.copytree(videos, tmp_path / "data", ignore=shutil.ignore_patterns("scene5"))
    shutil.copytree(data / "scene0", data / "copy")
    with pytest.raises(InputError, match="5 independent videos"):
        split_segments(read_sequences(data), 100)


@pytest.mark.slow
def test_tune_refuses_to_replace_its_input(toy_copy, videos):
    assert_refused(run_command("tune", toy_copy, videos, "-o", toy_copy), "Choose another")
    with pytest.raises(InputError, match="itself"):
        tune(toy_copy, videos, toy_copy)


def test_a_setting_that_hardly_matters_keeps_its_original_value():
    def measure_auc(values):
        return 0.7 - 0.3 * values["window_influence"] - 0.01 * values["size_rate"]

    candidates = ({"window_influence": 1.0, "size_rate": 0.35}, {"window_influence": 0.4, "size_rate": 0.1})
    trials = [Trial(settings=values, auc=measure_auc(values)) for values in candidates]
    assert revert_minor_changes(measure_auc, trials, 0.01).settings == {"window_influence": 0.4, "size_rate": 0.35}
    assert revert_minor_changes(measure_auc, trials, 0.5) is trials[0]
