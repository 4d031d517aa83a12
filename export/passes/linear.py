"""Passes that merge linear layers with adjacent nodes."""

import numpy as np
import onnx_ir as ir

from siamedge.export.graph.builder import GraphBuilder, replace_value_uses
from siamedge.export.graph.queries import (
    find_nodes,
    get_attribute,
    get_constant_array,
    get_constant_input,
    get_input,
    get_only_consumer,
    get_producer,
    get_static_shape,
)
from siamedge.export.passes.base import RewritePass
from siamedge.export.passes.convolution import ConvNode, find_constant_convs


class FoldChannelOrderPass(RewritePass):
    """Folds a channel permutation, such as BGR to RGB, into the weights of the next convolution.

    Matches a Gather that permutes axis 1 of a 4-D tensor and has one consumer. It moves the Gather past Add, Sub, Mul
    and Div by a constant, until it reaches a Conv with constant weights.
    Skips grouped convolutions, and a Gather that is the consumer's second input.
    """

    reads_inferred_shapes = True

    def rewrite_first_match(self, model: ir.Model) -> bool:
        for gather in find_nodes(model, "Gather"):
            order, source = get_constant_input(gather, 1), get_input(gather)
            if get_attribute(gather, "axis") != 1 or order is None or len(get_static_shape(source)) != 4:
                continue
            if order.ndim != 1 or sorted(order) != list(range(get_static_shape(source)[1])):
                continue
            consumer = get_only_consumer(gather.outputs[0], "Conv", "Add", "Sub", "Mul", "Div")
            if consumer is None or consumer.inputs[0] is not gather.outputs[0]:
                continue
            builder, inverse = GraphBuilder(model, consumer), np.argsort(order)
            if (conv := ConvNode.match_constant(consumer)) and conv.is_dense:
                replace_value_uses(conv.output, conv.add_copy(builder, source, conv.weights[:, inverse], conv.bias))
                return True
            operand = get_constant_input(consumer, 1)
            if consumer.op_type != "Conv" and operand is not None and operand.ndim <= 4:
                operand = operand.reshape((1,) * (4 - operand.ndim) + operand.shape)
                moved = builder.add_node(
                    consumer.op_type, source, operand[:, inverse] if operand.shape[1] > 1 else operand
                )
                replace_value_uses(consumer.outputs[0], builder.add_node("Gather", moved, order, axis=1))
                return True
        return False


class ReplacePointwiseConvTransposePass(RewritePass):
    """Replaces a 1×1 ConvTranspose with a Conv, which every engine quantizes and fuses well.

    Matches a ConvTranspose with constant 1×1 weights.
    Skips one that has groups or padding, or that changes the spatial size.
    """

    def rewrite_first_match(self, model: ir.Model) -> bool:
        for node in find_nodes(model, "ConvTranspose"):
            weights = get_constant_input(node, 1)
            keeps_size = get_static_shape(node.inputs[0])[2:] == get_static_shape(node.outputs[0])[2:] and not any(
                get_attribute(node, "pads", [])
            )
            if (
                weights is not None
                and weights.shape[2:] == (1, 1)
                and get_attribute(node, "group", 1) == 1
                and keeps_size
            ):
                builder = GraphBuilder(model, node)
                conv = builder.add_node(
                    "Conv", node.inputs[0], weights.swapaxes(0, 1), *node.inputs[2:], kernel_shape=[1, 1]
                )
                replace_value_uses(node.outputs[0], conv)
                return True
        return False


class MergePointwiseConvsPass(RewritePass):
    """Merges two consecutive 1×1 convolutions into one.

    Matches a 1×1 Conv whose only consumer is another, directly or through a channel Concat.
    Skips strides, padding and groups, and pairs whose merged form needs more multiply-accumulates.
    """

    def rewrite_first_match(self, model: ir.Model) -> bool:
        for second in find_constant_convs(model):
            if not second.is_pointwise:
                continue
            concat = get_producer(second.input, "Concat")
            if concat and (get_attribute(concat, "axis") != 1 or not get_only_consumer(second.input, "Conv")):
                continue
            parts = [get_input(concat, index) for index in range(len(concat.inputs))] if concat else [second.input]
            columns = np.split(
                second.weights[:, :, 0, 0], np.cumsum([get_static_shape(part)[1] for part in parts])[:-1], axis=1
            )
            for index, part in enumerate(parts):
                first = ConvNode.match_constant(part.producer())
                if not (first and first.is_pointwise and len(part.uses()) == 1 and not part.is_graph_output()):
                    continue
                merged = columns[index].astype(np.float64) @ first.weights[:, :, 0, 0]
                if merged.size > columns[index].size + first.weights.size:
                    continue
                bias = second.bias + columns[index] @ first.bias
                parts[index], columns[index] = first.input, merged
                builder = GraphBuilder(model, second.node)
                x = builder.add_node("Concat", *parts, axis=1) if concat else parts[0]
                if concat:  # The next match may read this shape before shape inference runs.
                    batch_size, _, *spatial_size = get_static_shape(second.input)
                    x.shape = ir.Shape((batch_size, sum(block.shape[1] for block in columns), *spatial_size))
                    x.type = second.input.type
                replace_value_uses(
                    second.output, second.add_copy(builder, x, np.hstack(columns)[:, :, None, None], bias)
                )
                return True
        return False


class NarrowLastResidualPass(RewritePass):
    """Distributes a channel-reducing 1×1 convolution over the residual sum `x + Linear(h)` that precedes it.

    Matches MatMul, Add, Add, Transpose, Reshape and Conv, as at the end of a transformer whose tokens are reshaped to
    a feature map. The convolution is applied to `x` and folded into the Linear's weights.
    Skips a Conv that does not reduce the channel count, and intermediate values that have other consumers.
    """

    reads_inferred_shapes = True

    def rewrite_first_match(self, model: ir.Model) -> bool:
        for conv in find_constant_convs(model):
            unflatten = get_producer(conv.input, "Reshape")
            transpose = get_producer(unflatten.inputs[0], "Transpose") if unflatten else None
            if not (conv.is_pointwise and unflatten and transpose and get_attribute(transpose, "perm") == [0, 2, 1]):
                continue
            if get_static_shape(transpose.outputs[0])[:2] != get_static_shape(conv.input)[:2]:
                continue
            residual = get_producer(transpose.inputs[0], "Add")
            biased = get_producer(residual.inputs[1], "Add") if residual else None
            product = get_producer(biased.inputs[0], "MatMul") if biased else None
            if not (residual and biased and product):
                continue
            weights, bias, projection = (
                get_constant_array(product.inputs[1]),
                get_constant_array(biased.inputs[1]),
                conv.weights[:, :, 0, 0].T,
            )
            has_single_uses = all(
                len(node.outputs[0].uses()) == 1 for node in (unflatten, transpose, residual, biased, product)
            )
            if weights is None or bias is None or not has_single_uses or projection.shape[1] >= projection.shape[0]:
                continue
            if weights.ndim != 2 or bias.shape != projection.shape[:1]:
                continue
            linear_builder, conv_builder = GraphBuilder(model, product), GraphBuilder(model, conv.node)
            update = linear_builder.add_node(
                "Add", linear_builder.add_node("MatMul", product.inputs[0], weights @ projection), bias @ projection
            )
            shortcut = conv_builder.add_node(
                "Add", conv_builder.add_node("MatMul", residual.inputs[0], projection), conv.bias
            )
            replace_value_uses(
                conv.output,
                conv_builder.reshape(
                    conv_builder.transpose(conv_builder.add_node("Add", shortcut, update), 0, 2, 1),
                    *get_static_shape(conv.output),
                ),
            )
            return True
        return False
