"""Video files and directories of images. No frame is dropped."""

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import filterfalse, islice
from pathlib import Path
from typing import TypeVar

import av
import numpy as np

from siamedge.runtime.errors import InputError
from siamedge.runtime.io.container import DEFAULT_FPS, FileDecoder, FrameConverter, get_frame_rate, open_container
from siamedge.runtime.io.images import TIFF_SUFFIXES, format_names, read_image, select_frames
from siamedge.runtime.io.layout import FRAME_DIRECTORIES, IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_annotated_video
from siamedge.runtime.io.redaction import redact_credentials
from siamedge.runtime.preprocessing.frames import Frame

T = TypeVar("T")


class FrameSource(ABC):
    """An iterable of frames. `dropped` counts the frames of a live source that the reader was too slow for."""

    name: str
    fps = DEFAULT_FPS
    length: int | None = None
    """The declared frame count, which can be an estimate."""
    is_live = False
    dropped = 0

    @abstractmethod
    def __iter__(self) -> Generator[np.ndarray, None, None]: ...


class FileFrameSource(FrameSource):
    """A source that can be read repeatedly and selectively."""

    @abstractmethod
    def read_frames(self, indices: Collection[int] | None = None) -> Generator[tuple[int, np.ndarray], None, None]:
        """Yield (index, frame) in order for `indices`, or for all frames."""

    def read_unconverted_frames(
        self, indices: Collection[int] | None = None
    ) -> Generator[tuple[int, Frame], None, None]:
        """As `read_frames`, but YUV 4:2:0 video yields `YuvFrame`s, of which a tracker converts only its crops."""
        return self.read_frames(indices)

    def __iter__(self) -> Generator[np.ndarray, None, None]:
        return (frame for _, frame in self.read_frames())


class VideoFile(FileFrameSource):
    """A video at a path or an HTTP URL. `name` replaces `address` in error messages."""

    def __init__(self, address: Path | str, name: str | None = None) -> None:
        # An absolute path cannot be parsed as a protocol.
        self._address = str(address.absolute()) if isinstance(address, Path) else address
        self.name = name or str(address)
        if isinstance(address, Path) and address.suffix.lower() in TIFF_SUFFIXES:
            read_image(address, max_pages=1)  # FFmpeg would decode only the first page.
        with self._open() as container:
            stream = container.streams.video[0]
            self.fps = get_frame_rate(stream)
            self.length = stream.frames or round((container.duration or 0) / av.time_base * self.fps) or None

    def _open(self) -> av.container.InputContainer:
        if container := open_container(self._address):
            return container
        raise InputError(f"{self.name} is not a video that FFmpeg can read. Check that the file is complete.")

    def _decode_frames(self) -> Generator[av.VideoFrame, None, None]:
        frame_count = 0
        with self._open() as container:
            decoder = FileDecoder(container)
            for frame in decoder.decode_frames():
                frame_count += 1
                yield frame
            if decoder.is_truncated():
                raise InputError(
                    f"{self.name} ends after {frame_count} of its {self.length} frames. Copy the video again."
                )
        if decoder.is_damaged or not frame_count:
            raise InputError(
                f"Frame {frame_count + 1} of {self.name} cannot be decoded. Repair or copy the video again."
            )

    def count_frames(self, expected_count: int | None = None) -> int:
        """Return the number of frames. The video is decoded unless it declares `expected_count` frames."""
        return (
            expected_count
            if expected_count and self.length == expected_count
            else sum(1 for _ in self._decode_frames())
        )

    def read_frames(self, indices: Collection[int] | None = None) -> Generator[tuple[int, np.ndarray], None, None]:
        return self._select_frames(indices, FrameConverter().convert)

    def read_unconverted_frames(
        self, indices: Collection[int] | None = None
    ) -> Generator[tuple[int, Frame], None, None]:
        return self._select_frames(indices, FrameConverter().wrap)

    def _select_frames(
        self, indices: Collection[int] | None, convert: Callable[[av.VideoFrame], T]
    ) -> Generator[tuple[int, T], None, None]:
        last_index = None if indices is None else max(indices, default=0)
        with closing(self._decode_frames()) as frames:
            for index, frame in enumerate(frames):
                if indices is None or index in indices:
                    yield index, convert(frame)
                if index == last_index:
                    return


class ImageSequence(FileFrameSource):
    """Image files, one for each frame."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files, self.name, self.length = files, str(files[0].parent), len(files)

    def read_frames(self, indices: Collection[int] | None = None) -> Generator[tuple[int, np.ndarray], None, None]:
        selected_indices = range(len(self.files)) if indices is None else sorted(indices)
        return ((index, read_image(self.files[index])) for index in selected_indices)


def list_visible_entries(directory: Path) -> list[Path]:
    """Return the entries of `directory` in natural order, without hidden files and macOS archive metadata."""
    from natsort import natsorted, ns  # Slow to import, and not needed for a video.

    entries = (entry for entry in directory.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    return natsorted(entries, key=lambda entry: entry.name, alg=ns.IGNORECASE)


def _list_files(directory: Path, suffixes: Collection[str]) -> list[Path]:
    return sorted(path for path in directory.iterdir() if path.suffix.lower() in suffixes and path.name[0] != ".")


def list_videos(directory: Path, limit: int | None = None) -> list[Path]:
    """Return up to `limit` videos in `directory`, except the annotated ones that `track` wrote."""
    from natsort import natsorted, ns

    videos = natsorted(_list_files(directory, VIDEO_SUFFIXES), key=lambda video: video.name, alg=ns.IGNORECASE)
    return list(islice(filterfalse(is_annotated_video, videos), limit))


def list_images(directory: Path) -> list[Path]:
    """Return the images in a subdirectory of `directory` such as img/, or else those in `directory` itself."""
    subdirectories = sorted(
        path for path in directory.iterdir() if path.name.lower() in FRAME_DIRECTORIES and path.is_dir()
    )
    candidates = [images for path in subdirectories if (images := _list_files(path, IMAGE_SUFFIXES))]
    if len(candidates) > 1:
        names = format_names(images[0].parent for images in candidates)
        raise InputError(f"{directory} has several directories of frames: {names}. Keep one, or give its path.")
    return candidates[0] if candidates else _list_files(directory, IMAGE_SUFFIXES)


def find_media(directory: Path, expected_count: int | None = None) -> Path | tuple[Path, ...]:
    """Return the one recording in `directory`: a video, or the frames in order.

    Args:
        directory: The directory of one sequence.
        expected_count: The number of annotated frames, which decides between numbered images and a video.

    Raises:
        InputError: If there is no recording, or it is not clear which files are the frames.
    """
    images, videos = list_images(directory), list_videos(directory)
    if len(images) == 1 and not videos:
        read_image(images[0], max_pages=1)
        return (images[0],)
    frames = select_frames(images)
    if frames and (not videos or frames[0].parent != directory or len(frames) == expected_count):
        return tuple(frames)
    if len(videos) == 1:
        if len(frames) < 2:
            return videos[0]
        video_count = VideoFile(videos[0]).count_frames(expected_count or len(frames))
        if video_count in (expected_count, len(frames)):  # With equal counts, the images are the extracted video.
            return videos[0] if video_count == expected_count else tuple(frames)
    if not videos:
        unnumbered = f" The names {format_names(images)} have no frame numbers." if images else ""
        raise InputError(f"{directory} holds no video and no numbered images.{unnumbered}")
    names = " and ".join(format_names(files) for files in (videos, frames) if files)
    raise InputError(f"{directory} holds several recordings: {names}. Give one video, or keep only one in it.")


def check_source_exists(path: Path) -> None:
    """Raise an InputError, without credentials, if the video or directory `path` does not exist."""
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a long name, and quotes it)
        raise InputError(f"{redact_credentials(str(path))} does not exist. Give a video or a directory.")


def open_file_source(path: Path) -> FileFrameSource:
    """Open a video, a directory of images, or a directory with one video.

    Raises:
        InputError: If `path` does not exist, or is not exactly one readable recording.
    """
    check_source_exists(path)
    media = find_media(path) if path.is_dir() else path
    return VideoFile(media) if isinstance(media, Path) else ImageSequence(media)


def read_ahead(items: Iterable[T], depth: int = 2) -> Generator[T, None, None]:
    """Yield `items`, which a background thread prefetches up to `depth` ahead."""
    iterator: Iterator[T] = iter(items)
    with ThreadPoolExecutor(1, "siamedge-read") as pool:
        pending = deque(pool.submit(next, iterator, None) for _ in range(depth))
        while (item := pending.popleft().result()) is not None:
            pending.append(pool.submit(next, iterator, None))
            yield item
