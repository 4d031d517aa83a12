"""Selecting the nodes that must stay in FP32 in an FP16 or INT8 engine."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from siamedge.export.graph.counts import classify_products
from siamedge.export.graph.queries import (
    count_elements,
    find_dependent_values,
    find_grid_nodes,
    find_nodes,
    get_constant_array,
)

# An eighth of the FP16 maximum, as headroom for frames that differ from the calibration data.
FP16_LIMIT = 8192
ALWAYS_FP32 = ("Exp", "GridSample", "LayerNormalization", "ReduceSum", "ReduceL2", "Pow")


def select_fp32_nodes(model: ir.Model, peaks: Mapping[str, float]) -> set[str]:
    """Return the names of the nodes that would overflow or lose accuracy in FP16.

    Args:
        model: A canonical graph.
        peaks: The largest measured magnitude of each tensor, by name. A missing tensor counts as 0.
    """

    def may_overflow(node: ir.Node) -> bool:
        term_count = (
            count_elements(node.inputs[0]) // count_elements(node.outputs[0])
            if node.op_type in ("ReduceMean", "GlobalAveragePool")
            else 1
        )
        magnitudes = [peaks.get(str(value.name), 0) * term_count for value in node.outputs]
        for value in filter(None, node.inputs):
            array = get_constant_array(value)
            is_weight = array is not None and array.dtype == np.float32 and array.size
            magnitudes.append(
                float(np.abs(array).max()) if is_weight and array is not None else peaks.get(str(value.name), 0)
            )
        return max(magnitudes) > FP16_LIMIT

    # Nodes after the last product, such as a correlation's sums, are cheap and determine the score map's maximum.
    product_ancestors: set[ir.Node] = set(classify_products(model))
    for node in reversed(model.graph):
        if product_ancestors.intersection(node.successors()):
            product_ancestors.add(node)
    fp32_dependent_values = find_dependent_values(node.outputs[0] for node in find_nodes(model, *ALWAYS_FP32))
    pinned = {
        node for node in model.graph if node not in product_ancestors and node.outputs[0] in fp32_dependent_values
    }
    pinned |= {node for node in model.graph if node.op_type in ALWAYS_FP32 or may_overflow(node)}
    return {str(node.name) for node in pinned | find_grid_nodes(model)}
