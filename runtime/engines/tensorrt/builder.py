"""Building one TensorRT engine in this process. `trt` is NVIDIA's module, of any release from 8.6."""

import logging
import os
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from siamedge.runtime.bundle.manifest import GraphEntry, Precision
from siamedge.runtime.errors import EngineError, InputError
from siamedge.runtime.inference.cache import Cache

builder_log = logging.getLogger("siamedge.tensorrt")

# A 4 GB board shares its memory with the desktop and the camera.
WORKSPACE_BYTES = 512 << 20
# A failed build ends with generic messages, which follow the one that names the layer.
QUOTED_ERROR_COUNT = 3


@dataclass(frozen=True)
class BuildRequest:
    """An ONNX file, and the precision to build it in."""

    path: Path
    precision: Precision
    typed: bool = False
    fp32_layers: tuple[str, ...] = ()
    stock: bool = False
    """Leave the builder's settings at NVIDIA's defaults, as `trtexec --fp16` does."""
    optimization_level: int = field(default_factory=lambda: get_optimization_level())

    @staticmethod
    def from_entry(path: Path, entry: GraphEntry) -> "BuildRequest":
        return BuildRequest(path, entry.precision, entry.typed, entry.fp32_layers)


def get_major_version(trt: Any) -> int:
    return int(trt.__version__.partition(".")[0])


def has_precision_flags(trt: Any) -> bool:
    """TensorRT 11 and TensorRT for RTX take the precision from the graph only."""
    return get_major_version(trt) in (8, 9, 10)


def list_forms(trt: Any, graphs: list[GraphEntry]) -> dict[str, list[GraphEntry]]:
    """Return the forms of a variant that this release takes, by name, in the order in which to try them.

    In each list, the first graph with a given role and crop size is the one to load.
    """
    typings = [False] * has_precision_flags(trt) + [True] * (get_major_version(trt) not in (8, 9))
    forms: dict[str, list[GraphEntry]] = {}
    for typed in typings:
        usable = [graph for graph in graphs if graph.precision == "fp32" or graph.typed == typed]
        name = "the typed graph" if any(graph.typed for graph in usable) else "builder flags"
        forms[name] = [graph for graph in usable if not graph.gathers]
        if gathers := [graph for graph in usable if graph.gathers]:
            forms[f"{name} with gathers instead of GridSample"] = gathers + forms[name]
    return forms


@cache
def get_logger(trt: Any) -> Any:
    """Return the process's one logger, since TensorRT keeps the first that it is given."""

    class ErrorCapturingLogger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self._errors: deque[str] = deque(maxlen=QUOTED_ERROR_COUNT)

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self._errors.append(" ".join(message.split())[:300].rstrip("."))
            if int(severity) <= int(trt.ILogger.Severity.INFO):
                builder_log.debug("%s: %s", severity.name, message)

        def pop_errors(self) -> str:
            errors = "; ".join(self._errors)
            self._errors.clear()
            return errors or "no error was logged"

    return ErrorCapturingLogger()


def get_optimization_level() -> int:
    level = os.environ.get("SIAMEDGE_TENSORRT_LEVEL", "3")
    if level not in tuple("012345"):
        raise InputError(f"SIAMEDGE_TENSORRT_LEVEL is '{level}'. Give TensorRT's optimization level, 0 to 5.")
    return int(level)


def build_plan(trt: Any, request: BuildRequest, cache: Cache | None = None, tactics_key: str = "") -> bytes:
    """Return the serialized engine. With a `cache`, the builder's timing cache is read and merged at `tactics_key`.

    Raises:
        EngineError: The parser or the builder rejects the graph.
    """
    logger, typed = get_logger(trt), request.typed or not has_precision_flags(trt)
    builder, flags = trt.Builder(logger), 0
    if typed:
        flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    elif get_major_version(trt) < 10:
        flags = 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)
    network = builder.create_network(flags)
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(request.path)):
        reason = " ".join(parser.get_error(0).desc().split()) if parser.num_errors else logger.pop_errors()
        raise EngineError(f"TensorRT {trt.__version__} cannot parse {request.path.name}: {reason}.")

    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.builder_optimization_level = request.optimization_level
    if get_major_version(trt) == 8:
        config.set_tactic_sources(0)  # cuDNN and cuBLAS would take a large part of a board's memory.
    if not request.stock:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, WORKSPACE_BYTES)
        config.clear_flag(trt.BuilderFlag.TF32)
    if not typed and request.precision != "fp32":
        _set_precision_flags(trt, config, network, request)
    if cache:
        timing_cache = config.create_timing_cache(cache.read(tactics_key) or b"")
        if timing_cache is None or not config.set_timing_cache(timing_cache, False):
            config.set_timing_cache(timing_cache := config.create_timing_cache(b""), False)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise EngineError(f"TensorRT {trt.__version__} cannot build {request.path.name}: {logger.pop_errors()}.")
    if cache:
        with cache.lock(tactics_key):  # Another build may have added its timings since this one read them.
            if (latest := config.create_timing_cache(cache.read(tactics_key) or b"")) is not None:
                timing_cache.combine(latest, False)
            cache.write(tactics_key, bytes(timing_cache.serialize()))
    return bytes(plan)


def _set_precision_flags(trt: Any, config: Any, network: Any, request: BuildRequest) -> None:
    config.set_flag(trt.BuilderFlag.FP16)
    if request.precision == "int8":
        config.set_flag(trt.BuilderFlag.INT8)
    if request.fp32_layers:
        config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    dequantized = {
        layer.get_output(0).name for layer in _list_layers(network) if layer.type == trt.LayerType.DEQUANTIZE
    }
    for layer in find_pinned_layers(trt, network, request.fp32_layers):
        # A layer behind Q/DQ computes in INT8, so only its output can be held in FP32.
        if not any(tensor.name in dequantized for tensor in _list_inputs(layer)):
            layer.precision = trt.float32
        for tensor_index in range(layer.num_outputs):
            layer.set_output_type(tensor_index, trt.float32)


def find_pinned_layers(trt: Any, network: Any, node_names: Collection[str]) -> Iterator[Any]:
    """Yield every float layer that the parser made for these ONNX nodes.

    The parser keeps ONNX tensor names, and export names them NODE:INDEX. So a node's layers are those that lie
    between its named outputs and the nearest named tensors upstream, however many there are.
    """
    layers = _list_layers(network)
    graph_outputs = {network.get_output(index).name for index in range(network.num_outputs)}
    producers = {tensor.name: index for index, layer in enumerate(layers) for tensor in _list_outputs(layer)}
    onnx_tensors = {name for name in producers if name.rpartition(":")[2].isdecimal() or name in graph_outputs}

    def collect_layers(tensor_name: str) -> set[int]:
        inputs = (tensor.name for tensor in _list_inputs(layers[producers[tensor_name]]))
        helpers = (name for name in inputs if name in producers and name not in onnx_tensors)
        return {producers[tensor_name]}.union(*map(collect_layers, helpers))

    pinned: set[int] = set()
    for tensor_name in onnx_tensors:
        indices = collect_layers(tensor_name)
        # A graph output has the decoder's name for it, so its node is known by the layer that carries the node's name.
        owners = [layers[i].name for i in indices] if tensor_name in graph_outputs else [tensor_name.rpartition(":")[0]]
        if any(owner in node_names for owner in owners):
            pinned |= indices
    unpinnable = (trt.LayerType.QUANTIZE, trt.LayerType.DEQUANTIZE, trt.LayerType.CONSTANT)
    for layer in (layers[index] for index in sorted(pinned)):
        tensors = (*_list_inputs(layer)[:1], *_list_outputs(layer))
        if layer.type not in unpinnable and all(tensor.dtype == trt.float32 for tensor in tensors):
            yield layer


def _list_layers(network: Any) -> list[Any]:
    return list(map(network.get_layer, range(network.num_layers)))


def _list_inputs(layer: Any) -> list[Any]:
    return [tensor for tensor in map(layer.get_input, range(layer.num_inputs)) if tensor is not None]


def _list_outputs(layer: Any) -> list[Any]:
    return list(map(layer.get_output, range(layer.num_outputs)))
