"""The frames that `bench` tracks."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from siamedge.data.datasets import Data, read_sequences
from siamedge.data.labeling import propose_box
from siamedge.data.synthetic import SyntheticSequence
from siamedge.runtime.boxes import Box
from siamedge.runtime.errors import InputError
from siamedge.runtime.tracking.track import Track

MAX_CLIP_FRAMES = 50
MAX_CLIP_BYTES = 400 << 20
MAX_CLIPS = 16


@dataclass
class PreloadedClip:
    """Frames in memory, so that decoding them is not timed."""

    frames: list[np.ndarray]
    box: Box

    def create_update_job(self, track: Track) -> Callable[[], object]:
        """Initialize `track`, and return a job that runs one update. Frames play forward and backward in turn."""
        track.init(self.frames[0], self.box)
        frame_cycle = cycle(self.frames[1:] + self.frames[-2::-1])

        def update_track() -> None:
            frame = next(frame_cycle)
            track.update(frame, around=self.box if frame is self.frames[0] else None)

        return update_track


def load_clips(source: Data | None, box: Iterable[float] | None) -> tuple[int, Iterator[PreloadedClip]]:
    """Return the clip count and a lazy iterator of clips: the start of each sequence, or a generated 720p scene.

    Raises:
        InputError: `source` has only one frame, or no target at its start.
    """
    if source is None:
        scene = SyntheticSequence(MAX_CLIP_FRAMES, 1280, 720)
        return 1, iter([PreloadedClip(list(scene), scene.boxes[0])])
    sequences = [sequence for sequence in read_sequences(source, box) if len(sequence) > 1]
    if not sequences:
        raise InputError(f"{source} has only one frame. Give a video.")
    sequences = sequences[:: math.ceil(len(sequences) / MAX_CLIPS)]

    def iter_clips() -> Iterator[PreloadedClip]:
        for sequence in sequences:
            start_index = int(sequence.is_valid_start[:-1].argmax())
            frame_count = max(2, min(MAX_CLIP_FRAMES, MAX_CLIP_BYTES // (3 * math.prod(sequence.frame_size))))
            frames = [
                frame
                for _, frame in sequence.read_frames(range(start_index, min(len(sequence), start_index + frame_count)))
            ]
            start_box = (
                Box(*sequence.boxes[start_index])
                if sequence.has_box[start_index]
                else propose_box(frames[0], frames[1])
            )
            if start_box is None:
                raise InputError(f"There is nothing to track at the start of {sequence.name}. Give `box`.")
            yield PreloadedClip(frames, start_box)

    return len(sequences), iter_clips()
