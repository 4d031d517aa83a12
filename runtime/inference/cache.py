"""What a device computes for a bundle: built engines, timings, verdicts and results. Any of it may be deleted."""

import getpass
import logging
import os
import re
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from platformdirs import user_cache_path
from pydantic import TypeAdapter, ValidationError

from siamedge.runtime.errors import InputError, summarize_error
from siamedge.runtime.files import compute_digest, hash_file, write_atomically

if TYPE_CHECKING:
    from siamedge.runtime.engines import Engine

log = logging.getLogger("siamedge")

T = TypeVar("T")
DEFAULT_MAX_MB = 4096
# TensorRT's results take minutes to compute, and a lost verdict would change what `auto` selects.
PERSISTENT_KINDS = ("plan", "tactics", "failure", "verdict")
# Eviction frees this fraction of the limit, so that the directory is not scanned again on every write.
EVICTION_FRACTION = 0.1
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}\.([a-z]+)")


@cache
def compute_code_version() -> str:
    """Return a hash of SiamEdge's source files, which also changes between two releases."""
    packages = sorted(marker.parent for marker in Path(__file__).parents[2].glob("*/__init__.py"))
    return compute_digest([hash_file(file) for package in packages for file in sorted(package.rglob("*.py"))])


def make_cache_key(kind: str, inputs: Any, engines: Iterable["Engine"] = (), options: Any = None) -> str:
    """Return the name of a cache entry. Every entry's name comes from here.

    Args:
        kind: The type of the entry in lowercase letters, which is also its file suffix.
        inputs: JSON-like hashes of the full content of everything that the entry is computed from.
        engines: The engines that compute it. Their versions, devices and build options are part of the key.
        options: Any other JSON-like values that affect the entry.
    """
    return f"{compute_digest(compute_code_version(), inputs, [engine.identity for engine in engines], options)}.{kind}"


class Cache:
    """A directory of entries that each end in a checksum. A damaged entry is a miss, and so is an unusable directory.

    Raises:
        InputError: `directory` is a file, or SIAMEDGE_CACHE_MAX_MB is not a whole number.
    """

    def __init__(self, directory: str | Path | None = None) -> None:
        requested = directory or os.environ.get("SIAMEDGE_CACHE_DIR")
        self.directory = Path(requested) if requested else _find_default_directory()
        if not _ensure_directory(self.directory) and os.path.isfile(self.directory):  # noqa: PTH113
            raise InputError(f"The cache directory {self.directory} is a file. Set cache_dir to a directory.")
        max_mb = os.environ.get("SIAMEDGE_CACHE_MAX_MB", str(DEFAULT_MAX_MB))
        if not max_mb.isdecimal():
            raise InputError(f"SIAMEDGE_CACHE_MAX_MB is {max_mb!r}. Give a whole number of megabytes.")
        self._max_bytes = int(max_mb) << 20
        self._bytes_until_eviction = 0

    def read(self, key: str) -> bytes | None:
        """Return the entry, or None if it is missing or damaged."""
        try:
            with (self.directory / key).open("rb") as file:
                data, checksum = file.read(max(0, os.fstat(file.fileno()).st_size - 4)), file.read()
        except OSError:
            return None
        with suppress(OSError):
            os.utime(self.directory / key)  # Eviction goes by modification time, since many mounts keep no atime.
        return data if checksum == _compute_checksum(data) else None

    def contains(self, key: str) -> bool:
        """Return whether there is a file for `key`, without checking its content."""
        return os.path.isfile(self.directory / key)  # noqa: PTH113

    def write(self, key: str, data: bytes) -> bool:
        """Store an entry, and return whether that succeeded. A read-only or full cache is not an error."""
        if not os.access(self.directory, os.W_OK):
            return False
        try:
            with write_atomically(self.directory / key) as temporary, temporary.open("wb") as file:
                file.write(data)
                file.write(_compute_checksum(data))
        except OSError as error:
            log.warning("Cannot write to the cache %s: %s.", self.directory, summarize_error(error))
            return False
        self._bytes_until_eviction -= len(data)
        if self._bytes_until_eviction < 0:
            self._evict_entries()
        return True

    @contextmanager
    def lock(self, key: str) -> Iterator[None]:
        """Exclude other processes and threads that lock `key`. In a cache that takes no lock file, run unlocked."""
        from filelock import FileLock  # Slow to import, and not needed with a warm cache.

        with ExitStack() as stack:
            if os.access(self.directory, os.W_OK):
                with suppress(OSError):
                    stack.enter_context(FileLock(self.directory / f"{key}.lock"))
            yield

    def fetch(self, key: str, compute: Callable[[], bytes]) -> bytes:
        """Return the entry, computing it on a miss. Of several processes that ask at once, one computes it."""
        if (data := self.read(key)) is not None:
            return data
        with self.lock(key):
            if (data := self.read(key)) is None:
                self.write(key, data := compute())
            return data

    def remove(self, key: str) -> None:
        with suppress(OSError):
            (self.directory / key).unlink()

    def load(self, key: str, value_type: type[T]) -> T | None:
        """Return the value that `store` saved, or None."""
        try:
            return TypeAdapter(value_type).validate_json(self.read(key) or b"")
        except ValidationError:
            return None

    def store(self, key: str, value_type: type[T], value: T) -> bool:
        """Save `value` as JSON, and return whether that succeeded."""
        return self.write(key, TypeAdapter(value_type).dump_json(value))

    def _evict_entries(self) -> None:
        """Delete the least recently used entries that are cheap to compute, until the cache is within its limit."""
        entries = []
        with suppress(OSError):
            for file in self.directory.iterdir():
                if name := _ENTRY_NAME.fullmatch(file.name):
                    with suppress(FileNotFoundError):  # Another process may be evicting too.
                        status = file.stat()
                        entries.append((status.st_mtime_ns, status.st_size, file.name, name[1]))
        total_bytes = sum(entry[1] for entry in entries)
        if total_bytes > self._max_bytes:
            for _, size, key, kind in sorted(entries):
                if kind not in PERSISTENT_KINDS and total_bytes > (1 - EVICTION_FRACTION) * self._max_bytes:
                    self.remove(key)
                    total_bytes -= size
        self._bytes_until_eviction = max(self._max_bytes - total_bytes, int(EVICTION_FRACTION * self._max_bytes) // 8)


def _compute_checksum(data: bytes) -> bytes:
    return (zlib.crc32(data) ^ 0x5A5A5A5A).to_bytes(4, "little")


def _ensure_directory(directory: Path) -> bool:
    with suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return os.path.isdir(directory)  # noqa: PTH112 (Path.is_dir raises where a parent cannot be entered)


def _find_default_directory() -> Path:
    """Return the user's cache directory or, for a service account with no home, a private temporary one."""
    user_directory = user_cache_path("siamedge")
    if user_directory.is_absolute() and _ensure_directory(user_directory) and os.access(user_directory, os.W_OK):
        return user_directory
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    with suppress(OSError):  # A read-only root file system has no temporary directory either.
        fixed = Path(tempfile.gettempdir()) / f"siamedge-{user}"
        # Engines are machine code, so they must not be loaded from a directory that another user can write to.
        if _ensure_directory(fixed) and fixed.lstat().st_uid in (user, 0) and not fixed.lstat().st_mode & 0o022:
            return fixed
        return Path(tempfile.mkdtemp(prefix="siamedge-"))
    return user_directory
