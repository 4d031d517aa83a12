"""Winograd's F(2×2, 3×3): 16 multiplications for each tile of four outputs, instead of 36."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from siamedge.export.graph.builder import GraphBuilder, replace_value_uses
from siamedge.export.graph.counts import count_node_macs
from siamedge.export.graph.queries import count_elements, get_static_shape
from siamedge.export.passes.base import RewritePass
from siamedge.export.passes.convolution import ConvNode, find_constant_convs
from siamedge.runtime.engines.tiling import TILED, compute_tile_tables

# The transforms cost O(inputs + outputs) and save O(inputs × outputs), so layers with few channels get slower.
# Without VNNI a product costs more, and so the saving starts earlier.
MIN_WIDTH, MIN_WIDTH_WITHOUT_VNNI = 190, 128
# With fewer tiles, reading 16 weight matrices instead of 9 cancels the saving.
MIN_TILES = 100
# The dispatch overhead of about 60 nodes instead of one equals roughly this many multiply-accumulates.
MIN_MACS = 1_500_000_000
_KERNEL_TRANSFORM = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)


def is_winograd_faster(conv: ConvNode, has_vnni: bool = True) -> bool:
    """Return whether `conv` reaches the minimum width for the instruction set, `MIN_TILES` and `MIN_MACS`."""
    output_channels, input_channels = conv.weights.shape[:2]
    tile_count, width = (
        count_elements(conv.output) / output_channels / 4,
        input_channels * output_channels / (input_channels + output_channels),
    )
    min_width = MIN_WIDTH if has_vnni else MIN_WIDTH_WITHOUT_VNNI
    return width >= min_width and tile_count >= MIN_TILES and count_node_macs(conv.node) >= MIN_MACS


class ApplyWinogradPass(RewritePass):
    """Replaces a 3×3 convolution with 16 matrix products between the input and output transforms.

    Matches a 3×3 Conv with constant weights and any dilation, padding and spatial size, since Gather lays out the
    tiles. The new nodes are scoped `<Conv name>/tiles`. All other nodes keep their names, by which calibration
    identifies a layer in the graphs of all crop sizes.
    Skips strides, groups, a batch size above 1, and a Conv for which `should_rewrite` returns False.
    """

    def __init__(self, should_rewrite: Callable[[ConvNode], bool] = is_winograd_faster) -> None:
        super().__init__()
        self._should_rewrite = should_rewrite

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        original_names = {node: node.name for node in model.graph}
        result = super().call(model)
        for node, name in original_names.items():
            node.name = name
        return result

    def rewrite_first_match(self, model: ir.Model) -> bool:
        for conv in find_constant_convs(model):
            is_supported = conv.weights.shape[2:] == (3, 3) and conv.is_dense and conv.geometry["strides"] == [1, 1]
            if is_supported and get_static_shape(conv.input)[0] == 1 and self._should_rewrite(conv):
                replace_value_uses(
                    conv.output, _add_winograd_nodes(GraphBuilder(model, f"{conv.node.name}{TILED}"), conv)
                )
                return True
        return False


def _add_winograd_nodes(builder: GraphBuilder, conv: ConvNode) -> ir.Value:
    _, channels, height, width = get_static_shape(conv.input)
    input_indices, output_indices = compute_tile_tables(
        (height, width), get_static_shape(conv.output)[2:], conv.geometry["dilations"], conv.geometry["pads"], 2
    )
    pixels = builder.reshape(builder.transpose(conv.input, 0, 2, 3, 1), height * width, channels)
    pixels = builder.add_node("Concat", pixels, np.zeros((1, channels), np.float32), axis=0)  # The padding row.

    def transform_input(a: ir.Value, b: ir.Value, c: ir.Value, d: ir.Value) -> list[ir.Value]:
        return [
            builder.add_node("Sub", a, c),
            builder.add_node("Add", b, c),
            builder.add_node("Sub", c, b),
            builder.add_node("Sub", b, d),
        ]

    def transform_output(a: ir.Value, b: ir.Value, c: ir.Value, d: ir.Value) -> list[ir.Value]:
        return [
            builder.add_node("Add", builder.add_node("Add", a, b), c),
            builder.add_node("Sub", builder.add_node("Sub", b, c), d),
        ]

    row_transformed = [
        transform_input(*(builder.add_node("Gather", pixels, tap) for tap in row)) for row in input_indices
    ]
    terms = [transform_input(*column) for column in zip(*row_transformed, strict=True)]
    weights = np.einsum("ai,ocij,bj->baco", _KERNEL_TRANSFORM, conv.weights, _KERNEL_TRANSFORM, optimize=True)
    products = [[builder.add_node("MatMul", terms[b][a], weights[b, a]) for a in range(4)] for b in range(4)]
    products[1][1] = builder.add_node("Add", products[1][1], conv.bias)  # All four outputs add this product.
    column_transformed = [transform_output(*column) for column in products]
    corners = builder.add_node(
        "Concat",
        *(corner for row in zip(*column_transformed, strict=True) for corner in transform_output(*row)),
        axis=0,
    )
    return builder.transpose(builder.add_node("Gather", corners, output_indices[None]), 0, 3, 1, 2)
