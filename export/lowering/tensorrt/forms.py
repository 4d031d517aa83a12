"""Writing the forms of a lowered graph: for precision flags or strongly typed, with GridSample or with Gather."""

from collections.abc import Collection

import onnx
import onnx_ir as ir

from siamedge.export.graph.builder import GraphBuilder, canonicalize_graph, make_int64_array
from siamedge.export.graph.counts import count_operations
from siamedge.export.graph.queries import (
    get_attribute,
    get_constant_input,
    get_node_scope,
    get_static_shape,
)
from siamedge.export.lowering.tensorrt.fp16_typing import convert_to_typed_fp16
from siamedge.export.lowering.tensorrt.rewrites import SAMPLING_SCOPE, GridSampleToGatherPass
from siamedge.export.writer import BundleWriter
from siamedge.runtime.bundle.manifest import ONLINE_TEMPLATE_CROP, SEARCH_CROP, TEMPLATE_CROP, GraphEntry, Precision
from siamedge.runtime.errors import ExportError

FLAGS_OPSET = 17
CROPS = (TEMPLATE_CROP, ONLINE_TEMPLATE_CROP, SEARCH_CROP)


def convert_to_flags_opset(model: ir.Model) -> ir.Model:
    """Convert `model` in place to opset 17, the newest that TensorRT 8.6 documents, and return it.

    ONNX's version converter cannot convert Split to that opset.

    Raises:
        ExportError: If an operator or attribute does not exist in opset 17.
    """
    for node in list(model.graph):
        if node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
            node.attributes.pop("noop_with_empty_axes", None)
            if (axes := get_constant_input(node, 1)) is not None:
                node.attributes.add(ir.AttrInt64s("axes", axes.ravel().tolist()))
            node.resize_inputs(1)
        elif node.op_type == "Split" and "num_outputs" in node.attributes:
            del node.attributes["num_outputs"]
            sizes = make_int64_array(
                *(get_static_shape(value)[get_attribute(node, "axis", 0)] for value in node.outputs)
            )
            node.resize_inputs(2)
            node.replace_input_with(1, GraphBuilder(model, node).add_constant(sizes))
        elif node.op_type == "Resize":
            for name, default in (("antialias", 0), ("keep_aspect_ratio_policy", "stretch")):
                if get_attribute(node, name) == default:
                    del node.attributes[name]
        if (
            not onnx.defs.has(node.op_type, FLAGS_OPSET)
            or node.attributes.keys() - onnx.defs.get_schema(node.op_type, FLAGS_OPSET).attributes.keys()
        ):
            raise ExportError(
                f"TensorRT 8.6 cannot run this form of {node.op_type} in {get_node_scope(node)}. Replace it."
            )
    model.opset_imports[""] = FLAGS_OPSET
    return canonicalize_graph(model)


def narrow_interface_types(model: ir.Model) -> ir.Model:
    """Change integer inputs and outputs other than the crops to int32 in place, and return `model`.

    TensorRT 8.6 binds an int64 tensor as int32, so its buffer would be misread, and it has no int8 or int16 tensors.
    """
    builder, int32 = GraphBuilder(model, "interface"), ir.DataType.INT32

    def needs_cast(value: ir.Value) -> bool:
        return bool(value.dtype and value.dtype.is_integer() and value.dtype != int32 and value.name not in CROPS)

    for index, value in enumerate(model.graph.outputs):
        if needs_cast(value):
            model.graph.outputs[index] = narrowed = builder.add_node("Cast", value, to=int32)
            narrowed.name, value.name = value.name, f"{value.name}_wide"
            narrowed.type, narrowed.shape = ir.TensorType(int32), value.shape
    for index, value in enumerate(model.graph.inputs):
        if needs_cast(value):
            model.graph.inputs[index] = narrowed = ir.val(value.name, int32, value.shape)
            value.replace_all_uses_with(builder.add_node("Cast", narrowed, to=value.dtype))
    return canonicalize_graph(model)


def save_forms(
    model: ir.Model,
    precision: Precision,
    fp32_names: Collection[str],
    writer: BundleWriter,
    *,
    compressed: bool = False,
) -> list[GraphEntry]:
    """Write every form of a lowered graph.

    Args:
        model: The result of `lower_for_tensorrt`. It is not modified.
        precision: The precision of the engines. "fp16" also gives an FP32 entry, which shares a file with it.
        fp32_names: The names of the nodes that must stay in FP32.
        writer: The bundle to write into.
        compressed: Whether `model` is a compressed search graph.

    Returns:
        The entries for precision flags and, unless `precision` is "fp32", for strong typing. A graph with GridSample
        has each of them twice, the second time with Gather nodes instead.

    Raises:
        ExportError: If the graph cannot be converted to opset 17.
    """
    role = "template" if model.graph.inputs[0].name == TEMPLATE_CROP else "search"
    suffix = "tensorrt" + "-compressed" * compressed
    stem = f"{role}-{get_static_shape(model.graph.inputs[0])[1]}-{suffix}"
    weights_file, counts = f"weights-{suffix}{'-int8' * (precision == 'int8')}.bin", count_operations(model)
    model, entries = narrow_interface_types(model.clone()), []
    for gathers in (False, True):
        if gathers and not GridSampleToGatherPass()(model).modified:
            break
        pinned_names = tuple(
            str(node.name)
            for node in model.graph
            if node.name in fp32_names or get_node_scope(node).endswith(SAMPLING_SCOPE)
        )
        fields = {"target": "tensorrt", "compressed": compressed, "gathers": gathers, "counts": counts}
        name = f"{stem}-{precision}{'-gathers' if gathers else ''}"
        flags_entry = writer.add_graph(convert_to_flags_opset(model.clone()), f"{name}.onnx", weights_file, **fields)
        if precision != "int8":
            entries.append(flags_entry)
        if precision != "fp32":
            entries.append(flags_entry.model_copy(update={"precision": precision, "fp32_layers": pinned_names}))
            typed = convert_to_typed_fp16(model.clone(), pinned_names)
            entries.append(
                writer.add_graph(typed, f"{name}-typed.onnx", weights_file, precision=precision, typed=True, **fields)
            )
    return entries
