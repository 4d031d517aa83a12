"""Writing a graph as a file that an engine's own API loads."""

import shutil
from pathlib import Path
from typing import Any

from siamedge.runtime.engines import Engine, GraphSource


def write_graph(engine: Engine, source: GraphSource, directory: Path) -> str:
    """Write ROLE.onnx with its weights inline, or OpenVINO's pair ROLE.xml and ROLE.bin. Return the graph's name."""
    entry = source.entry
    if source.path.suffix == ".onnx":
        import onnx  # A Jetson, which packages only built engines, does not have it.

        onnx.save(onnx.load(source.path), directory / f"{entry.role}.onnx")
    else:
        for name in (entry.file, *entry.weights):
            shutil.copyfile(source.path.with_name(name), directory / f"{entry.role}{Path(name).suffix}")
    return f"{entry.role}{source.path.suffix}"


def write_tensorrt_engine(engine: Any, source: GraphSource, directory: Path) -> str:
    """Write the plan that the `TensorRTEngine` has built as ROLE.engine, and return that name."""
    from siamedge.runtime.engines.tensorrt.builder import BuildRequest

    path = directory / f"{source.entry.role}.engine"
    path.write_bytes(engine.get_plan(BuildRequest.from_entry(source.path, source.entry), source.identity))
    return path.name
