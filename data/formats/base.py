"""The contract of a dataset format."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from siamedge.data.boxfile import has_masks, read_region_rows, read_regions
from siamedge.data.regions import Region, convert_to_box
from siamedge.data.sequence import Media, SequenceError, TrackingSequence
from siamedge.data.trajectory import TrackedSequence
from siamedge.runtime import defaults
from siamedge.runtime.boxes import format_box
from siamedge.runtime.files import write_text

TrackChoice = int | Literal["longest"] | None


@dataclass(frozen=True)
class AnnotatedMedia:
    """The frames of the sequence `name`, and the file with one region for each."""

    name: str
    media: Media
    box_file: Path

    @cached_property
    def masks(self) -> tuple[Region, ...] | None:
        """The rows of `box_file`, if it has segmentation masks."""
        return tuple(read_region_rows(self.box_file)) if has_masks(self.box_file) else None

    @cached_property
    def regions(self) -> np.ndarray:
        """The boxes or polygons of `box_file`, in the dataset's pixel origin. A mask gives its enclosing box."""
        return np.array(list(map(convert_to_box, self.masks))) if self.masks else read_regions(self.box_file)


class DatasetLocation(NamedTuple):
    """What a format is asked to match and read.

    Each directory of a dataset is first offered with `target=None`. A format that matches it reads the whole subtree.
    If none does, each box file with a known name in that directory is offered as a `target`. `track` is the ID that
    the user chose, for a format whose files hold several targets, or "longest" where any target will do.
    """

    directory: Path
    target: AnnotatedMedia | None = None
    track: TrackChoice = None

    def has_any_entry(self, *names: str) -> bool:
        """Return whether `directory` contains one of `names`."""
        return any((self.directory / name).exists() for name in names)


class ScoringConventions(NamedTuple):
    """The parameters of the metrics. The defaults are those of OTB and VOT2018.

    Attributes:
        precision_px: The center error, in pixels, up to which a frame counts toward precision.
        normalized_precision: The same threshold for normalized precision, as a fraction of the target's size.
        reset_delay_frames: The frame count from a failure to the reinitialization.
        burn_in_frames: The frame count after an initialization that is excluded from accuracy.
        counts_absent_frames: Whether AUC and the precisions divide by all frames, so that an absent target is a miss.
        is_precise_when_absent: Whether an absent target counts as a hit for the precisions nevertheless.
        is_lenient_with_results: Whether a result file's extra rows are ignored, and an empty or NaN box in it stands
            for the previous one.
        vot_protocol: The protocol behind accuracy, robustness and EAO.
        eao_range: The inclusive range of frame counts after an initialization that EAO averages over.
        is_vot_dataset: Whether two rules of vot-toolkit apply that would mislead on other data: an absent target is a
            failure in the reset protocol, and that protocol's EAO range ends at the longest run.
    """

    precision_px: int = 20
    normalized_precision: float = 0.2
    reset_delay_frames: int = 5
    burn_in_frames: int = 10
    counts_absent_frames: bool = False
    is_precise_when_absent: bool = False
    is_lenient_with_results: bool = False
    vot_protocol: Literal["resets", "anchors"] = "resets"
    eao_range: tuple[int, int] = defaults.EAO_RANGE
    is_vot_dataset: bool = False


class DatasetFormat(ABC):
    """A dataset's file layout and conventions. Add an instance to `DATASET_FORMATS` to support another one.

    Attributes:
        pixel_origin: The coordinate of the first pixel in annotation and result files, 0 or 1.
        scoring: The parameters with which the format's sequences are scored.
        has_tracks: Whether an annotation file holds several targets, of which `DatasetLocation.track` selects one.
    """

    pixel_origin: int = 0
    scoring: ScoringConventions = ScoringConventions()
    has_tracks: bool = False

    @abstractmethod
    def matches(self, location: DatasetLocation) -> bool:
        """Return whether `location` is in this format."""

    def can_read(self, location: DatasetLocation) -> bool:
        """Return whether to read `location` when the user has named this format. By default, if it matches."""
        return self.matches(location)

    @abstractmethod
    def read_sequences(self, location: DatasetLocation) -> Iterable[TrackingSequence | SequenceError]:
        """Return the sequences at a matching `location`, with 0-based boxes, and an error for each invalid one.

        Raises:
            InputError: If the files are incomplete or inconsistent.
        """

    def select_subdirectories(self, directory: Path) -> list[Path] | None:
        """Return the subdirectories that a split file in `directory` selects, or None if it has no such file."""
        return None

    def select_training_subdirectories(self, directory: Path) -> list[Path] | None:
        """Return the subdirectories of the training split, or None if `directory` is not the root of this dataset."""
        return None

    def list_result_names(self, sequence: TrackingSequence) -> list[str]:
        """Return the names under which the dataset's toolkits look for the one-pass results of `sequence`."""
        return [sequence.name]

    def count_omitted_frames(self, sequence: TrackingSequence) -> int:
        """Return the number of frames at the start of `sequence` that some toolkits' result files leave out."""
        return 0

    def write_results(self, output_directory: Path, results: Sequence[TrackedSequence]) -> None:
        """Write the `results` of this format's sequences. By default, in the OTB and VOT toolkits' layouts."""
        for sequence, trajectory in results:
            boxes, times = self.format_rows(trajectory.boxes), self.format_times(trajectory.seconds)
            for name in self.list_result_names(sequence):
                write_text(output_directory / f"one-pass/{name}.txt", boxes)
                write_text(output_directory / f"one-pass/times/{name}_time.txt", times)
            vot_files = {f"{run.frame_index:08d}": run.rows for run in trajectory.anchor_runs}
            for suffix, rows in ({"001": trajectory.resets} if trajectory.resets else vot_files).items():
                path = output_directory / "baseline" / sequence.name / f"{sequence.name}_{suffix}.txt"
                write_text(path, self.format_rows(rows))

    def format_rows(self, rows: Iterable[list[float]]) -> str:
        """Return one line for each 0-based box, shifted to `pixel_origin`, or for each VOT status code."""
        offset = np.array([1, 1, 0, 0]) * self.pixel_origin
        return "".join(f"{format_box(row + offset) if len(row) == 4 else int(row[0])}\n" for row in rows)

    def format_times(self, seconds: Iterable[float]) -> str:
        """Return one line for each frame's tracking time."""
        return "".join(f"{value:.8f}\n" for value in seconds)
