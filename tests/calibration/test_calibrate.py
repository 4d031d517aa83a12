import dataclasses
import shutil
import time
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest
from helpers import read_directory, write_images

from siamedge.calibration import embedding
from siamedge.calibration.budget import plan_budget
from siamedge.calibration.calibrate import calibrate
from siamedge.calibration.dataset import collect_dataset
from siamedge.calibration.mixed_precision import search, sensitivity
from siamedge.calibration.policy import fit_distance_gains
from siamedge.calibration.quantizers import nncf_quantizer
from siamedge.calibration.quantizers.nncf_quantizer import NNCFQuantizer, SmoothQuantNNCFQuantizer
from siamedge.calibration.quantizers.qdq_quantizer import OnnxRuntimeQuantizer, TensorRTQuantizer
from siamedge.calibration.recorder import ManifestRecorder
from siamedge.calibration.samples import collect_samples, compute_iou_error
from siamedge.data.datasets import read_sequences
from siamedge.data.labeling import propose_box
from siamedge.evaluation.segments import plan_segments, sample_segments, track_segments
from siamedge.export.graph.builder import GraphBuilder, canonicalize_graph, replace_value_uses
from siamedge.export.passes import winograd
from siamedge.export.writer import BundleWriter, load_graph
from siamedge.runtime import Bundle, Tracker
from siamedge.runtime.boxes import compute_iou
from siamedge.runtime.bundle.manifest import MAX_INT8_TOLERANCE, AdaptivePolicy, LayerSensitivity, VariantKey
from siamedge.runtime.bundle.reader import validate_bundle
from siamedge.runtime.engines import openvino
from siamedge.runtime.engines.openvino import get_openvino_core
from siamedge.runtime.errors import InputError
from siamedge.runtime.inference.cache import Cache
from siamedge.runtime.inference.network import load_network
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.options import RunOptions
from siamedge.runtime.preprocessing.crop import crop_center

INT8 = VariantKey(backend="openvino", precision="int8")
# With every layer in INT8. The IoU error cannot exceed 0.1.
MAX_INT8_IOU_ERROR = 0.06


def shift_crops(samples):
    """Return `samples` with their crops shifted by 6 pixels, which simulates a damaged graph."""
    return [dataclasses.replace(sample, crops=np.roll(sample.crops, 6, axis=2)) for sample in samples]


def prepare_search(bundle_path, sequences):
    """Return the bundle, dataset and budget of a small OpenVINO calibration."""
    bundle = Bundle(bundle_path)
    budget = plan_budget(bundle, "openvino", 0.02, len(sequences))
    return bundle, collect_dataset(bundle, sequences, budget, Cache(None)), budget


@pytest.fixture(scope="module")
def search_inputs(toy, scenes):
    return prepare_search(toy, read_sequences(scenes / "calibration"))


def run_search(search_inputs, directory, max_drop=0.01, validator=None):
    """Return the accuracy record and the saved variant of a mixed-precision search."""
    bundle, dataset, budget = search_inputs
    precision_search = search.MixedPrecisionSearch(bundle, "openvino", dataset.reference, dataset.range_samples)
    record = precision_search.select_float_layers(
        validator or dataset.validator, dataset.held_out_samples, max_drop, budget
    )
    _, variant = precision_search.save_variant(BundleWriter(directory, bundle), bundle.manifest.tracking.search_px)
    return record, variant


def create_passing_validator():
    """Return a validator that passes every candidate without tracking."""
    record = SimpleNamespace(verdict="pass", agreement=1.0, max_drop=0.01)
    return SimpleNamespace(can_pass=True, measure_accuracy=lambda *_, **__: record)


def test_every_target_gets_a_variant_and_a_verdict(calibrated):
    manifest = validate_bundle(calibrated)
    verdicts = {
        record.choice.backend: (record.verdict, record.simulated)
        for record in manifest.measurements
        if record.choice.precision == "int8" and not record.adaptive
    }
    assert verdicts == {"openvino": ("pass", False), "onnxruntime": ("pass", False), "tensorrt": ("pass", True)}
    assert (
        {policy.choice.backend for policy in manifest.policies}
        == {fit.choice.backend for fit in manifest.confidence}
        == set(verdicts)
    )
    assert {path.name for path in calibrated.iterdir()} == {"manifest.json", ".gitattributes", *manifest.files}


@pytest.mark.parametrize("change", [{}, {"verdict": "undecided"}, {"verdict": "regression"}, {"simulated": True}])
def test_auto_selects_the_fastest_variant_that_passed_on_a_real_engine(change, calibrated, tmp_path):
    (tmp_path / "bundle").mkdir()
    writer = BundleWriter(tmp_path / "bundle", Bundle(calibrated))
    bundle = writer.update(
        measurements=[
            record.model_copy(update=change) if record.choice == INT8 else record
            for record in writer.manifest.measurements
        ],
        timings=[
            timing.model_copy(update={"network_ms": 0.0}) if timing.choice == INT8 else timing
            for timing in writer.manifest.timings
        ],
    )
    with Tracker(bundle, cache_dir=tmp_path / "cache") as tracker:
        assert ((tracker.backend, tracker.precision) == ("openvino", "int8")) == (not change)


@pytest.mark.slow
@pytest.mark.parametrize("with_box", [False, True])
def test_one_video_without_ground_truth(with_box, toy_copy, scenes, tmp_path):
    video = shutil.copy(scenes / "calibration" / "scene10" / "video.mp4", tmp_path)
    box = read_sequences(scenes / "calibration" / "scene10")[0].boxes[0] if with_box else None
    record = calibrate(toy_copy, video, box=box, max_minutes=0.05, adaptive=False).manifest.get_accuracy_record(INT8)
    assert record.drop is None
    assert record.agreement > 0.95


def test_video_too_short_for_a_verdict_keeps_all_layers_in_int8(toy, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(sensitivity, "generate_float_layer_sets", lambda ranking: [[], list(ranking[0].layers)])
    short = read_sequences(scenes / "calibration")[0].slice_frames(0, 40)
    record, variant = run_search(prepare_search(toy, [short]), tmp_path, max_drop=0.1)
    assert (record.verdict, variant.float_layers) == ("undecided", ())


@pytest.mark.parametrize(("compression_offset", "expected_count"), [(0, 0), (0.1, 1)])
def test_compression_error_counts_in_the_screening_but_not_in_the_ranking(
    compression_offset, expected_count, search_inputs, tmp_path, monkeypatch
):
    monkeypatch.setattr(sensitivity, "generate_float_layer_sets", lambda ranking: [[], list(ranking[0].layers[:1])])
    monkeypatch.setattr(sensitivity, "select_cheap_layers", lambda *_: [])
    bundle, dataset, budget = search_inputs
    entry = bundle.get_fp32_graph_entry("search").model_copy(update={"compressed": True})
    exact_samples = [
        dataclasses.replace(sample, reference_box=box._replace(cx=box.cx + compression_offset * box.w))
        for sample in dataset.held_out_samples
        for box in [sample.reference_box]
    ]
    precision_search = search.MixedPrecisionSearch(
        bundle, "openvino", dataset.reference, dataset.range_samples, lambda _: (bundle, entry)
    )
    precision_search.select_float_layers(create_passing_validator(), exact_samples, 0.02, budget)
    variant = precision_search.save_variant(BundleWriter(tmp_path, bundle), entry.crop_px)[1]
    assert len(variant.float_layers) == expected_count
    assert max(group.box_change for group in variant.sensitivity) < 0.05


@pytest.mark.parametrize(("iou_error", "expected_count"), [(0.028, 0), (0.032, 1)])
def test_candidate_above_the_error_limit_is_not_validated(
    iou_error, expected_count, search_inputs, tmp_path, monkeypatch
):
    def rank_layers(quantizer, *_):
        first, *others = quantizer.layers
        return [
            LayerSensitivity(layers=(first,), box_change=1, saved_ms=1),
            LayerSensitivity(layers=others, box_change=0.1, saved_ms=3),
        ]

    monkeypatch.setattr(sensitivity, "rank_layers", rank_layers)
    monkeypatch.setattr(sensitivity, "CHEAP_LATENCY_FRACTION", 0)
    monkeypatch.setattr(search, "compute_iou_error", lambda *_: iou_error)
    _, variant = run_search(search_inputs, tmp_path, validator=create_passing_validator())
    assert len(variant.float_layers) == expected_count


@pytest.mark.parametrize("count", [1, 2, 3, 8, 9, 30])
@pytest.mark.parametrize("steps", [100, 150, 170, 1000])
def test_plan_has_enough_steps_for_a_verdict_if_the_budget_allows(count, steps, scenes):
    first = read_sequences(scenes / "calibration")[0]
    sequences = [dataclasses.replace(first, boxes=np.tile(first.boxes, (10, 1))) for _ in range(count)]
    total = sum(segment.steps for segments in plan_segments(sequences, steps).values() for segment in segments)
    assert max(100, steps / 2) <= total <= max(steps, 200)


@pytest.mark.slow
def test_calibrating_again_replaces_only_that_target(calibrated, scenes, tmp_path):
    copy = shutil.copytree(calibrated, tmp_path / "copy")
    manifest = validate_bundle(calibrate(copy, scenes / "calibration", "onnxruntime", max_minutes=0.05, adaptive=False))
    assert sorted(variant.target for variant in manifest.variants) == ["onnxruntime", "openvino", "tensorrt"]
    assert {policy.choice.backend for policy in manifest.policies} == {"openvino", "tensorrt"}


@pytest.mark.slow
def test_calibration_does_not_depend_on_the_clock(toy, scenes, tmp_path, monkeypatch):
    def calibrate_copy(name):
        path = shutil.copytree(toy, tmp_path / name, copy_function=shutil.copyfile)
        bundle = calibrate(path, scenes / "calibration", max_minutes=0.05, cache_dir=tmp_path / f"{name}-cache")
        return bundle.manifest.model_dump(exclude={"timings"})  # Includes the hash of every file.

    expected = calibrate_copy("fast")
    clock = time.perf_counter
    for name in ("perf_counter", "monotonic"):
        monkeypatch.setattr(time, name, lambda: 20 * clock())
    assert calibrate_copy("slow") == expected
    assert expected["policies"]
    assert [budget["target"] for budget in expected["work_budgets"]] == ["openvino"]


def test_probe_tolerance_is_capped(search_inputs, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "find_worst_output_error", lambda *_: (0.9, "255/response"))
    _, variant = run_search(search_inputs, tmp_path, validator=create_passing_validator())
    assert variant.tolerance == MAX_INT8_TOLERANCE < 0.5


def test_damaged_int8_graph_fails_calibration(search_inputs, tmp_path, monkeypatch):
    quantize = NNCFQuantizer.__init__

    def quantize_with_permuted_channels(self, bundle, entry, samples, engine):
        quantize(self, bundle, entry, samples, engine)
        self._gptq_weights = {name: weights[::-1].copy() for name, weights in self._gptq_weights.items()}

    monkeypatch.setattr(NNCFQuantizer, "__init__", quantize_with_permuted_channels)
    monkeypatch.setattr(search, "ACCEPTABLE_IOU_ERROR", 1)
    record, _ = run_search(search_inputs, tmp_path)
    assert record.verdict == "regression"
    assert record.agreement < 0.95
    assert record.drop > 0.01


def test_blank_video_is_rejected_and_the_bundle_is_unchanged(toy_copy, tmp_path):
    write_images(tmp_path / "blank", [np.zeros((90, 120, 3), np.uint8)] * 5)
    before = read_directory(toy_copy)
    with pytest.raises(InputError, match="nothing to track"):
        calibrate(toy_copy, tmp_path / "blank")
    assert read_directory(toy_copy) == before


def test_proposed_box_overlaps_the_moving_target(scene):
    assert compute_iou(propose_box(scene.render_frame(0), scene.render_frame(1), size_index=3), scene.boxes[0]) > 0.4


def test_float_layer_sets_start_with_the_most_sensitive_layers():
    ranking = [
        LayerSensitivity(layers=(name,), box_change=iou_error, saved_ms=1)
        for name, iou_error in zip("abcde", (9, 1, 1, 1, 1), strict=True)
    ]
    assert list(sensitivity.generate_float_layer_sets(ranking)) == [[], ["a"], ["a", "b", "c"], ["a", "b", "c", "d"]]
    assert sensitivity.select_cheap_layers(ranking, ["a"]) == []
    ranking[3] = ranking[3].model_copy(update={"saved_ms": 80})
    assert sensitivity.select_cheap_layers(ranking, ["a"]) == ["b", "c"]


def test_distance_gains_correct_the_bias_of_a_small_graph(exported, shared):
    bundle = exported("nanotrackv3")
    network = VariantSelector(bundle, RunOptions("openvino", "fp32")).load_best_network()
    sequences = read_sequences(shared / "sequences" / "calibration")[:2]
    model = load_graph(bundle, entry := bundle.get_fp32_graph_entry("search", 159))
    loc = next(value for value in model.graph.outputs if value.name == "loc")
    builder, scales = GraphBuilder(model, "bias"), np.array([1.08, 1.1, 1.08, 1.1], np.float32)
    replace_value_uses(
        loc, builder.add_node("Mul", builder.add_node("Exp", loc.producer().inputs[0]), scales[:, None, None])
    )
    small = network.engine.compile(
        get_openvino_core().read_model(ir.to_proto(canonicalize_graph(model)).SerializeToString()), entry, "fp32"
    )
    gains = fit_distance_gains(network, small, collect_samples(network, sequences, 16))
    assert gains == pytest.approx(1 / scales, abs=0.04)

    def measure_mean_area(**fields):
        policy = (
            AdaptivePolicy(choice=network.variant_key, crop_px=159, min_confidence=0, reach=1, **fields)
            if fields
            else None
        )
        tracker = dataclasses.replace(network, small=small if fields else None, policy=policy)
        segments = track_segments(tracker, sequences[0], sample_segments(sequences[0], 2, 15))
        return np.mean([segment.boxes[-1][2] * segment.boxes[-1][3] for segment in segments])

    assert measure_mean_area(distance_gains=gains) == pytest.approx(measure_mean_area(), rel=0.08)
    assert measure_mean_area(distance_gains=None) > 1.12 * measure_mean_area()


@pytest.mark.parametrize(
    "quantizer_class", [NNCFQuantizer, SmoothQuantNNCFQuantizer, OnnxRuntimeQuantizer, TensorRTQuantizer]
)
def test_all_float_layers_reproduce_the_fp32_tracker(quantizer_class, exported, shared):
    bundle = exported("nanotrackv3")
    selector = VariantSelector(bundle, RunOptions("openvino", "fp32"))
    network = selector.load_best_network()
    samples = collect_samples(network, read_sequences(shared / "sequences" / "calibration")[:2], 16)
    quantizer = quantizer_class(
        bundle, bundle.get_fp32_graph_entry("search"), samples, selector.create_engine("openvino")
    )
    assert len(samples) == 16
    assert compute_iou_error(quantizer.compile_graph([], isolated=True), network.decoder, samples) < 1e-4
    graph = quantizer.compile_graph(quantizer.layers)
    iou_error = compute_iou_error(graph, network.decoder, samples)
    assert 1e-3 < iou_error < MAX_INT8_IOU_ERROR < compute_iou_error(graph, network.decoder, shift_crops(samples))


@pytest.mark.parametrize(("has_vnni", "product_kind"), [(True, "FullyConnected"), (False, "Convolution")])
def test_winograd_layers_keep_their_names_and_their_products_run_in_int8(
    has_vnni, product_kind, exported, shared, monkeypatch
):
    bundle = exported("siamfc_narrow")
    selector = VariantSelector(bundle, RunOptions("openvino", "fp32"))
    network = selector.load_best_network()
    samples = collect_samples(network, read_sequences(shared / "sequences" / "calibration")[:2], 8)
    arguments = (bundle, bundle.get_fp32_graph_entry("search"), samples, selector.create_engine("openvino"))
    monkeypatch.setattr(nncf_quantizer, "uses_vnni", lambda: has_vnni)
    direct = NNCFQuantizer(*arguments)
    for limit in ("MIN_WIDTH", "MIN_WIDTH_WITHOUT_VNNI", "MIN_TILES", "MIN_MACS"):
        monkeypatch.setattr(winograd, limit, 0)
    transformed = NNCFQuantizer(*arguments)
    assert transformed.layers == direct.layers
    assert not any(winograd.TILED in op.friendly_name for op in direct._quantized.get_ops())
    assert compute_iou_error(transformed.compile_graph([], isolated=True), network.decoder, samples) < 1e-4
    graph = transformed.compile_graph(transformed.layers)
    assert compute_iou_error(graph, network.decoder, samples) < 0.05
    assert compute_iou_error(graph, network.decoder, shift_crops(samples)) > 0.05
    layers = graph.profile(samples[0].crops[0], samples[0].template, 2)
    assert sum((layer.kind, layer.precision) == (product_kind, "int8") for layer in layers) >= 16
    assert {layer.precision for layer in layers if layer.kind == product_kind and winograd.TILED in layer.name} == {
        "int8"
    }


def test_large_template_graph_gets_an_int8_embedding_graph(exported, shared, tmp_path, monkeypatch):
    bundle = exported("siamfc_narrow")
    reference = VariantSelector(bundle, RunOptions("openvino", "fp32")).load_best_network()
    samples = collect_samples(reference, read_sequences(shared / "sequences" / "calibration")[:4], 16)
    dataset = SimpleNamespace(engine=reference.engine, reference=reference, range_samples=samples)
    recorder = ManifestRecorder(BundleWriter(tmp_path, bundle))
    precision_search = search.MixedPrecisionSearch(bundle, "openvino", reference, samples)
    recorder.set_variant(*precision_search.save_variant(recorder.writer, bundle.manifest.tracking.search_px))

    def add_graph(**limits):
        with monkeypatch.context() as patch:
            for name, value in limits.items():
                patch.setattr(embedding, name, value)
            embedding.add_int8_embedding_graph(dataset, recorder)
        return [entry.precision for entry in recorder.bundle.list_graph_entries(INT8) if entry.role == "embedding"]

    assert add_graph() == add_graph(MIN_TEMPLATE_MACS=0, EMBEDDING_TOLERANCE=1e-4) == []
    assert add_graph(MIN_TEMPLATE_MACS=0) == ["int8"]
    network = load_network(recorder.bundle, reference.engine, INT8)
    crops = [crop_center(sample.crops, reference.template.crop_px)[0] for sample in samples[:6]]

    def compute_distances(encoder):
        encoder.prepare_embeddings(4)
        return np.array(
            [encoder.compute_distance(*pair) for pair in combinations(map(encoder.compute_embedding, crops), 2)]
        )

    expected = compute_distances(reference.encoder)
    assert 1e-4 < np.abs(compute_distances(network.encoder) - expected).max() < 0.1 < expected.mean()
    for name, features in network.encode_template(crops[0]).items():  # The search's template stays exact.
        np.testing.assert_array_equal(features, reference.encode_template(crops[0])[name])
    monkeypatch.setattr("siamedge.runtime.inference.network.EMBEDDING_TOLERANCE", 1e-4)
    network = load_network(recorder.bundle, reference.engine, INT8)
    assert network.encoder.embedding_graph is network.template


@pytest.mark.slow
@pytest.mark.parametrize("is_avx2_form_sound", [True, False])
def test_device_runs_the_passing_form_for_its_instruction_set(is_avx2_form_sound, search_inputs, tmp_path, monkeypatch):
    for limit in ("MIN_WIDTH", "MIN_WIDTH_WITHOUT_VNNI", "MIN_TILES", "MIN_MACS"):
        monkeypatch.setattr(winograd, limit, 0)
    monkeypatch.setattr(openvino, "has_vnni", lambda: True)
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA", raising=False)
    bundle, dataset, budget = search_inputs
    verdicts = iter(["pass", "pass" if is_avx2_form_sound else "regression"])
    validator = SimpleNamespace(
        can_pass=True,
        measure_accuracy=lambda *_, **__: SimpleNamespace(verdict=next(verdicts), agreement=1.0, max_drop=0.01),
    )
    precision_search = search.MixedPrecisionSearch(bundle, "openvino", dataset.reference, dataset.range_samples)
    precision_search.select_float_layers(validator, dataset.held_out_samples, 0.1, budget)
    recorder = ManifestRecorder(BundleWriter(tmp_path, bundle))
    recorder.set_variant(*precision_search.save_variant(recorder.writer, bundle.manifest.tracking.search_px))

    def runs_matrix_products():
        with Tracker(recorder.bundle, "openvino", "int8", threads=1) as tracker:
            model = get_openvino_core().read_model(tmp_path / tracker.network.entries[1].file)
        return any(op.get_type_name() == "MatMul" and winograd.TILED in op.friendly_name for op in model.get_ops())

    assert runs_matrix_products()
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert runs_matrix_products() != is_avx2_form_sound
