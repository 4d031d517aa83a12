"""Merging parallel branches, since per-node dispatch overhead dominates the latency of a small network."""

import numpy as np
import onnx_ir as ir

from siamedge.export.graph.builder import GraphBuilder, make_int64_array, replace_value_uses
from siamedge.export.graph.queries import (
    find_dependent_values,
    find_search_dependent_values,
    get_attributes,
    get_constant_array,
    get_only_consumer,
    get_static_shape,
)
from siamedge.export.passes.base import RewritePass
from siamedge.export.passes.convolution import ConvNode, find_constant_convs

ACTIVATIONS = ("Relu", "Clip", "HardSwish")
# The added Concat and Split cost about as much as two convolutions.
MIN_CONV_COUNT = 4
# Above this, a convolution's dispatch overhead is negligible.
MAX_MACS = 10_000_000


class MergeParallelTowersPass(RewritePass):
    """Merges two parallel chains of small convolutions into one chain of grouped convolutions.

    Matches two chains of at least `MIN_CONV_COUNT` convolutions, with equal shapes, attributes and activations, that
    depend on the search crop.
    Skips a chain that depends on the other. A chain ends at a value with several consumers, or at a convolution with
    more than `MAX_MACS` multiply-accumulates.
    """

    reads_inferred_shapes = True

    def rewrite_first_match(self, model: ir.Model) -> bool:
        search_values = find_search_dependent_values(model)
        start_nodes = [conv.node for conv in find_constant_convs(model) if conv.input in search_values]
        for index, first in enumerate(start_nodes):
            for second in start_nodes[index + 1 :]:
                pairs = _pair_chains(first, second)
                conv_count = sum(a.op_type == "Conv" for a, _ in pairs)
                if conv_count >= MIN_CONV_COUNT and second.inputs[0] not in find_dependent_values(first.outputs):
                    _merge_chains(model, pairs)
                    return True
        return False


def _pair_chains(a: ir.Node | None, b: ir.Node | None) -> list[tuple[ir.Node, ir.Node]]:
    pairs = []
    while a is not None and b is not None and _can_merge(a, b):
        pairs.append((a, b))
        a, b = (get_only_consumer(node.outputs[0], "Conv", *ACTIVATIONS) for node in (a, b))
    return pairs


def _can_merge(a: ir.Node, b: ir.Node) -> bool:
    if a.op_type != b.op_type or get_static_shape(a.inputs[0]) != get_static_shape(b.inputs[0]):
        return False
    if a.op_type != "Conv":
        a_constants, b_constants = (
            [np.asarray(get_constant_array(value)).tolist() for value in node.inputs[1:]] for node in (a, b)
        )
        has_computed_input = any(value is not None and get_constant_array(value) is None for value in a.inputs[1:])
        return get_attributes(a) == get_attributes(b) and a_constants == b_constants and not has_computed_input
    x, y = ConvNode.match_constant(a), ConvNode.match_constant(b)
    if not (x and y and x.geometry == y.geometry and x.weights.shape == y.weights.shape):
        return False
    return bool(x.weights.size * np.prod(get_static_shape(x.output)[2:]) <= MAX_MACS)


def _merge_chains(model: ir.Model, pairs: list[tuple[ir.Node, ir.Node]]) -> None:
    x = GraphBuilder(model, pairs[0][0]).add_node("Concat", *(node.inputs[0] for node in pairs[0]), axis=1)
    for a, b in pairs:
        builder = GraphBuilder(model, a)
        if a.op_type == "Conv":
            a_conv, b_conv = ConvNode(a), ConvNode(b)
            weights, bias = np.concatenate([a_conv.weights, b_conv.weights]), np.concatenate([a_conv.bias, b_conv.bias])
            x = a_conv.add_copy(builder, x, weights, bias, group=2 * a_conv.geometry["group"])
        else:
            x = builder.add_node(a.op_type, x, *a.inputs[1:], **get_attributes(a))
    width = get_static_shape(pairs[-1][0].outputs[0])[1]
    for node, half in zip(
        pairs[-1],
        builder.add_multi_output_node("Split", x, make_int64_array(width, width), output_count=2, axis=1),
        strict=True,
    ):
        replace_value_uses(node.outputs[0], half)
