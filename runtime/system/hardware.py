"""The properties of this machine that affect speed and numerical results."""

import os
import platform
import re
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

ARM_INT8_HINT = "On Arm, INT8 needs SiamEdge's 'onnxruntime' extra, and 'siamedge calibrate --target onnxruntime'."


def get_cpu_count() -> int:
    """Return the number of usable CPUs, given this process's affinity and its container's CPU quota."""
    import joblib  # Takes 50 ms, which commands that run no engine do not need.

    return int(joblib.cpu_count())


def read_system_file(path: str | Path) -> str:
    """Return the text of a small system file, or an empty string if it cannot be read."""
    try:
        return Path(path).read_text(errors="replace").strip("\0\n ")
    except OSError:
        return ""


@cache
def get_cpu_name() -> str:
    """Return the processor's name with its model numbers, because virtual machines reuse one name for several."""
    cpu_info = read_system_file("/proc/cpuinfo").partition("\n\n")[0]
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", cpu_info, re.MULTILINE))
    name = read_system_file("/proc/device-tree/model") or fields.get("model name") or platform.processor() or "CPU"
    model = "/".join(fields[key] for key in ("cpu family", "model", "CPU part") if key in fields)
    isa_limit = os.environ.get("ONEDNN_MAX_CPU_ISA")
    details = (
        platform.machine(),
        model and f"model {model}",
        f"{get_cpu_count()} threads",
        isa_limit and f"up to {isa_limit}",
    )
    return f"{name} ({', '.join(filter(None, details))})"


def is_arm() -> bool:
    """Return whether this process runs on a 64-bit Arm processor."""
    return platform.machine().lower() in ("aarch64", "arm64")


def has_vnni() -> bool:
    """Return whether Linux reports AVX-VNNI or AVX-512 VNNI for this CPU. Returns False on other systems."""
    return not {"avx_vnni", "avx512_vnni"}.isdisjoint(read_system_file("/proc/cpuinfo").split())


def get_package_versions(*packages: str) -> dict[str, str]:
    """Return the version of each of `packages` that is installed."""
    versions = {}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
