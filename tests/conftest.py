"""Markers and shared fixtures.

Fixtures import the workstation's packages at use, so that the runtime's tests also run on a device.
"""

import functools
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from helpers import ONNX_PRESETS
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

DOWNLOADING_MODULES = {"test_install.py", "test_gpu_check.py"}


def pytest_configure(config):
    """Pin each xdist worker to one core, because multithreaded engines that share cores waste time spinning."""
    if hasattr(config, "workerinput") and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        worker_index = int(config.workerinput["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, {cores[worker_index % len(cores)]})


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Add the `downloads`, `realtime` and `slow` markers before `-m` selects tests."""
    for item in items:
        if item.path.name in DOWNLOADING_MODULES:
            item.add_marker("downloads")
        if "camera" in item.fixturenames or "_rtsp_" in item.originalname:
            item.add_marker("realtime")
        if "shared" in item.fixturenames or item.get_closest_marker("downloads"):
            item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["SIAMEDGE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def restore_logger():
    """Undo the logging setup of a command that ran in this process, which would hide later records from `caplog`."""
    logger = logging.getLogger("siamedge")
    handlers, propagate, level = list(logger.handlers), logger.propagate, logger.level
    yield
    logger.handlers, logger.propagate = handlers, propagate
    logger.setLevel(level)


@pytest.fixture(scope="session")
def build_once(request, tmp_path_factory):
    """A function `(name, build)` that returns a directory, which `build(directory)` fills once for all processes.

    The workers of one xdist run share these directories, and so do runs with the same SIAMEDGE_TEST_ARTIFACTS.
    """
    base_directory = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):
        base_directory = base_directory.parent
    root = Path(os.environ.get("SIAMEDGE_TEST_ARTIFACTS") or base_directory / "artifacts")
    root.mkdir(parents=True, exist_ok=True)

    def get_or_build(name, build):
        directory, completion_marker = root / name, root / f"{name}.complete"
        with FileLock(root / f"{name}.lock"):
            if not completion_marker.exists():
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir()
                build(directory)
                completion_marker.touch()
        return directory

    return get_or_build


@pytest.fixture(scope="session")
def shared():
    """The directory of the reference data."""
    if not os.environ.get("SIAMEDGE_SHARED"):
        pytest.skip("set SIAMEDGE_SHARED to the directory with the reference checkpoints and sequences")
    return Path(os.environ["SIAMEDGE_SHARED"]).resolve()


@pytest.fixture(scope="session")
def checkpoint(shared, build_once):
    """A function from a reference checkpoint's name to its path."""

    def assemble_checkpoints(directory):
        subprocess.run([sys.executable, shared / "tools" / "assemble-checkpoints", directory], check=True)

    def get_checkpoint_path(name):
        if name in ("siamcar", "siamdcff"):
            return build_once("checkpoints", assemble_checkpoints) / f"{name}.pth"
        return shared / "checkpoints" / f"{name}.{'onnx' if name in ONNX_PRESETS else 'pth'}"

    return get_checkpoint_path


@pytest.fixture(scope="session")
def exported(checkpoint, build_once):
    """A function from a reference checkpoint's name to its float `Bundle`, which tests must not modify."""
    from siamedge.export.exporter import export
    from siamedge.runtime import Bundle

    @functools.cache
    def get_bundle(name):
        def export_checkpoint(directory):
            export(checkpoint(name), directory / name, spec=ONNX_PRESETS.get(name), adaptive=name == "nanotrackv3")

        return Bundle(build_once(name, export_checkpoint) / name)

    return get_bundle


@pytest.fixture(scope="session")
def scene():
    """A synthetic sequence of 40 frames."""
    from siamedge.data.synthetic import SyntheticSequence

    return SyntheticSequence(40, seed=1)


@pytest.fixture(scope="session")
def scenes(build_once):
    """A directory with synthetic, annotated sequences under calibration/ and unseen/."""

    def write_sequences(directory):
        from siamedge.pipeline.demo import write_synthetic_sequences

        write_synthetic_sequences(directory / "calibration", range(10, 15))
        write_synthetic_sequences(directory / "unseen", range(20, 24))

    return build_once("scenes", write_sequences)


@pytest.fixture(scope="session")
def toy(build_once):
    """The path of the toy tracker's float bundle, which tests must not modify."""
    if prebuilt_path := os.environ.get("SIAMEDGE_TEST_TOY"):
        return Path(prebuilt_path)

    def export_toy(directory):
        from toy import TOY_SPEC, Toy

        from siamedge.export.exporter import export

        export(Toy(), directory / "toy.bundle", spec=TOY_SPEC)

    return build_once("toy", export_toy) / "toy.bundle"


@pytest.fixture
def toy_copy(toy, tmp_path):
    return Path(shutil.copytree(toy, tmp_path / "copy.bundle"))


@pytest.fixture(scope="session")
def calibrated(toy, request, build_once):
    """The path of the toy tracker's bundle with every target's INT8 variant, which tests must not modify."""
    if prebuilt_path := os.environ.get("SIAMEDGE_TEST_CALIBRATED"):
        return Path(prebuilt_path)

    def calibrate_toy(directory):
        from siamedge.calibration.calibrate import calibrate

        bundle_path = shutil.copytree(toy, directory / "toy.bundle")
        videos = request.getfixturevalue("scenes") / "calibration"
        calibrate(bundle_path, videos, ("openvino", "onnxruntime", "tensorrt"), max_minutes=0.1)

    return build_once("calibrated", calibrate_toy) / "toy.bundle"
