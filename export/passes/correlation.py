"""Passes on correlations. They run before the split, which moves the kernel's nodes into the template graph."""

import math

import onnx_ir as ir

from siamedge.export.graph.builder import GraphBuilder, make_int64_array, replace_value_uses
from siamedge.export.graph.counts import count_node_macs
from siamedge.export.graph.queries import (
    count_elements,
    find_nodes,
    find_search_dependent_values,
    get_input,
    get_only_consumer,
    get_producer,
    get_static_shape,
)
from siamedge.export.passes.base import RewritePass
from siamedge.export.passes.convolution import ConvNode, find_correlations

# Engines compute 16 output channels per vector operation, so a convolution with few channels leaves most lanes idle.
MAX_KERNEL_COUNT = 4


class PixelCorrelationToConvPass(RewritePass):
    """Replaces a pixel-wise correlation with a 1×1 convolution, which keeps the engine's memory layout.

    Matches Reshape(MatMul(template features, Reshape(search features))) that restores the spatial size.
    Skips a batch size above 1, and a left operand that depends on the search crop.
    """

    def rewrite_first_match(self, model: ir.Model) -> bool:
        search_values = find_search_dependent_values(model)
        for product in find_nodes(model, "MatMul"):
            kernel, flatten = get_input(product), get_producer(product.inputs[1], "Reshape")
            unflatten = get_only_consumer(product.outputs[0], "Reshape")
            if not (flatten and unflatten) or kernel in search_values or product.inputs[1] not in search_values:
                continue
            input_shape, output_shape = get_static_shape(flatten.inputs[0]), get_static_shape(unflatten.outputs[0])
            if (
                len(input_shape) != 4
                or len(output_shape) != 4
                or input_shape[0] != 1
                or input_shape[2:] != output_shape[2:]
            ):
                continue
            if (
                get_static_shape(kernel) == (1, output_shape[1], input_shape[1])
                and len(get_static_shape(product.inputs[1])) == 3
            ):
                builder = GraphBuilder(model, product)
                weights = builder.reshape(kernel, output_shape[1], input_shape[1], 1, 1)
                replace_value_uses(
                    unflatten.outputs[0], builder.add_node("Conv", flatten.inputs[0], weights, kernel_shape=[1, 1])
                )
                return True
        return False


class FoldConvIntoTemplatePass(RewritePass):
    """Applies a convolution to the correlation's kernel, once per template, and not to the search features.

    Matches a Conv of any kernel size and groups whose only consumer is a correlation with a kernel that depends only
    on the template. The correlation's kernel grows by the Conv's size minus one.
    Skips strides, padding and dilation in either, a correlation with groups, and a result with more
    multiply-accumulates.
    """

    reads_inferred_shapes = True

    def rewrite_first_match(self, model: ir.Model) -> bool:
        search_values = find_search_dependent_values(model)
        for correlation in find_correlations(model):
            layer = ConvNode.match_constant(correlation.input.producer())
            if not (layer and correlation.is_plain and get_only_consumer(layer.output, "Conv")):
                continue
            if correlation.kernel in search_values or layer.geometry | {"group": 1} != correlation.geometry:
                continue
            kernel_size = list(get_static_shape(correlation.kernel)[2:])
            kernel_size = [size + taps - 1 for size, taps in zip(kernel_size, layer.weights.shape[2:], strict=True)]
            folded_macs = count_elements(correlation.output) * get_static_shape(layer.input)[1] * math.prod(kernel_size)
            if folded_macs >= count_node_macs(layer.node) + count_node_macs(correlation.node):
                continue
            builder = GraphBuilder(model, correlation.node)
            kernel = builder.add_node("ConvTranspose", correlation.kernel, layer.weights, group=layer.geometry["group"])
            offsets = builder.add_node("Conv", correlation.kernel, layer.bias.reshape(1, -1, 1, 1), kernel_shape=[1, 1])
            offset = builder.reshape(builder.add_node("ReduceSum", offsets, make_int64_array(1, 2, 3)), 1, -1, 1, 1)
            maps = builder.add_node("Conv", layer.input, kernel, kernel_shape=kernel_size)
            replace_value_uses(correlation.output, builder.add_node("Add", maps, offset))
            return True
        return False


class CorrelationToMatMulPass(RewritePass):
    """Replaces a correlation with a matrix product and two sums along diagonals.

    The product holds the dot product of each kernel tap with each position. Reading its rows with a longer stride
    shifts each row by its tap's offset, so that a ReduceSum adds the right terms.

    Matches a Conv with a computed kernel, no bias, and at most `MAX_KERNEL_COUNT` output channels.
    Skips strides, padding, dilation, groups, 1×1 kernels, and a batch size above 1.
    """

    def rewrite_first_match(self, model: ir.Model) -> bool:
        for correlation in find_correlations(model):
            kernel_count, channels, rows, columns = get_static_shape(correlation.kernel)
            batch, _, height, width = get_static_shape(correlation.input)
            if not correlation.is_plain or batch != 1 or kernel_count > MAX_KERNEL_COUNT or rows * columns == 1:
                continue
            builder, area = GraphBuilder(model, correlation.node), height * width
            taps = builder.reshape(
                builder.transpose(correlation.kernel, 0, 2, 3, 1), kernel_count, rows * columns, channels
            )
            taps = builder.add_node(
                "Pad", taps, make_int64_array(0, 0, 0, 0, 1, 0)
            )  # A row of zeros keeps the longer stride in bounds.
            positions = builder.reshape(builder.transpose(correlation.input, 0, 2, 3, 1), 1, area, channels)
            maps = builder.add_node("MatMul", taps, builder.transpose(positions, 0, 2, 1))
            length = (rows * columns + 1) * area
            for term_count, stride in ((rows, columns * area + width), (columns, area + 1)):
                sizes = make_int64_array(
                    term_count * stride, length - term_count * stride
                )  # Unlike Slice, Split need not copy.
                aligned, length = (
                    builder.add_multi_output_node(
                        "Split", builder.reshape(maps, kernel_count, -1), sizes, output_count=2, axis=1
                    )[0],
                    stride,
                )
                maps = builder.add_node(
                    "ReduceSum",
                    builder.reshape(aligned, kernel_count, term_count, stride),
                    make_int64_array(1),
                    keepdims=0,
                )
            maps = builder.reshape(builder.slice(maps, 1, 0, (height - rows + 1) * width), 1, kernel_count, -1, width)
            replace_value_uses(correlation.output, builder.slice(maps, 3, 0, width - columns + 1))
            return True
        return False
