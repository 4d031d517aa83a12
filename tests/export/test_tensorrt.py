"""The TensorRT checks that need no GPU."""

from contextlib import closing

import numpy as np
import onnx_ir as ir
import pytest
from helpers import CHECKPOINTS, ONNX_PRESETS
from toy import TOY_SPEC, Toy

from siamedge.calibration import samples
from siamedge.calibration.quantizers.qdq_quantizer import TensorRTQuantizer
from siamedge.data.datasets import read_sequences
from siamedge.export.exporter import export
from siamedge.export.graph.builder import GraphBuilder, canonicalize_graph, make_float32_array
from siamedge.export.graph.queries import find_nodes, get_attribute, get_constant_array, get_only_consumer, get_producer
from siamedge.export.lowering.tensorrt.fp16_typing import convert_to_typed_fp16, round_scales_to_fp16
from siamedge.export.lowering.tensorrt.ranges import find_fp32_nodes, write_float_graphs
from siamedge.export.writer import BundleWriter, load_graph
from siamedge.runtime import Bundle
from siamedge.runtime.bundle.manifest import PROBES
from siamedge.runtime.engines.onnxruntime import OnnxRuntimeGraph
from siamedge.runtime.engines.tensorrt.builder import BuildRequest, build_plan, find_pinned_layers, get_logger
from siamedge.runtime.engines.tensorrt.self_test import DATA_DIRECTORY, read_test_graphs
from siamedge.runtime.inference.probes import find_worst_output_error, run_probes
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.options import RunOptions

PLUGINS_BEFORE_10 = {"InstanceNormalization", "GroupNormalization"}


@pytest.fixture(scope="module")
def trt():
    return pytest.importorskip("tensorrt_rtx")


@pytest.fixture(scope="module", params=[*CHECKPOINTS, *ONNX_PRESETS])
def lowered(request, exported, shared, tmp_path_factory):
    """The bundle with every layer in INT8, its FP32 network, and the calibration samples."""
    bundle = exported(request.param)
    selector = VariantSelector(bundle, RunOptions("openvino", "fp32"))
    with closing(selector.load_best_network()) as network:
        calibration_samples = samples.collect_samples(
            network, read_sequences(shared / "sequences" / "calibration")[:1], 4
        )
        writer = BundleWriter(tmp_path_factory.mktemp(request.param), bundle)
        quantizer = TensorRTQuantizer(
            bundle, bundle.get_fp32_graph_entry("search"), calibration_samples, selector.create_engine("onnxruntime")
        )
        graphs = quantizer.save_graphs(quantizer.layers, writer)
        search_px = bundle.manifest.tracking.search_px
        graphs += [
            new
            for role in ("template", "search")
            for new in write_float_graphs(
                bundle,
                bundle.get_fp32_graph_entry(role),
                writer,
                samples.iter_overflow_feeds(calibration_samples, search_px),
            )
        ]
        yield writer.update(graphs=[*bundle.manifest.graphs, *graphs]), network, calibration_samples


def list_tensorrt_entries(bundle):
    return [graph for graph in bundle.manifest.graphs if graph.target == "tensorrt"]


@pytest.mark.slow
def test_tensorrt_builds_every_graph(trt, lowered):
    bundle = lowered[0]
    for entry in {entry.file: entry for entry in list_tensorrt_entries(bundle)}.values():
        assert len(build_plan(trt, BuildRequest.from_entry(bundle.get_graph_path(entry), entry))) > 1000, entry.file


def parse_network(trt, path):
    builder = trt.Builder(get_logger(trt))
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, get_logger(trt))
    assert parser.parse_from_file(str(path))
    return network, builder, parser


def list_pinned_tensors(trt, network, node_names):
    layers = find_pinned_layers(trt, network, node_names)
    return {layer.get_output(index).name for layer in layers for index in range(layer.num_outputs)}


@pytest.mark.slow
def test_exactly_the_listed_nodes_are_pinned(trt, lowered):
    bundle = lowered[0]
    for entry in (entry for entry in list_tensorrt_entries(bundle) if entry.precision == "fp16" and not entry.typed):
        network, *_owners = parse_network(trt, bundle.get_graph_path(entry))
        pinned = list_pinned_tensors(trt, network, entry.fp32_layers)
        layers = map(network.get_layer, range(network.num_layers))
        parsed = {layer.get_output(index).name for layer in layers for index in range(layer.num_outputs)}
        for node in ir.load(bundle.get_graph_path(entry)).graph:
            if node.op_type in ("Exp", "ReduceSum", "GridSample", "LayerNormalization"):
                assert node.name in entry.fp32_layers and node.outputs[0].name in parsed
            for value in node.outputs:
                if value.name in parsed and value.dtype == node.inputs[0].dtype == ir.DataType.FLOAT:
                    assert (value.name in pinned) == (node.name in entry.fp32_layers), value.name


def test_every_layer_of_a_split_is_pinned(trt):
    path = DATA_DIRECTORY / "float" / read_test_graphs()["float"][0].file
    (split,) = find_nodes(ir.load(path), "Split")
    network, *_owners = parse_network(trt, path)
    assert list_pinned_tensors(trt, network, [split.name]) == {value.name for value in split.outputs}


def test_tensorrt_builds_the_self_test_graphs(trt):
    for name, graphs in read_test_graphs().items():
        for entry in (entry for entry in graphs if entry.typed):
            assert build_plan(trt, BuildRequest.from_entry(DATA_DIRECTORY / name / entry.file, entry))


def test_export_pins_a_tensor_that_overflows_only_on_extreme_crops(toy):
    bundle = Bundle(toy)
    model = load_graph(bundle, bundle.get_fp32_graph_entry("search"))
    builder, pixels = GraphBuilder(model, "brightness"), model.graph.inputs[0].consumers()[0].outputs[0]
    excess = builder.add_node(
        "Relu", builder.add_node("Sub", builder.add_node("ReduceMin", pixels), make_float32_array(254))
    )  # Zero unless all white.
    overflow = builder.add_node(
        "Mul", builder.add_node("Mul", excess, make_float32_array(1000)), make_float32_array(1000)
    )
    model.graph.outputs.append(overflow)
    pinned = find_fp32_nodes(bundle, canonicalize_graph(model), 255)
    assert overflow.producer().name in pinned and excess.producer().name not in pinned


def test_export_writes_the_float_graphs_without_video(tmp_path):
    bundle = export(Toy(), tmp_path / "bundle", spec=TOY_SPEC, targets=["tensorrt"], adaptive=False)
    assert {(entry.role, entry.precision, entry.typed) for entry in list_tensorrt_entries(bundle)} == {
        ("template", "fp32", False),
        ("search", "fp32", False),
        ("search", "fp16", False),
        ("search", "fp16", True),
    }


@pytest.mark.parametrize(("largest_scale", "dtype"), [(1e-2, np.float16), (1e-5, np.float32)])
def test_the_typed_graph_has_the_simulated_integers(largest_scale, dtype):
    model = ir.load(DATA_DIRECTORY / "int8" / read_test_graphs()["int8"][0].file)
    quantize = next(
        node for node in find_nodes(model, "QuantizeLinear") if get_constant_array(node.inputs[0]) is not None
    )
    scale, builder = make_float32_array(largest_scale * np.array([1, 0.3, 1e-3, 1e-7])), GraphBuilder(model, "test")
    weights = make_float32_array(np.random.default_rng(0).uniform(-127, 127, (4, 4, 3, 3))) * scale[:, None, None, None]
    quantize.replace_input_with(0, builder.add_constant(weights))
    for node in (quantize, *quantize.successors()):
        node.replace_input_with(1, builder.add_constant(scale))

    def get_quantized():
        weights, scale = (get_constant_array(value) for value in quantize.inputs[:2])
        return np.rint(weights.astype(float) / scale[:, None, None, None]), scale

    round_scales_to_fp16(model)
    simulated_integers, simulated_scale = get_quantized()
    convert_to_typed_fp16(model, ())
    integers, typed_scale = get_quantized()
    assert typed_scale.dtype == dtype and typed_scale.min() >= np.finfo(dtype).tiny
    np.testing.assert_array_equal(typed_scale, simulated_scale)
    np.testing.assert_array_equal(integers, simulated_integers)
    assert all(get_producer(value, "DequantizeLinear") for value in find_nodes(model, "Conv")[-1].inputs)


@pytest.mark.slow
def test_opset_and_qdq_rules(lowered):
    bundle = lowered[0]
    self_test_op_types = {node.op_type for path in DATA_DIRECTORY.glob("*/*.onnx") for node in ir.load(path).graph}
    for entry in list_tensorrt_entries(bundle):
        model = ir.load(bundle.get_graph_path(entry))
        op_types = {node.op_type for node in model.graph}
        assert model.opset_imports == {"": 19 if entry.typed else 17}
        assert not op_types & PLUGINS_BEFORE_10
        assert op_types <= self_test_op_types
        assert not (entry.gathers and "GridSample" in op_types)
        assert [node.op_type for node in model.graph.inputs[0].consumers()] == ["Cast"]
        assert ("QuantizeLinear" in op_types) == (entry.precision == "int8")
        for node in model.graph:
            if node.op_type in ("Exp", "GridSample", "ReduceSum", "LayerNormalization"):
                assert node.outputs[0].dtype == ir.DataType.FLOAT
            if node.op_type == "DequantizeLinear":
                check_qdq_pair(node)


def check_qdq_pair(dequantize):
    quantize, (scale, zero) = (
        get_producer(dequantize.inputs[0], "QuantizeLinear"),
        map(get_constant_array, dequantize.inputs[1:]),
    )
    assert zero.dtype == np.int8 and not zero.any() and (scale >= np.finfo(scale.dtype).tiny).all()
    np.testing.assert_array_equal(get_constant_array(quantize.inputs[1]), scale)
    weights, source = get_constant_array(quantize.inputs[0]), quantize.inputs[0].producer()
    for consumer, index in dequantize.outputs[0].uses():
        assert consumer.op_type in ("Conv", "MatMul", "Gemm", "Add")
        if weights is None:
            assert scale.size == 1
        else:
            axis = 0 if consumer.op_type == "Conv" or get_attribute(consumer, "transB") else 1
            assert index == 1 and scale.size == weights.shape[axis]
            assert scale.size == 1 or get_attribute(dequantize, "axis", 1) == axis
        if consumer.op_type == "Add":
            assert get_producer(consumer.inputs[1 - index], "Conv"), (
                "a residual's other input must come directly from a Conv"
            )
    if source is not None and source.op_type == "Conv":
        assert not get_only_consumer(dequantize.outputs[0], "Relu", "Clip")


@pytest.mark.slow
def test_every_graph_is_accurate_in_onnx_runtime(lowered):
    bundle, network, calibration_samples = lowered
    probes, tracking = bundle.load_arrays(PROBES), bundle.manifest.tracking
    template = next(
        OnnxRuntimeGraph(bundle.get_graph_path(e), e) for e in list_tensorrt_entries(bundle) if e.role == "template"
    )
    for entry in {entry.file: entry for entry in list_tensorrt_entries(bundle) if entry.role == "search"}.values():
        graph = OnnxRuntimeGraph(bundle.get_graph_path(entry), entry, fuse=False)
        if entry.precision == "int8":
            assert (
                samples.compute_iou_error(graph, network.decoder, calibration_samples) < 0.7 * samples.MAX_IOU_ERROR
            ), entry.file
        else:
            error, _ = find_worst_output_error(run_probes(template, [graph], probes), probes, tracking)
            assert error < (0.02 if entry.typed else 1e-3), entry.file


def test_slots_are_aligned_and_do_not_overlap():
    cuda = pytest.importorskip("siamedge.runtime.engines.tensorrt.cuda")
    tensors = {"crop": ((5, 7, 3), np.uint8), "map": ((1, 2, 9, 9), np.float32)}
    memory = np.zeros((3, cuda.compute_layout(tensors)[1]), np.uint8)
    views = cuda.create_slot_views(memory, tensors)
    views["crop"][1], views["map"][2] = 1, np.float32(1.1)
    assert memory.astype(bool).sum(1).tolist() == [0, 105, 4 * 162]
    assert all((view[slot].ctypes.data - memory.ctypes.data) % 256 == 0 for view in views.values() for slot in range(3))
