"""Replacing a bundle directory atomically."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from siamedge.runtime.bundle.manifest import MANIFEST
from siamedge.runtime.errors import BundleError
from siamedge.runtime.files import publish_path

# Git treats a small ONNX file without NUL bytes as text, and core.autocrlf would then change its bytes.
GIT_ATTRIBUTES = b"* -text\n"


def list_owned_files(path: Path) -> set[str]:
    """Return the names that a new bundle at `path` may replace.

    Raises:
        BundleError: If `path` exists and is neither a bundle nor an empty directory.
    """
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return set()
    with suppress(OSError, ValueError, KeyError, TypeError):
        content = json.loads((path / MANIFEST).read_bytes())
        if {"format", "tracking", "graphs"} <= content.keys():
            return {MANIFEST, *content["files"]}
    raise BundleError(f"{path} exists and is not a bundle, so it will not be overwritten. Choose another name.")


@contextmanager
def stage_bundle(path: Path) -> Iterator[Path]:
    """Yield an empty directory that replaces `path` if the block succeeds. The user's own files in `path` are kept.

    Raises:
        BundleError: If `path` is not a bundle, another process is writing it, or a user's file would be overwritten.
    """
    list_owned_files(path)
    path = path.resolve()
    work_directory = path.with_name(f".{path.name}.partial")
    work_directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(work_directory / "lock").acquire(timeout=0)
    except Timeout as error:
        raise BundleError(f"Another command is writing {path}. Wait for it to end.") from error
    with lock:
        staged_directory, backup_directory = work_directory / "new", work_directory / "old"
        if backup_directory.exists() and not path.exists():  # A previous run was killed between the two renames.
            backup_directory.rename(path)
        try:
            for stale_directory in (staged_directory, backup_directory):
                shutil.rmtree(stale_directory, ignore_errors=True)
            staged_directory.mkdir()
            yield staged_directory
            _copy_user_files(path, staged_directory)
            with suppress(FileExistsError), (staged_directory / ".gitattributes").open("xb") as attributes_file:
                attributes_file.write(GIT_ATTRIBUTES)
            publish_path(staged_directory, path, backup_path=backup_directory)
        finally:
            if path.exists() or not backup_directory.exists():
                shutil.rmtree(work_directory, ignore_errors=True)


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _copy_user_files(path: Path, staged_directory: Path) -> None:
    if not path.exists():
        return
    owned_names = list_owned_files(path)
    for entry in path.iterdir():
        if entry.name in owned_names:
            continue
        if (staged_directory / entry.name).exists():
            raise BundleError(f"{entry} is not part of the bundle, and would be overwritten. Move it away.")
        if entry.is_symlink():
            (staged_directory / entry.name).symlink_to(entry.readlink())
        elif entry.is_dir():
            shutil.copytree(entry, staged_directory / entry.name, symlinks=True, copy_function=_link_or_copy)
        else:
            _link_or_copy(entry, staged_directory / entry.name)
    shutil.copymode(path, staged_directory)
