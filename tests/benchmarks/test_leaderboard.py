"""The comparison of several trackers, and its report."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from helpers import assert_refused, read_directory, run_command, write_images

from siamedge.benchmarks.evaluate import evaluate
from siamedge.benchmarks.leaderboard.compare import compare_trackers
from siamedge.benchmarks.leaderboard.kcf import has_kcf
from siamedge.benchmarks.leaderboard.sources import derive_names
from siamedge.data.synthetic import SyntheticSequence
from siamedge.runtime.errors import InputError
from siamedge.runtime.options import RunOptions

# OTB's names, so that the sequences have attributes.
SCENES = {name: SyntheticSequence(14, 240, 160, seed) for seed, name in enumerate(("Basketball", "Bolt"))}
MARKUP_NAME = "<img src=x onerror=document.title=1>$\\frac$ & {{7*7}} 跟踪\x07"


def write_results(directory, shift_px=0, names=SCENES):
    directory.mkdir(parents=True)
    for name in names:
        np.savetxt(directory / f"{name}.txt", np.add(SCENES[name].boxes, (1 + shift_px, 1, 0, 0)), "%d", ",")
    return directory


@pytest.fixture
def data(tmp_path):
    for name, scene in SCENES.items():
        write_images(tmp_path / "OTB" / name / "img", scene)
        np.savetxt(tmp_path / "OTB" / name / "groundtruth_rect.txt", np.add(scene.boxes, (1, 1, 0, 0)), "%d", ",")
    return tmp_path / "OTB"


def get_aucs(leaderboard):
    return {entry.name: entry.result.overall.auc for entry in leaderboard.trackers}


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("a.bundle b/", "a b"),
        ("old/model.bundle new/model.bundle other", "old/model new/model other"),
        ("results/nano.bundle/OTB results/SiamRPN", "nano SiamRPN"),
        ("models/nano.bundle results/nano.bundle/OTB", "models/nano results/nano"),
    ],
)
def test_names_are_the_shortest_distinct_ones(paths, expected):
    assert derive_names(list(map(Path, paths.split())), "OTB") == expected.split()


def test_totals_cover_only_the_common_sequences(data, tmp_path):
    complete = write_results(tmp_path / "complete")
    shutil.copy(write_results(tmp_path / "shifted", 100) / "Bolt.txt", complete)
    trackers = [complete, write_results(tmp_path / "lacking", names=["Basketball"])]
    with pytest.raises(InputError, match=r"lacking: .*Bolt"):
        compare_trackers(trackers, data, kcf=False)
    leaderboard = compare_trackers(trackers, data, kcf=False, allow_partial=True)
    assert leaderboard.partial and get_aucs(leaderboard) == pytest.approx({"complete": 20 / 21, "lacking": 20 / 21})
    assert {scores.sequence_count for entry in leaderboard.trackers for scores in entry.result.attributes} == {1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"names": ["one"]}, "1 values for 2 trackers"),
        ({"names": ["same", "SAME"]}, "Two trackers have the name"),
        ({"settings": {"penalty_k": 0.1}}, "toy: The response decoder has no setting penalty_k"),
        ({"output": "other"}, "would change the input"),
    ],
)
def test_invalid_arguments_are_refused_before_anything_is_written(arguments, message, toy, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trackers, before = [toy, write_results(tmp_path / "other")], read_directory(tmp_path)
    with pytest.raises(InputError, match=message):
        compare_trackers(trackers, data, **{"output": "out"} | arguments)
    assert read_directory(tmp_path) == before


def test_kcf_is_added_where_opencv_has_it_and_keeps_its_box_on_failure(data, tmp_path, monkeypatch):
    results = write_results(tmp_path / "exact")
    monkeypatch.delattr(cv2, "TrackerKCF", raising=False)
    assert list(get_aucs(compare_trackers([results], data))) == ["exact"]
    with pytest.raises(InputError, match="opencv-contrib"):
        compare_trackers([results], data, kcf=True)
    failing_tracker = SimpleNamespace(init=lambda frame, box: None, update=lambda frame: (False, (0, 0, 0, 0)))
    monkeypatch.setattr(cv2, "TrackerKCF", SimpleNamespace(create=lambda: failing_tracker), raising=False)
    _, kcf = compare_trackers([results], data).trackers
    assert kcf.name == "KCF"
    assert kcf.result.tracked[0][1].boxes == [list(SCENES["Basketball"].boxes[0])] * 14


@pytest.mark.skipif(not has_kcf(), reason="needs a contrib build of OpenCV")
def test_kcf_follows_a_target(data, tmp_path):
    assert get_aucs(compare_trackers([write_results(tmp_path / "exact")], data))["KCF"] > 0.6


@pytest.mark.slow
def test_a_bundle_scores_as_it_does_alone_and_as_its_result_files_do(toy, data, tmp_path):
    options, settings = RunOptions(backend="openvino"), {"window_influence": 1.0}
    alone = evaluate(toy, data, options, output=tmp_path / "files", settings=settings).overall
    trackers = [toy, tmp_path / "files", write_results(tmp_path / "exact")]
    leaderboard = compare_trackers(trackers, data, options, kcf=False, settings=settings, output=tmp_path / "out")
    assert get_aucs(leaderboard) == pytest.approx({"exact": 20 / 21, "toy": alone.auc, "files": alone.auc}, abs=2e-3)
    assert leaderboard.trackers[0].name == "exact" and alone.auc < evaluate(toy, data, options).overall.auc - 0.05
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["toy"]


@pytest.mark.slow
def test_partial_comparison_without_the_report_packages_prints_the_table_and_exits_2(toy, data, tmp_path):
    script = "import sys; sys.modules.update(matplotlib=None, jinja2=None); from siamedge.cli.main import main; main()"
    command = [sys.executable, "-c", script, "evaluate", toy, write_results(tmp_path / "other", names=["Bolt"]), data]
    assert_refused(subprocess.run(command, capture_output=True, text=True, cwd=tmp_path), "'export'", "--no-report")
    assert not (tmp_path / "results").exists()
    process = subprocess.run([*command, "--no-report"], capture_output=True, text=True, cwd=tmp_path)
    assert_refused(process, "partial", "other", "Basketball")
    assert re.search(r"Tracker \(partial\).*FPS", process.stdout) and re.search(r"\nother .* 0\.952", process.stdout)


@pytest.mark.slow
def test_report_renders_in_a_browser_with_each_trackers_box(toy, data, tmp_path):
    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed")
    arguments = [toy, write_results(tmp_path / "shifted", 25), data, "--name", MARKUP_NAME, "--name", "shifted"]
    process = run_command("evaluate", *arguments, "--no-kcf", "--json", "scores.json", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    best, shifted = (entry["result"] for entry in json.loads((tmp_path / "scores.json").read_text())["trackers"])
    page = (tmp_path / "results" / "comparison" / "OTB" / "report.html").read_text()
    assert all(url.startswith("data:") for url in re.findall(r'(?:src|href)="([^"]*)', page))

    def decode_images(media_type):
        return [base64.b64decode(text) for text in re.findall(rf'"data:image/{media_type};base64,([^"]*)', page)]

    plots, frames = decode_images(r"svg\+xml"), decode_images("jpeg")
    assert (len(plots), len(frames)) == (4 + len(best["attributes"]), 8) and best["attributes"]
    for plot, field in zip(plots, ("auc", "precision", "normalised_precision"), strict=False):
        assert f"[{shifted['overall'][field]:.3f}] shifted" in plot.decode()
    image = cv2.imdecode(np.frombuffer(frames[0], np.uint8), cv2.IMREAD_COLOR).astype(int)
    for color in ((40, 39, 214), (180, 119, 31)):
        assert (np.abs(image - color).max(2) < 50).sum() > 200

    # This copy has no Content-Security-Policy, so that a script can count the loaded images.
    image_counts = "${[...document.images].filter(i => i.naturalWidth).length}/${document.images.length}"
    probe = f"<script>onload = () => document.title += ` {image_counts}`</script>"
    (tmp_path / "probe.html").write_text(re.sub("<meta http-equiv.*>", probe, page))
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'browser'}", tmp_path / "probe.html"]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    image_count = len(plots) + len(frames)
    assert f"<title>SiamEdge report: OTB {image_count}/{image_count}</title>" in dom
    assert "&lt;img src=x onerror=document.title=1&gt;$\\frac$ &amp; {{7*7}} 跟踪" in dom
    assert f"<strong>{best['overall']['auc']:.3f}</strong>" in dom
