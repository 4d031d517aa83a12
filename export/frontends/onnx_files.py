"""Reading an ONNX file as a float32 graph in export's opset."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir
from onnx_ir.passes import common as passes

from siamedge.export.frontends.trace import OPSET
from siamedge.models.unpickling import check_model_file
from siamedge.runtime.errors import CheckpointError, summarize_error

QUANTIZED_OP_TYPE = re.compile(r"Quantize|^QLinear|^Q(Gemm|Attention)$|Integer|NBits")
CONVERTED_DTYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)


def read_onnx_file(path: Path) -> ir.Model:
    """Return the graph at `path` in `OPSET`, with its functions inlined and every float tensor in float32.

    Raises:
        CheckpointError: If the file is not a valid ONNX model, is quantized, or has operators outside the standard.
    """
    check_model_file(path)
    try:
        proto = onnx.load(path)
        onnx.checker.check_model(proto)
        proto = onnx.inliner.inline_local_functions(proto) if proto.functions else proto
        _check_operators(proto, path)
        model = ir.from_proto(onnx.version_converter.convert_version(_expand_newer_operators(proto), OPSET))
    except CheckpointError:
        raise
    except Exception as error:  # Protobuf, the checker and the converter share no base class.
        raise CheckpointError(
            f"{path} is not an ONNX model that converts to opset {OPSET}: {summarize_error(error)}."
        ) from error
    passes.RemoveInitializersFromInputsPass()(model)
    _convert_to_float32(model)
    for node in model.graph:
        node.name = f"{(node.name or '').strip('/').rpartition('/')[0].replace('/', '.') or path.stem}/{node.op_type}"
    return model


def _check_operators(proto: onnx.ModelProto, path: Path) -> None:
    if quantized := [node.op_type for node in proto.graph.node if QUANTIZED_OP_TYPE.search(node.op_type)]:
        raise CheckpointError(
            f"{path} is already quantized: it has {quantized[0]} nodes. Export the FP32 or FP16 file that it was made "
            "from, since calibration quantizes for each backend and measures the result against FP32."
        )
    if custom := [f"{node.domain}.{node.op_type}" for node in proto.graph.node if node.domain not in ("", "ai.onnx")]:
        raise CheckpointError(
            f"{path} has the operator {custom[0]}, which is not standard ONNX. "
            "Export the file from before it was optimized for one engine."
        )


def _expand_newer_operators(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Replace operators that `OPSET` lacks, such as the Gelu of PyTorch's default opset, by their definitions."""
    newer = sorted({("", node.op_type) for node in proto.graph.node if not onnx.defs.has(node.op_type, OPSET)})
    if not any(onnx.defs.has(op_type) for _, op_type in newer):
        return proto
    typed = onnx.shape_inference.infer_shapes(proto)  # A definition depends on the types of its inputs.
    return onnx.inliner.inline_selected_functions(typed, newer, inline_schema_functions=True)


def _convert_to_float32(model: ir.Model) -> None:
    def convert_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)

    for graph in model.graphs():
        for value in (*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)):
            if value.const_value is not None and value.const_value.dtype in CONVERTED_DTYPES:
                value.const_value = convert_tensor(value.const_value)
            if value.dtype in CONVERTED_DTYPES:
                value.type = ir.TensorType(ir.DataType.FLOAT)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in CONVERTED_DTYPES:
                    node.attributes.add(ir.AttrTensor(name, convert_tensor(attribute.value)))
                elif name in ("to", "dtype") and attribute.value in CONVERTED_DTYPES:
                    node.attributes.add(ir.AttrInt64(name, ir.DataType.FLOAT))
