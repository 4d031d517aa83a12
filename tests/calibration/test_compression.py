"""Compression of small graphs whose redundancy is known, and the search for a size on a widened toy tracker."""

import shutil
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest
import torch
from helpers import compute_relative_error, read_directory, stack_boxes, track_frames
from toy import TOY_SPEC, Toy

from siamedge import Bundle, RunOptions, Tracker, calibrate, export_bundle, verify
from siamedge.calibration.compression import autograd, search
from siamedge.calibration.compression.allocation import Allocation, CostModel, list_allocations
from siamedge.calibration.compression.analysis import analyze_graph
from siamedge.calibration.compression.rewrite import compress_graph
from siamedge.calibration.compression.structure import find_channel_groups, find_dense_layers
from siamedge.calibration.holdout import HoldoutValidator
from siamedge.calibration.samples import CalibrationSample
from siamedge.export.graph.builder import GraphBuilder, canonicalize_graph, make_float32_array, make_int64_array
from siamedge.export.graph.counts import count_operations
from siamedge.export.writer import BundleWriter, create_graph_entry
from siamedge.runtime.boxes import CenterBox, compute_iou
from siamedge.runtime.bundle.manifest import VariantKey
from siamedge.runtime.bundle.reader import validate_bundle
from siamedge.runtime.bundle.settings import ResponseSettings
from siamedge.runtime.decoders import create_decoder
from siamedge.runtime.engines.onnxruntime import OnnxRuntimeGraph, open_session
from siamedge.runtime.errors import EngineError
from siamedge.runtime.inference.selection import VariantSelector

SIDE, WIDTH, RANK = 16, 32, 8
COSTS = CostModel(alignment=4, value_macs=1, node_macs=0, depthwise_factor=1)
COMPRESSED_INT8 = VariantKey(backend="openvino", precision="int8", compressed=True)


def make_weights(*dims, seed=0):
    return (np.random.default_rng([seed, *dims]).normal(size=dims) / np.sqrt(np.prod(dims[1:]))).astype(np.float32)


def repeat_channels(array, axis=0):
    return np.concatenate([array] * (WIDTH // RANK), axis)


def build_graph(add_nodes, with_head=True):
    """Return a search graph with `add_nodes` between a stem of WIDTH independent channels and a one-channel head."""
    crop = ir.val("search_crop", ir.DataType.UINT8, (1, SIDE, SIDE, 3))
    model = ir.Model(ir.Graph([crop], [], nodes=[], opset_imports={"": 18}, name="test"), ir_version=8)
    builder = GraphBuilder(model, "test")
    pixels = builder.transpose(builder.add_node("Cast", crop, to=ir.DataType.FLOAT), 0, 3, 1, 2)
    pixels = builder.add_node("Sub", pixels, make_float32_array(128))
    stem = builder.add_node("Conv", pixels, make_weights(WIDTH, 3, 5, 5) / 64, pads=[2] * 4)
    output = add_nodes(builder, builder.add_node("Sin", stem))
    if with_head:  # The Softmax mixes the channels, so that the head does not allow pruning them.
        output = builder.add_node("Conv", builder.add_node("Softmax", output, axis=1), make_weights(1, WIDTH, 1, 1))
    output.name = "response"
    model.graph.outputs.append(output)
    return canonicalize_graph(model)


def make_samples(count, seed):
    crops, box = (
        np.random.default_rng(seed).integers(0, 256, (count, 1, SIDE, SIDE, 3), np.uint8),
        CenterBox(99, 99, 40, 40),
    )
    return [CalibrationSample({}, crop, box, box, (200, 200)) for crop in crops]


def run_graph(model, samples):
    session = open_session(ir.to_proto(model).SerializeToString())
    return np.array([session.run(None, sample.create_feed(SIDE))[0] for sample in samples])


def analyze(model):
    graph = OnnxRuntimeGraph(ir.to_proto(model).SerializeToString(), create_graph_entry(model, "search.onnx"))
    reference = SimpleNamespace(search=graph, decoder=create_decoder(ResponseSettings(scale_count=1), SIDE))
    return analyze_graph(model, reference, make_samples(32, 0), make_samples(8, 1))


def add_inverted_residual(builder, x):
    """Its hidden channels, with their depthwise kernels and gates, are four copies of RANK channels."""
    hidden = builder.add_node("Relu", builder.add_node("Conv", x, repeat_channels(make_weights(RANK, WIDTH, 1, 1))))
    kernels, offsets = repeat_channels(make_weights(RANK, 1, 3, 3)), repeat_channels(make_weights(RANK))
    hidden = builder.add_node("Conv", hidden, kernels, offsets, group=WIDTH, pads=[1] * 4)
    means = builder.add_node("ReduceMean", hidden, make_int64_array(2, 3), keepdims=0)
    squeezed = builder.add_node("Gemm", means, make_weights(4, WIDTH), make_weights(4), transB=1)
    gates = builder.add_node("Gemm", squeezed, repeat_channels(make_weights(RANK, 4)), transB=1)
    gates = builder.add_node("Unsqueeze", builder.add_node("Sigmoid", gates), make_int64_array(2, 3))
    hidden = builder.add_node("HardSwish", builder.add_node("Mul", hidden, gates))
    return builder.add_node("Add", x, builder.add_node("Conv", hidden, make_weights(WIDTH, WIDTH, 1, 1)))


def add_token_mlp(builder, x):
    tokens = builder.transpose(builder.reshape(x, 1, WIDTH, -1), 0, 2, 1)
    hidden = builder.add_node("MatMul", tokens, repeat_channels(make_weights(RANK, WIDTH)).T)
    hidden = builder.add_node("Add", repeat_channels(make_weights(RANK)), hidden)
    hidden = builder.add_node("Mul", builder.add_node("Erf", hidden), repeat_channels(make_weights(RANK, seed=1)))
    tokens = builder.add_node("MatMul", hidden, make_weights(WIDTH, WIDTH))
    return builder.reshape(builder.transpose(tokens, 0, 2, 1), 1, WIDTH, SIDE, SIDE)


def add_tucker_layer(builder, x):
    """A padded, dilated 3×3 layer whose input and output both have rank RANK."""
    factors = make_weights(WIDTH, RANK), make_weights(RANK, RANK, 3, 3), make_weights(RANK, WIDTH)
    weights = np.einsum("or,rsij,sc->ocij", *factors)
    return builder.add_node("Conv", x, weights, make_weights(WIDTH), pads=[2] * 4, dilations=[2, 2])


def add_grouped_layer(builder, x):
    kernels = np.concatenate([make_weights(1, WIDTH // 2, 3, 3, seed=index % 4) for index in range(WIDTH)])
    return builder.add_node("Conv", x, kernels, group=2, pads=[1] * 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("add_nodes", "width_count", "rank_count"),
    [(add_inverted_residual, 1, 0), (add_token_mlp, 1, 0), (add_tucker_layer, 0, 2), (add_grouped_layer, 0, 1)],
)
def test_redundancy_is_removed_before_anything_else(add_nodes, width_count, rank_count):
    model, unseen = build_graph(add_nodes), make_samples(4, 2)
    analysis, expected = analyze(model), run_graph(model, unseen)
    allocations = list_allocations(analysis, COSTS)
    models = [compress_graph(model, analysis, allocation) for allocation in allocations]
    errors = [np.std(run_graph(compressed, unseen) - expected) / np.std(expected) for compressed in models]
    smallest = max(index for index, error in enumerate(errors) if error < 0.02)
    assert list(allocations[smallest].widths.values()) == [RANK] * width_count
    assert list(allocations[smallest].ranks.values()) == [RANK] * rank_count
    assert count_operations(models[smallest]).macs < 0.75 * count_operations(model).macs
    assert errors[-1] > 0.1


@pytest.mark.parametrize(
    ("op_type", "attributes", "is_prunable"),
    [("Relu", {}, True), ("MaxPool", {"kernel_shape": [1, 1]}, True), ("Softmax", {"axis": 1}, False)],
)
def test_channels_that_an_operator_mixes_are_not_pruned(op_type, attributes, is_prunable):
    def add_nodes(builder, x):
        hidden = builder.add_node(op_type, builder.add_node("Conv", x, make_weights(24, WIDTH, 1, 1)), **attributes)
        return builder.add_node("Conv", hidden, make_weights(WIDTH, 24, 1, 1))

    assert [group.width for group in find_channel_groups(find_dense_layers(build_graph(add_nodes)))] == [
        24
    ] * is_prunable


@pytest.mark.slow
def test_layers_before_an_operator_without_a_gradient_are_kept():
    model = build_graph(lambda builder, x: add_tucker_layer(builder, builder.add_node("Softsign", x)))
    analysis = analyze(model)
    assert [layer.weights.shape[1] for layer in analysis.layers] == [WIDTH, WIDTH]
    assert list_allocations(analysis, COSTS)


CHANNEL_VALUES = np.linspace(0.5, 2, WIDTH, dtype=np.float32)
OPERATOR_CASES = [
    ("AveragePool", [], {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [2, 2], "ceil_mode": 1}),
    ("BatchNormalization", [CHANNEL_VALUES, -CHANNEL_VALUES, CHANNEL_VALUES, CHANNEL_VALUES**2], {"epsilon": 0.1}),
    ("Clip", [None, make_float32_array(0.3)], {}),
    ("Conv", [make_weights(4, 16, 3, 2)], {"group": 2, "pads": [0, 1, 2, 3], "strides": [2, 1], "dilations": [1, 2]}),
    ("Einsum", [make_weights(SIDE, 5)], {"equation": "abcd,de->abec"}),
    ("Gather", [np.array([[0, -1], [3, 3]], np.int32)], {"axis": -2}),
    ("GlobalAveragePool", [], {}),
    ("GridSample", [make_weights(1, 5, 6, 2) * 8], {"align_corners": 1, "padding_mode": "border"}),
    ("HardSigmoid", [], {"alpha": 0.7}),
    ("InstanceNormalization", [CHANNEL_VALUES, -CHANNEL_VALUES], {"epsilon": 0.1}),
    ("LayerNormalization", [make_weights(SIDE, SIDE)], {"axis": 2}),
    ("LeakyRelu", [], {"alpha": 0.3}),
    ("MaxPool", [], {"kernel_shape": [3, 3], "pads": [1, 0, 0, 1], "strides": [2, 2]}),
    ("PRelu", [CHANNEL_VALUES[:, None, None]], {}),
    ("Pad", [make_int64_array(0, 1, 2, 0, 0, 0, 1, 3), make_float32_array(7)], {}),
    ("Pad", [make_int64_array(1, 2), None, make_int64_array(3)], {"mode": "reflect"}),
    ("ReduceL2", [make_int64_array(1)], {}),
    ("ReduceMax", [make_int64_array(1, -1)], {"keepdims": 0}),
    ("ReduceMean", [], {}),
    ("Resize", [None, make_float32_array([1, 1, 2, 2])], {"mode": "linear"}),
    ("Slice", [make_int64_array(-2, 1), make_int64_array(2, 99), make_int64_array(2, 1), make_int64_array(-3, 2)], {}),
    ("Softsign", [], {}),
    ("Tile", [make_int64_array(1, 2, 1, 3)], {}),
]


@pytest.mark.parametrize(("op_type", "operands", "attributes"), OPERATOR_CASES)
def test_operator_on_pytorch_equals_onnx_runtime(op_type, operands, attributes):
    model = build_graph(lambda builder, x: builder.add_node(op_type, x, *operands, **attributes), with_head=False)
    samples = make_samples(1, 0)
    actual = autograd.DifferentiableGraph(model, ()).run(samples[0].create_feed(SIDE))[0][model.graph.outputs[0]]
    expected = run_graph(model, samples)[0]
    assert actual.shape == expected.shape
    assert compute_relative_error(actual.numpy(), expected) < 1e-4


class WideToy(Toy):
    """The toy tracker with a residual block whose 96 channels carry only its own 8."""

    def __init__(self):
        super().__init__()
        self.expand, self.reduce = torch.nn.Conv2d(8, 96, 1), torch.nn.Conv2d(96, 8, 3, padding=1)

    def extract_features(self, crop):
        features = super().extract_features(crop)
        return features + 0.1 * self.reduce(torch.tanh(0.2 * self.expand(features)))


@pytest.fixture(scope="module")
def wide_toy(build_once):
    def export_toy(directory):
        export_bundle(WideToy(), directory / "wide.bundle", spec=TOY_SPEC | {"scale_count": 1})

    return build_once("wide-toy", export_toy) / "wide.bundle"


@pytest.fixture(scope="module")
def compressed(wide_toy, scenes, build_once):
    def calibrate_toy(directory):
        path = shutil.copytree(wide_toy, directory / "wide.bundle")
        calibrate(
            path, scenes / "calibration", ("openvino", "onnxruntime", "tensorrt"), max_minutes=0.02, compress=True
        )

    return Bundle(build_once("compressed", calibrate_toy) / "wide.bundle")


@pytest.mark.slow
def test_every_target_gets_a_smaller_search_graph_and_keeps_its_template(compressed):
    manifest, exact_macs = validate_bundle(compressed), compressed.get_fp32_graph_entry("search").counts.macs
    records = [record for record in manifest.measurements if record.choice.compressed and record.verdict == "pass"]
    assert {(record.choice.backend, record.simulated) for record in records} == {
        ("openvino", False),
        ("onnxruntime", False),
        ("tensorrt", True),
    }
    for record in records:
        for entry in compressed.list_graph_entries(record.choice):
            assert entry.compressed == (entry.role != "template")
            assert entry.counts.macs < 0.6 * exact_macs
    template_macs = {entry.role: entry.counts.macs for entry in compressed.list_graph_entries(COMPRESSED_INT8)}
    assert template_macs["embedding"] < 0.6 * template_macs["template"]
    assert all(policy.choice.compressed for policy in manifest.policies) and len(manifest.policies) == 3
    assert {path.name for path in compressed.path.iterdir()} == {"manifest.json", ".gitattributes", *manifest.files}
    trials = [trial for trial in manifest.compression_trials if trial.target == "openvino"]
    assert (trials[0].mac_fraction, sum(trial.is_selected for trial in trials)) == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
@pytest.mark.parametrize("adaptive", [False, True])
def test_compressed_and_exact_variants_track(compressed, backend, adaptive, scene):
    for is_compressed in (True, False):
        with Tracker(compressed, backend, "int8", compressed=is_compressed, adaptive=adaptive) as tracker:
            boxes = stack_boxes(track_frames(tracker, scene, scene.boxes[0]))
            assert tracker.compressed == is_compressed
            assert not is_compressed or tracker.network.encoder.embedding_graph is not tracker.network.template
        assert compute_iou(boxes, scene.boxes).mean() > 0.6


@pytest.mark.slow
@pytest.mark.parametrize("verdict", ["pass", "undecided", "regression"])
def test_auto_uses_a_compressed_variant_only_if_it_has_passed(verdict, compressed, tmp_path):
    (tmp_path / "bundle").mkdir()
    manifest = compressed.manifest
    bundle = BundleWriter(tmp_path / "bundle", compressed).update(
        measurements=[
            r.model_copy(update={"verdict": verdict}) if r.choice.compressed else r for r in manifest.measurements
        ]
    )

    def has_compressed_candidate(**options):
        selector = VariantSelector(bundle, RunOptions("openvino", cache_dir=tmp_path / "cache", **options))
        return any(key.compressed for key in selector.list_candidates())

    assert has_compressed_candidate() == (verdict == "pass")
    assert not has_compressed_candidate(compressed=False)
    assert not has_compressed_candidate(precision="int8")


@pytest.mark.slow
def test_verify_checks_the_compressed_variant_against_exact_fp32(compressed, scenes, tmp_path):
    result = verify(compressed, scenes / "unseen", RunOptions("openvino", cache_dir=tmp_path), max_minutes=0.1)
    results = {item.choice: item for item in (result, *result.other_variants)}
    assert results[COMPRESSED_INT8].verdict == "pass"
    assert 0.95 < results[COMPRESSED_INT8].comparison.agreement < 1


@pytest.mark.slow
def test_size_that_fails_the_gate_is_replaced_by_a_larger_one(wide_toy, scenes, tmp_path, monkeypatch):
    measure_accuracy, tried_macs = HoldoutValidator.measure_accuracy, []

    def fail_the_first_size(validator, network, variant_key, *arguments, **fields):
        record = measure_accuracy(validator, network, variant_key, *arguments, **fields)
        if variant_key == COMPRESSED_INT8:
            tried_macs.append(network.search._entry.counts.macs)
        return record.model_copy(update={"verdict": "regression"}) if len(tried_macs) == 1 else record

    monkeypatch.setattr(HoldoutValidator, "measure_accuracy", fail_the_first_size)
    monkeypatch.setattr(search, "RETRY_ERROR_RATIO", 1e3)
    monkeypatch.setattr(
        search,
        "list_allocations",
        lambda analysis, _: [
            Allocation({g.name: width for g in analysis.groups if g.width == 96}) for width in (48, 16)
        ],
    )
    path = shutil.copytree(wide_toy, tmp_path / "bundle")
    bundle = calibrate(path, scenes / "calibration", max_minutes=0.02, adaptive=False, compress=True)
    assert len(tried_macs) == 2 and tried_macs[0] < tried_macs[1]
    assert [record.verdict for record in bundle.manifest.measurements if record.choice == COMPRESSED_INT8] == ["pass"]
    assert [
        entry.counts.macs for entry in bundle.list_graph_entries(COMPRESSED_INT8) if entry.role == "search"
    ] == tried_macs[1:]


@pytest.mark.slow
def test_size_that_disagrees_only_on_other_targets_is_not_stored(wide_toy, scenes, tmp_path, monkeypatch, caplog):
    compute_reference_tracks = search.compute_reference_tracks

    def compute_shifted_tracks(*arguments):
        return {
            sequence: [
                segment.model_copy(update={"boxes": tuple((x + w / 8, y, w, h) for x, y, w, h in segment.boxes)})
                for segment in segments
            ]
            for sequence, segments in compute_reference_tracks(*arguments).items()
        }

    monkeypatch.setattr(search, "compute_reference_tracks", compute_shifted_tracks)
    path = shutil.copytree(wide_toy, tmp_path / "bundle")
    manifest = calibrate(path, scenes / "calibration", max_minutes=0.02, adaptive=False, compress=True).manifest
    assert any(0 < trial.iou_error <= search.ERROR_LIMIT_FACTOR * 0.01 for trial in manifest.compression_trials)
    assert "No compressed network is within max_drop" in caplog.text
    assert not any(graph.compressed for graph in manifest.graphs)


@pytest.mark.slow
def test_network_with_nothing_to_remove_gets_no_compressed_variant(toy_copy, scenes, caplog):
    calibrate(toy_copy, scenes / "calibration", max_minutes=0.02, adaptive=False, compress=True)
    assert "No compressed network is within max_drop=0.01" in caplog.text
    assert not any("compressed" in name for name in map(str, read_directory(toy_copy)))
    with pytest.raises(EngineError, match=r"no compressed variant for openvino\. Give --compress"):
        Tracker(toy_copy, "openvino", compressed=True)
