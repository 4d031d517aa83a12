"""The XML export "CVAT for video 1.1"."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from siamedge.data.boxfile import convert_to_corners
from siamedge.data.formats.base import DatasetFormat, DatasetLocation
from siamedge.data.formats.tracks import create_track_sequence, select_track
from siamedge.data.sequence import Media, TrackingSequence
from siamedge.runtime.errors import InputError, summarize_error
from siamedge.runtime.io.video import find_media

ANNOTATION_FILE = "annotations.xml"
EXPORTED_FRAME_NAME = re.compile(r"frame_(\d+)")


class CvatFormat(DatasetFormat):
    """Matches an annotations.xml with tracks, beside images/ or a video."""

    has_tracks = True

    def matches(self, location: DatasetLocation) -> bool:
        # A box file beside the export is the user's own conversion of it, and takes precedence.
        if not self.can_read(location) or location.has_any_entry("groundtruth.txt", "groundtruth_rect.txt"):
            return False
        return b"<track " in (location.directory / ANNOTATION_FILE).read_bytes()

    def can_read(self, location: DatasetLocation) -> bool:
        return location.target is None and (location.directory / ANNOTATION_FILE).is_file()

    def read_sequences(self, location: DatasetLocation) -> Iterator[TrackingSequence]:
        file, media = location.directory / ANNOTATION_FILE, find_media(location.directory)
        try:
            root = ElementTree.parse(file).getroot()
            if len(root.findall("meta/project/tasks/task")) > 1:
                raise InputError(f"{file} holds several tasks of a project. Export each task to its own directory.")
            tracks = {
                int(track.attrib["id"]): [box for box in track.findall("box") if box.get("outside") != "1"]
                for track in root.findall("track[box]")
            }
            boxes = tracks[select_track(file, {key: len(track) for key, track in tracks.items()}, location.track)]
            is_rotated = any(float(box.get("rotation", 0)) for box in boxes)
            regions = [_read_region(box, is_rotated) for box in boxes]
            indices = _find_frame_indices(root, media, [int(box.attrib["frame"]) for box in boxes])
        except InputError:
            raise
        except (ElementTree.ParseError, KeyError, ValueError) as error:
            raise InputError(
                f"{file} is not a valid CVAT export: {summarize_error(error)}. Export it again."
            ) from error
        yield create_track_sequence(location.directory.name, media, file, zip(indices, regions, strict=True))


def _read_region(element: ElementTree.Element, as_polygon: bool) -> np.ndarray:
    left, top, right, bottom = (float(element.attrib[name]) for name in ("xtl", "ytl", "xbr", "ybr"))
    box = np.array([left, top, right - left, bottom - top])
    if not as_polygon:
        return box
    angle = math.radians(float(element.get("rotation", 0)))  # Clockwise, about the center.
    rotation = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    center = box[:2] + box[2:] / 2
    return ((convert_to_corners(box).reshape(4, 2) - center) @ rotation + center).ravel()


def _find_frame_indices(root: ElementTree.Element, media: Media, frame_numbers: list[int]) -> list[int]:
    """Return the index in `media` of each frame of the source video, or -1 for a frame that was not exported.

    A task or a job may cover only a range of the source, at a step, and then only those images are exported.
    """
    if isinstance(media, Path):
        return frame_numbers
    names = [EXPORTED_FRAME_NAME.fullmatch(image.stem) for image in media]
    start = int(root.findtext("meta//start_frame") or 0)
    step = int((root.findtext("meta//frame_filter") or "step=1").partition("=")[2])
    numbers = [int(name[1]) for name in names if name]
    if len(numbers) < len(media) or numbers[0] != start:
        is_exported_range = len(media) == int(root.findtext("meta//size") or 0)
        numbers = list(range(start, start + step * len(media), step) if is_exported_range else range(len(media)))
    indices = {number: index for index, number in enumerate(numbers)}
    return [indices.get(number, -1) for number in frame_numbers]
