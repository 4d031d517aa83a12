"""Validating the saved graphs, on real engines, against the source network."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np
import onnx_ir as ir

from siamedge.data.synthetic import SyntheticSequence
from siamedge.export.graph.counts import PRODUCT_OP_TYPES
from siamedge.export.graph.queries import get_node_scope
from siamedge.runtime.bundle.manifest import Backend, GraphEntry
from siamedge.runtime.bundle.settings import PointsSettings, TrackingSettings
from siamedge.runtime.decoders import create_decoder
from siamedge.runtime.engines import Arrays, EngineOptions, open_engine
from siamedge.runtime.errors import EngineError, ExportError
from siamedge.runtime.inference.encoder import TemplateEncoder
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.inference.probes import find_worst_output_error, run_probes
from siamedge.runtime.preprocessing.crop import Cropper
from siamedge.runtime.preprocessing.geometry import create_geometry

TOLERANCE = 1e-3
VALIDATION_BACKENDS: tuple[Backend, ...] = ("onnxruntime", "openvino")


def generate_probe_crops(tracking: TrackingSettings) -> dict[str, np.ndarray]:
    """Return the template and search crops of two synthetic targets, as uint8 (2, side, side, 3) by role."""
    geometry = create_geometry(tracking)
    crop_sizes = {"template": tracking.template_px, "search": tracking.search_px}
    probes = {role: np.zeros((2, side, side, 3), np.uint8) for role, side in crop_sizes.items()}
    for seed in range(2):
        sequence = SyntheticSequence(3, seed=100 + seed)
        cropper = Cropper(sequence.render_frame(0), sequence.boxes[0], geometry)
        center_box = geometry.from_initial_box(sequence.boxes[0])
        cropper.crop_template(sequence.render_frame(0), center_box, probes["template"][seed])
        cropper.crop_search(sequence.render_frame(2), center_box, probes["search"][seed])
    return probes


def check_reference_outputs(probes: Arrays, tracking: TrackingSettings) -> None:
    """Check that the source network's outputs in `probes` are valid inputs of the decoder.

    Raises:
        ExportError: If an output is not finite, has a batch size other than 1, or fails the decoder's validation.
    """
    if nonfinite_names := [key for key, array in probes.items() if not np.isfinite(array).all()]:
        raise ExportError(
            f"The source network outputs NaN or infinity in {nonfinite_names[0]}. Check the checkpoint's training."
        )
    maps = {name: probes[f"{tracking.search_px}/{name}"] for name in tracking.get_output_channels()}
    if min(map(len, maps.values())) != len(probes["search"]):
        raise ExportError(
            f"Each map must have a batch size of 1, but the probes give {[a.shape for a in maps.values()]}."
        )
    create_decoder(tracking, next(iter(maps.values())).shape[-1]).validate_outputs(maps)


def check_inferred_logit(search_graph: Path, probes: Arrays, tracking: TrackingSettings, *, is_trained: bool) -> None:
    """Check that a points head's single `cls` channel, for which the spec gives no `score_type`, holds a logit.

    A trained logit is negative on the background. A random one need not be, so it must also follow a Sigmoid.

    Raises:
        ExportError: If `cls` looks like a probability.
    """
    if not isinstance(tracking, PointsSettings) or tracking.score_type != "logit":
        return
    scores = probes[f"{tracking.search_px}/cls"]
    if (
        scores.min() >= 0
        and scores.max() <= 1
        and (is_trained or _follows_sigmoid(ir.load(search_graph).graph.outputs[0]))
    ):
        raise ExportError(
            f"'cls' has one channel with values from {scores.min():.3g} to {scores.max():.3g}, which look like "
            'probabilities. Set score_type = "probability" in the spec, or "logit" if they are before a sigmoid.'
        )


def _follows_sigmoid(value: ir.Value | None) -> bool:
    """Return whether a Sigmoid or a Softmax lies between `value` and the last layer before it."""
    node = value.producer() if value is not None else None
    if node is None or node.op_type in PRODUCT_OP_TYPES:
        return False
    return node.op_type in ("Sigmoid", "Softmax") or any(map(_follows_sigmoid, node.inputs))


def check_graphs(
    directory: Path, graphs: list[GraphEntry], probes: Arrays, tracking: TrackingSettings
) -> LoadedNetwork:
    """Compare the saved graphs' outputs on each CPU backend with those of the source network.

    Args:
        directory: The directory of the graph files.
        graphs: The template graph, the full-size search graph, and any smaller search graphs.
        probes: The input crops and the expected outputs.
        tracking: The settings of the decoder.

    Returns:
        The full-size graphs as loaded on the last backend. The caller closes them.

    Raises:
        ExportError: If a backend cannot run a graph, or an output differs by more than `TOLERANCE`.
    """
    for backend in VALIDATION_BACKENDS:
        engine = open_engine(backend, EngineOptions())
        try:
            template = engine.load(directory / graphs[0].file, graphs[0], "fp32")
            search = engine.load(directory / graphs[1].file, graphs[1], "fp32")
            small_searches = (engine.load(directory / entry.file, entry, "fp32") for entry in graphs[2:])
            outputs = run_probes(template, chain([search], small_searches), probes)
        except EngineError as error:
            raise ExportError(
                _describe_unsupported_operator(error, backend, [directory / graph.file for graph in graphs])
            ) from error
        worst_error, output_name = find_worst_output_error(outputs, probes, tracking)
        if worst_error > TOLERANCE:
            raise ExportError(
                f"On {backend}, output {output_name} differs from the source network's by {worst_error:.3g} "
                f"(tolerance {TOLERANCE}). "
                "Check the model for randomness, or for Python code that depends on pixel values."
            )
    return LoadedNetwork(backend, create_decoder(tracking, graphs[1].score_map_size), TemplateEncoder(template), search)


def _describe_unsupported_operator(error: EngineError, backend: str, files: Iterable[Path]) -> str:
    """Return a message that adds the failing operator's module, which engines do not report, to `error`."""
    words = set("".join(c if c.isalnum() else " " for c in str(error.__cause__)).split())
    nodes = [node for file in files for node in ir.load(file).graph if node.op_type in words]
    matching_nodes = [node for node in nodes if str(node.name) in str(error.__cause__)] or nodes
    if not matching_nodes:
        return str(error)
    node = matching_nodes[0]
    return f"{backend} cannot run the operator {node.op_type} in {get_node_scope(node)}. Replace it in the model."
