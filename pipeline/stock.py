"""The stock baseline: `torch.onnx.export`, then OpenVINO's defaults, `nncf.quantize` or TensorRT's FP16.

It uses none of SiamEdge's graph optimizations or engine settings.
"""

import contextlib
import io
import logging
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from siamedge.data.synthetic import SyntheticSequence
from siamedge.export.frontends.trace import IR_VERSION, OPSET, suppress_exporter_warnings
from siamedge.export.graph.builder import canonicalize_graph
from siamedge.export.graph.counts import PRODUCT_OP_TYPES, classify_products
from siamedge.export.graph.queries import get_input, get_static_shape
from siamedge.export.lowering.tensorrt.forms import convert_to_flags_opset
from siamedge.export.lowering.tensorrt.fp16_typing import convert_to_typed_fp16
from siamedge.export.lowering.tensorrt.rewrites import lower_for_tensorrt
from siamedge.export.split import split_template_search
from siamedge.models.base import SiameseNetwork, TrackerModel
from siamedge.models.engine import create_torch_network
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.engines.tensorrt.builder import has_precision_flags
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.options import RunOptions
from siamedge.runtime.tracking.track import Track

CALIBRATION_FRAMES = 8


class SearchBranch(torch.nn.Module):
    """The search branch of `network` as a module that `torch.onnx.export` accepts."""

    def __init__(self, network: SiameseNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: torch.Tensor, *features: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.network.search(features, x).values())


@contextlib.contextmanager
def open_stock_jobs(
    model: TrackerModel, bundle: Bundle, options: RunOptions
) -> Iterator[dict[str, Callable[[], object]]]:
    """Yield the stock jobs for `bench`: on TensorRT if `options` allow variants there, or else on OpenVINO."""
    selector = VariantSelector(bundle, options)
    if all(variant_key.backend != "tensorrt" for variant_key in selector.list_available_variants()):
        yield create_openvino_stock_jobs(model, options.threads)
        return
    from siamedge.benchmarks.profiling import stock_tensorrt
    from siamedge.runtime.engines.tensorrt.engine import TensorRTEngine, trt

    engine = selector.create_engine("tensorrt")
    assert isinstance(engine, TensorRTEngine)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "stock.onnx"
        export_stock_graph(model, path, typed=not has_precision_flags(trt))
        with stock_tensorrt.open_stock_jobs(path, engine) as jobs:
            yield jobs


def export_stock_graph(model: TrackerModel, path: Path, *, typed: bool = False) -> None:
    """Write the search network for TensorRT, with the least that it needs to build without plugins.

    That is opset 17 and no InstanceNormalization. If `typed`, for TensorRT 11, every layer is also cast to FP16.
    """
    graph = lower_for_tensorrt(
        canonicalize_graph(_export_search_branch(model, _create_feeds(model, 1)[0], opset_version=OPSET).model)
    )
    ClearMetadataAndDocStringPass()(graph)
    graph.ir_version = IR_VERSION
    ir.save(convert_to_typed_fp16(graph, ()) if typed else convert_to_flags_opset(graph), path)


def _export_search_branch(model: TrackerModel, feed: list[np.ndarray], **options: Any) -> torch.onnx.ONNXProgram:
    with suppress_exporter_warnings():
        arguments = tuple(map(torch.tensor, feed))
        program = torch.onnx.export(
            SearchBranch(model.network).eval(), arguments, dynamo=True, verbose=False, **options
        )
    assert program is not None
    return program


def create_openvino_stock_jobs(model: TrackerModel, threads: int | None = None) -> dict[str, Callable[[], object]]:
    """Return jobs that each run only the search network on OpenVINO, with its inputs already bound."""
    feeds = _create_feeds(model, CALIBRATION_FRAMES)
    return _create_openvino_jobs(_export_search_branch(model, feeds[0]).model, feeds, threads)


def create_onnx_stock_jobs(
    unsplit: ir.Model, threads: int | None = None, *, float_correlation: bool = False
) -> dict[str, Callable[[], object]]:
    """As `create_openvino_stock_jobs`, for the graph of an ONNX source. Its input normalization is not timed.

    `float_correlation` excludes the correlations from quantization. OpenVINO cannot compile FEAR's in INT8.
    """
    search = split_template_search(unsplit)[1]
    pixels = get_input(next(node for node in search.graph if node.op_type in PRODUCT_OP_TYPES))
    graph = ir.convenience.extract(search.graph, [pixels, *search.graph.inputs[1:]], list(search.graph.outputs))
    rng = np.random.default_rng(0)
    feeds = [
        [rng.standard_normal(get_static_shape(value), np.float32) for value in graph.inputs]
        for _ in range(CALIBRATION_FRAMES)
    ]
    float_names = [
        str(node.name)
        for node, kind in classify_products(search).items()
        if float_correlation and kind == "correlation"
    ]
    return _create_openvino_jobs(ir.Model(graph, ir_version=search.ir_version), feeds, threads, float_names)


def _create_openvino_jobs(
    model: ir.Model, feeds: list[list[np.ndarray]], threads: int | None, float_names: Collection[str] = ()
) -> dict[str, Callable[[], object]]:
    import nncf
    import openvino as ov

    from siamedge.calibration.quantizers.nncf_quantizer import IgnoredScope

    with tempfile.TemporaryDirectory() as directory, suppress_exporter_warnings():
        ir.save(model, path := Path(directory) / "search.onnx")
        core = ov.Core()
        graph = core.read_model(path)
        scope = IgnoredScope(names=list(float_names), validate=False)
        nncf.nncf_logger.setLevel(logging.ERROR)
        with contextlib.redirect_stdout(io.StringIO()):
            graphs = {
                "stock default": graph,
                "stock nncf": nncf.quantize(graph, nncf.Dataset(feeds), subset_size=len(feeds), ignored_scope=scope),
            }
        jobs: dict[str, Callable[[], object]] = {}
        for name, stock_graph in graphs.items():
            request = core.compile_model(
                stock_graph, "CPU", {"INFERENCE_NUM_THREADS": threads} if threads else {}
            ).create_infer_request()
            request.infer(feeds[0])
            jobs[name] = request.infer
    return jobs


@torch.no_grad()
def _create_feeds(model: TrackerModel, frame_count: int) -> list[list[np.ndarray]]:
    """Return search inputs from generated video. Only speed is compared, so their content does not matter."""
    network, scene, track = model.network, SyntheticSequence(frame_count), Track(create_torch_network(model))
    track.init(scene.render_frame(0), scene.boxes[0])
    features = network.template(network.convert_opencv_crops(torch.from_numpy(track.local_search.template_crop[None])))
    feeds = []
    for frame in scene:
        track.update(frame)
        crops = network.convert_opencv_crops(torch.from_numpy(track.local_search.sessions[0].crops))
        feeds.append([tensor.contiguous().numpy() for tensor in (crops, *features)])
    return feeds
