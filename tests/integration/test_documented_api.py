"""Every name that the README and docs of release 0.1.0 show still works. Changing one here breaks users' programs."""

import inspect
import json
import pkgutil
import runpy
import shutil
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import ROOT, format_box_argument, run_command
from pydantic_core import to_json

tomllib = pytest.importorskip("tomllib" if sys.version_info >= (3, 11) else "tomli")

RUN_OPTIONS = "--backend --precision --device --threads --cache-dir --build --no-build --adaptive"
NETWORK_OPTIONS = "-o --output --model --spec --head --set --adaptive --no-adaptive"
CALIBRATION_OPTIONS = "--target --box --max-drop --max-minutes --adaptive --no-adaptive --cache-dir"
COMMAND_OPTIONS = {
    "demo": "-o --output --cache-dir",
    "export": NETWORK_OPTIONS,
    "calibrate": CALIBRATION_OPTIONS,
    "compile": f"--verify-data --report {NETWORK_OPTIONS} {CALIBRATION_OPTIONS}",
    "train": "-o --output --init --validation-data --epochs --pairs-per-epoch --batch-size --mixed-precision "
    "--workers --set",
    "track": f"--box -o --output --video --jsonl --show --recover --timeout --give-up {RUN_OPTIONS}",
    "build": RUN_OPTIONS,
    "info": "",
    "doctor": "",
    "evaluate": f"-o --output --resets --no-resets --eao-range --jobs --scheduler --recover {RUN_OPTIONS}",
    "verify": "--box --max-drop --max-minutes --record --reference --save-baseline --baseline --against "
    f"--max-slowdown --junit {RUN_OPTIONS}",
    "bench": f"--box --checkpoint --model --stock --seconds {RUN_OPTIONS}",
}
# The leading positional parameters, and then the keywords.
SIGNATURES = {
    "runtime:Tracker": ("bundle backend precision", "device threads cache_dir build adaptive recover"),
    "runtime:RunOptions": ("backend precision device threads cache_dir build adaptive", ""),
    "runtime:track": ("bundle source boxes options", "output video stream jsonl show recover timeout give_up stop"),
    "export.exporter:export": ("source output", "adaptive settings spec"),
    "calibration.calibrate:calibrate": ("bundle data targets", "box max_drop max_minutes adaptive cache_dir"),
    "pipeline.compile:compile_bundle": (
        "source data output targets",
        "verify_data box max_drop max_minutes adaptive report cache_dir",
    ),
    "benchmarks.verify:verify": (
        "bundle data options",
        "box max_drop max_minutes record reference baseline save_baseline against max_slowdown",
    ),
    "benchmarks.verify:assert_no_regression": ("bundle data options", "baseline"),
    "benchmarks.evaluate:evaluate": ("bundle data options", "output resets recover eao_range jobs scheduler"),
    "benchmarks.bench:bench": ("bundle source options", "box model seconds"),
    "training.train:train": ("model data output", "settings init validation_data mixed_precision workers"),
}
SCRIPT_OPTIONS = {
    "absences": "--threads --runs",
    "default_confidence": "",
    "gate_rates": "--baselines",
    "gpu_check": "",
    "runtime_figures": "--nanotrack-v2",
    "soak": "",
    "training_check": "",
}
DECODER_SETTINGS = {
    "response": "scale_count scale_step scale_penalty upsample",
    "points": "penalty_k",
    "centerness": "penalty_k smooth_size",
    "anchors": "penalty_k anchors",
}
COMMON_SETTINGS = "template_px search_px context stride_px window_influence size_rate min_size_px"
TRAINING_SETTINGS = (
    "epochs batch_size pairs_per_epoch first_lr last_lr momentum weight_decay max_gradient_norm class_loss iou_weight "
    "frozen_share pretrained max_gap_frames max_shift_px max_zoom seed"
)
STRUCTURE_SETTINGS = {
    "siamfc": "widths groups last_norm pool_stride",
    "siamfc-attention": "widths attention",
    "siamcar": "backbone_width channels",
    "siamdcff": "backbone_width channels heads window mlp_width offset_groups offset_range dynamic_blocks "
    "reference_stride",
}

# The keys of each object in a JSON document, by its path. A list stands for its first element.
MANIFEST_FIELDS = {
    "": "format model tracking tools files graphs variants measurements timings policies confidence calibrated_on",
    "model": "name color structure checkpoint_sha256 parameters counts",
    "model/counts/search": "parameters layer_macs correlation_macs attention_macs",
    "tracking": f"decoder {COMMON_SETTINGS} {DECODER_SETTINGS['response']}",
    "files/search.onnx": "sha256 bytes",
    "graphs": "role crop_px batch target precision file weights inputs outputs counts typed fp32_layers gathers",
    "variants": "target answers tolerance float_layers sensitivity",
    "measurements": "choice adaptive verdict simulated max_drop drop drop_bound agreement sequences hardware",
    "measurements/choice": "backend precision",
    "timings": "choice threads network_ms hardware",
    "policies": "choice crop_px min_confidence reach scale_period doubt_period coast_frames full_after_coast "
    "distance_gains",
    # The one exception, listed in the changelog: format 2 renames "quick" and "careful".
    "confidence": "choice stage1 stage2",
}
VERIFICATION_FIELDS = {
    "": "verdict variant choice adaptive hardware max_drop checks comparison left_out",
    "choice": "backend precision",
    "comparison": "drop agreement agreement_p1 steps sequences worst_frames curves reference_curves",
    "comparison/drop": "mean low high sequences",
    "comparison/sequences": "name runs steps agreement auc drop",
    "comparison/worst_frames": "sequence frame agreement box reference_box",
    "comparison/curves": "success precision",
}
SCORE_FIELDS = "name frames auc precision normalised_precision ao sr50 sr75 accuracy failures eao"
BENCHMARK_FIELDS = {
    "": "rows auto others parameters counts pytorch_macs crops_per_frame cpu power_mode versions",
    "rows": "variant hardware threads update crop_ms network_ms decode_ms init_ms full_graph_share coasted_share "
    "joules load_ms peak_mb file_mb int8_share slowest_layers",
    "rows/update": "mean p50 p95 p99 fps",
}


def assert_has_fields(document, fields_by_path):
    for path, expected_fields in fields_by_path.items():
        value = document
        for key in filter(None, path.split("/")):
            value = (value[0] if isinstance(value, list) else value)[key]
        assert set(expected_fields.split()) - set(value[0] if isinstance(value, list) else value) == set(), path


@pytest.fixture
def run_with_json(tmp_path):
    """A function that runs a command with --json, and returns the document and the standard output."""

    def run_and_parse(*arguments):
        process = run_command(*arguments, "--json", tmp_path / "result.json", cwd=tmp_path)
        assert process.returncode == 0, process.stderr
        return json.loads((tmp_path / "result.json").read_text()), process.stdout

    return run_and_parse


@pytest.mark.parametrize("command", COMMAND_OPTIONS)
def test_command_accepts_its_options(command):
    from siamedge.cli.main import cli

    options = {name for parameter in cli.commands[command].params for name in parameter.opts + parameter.secondary_opts}
    assert {"--json", *COMMAND_OPTIONS[command].split()} - options == set()


@pytest.mark.parametrize("name", SIGNATURES)
def test_function_accepts_its_parameters(name):
    signature = inspect.signature(pkgutil.resolve_name(f"siamedge.{name}"))
    positional_names, keywords = map(str.split, SIGNATURES[name])
    assert list(signature.parameters)[: len(positional_names)] == positional_names
    signature.bind(*positional_names, **dict.fromkeys(keywords))


def test_extras_exist():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {"cpu", "onnxruntime", "export", "train", "jetpack6", "jetpack7", "tensorrt", "cluster", "dev"} <= set(
        extras
    )


@pytest.mark.parametrize("name", SCRIPT_OPTIONS)
def test_script_accepts_its_options(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit) as exit_info:
        runpy.run_path(str(ROOT / "scripts" / f"{name}.py"), run_name="__main__")
    assert exit_info.value.code == 0
    assert set(SCRIPT_OPTIONS[name].split()) <= set(capsys.readouterr().out.split())


def test_tracking_and_training_settings_exist():
    from siamedge.runtime.decoders import DECODERS
    from siamedge.training.config import TrainingConfig

    for decoder, names in DECODER_SETTINGS.items():
        assert set(f"{COMMON_SETTINGS} {names}".split()) <= set(DECODERS[decoder].settings.model_fields)
    assert set(TRAINING_SETTINGS.split()) <= set(TrainingConfig.model_fields)


@pytest.mark.parametrize("family", STRUCTURE_SETTINGS)
def test_structure_settings_exist(family):
    import torch

    from siamedge.models.registry import build_model

    with torch.device("meta"):
        assert set(STRUCTURE_SETTINGS[family].split()) <= set(build_model(family, {}).structure)


def test_tracker_examples(toy, scene, tmp_path, monkeypatch):
    from siamedge.runtime import MultiTracker, SiamEdgeError, Tracker

    monkeypatch.setenv("SIAMEDGE_CACHE_DIR", str(tmp_path))
    frame, next_frame, later_frame = map(scene.render_frame, range(3))
    with Tracker(str(toy), backend="auto", precision="auto") as tracker:
        tracker.init(frame, tuple(scene.boxes[0]))
        result = tracker.update(next_frame)
        result = tracker.update(later_frame, around=result.box)
        assert tracker.backend in ("openvino", "onnxruntime") and tracker.precision == "fp32"
        with pytest.raises(SiamEdgeError):
            tracker.init(frame, (0, 0, 0, 0))
    assert result.box == pytest.approx(scene.boxes[2], abs=6)
    assert f"{result.state}" == result.state == "tracking"
    assert result.score > 0 and 0.6 <= result.confidence <= 1
    assert any(tmp_path.iterdir())

    with MultiTracker(str(toy)) as tracker:
        first = tracker.add(frame, scene.boxes[0])
        assert tracker.update(next_frame)[first].box == pytest.approx(scene.boxes[1], abs=6)
        tracker.remove(first)
        assert tracker.update(later_frame) == {}


def test_track_command_fields(toy, scenes, run_with_json):
    sequence = scenes / "unseen" / "scene20"
    box = format_box_argument(np.loadtxt(sequence / "groundtruth.txt", delimiter=",")[0])
    summary, output = run_with_json(
        "track", toy, sequence, "--box", box, "--recover", "--jsonl", "--backend", "openvino"
    )
    assert_has_fields(summary, {"": "source variant frames dropped lost update_ms fps finished written"})
    row = json.loads(output.splitlines()[1])
    assert set(row) == {"frame", "id", "box", "state", "score", "confidence"}
    assert (row["frame"], row["id"], row["state"]) == (1, 1, "tracking")


def test_info_build_and_doctor_fields(toy, calibrated, run_with_json):
    assert_has_fields(run_with_json("info", calibrated)[0], MANIFEST_FIELDS)
    assert_has_fields(run_with_json("build", toy, "--backend", "openvino")[0], {"": MANIFEST_FIELDS["timings"]})
    assert_has_fields(run_with_json("doctor")[0], {"": "name value fix"})


@pytest.mark.slow
def test_evaluate_and_bench_fields(toy, scenes, run_with_json):
    sequence = scenes / "unseen" / "scene20"
    evaluation, _ = run_with_json("evaluate", toy, sequence, "-o", "results/", "--no-resets")
    fields = {"": "variant overall sequences resumed results", "overall": SCORE_FIELDS, "sequences": SCORE_FIELDS}
    assert_has_fields(evaluation, fields)
    benchmark, _ = run_with_json("bench", toy, sequence, "--backend", "openvino", "--seconds", 0.1)
    assert_has_fields(benchmark, BENCHMARK_FIELDS)


@pytest.mark.slow
def test_verify_examples_and_fields(calibrated, scenes, run_with_json, tmp_path):
    from siamedge.benchmarks.verify import assert_no_regression

    videos, baseline = scenes / "unseen", tmp_path / "baseline.json"
    options = ["--backend", "openvino", "--precision", "int8", "--max-minutes", 0.05, "--save-baseline", baseline]
    verification, _ = run_with_json("verify", calibrated, videos, "--junit", "verify.xml", *options)
    assert_has_fields(verification, VERIFICATION_FIELDS)
    assert verification["verdict"] == "pass"
    assert all({"verdict", "reason"} <= set(check) for check in verification["checks"].values())

    suite = ElementTree.parse(tmp_path / "verify.xml").getroot()
    cases = suite.findall("testcase")
    assert suite.tag == "testsuite" and suite.find("system-out").text
    assert suite.attrib == {"name": "siamedge verify", "tests": str(len(cases)), "failures": "0", "errors": "0"}
    assert {(case.get("classname"), case.get("name")) for case in cases} == {
        ("openvino-int8", name) for name in verification["checks"]
    }
    # Speed is not under test here, and depends on the machine's load.
    result = assert_no_regression(str(calibrated), str(videos), baseline=str(baseline), max_slowdown=100)
    assert result.verdict == "pass"


@pytest.mark.slow
def test_export_calibrate_and_compile_examples(scenes, tmp_path, monkeypatch):
    from toy import TOY_SPEC, Toy

    from siamedge.calibration.calibrate import calibrate
    from siamedge.export.exporter import export
    from siamedge.pipeline.compile import compile_bundle

    monkeypatch.chdir(tmp_path)
    shutil.copytree(scenes / "calibration", "videos")
    shutil.copytree(scenes / "unseen", "other-videos")
    small_budget = {"max_minutes": 0.02, "adaptive": False}

    bundle = export(Toy(), "my.bundle", spec=TOY_SPEC, settings={"window_influence": 0.2}, adaptive=False)
    assert bundle.manifest.model_dump()["tracking"]["window_influence"] == 0.2
    assert calibrate("my.bundle", "videos/", ["openvino"], max_drop=0.01, **small_budget).manifest.variants
    result = compile_bundle(Toy(), "videos/", "my.bundle", verify_data="other-videos/", spec=TOY_SPEC, **small_budget)
    fields = {"": "bundle report verdict auto verifications benchmark", "verifications": VERIFICATION_FIELDS[""]}
    assert_has_fields(json.loads(to_json(result)), fields)
    assert (tmp_path / "my.bundle.report.html").is_file()


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("pipeline.demo:DemoResult", "rows video compilation"),
        ("pipeline.demo:DemoVariantResult", "variant update_ms speed_up agreement"),
        ("training.train:EpochResult", "number loss auc"),
        ("runtime.bundle.manifest:LayerSensitivity", "layers box_change saved_ms"),
    ],
)
def test_results_of_expensive_commands_have_their_fields(name, fields):
    schema = pkgutil.resolve_name(f"siamedge.{name}").model_json_schema(mode="serialization")
    assert set(fields.split()) <= set(schema["properties"])
