"""compile, its report, bench and the demo, through the command line."""

import itertools
import json
import os
import re
import shutil
import subprocess
from statistics import fmean
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from helpers import ROOT, assert_refused, read_directory, run_command
from toy import TOY_SPEC, Toy

from siamedge.benchmarks.verify import assert_no_regression
from siamedge.cli.main import cli
from siamedge.pipeline import compile as compiling
from siamedge.runtime import Bundle, Tracker, timing
from siamedge.runtime.engines.openvino import uses_vnni
from siamedge.runtime.io.video import VideoFile

MARKUP_NAME = "<img src=x onerror=document.title=1>$\\frac$ & {{7*7}}"


def test_compiled_nanotrack_passes_verification(checkpoint, shared, tmp_path):
    sequences, bundle = shared / "sequences", tmp_path / "nano.bundle"
    process = run_command(
        "compile",
        checkpoint("nanotrackv3"),
        sequences / "calibration",
        "-o",
        bundle,
        *("--target", "openvino", "--target", "tensorrt", "--no-adaptive", "--max-minutes", 0.4),
        "--json",
        tmp_path / "c.json",
    )
    assert process.returncode == 0, process.stderr
    result = json.loads((tmp_path / "c.json").read_text())
    assert all(len(item["comparison"]["sequences"]) == 4 for item in result["verifications"])
    assert (tmp_path / "nano.bundle.report.html").is_file()
    assert {variant.target for variant in Bundle(bundle).manifest.variants} == {"openvino", "tensorrt"}
    verification = assert_no_regression(bundle, sequences / "evaluation", max_minutes=0.7)
    assert verification.variant == "openvino-int8" and verification.comparison.drop.mean <= 0.01


@pytest.mark.slow
def test_report_renders_in_a_browser(scenes, tmp_path):
    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed")
    data = shutil.copytree(scenes / "unseen", tmp_path / "data")
    (data / "scene20").rename(data / MARKUP_NAME)
    result = compiling.compile_bundle(
        Toy(), scenes / "calibration", tmp_path / "b", verify_data=data, spec=TOY_SPEC, max_minutes=0.05
    )
    page = (tmp_path / "b.report.html").read_text()
    assert all(url.startswith("data:") for url in re.findall(r'(?:src|href)="([^"]*)', page))

    # This copy has no Content-Security-Policy, so that a script can count the loaded images.
    image_counts = "${[...document.images].filter(i => i.naturalWidth).length}/${document.images.length}"
    probe = f"<script>onload = () => document.title += ` {image_counts}`</script>"
    (tmp_path / "probe.html").write_text(re.sub("<meta http-equiv.*>", probe, page))
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync"
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [
        "chromium",
        *flags.split(),
        *as_root,
        f"--user-data-dir={tmp_path / 'browser'}",
        "--dump-dom",
        (tmp_path / "probe.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    loaded, images = map(int, re.search(r"<title>SiamEdge report: Toy (\d+)/(\d+)</title>", dom).groups())
    assert loaded == images >= 6
    assert "&lt;img src=x onerror=document.title=1&gt;$\\frac$ &amp; {{7*7}}" in dom
    assert f'class="verdict {result.verdict}"' in dom


def test_failed_compile_preserves_the_existing_bundle(toy_copy, scenes, monkeypatch):
    before = read_directory(toy_copy)
    monkeypatch.setattr(compiling, "load_export_source", lambda *_, **__: None)
    monkeypatch.setattr(compiling, "export", lambda _, path, **__: shutil.copytree(toy_copy, path))
    monkeypatch.setattr(compiling, "calibrate", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        compiling.compile_bundle(Toy(1), scenes / "calibration", toy_copy, spec=TOY_SPEC, adaptive=False)
    assert read_directory(toy_copy) == before
    assert list(toy_copy.parent.iterdir()) == [toy_copy]


@pytest.mark.slow
def test_demo_and_bench_commands(tmp_path):
    process = run_command("demo", "--json", "demo.json", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    directory = tmp_path / "siamedge-demo"
    rows = {row["variant"]: row for row in json.loads((tmp_path / "demo.json").read_text())["rows"]}
    assert min(rows[name]["agreement"] for name in ("openvino-int8", "openvino-int8-compressed")) > 0.96
    assert len(list(VideoFile(directory / "tracked.mp4"))) == 60
    assert "Compressed sizes for openvino" in (directory / "report.html").read_text()
    assert_refused(run_command("demo", "-o", tmp_path), "not from an earlier demo")

    weights = ROOT / "pipeline" / "weights" / "siamfc_attention.pth"
    options = ["--precision", "int8", "--seconds", 0.1, "--json", tmp_path / "bench.json"]
    process = run_command("bench", directory / "siamfc.bundle", "--checkpoint", weights, "--stock", *options)
    assert process.returncode == 0, process.stderr
    bench = json.loads((tmp_path / "bench.json").read_text())
    pytorch, int8 = bench["rows"]
    assert (pytorch["variant"], list(bench["others"])) == ("pytorch", ["stock default", "stock nncf"])
    # Without VNNI, two of the three wide layers are too small for Winograd's INT8 form, and run in its FP32 form.
    assert (0.9 < int8["int8_share"] <= 1) if uses_vnni() else (0.25 < int8["int8_share"] < 0.45)
    assert int8["slowest_layers"][0][2] == ("int8" if uses_vnni() else "fp32")
    traced = bench["counts"]["search as traced"]
    assert bench["pytorch_macs"]["search"] == traced["layer_macs"] + traced["correlation_macs"] == 4_227_549_894


@pytest.mark.parametrize("cycle_ms", [(90, 40), (40, 90), (90, 1, 1), (1, 1, 1, 90)])
def test_periodic_job_is_timed_at_its_mean(cycle_ms, monkeypatch):
    clock, costs = [0.0], itertools.cycle(cycle_ms)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(clock)))
    times = timing.time_interleaved({"job": lambda: clock.append(next(costs) / 1e3)}, 0, periodic_jobs={"job"})
    assert fmean(times["job"]) == pytest.approx(fmean(cycle_ms))


@pytest.mark.slow
def test_build_and_info(calibrated, tmp_path):
    assert (
        run_command(
            "build", calibrated, "--cache-dir", tmp_path / "cache", "--json", tmp_path / "build.json"
        ).returncode
        == 0
    )
    fastest = json.loads((tmp_path / "build.json").read_text())[0]["choice"]
    with Tracker(calibrated, cache_dir=tmp_path / "cache", build=False) as tracker:
        assert {name: getattr(tracker, name) for name in ("backend", "precision", "compressed")} == fastest
    assert "pass (simulated)" in run_command("info", calibrated).stdout


def test_every_option_in_the_docs_exists():
    help_texts = {}
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for command, arguments in re.findall(r"(?:^|&& )siamedge (\w+)([^#\n]*)", page.read_text(), re.MULTILINE):
            help_texts[command] = help_texts.get(command) or CliRunner().invoke(cli, [command, "--help"]).output
            assert [
                option for option in re.findall(r"--[\w-]+", arguments) if option not in help_texts[command]
            ] == [], page
    assert help_texts.keys() == cli.commands.keys() - {"trax"}  # The toolkit starts that one.
