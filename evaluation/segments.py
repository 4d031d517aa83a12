"""Planning and tracking of short segments that start at many frames of a sequence."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, closing
from typing import TypeVar

import numpy as np
from joblib import Parallel, delayed

from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation import gate
from siamedge.runtime.bundle.settings import FrozenModel
from siamedge.runtime.errors import InputError
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.progress import create_progress_bar
from siamedge.runtime.tracking.track import Track

SEGMENT_STEPS = 49
MIN_STEPS = 10
MIN_SPACING = 10
SEGMENT_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16)
BoxTuple = tuple[float, float, float, float]
T = TypeVar("T")


class Segment(FrozenModel):
    """`box` is the target in frame `start`. `boxes` are a tracker's for the `steps` frames that follow."""

    start: int
    box: BoxTuple
    steps: int
    boxes: tuple[BoxTuple, ...] = ()

    @property
    def frames(self) -> slice:
        """The indices of the tracked frames, which exclude `start`."""
        return slice(self.start + 1, self.start + 1 + self.steps)


def sample_segments(sequence: TrackingSequence, count: int, steps: int = SEGMENT_STEPS) -> list[Segment]:
    """Return up to `count` segments of up to `steps` frames, spread over `sequence` by the golden ratio.

    The result for a smaller `count` is a prefix of that for a larger one, so cached tracks remain usable.
    """
    valid_starts = np.flatnonzero(sequence.is_valid_start[:-1])
    valid_starts = (
        valid_starts[valid_starts < len(sequence) - steps]
        if (valid_starts < len(sequence) - steps).any()
        else valid_starts[:1]
    )
    starts: list[int] = []
    for attempt in range(4 * count if len(valid_starts) else 0):
        start = int(valid_starts[int(len(valid_starts) * (attempt * 0.6180339887 % 1))])
        if len(starts) < count and all(abs(start - other) >= min(MIN_SPACING, steps) for other in starts):
            starts.append(start)
    return [
        Segment(start=start, box=tuple(sequence.boxes[start].tolist()), steps=min(steps, len(sequence) - 1 - start))
        for start in starts
    ]


def plan_segments(
    sequences: list[TrackingSequence], steps: float, max_per_sequence: int = SEGMENT_COUNTS[-1]
) -> dict[TrackingSequence, list[Segment]]:
    """Return segments of about `steps` frames in total, at most `max_per_sequence` for each sequence.

    Sequences are the independent units, so a small budget shortens segments before it omits sequences.
    """
    sequence_count = max(1, min(len(sequences), int(steps / MIN_STEPS)))
    sequences = [sequences[index * len(sequences) // sequence_count] for index in range(sequence_count)]
    sizes = [(1, length) for length in range(MIN_STEPS, SEGMENT_STEPS, 10)]
    sizes += [(count, SEGMENT_STEPS) for count in SEGMENT_COUNTS if count <= max_per_sequence]
    totals = [sequence_count * count * length for count, length in sizes]
    size_index = max(bisect_right(totals, steps) - 1, 0)
    # Round up where rounding down would leave too few distinct frames for a verdict.
    if steps >= gate.MIN_STEPS and totals[size_index] < min(steps, 1.3 * gate.MIN_STEPS):
        size_index = min(size_index + 1, len(sizes) - 1)
    count, length = sizes[size_index]
    return {sequence: segments for sequence in sequences if (segments := sample_segments(sequence, count, length))}


def run_segments(
    network: LoadedNetwork,
    sequence: TrackingSequence,
    segments: list[Segment],
    process_step: Callable[[Track, np.ndarray, int, int], T],
    get_offsets: Callable[[int], range] | None = None,
    *,
    recover: bool = False,
    boxes_only: bool = False,
) -> list[list[T]]:
    """Initialize a track for each segment and process its frames, reading `sequence` once.

    Args:
        network: The network of the tracks.
        sequence: The source of the frames.
        segments: The start frames and boxes.
        process_step: Called as `process_step(track, frame, segment_index, offset)`. Offset 0 follows the start frame.
        get_offsets: Returns the offsets to process for a segment index. By default all are processed.
        recover: Whether the tracks re-detect a lost target.
        boxes_only: Skips the confidence stage where the boxes do not depend on it.

    Returns:
        The results of `process_step` for each segment.

    Raises:
        InputError: A frame differs in size from the first.
    """
    events: dict[int, list[tuple[int, int]]] = {}
    last_offsets, confidence = [], not boxes_only or recover or network.policy is not None
    for segment_index, segment in enumerate(segments):
        segment_offsets = [-1, *(get_offsets(segment_index) if get_offsets else range(segment.steps))]
        last_offsets.append(segment_offsets[-1])
        for offset in segment_offsets:
            events.setdefault(segment.start + 1 + offset, []).append((segment_index, offset))
    results: list[list[T]] = [[] for _ in segments]
    with ExitStack() as stack:
        idle_tracks: list[Track] = []
        active_tracks: dict[int, Track] = {}
        for index, frame in read_uniform_frames(sequence, events):
            for segment_index, offset in events[index]:
                if offset < 0:
                    active_tracks[segment_index] = (
                        idle_tracks.pop()
                        if idle_tracks
                        else stack.enter_context(closing(Track(network, recover=recover, confidence=confidence)))
                    )
                    active_tracks[segment_index].init(frame, segments[segment_index].box)
                else:
                    results[segment_index].append(
                        process_step(active_tracks[segment_index], frame, segment_index, offset)
                    )
                if offset == last_offsets[segment_index]:
                    idle_tracks.append(active_tracks.pop(segment_index))
    return results


def map_sequences(
    network: LoadedNetwork,
    function: Callable[[TrackingSequence, list[Segment]], T],
    tracks: Mapping[TrackingSequence, list[Segment]],
    description: str,
) -> dict[TrackingSequence, T]:
    """Return `function` of each item of `tracks`, computed in as many threads as `network`'s engine has streams."""
    stream_count = network.engine.options.streams if network.engine else 1
    parallel = Parallel(min(stream_count, len(tracks)) or 1, backend="threading", return_as="generator")
    results = parallel(delayed(function)(*item) for item in tracks.items())
    return dict(zip(tracks, create_progress_bar(results, description, len(tracks), "sequence"), strict=True))


def read_uniform_frames(sequence: TrackingSequence, indices: Collection[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (index, frame) for `indices`. Raises `InputError` for a frame that differs in size from the first."""
    for index, frame in sequence.read_frames(indices):
        if frame.shape[1::-1] != sequence.frame_size:
            raise InputError(f"Frame {index + 1} of {sequence.name} is not the size of the first. Resize it.")
        yield index, frame


def track_segments(
    network: LoadedNetwork, sequence: TrackingSequence, segments: list[Segment], *, recover: bool = False
) -> list[Segment]:
    """Return `segments` with the boxes that `network` tracks."""
    tracks = run_segments(
        network, sequence, segments, lambda track, frame, *_: track.update(frame).box, recover=recover, boxes_only=True
    )
    return [
        segment.model_copy(update={"boxes": tuple(map(tuple, boxes))})
        for segment, boxes in zip(segments, tracks, strict=True)
    ]
