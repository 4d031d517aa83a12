"""A rehearsal of scripts/gpu_check.py on JetPack 6.0's Python, NumPy and OpenCV, against the test doubles."""

import json
import os
import shutil
import subprocess

import pytest
from helpers import ROOT

pytestmark = pytest.mark.skipif(not os.environ.get("SIAMEDGE_PYTHON310"), reason="downloads packages")


@pytest.fixture
def jetpack_python(shared, tmp_path):
    subprocess.run([shared / "tools" / "pack-tensorrt", tmp_path / "parts", "onnxruntime", "av"], check=True)
    subprocess.run(
        "cat parts/* | tar x && rm -r parts && bash jetpack/install.sh", shell=True, cwd=tmp_path, check=True
    )
    yield tmp_path / "jetpack" / "python"
    shutil.rmtree(tmp_path / "jetpack")


def test_the_script_goes_on_after_a_failure_and_saves_its_results(jetpack_python, calibrated, scenes, tmp_path):
    from toy import TOY_SPEC, Toy

    from siamedge.export.frontends.sources import load_export_source
    from siamedge.pipeline.stock import export_stock_graph

    bundle = shutil.copytree(calibrated, tmp_path / "toy.bundle")
    export_stock_graph(load_export_source(Toy(), spec=TOY_SPEC).model, tmp_path / "toy.stock.onnx")
    (tmp_path / "siamedge").symlink_to(ROOT)
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "FAKE_TENSORRT_FAULTS": '{"255.* int8": "crash"}'}
    del environment["SIAMEDGE_CACHE_DIR"]
    script = ROOT / "scripts" / "gpu_check.py"
    command = [jetpack_python, script, scenes / "unseen" / "scene20", bundle, "--rehearse", "--seconds", "0.1"]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 1 and "Traceback" not in process.stderr, process.stderr

    output = tmp_path / "gpu-check"
    results = json.loads((output / "summary.json").read_text())["results"]
    assert [(result["task"], "139" in result["value"]) for result in results if not result["passed"]] == [
        ("int8", True)
    ]
    assert len(process.stdout.splitlines()) == 1 + len(results)
    timed = {result["name"] for result in results if result["task"] == "timing"}
    assert timed == {
        "ms for update() with tensorrt-fp16",
        "ms for stock fp16",
        "ms for stock fp16 with copies",
        "median ms for a MultiTracker, by target count",
    }
    assert any(result["name"].startswith("step agreement") for result in results)
    assert json.loads((output / "toy-fp16-layers.json").read_text())
    assert "Building search-255-tensorrt-int8.onnx" in (output / "builder.log").read_text()
