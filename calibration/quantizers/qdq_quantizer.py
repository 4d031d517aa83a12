"""INT8 quantization with Q/DQ nodes, for ONNX Runtime and TensorRT, using ONNX Runtime's quantizer."""

import logging
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnx
import onnx_ir as ir
from onnxruntime import quantization

from siamedge.calibration.quantizers.base import Quantizer, find_quantizable_layers
from siamedge.calibration.quantizers.conditioning import compute_input_moments, equalize_channels, round_with_gptq
from siamedge.calibration.samples import CalibrationSample, iter_overflow_feeds
from siamedge.export.graph.builder import GraphBuilder, canonicalize_graph
from siamedge.export.graph.queries import (
    find_dependent_values,
    find_nodes,
    get_constant_input,
    get_input,
    get_producer,
    get_static_shape,
)
from siamedge.export.lowering.tensorrt.forms import save_forms
from siamedge.export.lowering.tensorrt.fp16_typing import round_scales_to_fp16
from siamedge.export.lowering.tensorrt.ranges import find_fp32_nodes
from siamedge.export.lowering.tensorrt.rewrites import lower_for_tensorrt
from siamedge.export.writer import BundleWriter, load_graph
from siamedge.runtime.bundle.manifest import GraphEntry, VariantKey
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.engines import CompiledGraph, Engine
from siamedge.runtime.engines.onnxruntime import OnnxRuntimeGraph

ACTIVATIONS = ("Relu", "Clip")


class SampleDataReader(quantization.CalibrationDataReader):
    """Feeds calibration samples to ONNX Runtime's quantizer."""

    def __init__(self, samples: list[CalibrationSample], crop_px: int) -> None:
        self._feeds = (sample.create_feed(crop_px) for sample in samples)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


@contextmanager
def _save_temporary_model(model: ir.Model) -> Iterator[Path]:
    """Yield a file that holds `model`, with the quantizer's root-logger warnings about preprocessing disabled."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as directory:
            ir.save(model, Path(directory) / "float.onnx")
            yield Path(directory) / "float.onnx"
    finally:
        logging.disable(previous_level)


def _find_quantize_node(value: ir.Value) -> ir.Node | None:
    dequantize = get_producer(value, "DequantizeLinear")
    return get_producer(dequantize.inputs[0], "QuantizeLinear") if dequantize else None


def _get_float_value(value: ir.Value) -> ir.Value:
    quantize = _find_quantize_node(value)
    return get_input(quantize) if quantize else value


def _round_weights(quantize: ir.Node, moment: np.ndarray) -> np.ndarray:
    weights, steps = (get_constant_input(quantize, index) for index in (0, 1))
    assert weights is not None and steps is not None
    return round_with_gptq(weights, steps, moment)


class QDQQuantizer(Quantizer):
    """Inserts Q/DQ pairs at every candidate tensor once, then keeps those that the target fuses."""

    settings: ClassVar[dict[str, Any]]
    extras: ClassVar[dict[str, Any]]
    is_simulated: ClassVar[bool]

    def __init__(self, bundle: Bundle, entry: GraphEntry, samples: list[CalibrationSample], engine: Engine) -> None:
        super().__init__(bundle, entry, samples, engine)
        model = load_graph(bundle, entry)
        equalize_channels(model, samples)
        moments = compute_input_moments(model, samples)
        model = self._prepare_model(bundle, model, samples)
        self.layers = find_quantizable_layers(model)
        self._biases = {node.name: get_constant_input(node, 2) for node in model.graph if node.name in self.layers}
        dynamic_values, head_values = (
            find_dependent_values(model.graph.inputs),
            find_dependent_values(model.graph.inputs[1:]),
        )
        residuals = [
            node
            for node in find_nodes(model, "Add")
            if node.outputs[0] not in head_values
            and all(
                value in dynamic_values and get_static_shape(value) == get_static_shape(node.outputs[0])
                for value in node.inputs
            )
        ]
        fusable_nodes = [*residuals, *find_nodes(model, "MaxPool", *ACTIVATIONS)]
        extras = {"AddQDQPairToWeight": True, "QDQKeepRemovableActivations": True, "CalibMovingAverage": True}
        with _save_temporary_model(model) as path:
            quantization.quantize_static(
                path,
                path.with_name("int8.onnx"),
                SampleDataReader(samples, entry.crop_px),
                op_types_to_quantize=["Conv", "ConvTranspose", "MatMul", "Gemm", "Add", "MaxPool", *ACTIVATIONS],
                nodes_to_quantize=[*self.layers, *(node.name for node in fusable_nodes)],
                per_channel=True,
                extra_options=extras | self.extras,
                **self.settings,
            )
            self._quantized = ir.from_proto(onnx.load(path.with_name("int8.onnx")))
        for domain in [domain for domain in self._quantized.opset_imports if domain]:
            del self._quantized.opset_imports[domain]
        self._adjust_scales(self._quantized)
        self._gptq_weights = {
            node.name: _round_weights(quantize, moments[node.name])
            for node in self._quantized.graph
            if node.name in moments and (quantize := _find_quantize_node(get_input(node, 1)))
        }

    def _prepare_model(self, bundle: Bundle, model: ir.Model, samples: list[CalibrationSample]) -> ir.Model:
        return model

    def _adjust_scales(self, model: ir.Model) -> None:
        """Fit the Q/DQ scales to the target's limits, before the weights are rounded to them."""

    def _needs_qdq(self, node: ir.Node, index: int, int8_names: Collection[str]) -> bool:
        """Return whether input `index` of the float `node` needs its Q/DQ pair for an adjacent INT8 layer to fuse."""
        raise NotImplementedError

    def build_model(self, int8_names: Collection[str]) -> ir.Model:
        """Return the ONNX model with the layers `int8_names` in INT8."""
        model = self._quantized.clone()
        model.graph.sort()
        for node in list(model.graph):
            if (
                node.name in int8_names
                and node.name in self._gptq_weights
                and (quantize := _find_quantize_node(get_input(node, 1)))
            ):
                quantize.replace_input_with(0, GraphBuilder(model, node).add_constant(self._gptq_weights[node.name]))
            if node.op_type in ("QuantizeLinear", "DequantizeLinear") or node.name in int8_names:
                continue
            for index, value in enumerate(node.inputs):
                if (
                    value is not None
                    and _get_float_value(value) is not value
                    and not self._needs_qdq(node, index, int8_names)
                ):
                    node.replace_input_with(index, _get_float_value(value))
            if (bias := self._biases.get(str(node.name))) is not None:
                node.replace_input_with(2, GraphBuilder(model, node).add_constant(bias))
        return canonicalize_graph(model)

    def compile_graph(self, int8_names: Collection[str], *, isolated: bool = False) -> CompiledGraph:
        proto = ir.to_proto(self.build_model(int8_names))
        return OnnxRuntimeGraph(proto.SerializeToString(), self.entry, fuse=not self.is_simulated)


class OnnxRuntimeQuantizer(QDQQuantizer):
    """Quantizes to unsigned activations and signed 8-bit weights.

    With these types ONNX Runtime fuses the same layers on Arm and on x86, and `open_session` makes x86 accumulate
    exactly, as Arm does. A verdict from either processor therefore applies to both.
    """

    settings: ClassVar = {"activation_type": quantization.QuantType.QUInt8}
    extras: ClassVar = {"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]}
    is_simulated = False

    def _needs_qdq(self, node: ir.Node, index: int, int8_names: Collection[str]) -> bool:
        """ONNX Runtime's integer convolution needs a quantized output, after the activation."""
        if node.op_type in ACTIVATIONS:
            return False
        source = _get_float_value(get_input(node, index)).producer()
        while source is not None and source.op_type in ("Add", "MaxPool", *ACTIVATIONS):
            source = _get_float_value(get_input(source)).producer()
        return source is not None and source.op_type == "Conv" and source.name in int8_names

    def build_model(self, int8_names: Collection[str]) -> ir.Model:
        """Return the model with integer weights, which are a quarter of the size to store and to load."""
        model = super().build_model(int8_names)
        for node in find_nodes(model, "QuantizeLinear"):
            weights, scales, zero_points = (get_constant_input(node, index) for index in range(3))
            if weights is not None and scales is not None and zero_points is not None:
                shape, limits = [1] * weights.ndim, np.iinfo(zero_points.dtype)
                if scales.ndim:
                    shape[node.attributes.get_int("axis", 1)] = -1
                integers = np.rint(weights / scales.reshape(shape)) + zero_points.reshape(shape)
                integers = integers.clip(limits.min, limits.max).astype(zero_points.dtype)
                node.outputs[0].replace_all_uses_with(GraphBuilder(model, node).add_constant(integers))
        return canonicalize_graph(model)

    def save_graphs(self, int8_names: Collection[str], writer: BundleWriter) -> list[GraphEntry]:
        entry = self.entry
        key = VariantKey(backend="onnxruntime", precision="int8", compressed=entry.compressed)
        fields = {"target": key.backend, "precision": "int8", "compressed": key.compressed, "counts": entry.counts}
        file_name = f"search-{entry.crop_px}-{key}.onnx"
        return [writer.add_graph(self.build_model(int8_names), file_name, f"weights-{key}.bin", **fields)]


class TensorRTQuantizer(QDQQuantizer):
    """Quantizes symmetrically, with float biases. ONNX Runtime simulates the result without fusion."""

    settings: ClassVar = {"activation_type": quantization.QuantType.QInt8}
    extras: ClassVar = {"ActivationSymmetric": True, "WeightSymmetric": True, "QuantizeBias": False}
    is_simulated = True

    def _prepare_model(self, bundle: Bundle, model: ir.Model, samples: list[CalibrationSample]) -> ir.Model:
        crop_px = self.entry.crop_px
        self._fp32_nodes = find_fp32_nodes(
            bundle, lower_for_tensorrt(model), crop_px, iter_overflow_feeds(samples, crop_px)
        )
        return model

    def _needs_qdq(self, node: ir.Node, index: int, int8_names: Collection[str]) -> bool:
        """TensorRT fuses an addition into the convolution of one input only if the other input is INT8."""
        if node.op_type != "Add":
            return False
        sources = [_get_float_value(get_input(node, side)).producer() for side in (0, 1)]
        fused_index = next(
            (side for side, source in enumerate(sources) if source is not None and source.name in int8_names), None
        )
        return fused_index is not None and index != fused_index

    def _adjust_scales(self, model: ir.Model) -> None:
        round_scales_to_fp16(model)

    def save_graphs(self, int8_names: Collection[str], writer: BundleWriter) -> list[GraphEntry]:
        model = self.build_model(int8_names)
        return save_forms(model, "int8", self._fp32_nodes, writer, compressed=self.entry.compressed)


def list_onnxruntime_quantizers(bundle: Bundle) -> list[type[Quantizer]]:
    """Return the quantizers to try for ONNX Runtime."""
    return [OnnxRuntimeQuantizer]


def list_tensorrt_quantizers(bundle: Bundle) -> list[type[Quantizer]]:
    """Return the quantizers to try for TensorRT."""
    return [TensorRTQuantizer]
