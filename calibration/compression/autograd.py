"""Running an ONNX graph with PyTorch's operators, to get the gradient of its outputs at every layer."""

from collections.abc import Callable, Collection
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx.reference import ReferenceEvaluator
from torch.nn import functional

from siamedge.export.graph.queries import get_attribute, get_constant_array, get_static_shape
from siamedge.runtime.engines import Arrays

Tensor = torch.Tensor
Operator = Callable[..., Any]


def _pad_spatially(node: ir.Node, x: Tensor, value: float) -> Tensor:
    top, left, bottom, right = get_attribute(node, "pads", [0] * 4)
    return functional.pad(x, (left, right, top, bottom), value=value) if top or left or bottom or right else x


def _convolve(node: ir.Node, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    strides, dilations, groups = (get_attribute(node, name, 1) for name in ("strides", "dilations", "group"))
    return functional.conv2d(_pad_spatially(node, x, 0), weights, bias, strides, 0, dilations, groups)


def _pool_maximum(node: ir.Node, x: Tensor) -> Tensor:
    strides, dilations = (get_attribute(node, name, 1) for name in ("strides", "dilations"))
    size, ceil_mode = get_attribute(node, "kernel_shape"), bool(get_attribute(node, "ceil_mode"))
    return functional.max_pool2d(_pad_spatially(node, x, -np.inf), size, strides, 0, dilations, ceil_mode)


def _pool_average(node: ir.Node, x: Tensor) -> Tensor:
    size, strides = get_attribute(node, "kernel_shape"), get_attribute(node, "strides", 1)
    flags = (bool(get_attribute(node, name)) for name in ("ceil_mode", "count_include_pad"))
    return functional.avg_pool2d(x, size, strides, get_attribute(node, "pads", [0] * 4)[:2], *flags)


def _multiply_general(node: ir.Node, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    product = (a.T if get_attribute(node, "transA") else a) @ (b.T if get_attribute(node, "transB") else b)
    return get_attribute(node, "alpha", 1.0) * product + (
        0 if bias is None else get_attribute(node, "beta", 1.0) * bias
    )


def _gather(node: ir.Node, x: Tensor, indices: Tensor) -> Tensor:
    return x[(slice(None),) * (get_attribute(node, "axis", 0) % x.ndim) + (indices.long(),)]


def _slice(_: ir.Node, x: Tensor, starts: Tensor, stops: Tensor, axes: Any = None, steps: Any = None) -> Tensor:
    for index, (start, stop) in enumerate(zip(starts.tolist(), stops.tolist(), strict=True)):
        axis, step = index if axes is None else int(axes[index]), 1 if steps is None else int(steps[index])
        x = x.index_select(axis, torch.tensor(range(x.shape[axis])[start:stop:step], dtype=torch.long))
    return x


def _pad(node: ir.Node, x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None) -> Tensor:
    mode = get_attribute(node, "mode", "constant")
    for axis, widths in zip(
        range(x.ndim) if axes is None else axes.tolist(), pads.reshape(2, -1).T.tolist(), strict=True
    ):
        if any(widths) and mode == "constant":
            x = functional.pad(x.movedim(axis, -1), widths, value=0 if value is None else float(value)).movedim(
                -1, axis
            )
        elif any(widths):
            x = x.index_select(axis, torch.from_numpy(np.pad(np.arange(x.shape[axis]), widths, mode)))
    return x


def _resize(node: ir.Node, x: Tensor, *_: Tensor | None) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(get_attribute(node, "mode"), "nearest")
    aligned = get_attribute(node, "coordinate_transformation_mode") == "align_corners" or None
    return functional.interpolate(x, get_static_shape(node.outputs[0])[2:], mode=mode, align_corners=aligned)


def _sample_grid(node: ir.Node, x: Tensor, grid: Tensor) -> Tensor:
    mode, padding = get_attribute(node, "mode", "bilinear"), get_attribute(node, "padding_mode", "zeros")
    return functional.grid_sample(x, grid, mode, padding, bool(get_attribute(node, "align_corners")))


def _normalize_layer(node: ir.Node, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    shape, epsilon = x.shape[get_attribute(node, "axis", -1) :], get_attribute(node, "epsilon", 1e-5)
    return functional.layer_norm(x, shape, eps=epsilon) * scale + (0 if bias is None else bias)


def _create_reduction(function: Callable[..., Tensor]) -> Operator:
    def reduce_axes(node: ir.Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
        dims = get_attribute(node, "axes", list(range(x.ndim))) if axes is None else axes.tolist()
        return function(x, dims, keepdim=bool(get_attribute(node, "keepdims", 1)))

    return reduce_axes


def _ignore_attributes(function: Callable[..., Tensor]) -> Operator:
    return lambda _, *inputs: function(*inputs)


def _compute_hard_sigmoid(node: ir.Node, x: Tensor) -> Tensor:
    return (x * get_attribute(node, "alpha", 0.2) + get_attribute(node, "beta", 0.5)).clamp(0, 1)


_TORCH_FUNCTIONS = ("Add", "Sub", "Mul", "Pow", "Sqrt", "Exp", "Log", "Erf", "Tanh", "Sigmoid", "Relu", "Abs", "Neg")
OPERATORS: dict[str, Operator] = {
    **{
        name: _ignore_attributes(getattr(torch, name.lower()))
        for name in (*_TORCH_FUNCTIONS, "MatMul", "Reciprocal", "Where", "Sin", "Cos")
    },
    **dict.fromkeys(
        ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"),
        lambda node, x, *_: x.reshape(get_static_shape(node.outputs[0])),
    ),
    "AveragePool": _pool_average,
    "BatchNormalization": lambda node, x, scale, bias, mean, variance: functional.batch_norm(
        x, mean, variance, scale, bias, eps=get_attribute(node, "epsilon", 1e-5)
    ),
    "Cast": lambda node, x: x.to(getattr(torch, node.outputs[0].dtype.numpy().name)),
    "Clip": lambda _, x, low=None, high=None: functional.hardtanh(
        x, -np.inf if low is None else float(low), np.inf if high is None else float(high)
    ),
    "Concat": lambda node, *inputs: torch.cat(inputs, get_attribute(node, "axis")),
    "Conv": _convolve,
    "Div": lambda _, a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Einsum": lambda node, *inputs: torch.einsum(get_attribute(node, "equation"), *inputs),
    "Expand": lambda node, x, _: x.expand(get_static_shape(node.outputs[0])),
    "Gather": _gather,
    "GatherElements": lambda node, x, indices: x.take_along_dim(indices.long(), get_attribute(node, "axis", 0)),
    "Gemm": _multiply_general,
    "GlobalAveragePool": lambda _, x: x.mean((2, 3), keepdim=True),
    "GridSample": _sample_grid,
    "HardSigmoid": _compute_hard_sigmoid,
    "HardSwish": _ignore_attributes(functional.hardswish),
    "InstanceNormalization": lambda node, x, scale, bias: functional.instance_norm(
        x, weight=scale, bias=bias, eps=get_attribute(node, "epsilon", 1e-5)
    ),
    "LayerNormalization": _normalize_layer,
    "LeakyRelu": lambda node, x: functional.leaky_relu(x, get_attribute(node, "alpha", 0.01)),
    "Max": lambda _, *inputs: reduce(torch.maximum, inputs),
    "MaxPool": _pool_maximum,
    "Min": lambda _, *inputs: reduce(torch.minimum, inputs),
    "PRelu": lambda _, x, slope: torch.where(x < 0, x * slope, x),
    "Pad": _pad,
    "ReduceL2": _create_reduction(lambda x, dims, keepdim: x.norm(dim=dims, keepdim=keepdim)),
    "ReduceMax": _create_reduction(torch.amax),
    "ReduceMean": _create_reduction(torch.mean),
    "ReduceSum": _create_reduction(torch.sum),
    "Resize": _resize,
    "Slice": _slice,
    "Softmax": lambda node, x: x.softmax(get_attribute(node, "axis", -1)),
    "Softplus": _ignore_attributes(functional.softplus),
    "Split": lambda node, x, *_: x.split(
        [get_static_shape(value)[get_attribute(node, "axis", 0)] for value in node.outputs],
        get_attribute(node, "axis", 0),
    ),
    "Tile": lambda _, x, repeats: x.tile(repeats.tolist()),
    "Transpose": lambda node, x: x.permute(get_attribute(node, "perm", list(range(x.ndim))[::-1])),
}


def has_torch_operator(node: ir.Node) -> bool:
    """Return whether `node` runs on PyTorch. Any other node runs on ONNX's reference evaluator, with no gradient."""
    if node.op_type in ("Conv", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize"):
        return len(get_static_shape(node.inputs[0])) == 4 and get_attribute(node, "auto_pad", "NOTSET") == "NOTSET"
    return node.op_type in OPERATORS


def find_nodes_without_gradient(model: ir.Model) -> set[ir.Node]:
    """Return the nodes that affect an output through a float operator that PyTorch does not run."""
    nodes: set[ir.Node] = set()
    for node in reversed(model.graph):
        is_float = node.outputs[0].dtype == ir.DataType.FLOAT
        if is_float and (not has_torch_operator(node) or nodes.intersection(node.successors())):
            nodes.add(node)
    return nodes


class DifferentiableGraph:
    """Runs the canonical `model`, and records the gradient of each node in `observed` to its first input."""

    def __init__(self, model: ir.Model, observed: Collection[ir.Node]) -> None:
        self._model, self._observed = model, observed
        self._constants = {
            value: torch.tensor(get_constant_array(value)) for value in model.graph.initializers.values()
        }

    def run(self, feed: Arrays) -> tuple[dict[ir.Value, Tensor], dict[ir.Node, Tensor]]:
        """Return every value, and each observed node's own view of its input, whose gradient is through it alone."""
        values = self._constants | {value: torch.tensor(feed[str(value.name)]) for value in self._model.graph.inputs}
        observed_inputs = {}
        for node in self._model.graph:
            inputs = [None if value is None else values[value] for value in node.inputs]
            if node in self._observed and inputs[0] is not None:
                inputs[0] = observed_inputs[node] = inputs[0].view_as(inputs[0]).requires_grad_()
            outputs = (OPERATORS[node.op_type] if has_torch_operator(node) else self._evaluate)(node, *inputs)
            values.update(zip(node.outputs, outputs if isinstance(outputs, tuple) else [outputs], strict=False))
        return values, observed_inputs

    def _evaluate(self, node: ir.Node, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        pairs = zip(node.inputs, inputs, strict=True)
        feed = {str(value.name): x.detach().numpy() for value, x in pairs if value is not None and x is not None}
        evaluator = ReferenceEvaluator(ir.serde.serialize_node(node), opsets=dict(self._model.opset_imports))
        return tuple(map(torch.tensor, evaluator.run(None, feed)))
