"""Reading the sequences of a dataset."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from siamedge.data.discovery import Entry, SequenceFinder
from siamedge.data.formats import DATASET_FORMATS
from siamedge.data.sequence import SequenceError, TrackingSequence
from siamedge.runtime.boxes import validate_box
from siamedge.runtime.errors import InputError
from siamedge.runtime.io.video import check_source_exists, find_media, list_images

Data = str | Path | Iterable[TrackingSequence]


@dataclass(frozen=True)
class Dataset:
    """The valid `sequences` at `path`, and an error for each other one. Iterating raises the first of `errors`."""

    sequences: list[TrackingSequence]
    errors: list[SequenceError]
    path: Path | None = None

    def __iter__(self) -> Iterator[TrackingSequence]:
        if self.errors:
            raise InputError(self.errors[0].message)
        return iter(self.sequences)


def list_data_paths(data: Data, sequences: list[TrackingSequence]) -> list[str | Path]:
    """Return the paths that `sequences` were read from, for `check_outputs`."""
    if isinstance(data, str | Path):
        return [data]
    if isinstance(data, Dataset) and data.path:
        return [data.path]
    return [sequence.media if isinstance(sequence.media, Path) else sequence.media[0].parent for sequence in sequences]


def read_sequences(
    data: Data,
    box: Iterable[float] | None = None,
    *,
    split: Literal["train"] | None = None,
    format: str | None = None,
    track: int | None = None,
) -> list[TrackingSequence]:
    """Return every sequence in `data`.

    Args:
        data: A dataset directory, a video, or sequences that have been read already.
        box: The initial x, y, w, h of a single sequence. It replaces that sequence's annotations.
        split: "train" selects the training split of a dataset's root. Any other directory is read whole.
        format: The name of the annotations' format. By default, each sequence's is recognized.
        track: The ID of the target in a CVAT or MOTChallenge file that has several. With `split` or `box`, the
            default is the longest.

    Raises:
        InputError: If `data` has no sequence or an invalid one, `box` is given for several sequences, or `split`,
            `format` or `track` does not fit `data`.
    """
    if split not in (None, "train"):
        raise InputError(f"split={split!r} is invalid. Give 'train' or None.")
    sequences = []
    for entry in _find_entries(data, SequenceFinder(box is None, split == "train", format, track)):
        if isinstance(entry, SequenceError):
            raise InputError(entry.message)
        sequences.append(entry)
    if box is None or not isinstance(data, str | Path):
        return sequences
    if len(sequences) > 1:
        raise InputError(f"`box` is for one video, but {data} holds {len(sequences)} sequences. Omit it.")
    boxes = np.full_like(sequences[0].boxes, np.nan)
    boxes[0] = validate_box(box, *sequences[0].frame_size)
    return [replace(sequences[0].replace_boxes(boxes), has_ground_truth=False)]


def read_dataset(data: Data, *, format: str | None = None, track: int | None = None) -> Dataset:
    """Read `data` as `read_sequences` does, but continue after an invalid sequence.

    Raises:
        InputError: If `data` has no sequence, or `format` or `track` does not fit it.
    """
    if isinstance(data, Dataset) and format is None and track is None:
        return data
    entries = list(_find_entries(data, SequenceFinder(True, False, format, track)))
    return Dataset(
        [entry for entry in entries if isinstance(entry, TrackingSequence)],
        [entry for entry in entries if isinstance(entry, SequenceError)],
        Path(data) if isinstance(data, str | Path) else None,
    )


def _find_entries(data: Data, finder: SequenceFinder) -> Iterator[Entry]:
    """Yield the entries of `data`, with a number appended to each repeated name."""
    if not isinstance(data, str | Path):
        if finder.format_name is not None or finder.track is not None:
            raise InputError("`format` and `track` apply to a path, but these sequences have been read already.")
        yield from data
        return
    if finder.format_name is not None:
        DATASET_FORMATS.get_required(finder.format_name)
    check_source_exists(Path(data))
    root, name_counts, may_have_tracks = Path(data).absolute(), Counter[str](), False
    for entry in finder.find_sequences(root):
        name_counts[entry.name] += 1
        if isinstance(entry, TrackingSequence) and (occurrence := name_counts[entry.name]) > 1:
            entry = replace(entry, name=f"{entry.name} ({occurrence})")
        may_have_tracks |= isinstance(entry, SequenceError) or DATASET_FORMATS[entry.dataset].has_tracks
        yield entry
    if not name_counts:
        if list_images(root):
            find_media(root)  # Raises the more specific error, if there is one.
        raise InputError(f"{data} holds no video and no directory of images. Give a directory of sequences.")
    if finder.track is not None and not may_have_tracks:
        raise InputError(f"`track` is for CVAT and MOTChallenge files, but {data} has none. Omit it.")
