"""GOT-10k."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

from siamedge.data.formats.base import AnnotatedMedia, DatasetLocation
from siamedge.data.formats.directory import DirectoryFormat
from siamedge.data.trajectory import TrackedSequence
from siamedge.runtime.files import write_atomically, write_text


class Got10kFormat(DirectoryFormat):
    """Matches GOT-10k's metadata files or directory names. Also writes the evaluation server's submission archive."""

    def matches_target(self, location: DatasetLocation, target: AnnotatedMedia) -> bool:
        return location.has_any_entry("absence.label", "meta_info.ini") or location.directory.name.startswith("GOT-10k")

    def select_training_subdirectories(self, directory: Path) -> list[Path] | None:
        if not any(any(directory.glob(f"{split}/GOT-10k_*")) for split in ("val", "test")):
            return None
        return [path for path in (directory / "train", directory / "train_data") if path.is_dir()]

    def write_results(self, output_directory: Path, results: Sequence[TrackedSequence]) -> None:
        super().write_results(output_directory, results)
        with (
            write_atomically(output_directory / "got10k.zip") as temporary_path,
            zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED) as archive,
        ):
            for sequence, trajectory in results:
                contents = {"001": self.format_rows(trajectory.boxes), "time": self.format_times(trajectory.seconds)}
                for suffix, text in contents.items():
                    path = f"{sequence.name}/{sequence.name}_{suffix}.txt"
                    write_text(output_directory / "got10k" / path, text)
                    archive.writestr(path, text)
