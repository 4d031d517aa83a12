"""The FP32 reference tracks of a verification, and the checks of one variant against them."""

import logging
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace

from siamedge.benchmarks.regression.result import VerificationResult
from siamedge.data.labeling import label_start_boxes
from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation import cost, gate, segments, variants
from siamedge.evaluation.acceptance import ACCURACY_CHECK, TRACKING_CHECK, AcceptanceRule, create_rule
from siamedge.evaluation.comparison import compare_to_reference, compute_reference_tracks
from siamedge.runtime.bundle.manifest import VariantKey
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.errors import CacheError
from siamedge.runtime.inference.autotuning import is_small_network
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.options import RunOptions
from siamedge.runtime.system.hardware import get_cpu_count

log = logging.getLogger("siamedge")

# The fraction of the time budget for tracking. The rest is for reading frames and initializing tracks.
TRACKING_FRACTION = 0.85
EVIDENCE_CHECK = "evidence"


def select_unseen(bundle: Bundle, sequences: Iterable[TrackingSequence]) -> list[TrackingSequence]:
    """Return the `sequences` that `bundle` was not calibrated on."""
    return [sequence for sequence in sequences if not sequence.matches_fingerprints(bundle.manifest.calibrated_on)]


def count_steps(bundle: Bundle, minutes: float, variant_seconds: float) -> int:
    """Return how many steps fit in nominal `minutes`, where each takes `variant_seconds` besides FP32's time."""
    return int(TRACKING_FRACTION * 60 * minutes / (cost.estimate_frame_seconds(bundle) + variant_seconds))


def create_parallel_selector(bundle: Bundle, options: RunOptions, variant_key: VariantKey) -> VariantSelector:
    """Return a selector whose network, if small and loaded with `concurrent`, tracks one sequence on each core."""
    thread_count = options.threads or (get_cpu_count() if is_small_network(bundle) else None)
    return variants.create_selector(bundle, replace(options, threads=thread_count), variant_key)


def track_reference(
    bundle: Bundle, options: RunOptions, sequences: list[TrackingSequence], step_count: int
) -> AcceptanceRule:
    """Plan segments of about `step_count` frames in all, track them in FP32, and return the rule that they define."""
    reference_options = RunOptions(threads=options.threads, cache_dir=options.cache_dir, build=options.build)
    selector = create_parallel_selector(bundle, reference_options, variants.choose_reference(bundle, reference_options))
    with closing(selector.load_best_network(concurrent=True)) as network:
        planned = segments.plan_segments(label_start_boxes(sequences, network, min(3000, step_count // 5)), step_count)
        all_segments = [segment for items in planned.values() for segment in items]
        frame_count = sum(segment.steps for segment in all_segments)
        log.info(
            "Verifying with %d segments of %d frames in all, in %d sequences",
            len(all_segments),
            frame_count,
            len(planned),
        )
        return create_rule(bundle, network, compute_reference_tracks(bundle, network, planned, selector.cache))


def verify_variant(
    selector: VariantSelector,
    network: LoadedNetwork,
    rule: AcceptanceRule,
    max_drop: float,
    *,
    is_recorded: bool = False,
) -> VerificationResult:
    """Check `network` by `rule`, and store a clear verdict on its accuracy for `auto` on this device.

    Args:
        selector: The selector that opened `network`.
        network: The variant.
        rule: The FP32 segments.
        max_drop: The maximum paired AUC drop.
        is_recorded: Whether the FP32 segments come from a file, so that they test this device's FP32 too.

    Returns:
        The checks and their worst verdict. `cache_error` is set if a regression could not be stored.
    """
    assert network.variant_key and network.engine
    bundle, variant_key, hardware = selector.bundle, network.variant_key, network.engine.hardware
    is_adaptive = network.policy is not None
    is_reference = not (is_recorded or is_adaptive or selector.options.device) and (
        variant_key == variants.choose_reference(bundle, selector.options)
    )
    comparison = compare_to_reference(None if is_reference else network, rule.tracks, rule.videos)
    if is_reference:
        checks = {TRACKING_CHECK: rule.tracking, EVIDENCE_CHECK: rule.check_evidence()}
    else:
        checks = rule.check_comparison(comparison, max_drop)
    if not select_unseen(bundle, rule.tracks):
        reason = "the bundle was calibrated on this data; verify on other video"
        checks[EVIDENCE_CHECK] = gate.CheckResult(verdict="undecided", reason=reason)
    verdict, cache_error = gate.combine_checks(checks.values()), None
    # A failure of the FP32 tracker is no reason for `auto` to prefer FP32.
    if not is_reference and (verdict == "pass" or checks[ACCURACY_CHECK].verdict == "regression"):
        try:
            selector.verdicts.store_verdict(
                comparison.to_accuracy_record(variant_key, hardware, max_drop, verdict, adaptive=is_adaptive)
            )
        except CacheError as error:
            cache_error = str(error)
    return VerificationResult(
        verdict=verdict,
        variant=network.label,
        choice=variant_key,
        adaptive=is_adaptive,
        hardware=hardware,
        max_drop=max_drop,
        checks=checks,
        comparison=comparison,
        left_out=[],
        cache_error=cache_error,
    )
