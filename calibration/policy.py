"""Selection of the least expensive adaptive policy that is within the accuracy budget."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from siamedge.calibration.holdout import HoldoutValidator
from siamedge.calibration.samples import CalibrationSample
from siamedge.evaluation import gate
from siamedge.runtime.bundle.manifest import AccuracyRecord, AdaptivePolicy, VariantKey
from siamedge.runtime.engines import CompiledGraph
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.preprocessing.crop import crop_center

log = logging.getLogger("siamedge")

# For networks that regress a box, from the most aggressive to the most conservative.
POLICY_CANDIDATES: tuple[dict[str, Any], ...] = (
    {"min_confidence": 0.7, "reach": 0.5, "coast_frames": 2},
    {"min_confidence": 0.7, "reach": 0.5, "coast_frames": 3, "full_after_coast": True},
    {"min_confidence": 0.7, "reach": 0.5},
    {"min_confidence": 0.9, "reach": 0.35},
)
# A multi-scale search changes the size by one step a frame, so it cannot compensate for skipped frames. Unlike a
# regressed box, its result does not depend on the whole crop, so it can use the small crop while it is unconfirmed.
MULTISCALE_POLICY_CANDIDATES: tuple[dict[str, Any], ...] = (
    {"min_confidence": 0.4, "reach": 0.7, "doubt_period": 6, "scale_period": 2},
    {"min_confidence": 0.7, "reach": 0.5, "doubt_period": 6, "scale_period": 2},
    {"min_confidence": 0.9, "reach": 0.35, "doubt_period": 6},
)
# Tuning uses this fraction of the budget, because selecting the first policy to pass a noisy test is biased.
TUNING_BUDGET_FRACTION = 0.75
GAIN_SAMPLE_COUNT = 64
# A larger log ratio means that the two graphs detect different objects, so it is clipped.
MAX_LOG_RATIO = 0.15


def list_candidate_policies(sizes: list[int], variant_key: VariantKey, scale_count: int) -> list[AdaptivePolicy]:
    """Return the policies to try, least expensive first. Without a smaller graph, they only skip scales or frames."""
    candidates = product(sizes[:-1] or sizes, MULTISCALE_POLICY_CANDIDATES if scale_count > 1 else POLICY_CANDIDATES)
    policies = (AdaptivePolicy(choice=variant_key, crop_px=size, **fields) for size, fields in candidates)
    return [
        policy for policy in policies if policy.crop_px < sizes[-1] or policy.scale_period > 1 or policy.coast_frames
    ]


def fit_distance_gains(
    network: LoadedNetwork, small: CompiledGraph, samples: list[CalibrationSample]
) -> tuple[float, ...] | None:
    """Fit the factors that correct the small graph's box distances to the full graph's, at the peak of each sample.

    Returns:
        The left, top, right and bottom factors. None if the decoder has no distances or the score maps do not align.
    """
    decoder, log_ratios = network.decoder, []
    margin, remainder = divmod(network.search.crop_px - small.crop_px, 2 * decoder.settings.stride_px)
    if remainder or "loc" not in decoder.settings.distance_outputs:
        return None
    with closing(network.search.create_session()) as full_session, closing(small.create_session()) as small_session:
        for sample in samples[:GAIN_SAMPLE_COUNT]:
            for session in (full_session, small_session):
                session.bind_template_features(sample.template)
                session.crops[:] = crop_center(sample.crops, session.crops.shape[1])
            outputs = full_session.run()
            cls, loc = (outputs[name][0, :, margin:-margin, margin:-margin] for name in ("cls", "loc"))
            scores = cls[1] - cls[0] if len(cls) > 1 else cls[0]
            row, column = np.unravel_index(scores.argmax(), scores.shape)
            distances = np.maximum([loc[:, row, column], small_session.run()["loc"][0, :, row, column]], 1e-3)
            log_ratios.append(np.log(distances[0] / distances[1]))
    return tuple(np.exp(np.clip(log_ratios, -MAX_LOG_RATIO, MAX_LOG_RATIO).mean(0), dtype=float).round(4).tolist())


def tune_policy(
    crop_sizes: list[int],
    network: LoadedNetwork,
    load_small_graph: Callable[[int], CompiledGraph],
    samples: list[CalibrationSample],
    validator: HoldoutValidator,
    variant_record: AccuracyRecord,
    max_drop: float,
    trial_count: int,
) -> tuple[AdaptivePolicy, AccuracyRecord] | None:
    """Find the first candidate policy that passes on the held-out video.

    Args:
        crop_sizes: Those of the search graphs, in ascending order.
        network: The variant that `variant_record` describes.
        load_small_graph: Returns that variant's search graph for a crop size.
        samples: The crops on which the distance gains are fitted.
        validator: Compares a candidate with the FP32 tracker.
        variant_record: The variant's accuracy without a policy.
        max_drop: The variant's budget. Policy and precision together may lose `ADAPTIVE_FACTOR` times this.
        trial_count: After this many policies have failed, only those with the largest crop are tried.

    Returns:
        The policy and its accuracy, or None if no candidate passes.
    """
    load_small_graph, budget = cache(load_small_graph), gate.ADAPTIVE_FACTOR * max_drop
    fit_gains = cache(lambda small: fit_distance_gains(network, small, samples))
    policies = list_candidate_policies(crop_sizes, variant_record.choice, len(network.decoder.scale_factors))
    policies[trial_count:] = [policy for policy in policies[trial_count:] if policy.crop_px == policies[-1].crop_px]
    for policy in policies if validator.can_pass else ():
        small = load_small_graph(policy.crop_px) if policy.crop_px < network.search.crop_px else None
        policy = policy.model_copy(update={"distance_gains": small and fit_gains(small)})
        label = f"{variant_record.choice} adaptive at {policy.crop_px} px, reach {policy.reach}"
        label += f", skipping {policy.coast_frames}{' then full' if policy.full_after_coast else ''}"
        adaptive = replace(network, label=label, small=small, policy=policy)
        record = validator.measure_accuracy(
            adaptive,
            variant_record.choice,
            variant_record.hardware,
            TUNING_BUDGET_FRACTION * budget,
            adaptive=True,
            simulated=variant_record.simulated,
        )
        if record.verdict == "pass":
            return policy, record.model_copy(update={"max_drop": budget})
    log.warning("No adaptive policy is within an AUC drop of %g on this video, so the bundle has none.", budget)
    return None
