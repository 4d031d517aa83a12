"""Writing linear layers and Winograd's products as 1×1 convolutions, for OpenVINO's INT8 kernels.

Without VNNI, OpenVINO's INT8 matrix product is slower than its FP32 one, but its INT8 convolution is faster.
"""

from collections.abc import Collection

import onnx_ir as ir
from onnx_ir.passes import common as passes

from siamedge.export.graph.builder import GraphBuilder, replace_value_uses, sort_and_prune_graph
from siamedge.export.graph.queries import (
    ELEMENTWISE_OP_TYPES,
    get_attributes,
    get_constant_array,
    get_constant_input,
    get_input,
    get_only_consumer,
    get_static_shape,
)


def convert_linear_layers(model: ir.Model, layer_names: Collection[str]) -> None:
    """Replace in place each MatMul in `layer_names`, with its bias, by a Conv of the same name.

    The tokens become a map of one row with its channels last in memory, so the transposes move no data. Activations
    follow it there, since they fuse only in that layout. No node is renamed, and so the result is not canonical.
    """
    maps: dict[ir.Value | None, ir.Value] = {}
    for node in list(model.graph):
        builder, output, weights = GraphBuilder(model, node), node.outputs[0], get_constant_input(node, 1)
        if node.op_type == "MatMul" and node.name in layer_names and weights is not None and weights.ndim == 2:
            tokens = get_input(node)
            x = maps.get(tokens) or builder.transpose(builder.reshape(tokens, 1, 1, -1, len(weights)), 0, 3, 1, 2)
            operands = [weights.T[:, :, None, None]]
            if add := get_only_consumer(output, "Add"):
                bias = get_constant_input(add, 1 - add.inputs.index(output))
                if bias is not None and bias.shape == weights.shape[1:]:
                    operands, output = [*operands, bias], add.outputs[0]
            result = builder.add_node("Conv", x, *operands, kernel_shape=[1, 1])
            model.graph[-1].name, node.name = node.name, None
        elif node.op_type in ELEMENTWISE_OP_TYPES and _has_map_inputs(node, maps):
            result = builder.add_node(node.op_type, *(maps.get(v, v) for v in node.inputs), **get_attributes(node))
        else:
            continue
        restored = builder.reshape(builder.transpose(result, 0, 2, 3, 1), *get_static_shape(output))
        replace_value_uses(output, restored)
        maps[restored] = result
    sort_and_prune_graph(model)
    for index, node in enumerate(model.graph):
        if node.outputs[0].shape is None or node.outputs[0] in maps:
            node.name = node.name if node.op_type == "Conv" else f"{node.name}_linear{index}"
    passes.NameFixPass()(model)


def _has_map_inputs(node: ir.Node, maps: Collection[ir.Value | None]) -> bool:
    """Return whether each input of `node` is a scalar constant, or is in `maps` with the shape of the output."""
    tensors = [v for v in node.inputs if v is not None and ((array := get_constant_array(v)) is None or array.size > 1)]
    return bool(tensors) and all(value in maps and value.shape == node.outputs[0].shape for value in tensors)
