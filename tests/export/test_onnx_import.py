"""ONNX files in the forms in which trackers are shipped."""

from contextlib import closing

import numpy as np
import onnx
import onnx.parser
import pytest
from helpers import ONNX_PRESETS, compute_relative_error, count_published_steps
from onnx import numpy_helper

from siamedge.calibration import samples
from siamedge.calibration.quantizers.nncf_quantizer import NNCFQuantizer
from siamedge.calibration.quantizers.qdq_quantizer import OnnxRuntimeQuantizer, TensorRTQuantizer
from siamedge.cli.tables.manifest import print_manifest
from siamedge.data.datasets import read_sequences
from siamedge.export.exporter import export
from siamedge.runtime import RunOptions, Tracker
from siamedge.runtime.bundle.manifest import PROBES
from siamedge.runtime.engines.onnxruntime import OnnxRuntimeGraph, open_session
from siamedge.runtime.engines.tensorrt.builder import BuildRequest, build_plan
from siamedge.runtime.errors import CheckpointError, ExportError, InputError
from siamedge.runtime.inference.probes import find_worst_output_error, run_probes
from siamedge.runtime.inference.selection import VariantSelector

SPEC = {"decoder": "points", "color": "rgb", "white": 1}
TEMPLATE, SEARCH = "float[1,3,32,32] template", "float[1,3,64,64] search"
MAPS = "float[1,2,4,4] cls, float[1,4,4,4] loc"
EMBED_TEMPLATE = """z = Conv<strides=[16,16]>(template, embed)
    gate = GlobalAveragePool(z)"""
EMBED_SEARCH = "x = Conv<strides=[16,16]>(search, embed)"
HEAD = """mixed = Mul(x, gate)
    cls = Conv(mixed, w2)
    raw = Conv(mixed, w4)
    loc = Exp(raw)"""
BODY = f"{EMBED_TEMPLATE} {EMBED_SEARCH} {HEAD}"
WEIGHT_SHAPES = {"embed": (8, 3, 16, 16), "w1": (1, 8, 1, 1), "w2": (2, 8, 1, 1), "w4": (4, 8, 1, 1)}


def write_graph(path, inputs=f"{TEMPLATE}, {SEARCH}", outputs=MAPS, body=BODY, dtype=np.float32, opset=14):
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": {opset}]> g ({inputs}) => ({outputs}) {{{body}}}'
    )
    rng = np.random.default_rng(0)
    for name, shape in WEIGHT_SHAPES.items():  # Every file has the same weights, which are exact in FP16.
        weights = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float16)
        model.graph.initializer.append(numpy_helper.from_array(weights.astype(dtype), name))
    onnx.save(model, path)
    return path


def export_graph(path, spec=SPEC, **options):
    return export(path, path.with_suffix(".bundle"), spec=spec, allow_untrained=True, **options)


def assert_matches_file(bundle, path, convert_output=np.asarray):
    """Assert that the probes, which export has compared with the bundle, hold the outputs of the file at `path`."""
    probes, session = bundle.load_arrays(PROBES), open_session(path)
    feed = {
        role: probes[role][:1, ..., ::-1].transpose(0, 3, 1, 2) / np.float32(255) for role in ("template", "search")
    }
    feed["online_template"] = feed["template"][..., ::-1].copy()
    feed = {item.name: feed[item.name] for item in session.get_inputs()}
    for name in bundle.manifest.tracking.get_output_channels():
        expected = convert_output(session.run([name], feed)[0])
        assert compute_relative_error(probes[f"64/{name}"][:1], expected) < 1e-4


@pytest.mark.parametrize("sequence", ["Crossing", "bag"])
@pytest.mark.parametrize("name", ONNX_PRESETS)
def test_a_preset_reproduces_the_published_track(name, sequence, exported, shared):
    with Tracker(exported(name), precision="fp32") as tracker:
        assert count_published_steps(shared, name, sequence, tracker, 1 if name == "fear_xs" else 0.5) >= 38


@pytest.mark.parametrize("inputs", [f"float[1,8,1,1] gate, {SEARCH}", f"{SEARCH}, float[1,8,1,1] features"])
def test_a_template_graph_and_a_graph_of_features_and_the_search_crop(inputs, tmp_path):
    first = write_graph(tmp_path / "init.onnx", TEMPLATE, "float[1,8,2,2] z, float[1,8,1,1] gate", EMBED_TEMPLATE)
    body = f"{EMBED_SEARCH} {HEAD if 'gate' in inputs else HEAD.replace('gate', 'features')}"
    bundle = export_graph(first, head=write_graph(tmp_path / "update.onnx", inputs, body=body))
    assert_matches_file(bundle, write_graph(tmp_path / "whole.onnx"))
    assert bundle.manifest.tracking.stride_px == 16


def test_a_head_that_takes_other_features_is_rejected(tmp_path):
    first = write_graph(tmp_path / "init.onnx", TEMPLATE, "float[1,8,2,2] z", EMBED_TEMPLATE)
    head = write_graph(tmp_path / "update.onnx", f"float[1,8,1,1] gate, {SEARCH}", body=f"{EMBED_SEARCH} {HEAD}")
    with pytest.raises(CheckpointError, match=r"gate \[1,8,1,1\].*outputs z \[1,8,2,2\]"):
        export_graph(first, head=head)


def test_dynamic_inputs_are_ordered_by_name(tmp_path):
    path = write_graph(tmp_path / "net.onnx", "float[n,3,a,b] search, float[n,3,c,d] template")
    assert_matches_file(export_graph(path, SPEC | {"template_px": 32, "search_px": 64}), path)


def test_an_fp16_graph_is_exported_in_fp32(tmp_path):
    casts = "template = Cast<to=10>(template32) search = Cast<to=10>(search32)"
    inputs, outputs = f"{TEMPLATE}32, {SEARCH}32", MAPS.replace("float", "float16")
    bundle = export_graph(write_graph(tmp_path / "half.onnx", inputs, outputs, f"{casts} {BODY}", np.float16))
    assert_matches_file(bundle, write_graph(tmp_path / "single.onnx"))


def test_an_operator_of_a_newer_opset_is_expanded(tmp_path):
    body = BODY.replace("mixed = Mul(x, gate)", "product = Mul(x, gate) mixed = Gelu(product)")
    path = write_graph(tmp_path / "net.onnx", body=body, opset=20)
    assert_matches_file(export_graph(path), path)


def test_flat_outputs_become_maps(tmp_path):
    flatten = """shape = Constant<value=int64[3] {1, -1, 16}>()
        logits = Conv(mixed, w1) rows1 = Reshape(logits, shape) rows4 = Reshape(distances, shape)
        cls = Transpose<perm=[0,2,1]>(rows1) loc = Transpose<perm=[0,2,1]>(rows4)"""
    body = BODY.replace("cls =", "unused =").replace("loc =", "distances =") + flatten
    path = write_graph(tmp_path / "net.onnx", outputs="float[1,16,1] cls, float[1,16,4] loc", body=body)
    bundle = export_graph(path)
    assert bundle.manifest.tracking.score_type == "logit"
    assert_matches_file(bundle, path, lambda flat: flat.transpose(0, 2, 1).reshape(1, -1, 4, 4))


def test_a_probability_is_not_taken_for_a_logit(tmp_path):
    body = BODY.replace("cls = Conv(mixed, w2)", "logit = Conv(mixed, w1) cls = Sigmoid(logit)")
    path = write_graph(tmp_path / "net.onnx", outputs=MAPS.replace("1,2,", "1,1,"), body=body)
    with pytest.raises(ExportError, match='score_type = "probability"'):
        export_graph(path)
    assert_matches_file(export_graph(path, SPEC | {"score_type": "probability"}), path)


def test_a_graph_with_an_online_template(tmp_path):
    body = f"""{EMBED_TEMPLATE} {EMBED_SEARCH} online = Conv<strides=[16,16]>(online_template, embed)
        online_gate = GlobalMaxPool(online) gated = Mul(x, gate) mixed = Add(gated, online_gate)
        pooled = GlobalAveragePool(mixed) raw = Conv(pooled, w4) box = Sigmoid(raw) score = Conv(pooled, w1)"""
    inputs = f"float[1,3,32,32] online_template, {SEARCH}, {TEMPLATE}"
    path = write_graph(tmp_path / "net.onnx", inputs, "float[1,4,1,1] box, float[1,1,1,1] score", body)
    bundle = export_graph(path, SPEC | {"decoder": "box", "has_score": True})
    assert_matches_file(bundle, path)
    assert bundle.manifest.tracking.online_template_interval == 200


@pytest.fixture(scope="module")
def indexing_bundle(tmp_path_factory):
    """A bundle whose graphs exchange TopK's indices, a bool mask and a scalar from ArgMax."""
    body = f"""{EMBED_TEMPLATE} {EMBED_SEARCH}
        shape = Constant<value=int64[1] {{8}}>() flat = Reshape(gate, shape)
        values, order = TopK(flat, shape) best = ArgMax<keepdims=0>(flat)
        mean = ReduceMean(gate) mask = Greater(gate, mean)
        ordered = Gather<axis=1>(x, order) channel = Gather<axis=1>(x, best)
        selected = Where(mask, ordered, channel) {HEAD.replace("Mul(x,", "Mul(selected,")}
        peak = ArgMax<axis=1>(cls)"""
    path = write_graph(
        tmp_path_factory.mktemp("indexing") / "net.onnx", outputs=f"{MAPS}, int64[1,1,4,4] peak", body=body
    )
    bundle = export_graph(path, SPEC | {"ignored_outputs": ["peak"]}, targets=["tensorrt"])
    assert_matches_file(bundle, path)
    assert {"int64", "bool"} < set(bundle.get_fp32_graph_entry("template").dtypes.values())
    return bundle


def test_tensorrt_graphs_exchange_int32(indexing_bundle):
    bundle, probes = indexing_bundle, indexing_bundle.load_arrays(PROBES)
    entries = [entry for entry in bundle.manifest.graphs if entry.target == "tensorrt"]
    assert all({"int32", "bool"} < set(entry.dtypes.values()) for entry in entries)
    assert all("int64" not in entry.dtypes.values() for entry in entries)
    template, *searches = (OnnxRuntimeGraph(bundle.get_graph_path(entry), entry) for entry in entries)
    for search in searches:
        assert (
            find_worst_output_error(run_probes(template, [search], probes), probes, bundle.manifest.tracking)[0] < 0.02
        )
    trt = pytest.importorskip("tensorrt_rtx")
    for entry in entries:
        assert build_plan(trt, BuildRequest.from_entry(bundle.get_graph_path(entry), entry))


@pytest.mark.parametrize("quantizer_class", [NNCFQuantizer, OnnxRuntimeQuantizer, TensorRTQuantizer])
def test_a_graph_with_integer_inputs_is_quantized(quantizer_class, indexing_bundle, scenes):
    bundle, probes = indexing_bundle, indexing_bundle.load_arrays(PROBES)
    selector = VariantSelector(bundle, RunOptions("openvino", "fp32"))
    with closing(selector.load_best_network()) as network:
        inputs = samples.collect_samples(network, read_sequences(scenes / "calibration")[:1], 8)
        engine = selector.create_engine("openvino" if quantizer_class is NNCFQuantizer else "onnxruntime")
        quantizer = quantizer_class(bundle, bundle.get_fp32_graph_entry("search"), inputs, engine)
        outputs = run_probes(network.template, [quantizer.compile_graph(quantizer.layers)], probes)
    assert 1e-4 < find_worst_output_error(outputs, probes, bundle.manifest.tracking)[0] < 0.5


def test_export_prints_defaults_apart_and_omits_other_crops_settings(indexing_bundle, capsys):
    print_manifest(indexing_bundle.manifest)
    lines = {line.split()[0].rstrip(":,"): line for line in capsys.readouterr().out.splitlines() if line}
    assert "search_px=64" in lines["Tracking"] and "stride_px=16" in lines["Tracking"]
    assert "penalty_k=0.138" in lines["Defaults"] and "penalty_k" not in lines["Tracking"]
    assert "search_factor" not in lines["Tracking"] + lines["Defaults"]


def test_a_quantized_file_is_rejected(tmp_path):
    body = f"{BODY} scale = Constant<value=float {{0.1}}>() integers = QuantizeLinear(x, scale)"
    with pytest.raises(CheckpointError, match="already quantized"):
        export_graph(write_graph(tmp_path / "net.onnx", body=body))


def test_a_spec_that_contradicts_the_input_size_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"search_px=80.*search \[1,3,64,64\]"):
        export_graph(write_graph(tmp_path / "net.onnx"), SPEC | {"search_px": 80})


def test_a_stride_that_contradicts_a_center_head_is_rejected(tmp_path):
    body = f"{BODY} score = Conv(mixed, w1) size = Sigmoid(cls) offset = Identity(cls)"
    path = write_graph(
        tmp_path / "net.onnx", outputs="float[1,1,4,4] score, float[1,2,4,4] size, float[1,2,4,4] offset", body=body
    )
    with pytest.raises(InputError, match=r"stride_px=8.*a stride of 16"):
        export_graph(path, SPEC | {"decoder": "center", "stride_px": 8})


def test_the_suggested_spec_has_the_graphs_sizes(tmp_path):
    with pytest.raises(InputError, match=r'(?s)No preset fits.*"points".*template_px = 32\nsearch_px = 64'):
        export_graph(write_graph(tmp_path / "net.onnx"), None)
