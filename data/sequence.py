"""One target in one recording."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np

from siamedge.data.regions import Region, compute_area_preserving_boxes
from siamedge.runtime.bundle.settings import FrozenModel
from siamedge.runtime.errors import InputError, summarize_error
from siamedge.runtime.files import compute_digest, hash_file
from siamedge.runtime.io.video import FileFrameSource, ImageSequence, VideoFile, read_ahead
from siamedge.runtime.preprocessing.frames import Frame

Media = Path | tuple[Path, ...]
DEFAULT_FORMAT = "directory"
SAMPLED_IMAGE_COUNT = 16
T = TypeVar("T")


class SequenceError(FrozenModel):
    """Why the sequence `name` could not be read, tracked or scored."""

    name: str
    message: str

    def __str__(self) -> str:
        return self.message if self.message.startswith(f"{self.name} ") else f"{self.name}: {self.message}"


def capture_error(name: str, function: Callable[..., T], *arguments: object) -> T | SequenceError:
    """Return `function(*arguments)`, or the error that the files of the sequence `name` caused in it."""
    try:
        return function(*arguments)
    except InputError as error:
        return SequenceError(name=name, message=str(error))
    except OSError as error:
        return SequenceError(name=name, message=f"{summarize_error(error)}.")


def count_frames(media: Media, expected_count: int | None = None) -> int:
    """Return the frame count of `media`. A video is decoded unless it declares `expected_count` frames."""
    return VideoFile(media).count_frames(expected_count) if isinstance(media, Path) else len(media)


@dataclass(frozen=True, eq=False)
class TrackingSequence:
    """The frames of a recording, and one target's box in each."""

    name: str
    media: Media
    """A video, or image files."""
    boxes: np.ndarray
    """(frames, 4), 0-based. NaN where the target is absent or its position is unknown."""
    has_ground_truth: bool = False
    """Whether `boxes` are the ground truth of the whole sequence."""
    polygons: np.ndarray | None = None
    """(frames, 8) corners, where the ground truth has them."""
    dataset: str = DEFAULT_FORMAT
    """The name of the sequence's format in `DATASET_FORMATS`."""
    frame_stride: int = 1
    """Frame i is frame i × frame_stride of `media`."""
    masks: tuple[Region, ...] | None = field(default=None, repr=False, kw_only=True)
    """Each frame's region, where the ground truth has segmentation masks. `boxes` enclose them."""
    anchors: np.ndarray | None = field(default=None, repr=False, kw_only=True)
    """For VOT's anchor protocol, 1 in each frame that starts a forward run, -1 for a backward run, and otherwise 0."""
    attributes: tuple[str, ...] = field(default=(), kw_only=True)
    """The dataset's names for what is difficult in the sequence."""
    annotation_file: Path | None = field(default=None, kw_only=True)
    file_hashes: dict[Path, str] = field(default_factory=dict, repr=False, kw_only=True)
    """Shared with the sequences that `replace` derives from this one, so that each file is read once."""

    def __len__(self) -> int:
        return len(self.boxes)

    @property
    def has_box(self) -> np.ndarray:
        """A boolean mask of the frames that have a box."""
        return np.isfinite(self.boxes).all(1)

    @cached_property
    def reference_boxes(self) -> np.ndarray:
        """The boxes that `evaluate` starts from and scores against. A polygon's has its area, unlike in `boxes`."""
        if self.polygons is None:
            return self.boxes
        return np.where(self.has_box[:, None], compute_area_preserving_boxes(self.polygons), np.nan)

    @property
    def regions(self) -> "np.ndarray | tuple[Region, ...]":
        """The most exact annotation of each frame: its mask, polygon or box."""
        return self.masks or (self.boxes if self.polygons is None else self.polygons)

    @property
    def is_valid_start(self) -> np.ndarray:
        """A boolean mask of the frames whose box has at least 2×2 pixels inside the frame."""
        visible_size = np.minimum(self.boxes[:, :2] + self.boxes[:, 2:], self.frame_size) - np.maximum(
            self.boxes[:, :2], 0
        )
        return (visible_size >= 2).all(1)

    def open_source(self) -> FileFrameSource:
        """Return a reader of `media`."""
        return VideoFile(self.media) if isinstance(self.media, Path) else ImageSequence(self.media)

    def read_frames(self, indices: Collection[int] | None = None) -> Iterator[tuple[int, np.ndarray]]:
        """Yield (index, frame) for `indices`, or for all frames, decoding ahead in a thread.

        Raises:
            InputError: If the media is damaged or ends before the last index.
        """
        yield from self._read_media(self.open_source().read_frames, indices)

    def read_unconverted_frames(self, indices: Collection[int] | None = None) -> Iterator[tuple[int, Frame]]:
        """Yield as `read_frames` does, but leave a video's frames in YUV, of which a tracker converts only its crop."""
        yield from self._read_media(self.open_source().read_unconverted_frames, indices)

    def _read_media(
        self, read_source: Callable[[set[int]], Iterator[tuple[int, T]]], indices: Collection[int] | None
    ) -> Iterator[tuple[int, T]]:
        last_index, index = len(self) - 1 if indices is None else max(indices, default=-1), -1
        media_indices = {index * self.frame_stride for index in (range(len(self)) if indices is None else indices)}
        for media_index, frame in read_ahead(read_source(media_indices)):
            index = media_index // self.frame_stride
            yield index, frame
        if index < last_index:
            raise InputError(f"{self.name} has {len(self)} boxes, but its video ends before frame {last_index + 1}.")

    @cached_property
    def frame_size(self) -> tuple[int, int]:
        """The first frame's width and height in pixels."""
        height, width = next(iter(self.open_source())).shape[:2]
        return width, height

    def _hash_file(self, file: Path) -> str:
        if file not in self.file_hashes:
            self.file_hashes[file] = hash_file(file)
        return self.file_hashes[file]

    @cached_property
    def media_hash(self) -> str:
        """The hash of the full content of the video or of every image."""
        if isinstance(self.media, Path):
            return self._hash_file(self.media)[:32]
        return compute_digest([self._hash_file(file) for file in self.media])

    @cached_property
    def sampled_media_hash(self) -> str:
        """Format 1's `media_hash`, which covers every image's size but the content of only some."""
        if isinstance(self.media, Path):
            return self.media_hash
        sample = self.media[:: max(1, len(self.media) // SAMPLED_IMAGE_COUNT)]
        return compute_digest([file.stat().st_size for file in self.media], [self._hash_file(file) for file in sample])

    @cached_property
    def boxes_hash(self) -> str:
        return compute_digest(self.boxes.round(3).tolist())

    @property
    def fingerprint(self) -> str:
        """The hash of the media and the boxes."""
        return compute_digest(self.media_hash, self.boxes_hash)

    @property
    def sampled_fingerprint(self) -> str:
        """Format 1's `fingerprint`."""
        return compute_digest(self.sampled_media_hash, self.boxes_hash)

    def matches_fingerprints(self, fingerprints: Collection[str]) -> bool:
        """Return whether `fingerprints`, as a manifest of any format stores them, include this sequence."""
        return bool(fingerprints) and not (self.content_fingerprints | {self.sampled_media_hash}).isdisjoint(
            fingerprints
        )

    @cached_property
    def content_fingerprints(self) -> set[str]:
        """Hashes that identify a renamed copy: that of the media and, for a re-encoded copy, that of the box motion."""
        has_motion = self.has_ground_truth and np.ptp(self.boxes[self.has_box], axis=0).any()
        deltas = np.diff(self.boxes, axis=0).round(2) + 0.0  # Independent of the pixel origin.
        return {self.media_hash, *([compute_digest(deltas.tolist())] if has_motion else [])}

    def replace_boxes(self, boxes: np.ndarray) -> "TrackingSequence":
        """Return this sequence with `boxes`, and without the annotations that belong to its own boxes."""
        return replace(self, boxes=boxes, polygons=None, masks=None, anchors=None)

    def slice_frames(self, start: int, stop: int) -> "TrackingSequence":
        """Return this sequence truncated at index `stop`, with NaN boxes before index `start`."""
        boxes = self.boxes[:stop].copy()
        boxes[:start] = np.nan
        return replace(self.replace_boxes(boxes), name=f"{self.name} (frames {start + 1} to {stop})")

    def subsample_frames(self, stride: int) -> "TrackingSequence":
        """Return every `stride`-th frame, which multiplies the target's speed by `stride`."""
        name = f"{self.name} (at {stride}×)"
        return replace(self.replace_boxes(self.boxes[::stride]), name=name, frame_stride=self.frame_stride * stride)
