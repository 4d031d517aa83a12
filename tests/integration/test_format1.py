"""Bundles, baselines, references and checkpoints that were written in format 1."""

import json
import shutil

import numpy as np
import pytest
from helpers import stack_boxes, track_frames

from siamedge.benchmarks.regression import speed
from siamedge.benchmarks.regression.segment_files import BaselineFile, ReferenceFile, read_segment_file
from siamedge.benchmarks.verify import verify
from siamedge.data.datasets import read_sequences
from siamedge.models.registry import load_model
from siamedge.runtime import Bundle, RunOptions, Tracker
from siamedge.runtime.bundle.migrations import FORMAT1_FEATURE_NAMES
from siamedge.runtime.bundle.reader import validate_bundle
from siamedge.runtime.errors import BundleError


@pytest.fixture(scope="module")
def sequences(shared):
    return read_sequences(shared / "sequences" / "evaluation")


def assert_contains(actual, expected):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_contains(*pair)
    else:
        assert actual == expected


def read_stored_values(path):
    return {key: value for key, value in json.loads(path.read_text()).items() if key not in ("format", "checksum")}


@pytest.mark.parametrize("name", ["openvino.bundle", "tensorrt.bundle"])
def test_bundle_opens_whole_and_tracks_the_same_boxes(name, shared, sequences):
    path = shared / "format1" / name
    stored_values = read_stored_values(path / "manifest.json")
    for weights in stored_values["confidence"]:
        for old_key, new_key in (("quick", "stage1"), ("careful", "stage2")):
            weights[new_key] = {
                FORMAT1_FEATURE_NAMES.get(name, name): value for name, value in weights.pop(old_key).items()
            }
    assert_contains(validate_bundle(path).model_dump(mode="json"), stored_values)
    expected = [json.loads(line) for line in (shared / "format1" / "Crossing.jsonl").read_text().splitlines()]
    crossing = next(sequence for sequence in sequences if sequence.name == "Crossing")
    with Tracker(path, "onnxruntime", "fp32") as tracker:
        tracker.init(next(crossing.read_frames())[1], expected[0]["box"])
        # Each step starts from the expected box, since rounding on another processor would accumulate.
        results = [tracker.update(frame, around=expected[i - 1]["box"]) for i, frame in crossing.read_frames() if i]
    errors = np.abs(stack_boxes(results) - [row["box"] for row in expected[1:]]).max(1)
    assert np.mean(errors <= 0.5) > 0.95
    assert {result.state for result in results} == {row["state"] for row in expected}


def test_adaptive_int8_variant_tracks(shared, scene):
    with Tracker(shared / "format1" / "openvino.bundle", "openvino", "int8", adaptive=True) as tracker:
        assert stack_boxes(track_frames(tracker, scene, scene.boxes[0]))[-1] == pytest.approx(scene.boxes[-1], abs=10)


def test_sampled_hashes_still_identify_the_calibration_data(shared, sequences):
    calibrated_on = Bundle(shared / "format1" / "openvino.bundle").manifest.calibrated_on
    calibration = read_sequences(shared / "sequences" / "calibration")
    assert all(sequence.matches_fingerprints(calibrated_on) for sequence in calibration)
    assert not any(sequence.matches_fingerprints(calibrated_on) for sequence in sequences)
    images = next(sequence for sequence in sequences if isinstance(sequence.media, tuple))
    assert images.matches_fingerprints([images.sampled_media_hash])


@pytest.mark.parametrize(("name", "file_type"), [("baseline.json", BaselineFile), ("reference.json", ReferenceFile)])
def test_segment_files_open_whole_and_match_their_data(name, file_type, shared, sequences):
    path = shared / "format1" / name
    saved = read_segment_file(path, file_type)
    assert_contains(saved.model_dump(mode="json"), read_stored_values(path))
    assert set(saved.get_tracks(sequences, path)) == set(sequences)


def test_bundle_passes_against_its_reference_and_baseline(shared, sequences, tmp_path, monkeypatch):
    """On the first 10 frames of each sequence's first segment, without the timing."""
    monkeypatch.setattr(speed, "measure_undisturbed_ms", lambda *_: (1.0, 1.0))
    options = RunOptions("openvino", "int8", cache_dir=tmp_path / "cache")
    bundle = Bundle(shared / "format1" / "openvino.bundle")
    with Tracker(bundle, "openvino", "int8") as tracker:
        hardware = tracker.network.engine.hardware
    paths = {file_type: tmp_path / f"{file_type}.json" for file_type in ("reference", "baseline")}
    for path in paths.values():
        content = json.loads((shared / "format1" / path.name).read_text()) | {"hardware": hardware}
        for key, (segment, *_) in content["runs"].items():
            content["runs"][key] = [segment | {"steps": 10, "boxes": segment["boxes"][:10]}]
        path.write_text(json.dumps(content))
    result = verify(bundle, sequences, options, **paths)
    assert result.verdict == "pass", result.format_summary()
    assert "accuracy against the baseline" in result.checks


def test_training_checkpoint_loads(shared):
    model = load_model(shared / "format1" / "trained.pth")
    assert list(model.structure["widths"]) == [8, 16, 16, 16, 16]


def test_bundle_checked_out_with_crlf_line_ends_tracks(shared, scene, tmp_path):
    path = shutil.copytree(shared / "format1" / "openvino.bundle", tmp_path / "bundle", copy_function=shutil.copyfile)
    for file in (path / "manifest.json", *path.glob("*.xml")):
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    tracks = []
    for bundle in (path, shared / "format1" / "openvino.bundle"):
        with Tracker(bundle, "openvino", "int8", threads=1, cache_dir=tmp_path / f"cache{len(tracks)}") as tracker:
            tracks.append(track_frames(tracker, map(scene.render_frame, range(3)), scene.boxes[0]))
    assert tracks[0] == tracks[1]
    file.write_bytes(file.read_bytes().replace(b"f32", b"f16", 1))
    with pytest.raises(BundleError, match=file.name):
        validate_bundle(path)
