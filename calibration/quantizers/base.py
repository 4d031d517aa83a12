"""The quantizer interface of the mixed-precision search."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

import onnx_ir as ir

from siamedge.calibration.samples import GraphSample
from siamedge.export.graph.counts import classify_products, count_node_macs
from siamedge.export.graph.queries import count_elements, find_dependent_values, find_grid_nodes, get_input
from siamedge.export.writer import BundleWriter
from siamedge.runtime.bundle.manifest import GraphEntry
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.engines import CompiledGraph, Engine

# INT8 saves no time on a layer with a smaller fraction of the MACs, or on one that uses each weight once.
MIN_MAC_FRACTION = 1e-4
# The errors of an output layer reach the box directly, so it must save more.
MIN_OUTPUT_MAC_FRACTION = 1e-2


class Quantizer(ABC):
    """Collects the activation ranges of one graph once, and builds it with any subset of layers in INT8."""

    layers: dict[str, int]
    """The multiply-accumulates of each layer that may be INT8, in the graph's order."""

    def __init__(self, bundle: Bundle, entry: GraphEntry, samples: Sequence[GraphSample], engine: Engine) -> None:
        self.entry, self.engine = entry, engine

    def create_fallback(self) -> "Quantizer | None":
        """Return the quantizer of an equivalent form for devices on which this one is slow, if there are any."""
        return None

    @abstractmethod
    def compile_graph(self, int8_names: Collection[str], *, isolated: bool = False) -> CompiledGraph:
        """Return the graph with the layers `int8_names` in INT8, on the target's engine or its simulator.

        If `isolated`, the other layers run in FP32, so that the error is that of `int8_names` only.
        """

    @abstractmethod
    def save_graphs(self, int8_names: Collection[str], writer: BundleWriter) -> list[GraphEntry]:
        """Write the graph with the layers `int8_names` in INT8, and return the manifest entries of its files."""


def find_quantizable_layers(model: ir.Model) -> dict[str, int]:
    """Return the MACs of constant-weight layers by name, excluding correlations, attention and sampling grids."""
    macs = {node: count_node_macs(node) for node, kind in classify_products(model).items() if kind == "layer"}
    total_macs, grid_nodes, layer_inputs = (
        sum(macs.values()),
        find_grid_nodes(model),
        {get_input(node) for node in macs},
    )

    def benefits_from_int8(node: ir.Node) -> bool:
        fraction = macs[node] / total_macs if macs[node] > count_elements(node.inputs[1]) else 0
        return fraction >= MIN_OUTPUT_MAC_FRACTION or (
            fraction >= MIN_MAC_FRACTION
            and not node.outputs[0].is_graph_output()  # A score map reaches later layers through its peak.
            and bool(find_dependent_values(node.outputs) & layer_inputs)
        )

    candidates = (node for node in macs if node not in grid_nodes and get_input(node, 1).const_value is not None)
    return {str(node.name): macs[node] for node in candidates if benefits_from_int8(node)}
