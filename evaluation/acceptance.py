"""The acceptance rule of calibration, `verify` and `compile`: the FP32 tracker tracks, and a variant matches it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from siamedge.data.sequence import TrackingSequence
from siamedge.data.synthetic import SyntheticSequence
from siamedge.evaluation import gate
from siamedge.evaluation.comparison import PairedComparison, Tracks, compute_aucs, compute_mean_auc, make_static_tracks
from siamedge.evaluation.independence import Video, find_videos
from siamedge.evaluation.segments import sample_segments, track_segments
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.inference.network import LoadedNetwork

UNTRAINED = gate.CheckResult(verdict="regression", reason="the bundle was exported with allow_untrained")
ACCURACY_CHECK, TRACKING_CHECK = "accuracy against FP32", "FP32 against a static box"
GENERATED_CLIP_COUNT, GENERATED_STEPS = 3, 20
# A box that only stays near a fast target beats a static one. With swapped channels NanoTrack scores up to 0.45 on a
# real sequence and 0.40 on the generated clips, where it normally scores 0.89.
CONCLUSIVE_AUC, MIN_GENERATED_AUC = 0.55, 0.5


@dataclass(frozen=True)
class AcceptanceRule:
    """The FP32 segments that variants are compared with, and what follows from them alone."""

    tracks: Tracks
    videos: list[Video]
    tracking: gate.CheckResult
    """Whether the FP32 tracker follows its target."""

    def check_comparison(self, comparison: PairedComparison, max_drop: float) -> dict[str, gate.CheckResult]:
        """Return the checks of one variant by name. The worst of their verdicts is the variant's."""
        return {ACCURACY_CHECK: comparison.check_acceptance(max_drop), TRACKING_CHECK: self.tracking}

    def check_evidence(self) -> gate.CheckResult:
        """Return whether the segments have enough distinct frames for any variant to pass."""
        return gate.check_evidence(sum(video.distinct_frame_count for video in self.videos), len(self.videos))


def create_rule(bundle: Bundle, network: LoadedNetwork, tracks: Tracks) -> AcceptanceRule:
    """Return the rule for the FP32 segments `tracks` of `bundle`.

    Where ground truth is missing or inconclusive, `network` is run on generated clips.
    """
    videos = find_videos(tracks)
    return AcceptanceRule(tracks, videos, _check_tracking(bundle, network, tracks, videos))


def _check_tracking(bundle: Bundle, network: LoadedNetwork, tracks: Tracks, videos: list[Video]) -> gate.CheckResult:
    if bundle.manifest.model.untrained:
        return UNTRAINED
    auc, static_auc = compute_mean_auc(tracks, videos), compute_mean_auc(make_static_tracks(tracks), videos)
    if auc is None or static_auc is None:
        return _check_generated_clips(network)
    check = gate.check_tracking(auc, static_auc)
    annotated_count = sum(any(sequence.has_ground_truth for sequence in video.sequences) for video in videos)
    is_weak_pass = check.verdict == "pass" and auc < CONCLUSIVE_AUC
    # Too few annotated videos to decide must not give a worse verdict than none.
    if is_weak_pass or (check.verdict == "undecided" and annotated_count < gate.MIN_SEQUENCES):
        generated = _check_generated_clips(network)
        reason = f"AUC is {auc:.3f}, and a box that never moves has {static_auc:.3f}; {generated.reason}"
        return gate.CheckResult(verdict=generated.verdict, reason=reason)
    return check


def _check_generated_clips(network: LoadedNetwork) -> gate.CheckResult:
    clips = map(_generate_clip, range(GENERATED_CLIP_COUNT))
    aucs = compute_aucs(
        {clip: track_segments(network, clip, sample_segments(clip, 1, GENERATED_STEPS)) for clip in clips}
    )
    auc = float(np.mean(list(aucs.values())))
    reason = f"AUC on generated clips is {auc:.3f}, and a tracker that works exceeds {MIN_GENERATED_AUC:g}"
    return gate.CheckResult(verdict="pass" if auc > MIN_GENERATED_AUC else "regression", reason=reason)


@dataclass(frozen=True, eq=False)
class _GeneratedSequence(TrackingSequence):
    scene: SyntheticSequence = field(default_factory=SyntheticSequence)

    @property
    def frame_size(self) -> tuple[int, int]:
        height, width = self.scene.render_frame(0).shape[:2]
        return width, height

    def read_frames(self, indices: Collection[int] | None = None) -> Iterator[tuple[int, np.ndarray]]:
        return (
            (index, self.scene.render_frame(index))
            for index in sorted(range(len(self)) if indices is None else indices)
        )


def _generate_clip(seed: int) -> TrackingSequence:
    scene = SyntheticSequence(GENERATED_STEPS + 1, seed=seed)
    return _GeneratedSequence(f"generated {seed}", Path(), np.array(scene.boxes), has_ground_truth=True, scene=scene)
