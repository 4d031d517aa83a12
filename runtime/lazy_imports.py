"""Package attributes that are imported on first use (PEP 562)."""

import sys
from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Any


def create_lazy_exports(
    package: str, references: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return the `__getattr__` and `__dir__` functions of `package`.

    Args:
        package: The package's `__name__`.
        references: The "module:attribute" of each exported name, with the module relative to `package`.
    """

    def import_attribute(name: str) -> Any:
        if name not in references:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return resolve_name(f"{package}.{references[name]}")

    def list_attributes() -> list[str]:
        return sorted({*vars(sys.modules[package]), *references})

    return import_attribute, list_attributes
