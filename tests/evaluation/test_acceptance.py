"""The acceptance rule: a pass requires a working FP32 tracker and independent evidence."""

import json
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from helpers import write_images
from toy import TOY_SPEC, Toy

from siamedge.benchmarks.regression import speed
from siamedge.benchmarks.verify import verify
from siamedge.cli.commands.authoring.compile import compile_
from siamedge.data.datasets import read_sequences
from siamedge.data.sequence import TrackingSequence
from siamedge.data.synthetic import SyntheticSequence
from siamedge.evaluation import gate, segments
from siamedge.evaluation.independence import find_videos
from siamedge.export.writer import BundleWriter
from siamedge.pipeline import compile as compiling
from siamedge.runtime import Bundle, RunOptions
from siamedge.runtime.engines.base import HostSession
from siamedge.runtime.errors import InputError
from siamedge.runtime.inference.cache import Cache
from siamedge.runtime.preprocessing.crop import Cropper

FP32, INT8 = RunOptions("openvino", "fp32"), RunOptions("openvino", "int8")
TRACKING_CHECK = "FP32 against a static box"
# About one segment of each of four sequences.
MINUTES = 0.04


@pytest.fixture(scope="module")
def unseen(scenes):
    return read_sequences(scenes / "unseen")


@pytest.fixture(autouse=True)
def constant_speed(monkeypatch):
    monkeypatch.setattr(speed, "measure_undisturbed_ms", lambda *_: (1.0, 1.0))


def copy_bundle(source, directory, tracking=None, **changes):
    directory.mkdir(exist_ok=True)
    writer = BundleWriter(directory, Bundle(source))
    return writer.update(tracking=writer.manifest.tracking.model_copy(update=tracking), **changes)


def remove_annotation(sequence):
    boxes = np.full_like(sequence.boxes, np.nan)
    boxes[0] = sequence.boxes[0]
    return replace(sequence, boxes=boxes, has_ground_truth=False)


def write_sequence(directory, frames, boxes, name="{:04d}.jpg"):
    write_images(directory, frames, name)
    return TrackingSequence(
        directory.name, tuple(sorted(directory.iterdir())), np.array(boxes, float), has_ground_truth=True
    )


def shift_search_crops(monkeypatch):
    crop = Cropper.crop_rectangle
    monkeypatch.setattr(
        Cropper,
        "crop_rectangle",
        lambda self, frame, area, out: crop(self, frame, area._replace(left=area.left + 20 * (len(out) > 127)), out),
    )


@pytest.mark.parametrize(
    ("auc", "static_auc", "expected"),
    [
        (0.025, 0.2, "regression"),
        (0.28, 0.2, "regression"),
        (0.31, 0.2, "pass"),
        (0.86, 0.8, "pass"),
        (0.8, 0.9, "undecided"),
        (0.1, 0.9, "regression"),
    ],
)
def test_tracking_rule(auc, static_auc, expected):
    assert gate.check_tracking(auc, static_auc).verdict == expected


@pytest.mark.parametrize("is_annotated", [True, False])
@pytest.mark.parametrize("tracking", [{"stride_px": 40}, {"window_influence": 1.0}])
def test_variant_that_matches_a_broken_fp32_tracker_fails(tracking, is_annotated, calibrated, unseen, tmp_path):
    data = unseen if is_annotated else map(remove_annotation, unseen)
    result = verify(copy_bundle(calibrated, tmp_path, tracking), data, INT8, max_minutes=MINUTES)
    assert result.verdict == result.checks[TRACKING_CHECK].verdict == "regression"


@pytest.mark.parametrize(("name", "order"), [("cls", [1, 0]), ("loc", [2, 3, 0, 1])])
def test_swapped_output_channels_fail(name, order, shared, unseen, tmp_path, monkeypatch):
    run = HostSession.run

    def run_with_swapped_channels(self, count=None):
        return {key: array[:, order] if key == name else array for key, array in run(self, count).items()}

    monkeypatch.setattr(HostSession, "run", run_with_swapped_channels)
    monkeypatch.setattr(
        "siamedge.runtime.inference.network.find_worst_output_error", lambda *_: (0.0, "")
    )  # As if exported that way.
    bundle, options = shared / "format1" / "openvino.bundle", replace(FP32, cache_dir=tmp_path)
    assert verify(bundle, unseen, options, max_minutes=MINUTES).verdict == "regression"


def test_untrained_bundle_never_passes(toy, unseen, tmp_path):
    bundle = copy_bundle(toy, tmp_path, model=Bundle(toy).manifest.model.model_copy(update={"untrained": True}))
    result = verify(bundle, unseen, FP32, max_minutes=MINUTES)
    assert result.verdict == "regression"
    assert "allow_untrained" in result.format_summary()


@pytest.mark.slow
def test_compile_exits_with_1_if_fp32_does_not_track(toy, scenes, tmp_path, monkeypatch):
    """Export refuses such a tracker, so it is replaced."""
    load_export_source = compiling.load_export_source
    monkeypatch.setattr(compiling, "load_export_source", lambda *_, **__: load_export_source(Toy(), spec=TOY_SPEC))
    monkeypatch.setattr(compiling, "export", lambda _, path, **__: copy_bundle(toy, path, {"window_influence": 1.0}))
    arguments = ["toy.pth", scenes / "calibration", "-o", tmp_path / "bundle", "--max-minutes", 0.02, "--no-adaptive"]
    arguments += ["--verify-data", scenes / "unseen"]
    assert CliRunner().invoke(compile_, list(map(str, arguments)), standalone_mode=False).return_value == 1
    assert 'class="verdict regression"' in (tmp_path / "bundle.report.html").read_text()
    assert {measurement.verdict for measurement in Bundle(tmp_path / "bundle").manifest.measurements} == {"regression"}


def test_absolute_auc_is_reported_and_any_name_gives_valid_xml(toy, unseen):
    result = verify(toy, [replace(unseen[0], name="a\uffff\ufffe\0b"), *unseen[1:]], FP32, max_minutes=MINUTES)
    comparison = json.loads(result.model_dump_json())["comparison"]
    assert result.verdict == "pass"
    assert comparison["auc"] > 0.6 > 0.4 > comparison["static_auc"]
    assert "accuracy against FP32" not in result.checks
    output = ElementTree.fromstring(result.format_junit()).findtext("system-out")
    assert all(f"AUC {comparison['auc']:.3f}" in text for text in (output, result.format_summary()))
    assert "a\ufffd\ufffd\ufffdb" in output


@pytest.mark.slow
def test_default_checks_every_calibrated_variant_even_if_it_failed(calibrated, unseen, tmp_path):
    failed = [
        record.model_copy(update={"verdict": "regression"}) for record in Bundle(calibrated).manifest.measurements
    ]
    bundle = copy_bundle(calibrated, tmp_path / "bundle", measurements=failed)
    result = verify(bundle, unseen, RunOptions(cache_dir=tmp_path / "cache"), max_minutes=2 * MINUTES)
    variants = {item.variant for item in (result, *result.other_variants)}
    assert variants - {"openvino-bf16"} == {"openvino-int8", "onnxruntime-int8"}
    assert {
        case.get("classname") for case in ElementTree.fromstring(result.format_junit()).iter("testcase")
    } == variants


def test_default_does_not_pass_a_bundle_without_variants(toy, unseen):
    result = verify(toy, unseen, max_minutes=MINUTES)
    assert result.verdict == "undecided"
    assert "no calibrated variant" in result.format_summary()


def test_default_max_drop_comes_from_the_bundle(calibrated, unseen, tmp_path):
    loose = [record.model_copy(update={"max_drop": 0.04}) for record in Bundle(calibrated).manifest.measurements]
    assert (
        verify(copy_bundle(calibrated, tmp_path, measurements=loose), unseen, INT8, max_minutes=0.01).max_drop == 0.04
    )


def test_undecided_result_is_not_saved_as_a_baseline(toy, unseen, tmp_path):
    result = verify(toy, unseen, FP32, max_minutes=0.012, save_baseline=tmp_path / "baseline.json")
    assert result.verdict == "undecided"
    assert not (tmp_path / "baseline.json").exists()


@pytest.mark.slow
def test_short_baseline_cannot_pass_and_high_window_influence_fails(toy, unseen, tmp_path):
    path = tmp_path / "baseline.json"
    verify(toy, unseen, FP32, max_minutes=2 * MINUTES, save_baseline=path)
    damaged = copy_bundle(toy, tmp_path / "damaged", {"window_influence": 0.99})
    checks = verify(damaged, unseen, FP32, max_minutes=MINUTES, baseline=path).checks
    assert checks["accuracy against the baseline"].verdict == "regression"

    content = json.loads(path.read_text())
    for key, (segment, *_) in content["runs"].items():
        content["runs"][key] = [segment | {"steps": 15, "boxes": segment["boxes"][:15]}]
    path.write_text(json.dumps(content))
    assert verify(toy, unseen, FP32, max_minutes=MINUTES, baseline=path).verdict == "undecided"


@pytest.mark.parametrize("period", [1, 10])
def test_repeated_frames_count_once(period, tmp_path):
    scene, rng = SyntheticSequence(period, 320, 180), np.random.default_rng(0)
    frames = [cv2.add(scene.render_frame(i % period), rng.integers(0, 3, (180, 320, 3), np.uint8)) for i in range(120)]
    sequence = write_sequence(tmp_path / "loop", frames, [scene.boxes[i % period] for i in range(120)])
    assert [video.distinct_frame_count for video in find_videos(segments.plan_segments([sequence], 800))] == [period]


def test_repeated_still_does_not_pass(calibrated, scene, tmp_path):
    still = write_sequence(tmp_path / "still", [scene.render_frame(0)] * 120, [scene.boxes[0]] * 120)
    assert verify(calibrated, [remove_annotation(still)], INT8, max_minutes=MINUTES).verdict == "undecided"


def test_copies_of_a_clip_give_no_interval(calibrated, scenes, tmp_path):
    for name in "abc":
        shutil.copytree(scenes / "unseen" / "scene20", tmp_path / name)
    result = verify(calibrated, tmp_path, INT8, max_minutes=MINUTES)
    assert (result.verdict, result.comparison.drop.high) == ("undecided", None)


def test_reencoded_trimmed_and_retargeted_copies_are_one_video(unseen, tmp_path):
    first = unseen[0]
    frames = [cv2.resize(frame, (480, 270), interpolation=cv2.INTER_AREA) for _, frame in first.read_frames()]
    reencoded = write_sequence(tmp_path / "reencoded", frames[7:], 0.75 * first.boxes[7:])
    second_target = replace(first, name="second target", boxes=first.boxes[::-1])
    videos = find_videos(segments.plan_segments([reencoded, *unseen, second_target], 300))
    assert [len(video.sequences) for video in videos] == [3, 1, 1, 1]


def test_one_more_annotated_sequence_keeps_a_pass(calibrated, unseen, tmp_path):
    scene = SyntheticSequence(40, seed=30)
    data = [*map(remove_annotation, unseen), write_sequence(tmp_path / "annotated", scene, scene.boxes)]
    assert verify(calibrated, data, INT8, max_minutes=MINUTES).verdict == "pass"


def test_regression_that_cannot_be_stored_is_reported(calibrated, unseen, tmp_path, monkeypatch):
    options, path = replace(INT8, cache_dir=tmp_path / "cache"), tmp_path / "runs.json"
    verify(calibrated, unseen, FP32, max_minutes=MINUTES, record=path)
    shift_search_crops(monkeypatch)
    monkeypatch.setattr(Cache, "store", lambda *_: False)
    result = verify(calibrated, unseen, options, reference=path)
    assert result.verdict == "regression"
    assert all(
        "cannot be stored" in text
        for text in (result.format_summary(), result.model_dump_json(), result.format_junit())
    )


def test_any_frame_edited_in_place_changes_the_fingerprint(tmp_path):
    sequence = write_sequence(tmp_path / "bmp", [np.zeros((8, 8, 3), np.uint8)] * 40, [(1, 1, 4, 4)] * 40, "{:04d}.bmp")
    fingerprint = sequence.fingerprint
    cv2.imwrite(str(sequence.media[1]), np.ones((8, 8, 3), np.uint8))
    assert TrackingSequence("edited", sequence.media, sequence.boxes).fingerprint != fingerprint


def test_outputs_cannot_replace_inputs(toy_copy, scenes, tmp_path):
    data = shutil.copytree(scenes / "unseen", tmp_path / "data")
    for path in (toy_copy / "manifest.json", data / "scene20" / "groundtruth.txt"):
        with pytest.raises(InputError, match="input"):
            verify(toy_copy, data, record=path)
    (tmp_path / "toy.pth").touch()
    with pytest.raises(InputError, match="input"):
        compiling.compile_bundle(tmp_path / "toy.pth", data, tmp_path / "bundle", report=tmp_path / "toy.pth")
