"""Explicit FP16 tensor types, for strongly typed TensorRT networks."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from siamedge.export.graph.builder import GraphBuilder, canonicalize_graph
from siamedge.export.graph.queries import (
    find_nodes,
    get_attribute,
    get_constant_array,
    get_constant_input,
    get_producer,
)
from siamedge.export.lowering.tensorrt.fp32_selection import FP16_LIMIT

TYPED_OPSET = 19
# FP16's smallest normal number. Below it a scale loses mantissa bits, and a GPU may flush it to zero.
MIN_FP16_SCALE = 2.0**-14
# A channel's scale is raised to that minimum only in a layer whose largest scale is this many times higher.
MIN_SCALE_RATIO = 16
QDQ_OP_TYPES = ("QuantizeLinear", "DequantizeLinear")


def _get_scale(node: ir.Node) -> np.ndarray:
    scale = get_constant_input(node, 1)
    assert scale is not None
    return scale


def round_scales_to_fp16(model: ir.Model) -> None:
    """Make Q/DQ scales normal FP16 numbers, so that the typed graph quantizes as the simulated one does.

    A tensor whose scales are all tiny would lose its resolution. It is skipped, and stays in FP32 when typed.
    """
    for node in find_nodes(model, *QDQ_OP_TYPES):
        scale = _get_scale(node)
        can_raise = scale.min() >= MIN_FP16_SCALE or scale.max() >= MIN_SCALE_RATIO * MIN_FP16_SCALE
        if can_raise and scale.max() <= FP16_LIMIT:
            rounded = np.maximum(scale, MIN_FP16_SCALE).astype(np.float16).astype(np.float32)
            node.replace_input_with(1, GraphBuilder(model, node).add_constant(np.asarray(rounded)))


def _find_fp32_groups(model: ir.Model, fp32_names: Collection[str]) -> set[str]:
    """Return `fp32_names`, the Q/DQ nodes with subnormal scales, and the nodes that share a Q/DQ pair with either.

    A Cast between a pair and its consumer would stop TensorRT from running that layer in INT8, and one between
    a convolution and its quantized residual addition would stop their fusion.
    """
    residuals = [node for node in find_nodes(model, "Add") if any(get_producer(v, *QDQ_OP_TYPES) for v in node.inputs)]
    pending = [node for node in model.graph if node.name in fp32_names]
    pending += [node for node in find_nodes(model, *QDQ_OP_TYPES) if _get_scale(node).min() < MIN_FP16_SCALE]
    visited: set[ir.Node] = set()
    while pending:
        if (node := pending.pop()) not in visited:
            visited.add(node)
            pending += [source for source in node.predecessors() if source.op_type in QDQ_OP_TYPES]
            pending += node.successors() if node.op_type in QDQ_OP_TYPES else ()
            pending += node.predecessors() if node in residuals else (n for n in node.successors() if n in residuals)
    return {str(node.name) for node in visited}


def _round_weights(model: ir.Model, fp32_names: Collection[str]) -> None:
    """Replace weights by multiples of their scale, so that a cast to FP16 cannot change their integers."""
    for node in find_nodes(model, "QuantizeLinear"):
        if (weights := get_constant_input(node, 0)) is not None and node.name not in fp32_names:
            axis = get_attribute(node, "axis", 1) % weights.ndim
            scale = _get_scale(node).reshape([-1 if index == axis else 1 for index in range(weights.ndim)])
            node.replace_input_with(
                0, GraphBuilder(model, node).add_constant(np.rint(weights / scale).clip(-128, 127) * scale)
            )


def convert_to_typed_fp16(model: ir.Model, fp32_names: Collection[str]) -> ir.Model:
    """Convert all nodes but `fp32_names` to FP16 in place, and return `model`. Inputs and outputs keep their types."""
    fp32_names = _find_fp32_groups(model, fp32_names)
    _round_weights(model, fp32_names)
    half, single = ir.DataType.FLOAT16, ir.DataType.FLOAT
    types = {value: value.dtype for node in model.graph for value in (*node.inputs, *node.outputs) if value is not None}
    casts: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}

    def cast_value(value: ir.Value, target_dtype: ir.DataType, builder: GraphBuilder) -> ir.Value:
        if types[value] not in (half, single) or types[value] == target_dtype:
            return value
        if (value, target_dtype) not in casts:
            array = get_constant_array(value)
            casts[value, target_dtype] = (
                builder.add_node("Cast", value, to=target_dtype)
                if array is None
                else builder.add_constant(array.astype(np.float16))
            )
        return casts[value, target_dtype]

    for node in list(model.graph):
        if node.op_type in ("Cast", "ConstantOfShape"):
            continue
        target_dtype, builder = single if node.name in fp32_names else half, GraphBuilder(model, node)
        operands = node.inputs[:1] if node.op_type == "Resize" else node.inputs  # Its scales are always FP32.
        for index, value in enumerate(operands):
            if value is not None:
                node.replace_input_with(index, cast_value(value, target_dtype, builder))
        for value in node.outputs:
            if types[value] == single:
                types[value] = target_dtype
                value.type = ir.TensorType(target_dtype)
    for index, value in enumerate(model.graph.outputs):
        if types[value] == half:
            model.graph.outputs[index] = restored = cast_value(value, single, GraphBuilder(model, "output"))
            restored.name, value.name = value.name, f"{value.name}_fp16"
            restored.type, restored.shape = ir.TensorType(single), value.shape
    model.opset_imports[""], model.ir_version = TYPED_OPSET, 9
    return canonicalize_graph(model)
