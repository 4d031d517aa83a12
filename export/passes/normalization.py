"""Folding the input normalization into the first layer."""

import numpy as np
import onnx_ir as ir

from siamedge.export.graph.builder import GraphBuilder, make_float32_array, replace_value_uses
from siamedge.export.graph.queries import get_constant_input, get_input, get_producer, get_static_shape
from siamedge.export.passes.base import RewritePass
from siamedge.export.passes.convolution import find_constant_convs


class FoldInputNormalizationPass(RewritePass):
    """Folds the gain and the offset that normalize a crop into the first convolution's weights and bias.

    Matches Add, Sub, Mul and Div by a scalar or a per-channel constant, between a crop's conversion to float and a
    Conv with constant weights. If the Conv pads, its zeros stand for normalized pixels, so one Add remains.
    Skips grouped convolutions, and a gain of zero.
    """

    def rewrite_first_match(self, model: ir.Model) -> bool:
        for conv in find_constant_convs(model):
            pixels, gain, offset, op_types = _trace_affine_chain(conv.input)
            keeps_offset = any(conv.geometry["pads"]) and offset.any()
            if op_types in ([], ["Add"] if keeps_offset else []) or not (
                conv.is_dense and gain.all() and _is_pixels(pixels)
            ):
                continue
            builder, weights = GraphBuilder(model, conv.node), conv.weights.astype(np.float64)
            if keeps_offset:
                pixels = GraphBuilder(model, "input").add_node("Add", pixels, make_float32_array(offset / gain))
                pixels.shape, pixels.type = conv.input.shape, conv.input.type
            bias = conv.bias if keeps_offset else conv.bias + (weights * offset).sum((1, 2, 3))
            replace_value_uses(conv.output, conv.add_copy(builder, pixels, weights * gain, bias))
            return True
        return False


def _trace_affine_chain(value: ir.Value) -> tuple[ir.Value, np.ndarray, np.ndarray, list[str]]:
    """Return `source`, `gain` and `offset` such that `value` is `source * gain + offset`, and the nodes' types."""
    gain, offset, op_types = np.ones((1, 1, 1, 1)), np.zeros((1, 1, 1, 1)), list[str]()
    while (node := get_producer(value, "Add", "Sub", "Mul", "Div")) is not None:
        index = 0 if node.op_type in ("Add", "Mul") and get_constant_input(node, 0) is not None else 1
        constant, source = get_constant_input(node, index), get_input(node, 1 - index)
        if constant is None or set(constant.shape[-2:]) - {1} or get_static_shape(source) != get_static_shape(value):
            break
        if node.op_type in ("Mul", "Div"):
            gain = gain * constant if node.op_type == "Mul" else gain / constant
        else:
            offset = offset + gain * (constant if node.op_type == "Add" else -constant)
        value, op_types = source, [*op_types, node.op_type]
    return value, gain, offset, op_types


def _is_pixels(value: ir.Value) -> bool:
    while (node := get_producer(value, "Cast", "Transpose", "Gather")) is not None:
        value = get_input(node)
    return value.is_graph_input()
