"""A test double of CUDA's driver API on host memory. It checks our calls, and is no evidence about a GPU.

Work on a stream is deferred until the stream is synchronized, so a missing synchronization gives stale data.
"""

import ctypes
import enum
import itertools
import os
import threading

CUresult = enum.IntEnum("CUresult", ["CUDA_SUCCESS", "CUDA_ERROR_NO_DEVICE"], start=0)
CUstream_flags = enum.IntEnum("CUstream_flags", ["CU_STREAM_NON_BLOCKING"])
CUevent_flags = enum.IntEnum("CUevent_flags", ["CU_EVENT_DISABLE_TIMING"])
CUstreamCaptureMode = enum.IntEnum("CUstreamCaptureMode", ["CU_STREAM_CAPTURE_MODE_THREAD_LOCAL"])
CUdevice_attribute = enum.IntEnum(
    "CUdevice_attribute",
    [
        f"CU_DEVICE_ATTRIBUTE_{name}"
        for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
    ],
)
OK = CUresult.CUDA_SUCCESS

resources = {}
"""Every live handle, as (kind, value)."""
calls = []
execution_streams = []
violations = []
"""Misuse inside destructors, where an exception would be ignored."""
context_references = []
_parents = {}
"""The stream that each forked stream waits for, until it is joined."""
_handles, _captures, _thread = itertools.count(1), {}, threading.local()


def create_resource(kind, value, handle=None):
    assert context_references and getattr(_thread, "has_context", False), f"{kind} created without a current context"
    handle = handle or next(_handles)
    resources[handle] = (kind, value)
    return OK, handle


def destroy_resource(kind, handle):
    assert context_references, f"{kind} destroyed after its context"
    assert resources.pop(handle)[0] == kind
    return (OK,)


def check_range(kind, address, size):
    buffers = [(start, len(value)) for start, (actual_kind, value) in list(resources.items()) if actual_kind == kind]
    assert any(start <= address and address + size <= start + length for start, length in buffers), f"not {kind} memory"


def enqueue(stream, operation):
    (_captures[stream] if stream in _captures else resources[stream][1]).append(operation)
    return (OK,)


def is_capturing(stream):
    return _parents.get(stream, stream) in _captures


def _allocate(kind, size):
    buffer = (ctypes.c_uint8 * (size + 256))()
    ctypes.memset(buffer, 0xFF, len(buffer))  # NaN, so that a read before an upload shows.
    address = -(-ctypes.addressof(buffer) // 256) * 256
    return create_resource(kind, memoryview(buffer)[:size], address)


def _copy(target_kind, target, source_kind, source, size, stream):
    check_range(target_kind, target, size)
    check_range(source_kind, source, size)
    calls.append(f"copy to {target_kind}")
    return enqueue(stream, lambda: ctypes.memmove(target, source, size))


def cuInit(flags):
    return (CUresult.CUDA_ERROR_NO_DEVICE if os.environ.get("FAKE_CUDA_NO_DEVICE") else OK,)


def cuDriverGetVersion():
    return OK, 12020


def cuDeviceGet(index):
    return OK, index


def cuDeviceGetAttribute(attribute, device):
    return OK, 8


def cuDeviceGetName(length, device):
    return OK, b"Test double\0 "


def cuDevicePrimaryCtxRetain(device):
    context_references.append(device)
    return OK, "context"


def cuDevicePrimaryCtxRelease(device):
    context_references.pop()
    assert context_references or not resources, "the context was released before its resources"
    return (OK,)


def cuCtxSetCurrent(context):
    _thread.has_context = True
    return (OK,)


def cuMemGetInfo():
    return OK, int(os.environ.get("FAKE_CUDA_FREE_BYTES", 64 << 30)), 64 << 30


def cuMemHostAlloc(size, flags):
    return _allocate("pinned", size)


def cuMemFreeHost(address):
    return destroy_resource("pinned", address)


def cuMemAlloc(size):
    return _allocate("device", size)


def cuMemFree(address):
    bound = [value for kind, value in list(resources.values()) if kind == "execution context"]
    assert not any(address in addresses.values() for addresses in bound), "memory freed before its execution context"
    return destroy_resource("device", address)


def cuMemcpyHtoDAsync(target, source, size, stream):
    return _copy("device", target, "pinned", source, size, stream)


def cuMemcpyDtoHAsync(target, source, size, stream):
    return _copy("pinned", target, "device", source, size, stream)


def cuStreamCreate(flags):
    return create_resource("stream", [])


def cuEventCreate(flags):
    return create_resource("event", [None])


def cuEventDestroy(event):
    return destroy_resource("event", event)


def cuEventRecord(event, stream):
    resources[event][1][0] = stream
    return (OK,)


def cuStreamWaitEvent(stream, event, flags):
    """A forked stream's work runs only if the stream is joined, so a missing join gives stale data."""
    (source,) = resources[event][1]
    if _parents.get(source) == stream:
        del _parents[source]
        while resources[source][1]:
            enqueue(stream, resources[source][1].pop(0))
    else:
        _parents[stream] = source
    return (OK,)


def cuStreamDestroy(stream):
    assert not resources[stream][1], "a stream was destroyed with pending work"
    return destroy_resource("stream", stream)


def cuStreamSynchronize(stream):
    assert stream not in _captures, "synchronized during a capture"
    calls.append("synchronize")
    pending = resources[stream][1]
    while pending:
        pending.pop(0)()
    return (OK,)


def cuStreamBeginCapture(stream, mode):
    _captures[stream] = []
    return (OK,)


def cuStreamEndCapture(stream):
    assert stream not in _parents.values(), "a capture ended with a stream that was not joined"
    return create_resource("graph", _captures.pop(stream))


def cuGraphDestroy(graph):
    return destroy_resource("graph", graph)


def cuGraphInstantiate(graph, flags):
    return create_resource("executable", list(resources[graph][1]))


def cuGraphExecDestroy(executable):
    return destroy_resource("executable", executable)


def cuGraphLaunch(executable, stream):
    calls.append("launch")
    resources[stream][1].extend(resources[executable][1])
    return (OK,)
