"""The confirmation state machine, the split of the local search, and the stages' stored settings."""

import shutil
from contextlib import closing

import pytest
from helpers import track_frames
from pydantic import ValidationError

from siamedge.runtime import Bundle, RunOptions, Tracker
from siamedge.runtime.bundle.manifest import MANIFEST, VariantKey
from siamedge.runtime.bundle.reader import read_manifest, serialize_manifest
from siamedge.runtime.bundle.stages import ConfidenceSettings, StageSettings
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.tracking.confidence.classifier import ConfidenceEstimate
from siamedge.runtime.tracking.confidence.confirmation import TrackStatus, compute_next_status
from siamedge.runtime.tracking.confidence.features import extract_confidence_features
from siamedge.runtime.tracking.local_search import LocalSearch


def write_stage_settings(bundle_directory, **stages):
    manifest = read_manifest(bundle_directory).model_copy(update={"stages": StageSettings(**stages)})
    (bundle_directory / MANIFEST).write_text(serialize_manifest(manifest))


@pytest.mark.parametrize(
    ("confidences", "expected"),
    [
        ([0.5, 0.6], ["UNCONFIRMED", "CONFIRMED"]),
        ([0.2, 0.9, 0.95], ["SUSPECT", "SUSPECT", "CONFIRMED"]),
        ([0.3, 0.3, 0.3], ["UNCONFIRMED", "UNCONFIRMED", "CONFIRMED"]),
        ([0.3, 0.3, 0.2, 0.3], ["UNCONFIRMED", "UNCONFIRMED", "SUSPECT", "SUSPECT"]),
    ],
    ids=["confirmation", "hysteresis", "timeout", "timeout restarts"],
)
def test_phase_transitions(confidences, expected):
    settings, status = ConfidenceSettings(reconfirmation_timeout_frames=3), TrackStatus()
    for confidence, phase_name in zip(confidences, expected, strict=True):
        status = compute_next_status(status, ConfidenceEstimate(confidence, stage2_features=(1.0,)), settings)
        assert status.phase.name == phase_name


def test_crops_of_several_targets_can_be_prepared_before_inference(toy, scene):
    with (
        Tracker(toy) as tracker,
        closing(LocalSearch(tracker.network)) as first,
        closing(LocalSearch(tracker.network)) as second,
    ):
        frame = scene.render_frame(1)
        jobs = [
            (search, search.set_template(scene.render_frame(0), box))
            for search, box in ((first, scene.boxes[0]), (second, scene.boxes[30]))
        ]
        expected = [search.detect_target(frame, box)[:2] for search, box in jobs]
        prepared = [(search, search.prepare_crops(frame, box)) for search, box in jobs]
        assert [search.consume_outputs(crops, crops.session.run())[:2] for search, crops in prepared] == expected


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
@pytest.mark.parametrize("count", [0, 1, 4])
def test_batch_gives_the_detections_and_features_of_separate_searches(toy, scene, backend, count):
    with Tracker(toy, backend, "fp32") as tracker, closing(LocalSearch(tracker.network, 4)) as search:
        frame, box = scene.render_frame(1), search.set_template(scene.render_frame(0), scene.boxes[0])
        boxes = [box._replace(cx=box.cx + 40 * index) for index in range(count)]

        def summarize_detection(detection):
            thumbnail = extract_confidence_features(detection, search.decoder, 12).thumbnail
            return detection.center_box, detection.score, thumbnail.pattern.tolist()

        expected = [summarize_detection(search.detect_target(frame, b, scale_count=1, windowed=False)) for b in boxes]
        assert list(map(summarize_detection, search.detect_in_batch(frame, boxes))) == expected


def test_stored_settings_determine_the_state(toy, toy_copy, scene):
    write_stage_settings(toy_copy, confidence={"tracking_threshold": 1 - 1e-9, "reconfirmation_threshold": 1 - 1e-9})
    for bundle, expected in ((toy, "tracking"), (toy_copy, "uncertain")):
        with Tracker(bundle, "openvino", "fp32") as tracker:
            assert track_frames(tracker, [scene.render_frame(0)] * 2, scene.boxes[0])[-1].state == expected


@pytest.mark.parametrize(
    "stages",
    [
        {"confidence": {"lost_treshold": 0.2}},
        {"confidence": {"lost_threshold": 0.7}},
        {"redetection": {"tiles": {"max_ring_count": 10**6}}},
    ],
)
def test_invalid_settings_are_rejected(stages):
    with pytest.raises(ValidationError):
        StageSettings(**stages)


@pytest.mark.parametrize("stages", [{"confidence": {"learning_rate": 0.1}}, {"adaptive": {"match_threshold": 0.5}}])
def test_settings_invalidate_adaptive_verdicts_but_not_references(stages, calibrated, tmp_path):
    path, options = shutil.copytree(calibrated, tmp_path / "copy.bundle"), RunOptions(cache_dir=tmp_path / "cache")
    original, key = Bundle(path), VariantKey(backend="openvino", precision="fp32")
    record = original.manifest.measurements[0].model_copy(
        update={"choice": key, "adaptive": True, "max_drop": 2 * original.manifest.max_drop, "hardware": "local"}
    )
    VariantSelector(original, options).verdicts.store_verdict(record)
    assert VariantSelector(original, options).verdicts.get_accuracy_record(key, True) == record
    write_stage_settings(path, **stages)
    assert VariantSelector(Bundle(path), options).verdicts.get_accuracy_record(key, True) != record
    assert Bundle(path).hash_tracker() == original.hash_tracker()


def test_initial_embedding_reuses_the_template_features(toy, scene):
    with Tracker(toy, "onnxruntime", "fp32", threads=1) as tracker:
        tracker.init(scene.render_frame(0), scene.boxes[0])
        initial = tracker._track._confidence_estimator._appearance._initial
        assert initial._embedding.tolist() == tracker.network.encoder.compute_embedding(initial.crop).tolist()
