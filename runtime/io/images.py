"""Selecting, ordering and reading the image files of a sequence."""

import re
import struct
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np

from siamedge.runtime.errors import InputError

NUMBER = re.compile(r"\d+(?:\.\d+)*")
SUFFIX_SYNONYMS = {".jpeg": ".jpg", ".tiff": ".tif"}
TIFF_SUFFIXES = (".tif", ".tiff")


def format_names(files: Iterable[Path], limit: int = 4) -> str:
    """Return the first `limit` names of `files`, for an error message."""
    names = [file.name for file in files]
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def parse_frame_numbers(stem: str) -> tuple[Decimal, ...]:
    """Return the numbers in a file's `stem`. 0.05 is one number, and 12.30.59 is three."""
    numbers = NUMBER.findall(stem)
    return tuple(Decimal(part) for text in numbers for part in (text.split(".") if text.count(".") > 1 else [text]))


def select_frames(images: list[Path]) -> list[Path]:
    """Return the frames among the `images` of one directory, ordered by the numbers in their names.

    An image without a number, such as cover.jpg, is not a frame.

    Raises:
        InputError: If the numbered images are not one series with one image for each number.
    """
    numbers = {image: key for image in images if (key := parse_frame_numbers(image.stem))}
    frames = sorted(numbers, key=numbers.__getitem__)
    series: dict[tuple[str, str], Path] = {}
    for frame in frames:
        prefix, suffix = NUMBER.split(frame.stem.lower())[0], frame.suffix.lower()
        series.setdefault((prefix, SUFFIX_SYNONYMS.get(suffix, suffix)), frame)
    if len(series) > 1:
        raise InputError(
            f"{frames[0].parent} has {len(series)} series of numbered images, starting with "
            f"{format_names(series.values())}. Keep only the frames in that directory."
        )
    # Where the text after the first number varies, as in "7 (2).jpg", that number alone must identify a frame.
    key_length = None if len({NUMBER.sub("0", frame.stem.lower()) for frame in frames}) == 1 else 1
    for previous, frame in pairwise(frames):
        if numbers[previous][:key_length] == numbers[frame][:key_length]:
            raise InputError(
                f"{frame.parent} has two images with one frame number: {format_names((previous, frame))}. "
                "Keep one image for each number."
            )
    return frames


def count_tiff_pages(data: bytes | memoryview, limit: int) -> int:
    """Return the number of image file directories in TIFF `data`, up to `limit`, or 0 for another format."""
    order = {b"II": "<", b"MM": ">"}.get(bytes(data[:2]))
    page_count = 0
    with suppress(struct.error, OverflowError):
        is_bigtiff = order and struct.unpack_from(f"{order}H", data, 2)[0] == 43
        position, offset_type, count_type, entry_bytes = (8, "Q", "Q", 20) if is_bigtiff else (4, "I", "H", 12)
        while order and page_count < limit and (offset := struct.unpack_from(order + offset_type, data, position)[0]):
            entry_count = struct.unpack_from(order + count_type, data, offset)[0]
            position, page_count = offset + struct.calcsize(count_type) + entry_count * entry_bytes, page_count + 1
    return page_count


def read_image(path: Path, max_pages: int = 2) -> np.ndarray:
    """Return the image `path` as uint8 or uint16 BGR.

    Raises:
        InputError: If it is damaged, or a TIFF with more than `max_pages`. The default allows for a thumbnail.
    """
    data = np.fromfile(path, np.uint8)
    if count_tiff_pages(data.data, max_pages + 1) > max_pages:
        raise InputError(f"{path} is a multi-page TIFF. Split it into one numbered image file for each frame.")
    try:
        image = cv2.imdecode(data, cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    except cv2.error:
        image = None
    if image is None:
        raise InputError(f"{path} is damaged or not an image. Replace it, or remove it from the directory.")
    return image
