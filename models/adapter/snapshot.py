"""Recording and restoring every value that is reachable from a module, by path."""

import sys
from argparse import Namespace
from collections import deque
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

ValuePath = tuple[Hashable, ...]
"""The keys that lead from the root to a value."""
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_MODULE_INTERNALS = frozenset(vars(nn.Module())).difference(_REGISTRIES)
_SEQUENCES = (list, deque, set)
_MISSING = object()


class _Attribute(str):
    """A key that is written as `.name` and not as `['name']`."""


@dataclass(frozen=True)
class _Node:
    value: Any
    items: dict[Any, Any] | None
    """A container's content when it was recorded. None for other values."""
    signature: object
    """Everything about the value that tracing makes constant."""


class Snapshot:
    """The attributes, buffers, containers and plain objects under `root`. It refers to tensors and does not copy them.

    Args:
        root: The top-level values by name.
        paths: The only paths to record, which must include their prefixes. None records all.
    """

    def __init__(self, root: dict[str, Any], paths: Collection[ValuePath] | None = None) -> None:
        self.nodes: dict[ValuePath, _Node] = {}
        self._record(root, (), paths, set())

    @property
    def tensors(self) -> dict[ValuePath, Tensor]:
        """The recorded tensors."""
        return {path: node.value for path, node in self.nodes.items() if isinstance(node.value, Tensor)}

    def _record(self, value: Any, path: ValuePath, paths: Collection[ValuePath] | None, visited: set[int]) -> None:
        items = None if id(value) in visited else _read_items(value)
        self.nodes[path] = _Node(value, items, _compute_signature(value) if items is None else type(value))
        if items is not None:
            if not isinstance(value, tuple):
                visited.add(id(value))
            for key, item in items.items():
                if paths is None or (*path, key) in paths:
                    self._record(item, (*path, key), paths, visited)

    def find_signature_changes(self, other: "Snapshot") -> list[ValuePath]:
        """Return the paths that only one snapshot has, or whose type, shape or Python value differs."""
        return [
            path
            for path in self.nodes | other.nodes
            if path not in self.nodes
            or path not in other.nodes
            or self.nodes[path].signature != other.nodes[path].signature
        ]

    def find_changes(self, other: "Snapshot") -> set[ValuePath]:
        """Return the paths of `find_signature_changes`, and those that hold another tensor or container."""
        return set(self.find_signature_changes(other)) | {
            path
            for path, node in self.nodes.items()
            if (node.items is not None or isinstance(node.value, Tensor))
            and path in other.nodes
            and node.value is not other.nodes[path].value
        }

    def restore(self, paths: Collection[ValuePath], tensors: Mapping[ValuePath, Tensor] | None = None) -> None:
        """Write the recorded values at `paths` back into their containers, with `tensors` overriding some."""
        self._restore_value((), paths, tensors or {})

    def _restore_value(self, path: ValuePath, paths: Collection[ValuePath], tensors: Mapping[ValuePath, Tensor]) -> Any:
        container, items = self.nodes[path].value, self.nodes[path].items
        if items is None:
            return tensors.get(path, container)
        restored = {key: self._restore_value((*path, key), paths, tensors) for key in items if (*path, key) in paths}
        if isinstance(container, tuple):
            if all(item is items[key] for key, item in restored.items()):
                return container
            return getattr(container, "_make", type(container))((items | restored).values())
        if isinstance(container, _SEQUENCES):
            container.clear()
            (container.update if isinstance(container, set) else container.extend)((items | restored).values())
            return container
        current = _read_items(container) or {}
        for key in current.keys() - items.keys():
            if (*path, key) in paths:
                _write_item(container, key, _MISSING)
        for key, item in restored.items():
            if current.get(key, _MISSING) is not item:
                _write_item(container, key, item)
        return container


def format_path(path: ValuePath) -> str:
    """Return `path` as the module's code would write it, such as `self.blocks[0].memory`."""
    text = str(path[0])
    for parent, key in pairwise(path):
        if isinstance(key, type) or key in _REGISTRIES:
            continue
        if parent in _REGISTRIES and str(key).isdigit():
            text += f"[{key}]"
        else:
            text += f".{key}" if isinstance(key, _Attribute) or parent in _REGISTRIES else f"[{key!r}]"
    return text


def _is_user_class(cls: type) -> bool:
    package = cls.__module__.partition(".")[0]
    return package not in sys.stdlib_module_names and package not in ("torch", "numpy")


def _read_items(value: Any) -> dict[Any, Any] | None:
    """Return the content of a container by key, or None if `value` is not one."""
    if isinstance(value, Tensor | torch.Size):
        return None
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, (tuple, *_SEQUENCES)):
        return dict(enumerate(value))
    if isinstance(value, type):
        if not (issubclass(value, nn.Module) and _is_user_class(value)):
            return None
        return {_Attribute(k): v for k, v in vars(value).items() if not k.startswith("__") and not callable(v)}
    if isinstance(value, nn.Module):
        attributes = {_Attribute(k): v for k, v in vars(value).items() if k not in _MODULE_INTERNALS}
        return attributes | {cls: cls for cls in type(value).__mro__ if _is_user_class(cls)}
    if hasattr(value, "__dict__") and (isinstance(value, SimpleNamespace | Namespace) or _is_user_class(type(value))):
        return {_Attribute(key): item for key, item in vars(value).items()}
    return None


def _write_item(container: Any, key: Any, item: Any) -> None:
    """Set `key` of a dict, a class or an object to `item`, or delete it if `item` is `_MISSING`."""
    name = str(key) if isinstance(key, _Attribute) else key
    if isinstance(container, type) and item is _MISSING:
        delattr(container, name)
    elif isinstance(container, type):
        setattr(container, name, item)
    elif item is _MISSING:
        del (container if isinstance(container, dict) else vars(container))[name]
    else:
        (container if isinstance(container, dict) else vars(container))[name] = item


def _compute_signature(value: Any) -> object:
    if isinstance(value, Tensor):
        return tuple(value.shape), value.dtype
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    if _read_items(value) is not None:  # A second reference to a container, whose content is under the first.
        return type(value)
    # The repr of a bound method includes that of its whole module.
    return getattr(value, "__qualname__", None) or repr(value)
