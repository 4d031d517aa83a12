"""Parameters and multiply-accumulates of an ONNX graph."""

import math

import onnx_ir as ir

from siamedge.export.graph.queries import (
    count_elements,
    find_dependent_values,
    find_search_dependent_values,
    get_attribute,
    get_constant_array,
    get_static_shape,
)
from siamedge.runtime.bundle.manifest import OpCounts

PRODUCT_OP_TYPES = ("Conv", "ConvTranspose", "MatMul", "Gemm")


def count_node_macs(node: ir.Node) -> int:
    """Return the multiply-accumulates of a convolution or matrix product, and 0 for any other node."""
    if node.op_type == "Conv":
        return count_elements(node.outputs[0]) * math.prod(get_static_shape(node.inputs[1])[1:])
    if node.op_type == "ConvTranspose":
        return count_elements(node.inputs[0]) * math.prod(get_static_shape(node.inputs[1])[1:])
    if node.op_type in ("MatMul", "Gemm"):
        return (
            count_elements(node.outputs[0])
            * get_static_shape(node.inputs[0])[0 if get_attribute(node, "transA") else -1]
        )
    return 0


def classify_products(model: ir.Model) -> dict[ir.Node, str]:
    """Classify each convolution and matrix product.

    Returns:
        For each node, "layer" if an operand is constant, "correlation" if exactly one operand depends on the search
        crop, and otherwise "attention".
    """
    input_dependent_values, search_values = (
        find_dependent_values(model.graph.inputs),
        find_search_dependent_values(model),
    )
    kinds = {}
    for node in model.graph:
        if node.op_type in PRODUCT_OP_TYPES:
            operands = node.inputs[:2]
            is_correlation = sum(operand in search_values for operand in operands) == 1
            is_layer = not all(operand in input_dependent_values for operand in operands)
            kinds[node] = "layer" if is_layer else "correlation" if is_correlation else "attention"
    return kinds


def count_operations(model: ir.Model) -> OpCounts:
    """Return the parameter and multiply-accumulate counts. Folded normalization layers have no parameters."""
    macs = {"layer": 0, "correlation": 0, "attention": 0}
    for node, kind in classify_products(model).items():
        macs[kind] += count_node_macs(node)
    arrays = (get_constant_array(value) for value in model.graph.initializers.values())
    parameters = sum(array.size for array in arrays if array is not None and array.dtype.kind == "f" and array.ndim)
    return OpCounts(parameters=parameters, **{f"{kind}_macs": total for kind, total in macs.items()})
