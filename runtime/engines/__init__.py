"""The engine contract and the backend registry. An engine's module is imported only when it is used."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from siamedge.runtime.bundle.manifest import Backend, Precision
from siamedge.runtime.engines.base import (
    Arrays,
    CompiledGraph,
    Engine,
    EngineOptions,
    GraphSource,
    HostSession,
    LayerProfile,
    Session,
)
from siamedge.runtime.registry import Registry, resolve_reference

__all__ = [
    "BACKENDS",
    "Arrays",
    "BackendSpec",
    "CompiledGraph",
    "Engine",
    "EngineOptions",
    "GraphSource",
    "HostSession",
    "LayerProfile",
    "Session",
    "is_installed",
    "open_engine",
    "parse_backends",
]


@dataclass(frozen=True)
class BackendSpec:
    """An entry of `BACKENDS`. Classes and functions may be given as "module:name", to be imported on use."""

    import_name: str
    """The module whose presence makes the backend a candidate for `auto`."""
    extra: str
    """The pip extra that installs it."""
    engine: type[Engine] | str
    lowering: Callable[..., Any] | str | None = None
    """`(bundle, entry, writer, feeds)` to the backend's own float graphs. None if it runs the portable graphs."""
    quantizers: Callable[..., Any] | str | None = None
    """`(bundle)` to the `Quantizer` classes to try, the simplest first. None if the backend has no INT8."""
    simulator: Backend | None = None
    """The CPU backend that evaluates its INT8 graphs during calibration, if it cannot be assumed to be present."""
    trusted_precisions: tuple[Precision, ...] = ("fp32",)
    """Those that `auto` may use after output validation alone. The others need a verdict on a real engine."""
    is_accelerator: bool = False
    """Whether it runs on a GPU and builds slowly. `auto` tries it first, and its FP32 only as a fallback."""
    packager: Callable[..., str] | str | None = None
    """`(engine, source, directory)` to the name of the file that it writes for `package`. None writes the graph."""


_QUANTIZERS = "siamedge.calibration.quantizers"
BACKENDS = Registry(
    "backend",
    {
        "tensorrt": BackendSpec(
            import_name="tensorrt",
            extra="tensorrt",
            engine=f"{__name__}.tensorrt.engine:TensorRTEngine",
            lowering="siamedge.export.lowering.tensorrt.ranges:write_float_graphs",
            quantizers=f"{_QUANTIZERS}.qdq_quantizer:list_tensorrt_quantizers",
            simulator="onnxruntime",
            trusted_precisions=("fp32", "fp16"),
            is_accelerator=True,
            packager="siamedge.export.packaging.graphs:write_tensorrt_engine",
        ),
        "openvino": BackendSpec(
            import_name="openvino",
            extra="cpu",
            engine=f"{__name__}.openvino:OpenVINOEngine",
            quantizers=f"{_QUANTIZERS}.nncf_quantizer:list_quantizers",
        ),
        "onnxruntime": BackendSpec(
            import_name="onnxruntime",
            extra="onnxruntime",
            engine=f"{__name__}.onnxruntime:OnnxRuntimeEngine",
            quantizers=f"{_QUANTIZERS}.qdq_quantizer:list_onnxruntime_quantizers",
        ),
    },
)


def parse_backends(names: str | Iterable[str]) -> list[Backend]:
    """Return the backend or backends in `names` without repeats. Raises InputError for an unknown name."""
    unique = list(dict.fromkeys([names] if isinstance(names, str) else names))
    for name in unique:
        BACKENDS.get_required(name)
    return unique


def is_installed(backend: Backend) -> bool:
    return find_spec(BACKENDS[backend].import_name) is not None


def open_engine(backend: Backend, options: EngineOptions) -> Engine:
    """Return the engine of `backend`. Raises EngineError if its package or the device is missing."""
    engine: Engine = resolve_reference(BACKENDS.get_required(backend).engine)(options)
    return engine
