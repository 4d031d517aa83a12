"""What can be compressed in a search graph: its dense layers, and the groups of channels between them."""

import hashlib
import math
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir
from scipy.linalg import block_diag

from siamedge.calibration.compression.autograd import find_nodes_without_gradient
from siamedge.export.graph.axes import InputAxes, find_input_axes
from siamedge.export.graph.builder import GraphBuilder
from siamedge.export.graph.queries import (
    count_elements,
    find_grid_nodes,
    get_attribute,
    get_constant_array,
    get_constant_input,
    get_input,
    get_only_consumer,
    get_static_shape,
)
from siamedge.export.passes.convolution import ConvNode
from siamedge.runtime.files import compute_digest

# A convolution with up to this many groups is treated as a dense one with a block-diagonal kernel.
MAX_GROUP_COUNT = 4
# The statistics of pruning cost the square of the width at each consumer. Wider layers are only factorized.
MAX_PRUNED_WIDTH = 1024


@dataclass(frozen=True, eq=False)
class DenseLayer:
    """A Conv, or a MatMul or Gemm with its bias. `weights` has the shape (outputs, inputs, rows, columns).

    `name` is derived from the weights, so it identifies the layer in the template graph and at every crop size.
    """

    name: str
    node: ir.Node
    output: ir.Value
    weights: np.ndarray
    bias: np.ndarray
    conv: ConvNode | None = None

    @property
    def input(self) -> ir.Value:
        return get_input(self.node)

    @property
    def channel_axis(self) -> int:
        return 1 if self.conv else len(get_static_shape(self.output)) - 1

    @property
    def tap_count(self) -> int:
        return math.prod(self.weights.shape[2:])

    @property
    def is_padded(self) -> bool:
        return bool(self.conv and any(self.conv.geometry["pads"]))

    def add_copy(self, builder: GraphBuilder, x: ir.Value, weights: np.ndarray, bias: np.ndarray) -> ir.Value:
        """Add this layer with other `weights` and `bias`."""
        if self.conv:
            return self.conv.add_copy(builder, x, weights, bias, group=1)
        return self.add_pointwise(builder, x, weights[:, :, 0, 0], bias)

    def add_pointwise(self, builder: GraphBuilder, x: ir.Value, matrix: np.ndarray, bias: np.ndarray) -> ir.Value:
        """Add a layer of the same kind that computes `matrix @ x + bias` at each position."""
        matrix, bias = matrix.astype(np.float32), bias.astype(np.float32)
        if self.conv:
            return builder.add_node("Conv", x, matrix[:, :, None, None], bias, kernel_shape=[1, 1])
        return builder.add_node("Add", builder.add_node("MatMul", x, matrix.T), bias)


@dataclass(eq=False)
class ChannelGroup:
    """Channels that can only be removed together: from the layers that write them to the layers that read them."""

    width: int
    producers: list[DenseLayer] = field(default_factory=list)
    consumers: list[DenseLayer] = field(default_factory=list)
    nodes: dict[ir.Node, tuple[int, InputAxes]] = field(default_factory=dict)
    """The nodes in between, which treat each channel alone, with the channel axes of their output and inputs."""

    @property
    def name(self) -> str:
        """Equal in another graph only if the same layers write and read the channels there."""
        return compute_digest(*(sorted(layer.name for layer in layers) for layers in (self.producers, self.consumers)))


def find_dense_layers(model: ir.Model) -> list[DenseLayer]:
    """Return the layers with constant weights whose effect on the outputs has a complete gradient."""
    excluded = find_nodes_without_gradient(model) | find_grid_nodes(model)
    layers, use_counts = [], Counter[str]()
    for node in model.graph:
        if node not in excluded and (layer := _match_layer(node)):
            digest = hashlib.sha256(layer.weights.tobytes() + layer.bias.tobytes()).hexdigest()
            layers.append(replace(layer, name=f"{digest}/{use_counts[digest]}"))
            use_counts[digest] += 1
    return layers


def _match_layer(node: ir.Node) -> DenseLayer | None:
    output, matrix = node.outputs[0], get_constant_input(node, 1)
    if conv := ConvNode.match_constant(node):
        if conv.geometry["group"] > MAX_GROUP_COUNT or _is_depthwise(conv):
            return None
        blocks = (block.reshape(len(block), -1) for block in np.split(conv.weights, conv.geometry["group"]))
        weights = block_diag(*blocks).reshape(len(conv.weights), -1, *conv.weights.shape[2:])
        return DenseLayer("", node, output, weights, conv.bias, conv)
    if node.op_type not in ("MatMul", "Gemm") or matrix is None or matrix.ndim != 2 or get_attribute(node, "transA"):
        return None
    matrix = get_attribute(node, "alpha", 1) * (matrix if get_attribute(node, "transB") else matrix.T)
    bias = np.zeros(len(matrix), np.float32)
    if len(node.inputs) > 2:
        if (addend := get_constant_input(node, 2)) is None or addend.shape != bias.shape:
            return None
        bias = get_attribute(node, "beta", 1) * addend
    elif add := get_only_consumer(output, "Add"):
        addend = get_constant_input(add, 1 - add.inputs.index(output))
        if addend is not None and addend.shape == bias.shape:
            output, bias = add.outputs[0], addend
    return DenseLayer("", node, output, matrix[:, :, None, None], bias)


def _is_depthwise(conv: ConvNode) -> bool:
    return conv.weights.shape[:2] == (conv.geometry["group"], 1) and not conv.is_dense


def find_channel_groups(layers: list[DenseLayer]) -> list[ChannelGroup]:
    """Return the groups that `layers` write and that only `layers` read."""
    groups: list[ChannelGroup] = []
    for layer in layers:
        is_new = not any(layer in group.producers for group in groups)
        if is_new and 1 < len(layer.weights) <= MAX_PRUNED_WIDTH and (group := _trace_group(layer, layers)):
            groups.append(group)
    return groups


def _trace_group(start: DenseLayer, layers: list[DenseLayer]) -> ChannelGroup | None:
    """Follow the channels of `start` in both directions. Return None if any other operator mixes them."""
    by_output, by_node = {layer.output: layer for layer in layers}, {layer.node: layer for layer in layers}
    group, axes, pending = ChannelGroup(len(start.weights)), {start.output: start.channel_axis}, [start.output]

    def add_node(node: ir.Node, axis: int) -> bool:
        group.nodes[node] = (axis, input_axes := _find_channel_axes(node, axis))
        for value, value_axis in [(node.outputs[0], axis), *((get_input(node, i), a) for i, a in input_axes.items())]:
            if get_constant_array(value) is None:
                pending.extend([value] * (value not in axes))
                if axes.setdefault(value, value_axis) != value_axis:
                    return False
        return bool(input_axes)

    while pending:
        value = pending.pop()
        if value.is_graph_output() or (producer := value.producer()) is None:
            return None
        for layer, members in [(by_output.get(value), group.producers)] + [
            (by_node.get(node), group.consumers) for node in value.consumers()
        ]:
            if layer and layer.channel_axis != axes[value]:
                return None
            members.extend([layer] if layer else [])
        if value not in by_output and not add_node(producer, axes[value]):
            return None
        for node, index in value.uses():
            if node not in by_node:
                output_axes = range(len(get_static_shape(node.outputs[0])))
                axis = next((a for a in output_axes if _find_channel_axes(node, a).get(index) == axes[value]), None)
                if axis is None or not add_node(node, axis):
                    return None
    return group


def _find_channel_axes(node: ir.Node, axis: int) -> InputAxes:
    """Extend `find_input_axes` to the operators that treat each channel of a feature map alone."""
    if len(node.outputs) > 1 or count_elements(node.outputs[0]) == 1:
        return {}
    dims, source = get_static_shape(node.outputs[0]), get_static_shape(node.inputs[0])
    if (conv := ConvNode.match_constant(node)) and _is_depthwise(conv) and axis == 1:
        return {index: int(index == 0) for index, value in enumerate(node.inputs) if value is not None}
    if node.op_type in ("MaxPool", "AveragePool", "GlobalAveragePool"):
        return {0: 1} if axis == 1 else {}
    if node.op_type in ("ReduceMean", "ReduceMax") and (reduced := get_constant_input(node, 1)) is not None:
        return {0: axis} if axis < (reduced % len(source)).min() else {}
    if node.op_type == "Gather" and axis == len(dims) - 1:
        return {0: len(source) - 1} if get_attribute(node, "axis", 0) % len(source) < len(source) - 1 else {}
    return find_input_axes(node, axis) if dims[axis] > 1 else {}
