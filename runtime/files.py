"""File hashes, and atomic publication: a killed run leaves either the previous content or the new."""

import ctypes
import hashlib
import json
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from siamedge.runtime.errors import InputError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the content of `path`, in hexadecimal."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def compute_digest(*parts: Any) -> str:
    """Return a stable hash of the JSON-serializable `parts`, as 32 hexadecimal digits."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def check_output(path: Path) -> None:
    """Raise an InputError if a file cannot be written at `path`."""
    if path.is_dir():
        raise InputError(f"{path} is a directory. Give the name of a file to write.")
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not is_stream(path) and not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise InputError(f"Cannot write {path}: {directory} is not a writable directory. Choose another path.")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` if the block succeeds.

    Raises:
        InputError: If `path` is not writable.
    """
    check_output(path)
    if is_stream(path):
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".partial-{secrets.token_hex(4)}{path.suffix}")
    try:
        yield temporary_path
        publish_path(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _create_partial_file(path: Path) -> Path:
    """Create and return an empty NAME.partial.EXT beside `path`, or NAME.partial-2.EXT and so on if that exists.

    Creation is exclusive, so the result is never an existing file or the partial file of a concurrent run.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    candidate, attempt = path.with_name(f"{path.stem}.partial{path.suffix}"), 1
    while True:
        try:
            candidate.touch(exist_ok=False)
            return candidate
        except FileExistsError:
            attempt += 1
            candidate = path.with_name(f"{path.stem}.partial-{attempt}{path.suffix}")


def publish_path(source: Path, destination: Path, *, backup_path: Path | None = None) -> None:
    """Flush the file or directory `source` to disk, and rename it to `destination`.

    Args:
        source: The complete output, on the file system of `destination`.
        destination: The path to create or replace.
        backup_path: Required to replace a non-empty directory. Linux exchanges the directories atomically, which
            leaves the previous one at `source`. Elsewhere the previous one is first renamed to `backup_path`.
    """
    # After a power loss, the rename could otherwise be on disk without the data.
    for path in source.iterdir() if source.is_dir() else [source]:
        if path.is_file() and not path.is_symlink() and os.access(path, os.R_OK):
            with path.open("rb") as file:
                os.fsync(file.fileno())
    if backup_path and destination.exists():
        exchange = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
        if exchange and exchange(_AT_FDCWD, bytes(source), _AT_FDCWD, bytes(destination), _RENAME_EXCHANGE) == 0:
            return
        destination.rename(backup_path)
    source.replace(destination)


class IncrementalOutput:
    """An output that is written to a visible partial file, so that a failed run keeps what it has written.

    Attributes:
        partial_path: The file to write. For a stream such as /dev/stdout, this is the stream itself.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.partial_path = path if is_stream(path) else _create_partial_file(path)

    def publish(self, *, is_complete: bool) -> Path:
        """Give the file its final name, and return its path. An incomplete one never replaces an existing file."""
        if self.partial_path == self._path or (not is_complete and self._path.exists()):
            return self.partial_path
        publish_path(self.partial_path, self._path)
        return self._path


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def is_stream(path: Path) -> bool:
    """Return whether `path` is a device or a pipe, which must be written to and never replaced."""
    return path.is_char_device() or path.is_fifo() or str(path) == "/dev/stdout"
