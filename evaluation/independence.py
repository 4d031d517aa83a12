"""Counting evidence once: repeated frames, copies of a sequence and several targets in one video are dependent."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import cv2
import numpy as np

from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation import gate
from siamedge.evaluation.segments import Segment
from siamedge.runtime.preprocessing.pixels import convert_to_bgr, estimate_levels

THUMBNAIL_PX = 64
# The largest difference in gray levels between thumbnails of one image: within a video, and after re-encoding.
REPEAT_TOLERANCE, COPY_TOLERANCE = 3, 8
# A thumbnail with a smaller range of levels, as in a fade, can occur in unrelated videos.
MIN_CONTRAST = 32
PROBE_COUNT, MIN_MATCH_COUNT = 16, 3
# Each sequence is sampled until it has twice its fraction of the frames that a pass can require, or this many.
MIN_SAMPLED_FRAMES = 90


@dataclass(frozen=True)
class Video:
    """An independent unit of evidence."""

    sequences: list[TrackingSequence]
    distinct_frame_count: int
    """A lower bound, since counting stops once a verdict has enough."""


def group_by_fingerprint(sequences: list[TrackingSequence]) -> list[list[TrackingSequence]]:
    """Return `sequences` in groups with the same media or ground truth, without decoding a frame."""
    return _merge_groups(
        sequences, lambda first, second: not first.content_fingerprints.isdisjoint(second.content_fingerprints)
    )


def find_videos(tracks: Mapping[TrackingSequence, list[Segment]]) -> list[Video]:
    """Return the independent videos among the frames that the segments in `tracks` cover."""
    frame_limit = max(MIN_SAMPLED_FRAMES, 2 * gate.MIN_STEPS_FEW_VIDEOS // len(group_by_fingerprint(list(tracks))))
    thumbnails = {
        sequence: _read_distinct_frames(sequence, segments, frame_limit) for sequence, segments in tracks.items()
    }
    ranges = {sequence: (rows.min(0), rows.max(0)) for sequence, rows in thumbnails.items()}

    def is_same_video(first: TrackingSequence, second: TrackingSequence) -> bool:
        if not first.content_fingerprints.isdisjoint(second.content_fingerprints):
            return True
        (low, high), (other_low, other_high) = ranges[first], ranges[second]
        if max((low - other_high).max(), (other_low - high).max()) > COPY_TOLERANCE:  # Rejects most pairs cheaply.
            return False
        return _have_common_frames(*sorted((thumbnails[first], thumbnails[second]), key=len))

    groups = _merge_groups(list(tracks), is_same_video)
    return [Video(group, max(len(thumbnails[sequence]) for sequence in group)) for group in groups]


def _merge_groups(
    sequences: list[TrackingSequence], are_related: Callable[[TrackingSequence, TrackingSequence], bool]
) -> list[list[TrackingSequence]]:
    """Return the connected components of `are_related`, ordered by their first members."""
    groups: list[list[TrackingSequence]] = []
    for sequence in sequences:
        related = [group for group in groups if any(are_related(sequence, member) for member in group)]
        if not related:
            groups.append([sequence])
            continue
        for group in related[1:]:
            groups.remove(group)
            related[0] += group
        related[0].append(sequence)
    return groups


def _read_distinct_frames(sequence: TrackingSequence, segments: list[Segment], frame_limit: int) -> np.ndarray:
    """Return one flattened thumbnail for each distinct image among the first `frame_limit` frames of `segments`."""
    indices = list(
        dict.fromkeys(index for segment in segments for index in range(segment.frames.start, segment.frames.stop))
    )
    rows, row_count, level_range = np.empty((frame_limit, THUMBNAIL_PX**2), np.int16), 0, None
    for _, frame in sequence.read_frames(set(indices[:frame_limit])):
        level_range = level_range or estimate_levels(frame)
        image = cv2.cvtColor(convert_to_bgr(frame, level_range), cv2.COLOR_BGR2GRAY)
        thumbnail = cv2.resize(image, (THUMBNAIL_PX, THUMBNAIL_PX), interpolation=cv2.INTER_AREA).ravel()
        if not _contains_image(rows[:row_count], thumbnail, REPEAT_TOLERANCE):
            rows[row_count] = thumbnail
            row_count += 1
    return rows[:row_count]


def _contains_image(rows: np.ndarray, thumbnail: np.ndarray, tolerance: int) -> bool:
    return bool((np.abs(rows - thumbnail).max(1) <= tolerance).any())


def _have_common_frames(shorter: np.ndarray, longer: np.ndarray) -> bool:
    probes = [row for row in shorter[:: max(1, len(shorter) // PROBE_COUNT)] if np.ptp(row) >= MIN_CONTRAST]
    match_count = sum(_contains_image(longer, probe, COPY_TOLERANCE) for probe in probes)
    return bool(probes) and match_count >= min(MIN_MATCH_COUNT, len(probes))
