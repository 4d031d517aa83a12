"""Write the graphs and expected outputs of `siamedge doctor --self-test`. A device has no onnx package to make them."""

import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx_ir as ir
from pydantic import TypeAdapter

from siamedge.export.frontends.trace import IR_VERSION, OPSET
from siamedge.export.graph.builder import GraphBuilder, canonicalize_graph, make_float32_array, make_int64_array
from siamedge.export.lowering.tensorrt.forms import save_forms
from siamedge.export.lowering.tensorrt.fp32_selection import select_fp32_nodes
from siamedge.export.lowering.tensorrt.rewrites import lower_for_tensorrt
from siamedge.export.writer import BundleWriter
from siamedge.runtime.bundle.manifest import SEARCH_CROP, GraphEntry, Precision
from siamedge.runtime.engines.onnxruntime import open_session

DIRECTORY = Path(__file__).parents[1] / "runtime" / "engines" / "tensorrt" / "self_test_data"
SIDE_PX, CHANNELS = 16, 4
rng = np.random.default_rng(0)


def make_weights(*shape: int) -> np.ndarray:
    return make_float32_array(rng.normal(0, np.prod(shape[1:]) ** -0.5, shape))


def add_float_operators(builder: GraphBuilder, maps: ir.Value, kernel: ir.Value) -> dict[str, ir.Value]:
    add_node, axes = builder.add_node, make_int64_array(2, 3)
    rows = builder.reshape(maps, CHANNELS, SIDE_PX**2)
    halves = builder.add_multi_output_node("Split", maps, make_int64_array(2, 2), output_count=2, axis=1)
    half_maps = add_node("Mul", maps, make_float32_array(0.5))
    peak = add_node(
        "Cast", add_node("ArgMax", builder.reshape(kernel, 1, -1), axis=1, keepdims=0), to=ir.DataType.INT32
    )
    return {
        "ArgMax and Gather": add_node("Gather", builder.transpose(rows, 1, 0), peak),
        "Identity of a constant": add_node("Identity", make_float32_array([[[[0.25, 0.5], [0.5, 1]]]])),
        "Conv": add_node("Relu", add_node("Conv", maps, make_weights(CHANNELS, CHANNELS, 3, 3), dilations=[2, 2])),
        "Conv with a tensor kernel": add_node("Conv", maps, builder.reshape(kernel, CHANNELS, 1, 2, 2), group=CHANNELS),
        "ConvTranspose": add_node("ConvTranspose", maps, make_weights(CHANNELS, CHANNELS, 1, 1)),
        "MatMul and Softmax": add_node("Softmax", add_node("MatMul", kernel, rows), axis=0),
        "Gemm": add_node("Unsqueeze", add_node("Gemm", kernel, make_weights(CHANNELS, CHANNELS)), make_int64_array(0)),
        "pooling": add_node(
            "AveragePool", add_node("MaxPool", maps, kernel_shape=[3, 3], strides=[2, 2]), kernel_shape=[2, 2]
        ),
        "reductions": add_node(
            "Concat",
            add_node("GlobalAveragePool", maps),
            *(add_node(name, maps, axes) for name in ("ReduceMean", "ReduceMax")),
            add_node("Mul", add_node("ReduceSum", maps, axes), make_float32_array(SIDE_PX**-2)),
            axis=1,
        ),
        "activations": add_node(
            "Sub",
            add_node("Add", add_node("HardSwish", maps), add_node("HardSigmoid", maps)),
            add_node(
                "Div",
                add_node("Tanh", add_node("Clip", maps, make_float32_array(0), make_float32_array(6))),
                add_node("Add", add_node("Sigmoid", maps), make_float32_array(1)),
            ),
        ),
        "Erf": add_node("Mul", half_maps, add_node("Add", add_node("Erf", half_maps), make_float32_array(1))),
        "Exp": add_node("Exp", add_node("Conv", maps, make_weights(CHANNELS, CHANNELS, 1, 1))),
        "LayerNormalization": add_node(
            "InstanceNormalization", maps, make_float32_array([1] * CHANNELS), make_float32_array([0] * CHANNELS)
        ),
        "Split, Slice and Pad": add_node(
            "Pad", builder.slice(add_node("Mul", *halves), 3, 2, 9), make_int64_array(0, 0, 1, 0, 0, 0, 0, 1)
        ),
        "Resize": add_node("Resize", maps, None, make_float32_array([1, 1, 2, 2]), mode="linear"),
        "Pow, Sqrt and Squeeze": add_node(
            "Squeeze",
            add_node("Sqrt", add_node("Add", add_node("Pow", maps, make_float32_array(2)), make_float32_array(1))),
            make_int64_array(0),
        ),
    }


def add_sampling(builder: GraphBuilder, maps: ir.Value, kernel: ir.Value) -> dict[str, ir.Value]:
    grid = builder.add_node("Tanh", builder.reshape(kernel, 1, 2, 4, 2))
    return {"GridSample": builder.add_node("GridSample", maps, grid, align_corners=1)}


def add_int8_convolution(builder: GraphBuilder, maps: ir.Value, kernel: ir.Value) -> dict[str, ir.Value]:
    def quantize(value: ir.Value | np.ndarray, scale: np.ndarray) -> ir.Value:
        zero_point = np.zeros(scale.shape, np.int8)
        return builder.add_node(
            "DequantizeLinear",
            builder.add_node("QuantizeLinear", value, scale, zero_point, axis=0),
            scale,
            zero_point,
            axis=0,
        )

    weights = quantize(make_weights(CHANNELS, CHANNELS, 3, 3), make_float32_array([2.0**-7] * CHANNELS))
    outputs = builder.add_node("Relu", builder.add_node("Conv", quantize(maps, make_float32_array(2.0**-5)), weights))
    return {"INT8 Conv": builder.add_node("Add", outputs, builder.add_node("ReduceMean", kernel))}


def build_graph(add_operators: Callable[..., dict[str, ir.Value]]) -> ir.Model:
    crop = ir.val(SEARCH_CROP, ir.DataType.UINT8, (1, SIDE_PX, SIDE_PX, 3))
    kernel = ir.val("template_0", ir.DataType.FLOAT, (CHANNELS, CHANNELS))
    model = ir.Model(
        ir.Graph([crop, kernel], [], nodes=[], opset_imports={"": OPSET}, name="test"), ir_version=IR_VERSION
    )
    builder = GraphBuilder(model, "self_test")
    pixels = builder.add_node(
        "Gather", builder.transpose(builder.add_node("Cast", crop, to=1), 0, 3, 1, 2), make_int64_array(2, 1, 0), axis=1
    )
    centered = builder.add_node(
        "Sub", builder.add_node("Mul", pixels, make_float32_array(1 / 128)), make_float32_array(1)
    )
    for name, value in add_operators(
        builder, builder.add_node("Conv", centered, make_weights(CHANNELS, 3, 1, 1)), kernel
    ).items():
        value.name = name
        model.graph.outputs.append(value)
    return lower_for_tensorrt(canonicalize_graph(model))


def main() -> None:
    shutil.rmtree(DIRECTORY, ignore_errors=True)
    arrays = {SEARCH_CROP: rng.integers(0, 256, (1, SIDE_PX, SIDE_PX, 3), np.uint8), "template_0": make_weights(4, 4)}
    feed, entries = dict(arrays), {}
    cases: tuple[tuple[str, Precision, Callable[..., dict[str, ir.Value]]], ...] = (
        ("float", "fp16", add_float_operators),
        ("sampling", "fp16", add_sampling),
        ("int8", "int8", add_int8_convolution),
    )
    for name, precision, add_operators in cases:
        model = build_graph(add_operators)
        outputs = open_session(ir.to_proto(model).SerializeToString(), fuse=False).run(None, feed)
        arrays |= {str(value.name): array for value, array in zip(model.graph.outputs, outputs, strict=True)}
        (DIRECTORY / name).mkdir(parents=True)
        saved_entries = save_forms(model, precision, select_fp32_nodes(model, {}), BundleWriter(DIRECTORY / name))
        entries[name] = [entry for entry in saved_entries if entry.precision == precision]
    np.savez_compressed(DIRECTORY / "arrays.npz", **arrays)
    (DIRECTORY / "graphs.json").write_bytes(TypeAdapter(dict[str, list[GraphEntry]]).dump_json(entries) + b"\n")


if __name__ == "__main__":
    main()
