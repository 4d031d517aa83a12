"""Measure a bundle's loss detection and re-detection, with occluders that calibration does not use."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from common import create_parser, print_table

from siamedge.data.datasets import read_sequences
from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation import gate
from siamedge.evaluation.comparison import compute_ope_curves
from siamedge.evaluation.occlusion import (
    FrameObservation,
    OcclusionScenario,
    Region,
    plan_occlusion_scenarios,
    run_occlusion_scenarios,
)
from siamedge.evaluation.segments import Segment, run_segments, sample_segments, track_segments
from siamedge.runtime import Bundle, RunOptions
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.inference.selection import VariantSelector

DURATION_RANGE, FRAMES_BEFORE, REACQUISITION_FRAME_COUNT = (10, 50), 20, 15
FALSE_ALARM_RATE = 0.03
TABLES = ("plain", "recover", "unoccluded")


def paste_solid_color(frame: np.ndarray, region: Region, rng: np.random.Generator) -> None:
    """Fill `region` with a random color."""
    frame[region] = rng.integers(0, 256, 3)


def paste_distant_patch(frame: np.ndarray, region: Region, rng: np.random.Generator) -> None:
    """Replace `region` by the region that is half a frame away, flipped vertically."""
    frame[region] = np.roll(frame, (frame.shape[0] // 2, frame.shape[1] // 2), (0, 1))[region][::-1]


def paste_other_region(frame: np.ndarray, region: Region, rng: np.random.Generator) -> None:
    """Replace `region` by a random region of the same frame that does not overlap it."""
    size = np.array(frame[region].shape[:2])
    corners = (rng.random((20, 2)) * (frame.shape[:2] - size + 1)).astype(int)
    disjoint_corners = corners[(np.abs(corners - (region[0].start, region[1].start)) >= size).any(1)]
    if len(disjoint_corners):
        top, left = disjoint_corners[0]
        frame[region] = frame[top : top + size[0], left : left + size[1]].copy()
    else:
        paste_distant_patch(frame, region, rng)


def inpaint_region(frame: np.ndarray, region: Region, rng: np.random.Generator) -> None:
    """Inpaint `region` from its border."""
    padded = tuple(slice(max(0, side.start - 6), side.stop + 6) for side in region)
    mask = np.zeros(frame.shape[:2], np.uint8)
    mask[region] = 1
    small = [cv2.resize(image[padded], (48, 48), interpolation=cv2.INTER_AREA) for image in (frame, 255 * mask)]
    filled = cv2.resize(cv2.inpaint(*small, 3, cv2.INPAINT_TELEA), frame[padded].shape[1::-1])
    np.copyto(frame[padded], filled, where=mask[padded][..., None] > 0)


OCCLUDERS = (paste_solid_color, paste_distant_patch, paste_other_region, inpaint_region)


def format_states(frames: list[FrameObservation]) -> str:
    """Return the fractions of `frames` that are lost and tracking."""
    lost, tracking = (sum(frame.result.state == state for frame in frames) for state in ("lost", "tracking"))
    return f"{lost / len(frames):.1%} / {tracking / len(frames):.1%} of {len(frames)}" if frames else ""


def format_count(outcomes: list[bool]) -> str:
    return f"{sum(outcomes)} of {len(outcomes)}"


def plan_scenarios(sequence: TrackingSequence, count: int) -> list[OcclusionScenario]:
    """Return up to `count` scenarios that end `REACQUISITION_FRAME_COUNT` frames after their occlusion."""
    seed = int(sequence.media_hash[:8], 16)
    scenarios = []
    for scenario in plan_occlusion_scenarios(
        sequence, count, OCCLUDERS, DURATION_RANGE, FRAMES_BEFORE, 2 * REACQUISITION_FRAME_COUNT, seed
    ):
        steps = scenario.occluded_offsets.stop + REACQUISITION_FRAME_COUNT
        scenarios.append(replace(scenario, segment=scenario.segment.model_copy(update={"steps": steps})))
    return scenarios


def observe_real_absences(network: LoadedNetwork, sequence: TrackingSequence) -> list[FrameObservation]:
    """Track all of `sequence` without an occluder, and return the frames that have no ground truth box."""
    segment = Segment(start=0, box=tuple(sequence.boxes[0]), steps=len(sequence) - 1)
    (frames,) = run_occlusion_scenarios(network, sequence, [OcclusionScenario(segment, range(0), paste_solid_color, 0)])
    return [frame for frame in frames if np.isnan(frame.iou)]


def measure_redetection_auc_drop(network: LoadedNetwork, sequence: TrackingSequence, count: int) -> float:
    """Return the success AUC that `recover` loses on `count` segments without synthetic occlusion."""
    segments = sample_segments(sequence, count)
    tracks = run_segments(network, sequence, segments, lambda track, frame, *_: track.update(frame))
    baseline, lost_segments = [], []
    for segment, results in zip(segments, tracks, strict=True):
        baseline.append(segment.model_copy(update={"boxes": [result.box for result in results]}))
        if any(result.state == "lost" for result in results):  # Re-detection changes nothing before a loss.
            lost_segments.append(segment)
    changed = {segment.start: segment for segment in track_segments(network, sequence, lost_segments, recover=True)}
    recovered = [changed.get(segment.start, segment) for segment in baseline]
    return compute_ope_curves(sequence, baseline).auc - compute_ope_curves(sequence, recovered).auc


def measure_occlusions(
    network: LoadedNetwork, sequences: list[TrackingSequence], count: int, recover: bool
) -> dict[str, str]:
    """Return the rates under synthetic occlusion, by name."""
    runs = []
    for sequence in sequences:
        planned = plan_scenarios(sequence, count)
        runs += zip(planned, run_occlusion_scenarios(network, sequence, planned, recover=recover), strict=True)
    occluded = [(scenario.occluder, frame) for scenario, frames in runs for frame in frames if frame.is_occluded]
    tracked = [frame for _, frames in runs for frame in frames if frame.is_well_tracked]
    threshold = np.quantile([frame.result.score for frame in tracked], FALSE_ALARM_RATE)
    return {
        "Lost / tracking while hidden": format_states([frame for _, frame in occluded]),
        **{
            f"The same, {occluder.__name__}": format_states([frame for used, frame in occluded if used is occluder])
            for occluder in OCCLUDERS
        },
        "Lost / tracking while well tracked": format_states(tracked),
        "Raw score at 3%": f"{np.mean([frame.result.score < threshold for _, frame in occluded]):.1%}",
        "Reacquired": format_count(
            [scenario.is_reacquired(frames, REACQUISITION_FRAME_COUNT) for scenario, frames in runs]
        ),
    }


def measure_unoccluded(network: LoadedNetwork, sequences: list[TrackingSequence], count: int) -> dict[str, str]:
    """Return the figures that need no synthetic occlusion, by name."""
    absences = [f for s in sequences if not s.has_box.all() for f in observe_real_absences(network, s)]
    auc_drops = [measure_redetection_auc_drop(network, sequence, count) for sequence in sequences]
    return {
        "Lost / tracking in real absences": format_states(absences),
        "AUC drop from recover": str(gate.compute_interval(auc_drops)),
    }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("bundles", type=Path, nargs="+")
    parser.add_argument("--runs", type=int, default=6, help="the number of segments in each sequence")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--adaptive", action="store_true")
    arguments = parser.parse_args()
    sequences = read_sequences(arguments.data)
    options = RunOptions(threads=arguments.threads, adaptive=arguments.adaptive)
    for bundle in map(Bundle, arguments.bundles):
        variant_key = VariantSelector(bundle, RunOptions(threads=arguments.threads)).find_best_variant()
        network = VariantSelector(bundle, options.with_variant(variant_key)).load_best_network()
        for table in arguments.tables:
            if table == "unoccluded":
                rows = measure_unoccluded(network, sequences, arguments.runs)
            else:
                rows = measure_occlusions(network, sequences, arguments.runs, recover=table == "recover")
            print_table((table, f"{bundle.path.name} ({network.label})"), rows.items())


if __name__ == "__main__":
    main()
