"""The check that no output of a run replaces one of its inputs or another of its outputs."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from siamedge.runtime.bundle.manifest import MANIFEST
from siamedge.runtime.errors import InputError
from siamedge.runtime.files import check_output, is_stream
from siamedge.runtime.io import layout

# The entries that SiamEdge writes into an output directory: a bundle's files, or the results of `evaluate`.
GENERATED_ENTRY = re.compile(
    rf"{re.escape(MANIFEST)}|.+\.(onnx|npz|bin|data)|one-pass|baseline|got10k(\.zip)?|trackingnet\.zip"
)
Paths = Iterable[str | Path | None]
FileId = tuple[int, int] | str


def check_outputs(outputs: Paths, inputs: Paths, *, output_directories: Paths = ()) -> None:
    """Refuse, before any work is done, outputs that would destroy or change an input or each other.

    Paths are compared through symbolic and hard links. In all three arguments, an item that is neither `str` nor
    `Path` (None, a module, a list of sequences) is skipped. Pass a `Bundle` as its `path`.

    Args:
        outputs: The files that the run writes. Streams such as /dev/null are always accepted.
        inputs: The files, videos, bundles and dataset directories that the run reads.
        output_directories: The bundle or result directories that the run writes. They may exist already.

    Raises:
        InputError: If an output is not writable, or is an input file, a file of an input bundle, a file that could be
            read as the frames or ground truth of an input (whether it exists yet or not), or another output.
    """
    files = [path for path in _select_paths(outputs) if not is_stream(path)]
    directories, sources = _select_paths(output_directories), _select_paths(inputs)
    for path in (*files, *(directory / MANIFEST for directory in directories)):
        check_output(path)

    written: dict[FileId, Path] = {}
    for path in (*files, *directories):
        if _get_file_id(path) in written or any(_resolve(file) in _resolve(path).parents for file in files):
            raise InputError(f"{path} conflicts with another output of this run. Give each output its own path.")
        written[_get_file_id(path)] = path
    for directory in directories:
        del written[_get_file_id(directory)]
        for path in (*files, *sources):
            if _is_generated_in(path, directory):
                raise InputError(f"{path} would be overwritten by the output {directory}. Choose another path.")
        written |= {_get_file_id(path): path for path in _list_generated_files(directory)}

    if modules := [path for path in files if _resolve(path).suffix == ".py" and path.exists()]:
        raise InputError(f"The output {modules[0]} is a Python module, which a model may import. Choose another path.")
    for source in sources if written else ():
        for file in _find_input_files(source, written):
            if output := written.get(_get_file_id(file)):
                relation = "is also an input" if file == source else f"could be read as part of the input {source}"
                alias = "" if file.absolute() == output.absolute() else f" (it is the same file as {file})"
                raise InputError(f"The output {output} {relation}{alias}. Choose another output path.")


def _select_paths(items: Paths) -> list[Path]:
    return [Path(item) for item in items if isinstance(item, str | Path) and item]


def _resolve(path: Path) -> Path:
    """Unlike `Path.resolve`, accept a symbolic link loop."""
    return Path(os.path.realpath(path))


def _get_file_id(path: Path) -> FileId:
    """Return the device and inode of `path`, or its resolved name if it does not exist."""
    resolved = _resolve(path)
    try:
        status = resolved.stat()
    except OSError:
        return str(resolved)
    return status.st_dev, status.st_ino


def _scan_directory(directory: Path) -> list[os.DirEntry[str]]:
    try:
        return [entry for entry in os.scandir(directory) if not entry.name.startswith(".")]
    except OSError:  # Its reader reports a missing or unreadable input.
        return []


def _list_generated_entries(directory: Path) -> list[Path]:
    return [Path(entry) for entry in _scan_directory(directory) if GENERATED_ENTRY.fullmatch(entry.name)]


def _list_generated_files(directory: Path) -> Iterator[Path]:
    """Yield the existing files that writing the output `directory` may replace."""
    yield from _list_bundle_files(directory)
    for entry in _list_generated_entries(directory):
        yield from entry.rglob("*") if entry.is_dir() else [entry]


def _is_generated_in(path: Path, directory: Path) -> bool:
    existing_entries = set(map(_resolve, _list_generated_entries(directory)))
    return any(
        ancestor in existing_entries
        or (ancestor.parent == _resolve(directory) and GENERATED_ENTRY.fullmatch(ancestor.name))
        for ancestor in (_resolve(path), *_resolve(path).parents)
    )


def _list_bundle_files(directory: Path) -> Iterator[Path]:
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        content = (directory / MANIFEST).read_bytes()
        yield directory / MANIFEST
        yield from (directory / name for name in json.loads(content)["files"])


def _find_input_files(source: Path, written: dict[FileId, Path]) -> Iterator[Path]:
    """Yield files that belong to the input `source`, including all of them that are in `written`."""
    yield source
    if os.path.isdir(source):  # noqa: PTH112 (Path.is_dir raises for a long stream address)
        yield from _list_bundle_files(source)
        directories = list(_walk_directories(source, layout.MAX_DATASET_DEPTH + 1, set()))
        if source.name.lower() in layout.FRAME_DIRECTORIES:
            directories.append(source.parent)
        yield from _find_aliases(directories, written, _is_dataset_file)
    elif source.suffix.lower() == ".onnx":
        yield from (path for path in written.values() if _is_external_data_of(source, path))
    elif source.suffix.lower() in layout.VIDEO_SUFFIXES | {".tif", ".tiff"}:
        for video in (source, _resolve(source)):
            yield from _find_aliases([video.parent], written, partial(_is_ground_truth_of, video))


def _is_external_data_of(model: Path, path: Path) -> bool:
    """Return whether the ONNX file `model` stores weights in `path`. The device has no onnx package to parse it."""
    if not (model.is_file() and path.is_file()):
        return False
    location = os.fsencode(os.path.relpath(_resolve(path), _resolve(model.parent)))
    return bool(re.search(rb"(?s)location\x12.{1,2}" + re.escape(location), model.read_bytes()))


def _walk_directories(directory: Path, max_depth: int, ancestors: set[FileId]) -> Iterator[Path]:
    if (directory_id := _get_file_id(directory)) not in ancestors:
        yield directory
        for entry in _scan_directory(directory) if max_depth else ():
            if entry.is_dir():
                yield from _walk_directories(Path(entry), max_depth - 1, ancestors | {directory_id})


def _find_aliases(
    directories: list[Path], written: dict[FileId, Path], is_input: Callable[[Path], bool]
) -> Iterator[Path]:
    """Yield the names, accepted by `is_input`, under which the `written` files appear in `directories`."""
    targets = [_resolve(path) for path in written.values()]
    # A dataset can hold millions of frames, so stat its regular files only if an output has a hard link.
    has_hard_link = any(path.is_file() and path.stat().st_nlink > 1 for path in targets)
    names_by_parent: dict[FileId, list[str]] = {}
    for target in targets:
        names_by_parent.setdefault(_get_file_id(target.parent), []).append(target.name)
    for directory in directories:
        links = (Path(entry) for entry in _scan_directory(directory) if has_hard_link or entry.is_symlink())
        aliases = [link for link in links if _get_file_id(link) in written]
        aliases += [directory / name for name in names_by_parent.get(_get_file_id(directory), ())]
        yield from filter(is_input, aliases)


def _is_ground_truth_of(video: Path, path: Path) -> bool:
    return bool(
        layout.GROUND_TRUTH_FILE.fullmatch(path.name)
        or path.name in layout.METADATA_FILES
        or (path.stem == video.stem and path.suffix.lower() in layout.BOX_SUFFIXES)
        or (layout.FALLBACK_BOX_FILE.fullmatch(path.name) and layout.has_box_annotations(path))
    )


def _is_dataset_file(path: Path) -> bool:
    """Return whether a dataset reader would read `path`, given the other entries of its directory."""
    suffix, siblings = path.suffix.lower(), [Path(entry) for entry in _scan_directory(path.parent)]
    videos = [file for file in siblings if file.suffix.lower() in layout.VIDEO_SUFFIXES]
    has_frames = any(
        file.suffix.lower() in layout.IMAGE_SUFFIXES or file.name.lower() in layout.FRAME_DIRECTORIES
        for file in siblings
    )
    if suffix in layout.VIDEO_SUFFIXES:
        return not layout.is_annotated_video(path) if path.exists() else not has_frames
    if layout.FALLBACK_BOX_FILE.fullmatch(path.name) and not any(
        layout.GROUND_TRUTH_FILE.fullmatch(file.name) for file in siblings
    ):
        return True
    return bool(
        suffix in layout.IMAGE_SUFFIXES
        or layout.GROUND_TRUTH_FILE.fullmatch(path.name)
        or path.name in layout.METADATA_FILES
        or (suffix in layout.BOX_SUFFIXES and path.stem in (video.stem for video in videos))
        or (suffix == ".txt" and "anno" in path.absolute().parts[-3:-1])
        or (suffix == ".txt" and (path.absolute().parent.name in ("att", "gt") or path.stem.endswith("_frames")))
        or ((has_frames or videos) and layout.has_box_annotations(path))
    )
