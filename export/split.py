"""Splitting a graph of both crops at the last tensors that depend only on the template."""

import onnx_ir as ir

from siamedge.export.graph.builder import GraphBuilder, canonicalize_graph
from siamedge.export.graph.queries import find_dependent_values
from siamedge.runtime.bundle.manifest import (
    NEXT_PREFIX,
    ONLINE_TEMPLATE_CROP,
    SEARCH_CROP,
    STATE_PREFIX,
    TEMPLATE_CROP,
)
from siamedge.runtime.errors import ExportError

INITIAL_PREFIX = "initial_"
"""For each input `state_N`, an unsplit graph has the outputs `next_state_N` and `initial_state_N`."""


def split_template_search(unsplit: ir.Model) -> tuple[ir.Model, ir.Model]:
    """Return the template graph and the search graph. The outputs of the first are inputs of the second.

    The boundary values of `unsplit` may be renamed in place.

    Raises:
        ExportError: If an output does not depend on both crops.
    """
    if any(str(value.name).startswith(STATE_PREFIX) for value in unsplit.graph.inputs):
        unsplit = unsplit.clone()
    inputs = {str(value.name): value for value in unsplit.graph.inputs}
    templates = [inputs[name] for name in (TEMPLATE_CROP, ONLINE_TEMPLATE_CROP) if name in inputs]
    states = [value for name, value in inputs.items() if name.startswith(STATE_PREFIX)]
    initial_states = [_copy_output(unsplit, f"{INITIAL_PREFIX}{value.name}") for value in states]
    next_states = [_copy_output(unsplit, f"{NEXT_PREFIX}{value.name}") for value in states]
    maps = [value for value in unsplit.graph.outputs if value not in (*initial_states, *next_states)]
    template_values = find_dependent_values(templates)
    seeded_states = [state for state, initial in zip(states, initial_states, strict=True) if initial in template_values]
    if not set(maps) <= find_dependent_values([inputs[SEARCH_CROP]]) & find_dependent_values(templates + seeded_states):
        raise ExportError(
            "An output does not depend on both crops, so the trace recorded one as a constant. "
            "Check the model's code, and that it has not cached a template before export."
        )
    search_values = find_dependent_values([inputs[SEARCH_CROP], *states, *next_states])
    operands = (value for node in unsplit.graph if node.outputs[0] in search_values for value in node.inputs)
    boundary_values = list(
        dict.fromkeys(v for v in operands if v is not None and v in template_values and v not in search_values)
    )
    for index, value in enumerate(boundary_values):
        if value.is_graph_input():  # A tensor cannot be both the input and an output of the template graph.
            search_uses = [use for use in value.uses() if use.node.outputs[0] in search_values]
            boundary_values[index] = GraphBuilder(unsplit, "template").add_node("Identity", value)
            for use in search_uses:
                use.node.replace_input_with(use.idx, boundary_values[index])
    canonicalize_graph(unsplit)
    for index, value in enumerate(boundary_values):
        value.name = f"template_{index}"
    template = _extract_graph(unsplit, "template", templates, [*boundary_values, *initial_states])
    for value in template.graph.outputs:
        value.name = str(value.name).removeprefix(INITIAL_PREFIX)
    search_inputs = [inputs[SEARCH_CROP], *boundary_values, *states]
    return template, _extract_graph(unsplit, "search", search_inputs, [*maps, *next_states])


def _copy_output(model: ir.Model, name: str) -> ir.Value:
    """Give the output `name` a node of its own, since its value may be a constant or belong to the other graph."""
    index, value = next((index, value) for index, value in enumerate(model.graph.outputs) if value.name == name)
    value.name = f"{name}_source"
    model.graph.outputs[index] = copy = GraphBuilder(model, "state").add_node("Identity", value)
    copy.name, copy.type, copy.shape = name, value.type, value.shape
    return copy


def _extract_graph(unsplit: ir.Model, name: str, inputs: list[ir.Value], outputs: list[ir.Value]) -> ir.Model:
    graph = ir.convenience.extract(unsplit.graph, inputs, outputs)
    graph.name = name
    for key in sorted(graph.initializers):  # `extract` orders them by memory address.
        graph.initializers.add(graph.initializers.pop(key))
    return canonicalize_graph(ir.Model(graph, ir_version=unsplit.ir_version, producer_name="siamedge"))
