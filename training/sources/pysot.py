"""pysot's cropped layout: `crop511/VIDEO/FRAME.TRACK.x.jpg`, and the boxes before cropping in `train*.json`."""

import json
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from siamedge.runtime.errors import InputError, summarize_error
from siamedge.runtime.io.images import format_names
from siamedge.training.sources.table import Annotation, TargetTable

# Each crop is centered on the target, at the scale that makes the box with this context a template of this size.
CONTEXT, TEMPLATE_PX = 0.5, 127
# For each video, track and frame: the corners x0, y0, x1, y1, or the size w, h.
Videos = dict[str, dict[str, dict[str, list[float]]]]


def read_pysot(path: Path, frame_aspect_ratio: float | None) -> list[TargetTable]:
    """Return the table of the JSON file `path`, or of the training split in the directory `path`. Empty if neither.

    Args:
        path: A directory with a `cropN` directory, that `cropN` directory, or a JSON file beside it.
        frame_aspect_ratio: The frames' width divided by their height, for boxes that are fractions of the frame.

    Raises:
        InputError: If the annotations are invalid or ambiguous, or the crops are missing.
    """
    is_file = path.suffix.lower() == ".json" and path.is_file()
    root = path.absolute().parent if is_file or _get_crop_size(path) else path
    crop_directories = [path] if _get_crop_size(path) else list(filter(_get_crop_size, root.glob("crop*")))
    files = [path] if is_file else sorted(root.glob("train*.json"))
    if not (crop_directories and files):
        return []
    if len(files) > 1:
        raise InputError(f"{root} has several training files: {format_names(files)}. Give one of them as `data`.")
    directory = max(crop_directories, key=_get_crop_size)
    try:
        videos: Videos = json.loads(files[0].read_bytes())
        if is_normalized := all(max(box) <= 1 for tracks in videos.values() for box in _iterate_boxes(tracks)):
            _check_aspect_ratio(files[0], frame_aspect_ratio)
        x_scale = frame_aspect_ratio if is_normalized and frame_aspect_ratio else 1.0
        return [TargetTable(str(files[0]), directory, _iterate_targets(videos, _get_crop_size(directory), x_scale))]
    except InputError:
        raise
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{files[0]} is not in pysot's format ({summarize_error(error)}). "
            "It must map each video, track and frame to a box x0, y0, x1, y1."
        ) from error


def _get_crop_size(directory: Path) -> int:
    """Return N for a directory `cropN`, and otherwise 0."""
    is_match = directory.name.startswith("crop") and directory.name[4:].isdecimal() and directory.is_dir()
    return int(directory.name[4:]) if is_match else 0


def _iterate_boxes(tracks: dict[str, dict[str, list[float]]]) -> Iterator[list[float]]:
    return (box for frames in tracks.values() for frame, box in frames.items() if frame.isdecimal())


def _check_aspect_ratio(file: Path, frame_aspect_ratio: float | None) -> None:
    """pysot's script for YouTube-BB stores normalized coordinates, which do not give a box's shape in its crop."""
    if frame_aspect_ratio is None:
        raise InputError(
            f"The boxes in {file} are fractions of the frame, so their shape depends on the frame's. "
            "Set frame_aspect_ratio=1.778 for 16:9 video, or frame_aspect_ratio=1 to read them as pysot does."
        )


def _iterate_targets(videos: Videos, crop_px: int, x_scale: float) -> Iterator[list[Annotation]]:
    for video, tracks in videos.items():
        directory = PurePosixPath(video.replace("\\", "/"))
        for track, frames in tracks.items():
            annotations = []
            for frame in filter(str.isdecimal, frames):
                values = frames[frame]
                w, h = (values[2] - values[0], values[3] - values[1]) if len(values) == 4 else values
                if w > 0 and h > 0:
                    w *= x_scale
                    scale = TEMPLATE_PX / math.sqrt((w + CONTEXT * (w + h)) * (h + CONTEXT * (w + h)))
                    box = ((crop_px - w * scale) / 2, (crop_px - h * scale) / 2, w * scale, h * scale)
                    annotations.append(Annotation(f"{directory}/{int(frame):06d}.{track}.x.jpg", box, int(frame)))
            yield annotations
