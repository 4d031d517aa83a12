"""Finding the sequences in a directory tree, and passing each to its dataset format."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from siamedge.data.boxfile import is_box_file, read_regions, read_text
from siamedge.data.formats import DATASET_FORMATS
from siamedge.data.formats.base import AnnotatedMedia, DatasetLocation
from siamedge.data.sequence import Media, SequenceError, TrackingSequence, capture_error, count_frames
from siamedge.runtime.errors import InputError
from siamedge.runtime.io.images import NUMBER, format_names, select_frames
from siamedge.runtime.io.layout import (
    BOX_SUFFIXES,
    FALLBACK_BOX_FILE,
    GROUND_TRUTH_FILE,
    MAX_DATASET_DEPTH,
    METADATA_FILES,
    has_box_annotations,
    is_tracking_output,
)
from siamedge.runtime.io.video import find_media, list_images, list_videos, list_visible_entries

Entry = TrackingSequence | SequenceError


@dataclass(frozen=True)
class SequenceFinder:
    """Yields each sequence of a tree, or the error that prevents reading it.

    Attributes:
        use_boxes: If False, only files named as ground truth are consulted.
        is_training: Whether a dataset's root gives its training split.
        format_name: The format to read annotations in, or None to recognize each one's.
        track: The ID to select in a file of several targets.
    """

    use_boxes: bool
    is_training: bool
    format_name: str | None
    track: int | None

    def find_sequences(self, root: Path) -> Iterator[Entry]:
        """Yield the entries of the directory or video `root`."""
        if root.is_dir():
            return self._walk_directory(root, 0)
        return self._read_video(root, root.stem, is_only_video=list_videos(root.parent, limit=2) == [root])

    def _walk_directory(self, directory: Path, depth: int) -> Iterator[Entry]:
        return _isolate_error(directory.name, self._read_directory(directory, depth))

    def _read_directory(self, directory: Path, depth: int) -> Iterator[Entry]:
        if (entries := self._read_location(directory)) is not None:
            yield from entries
            return
        images, videos = list_images(directory), list_videos(directory)
        has_frames = sum(bool(NUMBER.search(image.stem)) for image in images) > 1
        box_files = _list_ground_truth(directory)
        if self.use_boxes and not box_files:
            box_files = _list_fallback_box_files(directory, videos)
        is_leaf = not any(entry.is_dir() for entry in list_visible_entries(directory))
        if box_files and (has_frames or len(videos) == 1 or (is_leaf and not any(map(_find_sidecar_box_file, videos)))):
            if not images and len(videos) != 1:
                raise InputError(
                    f"The directory of {box_files[0]} has no frames and {len(videos)} videos. "
                    "It needs exactly one video."
                )
            row_count = len(read_regions(box_files[0])) if images and videos and is_box_file(box_files[0]) else None
            yield from self._read_targets(directory.name, find_media(directory, row_count), box_files)
            return
        if self.use_boxes and len(videos) == 1 and not _find_sidecar_box_file(videos[0]):
            _check_no_unread_boxes(directory)
        for video in videos:
            name = directory.name if len(videos) == 1 and depth > 0 else video.stem
            yield from _isolate_error(name, self._read_video(video, name, is_only_video=len(videos) == 1))
        subdirectories = self._list_subdirectories(directory) if depth < MAX_DATASET_DEPTH else []
        frame_directory = images[0].parent if has_frames else None
        has_nested_entries = False
        for subdirectory in (path for path in subdirectories if path != frame_directory):
            for entry in self._walk_directory(subdirectory, depth + 1):
                has_nested_entries = True
                yield entry
        # Images in a directory that also has sequences are plots or thumbnails.
        if has_frames and not videos and (not has_nested_entries or frame_directory != directory):
            if self.use_boxes:
                _check_no_unread_boxes(directory)
            frames = tuple(select_frames(images))
            yield TrackingSequence(directory.name, frames, np.full((len(frames), 4), np.nan))

    def _list_subdirectories(self, directory: Path) -> list[Path]:
        """Return the subdirectories of the requested split if `directory` is a dataset's root, or else all."""
        for dataset_format in reversed(list(DATASET_FORMATS.values())):
            if not self.is_training:
                selected = dataset_format.select_subdirectories(directory)
            elif (selected := dataset_format.select_training_subdirectories(directory)) == []:
                raise InputError(
                    f"{directory} has no sequence of its training split. Add that split or, to use the others "
                    "nevertheless, give the directory that holds them."
                )
            if selected is not None:
                return selected
        return [entry for entry in list_visible_entries(directory) if entry.is_dir()]

    def _read_targets(self, name: str, media: Media, box_files: list[Path]) -> Iterator[Entry]:
        for number, file in enumerate(box_files, 1):
            target_name = f"{name}.{number}" if len(box_files) > 1 else name
            yield from _isolate_error(target_name, self._read_box_file(target_name, media, file))

    def _read_video(self, video: Path, unannotated_name: str, *, is_only_video: bool) -> Iterator[Entry]:
        if is_only_video and (box_files := _list_ground_truth(video.parent)):
            yield from self._read_targets(video.parent.name, video, box_files)
        elif self.use_boxes and (file := _find_sidecar_box_file(video)):
            yield from self._read_box_file(video.stem, video, file)
        else:
            yield TrackingSequence(unannotated_name, video, np.full((count_frames(video), 4), np.nan))

    def _read_box_file(self, name: str, media: Media, file: Path) -> Iterator[Entry]:
        if not GROUND_TRUTH_FILE.fullmatch(file.name) and is_tracking_output(file):
            raise InputError(
                f"{file} has the format of SiamEdge's tracking output, which is not ground truth. "
                "Move it away or, if it does hold annotations, rename it to groundtruth.txt."
            )
        if (entries := self._read_location(file.parent, AnnotatedMedia(name, media, file))) is None:
            raise InputError(f"{file} is not in format={self.format_name!r}. Choose another, or omit `format`.")
        yield from entries

    def _read_location(self, directory: Path, target: AnnotatedMedia | None = None) -> Iterator[Entry] | None:
        """Read with the requested format, or else the last registered one that matches. Return None if none does."""
        needs_no_choice = self.track is None and (self.is_training or not self.use_boxes)
        location = DatasetLocation(directory, target, "longest" if needs_no_choice else self.track)
        for name in [self.format_name] if self.format_name else reversed(list(DATASET_FORMATS)):
            dataset_format = DATASET_FORMATS[name]
            if dataset_format.can_read(location) if self.format_name else dataset_format.matches(location):
                return (
                    entry if isinstance(entry, SequenceError) else replace(entry, dataset=name)
                    for entry in dataset_format.read_sequences(location)
                )
        return None


def _isolate_error(name: str, entries: Iterable[Entry]) -> Iterator[Entry]:
    """Yield `entries`. If one raises an error, yield that as the last."""
    iterator = iter(entries)
    while (entry := capture_error(name, next, iterator, None)) is not None:
        yield entry


def _list_ground_truth(directory: Path) -> list[Path]:
    files = [file for file in list_visible_entries(directory) if GROUND_TRUTH_FILE.fullmatch(file.name)]
    return [file for file in files if read_text(file).strip()] or files[:1]  # OTB's Human4 has an empty one.


def _list_fallback_box_files(directory: Path, videos: list[Path]) -> list[Path]:
    """Tracking output is listed only where it could be meant as the ground truth, so that reading it is an error."""
    files = [file for file in list_visible_entries(directory) if FALLBACK_BOX_FILE.fullmatch(file.name)]
    annotations = [file for file in files if not is_tracking_output(file)]
    return annotations if annotations or len(videos) > 1 or any(map(_find_sidecar_box_file, videos)) else files


def _check_no_unread_boxes(directory: Path) -> None:
    """Refuse to treat a sequence as unannotated while a file in its directory appears to hold its boxes."""
    candidates = (file for file in list_visible_entries(directory) if file.name not in METADATA_FILES)
    if unread := [file for file in candidates if has_box_annotations(file) and is_box_file(file)]:
        raise InputError(
            f"{directory} has boxes in {format_names(unread)}, which is not a known name for ground truth. "
            "Rename the file to groundtruth.txt, or move it away."
        )


def _find_sidecar_box_file(video: Path) -> Path | None:
    return next((file for suffix in BOX_SUFFIXES if (file := video.with_suffix(suffix)).is_file()), None)
