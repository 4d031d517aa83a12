"""The stock pipeline's TensorRT engine: the FP16 flag, NVIDIA's defaults, and no CUDA graph. It needs no PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from siamedge.runtime.engines.tensorrt import builder, cuda
from siamedge.runtime.engines.tensorrt.cuda import call_driver, driver
from siamedge.runtime.engines.tensorrt.engine import TensorRTEngine, check_call, release_objects, trt
from siamedge.runtime.files import hash_file

Job = Callable[[], object]


def build_stock_plan(path: Path, engine: TensorRTEngine) -> bytes:
    """Return the serialized engine of an ONNX file from `export_stock_graph`, from the cache where it is there."""
    return engine.get_plan(builder.BuildRequest(path, "fp16", stock=True), hash_file(path))


@contextmanager
def open_stock_jobs(path: Path, engine: TensorRTEngine) -> Iterator[dict[str, Job]]:
    """Yield two jobs: one frame's network on inputs that are on the device, and the same with pinned-memory copies."""
    plan, trt_objects = build_stock_plan(path, engine), list[Any]()
    with ExitStack() as cleanup:
        engine.device.retain(cleanup)
        trt_objects.append(trt.Runtime(builder.get_logger(trt)))
        trt_objects.append(trt_objects[0].deserialize_cuda_engine(plan))
        check_call(trt_objects[1] is not None, f"load the engine of {path.name}")
        names = list(map(trt_objects[1].get_tensor_name, range(trt_objects[1].num_io_tensors)))
        inputs = [name for name in names if trt_objects[1].get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        crops, features, outputs = buffers = [
            cuda.HostDeviceBuffer(
                {name: (tuple(trt_objects[1].get_tensor_shape(name)), np.float32) for name in group}, 1, cleanup
            )
            for group in (inputs[:1], inputs[1:], [name for name in names if name not in inputs])
        ]
        stream = cuda.create_stream(cleanup)
        cleanup.callback(release_objects, trt_objects)
        trt_objects.append(trt_objects[1].create_execution_context())
        for buffer in buffers:
            for name, array in buffer.arrays.items():
                array[:] = np.random.default_rng(0).random(array.shape)  # The time does not depend on the values.
                check_call(trt_objects[2].set_tensor_address(name, buffer.get_address(name)), f"bind {name}")
        crops.upload(1, stream)
        features.upload(1, stream)

        def run_engine(copy: bool) -> None:
            if copy:
                crops.upload(1, stream)
            check_call(trt_objects[2].execute_async_v3(int(stream)), "run the engine")
            if copy:
                outputs.download(1, stream)
            call_driver(driver.cuStreamSynchronize, stream)

        yield {"stock fp16": lambda: run_engine(False), "stock fp16 with copies": lambda: run_engine(True)}
