"""Dropping tokens before a transformer's last layers instead of after them."""

import onnx_ir as ir

from siamedge.export.graph.axes import InputAxes, find_input_axes
from siamedge.export.graph.builder import GraphBuilder, replace_value_uses
from siamedge.export.graph.queries import (
    find_nodes,
    get_attributes,
    get_constant_array,
    get_constant_input,
    get_input,
    get_static_shape,
)
from siamedge.export.passes.base import RewritePass


class HoistTokenSlicePass(RewritePass):
    """Moves a Slice of tokens before the layers that treat each token alone.

    A one-stream tracker's head reads only the search tokens, so its last block needs no queries, projection or MLP
    for the template's.

    Matches a Slice of one axis with a step of 1, after elementwise operators, normalizations and Softmax of the last
    axis, transposes, reshapes that keep the axis, and at least one MatMul whose rows are the tokens.
    Skips every node whose whole output something else reads.
    """

    reads_inferred_shapes = True

    def rewrite_first_match(self, model: ir.Model) -> bool:
        for node in find_nodes(model, "Slice"):
            bounds = [get_constant_input(node, index) for index in range(1, len(node.inputs))]
            values = [array.item() for array in bounds if array is not None and array.size == 1]
            if len(values) != len(bounds) or len(values) < 3 or values[3:] not in ([], [1]):
                continue
            dims, axis = get_static_shape(node.inputs[0]), values[2]
            tokens = range(dims[axis])[values[0] : values[1]]
            region = _find_region(model, node, axis % len(dims)) if 1 < len(tokens) < dims[axis] else {}
            if any(member.op_type == "MatMul" for member in region):
                _rebuild_region(model, region, node, tokens)
                return True
        return False


def _find_region(model: ir.Model, slice_node: ir.Node, axis: int) -> dict[ir.Node, tuple[int, InputAxes]]:
    """Return the nodes whose output is read only at the sliced tokens, last first, with their token axes."""
    region = {slice_node: (axis, {0: axis})}
    for node in reversed(model.graph):
        axes = {region[use.node][1].get(use.idx) if use.node in region else None for use in node.outputs[0].uses()}
        if node is slice_node or len(node.outputs) > 1 or node.outputs[0].is_graph_output() or len(axes) != 1:
            continue
        if (output_axis := axes.pop()) is not None and (input_axes := find_input_axes(node, output_axis)):
            region[node] = (output_axis, input_axes)
    del region[slice_node]
    return region


def _rebuild_region(
    model: ir.Model, region: dict[ir.Node, tuple[int, InputAxes]], slice_node: ir.Node, tokens: range
) -> None:
    sliced: dict[tuple[ir.Value, int], ir.Value] = {}
    for node, (output_axis, input_axes) in reversed(region.items()):
        builder, operands = GraphBuilder(model, node), list(node.inputs)
        for index, axis in input_axes.items():
            value = get_input(node, index)
            if (value, axis) not in sliced:
                array = get_constant_array(value)
                sliced[value, axis] = (
                    builder.slice(value, axis, tokens.start, tokens.stop)
                    if array is None
                    else builder.add_constant(array.take(tokens, axis))
                )
            operands[index] = sliced[value, axis]
        if node.op_type == "Reshape":
            dims = list(get_static_shape(node.outputs[0]))
            dims[output_axis] = len(tokens)
            output = builder.reshape(sliced[get_input(node), input_axes[0]], *dims)
        else:
            output = builder.add_node(node.op_type, *operands, **get_attributes(node))
        sliced[node.outputs[0], output_axis] = output
    replace_value_uses(slice_node.outputs[0], output)
