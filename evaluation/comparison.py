"""Paired comparison of a variant with the FP32 tracker, on the same segments."""

import math
from collections.abc import Mapping

import numpy as np

from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation import gate, metrics
from siamedge.evaluation.independence import Video
from siamedge.evaluation.segments import SEGMENT_STEPS, BoxTuple, Segment, map_sequences, run_segments, track_segments
from siamedge.runtime.boxes import compute_iou
from siamedge.runtime.bundle.manifest import AccuracyRecord, VariantKey, Verdict
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.bundle.settings import FrozenModel
from siamedge.runtime.inference.cache import Cache, make_cache_key
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.tracking.track import Track

Tracks = Mapping[TrackingSequence, list[Segment]]
# With ground truth, step agreement is measured on this many steps of each segment, or more if segments are few.
AGREEMENT_STEPS = 16
PASSES_PER_STEP = 1.4
WORST_FRAME_COUNT = 6


class OpeCurves(FrozenModel):
    """The success and precision curves of one-pass evaluation."""

    success: list[float]
    precision: list[float]

    @property
    def auc(self) -> float:
        return float(np.mean(self.success))


class SequenceComparison(FrozenModel):
    """The metrics of one sequence. `auc` and `drop` are None without ground truth."""

    name: str
    runs: int
    """The segment count."""
    steps: int
    agreement: float
    auc: float | None
    drop: float | None


class FrameAgreement(FrozenModel):
    """The IoU between a variant's box and the FP32 tracker's in one frame."""

    sequence: str
    frame: int
    """The 0-based frame index."""
    agreement: float
    box: BoxTuple
    reference_box: BoxTuple


class PairedComparison(FrozenModel):
    """A variant's AUC drop and step agreement against the FP32 tracker."""

    drop: gate.ConfidenceInterval | None
    agreement: float
    agreement_p1: float
    steps: int
    sequences: list[SequenceComparison]
    worst_frames: list[FrameAgreement]
    curves: OpeCurves | None
    reference_curves: OpeCurves | None
    auc: float | None
    """The variant's absolute success AUC on the segments, as a mean over videos. None without ground truth."""
    reference_auc: float | None
    static_auc: float | None
    """The AUC of a box that never moves."""
    video_count: int
    distinct_frame_count: int
    """A lower bound, since counting stops once a verdict has enough."""
    planned_step_count: int

    def check_acceptance(self, max_drop: float) -> gate.CheckResult:
        """Return the verdict on this comparison for a budget of `max_drop`."""
        return gate.check_acceptance(self.drop, self.agreement, self.distinct_frame_count, self.video_count, max_drop)

    def to_accuracy_record(
        self, variant_key: VariantKey, hardware: str, max_drop: float, verdict: Verdict, **fields: object
    ) -> AccuracyRecord:
        """Return this comparison as a manifest record. `fields` are its `adaptive` and `simulated` flags."""
        values = {
            "verdict": verdict,
            "drop": self.drop and self.drop.mean,
            "drop_bound": self.drop and self.drop.high,
            "agreement": self.agreement,
            "sequences": self.video_count,
            "auc": self.auc,
            "step_count": self.planned_step_count,
        }
        return AccuracyRecord.model_validate(
            {"choice": variant_key, "hardware": hardware, "max_drop": max_drop} | values | fields
        )


def compute_reference_tracks(
    bundle: Bundle, network: LoadedNetwork, planned: Tracks, cache: Cache
) -> dict[TrackingSequence, list[Segment]]:
    """Return the `planned` segments with the boxes of the FP32 `network`, tracking only those not in `cache`."""
    engine = network.engine
    assert engine is not None
    tracker_hash, thread_count = bundle.hash_tracker(network.variant_key), engine.options.threads

    def get_or_track(sequence: TrackingSequence, segments: list[Segment]) -> list[Segment]:
        cache_key = make_cache_key(
            "runs", [tracker_hash, sequence.media_hash], [engine], [sequence.frame_stride, thread_count]
        )
        cached = {
            segment.model_copy(update={"boxes": ()}): segment for segment in cache.load(cache_key, list[Segment]) or ()
        }
        if missing := [segment for segment in segments if segment not in cached]:
            cached |= zip(missing, track_segments(network, sequence, missing), strict=True)
            cache.store(cache_key, list[Segment], list(cached.values()))
        return [cached[segment] for segment in segments]

    return map_sequences(network, get_or_track, planned, "FP32 segments")


def compute_ope_curves(sequence: TrackingSequence, segments: list[Segment]) -> OpeCurves | None:
    """Return the curves over the frames of `segments` that have ground truth, or None if none has."""
    boxes, truth = (
        np.array([box for segment in segments for box in segment.boxes]),
        np.vstack([sequence.boxes[segment.frames] for segment in segments]),
    )
    has_box = np.isfinite(truth).all(1)
    if not (sequence.has_ground_truth and has_box.any()):
        return None
    success, precision = (
        compute_curve(boxes[has_box], truth[has_box]).tolist()
        for compute_curve in (metrics.compute_success_curve, metrics.compute_precision_curve)
    )
    return OpeCurves(success=success, precision=precision)


def measure_step_agreement(
    network: LoadedNetwork, sequence: TrackingSequence, reference: list[Segment], max_steps: int = SEGMENT_STEPS
) -> list[FrameAgreement]:
    """Return the IoU of `network` with `reference` in each frame.

    Each step starts from the reference's previous box, so that differences do not accumulate. If `sequence` has
    ground truth, at most `max_steps` steps of each segment are measured. A stateful network also runs the steps before
    those, so that it has the state and the online template of the measured frame.
    """

    def get_measured_offsets(segment_index: int) -> range:
        step_count = reference[segment_index].steps
        first = max(0, step_count - max_steps) * ((segment_index + 1) % 3) // 2
        return range(first, min(step_count, first + max_steps)) if sequence.has_ground_truth else range(step_count)

    def get_offsets(segment_index: int) -> range:
        offsets = get_measured_offsets(segment_index)
        return range(offsets.stop) if network.is_stateful else offsets

    def measure_step(track: Track, frame: np.ndarray, segment_index: int, offset: int) -> FrameAgreement:
        segment = reference[segment_index]
        box = track.update(frame, around=segment.boxes[offset - 1] if offset else None).box
        return FrameAgreement(
            sequence=sequence.name,
            frame=segment.start + 1 + offset,
            agreement=float(compute_iou(box, segment.boxes[offset])),
            box=box,
            reference_box=segment.boxes[offset],
        )

    results = run_segments(network, sequence, reference, measure_step, get_offsets, boxes_only=True)
    return [step for index, steps in enumerate(results) for step in steps[-len(get_measured_offsets(index)) :]]


def make_static_tracks(tracks: Tracks) -> Tracks:
    """Return the segments of a box that never moves from the starts of `tracks`."""
    return {
        sequence: [segment.model_copy(update={"boxes": (segment.box,) * segment.steps}) for segment in segments]
        for sequence, segments in tracks.items()
    }


def compute_aucs(tracks: Tracks) -> dict[TrackingSequence, float]:
    """Return the success AUC of each sequence whose segments have ground truth."""
    return {
        sequence: curves.auc
        for sequence, segments in tracks.items()
        if (curves := compute_ope_curves(sequence, segments))
    }


def average_by_video(values: Mapping[TrackingSequence, float], videos: list[Video]) -> list[float]:
    """Return one mean for each of `videos` that has a sequence in `values`."""
    groups = ([values[sequence] for sequence in video.sequences if sequence in values] for video in videos)
    return [float(np.mean(group)) for group in groups if group]


def compute_mean_auc(tracks: Tracks, videos: list[Video]) -> float | None:
    """Return the success AUC as a mean over `videos`, or None without ground truth."""
    aucs = average_by_video(compute_aucs(tracks), videos)
    return float(np.mean(aucs)) if aucs else None


def compare_to_reference(network: LoadedNetwork | None, reference: Tracks, videos: list[Video]) -> PairedComparison:
    """Run `network` from the starts of `reference`, whose independent units are `videos`, and compare the two.

    If `network` is None, nothing is run, and the result describes the reference itself.
    """
    reference_aucs, tracks = compute_aucs(reference), dict(reference)
    steps: dict[TrackingSequence, list[FrameAgreement]] = {sequence: [] for sequence in reference}
    max_steps = max(AGREEMENT_STEPS, math.ceil(1.5 * gate.MIN_STEPS / sum(map(len, reference.values()))))
    if network:

        def check_sequence(sequence: TrackingSequence, segments: list[Segment]) -> None:
            steps[sequence] = measure_step_agreement(network, sequence, segments, max_steps)
            if sequence in reference_aucs:
                tracks[sequence] = track_segments(network, sequence, segments)

        map_sequences(network, check_sequence, reference, f"Checking {network.label}")
    aucs = compute_aucs(tracks)
    drops = {sequence: reference_aucs[sequence] - aucs[sequence] for sequence in reference_aucs}
    agreements = {
        sequence: float(np.mean([step.agreement for step in items] or 1)) for sequence, items in steps.items()
    }
    results = [
        SequenceComparison(
            name=sequence.name,
            runs=len(segments),
            steps=len(steps[sequence]),
            agreement=agreements[sequence],
            auc=aucs.get(sequence),
            drop=drops.get(sequence),
        )
        for sequence, segments in reference.items()
    ]
    all_steps = sorted((step for items in steps.values() for step in items), key=lambda step: -step.agreement)
    worst_by_window = {(step.sequence, step.frame // 10): step for step in all_steps}
    return PairedComparison(
        drop=gate.compute_interval(average_by_video(drops, videos)),
        agreement=float(np.mean(average_by_video(agreements, videos))),
        agreement_p1=float(np.percentile([step.agreement for step in all_steps] or 1, 1)),
        steps=len(all_steps),
        sequences=sorted(results, key=lambda result: (-(result.drop or 0), result.agreement, result.auc or 0)),
        worst_frames=sorted(worst_by_window.values(), key=lambda step: step.agreement)[:WORST_FRAME_COUNT],
        curves=_compute_mean_curves(tracks, videos),
        reference_curves=_compute_mean_curves(reference, videos),
        auc=compute_mean_auc(tracks, videos),
        reference_auc=compute_mean_auc(reference, videos),
        static_auc=compute_mean_auc(make_static_tracks(reference), videos),
        video_count=len(videos),
        distinct_frame_count=sum(video.distinct_frame_count for video in videos),
        planned_step_count=sum(segment.steps for segments in reference.values() for segment in segments),
    )


def _compute_mean_curves(tracks: Tracks, videos: list[Video]) -> OpeCurves | None:
    return _average_curves(
        [
            _average_curves([compute_ope_curves(sequence, tracks[sequence]) for sequence in video.sequences])
            for video in videos
        ]
    )


def _average_curves(candidates: list[OpeCurves | None]) -> OpeCurves | None:
    if not (curves := [item for item in candidates if item]):
        return None
    success, precision = (
        np.mean([getattr(item, name) for item in curves], 0).tolist() for name in ("success", "precision")
    )
    return OpeCurves(success=success, precision=precision)
