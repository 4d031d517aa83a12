"""Passes that replace the operators that some TensorRT versions cannot build without a plugin."""

import numpy as np
import onnx_ir as ir

from siamedge.export.graph.builder import GraphBuilder, make_float32_array, make_int64_array, replace_value_uses
from siamedge.export.graph.queries import (
    find_nodes,
    get_attribute,
    get_attributes,
    get_constant_array,
    get_input,
    get_node_scope,
    get_static_shape,
)
from siamedge.export.passes.base import RewritePass

SAMPLING_SCOPE = ".sampling"


class ReplaceInstanceNormPass(RewritePass):
    """Replaces InstanceNormalization, a cuDNN plugin before TensorRT 10, with LayerNormalization.

    Matches every InstanceNormalization, which is also how PyTorch exports GroupNorm, and skips none.
    """

    def rewrite_first_match(self, model: ir.Model) -> bool:
        for node in find_nodes(model, "InstanceNormalization"):
            dims, builder = get_static_shape(node.inputs[0]), GraphBuilder(model, node)
            length = int(np.prod(dims[2:]))
            rows = builder.reshape(get_input(node), *dims[:2], length)
            identity_affine = (np.ones(length, np.float32), np.zeros(length, np.float32))
            normalized = builder.add_node(
                "LayerNormalization", rows, *identity_affine, axis=-1, epsilon=get_attribute(node, "epsilon", 1e-5)
            )
            for index, op_type, neutral in ((1, "Mul", 1), (2, "Add", 0)):
                if not np.all(get_constant_array(node.inputs[index]) == neutral):
                    normalized = builder.add_node(
                        op_type, normalized, builder.reshape(get_input(node, index), 1, -1, 1)
                    )
            replace_value_uses(node.outputs[0], builder.reshape(normalized, *dims))
            return True
        return False


class ExpandVectorSelectionPass(RewritePass):
    """Gives a leading axis to the input of ArgMax, ArgMin and TopK, for which TensorRT requires two dimensions.

    Matches those operators on a 1-D tensor, and skips other ranks.
    """

    reads_inferred_shapes = True

    def rewrite_first_match(self, model: ir.Model) -> bool:
        for node in find_nodes(model, "ArgMax", "ArgMin", "TopK"):
            if len(get_static_shape(node.inputs[0])) != 1:
                continue
            builder, attributes = GraphBuilder(model, node), get_attributes(node) | {"axis": 1}
            operands = (builder.reshape(get_input(node), 1, -1), *node.inputs[1:])
            rows = builder.add_multi_output_node(node.op_type, *operands, output_count=len(node.outputs), **attributes)
            for output, row in zip(node.outputs, rows, strict=True):
                replace_value_uses(output, builder.add_node("Squeeze", row, make_int64_array(0)))
            return True
        return False


class GridSampleToGatherPass(RewritePass):
    """Replaces GridSample with a weighted sum of four gathered neighbors. Their scope ends in `SAMPLING_SCOPE`.

    Matches 2-D bilinear sampling with zero or border padding.
    Skips other interpolation modes, reflection padding and 3-D sampling.
    """

    def rewrite_first_match(self, model: ir.Model) -> bool:
        for node in find_nodes(model, "GridSample"):
            padding, dims = get_attribute(node, "padding_mode", "zeros"), get_static_shape(node.inputs[0])
            if get_attribute(node, "mode", "bilinear") != "bilinear" or padding == "reflection" or len(dims) != 4:
                continue
            (batch, channels, height, width), builder = dims, GraphBuilder(model, get_node_scope(node) + SAMPLING_SCOPE)
            rows = builder.reshape(builder.transpose(get_input(node), 0, 2, 3, 1), batch * height * width, channels)
            neighbors = []
            for grid, side in zip(
                builder.add_multi_output_node("Split", node.inputs[1], make_int64_array(1, 1), output_count=2, axis=3),
                (width, height),
                strict=True,
            ):
                half_extent = (side - get_attribute(node, "align_corners", 0)) / 2
                position = builder.add_node(
                    "Add",
                    builder.add_node("Mul", grid, make_float32_array(half_extent)),
                    make_float32_array((side - 1) / 2),
                )
                lower_index = builder.add_node("Floor", position)
                pair = []
                for neighbor_index in (lower_index, builder.add_node("Add", lower_index, make_float32_array(1))):
                    clipped_index = builder.add_node(
                        "Clip", neighbor_index, make_float32_array(0), make_float32_array(side - 1)
                    )
                    weight = builder.add_node(
                        "Sub",
                        make_float32_array(1),
                        builder.add_node("Abs", builder.add_node("Sub", position, neighbor_index)),
                    )
                    if padding == "zeros":
                        overshoot = builder.add_node("Abs", builder.add_node("Sub", neighbor_index, clipped_index))
                        weight = builder.add_node("Relu", builder.add_node("Sub", weight, overshoot))
                    pair.append((clipped_index, weight))
                neighbors.append(pair)
            batch_offsets = make_float32_array(np.arange(batch) * height * width).reshape(-1, 1, 1, 1)
            total = None
            for y, y_weight in neighbors[1]:
                for x, x_weight in neighbors[0]:
                    index = builder.add_node(
                        "Add",
                        builder.add_node("Add", builder.add_node("Mul", y, make_float32_array(width)), x),
                        batch_offsets,
                    )
                    index = builder.reshape(
                        builder.add_node("Cast", index, to=ir.DataType.INT32), *get_static_shape(node.inputs[1])[:3]
                    )
                    term = builder.add_node(
                        "Mul",
                        builder.add_node("Gather", rows, index, axis=0),
                        builder.add_node("Mul", x_weight, y_weight),
                    )
                    total = term if total is None else builder.add_node("Add", total, term)
            assert total is not None
            replace_value_uses(node.outputs[0], builder.transpose(total, 0, 3, 1, 2))
            return True
        return False


def lower_for_tensorrt(model: ir.Model) -> ir.Model:
    """Replace the operators of the canonical graph `model` that TensorRT cannot build, in place, and return it."""
    return ExpandVectorSelectionPass()(ReplaceInstanceNormPass()(model).model).model
