"""Plain directories: a video or numbered images, and a box file. The other built-in formats extend this one."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from siamedge.data.boxfile import compute_enclosing_boxes, read_flags
from siamedge.data.formats.base import AnnotatedMedia, DatasetFormat, DatasetLocation
from siamedge.data.sequence import Media, SequenceError, TrackingSequence, count_frames
from siamedge.runtime.errors import InputError
from siamedge.runtime.io.layout import ABSENCE_FLAGS

TRAINING_SPLIT_NAMES = {"train", "training"}
HELD_OUT_SPLIT_NAMES = {"val", "valid", "validation", "test", "testing"}


class DirectoryFormat(DatasetFormat):
    """Matches every box file. The file has one region for each frame, or only the first."""

    def matches(self, location: DatasetLocation) -> bool:
        return location.target is not None and self.matches_target(location, location.target)

    def matches_target(self, location: DatasetLocation, target: AnnotatedMedia) -> bool:
        """Return whether the box file of `target` is in this format."""
        return True

    def can_read(self, location: DatasetLocation) -> bool:
        return location.target is not None or self.matches(location)

    def select_training_subdirectories(self, directory: Path) -> list[Path] | None:
        names = {entry.name.lower(): entry for entry in directory.iterdir() if entry.is_dir()}
        training = [names[name] for name in sorted(TRAINING_SPLIT_NAMES & names.keys())]
        return training if training and HELD_OUT_SPLIT_NAMES & names.keys() else None

    def read_sequences(self, location: DatasetLocation) -> Iterator[TrackingSequence | SequenceError]:
        assert location.target is not None
        yield self.read_target(location.target)

    def select_annotated_frames(self, target: AnnotatedMedia) -> Media:
        """Return the part of `target.media` that the box file covers."""
        return target.media

    def get_frame_limit(self, target: AnnotatedMedia) -> int | None:
        """Return the frame count at which the dataset's toolkit cuts `target`, or None."""
        return None

    def read_attributes(self, target: AnnotatedMedia) -> tuple[str, ...]:
        """Return the dataset's attributes of `target`."""
        return ()

    def read_target(self, target: AnnotatedMedia) -> TrackingSequence:
        """Return the sequence of `target`, with NaN boxes in the frames that are flagged as absent.

        Raises:
            InputError: If the box file has no valid box, or its row count is neither 1 nor the frame count.
        """
        file, regions, media = target.box_file, target.regions, self.select_annotated_frames(target)
        frame_count = count_frames(media, len(regions))
        if frame_limit := self.get_frame_limit(target):
            frame_count, regions = min(frame_count, frame_limit), regions[:frame_limit]
            media = media if isinstance(media, Path) else media[:frame_limit]
        if len(regions) == frame_count + 1 and not regions[-1].any():  # Some copies of OTB's Board end with zeros.
            regions = regions[:-1]
        if len(regions) not in (1, frame_count):
            raise InputError(
                f"{file} has {len(regions)} boxes, but there are {frame_count} frames. Give one box for each frame."
            )

        has_ground_truth = len(regions) > 1
        boxes = np.full((frame_count, 4), np.nan)
        boxes[: len(regions)] = compute_enclosing_boxes(regions)
        is_absent = ~(boxes[:, 2:].min(1) > 0)
        for flag_file, absent_value in ABSENCE_FLAGS.items():
            if has_ground_truth and (file.parent / flag_file).is_file():
                is_absent[1:] |= read_flags(file.parent / flag_file, frame_count, frame_limit)[1:] == absent_value
        boxes[is_absent] = np.nan
        if is_absent.all():
            raise InputError(f"{file} has no box with a width and a height. Give x,y,w,h for each frame.")
        boxes[:, :2] -= self.pixel_origin
        polygons = None
        if regions.shape[1] == 8:
            polygons = np.full((frame_count, 8), np.nan)
            polygons[: len(regions)] = regions - self.pixel_origin
        return TrackingSequence(
            target.name,
            media,
            boxes,
            has_ground_truth,
            polygons,
            masks=target.masks if has_ground_truth else None,
            attributes=self.read_attributes(target),
            annotation_file=file,
        )
