"""Installation on a device. These tests download packages, and run only if SIAMEDGE_PYTHON310 names a Python 3.10."""

import ast
import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, format_box_argument
from packaging.requirements import Requirement

from siamedge.data.synthetic import SyntheticSequence
from siamedge.runtime.boxes import compute_iou

tomllib = pytest.importorskip("tomllib" if sys.version_info >= (3, 11) else "tomli")
PYTHON310 = os.environ.get("SIAMEDGE_PYTHON310")
pytestmark = pytest.mark.skipif(not PYTHON310, reason="set SIAMEDGE_PYTHON310 to run the tests that download packages")

UBUNTU_TOOLS = {"pip": "22.0.2", "setuptools": "59.6.0"}
RUNTIME_TESTS = [
    f"runtime/{name}.py"
    for name in (
        "test_geometry",
        "test_tracker",
        "tracking/test_lost",
        "tracking/test_recovery",
        "engines/test_engines",
        "system/test_jetson",
        "io/test_sources",
    )
]
TENSORRT_FILES = sorted((ROOT / "runtime" / "engines" / "tensorrt").glob("[!c]*.py"))
# Names that the code uses only with some major versions of TensorRT.
NAMES_BEFORE_11 = {
    "FP16",
    "INT8",
    "OBEY_PRECISION_CONSTRAINTS",
    "precision",
    "set_output_type",
    "EXPLICIT_BATCH",
    "set_tactic_sources",
}
NAMES_AFTER_8 = {"STRONGLY_TYPED"}
TENSORRT_OBJECTS = {
    "trt",
    "builder",
    "network",
    "parser",
    "config",
    "layer",
    "tensor",
    "timing_cache",
    "execution",
    "inspector",
    "owned",
    "_owned",
}


def run_checked(*command, **options):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
    return process.stdout


def run_pip(*arguments):
    return run_checked(sys.executable, "-m", "pip", "-q", *arguments)


def create_venv(python, directory, *packages):
    run_checked(python, "-m", "venv", "--without-pip", directory)
    run_pip("--python", directory, "install", "--no-compile", *packages)
    return directory / "bin"


def list_lowest_versions(extra=None):
    """Return `name==lower bound` for the base dependencies in pyproject.toml, or for the packages of an extra."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, project["optional-dependencies"][extra] if extra else project["dependencies"])
    return {
        requirement.name: f"{requirement.name}=={specifier.version}"
        for requirement in requirements
        for specifier in requirement.specifier
        if specifier.operator == ">=" and not requirement.marker
    }


def create_jetpack6_python(prefix):
    """Return a Python 3.10 under `prefix` with JetPack 6's system packages, whose venvs start with Ubuntu's pip."""
    source_library = Path(run_checked(PYTHON310, "-c", "import sysconfig; print(sysconfig.get_path('stdlib'))").strip())
    library, python = prefix / "lib" / "python3.10", prefix / "bin" / "python3"
    library.mkdir(parents=True)
    python.parent.mkdir()
    shutil.copy(PYTHON310, python)
    for source_directory, directory in ((source_library, library), (source_library.parent, library.parent)):
        for entry in source_directory.iterdir():
            if entry.name not in ("site-packages", "ensurepip", "python3.10"):
                (directory / entry.name).symlink_to(entry)

    ensurepip = shutil.copytree(
        source_library / "ensurepip", library / "ensurepip", ignore=shutil.ignore_patterns("*.whl", "__pycache__")
    )
    source = (ensurepip / "__init__.py").read_text()
    for name, version in UBUNTU_TOOLS.items():
        source = re.sub(rf'(?m)^(_{name.upper()}_VERSION = )".*"', rf'\1"{version}"', source)
    (ensurepip / "__init__.py").write_text(source)
    tools = [f"{name}=={version}" for name, version in UBUNTU_TOOLS.items()]
    run_pip("download", "--no-deps", "-d", ensurepip / "_bundled", *tools)
    run_pip("--python", python, "install", "--no-compile", *tools, "numpy==1.21.6", "opencv-python-headless==4.8.0.74")
    return python


def read_documented_install():
    """Return the venv command and the pip commands of docs/jetson.md."""
    page = (ROOT / "docs" / "jetson.md").read_text()
    block = next(block for block in re.findall(r"(?s)```sh\n(.*?)```", page) if "-m venv" in block)
    (venv_command,) = re.findall(r"(?m)^python3 -m venv .*", block)
    return venv_command, re.findall(r"(?m)^pip .*", block)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that nothing is built inside the checkout."""
    directory = tmp_path_factory.mktemp("repository")
    for name in run_checked("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, directory / name)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "test"],
    ):
        run_checked("git", *command, cwd=directory)
    return directory


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_pip("wheel", "--no-deps", "-w", directory, repository)
    return next(directory.glob("*.whl"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_cpu_extra_tracks_with_a_copied_bundle(source, wheel, repository, calibrated, scenes, tmp_path):
    package_url = wheel.as_uri() if source == "wheel" else f"git+file://localhost{repository}"
    bin_directory = create_venv(sys.executable, tmp_path / "venv", f"siamedge[cpu] @ {package_url}")
    assert not {"torch", "onnx", "nncf"} & {
        package.name
        for package in metadata.distributions(path=list(map(str, bin_directory.parent.glob("lib/*/site-packages"))))
    }
    bundle, sequence, expected_boxes = (
        shutil.copytree(calibrated, tmp_path / "copied"),
        scenes / "unseen" / "scene20",
        SyntheticSequence(60, seed=20).boxes,
    )
    rows = run_checked(
        bin_directory / "siamedge",
        "track",
        bundle,
        sequence,
        "--box",
        format_box_argument(expected_boxes[0]),
        "--precision",
        "int8",
        cwd=tmp_path,
    )
    assert compute_iou(np.loadtxt(rows.splitlines(), delimiter=","), expected_boxes).mean() > 0.7
    if source == "wheel":
        assert {"siamedge/pipeline/report/report.html", "siamedge/pipeline/weights/siamfc_attention.pth"} <= set(
            zipfile.ZipFile(wheel).namelist()
        )
        for command in (
            ["evaluate", bundle, sequence],
            ["verify", bundle, sequence.parent],
            ["bench", bundle, "--seconds", 0.1],
            ["doctor"],
        ):
            run_checked(bin_directory / "siamedge", *command, cwd=tmp_path)


def test_documented_install_runs_the_runtime_on_jetpack_6(repository, toy, calibrated, scenes, tmp_path):
    python, checkout = create_jetpack6_python(tmp_path / "usr"), shutil.copytree(repository, tmp_path / "checkout")
    venv_command, pip_commands = read_documented_install()
    # "~" is replaced, not HOME, so that pip keeps its configuration. The constraints test the lower bounds too.
    venv_command = venv_command.replace("~/", f"{tmp_path}/")
    lowest_versions = list_lowest_versions() | list_lowest_versions("cpu") | list_lowest_versions("onnxruntime")
    constraints = [pin for name, pin in lowest_versions.items() if name not in ("numpy", "opencv-python-headless")]
    (tmp_path / "constraints.txt").write_text("\n".join(constraints))
    script = [
        venv_command,
        f"pip wheel -q --no-deps -w {tmp_path / 'old-pip'} .",
        f"export PIP_CONSTRAINT={tmp_path / 'constraints.txt'}",
        *pip_commands,
        "pip install openvino onnxruntime pytest hypothesis",
    ]
    environment = os.environ | {"PATH": f"{python.parent}:{os.environ['PATH']}", "PIP_COMPILE": "0", "PYTHONPATH": ""}
    run_checked("bash", "-ec", "\n".join(script), cwd=checkout, env=environment)
    assert [path.name for path in (tmp_path / "old-pip").iterdir()] == ["UNKNOWN-0.0.0-py3-none-any.whl"]
    bin_directory = tmp_path / "siamedge-env" / "bin"
    assert run_checked(bin_directory / "python", "-c", "import numpy; print(numpy.__file__)").startswith(
        str(tmp_path / "usr")
    )

    prebuilt_bundles = {
        "SIAMEDGE_TEST_TOY": str(toy),
        "SIAMEDGE_TEST_CALIBRATED": str(calibrated),
        "SIAMEDGE_SHARED": "",
    }
    tests = [ROOT / "tests" / name for name in RUNTIME_TESTS]
    assert " passed" in run_checked(
        bin_directory / "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        *tests,
        env=os.environ | prebuilt_bundles,
        cwd=tmp_path,
    )
    for command in (
        ["verify", calibrated, scenes / "unseen"],
        ["evaluate", toy, scenes / "unseen"],
        ["bench", toy, "--seconds", 0.1],
    ):
        run_checked(bin_directory / "siamedge", *command, cwd=tmp_path)


def test_export_works_with_the_lowest_onnx_packages(tmp_path):
    """PyTorch stays at the installed version: the older releases on PyPI need gigabytes of CUDA libraries."""
    pins = [pin for name, pin in list_lowest_versions("export").items() if name.startswith("onnx")]
    run_pip("install", "--no-deps", "--no-compile", "--target", tmp_path / "lowest", *pins)
    script = (
        "import onnx, toy; from siamedge.export.exporter import export; "
        "export(toy.Toy(), 'toy.bundle', spec=toy.TOY_SPEC, targets=['tensorrt'], adaptive=False); print(onnx.__file__)"
    )
    search_path = os.pathsep.join(map(str, [tmp_path / "lowest", ROOT / "tests", os.environ.get("PYTHONPATH", "")]))
    output = run_checked(sys.executable, "-c", script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": search_path})
    assert str(tmp_path / "lowest") in output


@pytest.mark.parametrize(
    ("extra", "python", "glibc", "numpy"), [("jetpack6", "3.10", 35, "1.21.5"), ("jetpack7", "3.12", 39, "1.26.4")]
)
def test_jetpack_extras_resolve_for_aarch64_without_replacing_system_packages(
    extra, python, glibc, numpy, wheel, tmp_path
):
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, glibc + 1)] + [
        "--platform=manylinux2014_aarch64"
    ]
    run_pip(
        "download",
        "-d",
        tmp_path,
        "--only-binary=:all:",
        f"--python-version={python}",
        *platforms,
        f"{wheel}[{extra}]",
        f"numpy=={numpy}",
    )
    names = " ".join(path.name.lower() for path in tmp_path.iterdir())
    assert "cuda_bindings" in names
    assert not any(name in names for name in ("opencv", "tensorrt", "torch", "nvidia"))


def find_used_attributes(roots, *files):
    """Return every attribute in a chain, such as `trt.BuilderFlag.FP16`, that passes through one of `roots`."""
    attribute_names = set()
    for file in files:
        nodes = list(ast.walk(ast.parse((ROOT / "runtime" / file).read_text())))
        # In a file that imports SiamEdge's `builder` module, that name is not TensorRT's builder.
        own_modules = {
            alias.name
            for node in nodes
            if isinstance(node, ast.ImportFrom) and node.module == "siamedge.runtime.engines.tensorrt"
            for alias in node.names
        }
        for node in nodes:
            chain = (
                [
                    part.id if isinstance(part, ast.Name) else part.attr
                    for part in ast.walk(getattr(node, "value", None) or ast.Pass())
                    if isinstance(part, ast.Name | ast.Attribute)
                ]
                if isinstance(node, ast.Attribute)
                else []
            )
            if (roots - own_modules) & set(chain) and not {"__version__", "logger", "get"} & {*chain, node.attr}:
                attribute_names.add(node.attr)
    return attribute_names - {"append", "pop", "items", "split", "pop_errors", "__init__"}


@pytest.mark.parametrize(
    ("package", "unused"),
    [
        ("tensorrt-bindings==8.6.1", NAMES_AFTER_8),
        ("tensorrt-cu12-bindings==10.3.0", set()),
        ("tensorrt-cu13-bindings==10.13.*", set()),
        ("tensorrt-cu13-bindings==10.16.*", set()),
        ("tensorrt-cu13-bindings==11.*", NAMES_BEFORE_11),
    ],
)
def test_every_tensorrt_name_is_in_the_published_bindings(package, unused, tmp_path):
    """The bindings cannot be imported without TensorRT's libraries, but their names are strings in the module."""
    run_pip("download", "--no-deps", "-d", tmp_path, package)
    with zipfile.ZipFile(next(tmp_path.iterdir())) as archive:
        binary = b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".so"))
    names = find_used_attributes(TENSORRT_OBJECTS, *TENSORRT_FILES) | {
        "report_layer_time",
        "log",
    }
    assert {
        "execute_async_v3",
        "build_serialized_network",
        "deserialize_cuda_engine",
        *NAMES_BEFORE_11,
        *NAMES_AFTER_8,
    } <= names
    assert {name for name in names - unused if name.encode() + b"\0" not in binary} == set()


def test_every_cuda_name_is_in_the_bindings():
    driver = pytest.importorskip("cuda.bindings.driver")
    binding_names = {
        *dir(driver),
        *(
            name
            for enum_name in (
                "CUresult",
                "CUdevice_attribute",
                "CUstreamCaptureMode",
                "CUstream_flags",
                "CUevent_flags",
            )
            for name in getattr(driver, enum_name).__members__
        ),
    }
    names = find_used_attributes(
        {"driver", "attributes"}, "engines/tensorrt/cuda.py", "system/doctor.py", *TENSORRT_FILES
    )
    assert "cuGraphLaunch" in names
    assert {name for name in names if name.lower().startswith("cu")} <= binding_names
