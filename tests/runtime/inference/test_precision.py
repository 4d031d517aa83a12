"""A variant runs in the precision that it is named for, and a precision that calibration cannot judge is verified."""

import platform

import numpy as np
import onnx
import pytest
from helpers import compute_relative_error

from siamedge.benchmarks.verify import verify
from siamedge.evaluation.variants import list_variants_to_verify
from siamedge.runtime import Bundle, RunOptions, Tracker
from siamedge.runtime.bundle.manifest import PROBES, VariantKey
from siamedge.runtime.engines import EngineOptions, open_engine
from siamedge.runtime.engines import onnxruntime as onnxruntime_engine
from siamedge.runtime.errors import EngineError
from siamedge.runtime.inference.probes import FLOAT_TOLERANCES
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.system.hardware import has_vnni


@pytest.fixture
def set_precisions(monkeypatch, tmp_path):
    """A function that makes ONNX Runtime stand in for a device with other precisions, and returns its options."""

    def set_engine_precisions(*precisions):
        monkeypatch.setattr(onnxruntime_engine.OnnxRuntimeEngine, "precisions", precisions)
        return RunOptions("onnxruntime", threads=1, cache_dir=tmp_path)

    return set_engine_precisions


def test_onnxruntime_has_8_bit_weights_whose_sums_do_not_saturate(calibrated, monkeypatch):
    bundle = Bundle(calibrated)
    path = bundle.get_graph_path(bundle.list_graph_entries(VariantKey(backend="onnxruntime", precision="int8"))[0])
    tensors = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    assert max(np.abs(tensor).max() for tensor in tensors if tensor.dtype == np.int8) == 127
    probes = bundle.load_arrays(PROBES)
    template = onnxruntime_engine.open_session(bundle.get_graph_path(bundle.get_fp32_graph_entry("template")))
    features = template.run(None, {"template_crop": probes["template"][:1]})
    inputs = {output.name: array for output, array in zip(template.get_outputs(), features, strict=True)}
    inputs["search_crop"] = np.maximum(probes["search"][:1], 150)  # A bright crop makes the largest sums.

    def run_search(**options):
        return onnxruntime_engine.open_session(path, 1, **options).run(None, inputs)[0]

    expected = run_search(fuse=False)
    assert compute_relative_error(run_search(), expected) < 0.01
    if platform.machine() == "x86_64" and not has_vnni():  # The default kernels are wrong on this processor.
        monkeypatch.setattr(onnxruntime_engine, "has_vnni", lambda: True)
        assert compute_relative_error(run_search(), expected) > 0.05


def test_openvino_refuses_to_call_float_layers_int8(toy):
    bundle, engine = Bundle(toy), open_engine("openvino", EngineOptions())
    entry = bundle.get_fp32_graph_entry("search")
    with pytest.raises(EngineError, match=r"no layer of search\.onnx in INT8"):
        engine.load(bundle.get_graph_path(entry), entry, "int8")


def test_on_arm_int8_is_onnxruntimes(calibrated, monkeypatch):
    for module in ("engines.openvino", "inference.catalog"):
        monkeypatch.setattr(f"siamedge.runtime.{module}.is_arm", lambda: True)
    candidates = VariantSelector(Bundle(calibrated), RunOptions(precision="int8")).list_candidates()
    assert list(map(str, candidates)) == ["onnxruntime-int8"]
    with pytest.raises(EngineError, match=r"openvino has no int8 .* --target onnxruntime"):
        Tracker(calibrated, "openvino", "int8")


@pytest.mark.parametrize(
    ("precisions", "expected"),
    [
        (("fp32", "fp16", "int8"), ["int8", "fp16"]),
        (("fp32", "fp16", "bf16", "int8"), ["int8"]),
        (("fp32", "int8"), ["int8"]),
    ],
)
def test_verify_includes_fp16_where_there_is_no_bf16(precisions, expected, calibrated, set_precisions):
    variant_keys = list_variants_to_verify(Bundle(calibrated), set_precisions(*precisions))
    assert [key.precision for key in variant_keys] == expected


def test_fp16_that_fails_output_validation_does_not_stop_verify(calibrated, set_precisions, monkeypatch, caplog):
    monkeypatch.setitem(FLOAT_TOLERANCES, "fp16", -1)
    variant_keys = list_variants_to_verify(Bundle(calibrated), set_precisions("fp32", "fp16", "int8"))
    assert [key.precision for key in variant_keys] == ["int8"]
    assert "onnxruntime-fp16 is not verified" in caplog.text


@pytest.mark.slow
def test_on_a_device_without_fp32_auto_runs_fp16_after_verify(toy, scenes, set_precisions):
    bundle, options = Bundle(toy), set_precisions("fp16", "int8")
    with pytest.raises(EngineError, match=r"can run onnxruntime-fp16\. Run 'siamedge verify' on this device"):
        VariantSelector(bundle, options).load_best_network()
    assert verify(bundle, scenes / "unseen", options, max_minutes=0.05).verdict == "pass"
    assert str(VariantSelector(bundle, options).find_best_variant()) == "onnxruntime-fp16"
