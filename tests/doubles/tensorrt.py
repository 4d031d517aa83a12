"""A test double of TensorRT that runs graphs in ONNX Runtime. It checks our calls, and is no evidence about TensorRT.

FAKE_TENSORRT_VERSION sets the release. FAKE_TENSORRT_FAULTS is a JSON object from a regular expression, which is
searched in "FILE PRECISION", to "error", "oom", "crash" or "wrong". FAKE_TENSORRT_BUILDS names a file that gets a
line for each build. With FAKE_TENSORRT_BARRIER=N, a build waits until that file has N lines.
"""

import ctypes
import enum
import json
import os
import re
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
from cuda.bindings import driver

__version__ = os.environ.get("FAKE_TENSORRT_VERSION", "8.6.0")

BuilderFlag = enum.Enum("BuilderFlag", ["FP16", "INT8", "TF32", "OBEY_PRECISION_CONSTRAINTS"])
NetworkDefinitionCreationFlag = enum.IntEnum("CreationFlag", ["EXPLICIT_BATCH", "STRONGLY_TYPED"], start=0)
LayerType = enum.Enum("LayerType", ["QUANTIZE", "DEQUANTIZE", "CONSTANT"])
TensorIOMode = enum.Enum("TensorIOMode", ["INPUT", "OUTPUT"])
MemoryPoolType = SimpleNamespace(WORKSPACE=0)
ProfilingVerbosity = SimpleNamespace(DETAILED=0)
LayerInformationFormat = SimpleNamespace(JSON=0)
NUMPY_TYPES = {"tensor(uint8)": np.uint8, "tensor(float)": np.float32}


class ILogger:
    Severity = enum.IntEnum("Severity", ["INTERNAL_ERROR", "ERROR", "WARNING", "INFO", "VERBOSE"])


class IProfiler:
    pass


class OnnxParser:
    def __init__(self, network, logger):
        self._network = network

    def parse_from_file(self, path):
        self._network.path = path
        return True


class TimingCache(set):
    def combine(self, other, ignore_mismatch):
        self.update(other)
        return True

    def serialize(self):
        return "\n".join(sorted(self)).encode()


class BuilderConfig:
    def __init__(self):
        self.flags, self.timing_cache = {BuilderFlag.TF32}, TimingCache()
        self.set_flag, self.clear_flag = self.flags.add, self.flags.discard
        self.set_tactic_sources = self.set_memory_pool_limit = lambda *_: None

    def create_timing_cache(self, data):
        return TimingCache(data.decode().splitlines())

    def set_timing_cache(self, timing_cache, ignore_mismatch):
        self.timing_cache = timing_cache
        return True


class Builder:
    def __init__(self, logger):
        self._logger = logger

    def create_network(self, flags):
        is_typed = bool(flags & 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        return SimpleNamespace(is_typed=is_typed, num_layers=0, num_outputs=0, get_layer=None)

    def create_builder_config(self):
        return BuilderConfig()

    def build_serialized_network(self, network, config):
        name = Path(network.path).name
        precision = (
            "int8" if BuilderFlag.INT8 in config.flags else "fp16" if BuilderFlag.FP16 in config.flags else "fp32"
        )
        assert not (network.is_typed and precision != "fp32"), "a strongly typed network takes no precision flags"
        assert network.is_typed or "typed" not in name
        if "typed" in name:
            precision = "int8" if "int8" in name else "fp16"
        label = f"{name} {precision}"
        self._logger.log(ILogger.Severity.INFO, f"Building {label}")
        if journal := os.environ.get("FAKE_TENSORRT_BUILDS"):
            with Path(journal).open("a") as file:
                file.write(f"{label}\n")
            deadline = time.monotonic() + 120
            while len(Path(journal).read_text().splitlines()) < int(os.environ.get("FAKE_TENSORRT_BARRIER", 0)):
                assert time.monotonic() < deadline, "the other builds did not start"
                time.sleep(0.02)
        faults = json.loads(os.environ.get("FAKE_TENSORRT_FAULTS", "{}"))
        fault = next((fault for pattern, fault in faults.items() if re.search(pattern, label)), None)
        if fault == "crash":
            os._exit(139)
        if fault in ("error", "oom"):
            self._logger.log(ILogger.Severity.ERROR, "OutOfMemory" if fault == "oom" else f"No tactic for {name}")
            return None
        config.timing_cache.add(label)
        return json.dumps({"path": network.path, "precision": precision, "wrong": fault == "wrong"}).encode()


class _Resource:
    """Registers itself with the driver, and reports being destroyed after its parent."""

    def __init__(self, kind, parent=None, value=None):
        self._kind, self._parent_handle = kind, parent and parent.handle
        self.handle = driver.create_resource(kind, value)[1]

    def __del__(self):
        if not driver.context_references or (self._parent_handle and self._parent_handle not in driver.resources):
            driver.violations.append(f"{self._kind} outlived its parent")
        driver.resources.pop(self.handle)


class Runtime(_Resource):
    def __init__(self, logger):
        super().__init__("runtime")

    def deserialize_cuda_engine(self, plan):
        return Engine(self, **json.loads(plan)) if plan.startswith(b"{") else None


class Engine(_Resource):
    def __init__(self, runtime, path, precision, wrong):
        super().__init__("engine", runtime)
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        self.session, self.precision, self.wrong = onnxruntime.InferenceSession(path, options), precision, wrong
        self.inputs = [tensor.name for tensor in self.session.get_inputs()]
        self.tensors = {tensor.name: tensor for tensor in (*self.session.get_inputs(), *self.session.get_outputs())}
        self.num_io_tensors = len(self.tensors)

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self.inputs else TensorIOMode.OUTPUT

    def get_tensor_shape(self, name):
        return self.tensors[name].shape

    def create_execution_context(self):
        return ExecutionContext(self)

    def create_engine_inspector(self):
        layer = {"Name": "network", "LayerType": "Convolution", "Inputs": [{"Format/Datatype": self.precision}]}
        return SimpleNamespace(get_engine_information=lambda _: json.dumps({"Layers": [layer]}))


class ExecutionContext(_Resource):
    def __init__(self, engine):
        self._addresses, self._has_run, self.profiler = {}, False, None
        super().__init__("execution context", engine, self._addresses)
        self._session, self._inputs, self._tensors, self._wrong = (
            engine.session,
            engine.inputs,
            engine.tensors,
            engine.wrong,
        )

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return name in self._tensors and address % 256 == 0

    def execute_async_v3(self, stream):
        assert self._has_run or not driver.is_capturing(stream), "the first run was captured"
        self._has_run, arrays = True, {}
        for name, tensor in self._tensors.items():
            size = int(np.prod(tensor.shape)) * np.dtype(NUMPY_TYPES[tensor.type]).itemsize
            driver.check_range("device", self._addresses[name], size)
            memory = (ctypes.c_uint8 * size).from_address(self._addresses[name])
            arrays[name] = np.frombuffer(memory, NUMPY_TYPES[tensor.type]).reshape(tensor.shape)
        session, inputs, sign = self._session, self._inputs, -1 if self._wrong else 1

        def run_network():
            outputs = session.run(None, {name: arrays[name] for name in inputs})
            for tensor, output in zip(session.get_outputs(), outputs, strict=True):
                arrays[tensor.name][:] = sign * output

        driver.calls.append("execute")
        driver.execution_streams.append(stream)
        driver.enqueue(stream, run_network)
        if self.profiler:
            self.profiler.report_layer_time("network", 1.0)
        return True
