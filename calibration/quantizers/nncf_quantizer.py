"""INT8 quantization for OpenVINO with NNCF."""

import contextlib
import io
import logging
import re
import tempfile
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import nncf
import numpy as np
import onnx_ir as ir
import openvino as ov
from nncf.quantization.advanced_parameters import (
    AdvancedQuantizationParameters,
    AdvancedSmoothQuantParameters,
    OverflowFix,
)
from nncf.quantization.range_estimator import RangeEstimatorParametersSet
from openvino import _offline_transformations as offline
from openvino import opset13, passes

from siamedge.calibration.quantizers.base import Quantizer, find_quantizable_layers
from siamedge.calibration.quantizers.conditioning import compute_input_moments, equalize_channels, round_with_gptq
from siamedge.calibration.quantizers.linear_layers import convert_linear_layers
from siamedge.calibration.samples import GraphSample
from siamedge.export.graph.counts import count_operations
from siamedge.export.graph.queries import find_nodes
from siamedge.export.passes.convolution import find_constant_convs
from siamedge.export.passes.winograd import ApplyWinogradPass, is_winograd_faster
from siamedge.export.writer import BundleWriter, load_graph
from siamedge.runtime.bundle.manifest import GraphEntry
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.engines import CompiledGraph, Engine
from siamedge.runtime.engines.openvino import OpenVINOEngine, read_model, uses_vnni
from siamedge.runtime.engines.tiling import TILED

PRODUCTS = ("Convolution", "GroupConvolution", "ConvolutionBackpropData", "MatMul")
ALWAYS_FLOAT = ("MVN", "GridSample", "Exp", "Softmax", "AvgPool")
# A network is depthwise-separable if at least this fraction of its convolutions is depthwise.
MIN_DEPTHWISE_FRACTION = 0.2
# OpenVINO names a new operation by its type and a counter that is global to the process.
GENERATED_NAME = re.compile(r"[A-Z][A-Za-z]*_\d+")
# NNCF 3.5 warns of the old name, and needs Python 3.11.
IgnoredScope = getattr(nncf, "Scope", None) or nncf.IgnoredScope


def _get_layer_name(op: Any) -> str:
    """Return the ONNX name of `op`'s layer. OpenVINO gives that name to the bias addition."""
    return str(op.friendly_name).removesuffix("/WithoutBiases").partition(TILED)[0]


def _find_depthwise_layers(graph: ir.Model) -> set[str]:
    """Return the names of depthwise convolutions, which are slower in INT8 than in bf16 and lose more accuracy."""
    return {
        str(conv.node.name) for conv in find_constant_convs(graph) if conv.weights.shape[1] == 1 and not conv.is_dense
    }


def _convert_to_openvino(graph: ir.Model, path: Path) -> Any:
    ir.save(graph, path, external_data="weights.bin")
    model, manager = read_model(path), passes.Manager()
    manager.register_pass(passes.ConstantFolding())
    manager.run_passes(model)  # NNCF corrects only biases that are plain constants.
    return model


def _list_consumers(op: Any) -> list[Any]:
    return [target.get_node() for output in op.outputs() for target in output.get_target_inputs()]


def _round_weights(quantizer: Any, moment: np.ndarray) -> np.ndarray:
    weights, low, high = (value.get_node().data for value in quantizer.input_values()[:3])
    return round_with_gptq(weights, (high - low) / (quantizer.get_levels() - 1), moment)


class NNCFQuantizer(Quantizer):
    """NNCF's symmetric quantization, with channel equalization and GPTQ rounding in the first layers."""

    engine: OpenVINOEngine
    uses_smooth_quant = False
    clips_outliers = True
    """Whether a range is the mean of the samples' ranges, rather than their union."""

    def __init__(
        self,
        bundle: Bundle,
        entry: GraphEntry,
        samples: Sequence[GraphSample],
        engine: Engine,
        allow_vnni: bool = True,
    ) -> None:
        super().__init__(bundle, entry, samples, engine)
        self._bundle, self._samples = bundle, samples
        graph = load_graph(bundle, entry)
        depthwise = _find_depthwise_layers(graph)
        quantizable = {name: macs for name, macs in find_quantizable_layers(graph).items() if name not in depthwise}
        if not self.uses_smooth_quant:
            equalize_channels(graph, samples)
        has_vnni = allow_vnni and uses_vnni()
        ApplyWinogradPass(partial(is_winograd_faster, has_vnni=has_vnni))(graph)
        moments = {} if self.uses_smooth_quant else compute_input_moments(graph, samples)
        self._counts = count_operations(graph)
        product_names = {
            str(node.name) for node in find_nodes(graph, "MatMul") if str(node.name).partition(TILED)[0] in quantizable
        }
        self._prefers_vnni = has_vnni and bool(product_names)
        if not self._prefers_vnni:
            convert_linear_layers(graph, product_names)
        self._temporary_directory = tempfile.TemporaryDirectory()  # OpenVINO memory-maps the weights file.
        model = _convert_to_openvino(graph, Path(self._temporary_directory.name) / entry.file)
        del graph
        converted_names = {_get_layer_name(op) for op in model.get_ops() if op.get_type_name() in PRODUCTS}
        self.layers = {name: macs for name, macs in quantizable.items() if name in converted_names}
        self._biases = {
            op.friendly_name: (_get_layer_name(layer), bias.data.copy())
            for op in model.get_ops()
            if op.get_type_name() == "Add"
            for layer, bias in [[value.get_node() for value in op.input_values()]]
            if layer.get_type_name() in PRODUCTS and bias.get_type_name() == "Constant"
        }
        self._quantized = self._quantize_model(model, samples)
        self._gptq_weights = {
            _get_layer_name(op): _round_weights(op.input_value(1).get_node(), moments[_get_layer_name(op)])
            for op in self._quantized.get_ops()
            if op.get_type_name() == "Convolution" and _get_layer_name(op) in moments
            if op.input_value(1).get_node().get_type_name() == "FakeQuantize"
        }

    def create_fallback(self) -> Quantizer | None:
        arguments = (self._bundle, self.entry, self._samples, self.engine)
        return type(self)(*arguments, allow_vnni=False) if self._prefers_vnni else None

    def _quantize_model(self, model: Any, samples: Sequence[GraphSample]) -> Any:
        nncf.nncf_logger.setLevel(logging.ERROR)
        is_smoothed = self.uses_smooth_quant
        advanced = AdvancedQuantizationParameters(
            # 7-bit weights: with 8, INT8 sums saturate on processors that lack VNNI.
            overflow_fix=OverflowFix.ENABLE,
            smooth_quant_alphas=AdvancedSmoothQuantParameters(convolution=0.7, matmul=-1),
            activations_range_estimator_params=None if self.clips_outliers else RangeEstimatorParametersSet.MINMAX,
            backend_params={"compress_weights": False},
        )
        with contextlib.redirect_stdout(io.StringIO()):
            return nncf.quantize(
                model,
                nncf.Dataset(samples, lambda sample: sample.create_feed(self.entry.crop_px)),
                subset_size=len(samples),
                ignored_scope=IgnoredScope(names=self._list_float_ops(model), validate=False),
                advanced_parameters=advanced,
                preset=nncf.QuantizationPreset.MIXED if is_smoothed else nncf.QuantizationPreset.PERFORMANCE,
                model_type=nncf.ModelType.TRANSFORMER if is_smoothed else None,  # Enables SmoothQuant.
            )

    def _list_float_ops(self, model: Any) -> list[str]:
        """Return the ops that NNCF must ignore. Backbone ops between layers are quantized too, so that they fuse."""
        crop_name = self.entry.crop_name
        head_names = {
            parameter.friendly_name for parameter in model.get_parameters() if parameter.friendly_name != crop_name
        }
        names = []
        for op in model.get_ordered_ops():
            op_type = op.get_type_name()
            if any(value.get_node().friendly_name in head_names for value in op.input_values()):
                head_names.add(op.friendly_name)
            is_float = op_type in PRODUCTS or op_type in ALWAYS_FLOAT or op.friendly_name in head_names
            is_winograd_transform = TILED in op.friendly_name and op_type in ("Add", "Subtract", "Concat")
            if is_winograd_transform or (
                is_float and _get_layer_name(op) not in self.layers and op_type not in ("Parameter", "Result")
            ):
                names.append(op.friendly_name)
        return names

    def _build_model(self, int8_names: Collection[str]) -> Any:
        """Bypass each FakeQuantize that feeds a float layer, and undo bias correction in float and GPTQ layers."""
        model, corrected = self._quantized.clone(), set(int8_names) - self._gptq_weights.keys()
        ops = model.get_ordered_ops()
        topological_index = {op.friendly_name: index for index, op in enumerate(ops)}
        next_layer: dict[str, Any] = {}
        for op in reversed(ops):
            downstream = [
                layer for consumer in _list_consumers(op) if (layer := next_layer[consumer.friendly_name]) is not None
            ]
            is_layer = op.get_type_name() in PRODUCTS and _get_layer_name(op) in self.layers
            next_layer[op.friendly_name] = (
                op
                if is_layer
                else min(downstream, key=lambda layer: topological_index[layer.friendly_name], default=None)
            )
        for op in ops:
            if op.get_type_name() == "FakeQuantize":
                for target in op.output(0).get_target_inputs():
                    layer = next_layer[target.get_node().friendly_name]
                    if layer is None or _get_layer_name(layer) not in int8_names:
                        target.replace_source_output(op.input_value(0))
            elif (
                op.get_type_name() == "Convolution"
                and (name := _get_layer_name(op)) in int8_names
                and name in self._gptq_weights
            ):
                quantizer = op.input_value(1).get_node()
                quantizer.input(0).replace_source_output(opset13.constant(self._gptq_weights[name]).output(0))
            elif (original := self._biases.get(op.friendly_name)) and original[0] not in corrected:
                op.input(1).replace_source_output(opset13.constant(original[1]).output(0))
        model = model.clone()
        offline.compress_quantize_weights_transformation(model)
        return model

    def compile_graph(self, int8_names: Collection[str], *, isolated: bool = False) -> CompiledGraph:
        return self.engine.compile(self._build_model(int8_names), self.entry, "fp32" if isolated else "int8")

    def save_graphs(self, int8_names: Collection[str], writer: BundleWriter) -> list[GraphEntry]:
        stem = f"{self.entry.role}-{self.entry.crop_px}-openvino{'-compressed' * self.entry.compressed}-int8"
        stem += "-vnni" * self._prefers_vnni
        model = self._build_model(int8_names)
        for index, op in enumerate(model.get_ordered_ops()):  # Makes the saved file reproducible.
            if GENERATED_NAME.search(op.friendly_name) and _get_layer_name(op) not in self.layers:
                op.friendly_name = f"{op.get_type_name()}.{index}"
        model.set_rt_info("", ["nncf", "quantization", "ignored_scope"])  # Can contain generated names.
        ov.save_model(model, writer.directory / f"{stem}.xml", compress_to_fp16=False)
        changes = {"target": "openvino", "precision": "int8", "file": f"{stem}.xml", "weights": (f"{stem}.bin",)}
        return [self.entry.model_copy(update=changes | {"counts": self._counts, "prefers_vnni": self._prefers_vnni})]


class SmoothQuantNNCFQuantizer(NNCFQuantizer):
    """NNCF's quantization with SmoothQuant and asymmetric activations."""

    uses_smooth_quant = True
    clips_outliers = False  # Every channel spans the range, so a narrower range would clip all of them.


def list_quantizers(bundle: Bundle) -> list[type[Quantizer]]:
    """Return the quantizers to try. In a depthwise-separable network, the symmetric one only adds conversions."""
    graph = load_graph(bundle, bundle.get_fp32_graph_entry("search"))
    is_separable = len(_find_depthwise_layers(graph)) >= MIN_DEPTHWISE_FRACTION * len(find_constant_convs(graph))
    return [SmoothQuantNNCFQuantizer] if is_separable else [NNCFQuantizer, SmoothQuantNNCFQuantizer]
