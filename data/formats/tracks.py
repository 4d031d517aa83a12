"""What the formats with several targets in one annotation file share."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from siamedge.data.boxfile import compute_enclosing_boxes
from siamedge.data.formats.base import TrackChoice
from siamedge.data.sequence import Media, TrackingSequence, count_frames
from siamedge.runtime.errors import InputError

MAX_LISTED_TRACK_COUNT = 20


def select_track(file: Path, box_counts: Mapping[int, int], requested_id: TrackChoice) -> int:
    """Return the requested ID among those in `box_counts`, or the only one if `requested_id` is None.

    Raises:
        InputError: If `file` has no such track, or several tracks while `requested_id` is None.
    """
    if not (track_ids := sorted(box_counts)):
        raise InputError(f"{file} has no track of boxes. Annotate the target as a track, and export it as video.")
    if requested_id == "longest" or (requested_id is None and len(track_ids) == 1):
        return max(track_ids, key=box_counts.__getitem__)
    if requested_id is not None and requested_id in box_counts:
        return requested_id
    listed = ", ".join(map(str, track_ids[:MAX_LISTED_TRACK_COUNT]))
    listed += ", …" if len(track_ids) > MAX_LISTED_TRACK_COUNT else ""
    problem = f"has {len(track_ids)} tracks" if requested_id is None else f"has no track {requested_id}"
    raise InputError(f"{file} {problem}. Choose one of {listed} with `track`.")


def create_track_sequence(
    name: str, media: Media, file: Path, indexed_regions: Iterable[tuple[int, np.ndarray]]
) -> TrackingSequence:
    """Return the sequence of one track, from the index and the 0-based box or polygon of each of its frames.

    Raises:
        InputError: If an index is repeated or outside `media`, or no region has an area.
    """
    pairs, frame_count = list(indexed_regions), count_frames(media)
    regions = np.full((frame_count, len(pairs[0][1]) if pairs else 4), np.nan)
    if len({index for index, _ in pairs}) < len(pairs):
        raise InputError(f"{file} has two boxes for one frame of the track. Keep one.")
    for index, region in pairs:
        if not 0 <= index < frame_count:
            raise InputError(f"{file} has a box outside the {frame_count} frames beside it. Give the annotated video.")
        regions[index] = region
    boxes = compute_enclosing_boxes(regions)
    has_box = np.isfinite(boxes).all(1) & (boxes[:, 2:].min(1) > 0)
    boxes[~has_box] = np.nan
    if not has_box.any():
        raise InputError(f"{file} has no visible box in the track. Choose another with `track`.")
    polygons = regions if regions.shape[1] == 8 else None
    return TrackingSequence(name, media, boxes, bool(has_box.sum() > 1), polygons, annotation_file=file)
