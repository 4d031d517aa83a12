"""`package`: the files for a port, the formulas of docs/porting.md, and the bundle for one device."""

import itertools
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import check_port
import cv2
import numpy as np
import onnx
import openvino
import pytest
from helpers import ROOT, assert_refused, read_directory, run_command, stack_boxes, track_frames

from siamedge.export.packaging import standalone
from siamedge.export.packaging.packager import package_bundle
from siamedge.runtime import Bundle, Tracker
from siamedge.runtime.boxes import CenterBox
from siamedge.runtime.bundle.reader import validate_bundle
from siamedge.runtime.decoders import DECODERS, create_decoder
from siamedge.runtime.errors import BundleError, EngineError, InputError

sys.path += [str(ROOT / "tests" / name) for name in ("calibration", "runtime/engines", "runtime/tracking")]
from test_compression import compressed, wide_toy  # noqa: F401
from test_memory import write_bundle as write_stateful_bundle
from test_tensorrt_host import gpu  # noqa: F401

PAGE = ROOT / "docs" / "porting.md"
CROPS = [{"crop": "context"}, *({"crop": c, "template_factor": 1.4, "search_factor": 5} for c in ("area", "stretch"))]
DECODER_SETTINGS = [
    {"decoder": "points"},
    {"decoder": "points", "score_type": "logit", "smooth_size": False, "penalty_k": 0},
    {"decoder": "points", "score_type": "probability", "box_type": "corners", "size_rate_power": 2},
    {"decoder": "anchors"},
    {"decoder": "centerness"},
    {"decoder": "centerness", "smooth_size": False},
    {"decoder": "center", "window_influence": 0.7, "size_rate": 0.8},
    {"decoder": "box", "has_score": True},
    {"decoder": "response"},
]


@pytest.fixture(scope="module")
def port():
    return check_port.load_port(PAGE)


def read_settings(directory):
    return json.loads((directory / "settings.json").read_text())


def count_unused_bytes(bundle):
    """Return the bytes of the ONNX weight files that are neither a tensor that a node reads nor alignment padding."""
    graphs = [graph for graph in bundle.manifest.graphs if graph.file.endswith(".onnx")]
    unused = {name: np.fromfile(bundle.path / name, np.uint8) for graph in graphs for name in graph.weights}
    for entry in graphs:
        graph = onnx.load(bundle.path / entry.file, load_external_data=False).graph
        read_names = {name for node in graph.node for name in node.input}
        for tensor in graph.initializer:
            assert tensor.name in read_names
            if location := {item.key: item.value for item in tensor.external_data}:
                start = int(location.get("offset", 0))
                unused[location["location"]][start : start + int(location["length"])] = 0
    return sum(map(np.count_nonzero, unused.values()))


@pytest.mark.slow
def test_a_port_without_siamedge_reproduces_the_vectors_of_real_trackers(exported, tmp_path):
    names = ("nanotrackv3", "fear_xs", "lightfc", "vittrack", "siamfc_narrow")
    for name in names:
        package_bundle(exported(name), tmp_path / name)
    command = [sys.executable, check_port.__file__, PAGE, *(tmp_path / name for name in names)]
    assert subprocess.check_output(command, text=True).splitlines() == [
        "points context fp32 6",
        "points stretch fp32 6",
        "center area fp32 6",
        "center area fp32 6",
        "response context fp32 6",
    ]


@pytest.mark.slow
def test_a_port_reproduces_int8_vectors_and_a_wrong_setting_does_not(port, calibrated, tmp_path):
    package_bundle(calibrated, tmp_path, precision="int8")
    check_port.check_package(port, tmp_path)
    settings = read_settings(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "search.onnx",
        "settings.json",
        "template.onnx",
        "vectors",
    ]
    assert all(np.array(value).dtype != object and np.ndim(value) <= 1 for value in settings.values())
    (tmp_path / "settings.json").write_text(json.dumps(settings | {"stride_px": 2 * settings["stride_px"]}))
    with pytest.raises(AssertionError):
        check_port.check_package(port, tmp_path)


def test_a_port_follows_the_state_and_the_online_template(port, tmp_path):
    (tmp_path / "bundle").mkdir()
    package_bundle(write_stateful_bundle(tmp_path / "bundle"), tmp_path / "package")
    check_port.check_package(port, tmp_path / "package")


@pytest.mark.parametrize(("values", "crop"), list(itertools.product(DECODER_SETTINGS, CROPS)), ids=str)
def test_the_documented_formulas_equal_the_runtime(port, values, crop):
    """On random maps, and on states inside and outside the frame."""
    settings, rng = DECODERS[values["decoder"]].settings(**values, **crop), np.random.default_rng(0)
    side = 1 if settings.decoder == "box" else 15
    decoder = create_decoder(settings, side)
    geometry, flat_settings = decoder.geometry, SimpleNamespace(**standalone.describe_tracking(decoder))
    for _ in range(8):
        state = CenterBox(*rng.uniform(-10, 110, 2).tolist(), *rng.uniform(3, 90, 2).tolist())
        maps = {
            name: rng.random((len(decoder.scale_factors), channels, side, side), np.float32)
            for name, channels in settings.get_output_channels().items()
        }
        if settings.decoder in ("points", "centerness"):
            maps["loc"] = (maps["loc"].cumsum(1) if values.get("box_type") else maps["loc"]) * 60
        decoded = decoder.decode(maps, state)
        expected = geometry.clip_to_frame(decoded.center_box, 120, 90)
        next_state, score = port.compute_next_state(flat_settings, maps, state, 120, 90)
        assert (*next_state, score) == pytest.approx((*expected, decoded.score), abs=1e-3)
        assert port.convert_state(flat_settings, state) == pytest.approx(geometry.to_box(state))
        assert port.compute_rectangle(flat_settings, state, "template") == geometry.compute_template_rectangle(state)
        for factor in decoder.scale_factors:
            rectangle = geometry.compute_search_rectangle(state, settings.search_px, factor)
            assert port.compute_rectangle(flat_settings, state, "search", factor) == rectangle


def test_openvino_reproduces_the_vectors_of_its_int8_package(calibrated, tmp_path):
    package_bundle(calibrated, tmp_path, backend="openvino", precision="int8")
    directory = tmp_path / "vectors"
    vectors = json.loads((directory / "vectors.json").read_text())
    step, config = vectors["steps"][0], {"INFERENCE_PRECISION_HINT": "f32"}
    search = openvino.Core().compile_model(tmp_path / read_settings(tmp_path)["search_graph"], "CPU", config)
    inputs = check_port.read_tensors(directory, vectors["init"]["outputs"])
    actual = search(inputs | {"search_crop": cv2.imread(str(directory / step["crops"][0]))[None]})["response"]
    expected = check_port.read_tensors(directory, step["outputs"])["response"][:1]
    assert np.sqrt(np.mean((actual - expected) ** 2)) <= vectors["output_tolerance"] * expected.std()


@pytest.mark.slow
def test_a_tensorrt_package_holds_the_built_engines(gpu, calibrated, tmp_path):  # noqa: F811
    """Against the test double."""
    package_bundle(calibrated, tmp_path / "package", backend="tensorrt")
    settings = read_settings(tmp_path / "package")
    assert settings["precision"] == "fp16"
    plans = [(tmp_path / "package" / settings[f"{role}_graph"]).read_bytes() for role in ("template", "search")]
    assert sorted(plans) == sorted(path.read_bytes()[:-4] for path in (tmp_path / "cache").glob("*.plan"))
    assert not list((tmp_path / "package").glob("*.onnx"))


def test_only_an_earlier_package_is_replaced(toy, tmp_path, monkeypatch):
    output = tmp_path / "package"
    package_bundle(toy, output)
    package_bundle(toy, output)
    before = read_directory(output)
    with pytest.raises(EngineError, match="has no int8"):
        package_bundle(toy, output, precision="int8")
    with pytest.raises(BundleError, match="is not a bundle"):
        package_bundle(toy, output, as_bundle=True)
    monkeypatch.setattr(standalone, "write_test_vectors", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        package_bundle(toy, output)
    assert (read_directory(output), list(tmp_path.iterdir())) == (before, [output])
    (output / "vectors" / "main.cpp").write_text("int main() {}")
    with pytest.raises(InputError, match=r"holds vectors/main\.cpp"):
        package_bundle(toy, output)
    with pytest.raises(InputError, match="is a file"):
        package_bundle(toy, output / "settings.json")
    assert read_directory(output) == before | {Path("vectors/main.cpp"): b"int main() {}"}


@pytest.mark.parametrize("as_bundle", [False, True])
@pytest.mark.parametrize("output", ["copy.bundle", "copy.bundle/inner", "link"])
def test_the_input_bundle_is_never_written(toy_copy, tmp_path, output, as_bundle):
    (tmp_path / "link").symlink_to(toy_copy)
    before = read_directory(toy_copy)
    with pytest.raises(InputError, match="is inside, the bundle"):
        package_bundle(toy_copy, tmp_path / output, as_bundle=as_bundle)
    assert read_directory(toy_copy) == before


@pytest.mark.parametrize("target", ["onnxruntime", "openvino", pytest.param("tensorrt", marks=pytest.mark.slow)])
def test_a_device_bundle_tracks_like_its_source(target, calibrated, scene, tmp_path, request):
    if target == "tensorrt":
        request.getfixturevalue("gpu")
    source, output = Bundle(calibrated), tmp_path / "device.bundle"
    assert f"{target}-int8" in map(str, package_bundle(source, output, backend=target, as_bundle=True))
    manifest = validate_bundle(output)
    assert {graph.target for graph in manifest.graphs} == {"any", target}
    assert {record.choice.backend for record in (*manifest.measurements, *manifest.policies)} == {target}
    sizes = {graph.crop_px for graph in manifest.graphs if graph.role == "search"}
    assert sizes == {manifest.tracking.search_px, manifest.policies[0].crop_px}
    assert set(map(str, read_directory(output))) == {*manifest.files, "manifest.json", ".gitattributes"}
    assert count_unused_bytes(Bundle(output)) == 0
    boxes = []
    for bundle in (source, output):
        with Tracker(bundle, target, "int8", threads=1, adaptive=True) as tracker:
            boxes.append(stack_boxes(track_frames(tracker, itertools.islice(scene, 8), scene.boxes[0])))
    np.testing.assert_array_equal(*boxes)


@pytest.mark.slow
def test_compressed_variants_are_packaged_like_exact_ones(port, compressed, scene, tmp_path):  # noqa: F811
    (key,) = package_bundle(compressed, tmp_path / "package", compressed=True)
    assert key.compressed and read_settings(tmp_path / "package")["compressed"]
    check_port.check_package(port, tmp_path / "package")
    assert key in package_bundle(compressed, tmp_path / "device", backend=key.backend, as_bundle=True)
    assert count_unused_bytes(Bundle(tmp_path / "device")) == 0
    boxes = []
    for bundle in (compressed, tmp_path / "device"):
        with Tracker(bundle, **key.model_dump(), threads=1, adaptive=True) as tracker:
            boxes.append(stack_boxes(track_frames(tracker, itertools.islice(scene, 8), scene.boxes[0])))
    np.testing.assert_array_equal(*boxes)


@pytest.mark.slow
def test_a_device_bundle_drops_the_tensors_of_other_graphs(shared, tmp_path):
    source = Bundle(shared / "format1" / "tensorrt.bundle")
    package_bundle(source, tmp_path / "device", backend="onnxruntime", as_bundle=True)
    packaged = Bundle(tmp_path / "device")
    assert sorted(packaged.manifest.files) == ["probes.npz", "search.onnx", "template.onnx", "weights.bin"]
    assert count_unused_bytes(packaged) == 0
    with (tmp_path / "device" / "weights.bin").open("ab") as file:
        file.write(b"unused")
    assert count_unused_bytes(packaged) == len(b"unused")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "has the targets onnxruntime, openvino, tensorrt"),
        ({"backend": "openvino", "precision": "int8"}, "keeps every variant"),
        ({"backend": "auto"}, "auto"),
        ({"backend": "coral"}, "no backend 'coral'"),
    ],
)
def test_a_device_bundle_needs_one_target(calibrated, tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        package_bundle(calibrated, tmp_path / "device", as_bundle=True, **arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_command(toy, tmp_path):
    process = run_command("package", toy, "-o", tmp_path / "device", "--bundle")
    assert process.stdout.startswith("Wrote onnxruntime-fp32 to "), process.stderr
    assert_refused(run_command("package", toy, "-o", tmp_path / "gpu", "--bundle", "--target", "tensorrt"), "no graphs")
