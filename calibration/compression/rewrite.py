"""Applying an allocation of widths and ranks to a search graph."""

import numpy as np
import onnx_ir as ir

from siamedge.calibration.compression import bases
from siamedge.calibration.compression.allocation import Allocation
from siamedge.calibration.compression.analysis import GraphAnalysis, Site
from siamedge.calibration.compression.structure import (
    ChannelGroup,
    DenseLayer,
    find_channel_groups,
    find_dense_layers,
)
from siamedge.export.graph.builder import GraphBuilder, canonicalize_graph, make_int64_array, replace_value_uses
from siamedge.export.graph.queries import get_constant_input, get_static_shape


def compress_graph(model: ir.Model, analysis: GraphAnalysis, allocation: Allocation) -> ir.Model:
    """Return a pruned and factorized copy of `model`. Layers that the analyzed graph does not have are kept."""
    model = model.clone()
    layers = find_dense_layers(model)
    kept: dict[Site, np.ndarray] = {}
    for group in find_channel_groups(layers):
        if group.name in allocation.widths:
            channels = np.sort(analysis.channel_orders[group.name][: allocation.widths[group.name]])
            kept |= {Site(layer.name, "input"): channels for layer in group.consumers}
            kept |= {Site(layer.name, "output"): channels for layer in group.producers}
            _prune_nodes(model, group, channels)
    changed_names = {site.layer_name for site in (*kept, *allocation.ranks)}
    for layer in layers:
        if layer.name in changed_names:
            replace_value_uses(layer.output, _add_compressed_layer(model, layer, analysis, allocation, kept))
    for node in model.graph:
        for value in node.outputs:
            value.shape = value.shape if value.is_graph_output() else None
    return canonicalize_graph(model)


def _prune_nodes(model: ir.Model, group: ChannelGroup, channels: np.ndarray) -> None:
    for node, (output_axis, input_axes) in group.nodes.items():
        builder = GraphBuilder(model, node)
        for index, axis in input_axes.items():
            if (array := get_constant_input(node, index)) is not None:
                node.replace_input_with(index, builder.add_constant(array.take(channels, axis)))
        if node.op_type == "Conv":
            node.attributes.add(ir.AttrInt64("group", len(channels)))
        elif node.op_type == "Reshape":
            dims = list(get_static_shape(node.outputs[0]))
            dims[output_axis] = len(channels)
            node.replace_input_with(1, builder.add_constant(make_int64_array(*dims)))


def _transform_inputs(weights: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return the weights of a layer whose original input is `matrix` times its new input."""
    return np.tensordot(weights, matrix.astype(np.float32), (1, 0)).transpose(0, 3, 1, 2)


def _add_compressed_layer(
    model: ir.Model, layer: DenseLayer, analysis: GraphAnalysis, allocation: Allocation, kept: dict[Site, np.ndarray]
) -> ir.Value:
    """Add `layer` for its kept channels, with a 1×1 layer on each factorized side, and return the last output."""
    builder, x, weights, bias = GraphBuilder(model, layer.node), layer.input, layer.weights, layer.bias
    source, destination = Site(layer.name, "input"), Site(layer.name, "output")
    moments = {site: analysis.moments[site] for site in (source, destination) if site in analysis.moments}

    def compute_projection(site: Site) -> bases.Basis:
        principal = bases.compute_principal_basis(moments[site]) if site in kept else analysis.principal_bases[site]
        return bases.compute_projection(principal, moments[site], allocation.ranks[site])

    if destination in kept:
        if destination in moments:
            selection = np.eye(len(weights))[:, kept[destination]]
            moments[destination] = moments[destination].select_channels(kept[destination], selection)
        weights, bias = weights[kept[destination]], bias[kept[destination]]
    if source in kept:
        mean, reconstruction = moments[source].mean, bases.compute_reconstruction(moments[source], kept[source])
        moments[source] = moments[source].select_channels(kept[source], reconstruction)
        bias = bias + weights.sum((2, 3)) @ (mean - reconstruction @ moments[source].mean)
        weights = _transform_inputs(weights, reconstruction)
    if source in allocation.ranks:
        mean, (reduction, expansion) = moments[source].mean, compute_projection(source)
        x = layer.add_pointwise(builder, x, reduction, -reduction @ mean)
        weights, bias = _transform_inputs(weights, expansion), bias + weights.sum((2, 3)) @ mean
    if destination not in allocation.ranks:
        return layer.add_copy(builder, x, weights, bias)
    mean, (reduction, expansion) = moments[destination].mean, compute_projection(destination)
    x = layer.add_copy(builder, x, np.tensordot(reduction.astype(np.float32), weights, 1), reduction @ (bias - mean))
    return layer.add_pointwise(builder, x, expansion, mean)
