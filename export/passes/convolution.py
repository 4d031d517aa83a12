"""A typed view of a 2-D Conv node, shared by the passes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from siamedge.export.graph.builder import GraphBuilder
from siamedge.export.graph.queries import find_nodes, get_attribute, get_constant_input, get_input, get_static_shape


@dataclass(frozen=True)
class ConvNode:
    """A 2-D Conv node. Create it with `match` or `match_constant`."""

    node: ir.Node

    @staticmethod
    def match(node: ir.Node | None) -> "ConvNode | None":
        """Return a view of `node` if it is a 2-D Conv with explicit padding and a constant or absent bias."""
        if node is None or node.op_type != "Conv" or get_attribute(node, "auto_pad", "NOTSET") != "NOTSET":
            return None
        has_bias = len(node.inputs) > 2 and node.inputs[2] is not None
        if len(get_static_shape(node.inputs[1])) != 4 or (has_bias and get_constant_input(node, 2) is None):
            return None
        return ConvNode(node)

    @staticmethod
    def match_constant(node: ir.Node | None) -> "ConvNode | None":
        """Return a view of `node` if `match` accepts it and its weights are constant."""
        conv = ConvNode.match(node)
        return conv if conv and conv.has_constant_weights else None

    @property
    def has_constant_weights(self) -> bool:
        return get_constant_input(self.node, 1) is not None

    @property
    def input(self) -> ir.Value:
        return get_input(self.node)

    @property
    def kernel(self) -> ir.Value:
        return get_input(self.node, 1)

    @property
    def output(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def weights(self) -> np.ndarray:
        weights = get_constant_input(self.node, 1)
        assert weights is not None
        return weights

    @property
    def bias(self) -> np.ndarray:
        bias = get_constant_input(self.node, 2)
        return np.zeros(get_static_shape(self.kernel)[0], np.float32) if bias is None else bias

    @property
    def geometry(self) -> dict[str, Any]:
        defaults = {"strides": [1, 1], "pads": [0, 0, 0, 0], "dilations": [1, 1], "group": 1}
        return {name: get_attribute(self.node, name, default) for name, default in defaults.items()}

    @property
    def is_dense(self) -> bool:
        return bool(self.geometry["group"] == 1)

    @property
    def is_plain(self) -> bool:
        """Whether the convolution has no stride, padding, dilation or groups."""
        return self.geometry == {"strides": [1, 1], "pads": [0, 0, 0, 0], "dilations": [1, 1], "group": 1}

    @property
    def is_pointwise(self) -> bool:
        return self.is_plain and get_static_shape(self.kernel)[2:] == (1, 1)

    def add_copy(
        self, builder: GraphBuilder, x: ir.Value, weights: np.ndarray, bias: np.ndarray, **overrides: Any
    ) -> ir.Value:
        """Add a Conv of `x` with `weights`, `bias` and this node's attributes updated by `overrides`."""
        geometry = self.geometry | overrides | {"kernel_shape": list(weights.shape[2:])}
        return builder.add_node("Conv", x, weights.astype(np.float32), bias.astype(np.float32), **geometry)


def find_constant_convs(model: ir.Model) -> list[ConvNode]:
    """Return the 2-D convolutions with constant weights, in node order."""
    return [conv for node in find_nodes(model, "Conv") if (conv := ConvNode.match_constant(node))]


def find_correlations(model: ir.Model) -> list[ConvNode]:
    """Return the 2-D convolutions with a computed kernel and no bias, in node order."""
    convs = (ConvNode.match(node) for node in find_nodes(model, "Conv"))
    return [conv for conv in convs if conv and not conv.has_constant_weights and not conv.bias.any()]
