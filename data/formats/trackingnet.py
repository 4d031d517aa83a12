"""TrackingNet."""

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from siamedge.data.formats.base import AnnotatedMedia, DatasetLocation
from siamedge.data.formats.directory import DirectoryFormat
from siamedge.data.sequence import SequenceError, TrackingSequence, capture_error
from siamedge.data.trajectory import TrackedSequence
from siamedge.runtime.errors import InputError
from siamedge.runtime.files import write_atomically
from siamedge.runtime.io.video import find_media, list_visible_entries


class TrackingNetFormat(DirectoryFormat):
    """Matches a chunk: anno/NAME.txt beside frames/NAME/. Also writes the evaluation server's submission archive."""

    def matches(self, location: DatasetLocation) -> bool:
        return location.target is None and _is_chunk(location.directory)

    def select_training_subdirectories(self, directory: Path) -> list[Path] | None:
        if not _is_chunk(directory / "TEST"):
            return None
        return [
            entry for entry in list_visible_entries(directory) if entry.name.startswith("TRAIN_") and entry.is_dir()
        ]

    def read_sequences(self, location: DatasetLocation) -> Iterator[TrackingSequence | SequenceError]:
        if location.target:
            yield self.read_target(location.target)
            return
        for file in (file for file in list_visible_entries(location.directory / "anno") if file.suffix == ".txt"):
            yield capture_error(file.stem, self._read_annotation, file, location.directory / "frames" / file.stem)

    def _read_annotation(self, file: Path, frame_directory: Path) -> TrackingSequence:
        if not frame_directory.is_dir():
            raise InputError(f"{file} has no frames in {frame_directory}. Unpack its archive, or remove that file.")
        return self.read_target(AnnotatedMedia(file.stem, find_media(frame_directory), file))

    def write_results(self, output_directory: Path, results: Sequence[TrackedSequence]) -> None:
        super().write_results(output_directory, results)
        if not (test_results := [pair for pair in results if not pair[0].has_ground_truth]):
            return
        with (
            write_atomically(output_directory / "trackingnet.zip") as temporary_path,
            zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED) as archive,
        ):
            for sequence, trajectory in test_results:
                archive.writestr(f"{sequence.name}.txt", self.format_rows(trajectory.boxes))


def _is_chunk(directory: Path) -> bool:
    if not (directory / "anno").is_dir():
        return False
    has_archives = (directory / "zips").is_dir()
    return has_archives or any((directory / "frames" / file.stem).is_dir() for file in directory.glob("anno/*.txt"))
