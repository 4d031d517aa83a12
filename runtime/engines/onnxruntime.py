"""ONNX Runtime on the CPU."""

import json
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from siamedge.runtime.bundle.manifest import GraphEntry, Precision
from siamedge.runtime.engines import BACKENDS
from siamedge.runtime.engines.base import Arrays, CompiledGraph, Engine, EngineOptions, HostSession, LayerProfile
from siamedge.runtime.errors import EngineError, import_optional, summarize_error
from siamedge.runtime.system.hardware import get_cpu_count, get_cpu_name, has_vnni

ort = import_optional("onnxruntime", BACKENDS["onnxruntime"].extra)
ort.disable_telemetry_events()

PRECISION_NAMES = {"float": "fp32", "float16": "fp16", "uint8": "int8"}
# Without VNNI, x86 sums pairs of 8-bit products in 16 bits, which saturate. This option selects slower, exact kernels
# for the layers that are affected. It has no effect on Arm.
EXACT_INT8_OPTION = "session.x64quantprecision"


def open_session(
    source: Path | bytes, threads: int | None = None, *, fuse: bool = True, profile_to: Path | None = None
) -> Any:
    """Return an inference session. Unless `fuse`, Q/DQ nodes run in float, which simulates another engine's INT8."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads or get_cpu_count()
    # Threads that spin between runs take the cores from cropping, decoding and other engines.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not fuse:
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    elif not has_vnni():
        options.add_session_config_entry(EXACT_INT8_OPTION, "1")
    if profile_to:
        options.enable_profiling, options.profile_file_prefix = True, str(profile_to)
    try:
        return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # Its errors share no base class.
        raise EngineError(f"ONNX Runtime cannot load the graph: {summarize_error(error)}.") from error


class OnnxRuntimeSession(HostSession):
    def __init__(self, loaded: Any, entry: GraphEntry, count: int) -> None:
        super().__init__(entry, count)
        self._loaded = loaded
        self._bindings = [loaded.io_binding() for _ in range(count)]
        for binding, inputs, outputs in zip(self._bindings, self.crop_inputs, self.crop_outputs, strict=True):
            for arrays, bind in ((inputs, binding.bind_input), (outputs, binding.bind_output)):
                for name, array in arrays.items():
                    bind(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)

    def run_crop(self, index: int) -> None:
        self._loaded.run_with_iobinding(self._bindings[index])


class OnnxRuntimeGraph(CompiledGraph):
    def __init__(self, source: Path | bytes, entry: GraphEntry, threads: int | None = None, fuse: bool = True) -> None:
        self.crop_px = entry.crop_px
        self._source, self._entry, self._threads = source, entry, threads
        self._loaded = open_session(source, threads, fuse=fuse)

    def create_session(self, count: int = 1) -> OnnxRuntimeSession:
        return OnnxRuntimeSession(self._loaded, self._entry, count)

    def profile(self, crop: np.ndarray, tensors: Arrays, runs: int) -> list[LayerProfile]:
        with tempfile.TemporaryDirectory() as directory:
            loaded = open_session(self._source, self._threads, profile_to=Path(directory) / "profile")
            for _ in range(runs):
                loaded.run(None, {self._entry.crop_name: crop[None], **tensors})
            events = json.loads(Path(loaded.end_profiling()).read_bytes())
        times = defaultdict(list)
        for event in events:
            if event["name"].endswith("_kernel_time"):
                kind = next(iter((event["args"]["input_type_shape"] or [{"float": 0}])[0]))
                name = event["name"].removesuffix("_kernel_time")
                times[name, event["args"]["op_name"], PRECISION_NAMES.get(kind, kind)].append(event["dur"] / 1e3)
        return [LayerProfile(*key, float(np.median(durations))) for key, durations in times.items()]


class OnnxRuntimeEngine(Engine):
    precisions = ("fp32", "int8")

    def __init__(self, options: EngineOptions) -> None:
        super().__init__(options)
        if (options.device or "cpu").lower() != "cpu":
            raise EngineError(f"ONNX Runtime runs on the CPU here, not on {options.device!r}. Leave device unset.")
        self.version, self.hardware = ort.__version__, get_cpu_name()

    def load(self, path: Path, entry: GraphEntry, precision: Precision, identity: str | None = None) -> CompiledGraph:
        return OnnxRuntimeGraph(path, entry, self.options.threads)
