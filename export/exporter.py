"""Exporting a network to an FP32 bundle."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import onnx_ir as ir

from siamedge.export.frontends.sources import ExportSource, SourceLike, SpecLike, load_export_source
from siamedge.export.graph.counts import count_operations
from siamedge.export.graph.queries import get_static_shape
from siamedge.export.passes import build_optimized_graphs
from siamedge.export.split import split_template_search
from siamedge.export.staging import stage_bundle
from siamedge.export.state_check import check_consecutive_frames
from siamedge.export.tracking_check import check_tracking
from siamedge.export.validation import check_graphs, check_inferred_logit, check_reference_outputs, generate_probe_crops
from siamedge.export.writer import BundleWriter
from siamedge.models.spec import resolve_spec
from siamedge.runtime.bundle.manifest import PEAK_INDEX, PROBES, GraphEntry, ModelEntry
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.decoders import create_decoder
from siamedge.runtime.engines import BACKENDS, parse_backends
from siamedge.runtime.inference.probes import run_probes, select_probe_cells
from siamedge.runtime.io.overwrite import check_outputs
from siamedge.runtime.registry import resolve_reference
from siamedge.runtime.system.hardware import get_package_versions

log = logging.getLogger("siamedge")

TOOLS = ("siamedge", "torch", "onnx", "onnxscript", "onnxsim", "onnxruntime", "openvino")
WEIGHTS_FILE = "weights.bin"


def export(
    source: SourceLike,
    output: str | Path,
    *,
    model: str | None = None,
    spec: SpecLike | None = None,
    head: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    targets: Iterable[str] = (),
    adaptive: bool = True,
    allow_untrained: bool = False,
) -> Bundle:
    """Export a network to a bundle, compare the bundle with its source, and check that it tracks a target.

    Args:
        source: The path of a checkpoint or an ONNX file, or an `nn.Module` with its weights loaded.
        output: The bundle directory to write.
        model: A built-in family, which overrides detection, or the `package.module:factory` of a custom network.
        spec: A TOML file, the name of a preset, or a dictionary. Required for custom and ONNX networks.
        head: The second ONNX file, if `source` is an ONNX backbone or template graph.
        settings: Structure and tracking settings that override those of the checkpoint, `spec` and the defaults.
        targets: "tensorrt" adds TensorRT's FP32 and FP16 graphs. Every bundle runs on the CPU backends.
        adaptive: Whether to add the smaller search graphs.
        allow_untrained: Skip the tracking check, for random weights. Such a bundle never passes verification.

    Returns:
        The bundle at `output`.

    Raises:
        InputError: If an argument or a setting is invalid, or `output` would overwrite an input.
        CheckpointError: If `source` is unreadable or does not fit the network.
        ExportError: If the graphs differ from the network, or the tracker does not follow a generated target.
        BundleError: If `output` exists and is not a bundle.
    """
    targets = parse_backends(targets)
    input_paths = [path for path in (source, head, resolve_spec(spec)) if isinstance(path, str | Path)]
    check_outputs([], input_paths, output_directories=[output])
    with stage_bundle(Path(output)) as staging_directory:
        export_source = load_export_source(source, model=model, spec=spec, head=head, settings=settings)
        writer = BundleWriter(staging_directory)
        bundle = _write_portable_bundle(export_source, writer, adaptive=adaptive, allow_untrained=allow_untrained)
        _write_lowered_graphs(bundle, targets, writer)
    return Bundle(output)


def _write_portable_bundle(
    source: ExportSource, writer: BundleWriter, *, adaptive: bool, allow_untrained: bool
) -> Bundle:
    """Write and validate the FP32 graphs, then write the probes and the manifest."""
    tracking = source.tracking_settings
    reference_template, *reference_searches = source.create_reference_graphs(adaptive)
    probes = generate_probe_crops(tracking)
    probes |= run_probes(reference_template, reference_searches, probes)
    check_reference_outputs(probes, tracking)

    graphs, count_fields = _write_full_size_graphs(source, writer)
    if PEAK_INDEX in graphs[1].outputs:
        probes |= select_probe_cells(probes, graphs[1])
    if source.spec and "score_type" not in source.spec.given_keys:
        check_inferred_logit(writer.directory / graphs[1].file, probes, tracking, is_trained=not allow_untrained)
    for search_px in (graph.crop_px for graph in reference_searches[1:]):
        template, search = build_optimized_graphs(_build_unsplit_graph(source, search_px))
        # All search graphs share one template graph, so a size that needs other template features is omitted.
        if {value.name: get_static_shape(value) for value in template.graph.outputs} == graphs[0].outputs:
            graphs.append(writer.add_graph(search, f"search-{search_px}.onnx", WEIGHTS_FILE))

    log.info("Checking the graphs against the network")
    with closing(check_graphs(writer.directory, graphs, probes, tracking)) as exported_network:
        check_consecutive_frames(source.model, exported_network)
        if not allow_untrained:
            log.info("Tracking a generated target")
            check_tracking(exported_network)
    writer.add_arrays(PROBES, probes)
    fields = {"untrained": allow_untrained, "default_settings": source.spec.list_default_keys() if source.spec else ()}
    model = ModelEntry.model_validate({**count_fields, **fields, **source.model_fields})
    return writer.update(model=model, tracking=tracking, tools=get_package_versions(*TOOLS), graphs=graphs)


def _write_full_size_graphs(source: ExportSource, writer: BundleWriter) -> tuple[list[GraphEntry], dict[str, Any]]:
    """Return the entries of the template and search graphs, and `ModelEntry`'s counts from before optimization."""
    unsplit = _build_unsplit_graph(source, source.tracking_settings.search_px)
    template_counts, search_counts = map(count_operations, split_template_search(unsplit))
    count_fields = {
        "parameters": count_operations(unsplit).parameters,
        "counts": {"template": template_counts, "search": search_counts},
    }
    decoder = create_decoder(source.tracking_settings, get_static_shape(unsplit.graph.outputs[0])[-1])
    template, search = build_optimized_graphs(unsplit, decoder)
    template_entry = writer.add_graph(template, "template.onnx", WEIGHTS_FILE)
    return [template_entry, writer.add_graph(search, "search.onnx", WEIGHTS_FILE)], count_fields


def _build_unsplit_graph(source: ExportSource, search_px: int) -> ir.Model:
    log.info("Exporting %s for %d-pixel search crops", source.model_fields["name"], search_px)
    return source.build_unsplit_graph(search_px)


def _write_lowered_graphs(bundle: Bundle, targets: Iterable[str], writer: BundleWriter) -> None:
    """Add the backend-specific forms of the graphs of `bundle`, for each of `targets` that has a lowering."""
    for target in targets:
        if lower_graph := resolve_reference(BACKENDS[target].lowering):
            log.info("Writing the graphs for %s", target)
            lowered = [new for entry in bundle.manifest.graphs for new in lower_graph(bundle, entry, writer, ())]
            writer.update(graphs=[*writer.manifest.graphs, *lowered])
