"""The sources that can be exported: a built-in network's checkpoint, a custom module, or ONNX files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from siamedge.export.frontends.onnx_import import OnnxNetwork, UnsplitGraph
from siamedge.export.frontends.trace import trace_network
from siamedge.export.graph.queries import find_search_dependent_values, get_attribute, get_static_shape
from siamedge.models.base import TrackerModel
from siamedge.models.calls import CallSpec
from siamedge.models.custom import adapt_module, load_custom_model
from siamedge.models.engine import TorchGraph
from siamedge.models.registry import load_model
from siamedge.models.spec import ModelSpec, OutputShapes, read_spec
from siamedge.runtime.bundle.settings import BoxSettings, CenterSettings, TrackingSettings
from siamedge.runtime.engines import CompiledGraph
from siamedge.runtime.errors import InputError
from siamedge.runtime.files import compute_digest, hash_file

# The sizes of the adaptive tracker's smaller search crops, as fractions of the full score map's span.
SMALL_SPAN_FRACTIONS = (0.65, 0.45)
MIN_SCORE_MAP_SIZE = 5
# A crop that is barely larger than the template loses the context that the networks rely on.
MIN_CONTEXT_PX = 32
SpecLike = str | Path | Mapping[str, Any]


@dataclass(frozen=True)
class ExportSource:
    """A network in the form that export needs, whatever it was loaded from."""

    model_fields: Mapping[str, Any]
    """The fields of the manifest's `ModelEntry` that the source determines."""
    tracking_settings: TrackingSettings
    build_unsplit_graph: Callable[[int], ir.Model]
    """Takes `search_px`, and returns a new graph that takes both crops."""
    create_reference_graphs: Callable[[bool], list[CompiledGraph]]
    """Returns the source's template graph, its full-size search graph and, if passed True, its smaller ones."""
    model: TrackerModel | None = None
    """The PyTorch model. None for ONNX files."""
    spec: ModelSpec | None = None
    """The spec of a custom or ONNX network."""


SourceLike = str | Path | torch.nn.Module | TrackerModel | ExportSource


def load_export_source(
    source: SourceLike,
    *,
    model: str | None = None,
    spec: SpecLike | None = None,
    head: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
) -> ExportSource:
    """Load `source` for export. A `TrackerModel` or an `ExportSource` is used as it is.

    Args:
        source: The path of a checkpoint or an ONNX file, or an `nn.Module` with its weights loaded.
        model: A built-in family, which overrides detection, or the `package.module:factory` of a custom network.
        spec: A TOML file, the name of a preset, or a dictionary. Required for custom and ONNX networks.
        head: The second ONNX file, if `source` is an ONNX backbone or template graph.
        settings: Settings that override those of the checkpoint, `spec` and the defaults.

    Raises:
        InputError: If `spec` is missing or invalid, or a setting is invalid.
        CheckpointError: If a file is unreadable or does not fit the network.
        ExportError: If the network cannot be converted to ONNX.
    """
    if isinstance(source, ExportSource):
        return source
    if isinstance(source, TrackerModel):
        return _create_torch_source(source)
    if not isinstance(source, torch.nn.Module) and (head or Path(source).suffix.lower() == ".onnx"):
        return _create_onnx_source(Path(source), Path(head) if head else None, spec, settings)
    if not isinstance(source, torch.nn.Module) and ":" not in (model or ""):
        if spec is not None:
            raise InputError(
                "`spec` is only for a custom network. Set `model` to package.module:factory, or use `settings`."
            )
        return _create_torch_source(load_model(source, model, settings))
    model_spec = None if spec is None else read_spec(spec, settings)
    custom_model = (
        adapt_module(source, model_spec)
        if isinstance(source, torch.nn.Module)
        else load_custom_model(Path(source), str(model), model_spec)
    )
    assert model_spec is not None
    unsplit = trace_network(
        custom_model.network, custom_model.tracking_settings.template_px, custom_model.tracking_settings.search_px
    )
    model_spec = model_spec.model_copy(update={"tracking_settings": custom_model.tracking_settings})
    custom_model = replace(custom_model, tracking_settings=_infer_settings(model_spec, unsplit))
    return replace(_create_torch_source(custom_model, unsplit), spec=model_spec)


def _create_torch_source(model: TrackerModel, traced: ir.Model | None = None) -> ExportSource:
    tracking, network = model.tracking_settings, model.network.eval()

    def build_unsplit_graph(search_px: int) -> ir.Model:
        return (
            traced.clone()
            if traced and search_px == tracking.search_px
            else trace_network(network, tracking.template_px, search_px)
        )

    def create_reference_graphs(include_small: bool) -> list[CompiledGraph]:
        crop_sizes = [tracking.search_px, *(_select_small_search_sizes(model) if include_small else ())]
        return [
            TorchGraph(model, tracking.template_px, is_template=True),
            *(TorchGraph(model, side) for side in crop_sizes),
        ]

    if _measure_score_map_size(model, tracking.search_px, raise_input_error=True) is None:
        raise InputError(f"{model.name} does not run on these crop sizes. Check template_px and search_px.")
    model_fields = {
        "name": model.name,
        "color": network.color,
        "structure": model.structure,
        "parameters": model.parameters,
    }
    return ExportSource(
        model_fields | {"checkpoint_sha256": model.checkpoint_sha256},
        tracking,
        build_unsplit_graph,
        create_reference_graphs,
        model,
    )


def _create_onnx_source(
    path: Path, head: Path | None, spec: SpecLike | None, settings: Mapping[str, Any] | None
) -> ExportSource:
    network = OnnxNetwork(path, head)
    model_spec = None if spec is None else read_spec(spec, settings, network.default_settings, for_onnx=True)
    unsplit, outputs, original = network.import_graph(model_spec)
    assert model_spec is not None
    tracking = _infer_settings(model_spec, unsplit)
    hashes = [hash_file(file) for file in (path, head) if file]
    model_fields = {
        "name": path.stem,
        "color": model_spec.input_spec.color,
        "structure": model_spec.model_copy(update={"calls": CallSpec()}).to_structure(outputs),
        "checkpoint_sha256": compute_digest(hashes) if head else hashes[0],
    }
    graphs: list[CompiledGraph] = [UnsplitGraph(tracking.template_px), UnsplitGraph(tracking.search_px, original)]
    return ExportSource(model_fields, tracking, lambda _: unsplit.clone(), lambda _: graphs, spec=model_spec)


def _infer_settings(spec: ModelSpec, unsplit: ir.Model) -> TrackingSettings:
    """Return the spec's tracking settings, with those that it omits and that the graph determines."""
    shapes: OutputShapes = {str(value.name): get_static_shape(value) for value in unsplit.graph.outputs}
    settings = spec.model_copy(update={"outputs": {}, "ignored_outputs": ()}).infer_settings(shapes).tracking_settings
    if isinstance(settings, CenterSettings):  # Its cells tile the search crop.
        stride_px = min(max(round(settings.search_px / shapes["score"][-1]), 1), 64)
        if "stride_px" in spec.given_keys and settings.stride_px != stride_px:
            raise InputError(
                f"The spec has stride_px={settings.stride_px}, but {shapes['score'][-1]} cells across "
                f"search_px={settings.search_px} have a stride of {stride_px}. Remove stride_px."
            )
    elif "stride_px" in spec.given_keys or isinstance(settings, BoxSettings):
        return settings
    else:
        stride_px = _compute_layer_stride(unsplit)
    return settings.model_copy(update={"stride_px": stride_px})


def _compute_layer_stride(unsplit: ir.Model) -> int:
    """Return the product of the strides of the layers between the search crop and the first output."""
    search_values = find_search_dependent_values(unsplit)
    strides: dict[ir.Value | None, float] = {}
    for node in unsplit.graph:
        stride = max((strides.get(value, 1.0) for value in node.inputs if value in search_values), default=1.0)
        step = get_attribute(node, "strides", [1])[0]
        stride *= 1 / step if node.op_type == "ConvTranspose" else step
        if node.op_type in ("Resize", "DepthToSpace", "SpaceToDepth") and node.outputs[0] in search_values:
            raise InputError(
                f"The network resamples its feature maps in {node.name}, so its stride is unknown. "
                "Give stride_px in the spec."
            )
        strides |= dict.fromkeys(node.outputs, stride)
    output_stride = strides[unsplit.graph.outputs[0]]
    if not (output_stride.is_integer() and 2 <= output_stride <= 64):
        raise InputError("The network's stride cannot be read from its layers. Give stride_px in the spec.")
    return int(output_stride)


@torch.no_grad()
def _measure_score_map_size(model: TrackerModel, search_px: int, *, raise_input_error: bool = False) -> int | None:
    """Return the side of the score map for `search_px`, or None if the network fails on that size."""
    z, x = (torch.zeros(1, 3, side, side) for side in (model.tracking_settings.template_px, search_px))
    try:
        return int(next(iter(model.network(z, x).values())).shape[-1])
    except InputError:
        if raise_input_error:
            raise
        return None
    except (RuntimeError, ValueError, AssertionError, IndexError):
        return None


def _select_small_search_sizes(model: TrackerModel) -> list[int]:
    """Return the valid search crop size nearest to each of `SMALL_SPAN_FRACTIONS`, largest first."""
    tracking = model.tracking_settings
    full_map_size = _measure_score_map_size(model, tracking.search_px) or 0
    crop_sizes = {
        map_size: tracking.search_px - (full_map_size - map_size) * tracking.stride_px
        for map_size in range(MIN_SCORE_MAP_SIZE, full_map_size)
    }
    selected_sizes = set()
    for span in SMALL_SPAN_FRACTIONS:
        nearest = sorted(crop_sizes, key=lambda map_size: abs(map_size - 1 - span * (full_map_size - 1)))[:4]
        valid_sizes = (
            crop_sizes[n]
            for n in nearest
            if crop_sizes[n] >= tracking.template_px + MIN_CONTEXT_PX
            and _measure_score_map_size(model, crop_sizes[n]) == n
        )
        selected_sizes.add(next(valid_sizes, 0))
    return sorted(selected_sizes - {0}, reverse=True)
