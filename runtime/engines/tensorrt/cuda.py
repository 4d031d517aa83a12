"""The few CUDA driver calls that the TensorRT engine needs, each of them checked."""

import ctypes
import importlib
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from siamedge.runtime.errors import EngineError, summarize_error
from siamedge.runtime.system.jetson import get_tensorrt_install_hint


def import_nvidia_module(name: str) -> Any:
    """Import TensorRT or CUDA's bindings, or raise EngineError with the installation step for this machine."""
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise EngineError(f"Cannot import {name}: {summarize_error(error)}. {get_tensorrt_install_hint()}") from error


driver = import_nvidia_module("cuda.bindings.driver")

# TensorRT requires this alignment of each tensor, in bytes.
ALIGNMENT = 256


def call_driver(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """Call a driver function and return its first result. Raises EngineError unless it succeeds."""
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise EngineError(f"CUDA's {function.__name__} failed with {status.name}. Run 'siamedge doctor'.")
    return results[0] if results else None


class CudaDevice:
    def __init__(self, index: int) -> None:
        try:
            call_driver(driver.cuInit, 0)
        except RuntimeError as error:  # The bindings raise this where there is no driver to load.
            raise EngineError(f"There is no CUDA driver: {summarize_error(error)}. Run 'siamedge doctor'.") from error
        self.index, self._handle = index, call_driver(driver.cuDeviceGet, index)
        attributes = driver.CUdevice_attribute
        major, minor, processors = (
            call_driver(driver.cuDeviceGetAttribute, attribute, self._handle)
            for attribute in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                attributes.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
            )
        )
        name = call_driver(driver.cuDeviceGetName, 256, self._handle).partition(b"\0")[0].decode().strip()
        # Every Orin has one name, so the processor count tells them apart.
        self.name = f"{name} (sm_{major}{minor}, {processors} SMs)"

    def retain(self, cleanup: ExitStack) -> Any:
        """Make the device's context current, and keep it alive until `cleanup` closes."""
        context = call_driver(driver.cuDevicePrimaryCtxRetain, self._handle)
        cleanup.callback(call_driver, driver.cuDevicePrimaryCtxRelease, self._handle)
        call_driver(driver.cuCtxSetCurrent, context)
        return context

    def get_free_bytes(self) -> int:
        with ExitStack() as cleanup:
            self.retain(cleanup)
            return int(call_driver(driver.cuMemGetInfo))


def create_stream(cleanup: ExitStack) -> Any:
    stream = call_driver(driver.cuStreamCreate, int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    cleanup.callback(call_driver, driver.cuStreamDestroy, stream)
    return stream


class StreamFork:
    """A stream whose work runs beside that of `parent`. In a CUDA graph it becomes a parallel branch."""

    def __init__(self, parent: Any, cleanup: ExitStack) -> None:
        self.stream, self._parent = create_stream(cleanup), parent
        self._event = call_driver(driver.cuEventCreate, int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        cleanup.callback(call_driver, driver.cuEventDestroy, self._event)

    def fork(self) -> None:
        """Make later work on `stream` wait for the parent's work so far."""
        self._add_dependency(self._parent, self.stream)

    def join(self) -> None:
        """Make the parent's later work wait for the work on `stream` so far."""
        self._add_dependency(self.stream, self._parent)

    def _add_dependency(self, source: Any, destination: Any) -> None:
        call_driver(driver.cuEventRecord, self._event, source)
        call_driver(driver.cuStreamWaitEvent, destination, self._event, 0)


def compute_layout(tensors: Mapping[str, tuple[tuple[int, ...], type]]) -> tuple[dict[str, int], int]:
    """Return each tensor's offset in a slot, and the slot's size, in bytes."""
    offsets, end = {}, 0
    for name, (dims, dtype) in tensors.items():
        offsets[name] = end
        end += -(-math.prod(dims) * np.dtype(dtype).itemsize // ALIGNMENT) * ALIGNMENT
    return offsets, max(end, ALIGNMENT)


class HostDeviceBuffer:
    """`count` slots of named tensors in pinned memory and on the device, so that one copy moves them all."""

    def __init__(self, tensors: Mapping[str, tuple[tuple[int, ...], type]], count: int, cleanup: ExitStack) -> None:
        self._offsets, self._slot = compute_layout(tensors)
        self._host = int(call_driver(driver.cuMemHostAlloc, count * self._slot, 0))
        cleanup.callback(call_driver, driver.cuMemFreeHost, self._host)
        self._device = call_driver(driver.cuMemAlloc, count * self._slot)
        cleanup.callback(call_driver, driver.cuMemFree, self._device)
        memory = np.ctypeslib.as_array((ctypes.c_uint8 * (count * self._slot)).from_address(self._host))
        memory[:] = 0
        self.arrays = create_slot_views(memory.reshape(count, -1), tensors)

    def get_address(self, name: str, slot: int = 0) -> int:
        return int(self._device) + slot * self._slot + self._offsets[name]

    def upload(self, slots: int, stream: Any) -> None:
        call_driver(driver.cuMemcpyHtoDAsync, self._device, self._host, slots * self._slot, stream)

    def download(self, slots: int, stream: Any) -> None:
        call_driver(driver.cuMemcpyDtoHAsync, self._host, self._device, slots * self._slot, stream)


def create_slot_views(slots: np.ndarray, tensors: Mapping[str, tuple[tuple[int, ...], type]]) -> dict[str, np.ndarray]:
    """Return for each tensor a (slots, *shape) view of (slots, bytes) memory."""
    offsets = compute_layout(tensors)[0]
    return {
        name: np.ndarray(
            (len(slots), *dims), dtype, slots.data, offsets[name], (slots.shape[1], *np.empty(dims, dtype).strides)
        )
        for name, (dims, dtype) in tensors.items()
    }


def capture_graph(stream: Any, enqueue: Callable[[], None], cleanup: ExitStack) -> Any:
    """Return the work that `enqueue` puts on `stream` as an executable CUDA graph."""
    call_driver(driver.cuStreamBeginCapture, stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
    try:
        enqueue()
    finally:
        graph = call_driver(driver.cuStreamEndCapture, stream)
        cleanup.callback(call_driver, driver.cuGraphDestroy, graph)
    executable = call_driver(driver.cuGraphInstantiate, graph, 0)
    cleanup.callback(call_driver, driver.cuGraphExecDestroy, executable)
    return executable
