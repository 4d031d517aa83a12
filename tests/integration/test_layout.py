import ast
import os
import subprocess
import sys

import pytest
from helpers import ROOT, assert_refused

tomllib = pytest.importorskip("tomllib" if sys.version_info >= (3, 11) else "tomli")

MAX_MODULE_COUNT = 12
ALLOWED_IMPORTS = {
    "runtime": set(),
    "data": {"runtime"},
    "evaluation": {"runtime", "data"},
    "models": {"runtime"},
    "export": {"runtime", "models", "data"},
    "calibration": {"runtime", "data", "export", "evaluation"},
    "benchmarks": {"runtime", "data", "evaluation", "models"},
    "training": {"runtime", "data", "evaluation", "models"},
    "pipeline": {"runtime", "data", "evaluation", "models", "export", "benchmarks", "calibration", "training"},
}


def list_package_directories():
    """Return every source directory that contains a module."""
    return {path.parent for package in (*ALLOWED_IMPORTS, "cli") for path in (ROOT / package).rglob("*.py")} | {ROOT}


def test_pyproject_lists_every_package():
    listed_packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    directories = list_package_directories() | {path.parent for path in ROOT.glob("*/__init__.py")}
    assert sorted(listed_packages) == sorted(
        ".".join(("siamedge", *path.relative_to(ROOT).parts)) for path in directories
    )


def test_no_package_exceeds_the_module_limit():
    module_counts = {
        directory: sum(path.name != "__init__.py" for path in directory.glob("*.py"))
        for directory in list_package_directories()
    }
    assert {directory: count for directory, count in module_counts.items() if count > MAX_MODULE_COUNT} == {}


@pytest.mark.parametrize("package", ALLOWED_IMPORTS)
def test_package_imports_only_its_allowed_dependencies(package):
    for path in (ROOT / package).rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        names = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
        names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        imported_packages = {name.split(".")[1] for name in names if name.startswith("siamedge.")}
        assert imported_packages <= {package, *ALLOWED_IMPORTS[package]}, path


def test_device_modules_import_no_engine_and_disable_telemetry():
    script = """
import os, sys
import siamedge.cli.main, siamedge.benchmarks.bench, siamedge.benchmarks.evaluate, siamedge.benchmarks.verify
from siamedge.runtime import *
assert not {"torch", "onnx", "nncf", "openvino", "tensorrt", "onnxruntime", "scipy"} & sys.modules.keys()
assert os.environ["OPENVINO_TELEMETRY_OPTOUT"] == os.environ["NNCF_CI"] == "1"
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_top_level_import_disables_telemetry():
    names = ("OPENVINO_TELEMETRY_OPTOUT", "NNCF_CI", "ORT_DISABLE_TELEMETRY")
    script = f"import os, siamedge; assert all(os.environ.get(name) == '1' for name in {names})"
    environment = {name: value for name, value in os.environ.items() if name not in names}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0


@pytest.mark.parametrize(("missing", "extra"), [("openvino", "cpu"), ("cv2", "cpu"), ("torch", "export")])
def test_missing_package_error_names_its_extra(missing, extra, toy, tmp_path):
    script = f"import sys; sys.modules[{missing!r}] = None; from siamedge.cli.main import main; main()"
    arguments = (
        ["export", "x.pth", "-o", tmp_path / "b"] if missing == "torch" else ["build", toy, "--backend", "openvino"]
    )
    assert_refused(
        subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True), f"'{extra}' extra"
    )
