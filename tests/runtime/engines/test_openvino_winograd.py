from types import SimpleNamespace

import numpy as np
import openvino as ov
import pytest
from helpers import compute_relative_error
from openvino import opset13 as ops

from siamedge.runtime.engines import EngineOptions
from siamedge.runtime.engines import openvino as backend
from siamedge.runtime.engines.openvino_winograd import WINOGRAD_SUFFIX, apply_winograd, find_winograd_layers

CONFIG = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
RNG = np.random.default_rng(0)


def build_model(size, widths, *, stride=1, dilations=(1, 1), pads=(0, 0, 0, 0), is_int8=False, is_correlation=False):
    """Return a model of one 3×3 convolution from `widths[0]` to `widths[1]` channels, and its inputs."""
    inputs = [RNG.random((1, widths[0], *size), np.float32)]
    parameters = [pixels := ops.parameter(inputs[0].shape, np.float32)]
    weights = RNG.integers(-63, 64, (widths[1], widths[0], 3, 3), np.int8)
    kernel = ops.constant(weights * (scales := RNG.random((widths[1], 1, 1, 1), np.float32)))
    if is_int8:
        kernel = ops.multiply(ops.convert(weights, "f32"), scales)
        pixels = ops.fake_quantize(pixels, *np.float32([0, 0.8, 0, 0.8]), 256)
    if is_correlation:
        parameters.append(kernel := ops.parameter(weights.shape, np.float32))
    layer = ops.convolution(pixels, kernel, [stride] * 2, list(pads[:2]), list(pads[2:]), list(dilations))
    return ov.Model([layer], parameters), inputs


def has_winograd_layer(compiled):
    return any(WINOGRAD_SUFFIX in op.friendly_name for op in compiled.get_runtime_model().get_ops())


@pytest.mark.parametrize("is_int8", [False, True])
@pytest.mark.parametrize(
    ("size", "dilations", "pads"),
    [
        ((10, 10), (1, 1), (0, 0, 0, 0)),
        ((9, 16), (1, 1), (0, 0, 0, 0)),
        ((7, 13), (1, 1), (1, 0, 2, 1)),
        ((15, 11), (2, 3), (2, 3, 2, 3)),
        ((14, 12), (4, 2), (0, 0, 0, 0)),
        ((3, 3), (1, 1), (0, 0, 0, 0)),
    ],
)
def test_winograd_form_equals_the_convolution(size, dilations, pads, is_int8):
    core, (model, inputs) = ov.Core(), build_model(size, (8, 5), dilations=dilations, pads=pads, is_int8=is_int8)
    expected = core.compile_model(model, "CPU", CONFIG)(inputs)[0]
    apply_winograd(next(op for op in model.get_ops() if op.get_type_name() == "Convolution"), core)
    compiled = core.compile_model(model, "CPU", CONFIG)
    assert has_winograd_layer(compiled)
    assert compute_relative_error(compiled(inputs)[0], expected) < 1e-4


@pytest.mark.parametrize(
    ("size", "widths", "options", "is_selected"),
    [
        (40, (128, 128), {}, True),
        (40, (256, 256), {"is_int8": True}, True),
        (40, (128, 128), {"is_int8": True}, False),
        (40, (32, 512), {}, False),
        (31, (128, 128), {}, False),
        (40, (512, 1024), {}, False),
        (80, (128, 128), {"stride": 2}, False),
        (40, (128, 128), {"is_correlation": True}, False),
    ],
)
def test_only_wide_constant_layers_on_large_maps_are_selected(size, widths, options, is_selected):
    assert len(find_winograd_layers(build_model((size, size), widths, **options)[0], include_int8=True)) == is_selected


@pytest.mark.parametrize("has_vnni", [False, True])
def test_int8_layer_stays_direct_with_vnni_and_the_source_is_unchanged(has_vnni, monkeypatch):
    monkeypatch.setattr(backend, "uses_vnni", lambda: has_vnni)
    monkeypatch.setattr(backend, "is_arm", lambda: False)
    model = build_model((40, 40), (256, 256), is_int8=True)[0]
    assert has_winograd_layer(backend._compile_model(model, "CPU", CONFIG)) != has_vnni
    assert len(find_winograd_layers(model, include_int8=True)) == 1


def test_int8_graph_loads_when_all_of_its_int8_layers_are_replaced(monkeypatch, tmp_path):
    monkeypatch.setattr(backend, "uses_vnni", lambda: False)
    engine = backend.OpenVINOEngine(EngineOptions(threads=1))
    engine.precisions = ("fp32", "int8")
    ov.save_model(build_model((40, 40), (256, 256), is_int8=True)[0], tmp_path / "layer.xml", compress_to_fp16=False)
    graph = engine.load(tmp_path / "layer.xml", SimpleNamespace(file="layer.xml", crop_px=40), "int8")
    assert has_winograd_layer(graph._compiled)
