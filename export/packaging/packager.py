"""The entry point of `siamedge package`."""

from pathlib import Path

from siamedge.export.packaging.standalone import write_standalone_package
from siamedge.runtime.bundle.manifest import PORTABLE, Backend, VariantKey
from siamedge.runtime.bundle.reader import Bundle, open_bundle
from siamedge.runtime.errors import InputError
from siamedge.runtime.options import RunOptions

# Its graphs are plain ONNX, which every language and most other engines read.
DEFAULT_BACKEND = "onnxruntime"


def package_bundle(
    bundle: Bundle | str | Path,
    output: str | Path,
    *,
    backend: str | None = None,
    precision: str = "auto",
    compressed: bool | None = None,
    device: str | None = None,
    cache_dir: str | Path | None = None,
    as_bundle: bool = False,
) -> list[VariantKey]:
    """Write one variant's graphs, settings and test vectors for a program that does not use SiamEdge.

    Args:
        bundle: The bundle to package. It is not modified.
        output: The directory to write. An earlier output of the same kind is replaced atomically.
        backend: The engine that will run the output. By default "onnxruntime" or, with `as_bundle`, the bundle's
            only target. TensorRT's engines are built on this machine, and run only on its kind of GPU.
        precision: As for `Tracker`. "auto" is the fastest variant of `backend` here that has passed its checks.
        compressed: As for `Tracker`.
        device: As for `Tracker`.
        cache_dir: As for `Tracker`.
        as_bundle: Write a bundle that holds only the variants of `backend` instead.

    Returns:
        The variants in `output`.

    Raises:
        InputError: An argument is invalid, or `output` overlaps `bundle` or holds other files.
        EngineError: The variant is missing, or does not run on this machine.
        BundleError: `bundle` is missing or damaged.
    """
    bundle, output = open_bundle(bundle), Path(output)
    options = RunOptions(backend or DEFAULT_BACKEND, precision, device, cache_dir=cache_dir, compressed=compressed)
    if bundle.path.resolve() in (output.resolve(), *output.resolve().parents):
        raise InputError(f"The output {output} is, or is inside, the bundle {bundle.path}. Choose another directory.")
    if not as_bundle:
        return [write_standalone_package(bundle, output, options)]
    if precision != "auto" or compressed is not None or device:
        raise InputError(
            "`as_bundle` keeps every variant of one backend, and the device chooses among them. "
            "Leave out `precision`, `compressed` and `device`."
        )
    from siamedge.export.packaging.device_bundle import write_device_bundle  # It needs onnx, which a Jetson lacks.

    return write_device_bundle(bundle, output, backend or _get_only_target(bundle))


def _get_only_target(bundle: Bundle) -> Backend:
    targets = sorted({graph.target for graph in bundle.manifest.graphs} - {PORTABLE})
    if len(targets) > 1:
        raise InputError(f"{bundle.path} has the targets {', '.join(targets)}. Set `backend` to the device's.")
    return targets[0] if targets else DEFAULT_BACKEND
