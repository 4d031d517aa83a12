"""Telling bundles from result directories, and giving each a unique name."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from siamedge.runtime.bundle.manifest import MANIFEST
from siamedge.runtime.bundle.reader import Bundle, open_bundle
from siamedge.runtime.errors import InputError

TrackerSource = Bundle | str | Path


def is_result_directory(path: Path) -> bool:
    """Return whether `path` is to be read as result files. Anything else is opened as a bundle."""
    return path.is_dir() and not (path / MANIFEST).exists() and not any(path.glob("*.onnx"))


def open_sources(
    trackers: Iterable[TrackerSource], names: Sequence[str] = (), data_name: str | None = None
) -> dict[str, Bundle | Path]:
    """Return each of `trackers`, as a bundle or the path of a result directory, under its given or derived name.

    Raises:
        InputError: If `trackers` is empty, or `names` does not have one distinct name for each.
        BundleError: If a bundle is missing or damaged.
    """
    opened = [
        Path(source) if not isinstance(source, Bundle) and is_result_directory(Path(source)) else open_bundle(source)
        for source in ([trackers] if isinstance(trackers, TrackerSource) else trackers)
    ]
    if not opened:
        raise InputError("`trackers` is empty. Give at least one bundle or result directory.")
    if names and len(names) != len(opened):
        raise InputError(f"`names` has {len(names)} values for {len(opened)} trackers. Give one for each, in order.")
    names = names or derive_names(list(map(get_source_path, opened)), data_name)
    check_names(names)
    return dict(zip(names, opened, strict=True))


def get_source_path(source: Bundle | Path) -> Path:
    return source.path if isinstance(source, Bundle) else source


def derive_names(paths: Sequence[Path], data_name: str | None) -> list[str]:
    """Return the last component of each path, extended by its parents until the names differ.

    A last component that equals `data_name`, as in results/TRACKER/DATA, is skipped.
    """
    components = []
    for path in paths:
        normalized_path = Path(os.path.normpath(path.absolute()))
        parts = [part.removesuffix(".bundle") or part for part in normalized_path.parts[1:]]
        components.append(parts[:-1] if len(parts) > 1 and normalized_path.name == data_name else parts)
    names = ["/".join(parts[-1:]) for parts in components]
    for depth in range(2, max(map(len, components), default=0) + 1):
        counts = Counter(map(get_directory_name, names))
        names = [
            "/".join(parts[-depth:]) if counts[get_directory_name(name)] > 1 else name
            for name, parts in zip(names, components, strict=True)
        ]
    return names


def get_directory_name(name: str) -> str:
    """Return the name of the subdirectory for the result files of the tracker `name`."""
    return re.sub(r'^\.|[\x00-\x1f/\\:*?"<>|]', "_", name)


def check_names(names: Iterable[str]) -> None:
    """Raise InputError unless `names` give distinct subdirectories, on a case-insensitive file system too."""
    seen = set()
    for name in names:
        if not name.strip():
            raise InputError("A tracker's name is empty. Give each tracker its own name in `names`.")
        if (key := get_directory_name(name).casefold()) in seen:
            raise InputError(f"Two trackers have the name '{name}'. Give each tracker its own name in `names`.")
        seen.add(key)
