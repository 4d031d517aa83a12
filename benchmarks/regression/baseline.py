"""Accuracy and speed against an earlier run or another bundle."""

from siamedge.benchmarks.regression import speed
from siamedge.benchmarks.regression.segment_files import BaselineFile
from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation import gate, segments
from siamedge.evaluation.comparison import Tracks, average_by_video, compare_to_reference, compute_aucs
from siamedge.evaluation.independence import Video, find_videos
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.progress import create_progress_bar

SPEED_ATTEMPTS = 3


def check_against_baseline(
    network: LoadedNetwork, baseline: BaselineFile, tracks: Tracks, max_drop: float, max_slowdown: float
) -> dict[str, gate.CheckResult]:
    """Return the accuracy and speed checks of `network` against `baseline`, whose segments are `tracks`."""
    workload = speed.create_workload(baseline.workload_repeats)
    return {
        "accuracy against the baseline": _check_accuracy(network, tracks, find_videos(tracks), max_drop),
        "speed against the baseline": _check_speed(network, tracks, workload, baseline.relative_latency, max_slowdown),
    }


def check_against_network(
    network: LoadedNetwork,
    other: LoadedNetwork,
    tracks: Tracks,
    videos: list[Video],
    max_drop: float,
    max_slowdown: float,
) -> dict[str, gate.CheckResult]:
    """Return the accuracy and speed checks of `network` against another bundle's, from the starts of `tracks`."""
    accuracy = _check_accuracy(network, _retrack_segments(other, tracks), videos, max_drop)
    with speed.open_update_job(other, *_select_timed_segment(tracks)) as job:
        return {
            "accuracy against the other bundle": accuracy,
            "speed against the other bundle": _check_speed(network, tracks, job, 1.0, max_slowdown),
        }


def create_baseline(network: LoadedNetwork, sequences: list[TrackingSequence], tracks: Tracks) -> BaselineFile:
    """Return the segments of `network` from the starts of `tracks`, and its speed, as a baseline for `sequences`."""
    assert network.engine
    with speed.open_update_job(network, *_select_timed_segment(tracks)) as job:
        repeats = speed.find_matching_repeats(job)
        ms, ratio = speed.measure_ratio(job, speed.create_workload(repeats), rounds=5)
    timing = {"update_ms": ms, "relative_latency": ratio, "workload_repeats": repeats}
    metadata = {"variant": network.label, "hardware": network.engine.hardware}
    return BaselineFile.model_validate(
        BaselineFile.create_fields(sequences, _retrack_segments(network, tracks)) | metadata | timing
    )


def _retrack_segments(network: LoadedNetwork, tracks: Tracks) -> Tracks:
    items = create_progress_bar(tracks.items(), f"Tracking with {network.label}", unit="sequence")
    return {sequence: segments.track_segments(network, sequence, planned) for sequence, planned in items}


def _check_accuracy(
    network: LoadedNetwork, other_tracks: Tracks, videos: list[Video], max_drop: float
) -> gate.CheckResult:
    """Another checkpoint need not give the same boxes, so only ground truth can show a regression."""
    other_aucs = compute_aucs(other_tracks)
    if len(average_by_video(other_aucs, videos)) < gate.MIN_SEQUENCES:
        comparison = compare_to_reference(network, other_tracks, videos)
        if comparison.agreement >= gate.get_unannotated_floor(max_drop):
            return comparison.check_acceptance(max_drop)
        reason = f"the boxes differ, and only ground truth for {gate.MIN_SEQUENCES} videos can say which are better"
        return gate.CheckResult(verdict="undecided", reason=reason)
    aucs = compute_aucs(_retrack_segments(network, {sequence: other_tracks[sequence] for sequence in other_aucs}))
    drops = average_by_video({sequence: other_aucs[sequence] - aucs[sequence] for sequence in other_aucs}, videos)
    check = gate.check_auc_drop(gate.compute_interval(drops), max_drop)
    evidence = gate.check_evidence(sum(video.distinct_frame_count for video in videos), len(videos))
    return evidence if check.verdict == "pass" and evidence.verdict != "pass" else check


def _select_timed_segment(tracks: Tracks) -> tuple[TrackingSequence, segments.Segment]:
    """Select by the sampled hash, so that format 1 baselines are timed on the segment that they were saved with."""
    sequence = min(tracks, key=lambda sequence: sequence.sampled_media_hash)
    return sequence, tracks[sequence][0]


def _check_speed(
    network: LoadedNetwork, tracks: Tracks, other_job: speed.Job, expected_ratio: float, max_slowdown: float
) -> gate.CheckResult:
    with speed.open_update_job(network, *_select_timed_segment(tracks)) as job:
        for _ in range(SPEED_ATTEMPTS):  # A real slowdown persists across attempts, unlike transient load.
            ms, ratio = speed.measure_ratio(job, other_job)
            if has_passed := ratio / expected_ratio - 1 <= max_slowdown:
                break
    reason = f"an update takes {ms:.2f} ms, {ratio / expected_ratio - 1:+.0%} against {max_slowdown:+.0%} allowed"
    return gate.CheckResult(verdict="pass" if has_passed else "regression", reason=reason)
