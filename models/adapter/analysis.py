"""Finding what a custom module stores for a template, and what it carries from one frame to the next."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from siamedge.models.adapter.runner import ModuleRunner, Outputs
from siamedge.models.adapter.snapshot import Snapshot, ValuePath, format_path
from siamedge.runtime.errors import ExportError

Tensors = dict[ValuePath, Tensor]
_OVERWRITING_OPERATORS = (torch.ops.aten.copy_, torch.ops.aten.zero_, torch.ops.aten.fill_)


@dataclass(frozen=True)
class Crops:
    """The crops of one short track."""

    template: Tensor
    online_template: Tensor
    searches: Sequence[Tensor]


@dataclass
class Step:
    """The module after one call."""

    snapshot: Snapshot
    values: Tensors
    """Copies of the snapshot's tensors, which later calls cannot change."""
    versions: dict[ValuePath, int]
    changed_paths: set[ValuePath] = field(default_factory=set)
    read_paths: set[ValuePath] = field(default_factory=set)
    """The tensors of the previous step that the call read."""
    outputs: Outputs = field(default_factory=dict)


def record_tracks(runner: ModuleRunner, tracks: Iterable[Crops]) -> list[list[Step]]:
    """Run each track on the module as it was loaded, and leave the module unchanged.

    Returns:
        For each track, the step of the template call and then one step for each search crop.
    """
    loaded, recordings = _record_step(runner, None), []
    for crops in tracks:
        try:
            runner.call_template(crops.template, crops.online_template)
            steps = [_record_step(runner, loaded)]
            for search in crops.searches:
                steps.append(_record_search(runner, search, steps[-1]))
            recordings.append(steps)
        finally:
            current = Snapshot(runner.scope)
            loaded.snapshot.restore(add_prefixes(loaded.snapshot.find_changes(current)))
            for path, tensor in loaded.snapshot.tensors.items():
                if not _are_equal(tensor, loaded.values[path]):
                    tensor.data = loaded.values[path].clone()
            loaded.versions = _read_versions(loaded.snapshot.tensors)
    return recordings


def check_python_values(recordings: Sequence[Sequence[Step]]) -> None:
    """Check that only the values of tensors depend on the crops, or change after the first frame.

    Raises:
        ExportError: If anything else does. The message names it.
    """
    for previous, step in (pair for steps in recordings for pair in pairwise(steps[1:])):
        if paths := step.snapshot.find_signature_changes(previous.snapshot):
            change = _describe_change(paths[0], previous.snapshot, step.snapshot)
            raise ExportError(
                f"The state of the model cannot be exported: from one frame to the next, {change}. "
                "A graph carries only tensors of a fixed shape. Keep it in such a tensor, or remove it if it is unused."
            )
    for first, second in zip(recordings[0], recordings[1], strict=True):
        if paths := first.snapshot.find_signature_changes(second.snapshot):
            change = _describe_change(paths[0], first.snapshot, second.snapshot)
            raise ExportError(
                f"The state of the model cannot be exported: from one template to another, {change}. "
                "A graph would keep one value for all templates. Keep it in a tensor of a fixed shape."
            )


def add_prefixes(paths: Iterable[ValuePath]) -> frozenset[ValuePath]:
    """Return `paths` and the paths of all their containers."""
    return frozenset(path[:length] for path in paths for length in range(1, len(path) + 1))


def _describe_change(path: ValuePath, before: Snapshot, after: Snapshot) -> str:
    if path not in before.nodes or path not in after.nodes:
        lengths = [len(snapshot.nodes[path[:-1]].items or ()) for snapshot in (before, after)]
        if isinstance(path[-1], int) and lengths[0] != lengths[1]:
            return f"the length of {format_path(path[:-1])} changes from {lengths[0]} to {lengths[1]}"
        return f"{format_path(path)} is {'added' if path in after.nodes else 'removed'}"
    values = [snapshot.nodes[path].value for snapshot in (before, after)]
    if all(isinstance(value, Tensor) for value in values) and values[0].shape != values[1].shape:
        return f"the shape of {format_path(path)} changes from {tuple(values[0].shape)} to {tuple(values[1].shape)}"
    return f"the {type(values[1]).__name__} {format_path(path)} changes"


def _record_step(runner: ModuleRunner, previous: Step | None) -> Step:
    snapshot = Snapshot(runner.scope)
    step = Step(snapshot, {}, _read_versions(snapshot.tensors))
    step.changed_paths = snapshot.find_changes(previous.snapshot) if previous else set()
    for path, tensor in snapshot.tensors.items():
        # The version finds a write of equal values, and the values find a write through `.data`.
        is_unchanged = (
            previous is not None
            and path not in step.changed_paths
            and previous.versions[path] == step.versions[path]
            and _are_equal(tensor, previous.values[path])
        )
        step.values[path] = previous.values[path] if previous and is_unchanged else tensor.detach().clone()
        if not is_unchanged:
            step.changed_paths.add(path)
    return step


def _record_search(runner: ModuleRunner, search: Tensor, previous: Step) -> Step:
    addresses = {path: _get_address(tensor) for path, tensor in previous.snapshot.tensors.items()}
    with _ReadRecorder() as recorder:
        outputs = runner.call_search(search)
    step = _record_step(runner, previous)
    step.outputs = {key: value.clone() for key, value in outputs.items()}
    # A tensor that is only returned, or moved to another path, is read by no operator.
    moved = [t for path, t in step.snapshot.tensors.items() if _get_address(t) != addresses.get(path)]
    for tensor in (*outputs.values(), *moved):
        recorder.is_read.setdefault(_get_address(tensor), True)
    step.read_paths = {path for path, address in addresses.items() if recorder.is_read.get(address)}
    return step


class _ReadRecorder(TorchDispatchMode):
    """Records for each storage whether its first use by an operator reads it or overwrites all of it."""

    def __init__(self) -> None:
        super().__init__()
        self.is_read: dict[int, bool] = {}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        is_overwrite = (
            func.overloadpacket in _OVERWRITING_OPERATORS and args[0].nbytes == args[0].untyped_storage().nbytes()
        )
        for operand in pytree.tree_leaves((args[1:] if is_overwrite else args, kwargs)):
            if isinstance(operand, Tensor):
                self.is_read.setdefault(_get_address(operand), True)
        if is_overwrite:
            self.is_read.setdefault(_get_address(args[0]), False)
        return func(*args, **(kwargs or {}))


def _get_address(tensor: Tensor) -> int:
    """Return the address of the storage, which all views of `tensor` share."""
    return tensor.untyped_storage().data_ptr()


def _read_versions(tensors: Tensors) -> dict[ValuePath, int]:
    return {path: 0 if tensor.is_inference() else tensor._version for path, tensor in tensors.items()}


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(first, second) or torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
