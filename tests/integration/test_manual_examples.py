"""The Python examples of the tutorial and of CONTRIBUTING.md, run as they are written, and the manual's file links."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, run_command

EXPORT_WITH_PLUGIN = """
from toy import Toy
from siamedge.export.exporter import export
export(Toy(), "my.bundle", spec={"decoder": "argmax", "crop": "black-padding", "color": "rgb"}, adaptive=False)
"""


def read_python_blocks(page):
    return "\n".join(re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text()))


def test_tutorial_example_tracks_its_video(toy, scenes, tmp_path, monkeypatch):
    shutil.copytree(toy, tmp_path / "siamfc.bundle")
    sequence = shutil.copytree(scenes / "unseen" / "scene20", tmp_path / "verification" / "scene7")
    monkeypatch.chdir(tmp_path)
    variables = {}
    exec(read_python_blocks("docs/tutorial.md"), variables)
    expected_box = np.loadtxt(sequence / "groundtruth.txt", delimiter=",")[-1]
    assert tuple(variables["result"].box) == pytest.approx(expected_box, abs=15)


@pytest.mark.slow
def test_contributing_examples_form_a_working_plugin(scenes, tmp_path):
    metadata = tmp_path / "my_plugin-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: my-plugin\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[siamedge.plugins]\nmy_plugin = my_plugin\n")
    (tmp_path / "my_plugin.py").write_text(read_python_blocks("CONTRIBUTING.md"))
    sequence, dataset = scenes / "unseen" / "scene20", tmp_path / "dataset"
    dataset.mkdir()
    shutil.copy(sequence / "video.mp4", dataset / "clip.mp4")
    rows = np.add(np.loadtxt(sequence / "groundtruth.txt", delimiter=","), (1, 1, 0, 0))
    (dataset / "labels.json").write_text(json.dumps({"clip": rows.tolist()}))

    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}}
    subprocess.run([sys.executable, "-c", EXPORT_WITH_PLUGIN], check=True, **options)
    process = run_command("evaluate", "my.bundle", dataset, "--backend", "my-backend", "--json", "out.json", **options)
    assert process.returncode == 0, process.stderr
    result = json.loads((tmp_path / "out.json").read_text())
    assert result["variant"] == "my-backend-fp32"
    assert result["overall"]["auc"] > 0.6


@pytest.mark.parametrize("page", ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"])
def test_links_outside_the_mkdocs_site_name_existing_files(page):
    paths = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", (ROOT / page).read_text())
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
