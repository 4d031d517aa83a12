"""Synthetic occlusions of the target in real video, for fitting and measuring the confidence and re-detection."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation.segments import Segment, run_segments, sample_segments
from siamedge.runtime.boxes import compute_iou
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.tracking.confidence.classifier import ConfidenceEstimate
from siamedge.runtime.tracking.state import TrackingResult, TrackState
from siamedge.runtime.tracking.track import Track

Region = tuple[slice, slice]
Occluder = Callable[[np.ndarray, Region, np.random.Generator], None]
"""Overwrites a region of a frame in place."""
WELL_TRACKED_IOU = 0.5


def paste_neighbor(frame: np.ndarray, region: Region, rng: np.random.Generator) -> None:
    """Replace `region` by an adjacent region of `frame`."""
    height, width = frame[region].shape[:2]
    dy, dx = [(0, 1), (0, -1), (1, 0), (-1, 0)][rng.integers(4)]
    for sign in (1, -1):
        top, left = region[0].start + sign * dy * height, region[1].start + sign * dx * width
        if 0 <= top <= frame.shape[0] - height and 0 <= left <= frame.shape[1] - width:
            frame[region] = frame[top : top + height, left : left + width].copy()
            return
    interpolate_corners(frame, region, rng)


def interpolate_corners(frame: np.ndarray, region: Region, rng: np.random.Generator) -> None:
    """Replace `region` by the bilinear interpolation of its corner pixels."""
    patch = frame[region]
    frame[region] = cv2.resize(np.ascontiguousarray(patch[[0, -1]][:, [0, -1]]), patch.shape[1::-1])


def paste_texture(frame: np.ndarray, region: Region, rng: np.random.Generator) -> None:
    """Replace `region` by a smooth texture of colors that are sampled from `frame`."""
    size = (int(rng.integers(2, 12)),) * 2
    colors = frame[rng.integers(frame.shape[0], size=size), rng.integers(frame.shape[1], size=size)]
    frame[region] = cv2.resize(colors, frame[region].shape[1::-1], interpolation=cv2.INTER_CUBIC)


def paste_stripes(frame: np.ndarray, region: Region, rng: np.random.Generator) -> None:
    """Replace `region` by repeating the pixels of one of its edges."""
    patch = frame[region]
    patch[:] = (patch[:1], patch[-1:], patch[:, :1], patch[:, -1:])[rng.integers(4)].copy()


FITTED_OCCLUDERS: tuple[Occluder, ...] = (paste_neighbor, interpolate_corners, paste_texture, paste_stripes)


@dataclass(frozen=True)
class FrameObservation:
    """The tracker's output for one frame of a scenario."""

    result: TrackingResult
    estimate: ConfidenceEstimate
    is_occluded: bool
    iou: float
    """With the ground truth. NaN where there is none, or where the target is partly occluded."""

    @property
    def is_well_tracked(self) -> bool:
        """Whether the target is visible and the IoU is at least `WELL_TRACKED_IOU`."""
        return not self.is_occluded and self.iou >= WELL_TRACKED_IOU


@dataclass(frozen=True)
class OcclusionScenario:
    """A segment in which `occluder` covers the target at `occluded_offsets`, counted from the first update."""

    segment: Segment
    occluded_offsets: range
    occluder: Occluder
    seed: int
    slide_frame_count: int = 0
    """The occluder slides in over this many earlier frames, which count as neither occluded nor tracked."""

    def is_reacquired(self, observations: list[FrameObservation], frame_count: int) -> bool:
        """Return whether a frame within `frame_count` after the occlusion is well tracked and not reported as lost."""
        frames = observations[self.occluded_offsets.stop :][:frame_count]
        return any(frame.is_well_tracked and frame.result.state is not TrackState.LOST for frame in frames)


def plan_occlusion_scenarios(
    sequence: TrackingSequence,
    count: int,
    occluders: tuple[Occluder, ...],
    duration_range: tuple[int, int],
    frames_before: int,
    frames_after: int,
    seed: int,
) -> Iterator[OcclusionScenario]:
    """Yield scenarios whose occluded frames all have a box.

    Args:
        sequence: The video and its boxes.
        count: The maximum number of scenarios.
        occluders: Each scenario uses one of these.
        duration_range: The minimum and maximum number of occluded frames.
        frames_before: The number of frames that are tracked before the occlusion.
        frames_after: The number after it. At the end of a sequence, there can be half as many.
        seed: Determines the durations and the occluders.
    """
    rng, (min_duration, max_duration) = np.random.default_rng(seed), duration_range
    for segment in sample_segments(sequence, count, frames_before + max_duration + frames_after):
        duration = int(rng.integers(min_duration, max_duration + 1))
        offsets = range(frames_before, min(frames_before + duration, segment.steps - frames_after // 2))
        if len(offsets) >= min_duration and sequence.has_box[segment.frames][offsets.start : offsets.stop].all():
            shortened = segment.model_copy(update={"steps": min(segment.steps, offsets.stop + frames_after)})
            occluder = occluders[rng.integers(len(occluders))]
            yield OcclusionScenario(shortened, offsets, occluder, int(rng.integers(1 << 30)))


def observe_frame(
    track: Track, frame: np.ndarray, sequence: TrackingSequence, scenario: OcclusionScenario, offset: int
) -> FrameObservation:
    """Update `track` with the frame at `offset` in `scenario`, after occluding a copy of it where that is due."""
    true_box, is_occluded = sequence.boxes[scenario.segment.start + 1 + offset], offset in scenario.occluded_offsets
    slide_steps = scenario.slide_frame_count + 1
    occluded_fraction = (offset - scenario.occluded_offsets.start + slide_steps) / slide_steps
    is_sliding = 0 < occluded_fraction < 1
    if is_occluded or is_sliding:
        rng, frame = np.random.default_rng(scenario.seed), frame.copy()
        margin = rng.uniform(0.05, 0.25) * true_box[2:] + 1
        corners = (true_box[:2] - margin, true_box[:2] + true_box[2:] + margin)
        (left, top), (right, bottom) = np.maximum(corners, 0).astype(int)
        region = (slice(top, bottom + 1), slice(left, left + round((right + 1 - left) * min(occluded_fraction, 1))))
        if frame[region].size:
            scenario.occluder(frame, region, rng)
    result = track.update(frame)
    iou = np.nan if is_sliding else float(compute_iou(result.box, true_box))
    return FrameObservation(result, track.confidence_estimate, is_occluded, iou)


def run_occlusion_scenarios(
    network: LoadedNetwork, sequence: TrackingSequence, scenarios: list[OcclusionScenario], *, recover: bool = False
) -> list[list[FrameObservation]]:
    """Track each of `scenarios` in `sequence`, with re-detection if `recover`, and return its frames' observations."""
    return run_segments(
        network,
        sequence,
        [scenario.segment for scenario in scenarios],
        lambda track, frame, index, offset: observe_frame(track, frame, sequence, scenarios[index], offset),
        recover=recover,
    )
