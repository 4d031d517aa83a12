"""The fixed segments on which settings are compared, and their split into search and held-out videos."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, fields, replace

import numpy as np
import psutil

from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation import gate
from siamedge.evaluation.comparison import Tracks, average_by_video, compute_aucs, make_static_tracks
from siamedge.evaluation.independence import Video, find_videos
from siamedge.evaluation.segments import SEGMENT_STEPS, plan_segments, sample_segments, track_segments
from siamedge.runtime.errors import InputError
from siamedge.runtime.inference.network import LoadedNetwork

MIN_VIDEO_COUNT = 2 * gate.MIN_SEQUENCES
# Short segments favor settings that keep the initial size, so the held-out ones are longer.
HELD_OUT_SEGMENT_STEPS, HELD_OUT_SEGMENT_COUNT = 3 * SEGMENT_STEPS, 4
MAX_MEMORY_FRACTION = 0.25


@dataclass(frozen=True, eq=False)
class _CachedSequence(TrackingSequence):
    """A sequence that keeps the frames that it has decoded, since every trial reads the same ones."""

    cached_frames: dict[int, np.ndarray] = field(default_factory=dict, repr=False, kw_only=True)

    def read_frames(self, indices: Collection[int] | None = None) -> Iterator[tuple[int, np.ndarray]]:
        ordered_indices = sorted(range(len(self)) if indices is None else indices)
        if missing_indices := set(ordered_indices) - self.cached_frames.keys():
            self.cached_frames.update(super().read_frames(missing_indices))
        return ((index, self.cached_frames[index]) for index in ordered_indices)


@dataclass(frozen=True)
class SegmentSet:
    """Segments of independent `videos`."""

    segments: Tracks
    videos: list[Video]

    @property
    def step_count(self) -> int:
        return sum(segment.steps for segments in self.segments.values() for segment in segments)

    def measure_aucs(self, network: LoadedNetwork) -> list[float]:
        """Track the segments with `network`, and return the success AUC of each video."""
        tracks = {sequence: track_segments(network, sequence, items) for sequence, items in self.segments.items()}
        return average_by_video(compute_aucs(tracks), self.videos)


def split_segments(sequences: list[TrackingSequence], step_count: int) -> tuple[SegmentSet, SegmentSet]:
    """Return about `step_count` frames of every third video for the search, and longer segments of the others.

    Raises:
        InputError: If `sequences` have fewer than `MIN_VIDEO_COUNT` independent videos with ground truth.
    """
    annotated = [sequence for sequence in sequences if sequence.has_ground_truth]
    count = min(len(annotated), max(2 * MIN_VIDEO_COUNT, 3 * step_count // SEGMENT_STEPS))
    selected = [annotated[index * len(annotated) // count] for index in range(count)]
    long_segments = {
        sequence: segments
        for sequence in selected
        if (segments := sample_segments(sequence, HELD_OUT_SEGMENT_COUNT, HELD_OUT_SEGMENT_STEPS))
    }
    scored = {sequence: long_segments[sequence] for sequence in compute_aucs(make_static_tracks(long_segments))}
    videos = find_videos(scored) if scored else []
    if len(videos) < MIN_VIDEO_COUNT:
        raise InputError(
            f"`data` has {len(videos)} independent videos with ground truth. Tuning needs at least {MIN_VIDEO_COUNT}, "
            "because it holds out two thirds of them."
        )
    # A gain often shows in only a few videos, so its test needs more of them than the search does.
    search_videos, held_out_videos = videos[1::3], [video for index, video in enumerate(videos) if index % 3 != 1]
    plan = plan_segments([sequence for video in search_videos for sequence in video.sequences], step_count)
    held_out = {sequence: scored[sequence] for video in held_out_videos for sequence in video.sequences}
    return _cache_frames(SegmentSet(plan, search_videos)), SegmentSet(held_out, held_out_videos)


def _cache_frames(segment_set: SegmentSet) -> SegmentSet:
    """Replace as many sequences with caching ones as fit in `MAX_MEMORY_FRACTION` of the available memory."""
    free_bytes, copies = MAX_MEMORY_FRACTION * psutil.virtual_memory().available, {}
    for sequence, segments in segment_set.segments.items():
        frame_count = min(len(sequence), sum(segment.steps + 1 for segment in segments))
        byte_count = frame_count * 3 * sequence.frame_size[0] * sequence.frame_size[1]
        if type(sequence) is TrackingSequence and byte_count <= free_bytes:
            free_bytes -= byte_count
            values = {item.name: getattr(sequence, item.name) for item in fields(sequence)}
            copies[sequence] = _CachedSequence(**values)
    return SegmentSet(
        {copies.get(sequence, sequence): segments for sequence, segments in segment_set.segments.items()},
        [replace(video, sequences=[copies.get(s, s) for s in video.sequences]) for video in segment_set.videos],
    )
