"""Named extension points, which a program or an installed package can add to."""

from collections.abc import Iterator, Mapping
from functools import cache
from importlib import metadata
from pkgutil import resolve_name
from typing import Any, TypeVar

from siamedge.runtime.errors import InputError

PLUGIN_GROUP = "siamedge.plugins"
T = TypeVar("T")


@cache
def load_plugins() -> None:
    """Import the modules that installed packages list under the `siamedge.plugins` entry point group."""
    for entry_point in metadata.entry_points(group=PLUGIN_GROUP):
        entry_point.load()


def resolve_reference(reference: Any) -> Any:
    """Import a "module:name" string, which keeps heavy packages unloaded until use. Return any other value as it is."""
    return resolve_name(reference) if isinstance(reference, str) else reference


class Registry(Mapping[str, T]):
    """Extensions by name, in the order of their registration."""

    def __init__(self, kind: str, built_in: Mapping[str, T]) -> None:
        self._kind, self._items = kind, dict(built_in)

    def register(self, name: str, item: T) -> None:
        """Add `item` under `name`.

        Raises:
            InputError: `name` is already registered.
        """
        if name in self._items:
            raise InputError(f"The {self._kind} {name!r} is already registered.")
        self._items[name] = item

    def get_required(self, name: str) -> T:
        """Return the item called `name`.

        Raises:
            InputError: There is none. The message lists the registered names.
        """
        if name not in self:
            raise InputError(f"There is no {self._kind} {name!r}. Choose among {', '.join(self)}.")
        return self[name]

    def __getitem__(self, name: str) -> T:
        if name not in self._items:
            load_plugins()
        return self._items[name]

    def __iter__(self) -> Iterator[str]:
        load_plugins()
        return iter(list(self._items))

    def __len__(self) -> int:
        return sum(1 for _ in self)
