"""Winograd's F(4×4, 3×3) in FP32, applied as a graph loads: 36 multiplications for 16 outputs, instead of 144.

Without VNNI, INT8 has only twice the rate of FP32, so this form is faster than a wide INT8 layer too. Such a layer
keeps its quantized inputs and weights, so it computes the same function, and its verdict holds.
"""

from typing import Any

import numpy as np

from siamedge.runtime.engines import BACKENDS
from siamedge.runtime.engines.tiling import compute_tile_tables
from siamedge.runtime.errors import import_optional

ov = import_optional("openvino", BACKENDS["openvino"].extra)
ops = import_optional("openvino.opset13", BACKENDS["openvino"].extra)

TILE_SIZE = 4
# Appended to a convolution's name to form the name of the grouped convolution that replaces it.
WINOGRAD_SUFFIX = "/float_tiles"
# The transforms cost O(inputs + outputs) and save O(inputs × outputs). These limit inputs × outputs / their sum.
MIN_FLOAT_WIDTH, MIN_INT8_WIDTH = 64, 128
# The transformed kernels are four times the size of FP32 ones. These limits bound the memory that they add,
# which on a ResNet's 31×31 maps would be a gigabyte.
MIN_TILE_COUNT, MAX_KERNEL_BYTES = 80, 40 << 20

_INPUT_TRANSFORM = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL_TRANSFORM = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_OUTPUT_TRANSFORM = np.array([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])


def find_winograd_layers(model: Any, *, include_int8: bool) -> list[Any]:
    """Return the convolutions of `model` that `apply_winograd` makes faster."""
    layers, variable_ops = [], set(model.get_parameters())
    for op in model.get_ordered_ops():
        sources = [value.get_node() for value in op.input_values()]
        if variable_ops.isdisjoint(sources):
            continue
        variable_ops.add(op)
        if op.get_type_name() != "Convolution" or sources[1] in variable_ops or list(op.get_strides()) != [1, 1]:
            continue
        (output_width, input_width, *kernel), (batch_size, _, *size) = op.get_input_shape(1), op.get_output_shape(0)
        is_int8 = sources[1].get_type_name() != "Constant"  # Quantized weights pass through their dequantization.
        if (
            (kernel, batch_size) == ([3, 3], 1)
            and (include_int8 or not is_int8)
            and input_width * output_width / (input_width + output_width)
            >= (MIN_INT8_WIDTH if is_int8 else MIN_FLOAT_WIDTH)
            and np.prod(np.ceil(np.array(size) / TILE_SIZE)) >= MIN_TILE_COUNT
            and 4 * len(_INPUT_TRANSFORM) ** 2 * input_width * output_width <= MAX_KERNEL_BYTES
        ):
            layers.append(op)
    return layers


def apply_winograd(layer: Any, core: Any) -> None:
    """Replace the 3×3 convolution `layer`, which has constant weights, a stride of 1 and a batch size of 1."""
    (_, input_width, *input_size), (_, output_width, *output_size) = layer.get_input_shape(0), layer.get_output_shape(0)
    input_indices, output_indices = compute_tile_tables(
        input_size, output_size, layer.get_dilations(), layer.get_pads_begin(), TILE_SIZE
    )
    term_count, tile_count = len(_INPUT_TRANSFORM) ** 2, input_indices.shape[2]
    weights = core.compile_model(ov.Model([layer.input_value(1)], []), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})()[0]
    kernels = _expand_transform(_KERNEL_TRANSFORM) @ weights.reshape(-1, 9).T

    cells = ops.reshape(ops.transpose(layer.input_value(0), [0, 2, 3, 1]), [-1, input_width], False)
    if any([*layer.get_pads_begin(), *layer.get_pads_end()]):
        cells = ops.concat([cells, np.zeros((1, input_width), np.float32)], 0)
    else:  # Only discarded outputs depend on a cell outside the input, so any cell serves.
        input_indices = np.minimum(input_indices, np.prod(input_size) - 1)
    taps = ops.gather(cells, input_indices.reshape(term_count, -1).T.astype(np.int32, order="C"), 0)
    terms = ops.matmul(_expand_transform(_INPUT_TRANSFORM), taps, False, False)
    products = _convolve_groups(
        ops.reshape(terms, [1, tile_count, 1, -1], False), kernels.reshape(term_count, output_width, input_width)
    )
    products.friendly_name = layer.friendly_name + WINOGRAD_SUFFIX
    sums = ops.reshape(ops.transpose(products, [0, 2, 3, 1]), [tile_count, term_count, output_width], False)
    tiles = ops.reshape(ops.matmul(_expand_transform(_OUTPUT_TRANSFORM), sums, False, False), [-1, output_width], False)
    offsets, tile_indices = np.divmod(output_indices[None], tile_count)
    outputs = ops.gather(tiles, (tile_indices * TILE_SIZE**2 + offsets).astype(np.int32), 0)
    # An identity convolution keeps the channels last in memory, and the bias and the activation fuse into it.
    layer.output(0).replace(_convolve_groups(outputs, np.ones((output_width, 1, 1), np.float32)).output(0))


def _convolve_groups(channels_last: Any, kernels: np.ndarray) -> Any:
    """Return the NCHW output of a 1×1 convolution with `kernels` of the shape (groups, outputs, inputs)."""
    channels_first = ops.transpose(channels_last, [0, 3, 1, 2])
    weights = ops.constant(kernels[..., None, None])  # An array operand would be converted through a Python list.
    return ops.group_convolution(channels_first, weights, [1, 1], [0, 0], [0, 0], [1, 1])


def _expand_transform(matrix: np.ndarray) -> np.ndarray:
    """Return the matrix that applies `matrix` to both the rows and the columns of a flattened tile."""
    return np.kron(matrix, matrix).astype(np.float32)
