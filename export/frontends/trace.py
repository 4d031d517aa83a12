"""Tracing a PyTorch network to one simplified ONNX graph that takes both crops."""

import ast
import io
import logging
import re
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

import onnx_ir as ir
import onnxsim
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from siamedge.export.graph.builder import GraphBuilder, canonicalize_graph, make_int64_array
from siamedge.export.graph.queries import get_static_shape
from siamedge.export.split import INITIAL_PREFIX
from siamedge.models.adapter.errors import list_causes, locate_error, locate_untranslated_operator
from siamedge.models.base import Maps, SiameseNetwork
from siamedge.runtime.bundle.manifest import ONLINE_TEMPLATE_CROP, SEARCH_CROP, STATE_PREFIX, TEMPLATE_CROP
from siamedge.runtime.errors import ExportError, SiamEdgeError

# The oldest opset of PyTorch's exporter. TensorRT misreads the GridSample of opset 20 and later.
OPSET = 18
# The newest IR version that TensorRT 8.6 reads.
IR_VERSION = 8


class _UnsplitNetwork(nn.Module):
    """Takes a network's online template and state after the two crops, and also returns its initial state."""

    def __init__(self, network: SiameseNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, z: Tensor, x: Tensor, *inputs: Tensor) -> Maps:
        online_z, *state = inputs if self.network.has_online_template else (z, *inputs)
        features = list(self.network.encode_templates(z, online_z))
        feature_count = len(features) - len(state)
        outputs = self.network.search([*features[:feature_count], *state], x)
        initial_state = enumerate(features[feature_count:])
        return outputs | {f"{INITIAL_PREFIX}{STATE_PREFIX}{index}": value.clone() for index, value in initial_state}


@torch.no_grad()
def trace_network(network: SiameseNetwork, template_px: int, search_px: int) -> ir.Model:
    """Return `network` as a canonical graph that takes its crops as uint8 (1, H, W, BGR), and then its state.

    Raises:
        ExportError: If PyTorch cannot export the network.
    """
    inputs = [torch.zeros(1, 3, side, side) for side in (template_px, search_px)]
    if network.has_online_template:
        inputs.append(inputs[0].clone())
    crop_count = len(inputs)
    if network.state_count:
        inputs += [tensor.clone() for tensor in network.template(inputs[0])[-network.state_count :]]
    traced = _UnsplitNetwork(network) if inputs[2:] else network
    output_names = list(traced(*inputs))
    try:
        # A failed trace prints the whole partial graph.
        with suppress_exporter_warnings(), redirect_stderr(io.StringIO()):
            program = torch.onnx.export(
                traced,
                tuple(inputs),
                dynamo=True,
                opset_version=OPSET,
                output_names=output_names,
                verbose=False,
                optimize=True,
            )
    except torch.onnx.OnnxExporterError as error:
        location = locate_error(error) or locate_untranslated_operator(error, lambda: traced(*inputs))
        raise ExportError(
            f"PyTorch cannot export this network to ONNX: {_summarize_cause(error)}.{location}"
        ) from error
    assert program is not None
    model = program.model
    for index, value in enumerate(model.graph.inputs[crop_count:]):
        value.name = f"{STATE_PREFIX}{index}"
    for node in model.graph:
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        scope = re.sub(r"^(network\.)?wrapped", "", "".join(scopes[-2:-1]))
        node.name = f"{scope.strip('.') or 'model'}/{node.op_type}"
    return add_opencv_inputs(simplify_graph(model), network.color)


def _summarize_cause(error: BaseException) -> str:
    causes = list_causes(error)
    cause = next((cause for cause in causes if isinstance(cause, SiamEdgeError)), causes[-1])
    if isinstance(cause, GuardOnDataDependentSymNode):
        return "its Python code depends on the values of a tensor. Use tensor operations, such as torch.where"
    return textwrap.shorten(str(cause).strip().partition("\n")[0], 300).rstrip(".") or type(cause).__name__


def simplify_graph(model: ir.Model) -> ir.Model:
    """Return `model` with constants and normalizations folded, and without stack traces, which contain local paths."""
    passes.ClearMetadataAndDocStringPass()(model)
    # Gemm needs Reshape nodes around it, which prevent engines from fusing the next activation.
    proto, _ = onnxsim.simplify(
        ir.to_proto(canonicalize_graph(model)), skipped_optimizers=["fuse_matmul_add_bias_into_gemm_batched"]
    )
    simplified = ir.from_proto(proto)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(simplified)
    passes.RemoveInitializersFromInputsPass()(simplified)
    for node in simplified.graph:
        # A fused node has no name of its own, but its output keeps one.
        node.name = node.name if "/" in (node.name or "") else node.outputs[0].name
    for value in (*simplified.graph.inputs, *simplified.graph.outputs, *simplified.graph.initializers.values()):
        value.metadata_props.clear()
    simplified.ir_version = IR_VERSION
    return canonicalize_graph(simplified)


def add_opencv_inputs(model: ir.Model, color: str) -> ir.Model:
    """Replace the float (1, 3, H, W) template, search and any online template inputs by uint8 ones as OpenCV's."""
    has_online_template = any(not str(value.name).startswith(STATE_PREFIX) for value in model.graph.inputs[2:])
    for index, name in enumerate((TEMPLATE_CROP, SEARCH_CROP, ONLINE_TEMPLATE_CROP)[: 2 + has_online_template]):
        float_input = model.graph.inputs[index]
        crop = ir.val(name, ir.DataType.UINT8, (1, *get_static_shape(float_input)[2:], 3))
        builder = GraphBuilder(model, "input")
        pixels = builder.transpose(builder.add_node("Cast", crop, to=ir.DataType.FLOAT), 0, 3, 1, 2)
        float_input.replace_all_uses_with(
            builder.add_node("Gather", pixels, make_int64_array(2, 1, 0), axis=1) if color == "rgb" else pixels
        )
        model.graph.inputs[index] = crop
    return canonicalize_graph(model)


@contextmanager
def suppress_exporter_warnings() -> Iterator[None]:
    """Suppress the PyTorch exporter's warnings about its internals and about torchvision being absent."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous_level)
