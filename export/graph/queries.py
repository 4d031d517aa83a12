"""Read-only queries on ONNX graphs with static shapes."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from siamedge.runtime.bundle.manifest import SEARCH_CROP
from siamedge.runtime.errors import ExportError

ELEMENTWISE_OP_TYPES = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Exp", "Erf", "Tanh", "Identity"),
    *("Sigmoid", "HardSigmoid", "Relu", "LeakyRelu", "PRelu", "HardSwish", "Clip"),
)


def get_static_shape(value: ir.Value | None) -> tuple[int, ...]:
    """Return the shape of `value`.

    Raises:
        ExportError: If the shape is unknown or dynamic.
    """
    if value is None or value.shape is None or not value.shape.is_static():
        name = value.name if value is not None else "an operand"
        raise ExportError(f"The shape of {name} depends on the pixel values, but engines require static shapes.")
    return value.shape.numpy()


def count_elements(value: ir.Value | None) -> int:
    """Return the number of elements in `value`, which must have a static shape."""
    return math.prod(get_static_shape(value))


def get_input(node: ir.Node, index: int = 0) -> ir.Value:
    """Return the input of `node` at `index`, which must be present."""
    value = node.inputs[index]
    assert value is not None
    return value


def get_constant_array(value: ir.Value | None) -> np.ndarray | None:
    """Return the data of `value`, or None if it is not a constant."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def get_constant_input(node: ir.Node, index: int) -> np.ndarray | None:
    """Return the data of the input at `index`, or None if it is absent or not a constant."""
    return get_constant_array(node.inputs[index]) if index < len(node.inputs) else None


def get_attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """Return the attribute `name` of `node`, or `default`. Sequences are returned as lists."""
    if name not in node.attributes:
        return default
    value = node.attributes[name].value
    return list(value) if isinstance(value, tuple) else value


def get_attributes(node: ir.Node) -> dict[str, Any]:
    """Return all attributes of `node` by name."""
    return {name: get_attribute(node, name) for name in node.attributes}


def get_producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """Return the node that computes `value` if its type is in `op_types`, or else None."""
    node = value.producer() if value is not None else None
    return node if node is not None and node.op_type in op_types else None


def get_only_consumer(value: ir.Value, *op_types: str) -> ir.Node | None:
    """Return the sole consumer of `value` if its type is in `op_types` and `value` is not a graph output."""
    consumers = value.consumers()
    if len(consumers) == 1 and not value.is_graph_output() and consumers[0].op_type in op_types:
        return consumers[0]
    return None


def find_nodes(model: ir.Model, *op_types: str) -> list[ir.Node]:
    """Return the nodes whose type is in `op_types`, in node order."""
    return [node for node in model.graph if node.op_type in op_types]


def find_dependent_values(sources: Iterable[ir.Value]) -> set[ir.Value]:
    """Return `sources` and every value that depends on one of them."""
    visited = set(sources)
    pending = list(visited)
    while pending:
        unvisited = {value for node in pending.pop().consumers() for value in node.outputs} - visited
        visited |= unvisited
        pending += unvisited
    return visited


def find_search_dependent_values(model: ir.Model) -> set[ir.Value]:
    """Return the values that depend on the search crop."""
    return find_dependent_values(value for value in model.graph.inputs if value.name == SEARCH_CROP)


def find_grid_nodes(model: ir.Model) -> set[ir.Node]:
    """Return the nodes that are used only to compute the grid input of a GridSample."""
    grid_nodes: set[ir.Node] = set()
    if samplers := find_nodes(model, "GridSample"):
        for node in reversed(model.graph):
            uses = [use for value in node.outputs for use in value.uses()]
            if uses and all(use.node in grid_nodes or (use.node in samplers and use.idx == 1) for use in uses):
                grid_nodes.add(node)
    return grid_nodes


def get_node_scope(node: ir.Node) -> str:
    """Return the path of the PyTorch module that `node` was traced from."""
    return (node.name or node.op_type).rpartition("/")[0] or node.name or "model"
