"""Channel equalization and GPTQ rounding."""

import cv2
import numpy as np
import onnx_ir as ir
import pytest

from siamedge.calibration import samples
from siamedge.calibration.quantizers import conditioning
from siamedge.calibration.quantizers.nncf_quantizer import NNCFQuantizer
from siamedge.calibration.quantizers.qdq_quantizer import TensorRTQuantizer
from siamedge.data.datasets import read_sequences
from siamedge.export.graph.builder import GraphBuilder, canonicalize_graph
from siamedge.export.passes.convolution import find_constant_convs
from siamedge.runtime.engines.onnxruntime import open_session
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.options import RunOptions
from siamedge.runtime.preprocessing.texture import generate_texture

SAMPLES = [
    samples.CalibrationSample(
        {}, cv2.GaussianBlur(generate_texture(40, 40, np.random.default_rng(seed)), None, 1)[None], None, None, ()
    )
    for seed in range(6)
]


def generate_noise(*dims):
    return np.random.default_rng(0).normal(size=dims).astype(np.float32)


def build_model(add_nodes):
    crop = ir.val("search_crop", ir.DataType.UINT8, (1, 40, 40, 3))
    model = ir.Model(ir.Graph([crop], [], nodes=[], opset_imports={"": 18}, name="test"), ir_version=8)
    builder = GraphBuilder(model, "test")
    model.graph.outputs.append(add_nodes(builder, builder.transpose(builder.add_node("Cast", crop, to=1), 0, 3, 1, 2)))
    return canonicalize_graph(model)


def run_model(model):
    return open_session(ir.to_proto(model).SerializeToString()).run(None, SAMPLES[0].create_feed(40))[0]


def add_imbalanced_conv(builder, x):
    return builder.add_node(
        "Conv", x, np.abs(generate_noise(4, 3, 3, 3)) * np.float32([1, 30, 1, 30])[:, None, None, None]
    )


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_equalization_balances_channels_and_preserves_outputs(groups):
    def add_nodes(builder, x):
        pooled = builder.add_node(
            "MaxPool", builder.add_node("Relu", add_imbalanced_conv(builder, x)), kernel_shape=[2, 2]
        )
        weights = np.sign(generate_noise(8, 4 // groups, 1, 1))
        return builder.add_node(
            "Add",
            *(builder.add_node("Conv", pooled, scale * weights, generate_noise(8), group=groups) for scale in (1, 2)),
        )

    model = build_model(add_nodes)
    before = run_model(model)
    conditioning.equalize_channels(model, SAMPLES)
    gains = find_constant_convs(model)[0].weights.sum((1, 2, 3))
    assert gains.max() / gains.min() < 8
    np.testing.assert_allclose(run_model(model), before, atol=1e-5 * np.abs(before).max())


@pytest.mark.parametrize("intermediate_op", ["Tanh", "HardSwish", "second consumer"])
def test_equalization_skips_scale_dependent_feature_maps(intermediate_op):
    def add_nodes(builder, x):
        maps = builder.add_node(
            "Relu" if intermediate_op == "second consumer" else intermediate_op, add_imbalanced_conv(builder, x)
        )
        mixed = builder.add_node("Conv", maps, generate_noise(4, 4, 1, 1))
        return builder.add_node("Add", mixed, maps) if intermediate_op == "second consumer" else mixed

    model = build_model(add_nodes)
    before = find_constant_convs(model)[0].weights
    conditioning.equalize_channels(model, SAMPLES)
    np.testing.assert_array_equal(find_constant_convs(model)[0].weights, before)


@pytest.mark.parametrize("geometry", [{}, {"dilations": [2, 1], "strides": [2, 2]}, {"pads": [1, 0, 0, 1]}])
def test_gptq_stays_on_the_grid_with_less_error_than_nearest_rounding(geometry):
    def build_layer(weights):
        return build_model(lambda builder, x: builder.add_node("Conv", x, weights, **geometry))

    weights = generate_noise(8, 3, 5, 4)
    steps = np.abs(weights).max((1, 2, 3), keepdims=True) / 63
    (moment,) = conditioning.compute_input_moments(build_layer(weights), SAMPLES[1:]).values()
    gptq, nearest = conditioning.round_with_gptq(weights, steps, moment), (weights / steps).round() * steps
    np.testing.assert_allclose(gptq / steps, (gptq / steps).round().clip(-63, 63), atol=1e-3)
    errors = [np.abs(run_model(build_layer(rounded - weights))).mean() for rounded in (gptq, nearest)]
    assert errors[0] < errors[1] / 4


def test_low_contrast_feed_spans_the_full_pixel_range():
    low_contrast = samples.CalibrationSample({}, np.full((1, 40, 40, 3), 90, np.uint8), None, None, ())
    crop = low_contrast.create_feed(30)["search_crop"]
    assert (crop.min(), crop.max(), np.ptp(low_contrast.crops)) == (0, 255, 0)


@pytest.mark.parametrize("quantizer_class", [NNCFQuantizer, TensorRTQuantizer])
def test_gptq_reduces_the_error_of_the_first_layer(quantizer_class, exported, shared, monkeypatch):
    bundle = exported("siamfc_narrow")
    selector = VariantSelector(bundle, RunOptions("openvino", "fp32"))
    network = selector.load_best_network()
    range_samples = samples.collect_samples(network, read_sequences(shared / "sequences" / "calibration")[:4], 16)

    def compute_responses(search):
        session = search.create_session()
        for sample in range_samples:
            session.bind_template_features(sample.template)
            session.crops[:] = sample.crops[:1]
            yield session.run()["response"].copy()

    errors = []
    for limit in (conditioning.MAX_TAPS, 0):
        monkeypatch.setattr(conditioning, "MAX_TAPS", limit)
        quantizer = quantizer_class(
            bundle, bundle.get_fp32_graph_entry("search"), range_samples, selector.create_engine("openvino")
        )
        first = quantizer.compile_graph(list(quantizer.layers)[:1], isolated=True)
        errors.append(np.std(np.subtract(list(compute_responses(first)), list(compute_responses(network.search)))))
    assert errors[0] < 0.8 * errors[1]
