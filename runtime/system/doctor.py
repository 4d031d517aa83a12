"""Diagnostics of this machine's installation, each problem with its fix."""

import importlib
import os
import platform
import sys
import traceback
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import psutil
from pydantic import Field

from siamedge import __version__
from siamedge.runtime.bundle.settings import FrozenModel
from siamedge.runtime.errors import EngineError, summarize_error
from siamedge.runtime.system import jetson
from siamedge.runtime.system.hardware import ARM_INT8_HINT, get_cpu_name, get_package_versions, is_arm, read_system_file
from siamedge.runtime.system.jetson import SYSTEM_PACKAGES_HINT

PIP_OPENCVS = ("opencv-python", "opencv-python-headless", "opencv-contrib-python", "opencv-contrib-python-headless")
CPU_EXTRA_HINT = "Install SiamEdge with its 'cpu' extra."
# Exact names, not prefixes: reports are posted in public, and any other variable may hold a credential.
REPORTED_VARIABLES = (
    "CUDA_HOME",
    "CUDA_MODULE_LOADING",
    "CUDA_VISIBLE_DEVICES",
    "DISPLAY",
    "GST_PLUGIN_PATH",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "NVIDIA_DRIVER_CAPABILITIES",
    "NVIDIA_TF32_OVERRIDE",
    "NVIDIA_VISIBLE_DEVICES",
    "OMP_NUM_THREADS",
    "ONEDNN_MAX_CPU_ISA",
    "OPENBLAS_CORETYPE",
    "PYTHONPATH",
    "SIAMEDGE_CACHE_DIR",
    "SIAMEDGE_TENSORRT_LEVEL",
)


class Diagnostic(FrozenModel):
    """The state of one component, with a `fix` if it has a problem."""

    name: str
    value: str
    fix: str | None = None
    details: dict[str, str] = Field(default_factory=dict)
    """For bug reports. Only the JSON output includes it."""


class _ImportResult(NamedTuple):
    succeeded: bool
    value: str
    details: dict[str, str]


def run_diagnostics(root: Path = Path("/")) -> list[Diagnostic]:
    """Diagnose the machine whose file system is at `root`.

    Returns:
        One diagnostic for each component. It has a `fix` only where something is wrong for this kind of machine.
    """
    release = jetson.read_jetson_release(root)
    is_jetson, tensorrt_hint = release is not None, jetson.get_tensorrt_install_hint(root)
    tensorrt, openvino, onnxruntime = map(_try_import, ("tensorrt", "openvino", "onnxruntime"))
    is_tensorrt_expected = is_jetson or tensorrt.value != "not installed"
    has_engine = tensorrt.succeeded or openvino.succeeded or onnxruntime.succeeded
    is_arm_cpu = is_arm() and not is_jetson
    power_mode = jetson.query_power_mode()
    return [
        Diagnostic(name="Machine", value=get_cpu_name()),
        Diagnostic(
            name="Python",
            value=f"{platform.python_version()}, NumPy {get_package_versions('numpy').get('numpy')}",
            details={"executable": sys.executable, "base_prefix": sys.base_prefix},
        ),
        Diagnostic(name="JetPack", value=str(release or "not a Jetson"), fix=jetson.get_upgrade_hint(root)),
        *_diagnose_opencv(root, is_jetson),
        _diagnose_cuda(root, is_jetson, is_tensorrt_expected),
        _make_import_diagnostic("TensorRT", tensorrt, tensorrt_hint if is_tensorrt_expected else None),
        _make_import_diagnostic(
            "OpenVINO", openvino, None if is_jetson or is_arm_cpu or has_engine else CPU_EXTRA_HINT
        ),
        _make_import_diagnostic("ONNX Runtime", onnxruntime, ARM_INT8_HINT if is_arm_cpu else None),
        Diagnostic(
            name="Power mode",
            value=power_mode or "not reported",
            fix=jetson.get_power_mode_hint(power_mode, root) if power_mode else None,
        ),
        *_describe_system(root),
    ]


def diagnose_tensorrt_operators() -> list[Diagnostic]:
    """Run the TensorRT self-test, and return one diagnostic for each result. Those that failed have a `fix`.

    Raises:
        EngineError: If TensorRT, its CUDA bindings or the GPU is missing.
    """
    from siamedge.runtime.engines.tensorrt.self_test import run_self_test

    return [
        Diagnostic(
            name=f"Self-test {result.name}",
            value=f"passed in {result.seconds:.1f} s" if result.error is None else f"failed: {result.error}",
            fix=None if result.error is None else "Report it, with the file from 'doctor --self-test --json FILE'.",
        )
        for result in run_self_test()
    ]


def _describe_system(root: Path) -> list[Diagnostic]:
    memory, swap = psutil.virtual_memory(), psutil.swap_memory()
    # Reversed, so that of two copies of a package the one that comes first on sys.path is reported.
    packages = {str(package.name): package.version for package in reversed(list(metadata.distributions()))}
    variables = {name: os.environ[name] for name in REPORTED_VARIABLES if name in os.environ}
    os_release = dict(line.partition("=")[::2] for line in read_system_file(root / "etc/os-release").splitlines())
    distribution = os_release.get("PRETTY_NAME", platform.system()).strip('"')
    return [
        Diagnostic(name="SiamEdge", value=__version__),
        Diagnostic(name="OS", value=f"{distribution} ({platform.platform()})"),
        Diagnostic(name="Board", value=jetson.read_board_model(root) or "not reported"),
        Diagnostic(
            name="Memory",
            value=f"{memory.total / 2**30:.1f} GiB, {memory.available / 2**30:.1f} GiB available, "
            f"{swap.total / 2**30:.1f} GiB swap",
        ),
        Diagnostic(
            name="GPU driver",
            value=read_system_file(root / "proc/driver/nvidia/version").partition("\n")[0] or "not reported",
        ),
        Diagnostic(name="Packages", value=f"{len(packages)} installed", details=dict(sorted(packages.items()))),
        Diagnostic(name="Environment", value=", ".join(variables) or "no relevant variable is set", details=variables),
    ]


def _format_error_details(error: BaseException) -> dict[str, str]:
    return {"traceback": "".join(traceback.format_exception(error))}


def _try_import(module_name: str) -> _ImportResult:
    try:
        module = importlib.import_module(module_name)
        return _ImportResult(True, str(module.__version__), {"file": str(module.__file__)})
    except Exception as error:  # Broken native libraries raise errors of many types.
        if isinstance(error, ModuleNotFoundError) and error.name == module_name:
            return _ImportResult(False, "not installed", {})
        return _ImportResult(False, f"broken: {summarize_error(error)}", _format_error_details(error))


def _make_import_diagnostic(name: str, result: _ImportResult, fix: str | None) -> Diagnostic:
    return Diagnostic(name=name, value=result.value, fix=None if result.succeeded else fix, details=result.details)


def _diagnose_opencv(root: Path, is_jetson: bool) -> list[Diagnostic]:
    opencv = _try_import("cv2")
    if not opencv.succeeded:
        jetson_hint = f"sudo apt install nvidia-opencv. {SYSTEM_PACKAGES_HINT}, and keep the system's NumPy."
        return [_make_import_diagnostic("OpenCV", opencv, jetson_hint if is_jetson else CPU_EXTRA_HINT)]
    from siamedge.runtime.io.live import has_gstreamer

    pip_packages = [
        name for name in get_package_versions(*PIP_OPENCVS) if metadata.distribution(name).read_text("WHEEL")
    ]
    shadows_system_opencv = pip_packages and any(root.glob("usr/lib/python3*/dist-packages/cv2*"))
    uninstall_hint = f"pip uninstall {' '.join(pip_packages)}. {SYSTEM_PACKAGES_HINT}." if pip_packages else None
    origin = f" from pip{', which hides the system OpenCV' if shadows_system_opencv else ''}" if pip_packages else ""
    gstreamer_fix = uninstall_hint or "sudo apt install nvidia-opencv."
    return [
        Diagnostic(
            name="OpenCV",
            value=opencv.value + origin,
            fix=uninstall_hint if shadows_system_opencv else None,
            details=opencv.details,
        ),
        Diagnostic(
            name="GStreamer",
            value="yes" if has_gstreamer() else "no, so no CSI camera or pipeline",
            fix=gstreamer_fix if is_jetson and not has_gstreamer() else None,
        ),
    ]


def _diagnose_cuda(root: Path, is_jetson: bool, is_tensorrt_expected: bool) -> Diagnostic:
    try:
        from siamedge.runtime.engines.tensorrt import cuda

        device, version = cuda.CudaDevice(0), cuda.call_driver(cuda.driver.cuDriverGetVersion)
    except EngineError as error:
        if isinstance(error.__cause__, ImportError):
            value, fix = "cuda-bindings is not installed", jetson.get_tensorrt_install_hint(root)
        else:
            value = "no driver or no GPU"
            fix = "Join the 'video' group, and log in again." if is_jetson else "Check that nvidia-smi lists the GPU."
        return Diagnostic(
            name="CUDA", value=value, fix=fix if is_tensorrt_expected else None, details=_format_error_details(error)
        )
    return Diagnostic(name="CUDA", value=f"{version // 1000}.{version % 1000 // 10} on {device.name}")
