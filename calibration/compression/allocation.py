"""Choosing all widths and ranks of a network together, by their error against their cost on the target."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from siamedge.calibration.compression.analysis import SIDES, GraphAnalysis, Site
from siamedge.calibration.compression.structure import ChannelGroup, DenseLayer
from siamedge.export.graph.counts import count_node_macs
from siamedge.export.graph.queries import count_elements

# Each size costs at most this fraction of the one before it.
SIZE_RATIO = 0.92
MIN_COST_FRACTION = 0.05
# The error that removing the whole network's cost would be worth. The range covers lossless to useless.
ERROR_PRICES = np.geomspace(1e-4, 1e3, 120)
DESCENT_ROUNDS = 2
COSTED_OP_TYPES = ("Conv", "MaxPool", "AveragePool", "Mul")


class CostModel(NamedTuple):
    """The time of a target's operations, in dense multiply-accumulates."""

    alignment: int
    """The number of channels that its kernels process at once."""
    value_macs: float
    """Writing one value of a feature map, and reading it again."""
    node_macs: float
    """Starting one more layer."""
    depthwise_factor: float


# From OpenVINO's layer times in INT8 with AVX2, where depthwise layers stay in float.
CPU_COSTS = CostModel(alignment=16, value_macs=24, node_macs=6e5, depthwise_factor=6)
# From a Jetson Orin's nominal arithmetic rate, memory bandwidth and launch time. INT8 Tensor Cores take 32 channels.
GPU_COSTS = CostModel(alignment=32, value_macs=100, node_macs=1e7, depthwise_factor=10)


@dataclass
class Allocation:
    """The kept width of each channel group by name, and the rank of each factorized site."""

    widths: dict[str, int]
    ranks: dict[Site, int] = field(default_factory=dict)
    cost_fraction: float = 1.0


def list_allocations(analysis: GraphAnalysis, costs: CostModel) -> list[Allocation]:
    """Return allocations of decreasing cost. Each minimizes error + price × cost, by coordinate descent."""
    allocations, cost_fraction = [], 1.0
    for allocation in _Allocator(analysis, costs).iter_allocations():
        if MIN_COST_FRACTION <= allocation.cost_fraction <= SIZE_RATIO * cost_fraction:
            allocations.append(allocation)
            cost_fraction = allocation.cost_fraction
    return allocations


class _Allocator:
    def __init__(self, analysis: GraphAnalysis, costs: CostModel) -> None:
        self._analysis, self._costs = analysis, costs
        self._widths: dict[ChannelGroup, Any] = {group: group.width for group in analysis.groups}
        self._ranks: dict[DenseLayer, tuple[float, float]] = dict.fromkeys(analysis.layers, (np.inf, np.inf))
        self._input_groups = {layer: group for group in analysis.groups for layer in group.consumers}
        self._output_groups = {layer: group for group in analysis.groups for layer in group.producers}
        self._channel_costs = {group: self._estimate_channel_cost(group) for group in analysis.groups}
        self._positions = {
            layer: (
                count_elements(layer.input) / layer.weights.shape[1],
                count_elements(layer.output) / len(layer.weights),
            )
            for layer in analysis.layers
        }

    def iter_allocations(self) -> Iterator[Allocation]:
        full_cost = self._estimate_total_cost()
        for price in ERROR_PRICES / full_cost if full_cost else ():
            for _ in range(DESCENT_ROUNDS):
                for group in self._widths:
                    self._choose_width(group, price)
                for layer in self._ranks:
                    self._choose_ranks(layer, price)
            ranks = {
                Site(layer.name, side): int(rank)
                for layer, pair in self._ranks.items()
                for side, rank, width in zip(SIDES, pair, self._get_widths(layer), strict=True)
                if rank < width
            }
            widths = {group.name: int(width) for group, width in self._widths.items() if width < group.width}
            yield Allocation(widths, ranks, self._estimate_total_cost() / full_cost)

    def _list_counts(self, width: int) -> np.ndarray:
        return np.append(np.arange(self._costs.alignment, width, self._costs.alignment), width)

    def _choose_width(self, group: ChannelGroup, price: float) -> None:
        self._widths[group] = counts = self._list_counts(group.width)  # The costs broadcast over all candidates.
        layers = dict.fromkeys(group.producers + group.consumers)
        cost = counts * self._channel_costs[group] + sum(
            self._estimate_cost(item, *self._ranks[item]) for item in layers
        )
        self._widths[group] = counts[(self._analysis.width_errors[group.name][counts] + price * cost).argmin()]

    def _choose_ranks(self, layer: DenseLayer, price: float) -> None:
        candidates, errors = [], []
        for side, width in zip(SIDES, self._get_widths(layer), strict=True):
            curve = self._analysis.rank_errors.get(Site(layer.name, side))
            counts = np.empty(0, int) if curve is None else self._list_counts(width)[:-1]
            candidates.append(np.append(counts, np.inf))
            errors.append(np.append([] if curve is None else curve[counts], 0))
        cost = self._estimate_cost(layer, candidates[0][:, None], candidates[1])
        row, column = np.unravel_index((errors[0][:, None] + errors[1] + price * cost).argmin(), cost.shape)
        self._ranks[layer] = (candidates[0][row], candidates[1][column])

    def _get_widths(self, layer: DenseLayer) -> tuple[Any, Any]:
        source, destination = self._input_groups.get(layer), self._output_groups.get(layer)
        return (
            self._widths[source] if source else layer.weights.shape[1],
            self._widths[destination] if destination else len(layer.weights),
        )

    def _estimate_cost(self, layer: DenseLayer, input_rank: Any, output_rank: Any) -> Any:
        """Return the cost of `layer` with up to two added 1×1 layers. An infinite rank adds none."""
        costs, (input_positions, output_positions) = self._costs, self._positions[layer]
        input_width, output_width = self._get_widths(layer)
        input_rank, output_rank = np.minimum(input_rank, input_width), np.minimum(output_rank, output_width)
        reduction = input_positions * input_rank * (input_width + costs.value_macs) + costs.node_macs
        expansion = output_positions * output_width * (output_rank + costs.value_macs) + costs.node_macs
        is_unchanged = input_rank * output_rank == len(layer.weights) * layer.weights.shape[1]
        group_count = np.where(is_unchanged, layer.conv.geometry["group"] if layer.conv else 1, 1)
        core = output_positions * output_rank * (layer.tap_count * input_rank / group_count + costs.value_macs)
        return core + (input_rank < input_width) * reduction + (output_rank < output_width) * expansion

    def _estimate_channel_cost(self, group: ChannelGroup) -> float:
        """Return the cost of one channel in the nodes between the layers. Activations fuse, and so cost nothing."""
        costs, nodes = self._costs, (node for node in group.nodes if node.op_type in COSTED_OP_TYPES)
        total = sum(
            costs.depthwise_factor * count_node_macs(n) + costs.value_macs * count_elements(n.outputs[0]) for n in nodes
        )
        return total / group.width

    def _estimate_total_cost(self) -> float:
        layer_cost = sum(self._estimate_cost(layer, *ranks) for layer, ranks in self._ranks.items())
        return float(layer_cost + sum(width * self._channel_costs[group] for group, width in self._widths.items()))
