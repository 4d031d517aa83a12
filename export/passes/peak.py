"""Evaluating a head's regression towers only around the peak of its score map."""

from functools import cache

import numpy as np
import onnx_ir as ir

from siamedge.export.graph.builder import GraphBuilder
from siamedge.export.graph.counts import count_node_macs
from siamedge.export.graph.queries import ELEMENTWISE_OP_TYPES, get_attributes, get_input, get_static_shape
from siamedge.export.passes.base import RewritePass
from siamedge.export.passes.convolution import ConvNode
from siamedge.runtime.bundle.manifest import PEAK_INDEX, PEAK_WEIGHTS, STATE_PREFIX

# The regression outputs of a center head and of a points head, by the name of the score map.
REGRESSION_OUTPUTS = {"score": {"size", "offset"}, "cls": {"loc"}}
# The dispatch overhead of the added nodes equals a few million multiply-accumulates.
MIN_SAVED_MACS = 5_000_000
# On a larger fraction of the map, a layer saves less than gathering its input costs.
MAX_AREA_FRACTION = 0.5


class RegressAtPeakPass(RewritePass):
    """Computes the regression outputs for one cell, from the patch of features that the cell depends on.

    The search graph gains the input PEAK_WEIGHTS and the output PEAK_INDEX. That is argmax(score × weights) for a
    center head, and argmax(probability + weights) for a points head, whose `cls` holds logits if `has_logits`. The
    regression outputs become 1×1 maps that equal the original ones at that cell.

    Matches the elementwise operators and the size-preserving convolutions that end in only those outputs.
    Skips every node before a global operator such as a squeeze-and-excitation's mean, a graph with state, and a saving
    below `min_saved_macs`.
    """

    def __init__(self, min_saved_macs: int = MIN_SAVED_MACS, *, has_logits: bool = True) -> None:
        super().__init__()
        self._min_saved_macs, self._has_logits = min_saved_macs, has_logits

    def rewrite_first_match(self, model: ir.Model) -> bool:
        outputs = {value.name: value for value in model.graph.outputs}
        has_state = any(str(value.name).startswith(STATE_PREFIX) for value in model.graph.inputs)
        score_names = [name for name, others in REGRESSION_OUTPUTS.items() if outputs.keys() == {name, *others}]
        if has_state or not score_names:
            return False
        scores = outputs[score_names[0]]
        map_size, radii = get_static_shape(scores)[-1], _find_patch_radii(model, scores)
        saved_macs = sum(count_node_macs(node) * (1 - ((2 * r + 1) / map_size) ** 2) for node, r in radii.items())
        if saved_macs < self._min_saved_macs:
            return False
        _rebuild_on_patches(model, radii, scores, _add_peak_index(model, scores, self._has_logits))
        return True


def _get_halo(node: ir.Node, map_size: int) -> int | None:
    """Return how far from an output cell `node` reads its input, or None if it is not local on the score map's grid."""
    if len(node.outputs) > 1 or get_static_shape(node.outputs[0])[2:] != (map_size, map_size):
        return None
    if node.op_type in ELEMENTWISE_OP_TYPES:
        shapes = (get_static_shape(value) for value in node.inputs if value is not None)
        is_local = all(set(dims[-2:]) <= {1} or (len(dims), *dims[2:]) == (4, map_size, map_size) for dims in shapes)
        return 0 if is_local else None
    if not (conv := ConvNode.match_constant(node)) or conv.geometry["strides"] != [1, 1]:
        return None
    halo, *other_pads = conv.geometry["pads"]
    return halo if set(other_pads) == {halo} and get_static_shape(conv.input)[2:] == (map_size, map_size) else None


def _find_patch_radii(model: ir.Model, scores: ir.Value) -> dict[ir.Node, int]:
    """Return the nodes whose output is read only near the peak, last first, with the radius that is read."""
    radii: dict[ir.Node, int] = {}
    halos: dict[ir.Node, int] = {}
    map_size = get_static_shape(scores)[-1]
    for node in reversed(model.graph):
        output, halo = node.outputs[0], _get_halo(node, map_size)
        if halo is None or output is scores or not all(user in radii for user in output.consumers()):
            continue
        radius = max((radii[user] + halos[user] for user in output.consumers()), default=0)
        if (2 * radius + 1) ** 2 <= MAX_AREA_FRACTION * map_size**2:
            radii[node], halos[node] = radius, halo
    return radii


def _create_patch_tables(map_size: int, radius: int) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each cell, the row-major indices of its patch clamped to the map, and 1 where they are inside it."""
    positions = np.arange(map_size)[:, None] + np.arange(-radius, radius + 1)
    rows, columns = np.broadcast_arrays(positions[:, None, :, None], positions[None, :, None, :])
    indices = rows.clip(0, map_size - 1) * map_size + columns.clip(0, map_size - 1)
    is_inside = (np.minimum(rows, columns) >= 0) & (np.maximum(rows, columns) < map_size)
    side = 2 * radius + 1
    return indices.reshape(-1, side, side).astype(np.int32), is_inside.reshape(-1, 1, side, side).astype(np.float32)


def _add_peak_index(model: ir.Model, scores: ir.Value, has_logits: bool) -> ir.Value:
    builder, (_, channel_count, *size) = GraphBuilder(model, "peak"), get_static_shape(scores)
    weights = ir.val(PEAK_WEIGHTS, ir.DataType.FLOAT, (1, 1, *size))
    model.graph.inputs.append(weights)
    if scores.name == "score":
        ranks = builder.add_node("Mul", scores, weights)
    else:
        if channel_count == 2:
            scores = builder.add_node("Sub", builder.slice(scores, 1, 1, 2), builder.slice(scores, 1, 0, 1))
        ranks = builder.add_node("Add", builder.add_node("Sigmoid", scores) if has_logits else scores, weights)
    index = builder.add_node("ArgMax", builder.reshape(ranks, 1, -1), axis=1, keepdims=0)
    return builder.add_node("Cast", index, to=ir.DataType.INT32)


def _rebuild_on_patches(model: ir.Model, radii: dict[ir.Node, int], scores: ir.Value, peak: ir.Value) -> None:
    builder, map_size = GraphBuilder(model, "peak"), get_static_shape(scores)[-1]
    computed: dict[ir.Value, tuple[ir.Value, int]] = {}

    @cache
    def look_up_table(radius: int, table_index: int) -> ir.Value:
        return builder.add_node("Gather", _create_patch_tables(map_size, radius)[table_index], peak)

    @cache
    def get_patch(value: ir.Value, radius: int) -> ir.Value:
        if value not in computed:  # With the channels last, each cell is one contiguous row.
            cells = builder.reshape(builder.transpose(value, 0, 2, 3, 1), map_size**2, -1)
            return builder.transpose(builder.add_node("Gather", cells, look_up_table(radius, 0)), 0, 3, 1, 2)
        patch, margin = computed[value][0], computed[value][1] - radius
        return builder.slice(builder.slice(patch, 2, margin, -margin), 3, margin, -margin) if margin else patch

    for node, radius in reversed(radii.items()):
        node_builder, attributes = GraphBuilder(model, node), get_attributes(node)
        if node.op_type == "Conv":
            halo = attributes.pop("pads", [0])[0]
            operands = [get_patch(get_input(node), radius + halo), *node.inputs[1:]]
            if halo:  # Reproduces the zero padding at the border of the map.
                operands[0] = node_builder.add_node("Mul", operands[0], look_up_table(radius + halo, 1))
        else:
            operands = [
                get_patch(value, radius) if value is not None and get_static_shape(value)[-1:] == (map_size,) else value
                for value in node.inputs
            ]
        computed[node.outputs[0]] = (node_builder.add_node(node.op_type, *operands, **attributes), radius)

    for index, output in enumerate(model.graph.outputs):
        if output is not scores:
            model.graph.outputs[index] = cell = get_patch(output, 0)
            cell.name, output.name = output.name, f"{output.name}_dense"
    peak.name = PEAK_INDEX
    model.graph.outputs.append(peak)
