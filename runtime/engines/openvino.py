"""The OpenVINO backend."""

import io
import math
import os
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from siamedge.runtime.bundle.manifest import GraphEntry, Precision
from siamedge.runtime.engines import BACKENDS
from siamedge.runtime.engines.base import Arrays, CompiledGraph, Engine, EngineOptions, HostSession, LayerProfile
from siamedge.runtime.engines.openvino_winograd import WINOGRAD_SUFFIX, apply_winograd, find_winograd_layers
from siamedge.runtime.errors import EngineError, import_optional, summarize_error
from siamedge.runtime.inference.cache import make_cache_key
from siamedge.runtime.system.hardware import get_cpu_count, get_cpu_name, has_vnni, is_arm

ov = import_optional("openvino", BACKENDS["openvino"].extra)
ops = import_optional("openvino.opset13", BACKENDS["openvino"].extra)

TYPE_NAMES = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}
PRECISION_NAMES = {"f32": "fp32", "f16": "fp16", "u8": "int8", "i8": "int8"}
CONVOLUTIONS, PRODUCTS = ("Convolution", "Deconvolution"), ("FullyConnected", "MatMul")
SMALL_MAP_VALUES = 100_000


@lru_cache(maxsize=1)
def get_openvino_core() -> Any:
    return ov.Core()


def _is_isa_allowed(pattern: str) -> bool:
    """Return whether ONEDNN_MAX_CPU_ISA is unset, sets no limit, or names an instruction set that matches `pattern`."""
    return bool(re.search(f"^$|ALL|DEFAULT|{pattern}", os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper()))


def uses_vnni() -> bool:
    """Return whether OpenVINO's INT8 kernels use VNNI in this process."""
    return has_vnni() and _is_isa_allowed("VNNI|BF16|FP16|AMX")


def read_model(source: Path | bytes) -> Any:
    """Read a graph file or a serialized ONNX model, with the equivalent operators that this engine runs fastest."""
    model = get_openvino_core().read_model(source)
    _convert_pixels_first(model)
    _pool_small_means(model)
    _fuse_hard_sigmoids(model)
    return model


def _convert_pixels_first(model: Any) -> None:
    """Convert pixels, and add their offset, in whole rows. OpenVINO would do both after shuffling the crop."""
    for crop in model.inputs:
        for reader in crop.get_target_inputs():
            if crop.element_type == ov.Type.u8 and (convert := reader.get_node()).get_type_name() == "Convert":
                dims = list(crop.shape)
                if len(dims) != 4:
                    continue
                rows = ops.convert(ops.reshape(crop, [*dims[:2], dims[2] * dims[3]], False), "f32")
                if (offset := _remove_channel_offset(convert)) is not None:
                    rows = ops.add(rows, np.tile(offset, (1, 1, dims[2])))
                convert.output(0).replace(ops.reshape(rows, dims, False).output(0))


def _remove_channel_offset(convert: Any) -> np.ndarray | None:
    """If `convert` feeds only a transpose to NCHW and an Add of a constant per channel, bypass it and return that."""
    chain = [convert]
    for type_name in ("Transpose", "Add"):
        readers = [target.get_node() for target in chain[-1].output(0).get_target_inputs()]
        if [reader.get_type_name() for reader in readers] != [type_name]:
            return None
        chain += readers
    order, offset = (node.input_value(1).get_node() for node in chain[1:])
    if {order.get_type_name(), offset.get_type_name()} != {"Constant"} or order.data.tolist() != [0, 3, 1, 2]:
        return None
    if offset.data.shape != (1, convert.get_output_shape(0)[3], 1, 1):
        return None
    chain[2].output(0).replace(chain[1].output(0))
    return np.array(offset.data).ravel()


def _pool_small_means(model: Any) -> None:
    """On a small map, AvgPool has less fixed overhead than ReduceMean."""
    for op in model.get_ops():
        if op.get_type_name() == "ReduceMean" and (axes := op.input_value(1).get_node()).get_type_name() == "Constant":
            dims = list(op.get_input_shape(0))
            if len(dims) == 4 and sorted(axes.data.ravel() % 4) == [2, 3] and math.prod(dims) <= SMALL_MAP_VALUES:
                pooled = ops.avg_pool(op.input_value(0), [1, 1], [0, 0], [0, 0], dims[2:], True)
                op.output(0).replace(ops.reshape(pooled, list(op.get_output_shape(0)), False).output(0))


def _fuse_hard_sigmoids(model: Any) -> None:
    """HardSigmoid runs unfused in FP32. With PyTorch's coefficients it equals HSigmoid, which fuses."""
    for op in model.get_ops():
        if op.get_type_name() == "HardSigmoid":
            line = [value.get_node() for value in op.input_values()[1:]]
            if all(n.get_type_name() == "Constant" for n in line) and np.allclose([n.data for n in line], (1 / 6, 0.5)):
                op.output(0).replace(ops.hsigmoid(op.input_value(0)).output(0))


def _compile_model(source: Any, device: str, config: dict[str, Any]) -> Any:
    """Compile a file or a model in memory, which is not modified, in the form that is fastest on this device."""
    model, core = read_model(source) if isinstance(source, Path) else source.clone(), get_openvino_core()
    # The transforms amplify the rounding errors of 16-bit floats, and Arm's kernels have their own Winograd form.
    if device == "CPU" and config["INFERENCE_PRECISION_HINT"] == "f32" and not is_arm():
        for layer in find_winograd_layers(model, include_int8=not uses_vnni()):
            apply_winograd(layer, core)
    return core.compile_model(model, device, config)


class OpenVINOSession(HostSession):
    def __init__(self, compiled: Any, entry: GraphEntry, count: int) -> None:
        super().__init__(entry, count)
        self.request = compiled.create_infer_request()
        self._tensors = [
            [(name, ov.Tensor(array, shared_memory=True)) for name, array in (inputs | outputs).items()]
            for inputs, outputs in zip(self.crop_inputs, self.crop_outputs, strict=True)
        ]
        self._bound: int | None = None

    def run_crop(self, index: int) -> None:
        if self._bound != index:
            for name, tensor in self._tensors[index]:
                self.request.set_tensor(name, tensor)
            self._bound = index
        self.request.infer(share_outputs=True)


class OpenVINOGraph(CompiledGraph):
    def __init__(self, compiled: Any, entry: GraphEntry, source: Any, device: str, config: dict[str, Any]) -> None:
        self.crop_px = entry.crop_px
        self._compiled, self._entry, self._source, self._device, self._config = compiled, entry, source, device, config

    def create_session(self, count: int = 1) -> OpenVINOSession:
        return OpenVINOSession(self._compiled, self._entry, count)

    def profile(self, crop: np.ndarray, tensors: Arrays, runs: int) -> list[LayerProfile]:
        profiled = _compile_model(self._source, self._device, self._config | {"PERF_COUNT": True})
        session = OpenVINOSession(profiled, self._entry, 1)
        session.crops[:] = crop
        session.bind_template_features(tensors)
        for _ in range(runs):
            session.run()
        times = {item.node_name: item.real_time.total_seconds() * 1e3 for item in session.request.profiling_info}
        nodes = profiled.get_runtime_model().get_ordered_ops()
        return [_describe_layer(node, times[node.friendly_name]) for node in nodes if times.get(node.friendly_name)]


def _get_kind_and_precision(node: Any) -> tuple[str, str]:
    kind, precision = (node.get_rt_info()[key].astype(str) for key in ("layerType", "runtimePrecision"))
    return kind, PRECISION_NAMES.get(precision, precision)


def _describe_layer(node: Any, ms: float) -> LayerProfile:
    kind, precision = _get_kind_and_precision(node)
    outputs = math.prod(node.get_output_shape(0))
    macs = 0
    if kind in CONVOLUTIONS:
        macs = outputs * math.prod(node.get_input_shape(1)) // node.get_output_shape(0)[1]
    elif kind in PRODUCTS:
        macs = math.prod(node.get_input_shape(0)) * list(node.get_output_shape(0))[-1]
    name = node.friendly_name.removesuffix("/WithoutBiases").removesuffix("/DequantizationMultiply")
    return LayerProfile(name, kind, precision, ms, macs)


class OpenVINOEngine(Engine):
    def __init__(self, options: EngineOptions) -> None:
        super().__init__(options)
        self._device = (options.device or "CPU").upper()
        self.on_cpu = self._device == "CPU"
        try:
            capabilities = get_openvino_core().get_property(self._device, "OPTIMIZATION_CAPABILITIES")
            self.hardware = (
                get_cpu_name() if self.on_cpu else get_openvino_core().get_property(self._device, "FULL_DEVICE_NAME")
            )
        except RuntimeError as error:
            device_names = ", ".join(get_openvino_core().available_devices)
            raise EngineError(
                f"OpenVINO has no device {options.device!r}. Set device to one of {device_names}."
            ) from error
        if self.on_cpu and not _is_isa_allowed("BF16|FP16|AMX"):  # OpenVINO lists them whatever the limit.
            capabilities = set(capabilities) - {"BF16", "FP16"}
        if self.on_cpu and is_arm():  # OpenVINO lists INT8 there, but runs every layer of these graphs in FP32.
            capabilities = set(capabilities) - {"INT8"}
        self.version = ov.get_version()
        precisions: tuple[Precision, ...] = ("fp32", "fp16", "bf16", "int8")
        self.precisions = tuple(precision for precision in precisions if precision.upper() in capabilities)

    def list_forms(self, graphs: list[GraphEntry]) -> dict[str, list[GraphEntry]]:
        prefers_vnni = self.on_cpu and uses_vnni()
        # The first graph of each role and crop size is loaded, so a bundle that has one form uses it everywhere.
        return {"the graph": sorted(graphs, key=lambda graph: graph.prefers_vnni != prefers_vnni)}

    def load(self, path: Path, entry: GraphEntry, precision: Precision, identity: str | None = None) -> CompiledGraph:
        config, cache = self._create_config(precision), self.options.cache
        if not (identity and cache):
            return self._compile_checked(path, entry, precision)
        name = make_cache_key("blob", identity, [self], [config, get_cpu_count()])
        if (blob := cache.read(name)) is not None:
            with suppress(RuntimeError):  # A driver update can reject the blob, which is then compiled again.
                compiled = get_openvino_core().import_model(blob, self._device, config)
                return OpenVINOGraph(compiled, entry, path, self._device, config)
        graph = self._compile_checked(path, entry, precision)
        stream = io.BytesIO()
        graph._compiled.export_model(stream)
        cache.write(name, stream.getvalue())
        return graph

    def compile(self, source: Any, entry: GraphEntry, precision: Precision) -> OpenVINOGraph:
        """Compile `source`, a file or a model in memory, without the cache. Raises EngineError if that fails."""
        config = self._create_config(precision)
        try:
            compiled = _compile_model(source, self._device, config)
        except Exception as error:  # Its front ends raise types of their own.
            raise EngineError(f"OpenVINO cannot compile {entry.file}: {summarize_error(error)}.") from error
        actual_precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        if actual_precision != config["INFERENCE_PRECISION_HINT"]:
            raise EngineError(
                f"OpenVINO would run {actual_precision} for {precision} on this device. Choose another precision."
            )
        return OpenVINOGraph(compiled, entry, source, self._device, config)

    def _compile_checked(self, path: Path, entry: GraphEntry, precision: Precision) -> OpenVINOGraph:
        """As `compile`, but raise EngineError for an INT8 graph of which the CPU would run no layer in INT8."""
        graph = self.compile(path, entry, precision)
        if precision == "int8" and self.on_cpu:
            nodes = graph._compiled.get_runtime_model().get_ordered_ops()
            layers = map(_get_kind_and_precision, nodes)
            has_int8_layer = any(kind in CONVOLUTIONS + PRODUCTS and actual == "int8" for kind, actual in layers)
            # Winograd's form may have replaced all of them.
            if not (has_int8_layer or any(WINOGRAD_SUFFIX in node.friendly_name for node in nodes)):
                raise EngineError(
                    f"OpenVINO would run no layer of {entry.file} in INT8 on {self.hardware}. "
                    "Choose another precision, or the onnxruntime backend."
                )
        return graph

    def _create_config(self, precision: Precision) -> dict[str, Any]:
        """Set the precision explicitly, since OpenVINO's default is bf16 or FP16 where the device has them."""
        between_int8_layers = "bf16" if "bf16" in self.precisions else "f32" if "fp32" in self.precisions else "f16"
        config: dict[str, Any] = {"INFERENCE_PRECISION_HINT": TYPE_NAMES.get(precision, between_int8_layers)}
        if self.on_cpu:
            # With pinning, the threads of separate trackers would all run on the first cores.
            config |= {"NUM_STREAMS": str(self.options.streams), "ENABLE_CPU_PINNING": False}
            if self.options.threads:
                config["INFERENCE_NUM_THREADS"] = self.options.threads * self.options.streams
        return config
