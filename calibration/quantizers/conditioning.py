"""Channel equalization and GPTQ rounding for a network's first layers, which have the largest INT8 error."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view
from onnx_ir.passes.common import RemoveUnusedNodesPass

from siamedge.calibration.samples import GraphSample
from siamedge.export.graph.builder import GraphBuilder
from siamedge.export.graph.queries import find_dependent_values, get_static_shape
from siamedge.export.passes.convolution import ConvNode, find_constant_convs
from siamedge.runtime.engines.onnxruntime import open_session

FIRST_LAYER_COUNT, SAMPLE_COUNT, PATCHES_PER_SAMPLE = 24, 32, 600
# GPTQ takes time quadratic in a layer's taps, and the rounding errors of wider layers average out.
MAX_TAPS = 2400
# Lower bound on a channel's relative range, since a channel with a small range on the samples can exceed it later.
MIN_RANGE_FRACTION = 0.02
# Regularizes the input moments against directions that the samples do not cover.
DAMPING = 1e-4
# Operators that commute with a positive scale factor.
HOMOGENEOUS_OPS = ("Relu", "MaxPool")


def equalize_channels(model: ir.Model, samples: Sequence[GraphSample]) -> None:
    """Rescale channels in place to balance the activation ranges on `samples` against the consumers' weight ranges.

    INT8 gives a feature map one scale for all channels. The producer's weights absorb the factors and the consumers'
    absorb their inverses, so the outputs are unchanged and no node is added.
    """
    pairs = [
        (producer, consumers)
        for producer in _find_first_layers(model)
        if (consumers := _find_consumer_convs(producer.output))
    ]
    activation_ranges = [np.zeros(len(producer.weights)) for producer, _ in pairs]
    for feature_maps in _iter_input_maps(model, [consumers[0] for _, consumers in pairs], samples):
        activation_ranges = [
            np.maximum(activation_range, np.abs(feature_map).max((1, 2)))
            for activation_range, feature_map in zip(activation_ranges, feature_maps, strict=True)
        ]
    for (producer, consumers), activation_range in zip(pairs, activation_ranges, strict=True):
        weight_range = np.max([np.abs(_reshape_by_group(consumer)).max((1, 3)).ravel() for consumer in consumers], 0)
        if not (activation_range.any() and weight_range.any()):
            continue
        activation_range, weight_range = (
            np.maximum(values / values.max(), MIN_RANGE_FRACTION) for values in (activation_range, weight_range)
        )
        factors = np.sqrt(weight_range / activation_range)
        factors /= (factors * activation_range).max()
        _set_parameters(model, producer, producer.weights * factors[:, None, None, None], producer.bias * factors)
        for consumer in consumers:
            weights = _reshape_by_group(consumer) / factors.reshape(consumer.geometry["group"], 1, -1, 1)
            _set_parameters(model, consumer, weights.reshape(consumer.weights.shape), consumer.bias)
    RemoveUnusedNodesPass()(model)


def compute_input_moments(model: ir.Model, samples: Sequence[GraphSample]) -> dict[str, np.ndarray]:
    """Return, by name of each of the first dense layers, the sum of `patch @ patch.T` over sampled input patches."""
    convs = [conv for conv in _find_first_layers(model) if conv.is_dense and conv.weights[0].size <= MAX_TAPS]
    moments, rng = [np.zeros((conv.weights[0].size,) * 2) for conv in convs], np.random.default_rng(0)
    for feature_maps in _iter_input_maps(model, convs, samples):
        for conv, moment, feature_map in zip(convs, moments, feature_maps, strict=True):
            top, left, bottom, right = conv.geometry["pads"]
            row_dilation, column_dilation = conv.geometry["dilations"]
            span = (np.array(conv.weights.shape[2:]) - 1) * (row_dilation, column_dilation) + 1
            windows = sliding_window_view(
                np.pad(feature_map, ((0, 0), (top, bottom), (left, right))), tuple(span), (1, 2)
            )
            rows, columns = (rng.integers(count, size=PATCHES_PER_SAMPLE) for count in windows.shape[1:3])
            patches = (
                windows[:, rows, columns, ::row_dilation, ::column_dilation]
                .swapaxes(0, 1)
                .reshape(PATCHES_PER_SAMPLE, -1)
                .astype(np.float64)
            )
            moment += patches.T @ patches  # With one array on both sides, BLAS computes only one triangle.
    return {str(conv.node.name): moment for conv, moment in zip(convs, moments, strict=True) if moment.any()}


def round_with_gptq(weights: np.ndarray, steps: np.ndarray, moment: np.ndarray) -> np.ndarray:
    """Round `weights` by GPTQ: each tap compensates for the rounding errors of the previous taps.

    Args:
        weights: Convolution weights, with the output channel first.
        steps: The quantization step of each output channel.
        moment: The layer's matrix from `compute_input_moments`.

    Returns:
        Multiples of `steps`, none larger in magnitude than the largest that rounding to nearest gives.
    """
    steps = np.maximum(steps.reshape(-1).astype(np.float64), 1e-30)
    taps = weights.reshape(len(weights), -1).T / steps
    limits = np.abs(taps.round()).max(0)
    damped = moment + DAMPING * moment.diagonal().mean() * np.eye(len(moment))
    error_weights = np.linalg.cholesky(np.linalg.inv(damped))
    error_weights /= error_weights.diagonal().copy()
    errors = np.zeros_like(taps)
    for index, tap in enumerate(taps):
        compensated = tap - error_weights[index, :index] @ errors[:index]
        tap[:] = np.clip(compensated.round(), -limits, limits)
        errors[index] = compensated - tap
    return np.ascontiguousarray((taps * steps).T, np.float32).reshape(weights.shape)


def _find_first_layers(model: ir.Model) -> list[ConvNode]:
    head_values = find_dependent_values(model.graph.inputs[1:])
    return [conv for conv in find_constant_convs(model) if conv.input not in head_values][:FIRST_LAYER_COUNT]


def _find_consumer_convs(value: ir.Value) -> list[ConvNode]:
    """Return the convolutions that `value` reaches through HOMOGENEOUS_OPS, or [] if it has any other consumer."""
    consumers: list[ConvNode] = []
    for node in value.consumers():
        conv = ConvNode.match_constant(node)
        downstream = (
            [conv] if conv else _find_consumer_convs(node.outputs[0]) if node.op_type in HOMOGENEOUS_OPS else []
        )
        if not downstream:
            return []
        consumers += downstream
    return [] if value.is_graph_output() else consumers


def _reshape_by_group(conv: ConvNode) -> np.ndarray:
    """Return the weights with shape (groups, outputs, inputs, positions)."""
    outputs, inputs = conv.weights.shape[:2]
    return conv.weights.reshape(conv.geometry["group"], outputs // conv.geometry["group"], inputs, -1)


def _set_parameters(model: ir.Model, conv: ConvNode, weights: np.ndarray, bias: np.ndarray) -> None:
    conv.node.resize_inputs(3)
    for index, array in ((1, weights), (2, bias)):
        conv.node.replace_input_with(index, GraphBuilder(model, conv.node).add_constant(array.astype(np.float32)))


def _iter_input_maps(
    model: ir.Model, convs: list[ConvNode], samples: Sequence[GraphSample]
) -> Iterator[list[np.ndarray]]:
    """Yield, for each sample, the (channels, rows, columns) input of each of `convs`."""
    if not convs:
        return
    crop = model.graph.inputs[0]
    subgraph = ir.convenience.extract(model.graph, [crop], list(dict.fromkeys(conv.input for conv in convs)))
    proto = ir.to_proto(ir.Model(subgraph, ir_version=model.ir_version))
    session = open_session(proto.SerializeToString())
    for sample in samples[:SAMPLE_COUNT]:
        feed = {str(crop.name): sample.create_feed(get_static_shape(crop)[1])[str(crop.name)]}
        yield [feature_map[0] for feature_map in session.run([conv.input.name for conv in convs], feed)]
