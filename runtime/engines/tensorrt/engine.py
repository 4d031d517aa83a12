"""TensorRT, with one CUDA graph for each frame."""

import json
import logging
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from siamedge.runtime.bundle.manifest import GraphEntry, Precision
from siamedge.runtime.engines.base import (
    Arrays,
    CompiledGraph,
    Engine,
    EngineOptions,
    GraphSource,
    LayerProfile,
    Session,
    stack_outputs,
)
from siamedge.runtime.engines.tensorrt import builder, cuda
from siamedge.runtime.engines.tensorrt.builder import BuildRequest
from siamedge.runtime.engines.tensorrt.cuda import call_driver, driver
from siamedge.runtime.engines.tensorrt.worker import run_worker
from siamedge.runtime.errors import EngineError, NotBuiltError
from siamedge.runtime.inference.cache import make_cache_key
from siamedge.runtime.system.hardware import get_cpu_count

trt = cuda.import_nvidia_module("tensorrt")
log = logging.getLogger("siamedge")

# The memory that one builder is assumed to need: a fixed part, and a multiple of the weights.
BUILDER_BYTES, BUILDER_WEIGHT_COPIES = 2 << 30, 6
# Failures that depend on the machine's load, such as SIGKILL from the kernel's OOM killer, are not cached.
TRANSIENT_FAILURE = re.compile(r"out ?_?of ?_?memory|insufficient (device )?memory|bad_alloc|status -(2|9|15):", re.I)
PRECISION_NAMES = {"int8": "int8", "fp16": "fp16", "half": "fp16", "fp32": "fp32", "float": "fp32"}


def release_objects(owned: list[Any]) -> None:
    """Destroy TensorRT's objects in the reverse order of their creation, as it requires."""
    while owned:
        owned.pop()


def _release_resources(context: Any, owned: list[Any], cleanup: ExitStack, streams: Iterable[Any] = ()) -> None:
    """Runs in any thread, at `close` or on collection. TensorRT's objects are destroyed before their memory."""
    call_driver(driver.cuCtxSetCurrent, context)
    for stream in streams:  # An exception can leave a run that nothing has waited for.
        driver.cuStreamSynchronize(stream)
    release_objects(owned)
    cleanup.close()


class TensorRTSession(Session):
    """Each crop has an execution context and a stream, so the crops of one run overlap without a batched engine."""

    def __init__(self, graph: "TensorRTGraph", count: int) -> None:
        entry, self._cleanup = graph.entry, ExitStack()
        self._context, self._owned = graph.device.retain(self._cleanup), list(graph.owned)
        streams: list[Any] = []
        self._finalizer = weakref.finalize(self, _release_resources, self._context, self._owned, self._cleanup, streams)
        self._executables: dict[int, Any] = {}
        self._stream = cuda.create_stream(self._cleanup)
        self._forks = [cuda.StreamFork(self._stream, self._cleanup) for _ in range(1, count)]
        self._slot_streams = [self._stream, *(fork.stream for fork in self._forks)]
        streams += self._slot_streams

        template_specs = {
            name: (dims, np.dtype(entry.get_dtype(name)).type)
            for name, dims in entry.inputs.items()
            if name != entry.crop_name
        }
        self._crops = cuda.HostDeviceBuffer(
            {entry.crop_name: (entry.inputs[entry.crop_name][1:], np.uint8)}, count, self._cleanup
        )
        self._template_features = cuda.HostDeviceBuffer(template_specs, 1, self._cleanup)
        self._outputs = cuda.HostDeviceBuffer(
            {name: (dims, np.dtype(entry.get_dtype(name)).type) for name, dims in entry.outputs.items()},
            count,
            self._cleanup,
        )
        self.crops = self._crops.arrays[entry.crop_name]
        self._results = [stack_outputs(self._outputs.arrays, used) for used in range(count + 1)]
        self._first_execution_index = len(self._owned)
        for slot in range(count):
            self._add_execution_context(slot)
        self._template_features.upload(1, self._stream)
        self.run()

    def _add_execution_context(self, slot: int) -> None:
        """Only `_owned` refers to the context, since it must be destroyed before the engine."""
        self._owned.append(self._owned[self._first_execution_index - 1].create_execution_context())
        check_call(self._owned[-1] is not None, "make an execution context")
        for buffer, index in ((self._crops, slot), (self._template_features, 0), (self._outputs, slot)):
            for name in buffer.arrays:
                check_call(self._owned[-1].set_tensor_address(name, buffer.get_address(name, index)), f"bind {name}")

    def bind_template_features(self, tensors: Arrays) -> None:
        call_driver(driver.cuCtxSetCurrent, self._context)
        for name, array in self._template_features.arrays.items():
            array[0] = tensors[name]
        self._template_features.upload(1, self._stream)
        call_driver(driver.cuStreamSynchronize, self._stream)

    def _enqueue(self, count: int) -> None:
        self._crops.upload(count, self._stream)
        forks = self._forks[: count - 1]
        for fork in forks:
            fork.fork()
        for index, stream in enumerate(self._slot_streams[:count], self._first_execution_index):
            check_call(self._owned[index].execute_async_v3(int(stream)), "run the engine")
        for fork in forks:
            fork.join()
        self._outputs.download(count, self._stream)

    def run_directly(self, count: int, profiler: Any = None) -> None:
        if profiler is not None:
            self._owned[self._first_execution_index].profiler = profiler
        self._enqueue(count)
        call_driver(driver.cuStreamSynchronize, self._stream)

    def run(self, count: int | None = None) -> Arrays:
        return self.start_run(count)()

    def start_run(self, count: int | None = None) -> Callable[[], Arrays]:
        count = count or len(self.crops)
        call_driver(driver.cuCtxSetCurrent, self._context)
        if count not in self._executables:
            self.run_directly(count)  # The first run initializes lazily, which must not be captured.
            self._executables[count] = cuda.capture_graph(self._stream, lambda: self._enqueue(count), self._cleanup)
        call_driver(driver.cuGraphLaunch, self._executables[count], self._stream)
        return partial(self._wait_for_outputs, count)

    def _wait_for_outputs(self, count: int) -> Arrays:
        call_driver(driver.cuStreamSynchronize, self._stream)
        return self._results[count]

    def close(self) -> None:
        self.crops, self._results = self.crops.copy() if self._finalizer.alive else self.crops, []
        self._finalizer()


def check_call(succeeded: bool, action: str) -> None:
    """Raise EngineError with the errors that TensorRT has logged, unless `succeeded`."""
    if not succeeded:
        reason = builder.get_logger(trt).pop_errors()
        raise EngineError(f"TensorRT could not {action}: {reason}. Run 'siamedge doctor'.")


class TensorRTGraph(CompiledGraph):
    def __init__(self, plan: bytes, entry: GraphEntry, device: cuda.CudaDevice) -> None:
        self.crop_px, self.entry, self.device = entry.crop_px, entry, device
        cleanup = ExitStack()
        context = device.retain(cleanup)
        self.owned = [trt.Runtime(builder.get_logger(trt))]
        self._finalizer = weakref.finalize(self, _release_resources, context, self.owned, cleanup)
        self.owned.append(self.owned[0].deserialize_cuda_engine(plan))
        check_call(self.owned[-1] is not None, f"load the engine of {entry.file}")

    def create_session(self, count: int = 1) -> TensorRTSession:
        return TensorRTSession(self, count)

    def profile(self, crop: np.ndarray, tensors: Arrays, runs: int) -> list[LayerProfile]:
        totals: Counter[str] = Counter()

        class LayerTimeProfiler(trt.IProfiler):  # type: ignore[name-defined]
            def report_layer_time(self, name: str, ms: Any) -> None:
                totals[name] += ms / runs

        with closing(self.create_session()) as session:
            session.crops[0] = crop
            session.bind_template_features(tensors)
            profiler = LayerTimeProfiler()
            for _ in range(runs):
                session.run_directly(1, profiler)
        inspector = self.owned[-1].create_engine_inspector()
        layers = json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON))["Layers"]
        return [
            LayerProfile(layer["Name"], layer.get("LayerType", ""), _parse_precision(layer), totals[layer["Name"]])
            for layer in layers
        ]

    def close(self) -> None:
        self._finalizer()


def _parse_precision(layer: dict[str, Any]) -> str:
    """Return the precision of the layer's first input, which releases describe in different formats."""
    description = " ".join(
        str(value) for tensor in layer.get("Inputs", [])[:1] for key, value in tensor.items() if key != "Name"
    )
    word = re.search(rf"\b({'|'.join(PRECISION_NAMES)})\b", description.lower())
    return PRECISION_NAMES[word[1]] if word else "other"


class TensorRTEngine(Engine):
    precisions = ("fp32", "fp16", "int8")
    on_cpu, runs_asynchronously = False, True

    def __init__(self, options: EngineOptions) -> None:
        super().__init__(options)
        index = re.fullmatch(r"(?:cuda|gpu)?[:.]?(\d{0,3})", (options.device or "0").lower())
        if not index:
            raise EngineError(f"TensorRT has no device {options.device!r}. Set device to a GPU's index, such as 0.")
        self.version = trt.__version__
        if tuple(map(int, self.version.split(".")[:2])) < (8, 6):
            raise EngineError(f"TensorRT {self.version} is too old. Use JetPack 6 or later, or TensorRT 8.6 or later.")
        self.device = cuda.CudaDevice(int(index[1] or 0))
        self.hardware = self.device.name
        self._uncached: dict[str, bytes | EngineError] = {}
        """Build outcomes that the cache does not hold, so that this engine builds nothing twice."""

    @property
    def identity(self) -> list[str]:
        return [*super().identity, f"level {builder.get_optimization_level()}"]

    def list_forms(self, graphs: list[GraphEntry]) -> dict[str, list[GraphEntry]]:
        return builder.list_forms(trt, graphs)

    def count_parallel_builds(self, parameter_count: int) -> int:
        """Return how many networks of this size can be built at once. On a Jetson both limits are the same memory."""
        free_bytes = min(psutil.virtual_memory().available, self.device.get_free_bytes())
        return max(1, min(get_cpu_count(), free_bytes // (BUILDER_BYTES + BUILDER_WEIGHT_COPIES * 4 * parameter_count)))

    def prepare(self, sources: Iterable[GraphSource]) -> None:
        def is_missing(source: GraphSource) -> bool:
            key = self._make_key("plan", BuildRequest.from_entry(source.path, source.entry), source.identity)
            return key not in self._uncached and not (self.options.cache and self.options.cache.contains(key))

        def build(source: GraphSource) -> None:
            with suppress(EngineError):
                self.get_plan(BuildRequest.from_entry(source.path, source.entry), source.identity)

        missing = list({(s.identity, s.entry.precision): s for s in sources if is_missing(s)}.values())
        if len(missing) > 1 and self.options.build:
            limit = self.count_parallel_builds(max(source.entry.counts.parameters for source in missing))
            with ThreadPool(min(len(missing), limit)) as pool:  # Daemon threads: an interrupt does not wait for them.
                pool.map(build, missing, 1)

    def load(self, path: Path, entry: GraphEntry, precision: Precision, identity: str | None = None) -> CompiledGraph:
        request = BuildRequest.from_entry(path, entry)
        if not identity:
            return TensorRTGraph(self._build_plan(request), entry, self.device)
        cache, key = self.options.cache, self._make_key("plan", request, identity)
        if cache and key not in self._uncached and (cached := cache.read(key)) is not None:
            with suppress(EngineError):  # A library that changed under the same version number rejects the plan.
                return TensorRTGraph(cached, entry, self.device)
            self._uncached[key] = plan = self._build_plan(request, identity)
            cache.write(key, plan)
        return TensorRTGraph(self.get_plan(request, identity), entry, self.device)

    def get_plan(self, request: BuildRequest, identity: str) -> bytes:
        """Return the serialized engine, building it if the cache does not have it.

        Raises:
            NotBuiltError: The plan is not cached, and `options.build` is off.
            EngineError: The build fails, or has failed before.
        """
        cache, key = self.options.cache, self._make_key("plan", request, identity)
        if key not in self._uncached:
            build = partial(self._build_plan, request, identity)
            try:
                self._uncached[key] = cache.fetch(key, build) if cache else build()
            except EngineError as error:
                self._uncached[key] = error
        if isinstance(outcome := self._uncached[key], EngineError):
            raise outcome
        if cache and cache.contains(key):
            self._uncached.pop(key, None)
        return outcome

    def _make_key(self, kind: str, request: BuildRequest, identity: str) -> str:
        return make_cache_key(
            kind, identity, [self], [request.precision, request.typed, request.stock, request.optimization_level]
        )

    def _build_plan(self, request: BuildRequest, identity: str = "") -> bytes:
        cache = self.options.cache if identity else None
        failure_key, log_key = (self._make_key(kind, request, identity) for kind in ("failure", "log"))
        if cache and not self.options.retry_failed and (failure := cache.load(failure_key, str)):
            raise EngineError(f"{failure} This failure is cached; 'siamedge build --retry-failed' tries again.")
        if not self.options.build:
            raise NotBuiltError(
                f"The engine of {request.path.name} is not built for this device. Run 'siamedge build' first."
            )
        if request.optimization_level != 0:
            log.warning(
                "Building %s in %s for %s. This takes minutes.", request.path.name, request.precision, self.hardware
            )
        outcome = run_worker(request, self.device.index, cache, make_cache_key("tactics", None, [self]))
        has_log = cache and cache.write(log_key, outcome.log)
        if outcome.plan is not None:
            if cache:
                cache.remove(failure_key)
            return outcome.plan
        message = outcome.error + (f" The builder's log is {cache.directory / log_key}." if cache and has_log else "")
        if cache and not TRANSIENT_FAILURE.search(outcome.error):
            cache.store(failure_key, str, message)
        raise EngineError(message)
