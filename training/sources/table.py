"""The annotated images of one training dataset, in arrays that data loader processes share without copying."""

import hashlib
import math
import os
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from siamedge.runtime.boxes import Box
from siamedge.runtime.errors import InputError
from siamedge.runtime.io.images import read_image

MIN_VISIBLE_PX = 2


class Annotation(NamedTuple):
    """One target's box in one image.

    Attributes:
        file: The image, relative to the table's `root`.
        box: The 0-based x, y, w, h.
        frame_index: The image's index in its video.
        image_size: The width and height that `box` refers to, or zeros for those of the file.
    """

    file: str
    box: tuple[float, float, float, float]
    frame_index: int = 0
    image_size: tuple[float, float] = (0, 0)

    @property
    def is_visible(self) -> bool:
        """Whether `box` is finite and has at least `MIN_VISIBLE_PX` inside the image along both axes."""
        x, y, w, h = self.box
        width, height = (side or math.inf for side in self.image_size)
        return (
            math.isfinite(x + y + w + h)
            and min(min(x + w, width) - max(x, 0), min(y + h, height) - max(y, 0)) >= MIN_VISIBLE_PX
        )


class TargetTable:
    """One row for each annotation. A target is a run of rows: one for a still image, and many for a video.

    Args:
        name: The dataset's path, for messages.
        root: The directory that the files are relative to.
        targets: The annotations of each target. Invisible ones are dropped, and counted in `dropped_count`.

    Raises:
        InputError: If no annotation is visible, or an image file is missing.
    """

    def __init__(self, name: str, root: Path, targets: Iterable[Iterable[Annotation]]) -> None:
        self.name, self._root, self.dropped_count = name, root, 0
        files, values, starts = list[bytes](), array("d"), [0]
        for target in targets:
            for annotation in target:
                if annotation.is_visible:
                    files.append(os.fsencode(annotation.file))
                    values.extend((*annotation.box, annotation.frame_index, *annotation.image_size))
                else:
                    self.dropped_count += 1
            if len(files) > starts[-1]:
                starts.append(len(files))
        if not files:
            raise InputError(f"{name} has no box of at least {MIN_VISIBLE_PX}×{MIN_VISIBLE_PX} pixels in an image.")
        if missing_files := [file for file in dict.fromkeys(files) if not (root / os.fsdecode(file)).is_file()]:
            raise InputError(
                f"{name} has boxes for images that do not exist ({len(missing_files)} in all), such as "
                f"{root / os.fsdecode(missing_files[0])}. Add the images, or remove their annotations."
            )
        self._files, self._starts, self._values = np.array(files), np.array(starts), np.array(values).reshape(-1, 7)

    @property
    def target_count(self) -> int:
        return len(self._starts) - 1

    @property
    def box_count(self) -> int:
        return len(self._files)

    def compute_hash(self) -> str:
        """Return a hash of the annotations and the relative file names."""
        digest = hashlib.sha256()
        for column in (self._files, self._starts, self._values):
            digest.update(column.data)
        return digest.hexdigest()

    def sample_rows(self, rng: np.random.Generator, max_gap_frames: int) -> tuple[int, int]:
        """Return the rows of a template and a search image of one target, at most `max_gap_frames` apart."""
        target_index = rng.integers(self.target_count)
        rows = np.arange(*self._starts[target_index : target_index + 2])
        template_row = rng.choice(rows)
        gaps = np.abs(self._values[rows, 4] - self._values[template_row, 4])
        return template_row, rng.choice(rows[gaps <= max_gap_frames])

    def read_row(self, row: int) -> tuple[np.ndarray, Box]:
        """Return the BGR image of `row`, and the box in its pixels."""
        path = self._root / os.fsdecode(self._files[row])
        image, box, size = read_image(path), self._values[row, :4], self._values[row, 5:]
        if size.all() and image.shape[1::-1] != tuple(size):
            if image.shape[:2] == tuple(size):  # The annotation tool may have ignored the EXIF orientation.
                stored = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
                assert stored is not None
                image = stored
            box = box * np.tile(image.shape[1::-1] / size, 2)
        return image, Box(*box)
