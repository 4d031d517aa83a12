"""The options for running a bundle."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from siamedge.runtime.bundle.manifest import Precision, VariantKey
from siamedge.runtime.engines import BACKENDS
from siamedge.runtime.errors import InputError

MAX_THREADS = 1024


@dataclass(frozen=True)
class RunOptions:
    """The engine options of `Tracker`, which documents each field.

    Raises:
        InputError: `backend` or `precision` is unknown, or `threads` is out of range.
    """

    backend: str = "auto"
    precision: str = "auto"
    device: str | None = None
    threads: int | None = None
    cache_dir: str | Path | None = None
    build: bool = True
    adaptive: bool = False
    compressed: bool | None = None

    def __post_init__(self) -> None:
        for name, allowed in (("backend", BACKENDS), ("precision", get_args(Precision))):
            if getattr(self, name) not in ("auto", *allowed):
                raise InputError(f"There is no {name} '{getattr(self, name)}'. Choose auto, {', '.join(allowed)}.")
        if self.threads is not None and not 1 <= self.threads <= MAX_THREADS:
            raise InputError(f"threads is {self.threads}, but must be from 1 to {MAX_THREADS}, or omitted.")

    def with_variant(self, variant_key: VariantKey, **changes: Any) -> "RunOptions":
        """Return a copy that selects `variant_key`, with the fields in `changes`."""
        return replace(self, **variant_key.model_dump(), **changes)
