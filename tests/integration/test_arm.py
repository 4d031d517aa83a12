"""Tracking with the real aarch64 wheels under qemu. It shows correctness, not speed."""

import json
import os
import shutil
import subprocess
import sys
from importlib import metadata

import pytest
from helpers import ROOT

from siamedge.calibration.calibrate import calibrate

PREFIX = os.environ.get("SIAMEDGE_ARM_PREFIX")
pytestmark = [
    pytest.mark.downloads,
    pytest.mark.skipif(not PREFIX, reason="set SIAMEDGE_ARM_PREFIX to an aarch64 Python 3.11, and install qemu-user"),
]
PLATFORMS = [f"--platform=manylinux{glibc}_aarch64" for glibc in ("2014", *(f"_2_{minor}" for minor in range(26, 37)))]


def install_aarch64_wheels(directory):
    """Install the base dependencies and both CPU engines, in the engine versions that this machine has."""
    import tomllib

    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    engines = [f"{name}=={metadata.version(name)}" for name in ("onnxruntime", "openvino")]
    options = [
        "-q",
        "--no-compile",
        "--only-binary=:all:",
        "--python-version=3.11",
        f"--target={directory}",
        *PLATFORMS,
    ]
    command = [sys.executable, "-m", "pip", "install", *options, *requirements, *engines, "opencv-python-headless"]
    subprocess.run(command, check=True)


def test_nanotrack_tracks_with_integer_convolutions_on_a_cortex_a76(shared, tmp_path):
    install_aarch64_wheels(tmp_path / "packages")
    bundle = shutil.copytree(shared / "format1" / "openvino.bundle", tmp_path / "nanotrack.bundle")
    videos = shared / "sequences" / "calibration"
    calibrate(bundle, videos, ["onnxruntime"], max_minutes=0.05, adaptive=False)
    arguments = [bundle, shared / "sequences" / "evaluation" / "Crossing", "--steps=6", "--json", tmp_path / "out.json"]
    script = [
        sys.executable,
        ROOT / "scripts" / "arm_check.py",
        "--prefix",
        PREFIX,
        "--packages",
        tmp_path / "packages",
    ]
    subprocess.run([*script, *arguments], check=True)

    result = json.loads((tmp_path / "out.json").read_text())
    assert result["machine"] == "aarch64"
    assert set(result["available"]) == {"openvino-fp32", "openvino-fp16", "onnxruntime-fp32", "onnxruntime-int8"}
    assert "openvino-fp16" not in result["candidates"]
    int8 = result["variants"]["onnxruntime-int8"]
    assert int8["convolutions"]["int8"] >= 10
    assert int8["agreement"] >= 0.96
