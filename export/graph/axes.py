"""Following an axis through the operators that treat each of its elements alone."""

import math

import onnx_ir as ir

from siamedge.export.graph.queries import ELEMENTWISE_OP_TYPES, get_attribute, get_static_shape

InputAxes = dict[int, int]
"""The corresponding axis of each input of a node that has one, by the input's index."""


def find_input_axes(node: ir.Node, axis: int) -> InputAxes:
    """Return the input axes that become output `axis`, or none if `node` may mix the elements along it."""
    dims = get_static_shape(node.outputs[0])
    if node.op_type in ELEMENTWISE_OP_TYPES:
        shapes, from_end = (get_static_shape(v) if v else () for v in node.inputs), len(dims) - axis
        return {i: len(s) - from_end for i, s in enumerate(shapes) if len(s) >= from_end and s[-from_end] == dims[axis]}
    if node.op_type == "Transpose":
        return {0: get_attribute(node, "perm", range(len(dims))[::-1])[axis]}
    if node.op_type in ("Reshape", "Squeeze", "Unsqueeze"):
        source = get_static_shape(node.inputs[0])
        position = (math.prod(dims[:axis]), dims[axis])
        axes = [index for index, size in enumerate(source) if (math.prod(source[:index]), size) == position]
        return {0: axes[0]} if axes else {}
    if node.op_type == "MatMul":
        ranks = [len(get_static_shape(value)) for value in node.inputs]
        return {0: ranks[0] - 2} if axis == len(dims) - 2 and min(ranks) >= 2 else {}
    if node.op_type in ("Softmax", "LayerNormalization"):
        return {0: axis} if get_attribute(node, "axis", -1) % len(dims) > axis else {}
    # The axis has several elements in the output, so it is not among the reduced ones.
    return {0: axis} if node.op_type == "ReduceMean" and get_attribute(node, "keepdims", 1) else {}
