"""Adding nodes to an ONNX graph, replacing values, and restoring its canonical form."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from siamedge.export.graph.queries import get_node_scope


class GraphBuilder:
    """Appends nodes to a graph. Call `canonicalize_graph` afterwards, to sort them and infer their shapes.

    Args:
        model: The model to modify.
        origin: The scope of the new nodes' names, or a node whose scope they take. Profiles report layers by scope.
    """

    def __init__(self, model: ir.Model, origin: ir.Node | str) -> None:
        self._graph = model.graph
        self._scope = origin if isinstance(origin, str) else get_node_scope(origin)

    def add_node(self, op_type: str, *inputs: ir.Value | np.ndarray | None, **attributes: Any) -> ir.Value:
        """Add a node with one output, and return that output. Array inputs become initializers."""
        return self.add_multi_output_node(op_type, *inputs, output_count=1, **attributes)[0]

    def add_multi_output_node(
        self, op_type: str, *inputs: ir.Value | np.ndarray | None, output_count: int, **attributes: Any
    ) -> list[ir.Value]:
        """Add a node as `add_node` does, and return its `output_count` outputs."""
        operands = [self.add_constant(item) if isinstance(item, np.ndarray) else item for item in inputs]
        node = ir.node(op_type, operands, attributes, num_outputs=output_count, name=f"{self._scope}/{op_type}")
        self._graph.append(node)
        return list(node.outputs)

    def add_constant(self, array: np.ndarray) -> ir.Value:
        """Add `array` as an initializer with a unique name."""
        name = f"constant_{len(self._graph.initializers)}"
        while name in self._graph.initializers:
            name += "_"
        tensor = ir.tensor(np.asarray(array, order="C"), name=name)
        value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape), const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def reshape(self, value: ir.Value, *dims: int) -> ir.Value:
        """Add a Reshape of `value` to `dims`."""
        return self.add_node("Reshape", value, make_int64_array(*dims))

    def transpose(self, value: ir.Value, *order: int) -> ir.Value:
        """Add a Transpose of `value` with the permutation `order`."""
        return self.add_node("Transpose", value, perm=list(order))

    def slice(self, value: ir.Value, axis: int, start: int, stop: int, step: int = 1) -> ir.Value:
        """Add a Slice of `value` along `axis`."""
        return self.add_node(
            "Slice",
            value,
            make_int64_array(start),
            make_int64_array(stop),
            make_int64_array(axis),
            make_int64_array(step),
        )


def make_int64_array(*values: int) -> np.ndarray:
    """Return `values` as a 1-D int64 array."""
    return np.array(values, np.int64)


def make_float32_array(value: Any) -> np.ndarray:
    """Return `value` as a float32 array."""
    return np.array(value, np.float32)


def replace_value_uses(old_value: ir.Value, new_value: ir.Value) -> None:
    """Redirect all uses of `old_value`, including graph outputs, to `new_value`, which takes its shape and type."""
    new_value.shape, new_value.type = old_value.shape, old_value.type
    if old_value.is_graph_output():
        new_value.name, old_value.name = old_value.name, f"{old_value.name}_replaced"
    old_value.replace_all_uses_with(new_value, replace_graph_outputs=True)


def sort_and_prune_graph(model: ir.Model) -> None:
    """Sort the nodes topologically, and remove unused nodes and initializers."""
    model.graph.sort()
    passes.RemoveUnusedNodesPass()(model)


def canonicalize_graph(model: ir.Model) -> ir.Model:
    """Sort and prune the graph in place, give each node a unique `scope/op_type` name, and infer shapes."""
    sort_and_prune_graph(model)
    graph = model.graph
    interface_values = {*graph.inputs, *graph.outputs}
    used_names = {value.name for value in interface_values} | set(graph.initializers)
    for node in graph:
        name = base = f"{get_node_scope(node)}/{node.op_type}"
        suffix = 0
        while name in used_names or f"{name}:0" in used_names:
            suffix += 1
            name = f"{base}_{suffix}"
        used_names.add(name)
        node.name = name
        for index, value in enumerate(node.outputs):
            if value not in interface_values:
                value.name = f"{name}:{index}"
    passes.ShapeInferencePass(check_type=True, strict_mode=True, data_prop=True)(model)
    return model
