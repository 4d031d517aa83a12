"""Importing ONNX files as one unsplit graph.

The files are one graph of both crops, a backbone and a head, or a template graph and a graph of its outputs and the
search crop.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from siamedge.export.frontends.onnx_files import read_onnx_file
from siamedge.export.frontends.trace import IR_VERSION, OPSET, add_opencv_inputs, simplify_graph
from siamedge.export.graph.builder import GraphBuilder, canonicalize_graph
from siamedge.models.spec import ModelSpec, OutputKey, Shape, compute_map_shape, create_missing_spec_error
from siamedge.runtime.bundle.manifest import SEARCH_CROP, TEMPLATE_CROP
from siamedge.runtime.bundle.settings import DEFAULT_ONLINE_TEMPLATE_INTERVAL
from siamedge.runtime.engines import Arrays, CompiledGraph, Session
from siamedge.runtime.engines.onnxruntime import open_session
from siamedge.runtime.errors import CheckpointError, ExportError, InputError, summarize_error

DEFAULT_CROP_SIZES = {"template_px": 127, "search_px": 255}
CROP_SIZE_KEYS = ("template_px", "search_px", "template_px")
"""For the template, the search crop and the online template."""
# Input names decide the order only where the sizes do not.
TEMPLATE_NAME = re.compile(r"templ|exemplar|kernel|(?<![a-z])zf?(?![a-z])", re.IGNORECASE)
SEARCH_NAME = re.compile(r"search|instance|(?<![a-z])xf?(?![a-z])", re.IGNORECASE)


def _get_declared_dims(value: ir.Value) -> list[int | None]:
    """Return the dimensions that the file declares for `value`, with None for a dynamic one."""
    return [dim if isinstance(dim, int) and dim > 0 else None for dim in value.shape or ()]


def _is_crop(value: ir.Value) -> bool:
    dims = _get_declared_dims(value)
    return len(dims) == 4 and dims[1] == 3


def _describe_values(values: Sequence[ir.Value]) -> str:
    return ", ".join(f"{value.name} {value.shape}" for value in values)


def _sort_template_first(values: Sequence[ir.Value]) -> list[ir.Value]:
    """Return 4-D inputs with the template's first: by size if that is static, then by name, then in their order."""
    sizes = {value: _get_declared_dims(value)[2] or 0 for value in values}

    def get_sort_key(value: ir.Value) -> tuple[int, int, bool]:
        name_rank = bool(SEARCH_NAME.search(str(value.name))) - bool(TEMPLATE_NAME.search(str(value.name)))
        return sizes[value] if all(sizes.values()) else 0, name_rank, "online" in str(value.name).lower()

    return sorted(values, key=get_sort_key)


def _pair_features(outputs: Sequence[ir.Value], inputs: Sequence[ir.Value]) -> dict[ir.Value, int]:
    """Return the index in `outputs` for each of `inputs` that has one: by name, or else the first of its shape."""
    names = [value.name for value in outputs]
    indices = {value: names.index(value.name) for value in inputs if value.name in names}
    for value in inputs:
        for index, output in enumerate(outputs):
            is_free = value not in indices and index not in indices.values()
            if is_free and value.dtype == output.dtype and _fits_dims(value, _get_declared_dims(output)):
                indices[value] = index
    return indices


def _fits_dims(value: ir.Value, dims: Sequence[int | None]) -> bool:
    declared = _get_declared_dims(value)
    return len(declared) == len(dims) and all(a == b or None in (a, b) for a, b in zip(declared, dims, strict=True))


class OnnxNetwork:
    """The graph at `path`, followed by the graph at `head` if there is one.

    Raises:
        CheckpointError: If a file is not a valid float ONNX model, or the inputs are not those of a supported form.
    """

    def __init__(self, path: Path, head: Path | None) -> None:
        self._first, self._last = read_onnx_file(path) if head else None, read_onnx_file(head or path)
        inputs, first_inputs = list(self._last.graph.inputs), list((self._first or self._last).graph.inputs)
        are_crops = all(_fits_dims(value, (None, 3, None, None)) for value in first_inputs)
        if len(first_inputs) not in ((1,) if head else (2, 3)) or not are_crops:
            raise CheckpointError(
                f"{path} has the inputs {_describe_values(first_inputs)}, but needs {1 if head else 2} of shape "
                "(N, 3, H, W). Give one graph that takes both crops, or a backbone or a template graph with `head`."
            )
        self._template_features: dict[ir.Value, int] = {}
        self._search_features: dict[ir.Value, int] = {}
        self._crops: list[ir.Value] = []
        """The inputs of the template, the search crop and any online template. Empty for a backbone and a head."""
        if self._first is None:
            template_input, *online_inputs, search_input = _sort_template_first(inputs)
            self._crops = [template_input, search_input, *online_inputs]
            return
        features = list(self._first.graph.outputs)
        if crops := [value for value in inputs if _is_crop(value) and not any(map(_is_crop, features))]:
            self._crops = [first_inputs[0], crops[0]]
            inputs.remove(crops[0])
            self._template_features = _pair_features(features, inputs)
        elif len(inputs) == 2 and all(len(_get_declared_dims(value)) == 4 for value in inputs):
            template_input, search_input = _sort_template_first(inputs)
            self._template_features, self._search_features = {template_input: 0}, {search_input: 0}
        if len(self._template_features) + len(self._search_features) != len(inputs) or not inputs:
            raise CheckpointError(
                f"{head} has the inputs {_describe_values(self._last.graph.inputs)}, and {path} outputs "
                f"{_describe_values(features)}. `head` must take the template's and the search crop's feature maps, "
                "or those outputs and a search crop of shape (N, 3, H, W)."
            )

    @property
    def declared_crop_sizes(self) -> dict[str, int]:
        """The `template_px` and `search_px` that are static in the files."""
        sides = (_get_declared_dims(value)[2] for value in self._crops)
        return {name: side for name, side in zip(DEFAULT_CROP_SIZES, sides, strict=False) if side}

    @property
    def has_online_template(self) -> bool:
        return len(self._crops) == len(CROP_SIZE_KEYS)

    @property
    def default_settings(self) -> dict[str, int]:
        """The settings that the inputs determine, for a spec that omits them."""
        online_settings = {"online_template_interval": DEFAULT_ONLINE_TEMPLATE_INTERVAL}
        return self.declared_crop_sizes | (online_settings if self.has_online_template else {})

    def import_graph(self, spec: ModelSpec | None) -> tuple[ir.Model, dict[str, OutputKey], bytes]:
        """Join the files into one graph that takes both crops, with the preprocessing of `spec`.

        Returns:
            The simplified unsplit graph, the output key of each of the decoder's maps, and the serialized graph from
            before simplification, which is the reference for validation.

        Raises:
            ExportError: If the graphs do not run on the crop sizes.
            InputError: If `spec` is None, or contradicts the inputs or the outputs.
        """
        sizes = spec.tracking_settings.model_dump() if spec else DEFAULT_CROP_SIZES | self.declared_crop_sizes
        crop_sizes = {name: sizes[name] for name in DEFAULT_CROP_SIZES}
        if spec and spec.tracking_settings.has_online_template != self.has_online_template:
            raise InputError(
                f"The spec's online_template_interval contradicts the inputs "
                f"{_describe_values(self._last.graph.inputs)}. It is only for a graph that takes three crops."
            )
        for name, value in zip(CROP_SIZE_KEYS, self._crops, strict=False):
            if not _fits_dims(value, (None, 3, crop_sizes[name], crop_sizes[name])):
                raise InputError(
                    f"The spec has {name}={crop_sizes[name]}, but the graph's input is {_describe_values([value])}. "
                    f"Correct {name} in the spec, or with `settings`."
                )
        try:
            model, outputs, feature_inputs = self._join_graphs(spec, crop_sizes)
            shapes = _measure_shapes(model, [*outputs.values(), *feature_inputs.values()])
        except Exception as error:  # ONNX Runtime's errors share no base class.
            if spec is None:
                raise create_missing_spec_error(None, self.declared_crop_sizes) from error
            raise _create_size_error(error, crop_sizes) from error
        output_shapes = {key: shapes[value] for key, value in outputs.items()}
        mismatched = [value for value, source in feature_inputs.items() if not _fits_dims(value, shapes[source])]
        if spec is None:
            raise create_missing_spec_error(output_shapes, None if mismatched else crop_sizes)
        if mismatched:
            raise InputError(
                f"`head` takes {_describe_values(mismatched[:1])}, but crops of {crop_sizes} give features of shape "
                f"{shapes[feature_inputs[mismatched[0]]]}. Correct template_px and search_px in the spec."
            )
        matched = spec.match_outputs(output_shapes)
        for name, key in matched.items():
            _add_map_output(model, name, outputs[key], output_shapes[key])
        try:
            simplified = simplify_graph(canonicalize_graph(model).clone())
        except (RuntimeError, onnx.checker.ValidationError, ir.passes.PassError) as error:
            raise _create_size_error(error, crop_sizes) from error
        for variant in (model, simplified):
            add_opencv_inputs(variant, spec.input_spec.color)
        return simplified, matched, ir.to_proto(model).SerializeToString()

    def _join_graphs(
        self, spec: ModelSpec | None, crop_sizes: Mapping[str, int]
    ) -> tuple[ir.Model, dict[OutputKey, ir.Value], dict[ir.Value, ir.Value]]:
        """Return a graph without outputs, its value for each output of the last file, and for each feature input."""
        sides = [crop_sizes[name] for name in CROP_SIZE_KEYS[: len(self._crops) or 2]]
        inputs = [ir.val(f"pixels_{i}", ir.DataType.FLOAT, (1, 3, side, side)) for i, side in enumerate(sides)]
        graph = ir.Graph(inputs, [], nodes=[], opset_imports={"": OPSET}, name="joint")
        model = ir.Model(graph, ir_version=IR_VERSION)
        if scaling := spec and spec.input_spec.compute_gain_and_offset():
            builder = GraphBuilder(model, "input")
            inputs = [builder.add_node("Add", builder.add_node("Mul", v, scaling[0]), scaling[1]) for v in inputs]
        features: dict[ir.Value, ir.Value] = {}
        for role, crop, indices in zip("zx", inputs, (self._template_features, self._search_features), strict=False):
            if self._first and indices:
                outputs = _inline_graph(self._first, [crop], model, f"backbone.{role}.")
                features |= {value: outputs[index] for value, index in indices.items()}
        sources = dict(zip(self._crops, inputs, strict=False)) | features
        outputs = _inline_graph(self._last, [sources[value] for value in self._last.graph.inputs], model, "head.")
        return model, {str(old.name): new for old, new in zip(self._last.graph.outputs, outputs, strict=True)}, features


def _create_size_error(error: Exception, crop_sizes: Mapping[str, int]) -> ExportError:
    return ExportError(f"The graphs do not run on crops of {crop_sizes}: {summarize_error(error)}. Check the spec.")


def _inline_graph(source: ir.Model, inputs: Sequence[ir.Value], target: ir.Model, prefix: str) -> list[ir.Value]:
    """Copy the nodes of `source` into `target` without their shapes, connected to `inputs`, and return the outputs."""
    graph = source.graph.clone()
    outputs = list(graph.outputs)
    graph.outputs.clear()
    for old_input, new_input in zip(graph.inputs, inputs, strict=True):
        if _is_crop(old_input) and old_input.dtype != ir.DataType.FLOAT:
            new_input = GraphBuilder(target, "input").add_node("Cast", new_input, to=old_input.dtype)
        old_input.replace_all_uses_with(new_input)
        outputs = [new_input if value is old_input else value for value in outputs]
    for name in list(graph.initializers):
        value = graph.initializers.pop(name)
        value.name = f"{prefix}{name}"
        target.graph.register_initializer(value)
    nodes = list(graph)
    graph.remove(nodes)
    for value in (value for node in nodes for value in node.outputs if value.name):
        value.shape, value.name = None, f"{prefix}{value.name}"
    target.graph.extend(nodes)
    return outputs


def _measure_shapes(model: ir.Model, values: Sequence[ir.Value]) -> dict[ir.Value, Shape]:
    """Run `model` on gray crops, since shape inference fails where a graph computes its own shapes."""
    values = list(dict.fromkeys(values))
    model.graph.outputs.extend(values)
    session = open_session(ir.to_proto(canonicalize_graph(model)).SerializeToString())
    arrays = session.run(None, {item.name: np.full(item.shape, 128, np.float32) for item in session.get_inputs()})
    model.graph.outputs.clear()
    return {value: array.shape for value, array in zip(values, arrays, strict=True)}


def _add_map_output(model: ir.Model, name: str, value: ir.Value, shape: Shape) -> None:
    builder, map_shape = GraphBuilder(model, "output"), compute_map_shape(shape)
    assert map_shape is not None
    if map_shape != shape:
        value = builder.reshape(builder.transpose(builder.reshape(value, -1, map_shape[1]), 1, 0), *map_shape)
    if value.dtype not in (None, ir.DataType.FLOAT):
        value = builder.add_node("Cast", value, to=ir.DataType.FLOAT)
    value.name, value.type, value.shape = name, ir.TensorType(ir.DataType.FLOAT), ir.Shape(map_shape)
    model.graph.outputs.append(value)


class UnsplitGraph(CompiledGraph):
    """Presents an unsplit graph as a search graph. Without `serialized_model` it is the identity template graph."""

    def __init__(self, crop_px: int, serialized_model: bytes | None = None) -> None:
        self.crop_px, self.ort_session = crop_px, serialized_model and open_session(serialized_model)

    def create_session(self, count: int = 1) -> Session:
        return UnsplitSession(self)


class UnsplitSession(Session):
    """A session of an `UnsplitGraph`. The template features are the template crops themselves."""

    def __init__(self, graph: UnsplitGraph) -> None:
        self.crops, self._ort_session = np.zeros((1, graph.crop_px, graph.crop_px, 3), np.uint8), graph.ort_session
        self._template_features: Arrays = {}

    def bind_template_features(self, tensors: Arrays) -> None:
        self._template_features = dict(tensors)

    def run(self, count: int | None = None) -> Arrays:
        if not self._ort_session:
            return {TEMPLATE_CROP: self.crops, **self._template_features}
        feed = {SEARCH_CROP: self.crops, **self._template_features}
        maps = self._ort_session.run(None, {item.name: feed[item.name] for item in self._ort_session.get_inputs()})
        return {output.name: array for output, array in zip(self._ort_session.get_outputs(), maps, strict=True)}
