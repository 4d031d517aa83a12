"""Tracking sequences as training data."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from siamedge.data.sequence import TrackingSequence
from siamedge.runtime.errors import InputError
from siamedge.runtime.files import write_atomically
from siamedge.runtime.progress import create_progress_bar
from siamedge.training.sources.table import Annotation, TargetTable


def unpack_frames(sequence: TrackingSequence, frames_directory: Path) -> TrackingSequence:
    """Return `sequence` with its video decoded to JPEG files under `frames_directory`, for fast random access."""
    if not isinstance(sequence.media, Path):
        return sequence
    directory = frames_directory / sequence.media_hash
    files = tuple(directory / f"{index}.jpg" for index in range(len(sequence)))
    if missing_indices := {index for index, file in enumerate(files) if not file.exists()}:
        for index, frame in create_progress_bar(
            sequence.read_frames(missing_indices), f"Unpacking {sequence.name!r}", len(missing_indices)
        ):
            with write_atomically(files[index]) as path:
                path.write_bytes(cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, 95])[1].tobytes())
    return replace(sequence, media=files)


def tabulate_sequences(name: str, sequences: list[TrackingSequence], frames_directory: Path) -> TargetTable:
    """Return one target for each of `sequences` that has two boxes. Videos are unpacked into `frames_directory`.

    Raises:
        InputError: If no sequence has two boxes.
    """

    def list_annotations(sequence: TrackingSequence) -> list[Annotation]:
        assert isinstance(sequence.media, tuple)
        indices = np.flatnonzero(sequence.is_valid_start).tolist()
        return [Annotation(str(sequence.media[index]), tuple(sequence.boxes[index]), index) for index in indices]

    usable = [sequence for sequence in sequences if sequence.is_valid_start.sum() > 1]
    if not usable:
        raise InputError(
            f"No sequence in {name} has boxes for two frames, and it is not a COCO, VOC, ImageNet or pysot dataset. "
            "Training needs ground truth."
        )
    return TargetTable(
        name, Path(), (list_annotations(unpack_frames(sequence, frames_directory)) for sequence in usable)
    )
