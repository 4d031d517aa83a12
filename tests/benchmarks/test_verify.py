import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import assert_refused, run_command
from scipy import stats

from siamedge.benchmarks.regression import speed
from siamedge.benchmarks.verify import assert_no_regression, verify
from siamedge.evaluation import gate
from siamedge.export.writer import BundleWriter
from siamedge.runtime import Bundle, Tracker
from siamedge.runtime.errors import InputError
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.options import RunOptions
from siamedge.runtime.preprocessing.crop import Cropper

FP32 = RunOptions("openvino", "fp32")
# About one segment of each of four sequences.
MINUTES = 0.04


def test_interval_matches_students_t():
    for count in (3, 4, 13, 300):
        drops = np.random.default_rng(count).normal(0.01, 0.02, count)
        interval = gate.compute_interval(drops.tolist())
        assert (interval.low, interval.high) == pytest.approx(
            stats.t.interval(0.9, count - 1, drops.mean(), stats.sem(drops))
        )


@pytest.mark.parametrize(
    ("drop", "agreement", "steps", "verdict"),
    [
        ((0.009, -0.01, 0.029), 0.96, 500, "pass"),
        ((0.009, -0.02, 0.031), 0.96, 500, "undecided"),
        ((0.012, 0.005, 0.019), 0.99, 500, "undecided"),
        ((0.02, 0.011, 0.029), 0.99, 500, "regression"),
        ((0.0, -0.001, 0.001), 0.94, 500, "regression"),
        ((0.0, None, None), 0.99, 500, "pass"),
        ((0.0, None, None), 0.96, 500, "undecided"),
        ((0.04, None, None), 0.99, 500, "undecided"),
        (None, 0.98, 500, "pass"),
        (None, 0.96, 500, "undecided"),
        (None, 0.99, 50, "undecided"),
    ],
)
def test_acceptance_verdict(drop, agreement, steps, verdict):
    interval = drop and gate.ConfidenceInterval(mean=drop[0], low=drop[1], high=drop[2], sequences=9)
    assert gate.check_acceptance(interval, agreement, steps, 9, 0.01).verdict == verdict


def test_exit_codes_json_and_junit(calibrated, scenes, tmp_path):
    options = [
        "--precision",
        "fp32",
        "--max-minutes",
        MINUTES,
        "--junit",
        tmp_path / "j.xml",
        "--json",
        tmp_path / "v.json",
    ]
    process = run_command("verify", calibrated, scenes / "unseen", *options)
    assert process.returncode == 0, process.stderr
    assert "Verifying with" in process.stderr
    assert len(json.loads((tmp_path / "v.json").read_text())["comparison"]["sequences"]) == 4
    assert ElementTree.parse(tmp_path / "j.xml").getroot().get("failures") == "0"
    assert run_command("verify", calibrated, scenes / "unseen" / "scene20", *options).returncode == 3
    assert ElementTree.parse(tmp_path / "j.xml").find("testcase/error") is not None
    assert_refused(run_command("verify", calibrated, tmp_path / "nowhere"), "does not exist")


def test_data_that_was_calibrated_on_cannot_pass_under_any_name(calibrated, scenes, tmp_path):
    for index, directory in enumerate(sorted((scenes / "calibration").iterdir())):
        shutil.copytree(directory, tmp_path / f"renamed{index}")
        with (tmp_path / f"renamed{index}" / "video.mp4").open("ab") as video:
            video.write(b"\0\0\0\x08free")
    with pytest.raises(AssertionError, match="calibrated on this data"):
        assert_no_regression(calibrated, tmp_path, FP32, max_minutes=MINUTES)
    assert len(assert_no_regression(calibrated, scenes, FP32, max_minutes=MINUTES).left_out) == 5


@pytest.mark.slow
def test_recorded_reference_detects_a_device_with_wrong_fp32_results(calibrated, scenes, tmp_path, monkeypatch):
    data, record = scenes / "unseen", tmp_path / "runs.json"
    int8 = RunOptions("openvino", "int8", cache_dir=tmp_path / "device")
    assert verify(calibrated, data, FP32, max_minutes=MINUTES, record=record).verdict == "pass"
    assert verify(calibrated, data, int8, reference=record).verdict == "pass"

    crop = Cropper.crop_rectangle
    monkeypatch.setattr(
        Cropper,
        "crop_rectangle",
        lambda self, frame, area, out: crop(self, frame, area._replace(left=area.left + 6 * (len(out) > 127)), out),
    )
    result = verify(calibrated, data, int8, reference=record)
    assert result.verdict == "regression"
    assert result.comparison.worst_frames[0].agreement < 0.9
    assert VariantSelector(Bundle(calibrated), int8).verdicts.get_accuracy_record(result.choice).verdict == "regression"
    assert Tracker(calibrated, "openvino", cache_dir=int8.cache_dir).precision != "int8"


@pytest.mark.slow
def test_baseline_gates_accuracy_and_speed(toy, scenes, tmp_path, monkeypatch):
    """Timings are mocked, since this tests the rule. scripts/gate_rates.py measures real ones."""
    data, baseline, ratio = scenes / "unseen", tmp_path / "baseline.json", [2.0]
    monkeypatch.setattr(speed, "measure_ratio", lambda *_, **__: (1.0, ratio[0]))
    monkeypatch.setattr(speed, "find_matching_repeats", lambda _: 1)
    verify(toy, data, FP32, max_minutes=2 * MINUTES, save_baseline=baseline)
    assert verify(toy, data, FP32, max_minutes=MINUTES, baseline=baseline).verdict == "pass"

    (tmp_path / "worse").mkdir()  # Export refuses a wrong stride, so the manifest is written directly.
    wrong_stride = Bundle(toy).manifest.tracking.model_copy(update={"stride_px": 12})
    worse = BundleWriter(tmp_path / "worse", Bundle(toy)).update(tracking=wrong_stride)
    checks = verify(worse, data, FP32, max_minutes=MINUTES, baseline=baseline).checks
    assert [checks[f"{name} against the baseline"].verdict for name in ("accuracy", "speed")] == ["regression", "pass"]
    ratio[0] = 1.0
    assert verify(worse, data, FP32, max_minutes=2 * MINUTES, against=toy).verdict == "regression"
    assert verify(toy, data, FP32, max_minutes=2 * MINUTES, against=toy).verdict == "pass"

    ratio[0], saved = 2.4, baseline.read_text()
    slower = verify(toy, data, FP32, max_minutes=MINUTES, baseline=baseline, save_baseline=tmp_path / "next.json")
    assert (slower.verdict, (tmp_path / "next.json").exists()) == ("regression", False)
    assert "+20%" in slower.checks["speed against the baseline"].reason

    with pytest.raises(InputError, match="also an input"):
        verify(toy, data, baseline=baseline, record=baseline)
    with pytest.raises(InputError, match="other data"):
        verify(toy, scenes / "calibration", baseline=baseline)
    with pytest.raises(InputError, match="not a reference"):
        verify(toy, data, reference=baseline)
    baseline.write_text(json.dumps(json.loads(saved) | {"hardware": "another CPU"}))
    with pytest.raises(InputError, match="saved on another CPU"):
        verify(toy, data, baseline=baseline)


@pytest.mark.slow
def test_video_without_ground_truth_is_checked_by_agreement(toy, scenes, tmp_path):
    for video in scenes.glob("unseen/*/video.mp4"):
        shutil.copy(video, tmp_path / f"{video.parent.name}.mp4")
    result = verify(toy, tmp_path, RunOptions("onnxruntime", "fp32"), max_minutes=MINUTES)
    assert (result.verdict, result.comparison.drop) == ("pass", None)
