"""Reading the datasets of a training run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from siamedge.data.datasets import Data, list_data_paths, read_sequences
from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation.holdout import split_holdout
from siamedge.runtime.io.video import check_source_exists
from siamedge.training.sources.coco import read_coco
from siamedge.training.sources.pysot import read_pysot
from siamedge.training.sources.sequences import tabulate_sequences
from siamedge.training.sources.table import TargetTable
from siamedge.training.sources.voc import read_voc

TrainingData = Data | list[str | Path] | tuple[str | Path, ...]


@dataclass(frozen=True)
class SequenceDataset:
    """Tracking sequences, whose videos are not yet unpacked."""

    name: str
    sequences: list[TrackingSequence]


@dataclass
class Datasets:
    """The datasets to train on, the sequences to validate on, and the paths that both were read from."""

    training: list[SequenceDataset | TargetTable] = field(default_factory=list)
    validation: list[TrackingSequence] = field(default_factory=list)
    paths: list[str | Path] = field(default_factory=list)

    def summarize_for_hashing(self) -> Any:
        """Return what identifies the training data. For one dataset of sequences it is the value of format 1."""
        summaries = [
            dataset.compute_hash()
            if isinstance(dataset, TargetTable)
            else [(sequence.name, sequence.boxes_hash) for sequence in dataset.sequences]
            for dataset in self.training
        ]
        return summaries[0] if len(summaries) == 1 else summaries

    def create_tables(self, frames_directory: Path) -> list[TargetTable]:
        """Return the table of each training dataset, unpacking videos into `frames_directory`."""
        return [
            dataset
            if isinstance(dataset, TargetTable)
            else tabulate_sequences(dataset.name, dataset.sequences, frames_directory)
            for dataset in self.training
        ]


def read_datasets(data: TrainingData, validation_data: Data | None, frame_aspect_ratio: float | None) -> Datasets:
    """Read the training split of each dataset in `data`, and `validation_data` or else their validation sequences.

    Raises:
        InputError: If a dataset is missing or invalid.
    """
    items: list[Any] = [data] if isinstance(data, str | Path) else list(data)
    datasets = Datasets()
    for item in [items] if all(isinstance(item, TrackingSequence) for item in items) else items:
        name = "`data`"
        if isinstance(item, str | Path):
            name = str(item)
            check_source_exists(path := Path(item))
            if tables := read_pysot(path, frame_aspect_ratio) or read_coco(path) or read_voc(path):
                datasets.training += tables
                datasets.paths.append(path)
                continue
        training, validation = _read_splits(item, needs_validation=not validation_data)
        datasets.training.append(SequenceDataset(name, training))
        datasets.validation += validation
        datasets.paths += list_data_paths(item, training + validation)
    if validation_data:
        datasets.validation = _read_annotated(validation_data)
        datasets.paths += list_data_paths(validation_data, datasets.validation)
    return datasets


def _read_annotated(data: Data, split: Literal["train"] | None = None) -> list[TrackingSequence]:
    return [sequence for sequence in read_sequences(data, split=split) if sequence.has_ground_truth]


def _read_splits(data: Data, needs_validation: bool) -> tuple[list[TrackingSequence], list[TrackingSequence]]:
    """Return the annotated training and validation sequences of one dataset."""
    if isinstance(data, str | Path) and Path(data, "train").is_dir():
        if needs_validation and Path(data, "val").is_dir():
            return _read_annotated(Path(data, "train")), _read_annotated(Path(data, "val"))
        data = Path(data, "train")
    sequences = _read_annotated(data, "train")
    return split_holdout(sequences, "training") if needs_validation else (sequences, [])
