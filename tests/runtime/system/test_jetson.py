"""Reading a Jetson's system files, from copies of their layout."""

import json
import os
import sys
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from siamedge import __version__
from siamedge.benchmarks.profiling.power import find_power_meter, measure_joules_per_run
from siamedge.cli.commands.device.doctor import doctor as doctor_command
from siamedge.runtime.engines.tensorrt import self_test
from siamedge.runtime.errors import EngineError
from siamedge.runtime.system.doctor import run_diagnostics


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_doctor_names_each_problem_with_its_fix(tmp_path):
    files = {
        "etc/nv_tegra_release": "# R36 (release), REVISION: 4.3, GCID: 1, BOARD: generic, EABI: aarch64",
        "usr/lib/python3.10/dist-packages/cv2/__init__.py": "",
    }
    write_files(tmp_path, files)
    diagnostics = {diagnostic.name: diagnostic for diagnostic in run_diagnostics(tmp_path)}
    assert diagnostics["JetPack"].value == "6.1 or 6.2 (Jetson Linux 36.4.3)"
    if "from pip" in diagnostics["OpenCV"].value:
        assert "hides" in diagnostics["OpenCV"].value
        assert diagnostics["OpenCV"].fix.startswith("pip uninstall opencv-python")


def diagnose_board(root, release=None, model=""):
    if release:
        major, revision = release.split(".", 1)
        write_files(root, {"etc/nv_tegra_release": f"# R{major} (release), REVISION: {revision}, GCID: 1"})
    write_files(root, {"proc/device-tree/model": f"{model}\0"})
    return {diagnostic.name: diagnostic for diagnostic in run_diagnostics(root)}


def install_fake_tensorrt(directory, monkeypatch, source):
    write_files(directory, {"tensorrt.py": source})
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setitem(sys.modules, "tensorrt", None)  # Registers the entry, so that teardown restores it.
    del sys.modules["tensorrt"]


@pytest.mark.parametrize(
    ("release", "model", "jetpack", "expected_fix"),
    [
        ("32.7.4", "NVIDIA Jetson Nano Developer Kit", "4", "'onnxruntime' extra"),
        ("34.1.1", "Jetson AGX Orin", "5.0", "Flash JetPack 6"),
        ("35.4.1", "NVIDIA Jetson Xavier NX Developer Kit", "5", "not on Xavier"),
        ("35.4.1", "NVIDIA Orin Nano Developer Kit", "5", "Flash JetPack 6"),
        ("36.5.0", "NVIDIA Jetson AGX Orin Developer Kit", "6.2", None),
        ("38.2.1", "NVIDIA Jetson AGX Thor Developer Kit", "7.0", None),
        ("38.4.0", "NVIDIA Jetson AGX Thor Developer Kit", "7.1", None),
        ("39.2.0", "NVIDIA Jetson AGX Orin Developer Kit", "7.2", None),
    ],
)
def test_release_is_named_with_a_fix_that_the_board_supports(release, model, jetpack, expected_fix, tmp_path):
    diagnostic = diagnose_board(tmp_path, release, model)["JetPack"]
    assert diagnostic.value == f"{jetpack} (Jetson Linux {release})"
    assert expected_fix in diagnostic.fix if expected_fix else diagnostic.fix is None


@pytest.mark.parametrize(
    ("modes", "active_mode", "expected_id"),
    [
        (["15W", "7W"], "15W", None),
        (["15W", "7W"], "7W", 0),
        (["15W", "25W", "MAXN_SUPER", "7W"], "25W", 2),
        (["MAXN", "MODE_15W", "MODE_30W", "MODE_50W"], "MODE_30W", 0),
        (["MAXN", "120W"], "MAXN", None),
    ],
)
def test_power_mode_fix_names_a_mode_that_the_board_has(modes, active_mode, expected_id, tmp_path, monkeypatch):
    lines = [f"< POWER_MODEL ID={index} NAME={name} >" for index, name in enumerate(modes)]
    configuration = "\n".join(["# < POWER_MODEL ID=9 NAME=MAXN >", *lines])
    script = f"#!/bin/sh\necho 'NV Power Mode: {active_mode}'; echo 0"
    write_files(tmp_path, {"etc/nvpmodel.conf": configuration, "bin/nvpmodel": script})
    (tmp_path / "bin" / "nvpmodel").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    diagnostic = diagnose_board(tmp_path, "36.4.3")["Power mode"]
    assert diagnostic.value == active_mode
    assert diagnostic.fix is None if expected_id is None else f"nvpmodel -m {expected_id}," in diagnostic.fix


@pytest.mark.parametrize(("release", "extra"), [(None, "tensorrt"), ("36.4.3", "jetpack6"), ("39.2.0", "jetpack7")])
def test_tensorrt_and_cuda_fixes_name_the_platforms_packages(release, extra, tmp_path, monkeypatch):
    install_fake_tensorrt(tmp_path, monkeypatch, "raise ImportError('libnvdla_compiler.so: cannot open')")
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    monkeypatch.delitem(sys.modules, "siamedge.runtime.engines.tensorrt.cuda", raising=False)
    monkeypatch.delattr("siamedge.runtime.engines.tensorrt.cuda", raising=False)
    diagnostics = diagnose_board(tmp_path, release)
    assert f'".[{extra}]"' in diagnostics["CUDA"].fix
    assert ("nvidia-l4t-dla-compiler" in diagnostics["TensorRT"].fix) == (extra == "jetpack6")


def test_json_report_is_complete_and_has_no_credentials(tmp_path, monkeypatch):
    install_fake_tensorrt(tmp_path, monkeypatch, f"import missing_dependency_{'x' * 400}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setenv("SIAMEDGE_CAMERA", "rtsp://user:hunter2@camera.invalid")
    assert CliRunner().invoke(doctor_command, ["--json", str(tmp_path / "report.json")]).exit_code == 0
    text = (tmp_path / "report.json").read_text()
    rows = {row["name"]: row for row in json.loads(text)}
    assert {"OS", "Board", "Memory", "GPU driver"} <= rows.keys()
    assert all({"name", "value", "fix"} <= row.keys() for row in rows.values())
    assert rows["SiamEdge"]["value"] == __version__
    assert rows["Packages"]["details"]["pytest"] == pytest.__version__
    assert rows["Environment"]["details"]["CUDA_VISIBLE_DEVICES"] == "3"
    assert rows["TensorRT"]["value"].startswith("broken")
    assert "x" * 400 in rows["TensorRT"]["details"]["traceback"]
    assert "hunter2" not in text


@pytest.mark.parametrize(("error", "exit_code"), [(None, 0), ("Error 0.5", 1)])
def test_self_test_reports_each_result(error, exit_code, tmp_path, monkeypatch):
    results = [
        self_test.SelfTestResult(name="conv", error=None, seconds=1.5),
        self_test.SelfTestResult(name="exp", error=error, seconds=2),
    ]
    monkeypatch.setattr(self_test, "run_self_test", lambda: results)
    result = CliRunner().invoke(doctor_command, ["--self-test", "--json", str(tmp_path / "report.json")])
    rows = {row["name"]: row["value"] for row in json.loads((tmp_path / "report.json").read_text())}
    assert result.exit_code == exit_code
    assert rows["Self-test conv"] == "passed in 1.5 s"
    assert rows["Self-test exp"] == (f"failed: {error}" if error else "passed in 2.0 s")
    assert rows["Self-test exp"] in result.output


def test_self_test_without_a_gpu_is_an_error_and_still_writes_the_report(tmp_path, monkeypatch):
    monkeypatch.setattr(self_test, "run_self_test", Mock(side_effect=EngineError("No CUDA driver.")))
    result = CliRunner().invoke(doctor_command, ["--self-test", "--json", str(tmp_path / "report.json")])
    assert isinstance(result.exception, EngineError)
    assert json.loads((tmp_path / "report.json").read_text())[-1]["value"] == "cannot run: No CUDA driver."


def test_a_workstation_needs_no_fix(tmp_path):
    assert [diagnostic for diagnostic in run_diagnostics(tmp_path) if diagnostic.fix] == []


def test_power_meter_reads_module_input_rail(tmp_path):
    assert find_power_meter(tmp_path) is None
    for channel, (label, milliamps) in enumerate([("VDD_IN", 1200), ("VDD_SOC", 300)], 1):
        write_files(
            tmp_path / "hwmon1",
            {f"in{channel}_label": label, f"in{channel}_input": "5000\n", f"curr{channel}_input": str(milliamps)},
        )
    assert find_power_meter(tmp_path)() == 6.0
    runs = []
    assert measure_joules_per_run(lambda: runs.append(1), find_power_meter(tmp_path), 0.05) * len(runs) >= 6.0 * 0.05


def test_thor_power_is_read_from_the_unlabeled_ina238(tmp_path):
    write_files(tmp_path / "hwmon0", {"name": "amdgpu", "power1_input": "1000000"})
    write_files(
        tmp_path / "hwmon4", {"name": "ina3221", "in1_label": "VDD_GPU", "in1_input": "12000", "curr1_input": "300"}
    )
    assert find_power_meter(tmp_path) is None
    write_files(tmp_path / "hwmon5", {"name": "ina238\n", "power1_input": "24500000\n"})
    assert find_power_meter(tmp_path)() == 24.5
