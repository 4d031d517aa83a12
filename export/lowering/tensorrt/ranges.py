"""TensorRT's FP32 and FP16 graphs, with the FP16 overflow ranges measured on generated and real inputs."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain

import numpy as np
import onnx_ir as ir

from siamedge.export.graph.builder import GraphBuilder, canonicalize_graph
from siamedge.export.lowering.tensorrt.forms import save_forms
from siamedge.export.lowering.tensorrt.fp32_selection import select_fp32_nodes
from siamedge.export.lowering.tensorrt.rewrites import lower_for_tensorrt
from siamedge.export.writer import BundleWriter, load_graph
from siamedge.runtime.bundle.manifest import PROBES, SEARCH_CROP, GraphEntry
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.engines import Arrays
from siamedge.runtime.engines.onnxruntime import OnnxRuntimeGraph, open_session
from siamedge.runtime.preprocessing.crop import crop_center

CHECKERBOARD_CELL_PX = 8


def generate_extreme_crops(side_px: int) -> np.ndarray:
    """Return black, white, saturated noise and a checkerboard, as uint8 (4, side_px, side_px, 3)."""
    crops = np.zeros((4, side_px, side_px, 3), np.uint8)
    crops[1] = 255
    crops[2] = 255 * np.random.default_rng(0).integers(0, 2, crops[2].shape)
    crops[3] = 255 * ((np.indices((side_px, side_px)) // CHECKERBOARD_CELL_PX).sum(0) % 2)[..., None]
    return crops


def generate_feeds(bundle: Bundle, search_px: int) -> Iterator[Arrays]:
    """Yield search graph inputs for the probes and the extreme crops. Matching pairs maximize the correlation."""
    probes, entry = bundle.load_arrays(PROBES), bundle.get_fp32_graph_entry("template")
    templates = chain(probes["template"], generate_extreme_crops(entry.crop_px))
    searches = chain(crop_center(probes["search"], search_px), generate_extreme_crops(search_px))
    with closing(OnnxRuntimeGraph(bundle.get_graph_path(entry), entry).create_session()) as session:
        for template_crop, search_crop in zip(templates, searches, strict=True):
            session.crops[0] = template_crop
            yield {SEARCH_CROP: search_crop[None], **session.run()}


def measure_peaks(model: ir.Model, feeds: Iterable[Arrays]) -> dict[str, float]:
    """Return the largest magnitude over `feeds` of each float tensor that the graph takes or computes."""
    model = canonicalize_graph(model.clone())
    values = chain(model.graph.inputs, (value for node in model.graph for value in node.outputs))
    tensors = [value for value in values if value.dtype == ir.DataType.FLOAT]
    builder = GraphBuilder(model, "peak")
    for value in tensors:  # Reducing inside the graph keeps only one activation in memory at a time.
        model.graph.outputs.append(builder.add_node("ReduceMax", builder.add_node("Abs", value), keepdims=0))
    session = open_session(ir.to_proto(canonicalize_graph(model)).SerializeToString())
    peaks = np.max([session.run(None, dict(feed))[-len(tensors) :] for feed in feeds], 0)
    return {str(value.name): float(peak) for value, peak in zip(tensors, np.nan_to_num(peaks, nan=np.inf), strict=True)}


def find_fp32_nodes(bundle: Bundle, model: ir.Model, search_px: int, feeds: Iterable[Arrays] = ()) -> set[str]:
    """Return the names of the nodes of a lowered search graph that need FP32 on generated inputs or on `feeds`."""
    return select_fp32_nodes(model, measure_peaks(model, chain(generate_feeds(bundle, search_px), feeds)))


def write_float_graphs(
    bundle: Bundle, entry: GraphEntry, writer: BundleWriter, feeds: Iterable[Arrays] = ()
) -> list[GraphEntry]:
    """Write the FP32 and FP16 forms of the graph `entry` into `writer`. A template graph has only FP32."""
    model = lower_for_tensorrt(load_graph(bundle, entry))
    if entry.role == "template":
        return save_forms(model, "fp32", (), writer)
    fp32_names = find_fp32_nodes(bundle, model, entry.crop_px, feeds)
    return save_forms(model, "fp16", fp32_names, writer, compressed=entry.compressed)
