"""Each pass on a graph of a few nodes: it preserves the outputs, and skips patterns that it must not match."""

from collections import Counter
from unittest.mock import Mock

import numpy as np
import onnx_ir as ir
import pytest

from siamedge.calibration.quantizers.linear_layers import convert_linear_layers
from siamedge.export.graph.builder import GraphBuilder, canonicalize_graph, make_int64_array
from siamedge.export.graph.counts import count_operations
from siamedge.export.graph.queries import find_nodes, get_node_scope, get_static_shape
from siamedge.export.lowering.tensorrt.rewrites import GridSampleToGatherPass, ReplaceInstanceNormPass
from siamedge.export.passes import branches, correlation, linear, normalization, optimize_graph, peak, tokens, winograd
from siamedge.export.passes.convolution import find_constant_convs
from siamedge.export.split import split_template_search
from siamedge.runtime.boxes import CenterBox
from siamedge.runtime.bundle.settings import PointsSettings
from siamedge.runtime.decoders import create_decoder
from siamedge.runtime.engines.onnxruntime import open_session
from siamedge.runtime.engines.openvino import get_openvino_core, read_model
from siamedge.runtime.errors import ExportError

RNG = np.random.default_rng(0)


def make_noise(*dims):
    return np.asarray(RNG.normal(size=dims), np.float32)


def build_graph(add_nodes, z=(1, 6, 3, 4), x=(1, 6, 9, 11)):
    inputs = [ir.val(name, ir.DataType.FLOAT, dims) for name, dims in (("template_crop", z), ("search_crop", x))]
    model = ir.Model(ir.Graph(inputs, [], nodes=[], opset_imports={"": 18}, name="test"), ir_version=8)
    builder = GraphBuilder(model, "test")
    output = builder.add_node("Identity", add_nodes(builder, *inputs))
    output.name = "out"
    model.graph.outputs.append(output)
    return canonicalize_graph(model)


def make_feeds(model):
    return {
        value.name: np.random.default_rng(1).normal(size=get_static_shape(value)).astype(np.float32)
        for value in model.graph.inputs
    }


def run_graph(model):
    return open_session(ir.to_proto(model).SerializeToString()).run(None, make_feeds(model))[0]


def is_modified(graph_pass, model):
    return graph_pass(model).modified


def apply_and_check(graph_pass, model):
    """Run `graph_pass`, assert that it rewrites every match and preserves the output, and count the node types."""
    expected = run_graph(model)
    assert is_modified(graph_pass, model)
    assert not is_modified(graph_pass, model)
    np.testing.assert_allclose(run_graph(model), expected, atol=1e-5 * np.abs(expected).max())
    return Counter(node.op_type for node in model.graph)


def add_conv(builder, x, channels, input_channels=6, kernel=1, **attributes):
    return builder.add_node(
        "Conv", x, make_noise(channels, input_channels, kernel, kernel), make_noise(channels), **attributes
    )


def test_channel_order_is_folded_through_normalization():
    def add_nodes(builder, z, x):
        shuffled = builder.add_node("Gather", x, make_int64_array(1, 2, 0, 5, 3, 4), axis=1)
        return add_conv(
            builder,
            builder.add_node("Div", builder.add_node("Sub", shuffled, make_noise(6, 1, 1)), make_noise(1)),
            4,
            kernel=3,
            pads=[1] * 4,
        )

    assert apply_and_check(linear.FoldChannelOrderPass(), build_graph(add_nodes))["Gather"] == 0
    grouped = build_graph(
        lambda builder, z, x: add_conv(
            builder, builder.add_node("Gather", x, make_int64_array(5, 4, 3, 2, 1, 0), axis=1), 6, 3, group=2
        )
    )
    assert not is_modified(linear.FoldChannelOrderPass(), grouped)


@pytest.mark.parametrize(("padding", "remaining"), [(0, set()), (1, {"Add"})])
def test_input_normalization_is_folded_up_to_the_padding(padding, remaining):
    def add_nodes(builder, z, x):
        centered = builder.add_node("Sub", builder.add_node("Mul", make_noise(1), x), make_noise(6, 1, 1))
        normalized = builder.add_node("Div", centered, 3 + np.abs(make_noise(1, 6, 1, 1)))
        return add_conv(builder, normalized, 4, kernel=3, pads=[padding] * 4)

    counts = apply_and_check(normalization.FoldInputNormalizationPass(), build_graph(add_nodes))
    assert counts.keys() == {"Conv", "Identity"} | remaining


@pytest.mark.parametrize("gain", [make_noise(9, 11), np.zeros(1, np.float32)], ids=["per pixel", "zero"])
def test_other_gains_are_not_folded(gain):
    model = build_graph(lambda builder, z, x: add_conv(builder, builder.add_node("Mul", x, gain), 4))
    assert not is_modified(normalization.FoldInputNormalizationPass(), model)


def test_linear_layers_become_convolutions_of_the_same_name():
    def add_nodes(builder, z, x):
        hidden = builder.add_node("Add", make_noise(8), builder.add_node("MatMul", x, make_noise(6, 8)))
        gate = builder.add_node("Erf", builder.add_node("Div", hidden, make_noise()))
        update = builder.add_node("MatMul", builder.add_node("Mul", hidden, gate), make_noise(8, 6))
        return builder.add_node("MatMul", builder.add_node("Add", update, x), make_noise(6, 2))

    model = build_graph(add_nodes, x=(2, 5, 6))
    expected, names = run_graph(model), [node.name for node in find_nodes(model, "MatMul")]
    convert_linear_layers(model, names[:2])
    np.testing.assert_allclose(run_graph(model), expected, atol=1e-5 * np.abs(expected).max())
    assert [node.name for node in find_nodes(model, "Conv", "MatMul")] == names
    assert len(find_nodes(model, "MatMul")) == 1
    assert len(find_nodes(model, "Transpose")) == 2  # The activation stays in the convolutions' layout.


def build_attention_block(get_result):
    def add_nodes(builder, z, x):
        heads = builder.transpose(builder.reshape(x, 1, 7, 2, 3), 0, 2, 1, 3)
        logits = builder.add_node("MatMul", heads, builder.transpose(heads, 0, 1, 3, 2))
        weights = builder.add_node("Softmax", builder.add_node("Add", logits, make_noise(7, 7)))
        merged = builder.reshape(builder.transpose(builder.add_node("MatMul", weights, heads), 0, 2, 1, 3), 1, 7, 6)
        residual = builder.add_node("Add", x, builder.add_node("MatMul", merged, make_noise(6, 6)))
        centered = builder.add_node("Sub", residual, builder.add_node("ReduceMean", residual, make_int64_array(-1)))
        return get_result(builder, builder.add_node("LayerNormalization", centered, make_noise(6)))

    return build_graph(add_nodes, x=(1, 7, 6))


def test_a_token_slice_moves_before_the_queries():
    model = build_attention_block(lambda builder, y: builder.slice(y, 1, -4, 2**62))
    apply_and_check(tokens.HoistTokenSlicePass(), model)
    assert [get_static_shape(node.outputs[0])[-2:] for node in find_nodes(model, "MatMul")] == [(4, 7), (4, 3), (4, 6)]


@pytest.mark.parametrize(
    "get_result",
    [
        lambda builder, y: builder.slice(y, 2, 0, 4),
        lambda builder, y: builder.slice(y, 1, 0, 7, 2),
        lambda builder, y: builder.slice(builder.add_node("Softmax", y, axis=1), 1, 0, 4),
        lambda builder, y: builder.add_node("Concat", builder.slice(y, 1, 0, 4), y, axis=1),
    ],
    ids=["channels", "step", "mixed tokens", "another reader"],
)
def test_other_slices_stay(get_result):
    assert not is_modified(tokens.HoistTokenSlicePass(), build_attention_block(get_result))


def test_pointwise_conv_transpose_becomes_conv():
    assert (
        apply_and_check(
            linear.ReplacePointwiseConvTransposePass(),
            build_graph(
                lambda builder, z, x: builder.add_node("ConvTranspose", x, make_noise(6, 2, 1, 1), make_noise(2))
            ),
        )["Conv"]
        == 1
    )
    assert not is_modified(
        linear.ReplacePointwiseConvTransposePass(),
        build_graph(lambda builder, z, x: builder.add_node("ConvTranspose", x, make_noise(6, 2, 1, 1), strides=[2, 2])),
    )


def test_pointwise_layers_merge_where_that_adds_no_macs():
    through_concat = build_graph(
        lambda builder, z, x: add_conv(builder, builder.add_node("Concat", x, add_conv(builder, x, 5), axis=1), 3, 11)
    )
    assert apply_and_check(linear.MergePointwiseConvsPass(), through_concat)["Conv"] == 1
    assert not is_modified(
        linear.MergePointwiseConvsPass(),
        build_graph(lambda builder, z, x: add_conv(builder, add_conv(builder, x, 1), 12, 1)),
    )
    assert not is_modified(
        linear.MergePointwiseConvsPass(),
        build_graph(lambda builder, z, x: add_conv(builder, add_conv(builder, x, 6), 2, pads=[1] * 4)),
    )


def test_last_residual_is_narrowed():
    def build_model(channels):
        def add_nodes(builder, z, x):
            update = builder.add_node(
                "Add", builder.add_node("MatMul", builder.add_node("Relu", x), make_noise(6, 6)), make_noise(6)
            )
            return add_conv(
                builder,
                builder.reshape(builder.transpose(builder.add_node("Add", x, update), 0, 2, 1), 1, 6, 3, 3),
                channels,
            )

        return build_graph(add_nodes, x=(1, 9, 6))

    assert apply_and_check(linear.NarrowLastResidualPass(), build_model(2))["Conv"] == 0
    assert not is_modified(linear.NarrowLastResidualPass(), build_model(8))


def test_pixel_correlation_becomes_conv():
    def add_nodes(builder, z, x):
        return builder.reshape(
            builder.add_node(
                "MatMul", builder.transpose(builder.reshape(z, 1, 6, 12), 0, 2, 1), builder.reshape(x, 1, 6, 99)
            ),
            1,
            12,
            9,
            11,
        )

    assert apply_and_check(correlation.PixelCorrelationToConvPass(), build_graph(add_nodes))["MatMul"] == 0


def test_layer_before_a_correlation_moves_to_the_template():
    model = build_graph(lambda builder, z, x: builder.add_node("Conv", add_conv(builder, x, 6), z), z=(2, 6, 3, 4))
    apply_and_check(correlation.FoldConvIntoTemplatePass(), model)
    assert [node.op_type for node in split_template_search(model)[1].graph] == ["Conv", "Add", "Identity"]
    # Folding would add the convolution's bias to the zero padding.
    assert not is_modified(
        correlation.FoldConvIntoTemplatePass(),
        build_graph(lambda builder, z, x: builder.add_node("Conv", add_conv(builder, x, 6), z, pads=[1] * 4)),
    )


@pytest.mark.parametrize("group", [1, 2])
def test_spatial_layer_before_a_correlation_moves_to_the_template(group):
    def add_nodes(builder, z, x):
        return builder.add_node("Conv", add_conv(builder, x, 6, 6 // group, kernel=3, group=group), z)

    model = build_graph(add_nodes)
    apply_and_check(correlation.FoldConvIntoTemplatePass(), model)
    search = split_template_search(model)[1]
    assert [node.op_type for node in search.graph] == ["Conv", "Add", "Identity"]
    assert get_static_shape(search.graph.inputs[1]) == (1, 6, 5, 6)


@pytest.mark.parametrize("attributes", [{"pads": [1] * 4}, {"strides": [2, 2]}, {"dilations": [2, 2]}])
def test_layer_with_padding_stride_or_dilation_stays_in_the_search_graph(attributes):
    model = build_graph(lambda builder, z, x: builder.add_node("Conv", add_conv(builder, x, 6, 6, 3, **attributes), z))
    assert not is_modified(correlation.FoldConvIntoTemplatePass(), model)


def build_head(map_size=12, cls_channels=None, has_logits=True):
    """Return a center head, or with `cls_channels` a points head.

    It has a shared trunk, a squeeze-and-excitation, a residual block and a dilated convolution.
    """

    def add_layer(x, channels=6, **attributes):
        layer = add_conv(builder, x, channels, kernel=3, **{"pads": [1] * 4} | attributes)
        return builder.add_node("Tanh", builder.add_node("Mul", layer, np.array(0.2, np.float32)))

    x = ir.val("search_crop", ir.DataType.FLOAT, (1, 6, map_size, map_size))
    model = ir.Model(ir.Graph([x], [], nodes=[], opset_imports={"": 18}, name="test"), ir_version=8)
    builder = GraphBuilder(model, "test")
    trunk = add_layer(x)
    hidden = add_layer(trunk)
    gated = builder.add_node("Mul", hidden, builder.add_node("ReduceMean", hidden, make_int64_array(2, 3)))
    outputs = {
        "score": builder.add_node("Sigmoid", add_layer(trunk, 1)),
        "size": add_layer(builder.add_node("Add", gated, add_layer(gated)), 2),
        "offset": add_layer(add_layer(trunk, pads=[2] * 4, dilations=[2, 2]), 2),
    }
    if cls_channels:
        loc = builder.add_node("Exp", add_layer(add_layer(trunk), 4))
        outputs = {"cls": add_layer(trunk, cls_channels) if has_logits else outputs["score"], "loc": loc}
    for name, value in outputs.items():
        value.name = name
        model.graph.outputs.append(value)
    return canonicalize_graph(model)


@pytest.mark.parametrize("window_influence", [0, 0.3, 0.9])
@pytest.mark.parametrize(("score_type", "cls_channels"), [("softmax", 2), ("logit", 1), ("probability", 1)])
def test_points_head_without_a_penalty_decodes_the_same_box_from_its_peak(score_type, cls_channels, window_influence):
    settings = PointsSettings(score_type=score_type, window_influence=window_influence, penalty_k=0)
    decoder, previous, has_logits = create_decoder(settings, 13), CenterBox(90, 70, 30, 20), score_type != "probability"
    dense = build_head(13, cls_channels, has_logits)
    sparse = ir.from_proto(ir.to_proto(dense))
    assert is_modified(peak.RegressAtPeakPass(0, has_logits=has_logits), sparse)
    assert count_operations(sparse).macs < 0.8 * count_operations(dense).macs

    def decode_box(model, feeds):
        arrays = open_session(ir.to_proto(model).SerializeToString()).run(None, feeds)
        return decoder.decode(dict(zip((value.name for value in model.graph.outputs), arrays, strict=True)), previous)

    for _ in range(5):
        feeds = {"search_crop": RNG.standard_normal((1, 6, 13, 13), np.float32)}
        actual = decode_box(sparse, feeds | {"peak_weights": decoder.peak_window[None, None]})
        expected = decode_box(dense, feeds)
        np.testing.assert_allclose([*actual.center_box, actual.score], [*expected.center_box, expected.score], 1e-4)


def test_points_head_with_a_penalty_has_no_peak_window():
    assert create_decoder(PointsSettings(penalty_k=0.1), 13).peak_window is None


def test_regression_at_the_peak_equals_the_dense_maps_in_every_cell():
    model = build_head()
    feeds, dense_macs = make_feeds(model), count_operations(model).macs
    score, size, offset = open_session(ir.to_proto(model).SerializeToString()).run(None, feeds)
    assert is_modified(peak.RegressAtPeakPass(0), model)
    assert not is_modified(peak.RegressAtPeakPass(0), model)
    assert count_operations(model).macs < 0.6 * dense_macs
    session = open_session(ir.to_proto(model).SerializeToString())
    for weights in [*np.eye(score.size, dtype=np.float32), RNG.random(score.size, np.float32)]:
        outputs = session.run(None, feeds | {"peak_weights": weights.reshape(score.shape)})
        cell = (score.ravel() * weights).argmax()
        assert outputs[3].tolist() == [cell]
        for actual, dense in zip(outputs[1:3], (size, offset), strict=True):
            np.testing.assert_allclose(actual.ravel(), dense.reshape(2, -1)[:, cell], atol=1e-5)


def test_cheap_regression_towers_stay_dense():
    assert not is_modified(peak.RegressAtPeakPass(), build_head())


@pytest.mark.parametrize("kernel", [(1, 6, 3, 4), (3, 6, 9, 2), (1, 6, 1, 11), (1, 6, 9, 11)])
def test_correlation_becomes_matmul(kernel):
    assert (
        apply_and_check(
            correlation.CorrelationToMatMulPass(),
            build_graph(lambda builder, z, x: builder.add_node("Conv", x, z), z=kernel),
        )["Conv"]
        == 0
    )
    assert not is_modified(
        correlation.CorrelationToMatMulPass(),
        build_graph(lambda builder, z, x: builder.add_node("Conv", x, z, strides=[2, 2])),
    )


def test_parallel_towers_merge_but_successive_ones_do_not():
    def add_tower(builder, x):
        for _ in range(2):
            x = builder.add_node("Relu", add_conv(builder, add_conv(builder, x, 6, 1, 3, group=6, pads=[1] * 4), 6))
        return x

    parallel = build_graph(
        lambda builder, z, x: builder.add_node(
            "Sub", add_tower(builder, x), add_tower(builder, builder.add_node("Neg", x))
        )
    )
    assert apply_and_check(branches.MergeParallelTowersPass(), parallel)["Conv"] == 4
    assert not is_modified(
        branches.MergeParallelTowersPass(),
        build_graph(lambda builder, z, x: add_tower(builder, builder.add_node("Neg", add_tower(builder, x)))),
    )


def test_instance_norm_needs_no_plugin():
    model = build_graph(
        lambda builder, z, x: builder.add_node("InstanceNormalization", x, make_noise(6), make_noise(6), epsilon=1e-3)
    )
    assert apply_and_check(ReplaceInstanceNormPass(), model)["InstanceNormalization"] == 0


@pytest.mark.parametrize("align", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border"])
def test_sampling_becomes_gathers(align, padding):
    def add_nodes(builder, grid, x):
        return builder.add_node("GridSample", x, grid, align_corners=align, padding_mode=padding)

    assert (
        apply_and_check(GridSampleToGatherPass(), build_graph(add_nodes, z=(2, 7, 8, 2), x=(2, 3, 5, 6)))["GridSample"]
        == 0
    )


@pytest.mark.parametrize(("alpha", "beta", "fused"), [(1 / 6, 0.5, True), (0.2, 0.5, False), (1 / 6, 0.4, False)])
def test_openvino_fuses_only_pytorch_s_hard_sigmoid(alpha, beta, fused, tmp_path):
    model = build_graph(
        lambda builder, z, x: builder.add_node("HardSigmoid", add_conv(builder, x, 4), alpha=alpha, beta=beta)
    )
    ir.save(model, tmp_path / "graph.onnx")
    openvino_model = read_model(tmp_path / "graph.onnx")
    assert ("HSigmoid" in {op.get_type_name() for op in openvino_model.get_ops()}) == fused
    compiled = get_openvino_core().compile_model(openvino_model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    np.testing.assert_allclose(compiled(make_feeds(model))[0], run_graph(model), atol=1e-5)


def test_an_output_that_ignores_the_template_is_rejected():
    with pytest.raises(ExportError, match="does not depend on both crops"):
        split_template_search(build_graph(lambda builder, z, x: add_conv(builder, x, 2)))


@pytest.mark.parametrize(
    ("dilations", "pads"),
    [([1, 1], [0, 0, 0, 0]), ([1, 1], [1, 1, 1, 1]), ([2, 2], [2, 2, 2, 2]), ([4, 3], [3, 0, 1, 2])],
)
def test_wide_convolution_is_tiled(dilations, pads):
    graph_pass = winograd.ApplyWinogradPass(should_rewrite=lambda conv: True)

    def add_nodes(builder, z, x, **changes):
        return add_conv(builder, x, 5, kernel=3, dilations=dilations, pads=pads, **changes)

    op_counts = apply_and_check(graph_pass, build_graph(add_nodes))
    assert (op_counts["Conv"], op_counts["MatMul"]) == (0, 16)
    assert not is_modified(graph_pass, build_graph(lambda builder, z, x: add_nodes(builder, z, x, strides=[2, 2])))
    assert not is_modified(winograd.ApplyWinogradPass(), build_graph(add_nodes))


@pytest.mark.parametrize(("channel_count", "expected"), [(192, []), (256, [False]), (384, [False, True])])
def test_winograd_needs_wider_layers_with_vnni(channel_count, expected):
    model = build_graph(
        lambda builder, z, x: add_conv(builder, x, channel_count, channel_count, kernel=3), x=(1, channel_count, 80, 80)
    )
    (conv,) = find_constant_convs(model)
    assert [has_vnni for has_vnni in (False, True) if winograd.is_winograd_faster(conv, has_vnni)] == expected


def test_winograd_preserves_the_names_of_other_nodes():
    model = build_graph(
        lambda builder, z, x: add_conv(builder, add_conv(builder, add_conv(builder, x, 6, kernel=3), 6, kernel=3), 2)
    )
    first, second, pointwise = (node.name for node in find_nodes(model, "Conv"))
    apply_and_check(winograd.ApplyWinogradPass(should_rewrite=lambda conv: True), model)
    assert [node.name for node in find_nodes(model, "Conv")] == [pointwise]
    assert {get_node_scope(node) for node in find_nodes(model, "MatMul")} == {f"{first}/tiles", f"{second}/tiles"}


def test_nested_pointwise_merges_run_shape_inference_once(monkeypatch, caplog):
    def add_nodes(builder, z, x):
        inner = add_conv(builder, builder.add_node("Concat", add_conv(builder, x, 6), x, axis=1), 6, 12)
        return add_conv(builder, builder.add_node("Concat", inner, x, axis=1), 2, 12)

    canonicalize = Mock(wraps=canonicalize_graph)
    monkeypatch.setattr("siamedge.export.passes.base.canonicalize_graph", canonicalize)
    assert apply_and_check(linear.MergePointwiseConvsPass(), build_graph(add_nodes))["Conv"] == 1
    assert canonicalize.call_count == 1
    assert not caplog.records


def test_a_dynamic_shape_raises_export_error():
    model = build_graph(lambda builder, z, x: builder.add_node("Conv", x, z), x=(1, 6, "height", 11))
    with pytest.raises(ExportError, match="static shapes"):
        optimize_graph(model)
