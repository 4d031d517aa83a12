"""Jetson system files: the JetPack release, the power modes, and the install steps that depend on them."""

import math
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from siamedge.runtime.system.hardware import read_system_file

# Keyed by Jetson Linux (L4T) major and minor version, or by the major version alone.
JETPACK_VERSIONS = {
    (32,): "4",
    (34,): "5.0",
    (35,): "5",
    (36, 2): "6.0",
    (36, 3): "6.0",
    (36, 4): "6.1 or 6.2",
    (36, 5): "6.2",
    (36,): "6",
    (38, 2): "7.0",
    (38, 4): "7.1",
    (38,): "7",
    (39, 2): "7.2",
    (39,): "7",
}
JETPACK6_L4T_MAJOR = 36
SYSTEM_PACKAGES_HINT = "Create the venv with --system-site-packages"


class JetsonRelease(NamedTuple):
    """A Jetson Linux (L4T) release, such as major=36, minor=4, version="36.4.3"."""

    major: int
    minor: int
    version: str

    def __str__(self) -> str:
        jetpack = JETPACK_VERSIONS.get((self.major, self.minor)) or JETPACK_VERSIONS.get((self.major,), "unknown")
        return f"{jetpack} (Jetson Linux {self.version})"


def read_jetson_release(root: Path = Path("/")) -> JetsonRelease | None:
    """Return the release in the file system at `root`, or None on any machine but a Jetson."""
    match = re.match(r"# R(\d+) \(release\), REVISION: ((\d+)[.\d]*)", read_system_file(root / "etc/nv_tegra_release"))
    return JetsonRelease(int(match[1]), int(match[3]), f"{match[1]}.{match[2]}") if match else None


def read_board_model(root: Path = Path("/")) -> str:
    """Return the device tree's model name, or an empty string where there is no device tree."""
    return read_system_file(root / "proc/device-tree/model")


def get_upgrade_hint(root: Path = Path("/")) -> str | None:
    """Return what to do about a release older than JetPack 6, or None for a supported release or a desktop."""
    release = read_jetson_release(root)
    if release is None or release.major >= JETPACK6_L4T_MAJOR:
        return None
    board = f"{read_board_model(root)} {read_system_file(root / 'proc/device-tree/compatible')}".lower()
    if "orin" in board or "tegra234" in board:
        return "Flash JetPack 6 or later."
    return (
        "TensorRT tracking needs JetPack 6 or later, which runs on Orin and Thor but not on Xavier, TX2, TX1 or the "
        "original Nano. On those, use Python 3.10 or later with the 'onnxruntime' extra, which runs on the CPU."
    )


def get_tensorrt_install_hint(root: Path = Path("/")) -> str:
    """Return complete sentences on how to install TensorRT and cuda-bindings on this machine.

    Args:
        root: The root of the file system that identifies the machine.
    """
    if upgrade_hint := get_upgrade_hint(root):
        return upgrade_hint
    release = read_jetson_release(root)
    extra = "tensorrt" if release is None else "jetpack6" if release.major == JETPACK6_L4T_MAJOR else "jetpack7"
    pip_hint = f"Install SiamEdge with its '{extra}' extra: pip install \".[{extra}]\" in its source directory."
    if release is None:
        return pip_hint
    # JetPack 6's TensorRT links to libnvdla_compiler.so, which some images omit. JetPack 7 has no such package.
    packages = "python3-libnvinfer nvidia-l4t-dla-compiler" if extra == "jetpack6" else "python3-libnvinfer"
    return f"Run: sudo apt install {packages}. {SYSTEM_PACKAGES_HINT}. {pip_hint}"


def query_power_mode() -> str | None:
    """Return the name of the active nvpmodel power mode, or None if it is not reported."""
    if not shutil.which("nvpmodel"):
        return None
    with suppress(OSError, subprocess.SubprocessError):
        report = subprocess.run(["nvpmodel", "-q"], capture_output=True, text=True, timeout=10, check=False).stdout
        if mode := re.search(r"Power Mode: *(.+)", report):
            return mode[1].strip()
    return None


def get_power_mode_hint(active_mode: str, root: Path = Path("/")) -> str | None:
    """Return the command that selects this board's fastest power mode, or None if none is faster than `active_mode`.

    Mode IDs differ between boards, and an Orin Nano without the Super configuration has no MAXN mode.
    """
    configuration = read_system_file(root / "etc/nvpmodel.conf")
    mode_ids = {
        name: mode_id
        for mode_id, name in re.findall(r"^\s*<\s*POWER_MODEL\s+ID=(\d+)\s+NAME=([^\s>]+)", configuration, re.MULTILINE)
    }
    fastest_mode = max([active_mode, *mode_ids], key=_parse_power_budget)
    if fastest_mode == active_mode:
        return None
    return f"For full speed, select {fastest_mode}: sudo nvpmodel -m {mode_ids[fastest_mode]}, then sudo jetson_clocks."


def _parse_power_budget(mode_name: str) -> float:
    """Return the watts in a name such as "15W" or "MODE_30W". MAXN modes have no limit."""
    watts = re.search(r"(\d+)W", mode_name)
    return math.inf if "MAXN" in mode_name else float(watts[1]) if watts else 0.0
