"""Fitting the confidence classifiers on video with synthetic occlusions."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from siamedge.data.augmentation import augment_sequence
from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation.occlusion import (
    FITTED_OCCLUDERS,
    FrameObservation,
    plan_occlusion_scenarios,
    run_occlusion_scenarios,
)
from siamedge.evaluation.segments import Segment, sample_segments, track_segments
from siamedge.runtime.bundle.manifest import ConfidenceWeights
from siamedge.runtime.bundle.stages import STAGE1_FEATURES, STAGE2_FEATURES, ConfidenceSettings
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.progress import create_progress_bar
from siamedge.runtime.tracking.confidence.classifier import FeatureVector

Observations = list[list[FrameObservation]]
"""The frames of each occlusion scenario."""

FRAMES_BEFORE, OCCLUSION_FRAME_RANGE, FRAMES_AFTER = 16, (8, 36), 14
# Most real occlusions are gradual, so every third occluder slides in.
SLIDE_FRAME_COUNTS = (0, 5, 0)
# In plain frames. An unconfirmed frame also runs the template graph.
SCENARIO_COST = 1.5 * (FRAMES_BEFORE + sum(OCCLUSION_FRAME_RANGE) // 2 + FRAMES_AFTER)
MAX_SCENARIO_COUNT = 96
# Each pass reads a sequence again, with another augmentation.
SCENARIOS_PER_PASS, MAX_PASS_COUNT = 4, 4
# The L2 penalty toward the default weights, as a number of frames. A scenario's frames are highly correlated, so
# with a weak penalty the fit overfits its few scenes, and raises more false alarms on other video.
PRIOR_FRAME_COUNT = 50.0
# The first stage's sample weight for a miss, because the second stage never runs on a miss that the first accepts.
MISS_WEIGHT = 5.0
# A miss that stays confirmed for longer than this corrupts the appearance model, so later frames are discarded.
MAX_ONSET_FRAMES = 2
# The target fraction of well-tracked frames below `suspect_threshold`. Other video can triple it.
FALSE_ALARM_RATE = 0.015
# With this many scenarios, the measured bias offset has half of the weight. False alarms come in bursts, so a single
# scenario can determine the measured rate.
PRIOR_EPISODE_COUNT = 60
# Occlusions are far more frequent here than in real video, so the fitted bias is too low. The default offset gives
# FALSE_ALARM_RATE over 600 scenarios of the reference calibration video.
DEFAULT_BIAS_OFFSET, MAX_BIAS_OFFSET = 0.9, 1.5


class TrainingExample(NamedTuple):
    """One frame's input to one classifier."""

    features: FeatureVector
    is_on_target: bool
    weight: float = 1.0


def record_observations(
    network: LoadedNetwork, sequences: list[TrackingSequence], frame_budget: float, seed: int = 0
) -> Observations:
    """Track occlusion scenarios in augmented video. Without augmentation, the fit would treat any change as a loss.

    Args:
        network: The tracker to observe.
        sequences: The video. A sequence without ground truth is labeled by `network`.
        frame_budget: The approximate amount of work, in plain tracked frames.
        seed: Determines the augmentations and the occlusions.

    Returns:
        The observations of each scenario.
    """
    scenario_count = max(1, min(MAX_SCENARIO_COUNT, int(frame_budget / SCENARIO_COST)))
    sequences = sequences[:: math.ceil(len(sequences) / scenario_count)]
    count_per_sequence = round(scenario_count / len(sequences))
    pass_count = min(math.ceil(count_per_sequence / SCENARIOS_PER_PASS), MAX_PASS_COUNT)
    count_per_pass, slide_counts = round(count_per_sequence / pass_count), cycle(SLIDE_FRAME_COUNTS)
    observations = Observations()
    for sequence in create_progress_bar(sequences, "Simulating occlusions", unit="sequence"):
        labeled = sequence if sequence.has_ground_truth else _label_by_tracking(network, sequence, count_per_pass)
        for _ in range(pass_count):
            seed += 1
            augmented = augment_sequence(labeled, seed)
            planned = plan_occlusion_scenarios(
                augmented, count_per_pass, FITTED_OCCLUDERS, OCCLUSION_FRAME_RANGE, FRAMES_BEFORE, FRAMES_AFTER, seed
            )
            scenarios = [replace(scenario, slide_frame_count=next(slide_counts)) for scenario in planned]
            observations += run_occlusion_scenarios(network, augmented, scenarios)
    return observations


def collect_examples(observations: Observations) -> tuple[list[TrainingExample], list[TrainingExample]]:
    """Return the training examples of the first-stage and the second-stage classifier."""
    stage1, stage2 = [], []
    for observation, is_on_target in _label_frames(observations):
        if features := observation.estimate.stage1_features:
            stage1.append(TrainingExample(features, is_on_target, 1.0 if is_on_target else MISS_WEIGHT))
        if features := observation.estimate.stage2_features:
            stage2.append(TrainingExample(features, is_on_target))
    return stage1, stage2


def fit_weights(
    observations: Observations, prior: ConfidenceWeights, settings: ConfidenceSettings
) -> ConfidenceWeights:
    """Fit both classifiers. The result depends only on the arguments.

    Args:
        observations: The result of `record_observations`.
        prior: The weights toward which the fit is regularized. A classifier without examples of both labels keeps them.
        settings: Provides the threshold at which false alarms are counted.

    Returns:
        Weights that are rounded to three decimals.
    """
    stage1_examples, stage2_examples = collect_examples(observations)
    stage2_prior = prior.stage2 | {"bias": prior.stage2["bias"] - DEFAULT_BIAS_OFFSET}
    stage2 = _fit_classifier(stage2_examples, STAGE2_FEATURES, stage2_prior)
    stage2["bias"] = round(stage2["bias"] + _compute_bias_offset(observations, stage2, settings), 3)
    return ConfidenceWeights(stage1=_fit_classifier(stage1_examples, STAGE1_FEATURES, prior.stage1), stage2=stage2)


def fit_logistic_regression(
    features: np.ndarray, labels: np.ndarray, sample_weights: np.ndarray, prior: np.ndarray, penalty: float
) -> np.ndarray:
    """Return the weights w that minimize the weighted log loss plus `penalty` / 2 * |w - `prior`|^2."""

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits, offset = features @ weights, weights - prior
        loss = sample_weights @ (np.logaddexp(0, logits) - labels * logits) + penalty / 2 * offset @ offset
        return loss, features.T @ (sample_weights * (expit(logits) - labels)) + penalty * offset

    # The loss is strictly convex, so the minimum is unique. The tolerance is far below the stored precision.
    return minimize(compute_loss_and_gradient, prior, jac=True, method="L-BFGS-B", tol=1e-14).x


def _fit_classifier(
    examples: list[TrainingExample], names: tuple[str, ...], prior: dict[str, float]
) -> dict[str, float]:
    if len({example.is_on_target for example in examples}) < 2:
        return dict(prior)
    features, labels, sample_weights = map(np.array, zip(*examples, strict=True))
    prior_weights = np.array([prior[name] for name in names])
    weights = fit_logistic_regression(features, labels, sample_weights, prior_weights, PRIOR_FRAME_COUNT)
    return dict(zip(names, weights.round(3).tolist(), strict=True))


def _label_by_tracking(network: LoadedNetwork, sequence: TrackingSequence, segment_count: int) -> TrackingSequence:
    """Return `sequence` with the tracker's boxes in non-overlapping segments, to position the occluders."""
    segments: list[Segment] = []
    for segment in sample_segments(sequence, segment_count, FRAMES_BEFORE + OCCLUSION_FRAME_RANGE[1] + FRAMES_AFTER):
        if all(abs(segment.start - other.start) > segment.steps for other in segments):
            segments.append(segment)
    boxes = np.full_like(sequence.boxes, np.nan)
    for segment in track_segments(network, sequence, segments):
        boxes[segment.start], boxes[segment.frames] = segment.box, segment.boxes
    return replace(sequence, boxes=boxes)


def _label_frames(observations: Observations) -> Iterator[tuple[FrameObservation, bool]]:
    """Yield each frame that is well tracked (True) or a miss (False). Frames with a partial overlap are omitted."""
    for scenario in observations:
        miss_count = 0
        for observation in scenario:
            miss_count = miss_count + 1 if observation.is_occluded or observation.iou == 0 else 0
            if miss_count > MAX_ONSET_FRAMES and not observation.estimate.stage2_features:
                break
            if miss_count or observation.is_well_tracked:
                yield observation, not miss_count


def _compute_bias_offset(observations: Observations, weights: dict[str, float], settings: ConfidenceSettings) -> float:
    """Return the offset of the second stage's bias for `FALSE_ALARM_RATE`, shrunk toward `DEFAULT_BIAS_OFFSET`."""
    estimates = [frame.estimate for scenario in observations for frame in scenario if frame.is_well_tracked]
    ordered_weights = [weights[name] for name in STAGE2_FEATURES]
    logits = sorted(
        np.dot(estimate.stage2_features, ordered_weights) for estimate in estimates if estimate.stage2_features
    )
    if not logits:
        return DEFAULT_BIAS_OFFSET
    offset = logit(settings.suspect_threshold) - logits[min(int(FALSE_ALARM_RATE * len(estimates)), len(logits) - 1)]
    # The default is a lower limit, because other video can have bursts of false alarms that this video lacks.
    excess = float(np.clip(offset, DEFAULT_BIAS_OFFSET, MAX_BIAS_OFFSET)) - DEFAULT_BIAS_OFFSET
    return DEFAULT_BIAS_OFFSET + excess * len(observations) / (len(observations) + PRIOR_EPISODE_COUNT)
