"""Preparing a custom module whose weights are loaded for inference on the CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from siamedge.models.adapter.analysis import add_prefixes
from siamedge.models.adapter.devices import CudaRedirection
from siamedge.models.adapter.errors import describe_user_error
from siamedge.models.adapter.snapshot import Snapshot
from siamedge.models.calls import Alternatives, list_alternatives
from siamedge.runtime.errors import InputError

# The methods that were called on each module. Most delete the layers that they fuse, and fail on a second call.
_CALLED_METHODS: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


@torch.no_grad()
def prepare_module(module: nn.Module, after_load: Alternatives) -> None:
    """Put `module` in evaluation mode in FP32 on the CPU, and call the method `after_load` once on each submodule.

    Raises:
        InputError: If no submodule has the method, or it fails.
    """
    module.float()
    move_module(module, "cpu")
    names = list_alternatives(after_load)
    available = [name for name in names if not name or any(hasattr(child, name) for child in module.modules())]
    if not available and _CALLED_METHODS.get(module, set()).isdisjoint(names):
        raise InputError(f"after_load names '{names[0]}', but no submodule of {type(module).__name__} has that method.")
    with CudaRedirection():
        module.eval()
        if available and available[0]:
            try:
                _call_on_submodules(module, available[0])
            except Exception as error:  # The user's code may raise anything.
                advice = 'If the model has made this call already, set after_load = "".'
                raise InputError(f"{available[0]}() failed with {describe_user_error(error, advice)}") from error
            module.eval()  # New layers start in training mode.


def move_module(module: nn.Module, device: str) -> None:
    """Move `module` to `device`, with the tensors that are neither parameters nor buffers."""
    snapshot = Snapshot({"self": module.to(device)})
    moved = {path: t.to(device) for path, t in snapshot.tensors.items() if t.device.type != torch.device(device).type}
    snapshot.restore(add_prefixes(moved), moved)


def _call_on_submodules(module: nn.Module, name: str) -> None:
    """Call the method `name` from the root down, except where a parent's method has called or removed a submodule."""

    def call_method(owner: nn.Module, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        _CALLED_METHODS.setdefault(owner, set()).add(name)
        return method(*args, **kwargs)

    def visit_module(owner: nn.Module) -> None:
        if owner in owners and name not in _CALLED_METHODS.get(owner, ()):
            getattr(owner, name)()
        for child in list(owner.children()):
            visit_module(child)

    owners = {owner for owner in module.modules() if callable(getattr(type(owner), name, None))}
    for owner in owners:
        vars(owner)[name] = partial(call_method, owner, getattr(owner, name))
    try:
        visit_module(module)
    finally:
        for owner in owners:
            vars(owner).pop(name, None)
    _CALLED_METHODS.setdefault(module, set()).add(name)
