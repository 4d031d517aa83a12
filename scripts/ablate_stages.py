"""Measure what each confidence feature and each re-detection rule contributes. Use calibration sequences only.

Features: both classifiers are refitted without each feature on one set of observations, and scored on each sequence
while it is held out. Rules: every rule is disabled in turn on the same occlusion scenarios. The intervals are 95%
bootstrap intervals over sequences of the paired difference from the full configuration.
"""

import zlib
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from common import create_parser, print_table

from siamedge.calibration import confidence
from siamedge.calibration.holdout import subsample_sequences
from siamedge.data.augmentation import augment_sequence
from siamedge.data.datasets import read_sequences
from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation.occlusion import (
    FITTED_OCCLUDERS,
    FrameObservation,
    OcclusionScenario,
    observe_frame,
    plan_occlusion_scenarios,
)
from siamedge.runtime import Bundle, RunOptions, TrackState
from siamedge.runtime.bundle.stages import STAGE1_FEATURES, STAGE2_FEATURES, RedetectionSettings
from siamedge.runtime.engines import Arrays
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.tracking.redetection.background_model import BackgroundModel
from siamedge.runtime.tracking.redetection.redetector import Redetector
from siamedge.runtime.tracking.track import Track

FRAMES_BEFORE, DURATION_RANGE, FRAMES_AFTER = 9, (8, 20), 24
REACQUISITION_FRAME_COUNT = 15
# The default weights were fitted on these sequences with every feature, so the ablation regularizes toward zero.
RIDGE_PENALTY = 1.0
BASELINE, NO_REDETECTION = "none (full configuration)", "all re-detection"

# For each rule: the `RedetectionSettings` that disable it, or the method to replace and its replacement.
RULES: dict[str, dict[str, Any] | tuple[type, str, Any]] = {
    BASELINE: {},
    NO_REDETECTION: {},
    "background suppression": (BackgroundModel, "matches_background", lambda *_: False),
    "distractor check": (Redetector, "_is_distractor", lambda *_: False),
    "scaled tiles": {"tiles": {"scaled_tile_count": 0}},
    "refinement scales": {"tiles": {"refinement_scale_factors": (1,)}},
    "size penalty": {"tiles": {"size_penalty": 0}},
    "second scored candidate": {"scored_candidate_count": 1},
    "competitor margin": {"competitor_margin": 0},
    "delayed switch": {"switch_frame_count": 1},
    "size reset of a lost hypothesis": (Redetector, "_get_next_search_box", lambda _self, best: best.center_box),
    "held size while lost": (Redetector, "_hold_size", lambda _self, box: box),
}


def format_difference(differences: np.ndarray) -> str:
    """Format the mean of per-sequence `differences` with its bootstrap interval."""
    differences = differences[np.isfinite(differences)]
    means = np.random.default_rng(0).choice(differences, (10_000, len(differences))).mean(1)
    low, high = np.quantile(means, (0.025, 0.975))
    return f"{differences.mean():+.4f} [{low:+.4f}, {high:+.4f}]"


def compute_holdout_losses(examples: list[list[confidence.TrainingExample]], columns: list[int]) -> np.ndarray:
    """Return each sequence's log loss under a classifier that is fitted to the other sequences on `columns`."""
    groups = np.repeat(np.arange(len(examples)), [len(group) for group in examples])
    features, labels, weights = map(np.array, zip(*(row for group in examples for row in group), strict=True))
    features, losses = features[:, columns], []
    for group in np.unique(groups):
        train, test = groups != group, groups == group
        fitted = confidence.fit_logistic_regression(
            features[train], labels[train], weights[train], np.zeros(len(columns)), RIDGE_PENALTY
        )
        logits = features[test] @ fitted
        losses.append(np.average(np.logaddexp(0, logits) - labels[test] * logits, weights=weights[test]))
    return np.array(losses)


def ablate_features(network: LoadedNetwork, sequences: list[TrackingSequence], scenario_count: int, seed: int) -> None:
    """Print the change in held-out log loss without each feature."""
    budget = scenario_count * confidence.SCENARIO_COST
    examples = [
        confidence.collect_examples(confidence.record_observations(network, [sequence], budget, seed + 100 * index))
        for index, sequence in enumerate(sequences)
    ]
    rows = []
    for stage, names in enumerate((STAGE1_FEATURES, STAGE2_FEATURES)):
        groups, columns = [pair[stage] for pair in examples], list(range(len(names)))
        baseline = compute_holdout_losses(groups, columns)
        rows.append([stage + 1, f"none ({sum(map(len, groups))} frames)", f"{baseline.mean():.4f}", ""])
        for removed in columns[1:]:
            losses = compute_holdout_losses(groups, [column for column in columns if column != removed])
            rows.append([stage + 1, names[removed], f"{losses.mean():.4f}", format_difference(losses - baseline)])
    print_table(("Stage", "Removed feature", "Held-out log loss", "Change"), rows)


def memoize_inference(track: Track, cache: dict[Any, Any], stack: ExitStack) -> None:
    """Reuse the outputs for crops that another rule's run of this scenario has already seen, which most crops are."""
    session, encoder = track.local_search.sessions[0], track.network.encoder
    run, compute_embedding = session.run, encoder.compute_embedding

    def make_key(pixels: np.ndarray) -> tuple[Any, ...]:
        return pixels.shape, zlib.crc32(pixels.data), zlib.adler32(pixels.data)

    def run_cached(count: int | None = None) -> Arrays:
        if (key := make_key(session.crops[:count])) not in cache:
            cache[key] = {name: output.copy() for name, output in run(count).items()}
        return cache[key]

    def compute_embedding_cached(crop: np.ndarray) -> np.ndarray:
        if (key := make_key(crop)) not in cache:
            cache[key] = compute_embedding(crop)
        return cache[key]

    stack.enter_context(patch.object(session, "run", run_cached))
    stack.enter_context(patch.object(encoder, "compute_embedding", compute_embedding_cached))


def run_scenario(
    network: LoadedNetwork,
    sequence: TrackingSequence,
    scenario: OcclusionScenario,
    frames: list[np.ndarray],
    rules: list[str],
) -> dict[str, list[FrameObservation]]:
    """Return the observations of `scenario` without each of `rules`. `frames` starts with the initial frame."""
    cache: dict[Any, Any] = {}
    observations = {}
    for name in rules:
        rule = RULES[name]
        settings = RedetectionSettings.model_validate(rule if isinstance(rule, dict) else {})
        ablated = replace(network, stages=network.stages.model_copy(update={"redetection": settings}))
        with ExitStack() as stack:
            if isinstance(rule, tuple):
                stack.enter_context(patch.object(*rule))
            track = stack.enter_context(closing(Track(ablated, recover=name != NO_REDETECTION)))
            memoize_inference(track, cache, stack)
            track.init(frames[0], scenario.segment.box)
            observations[name] = [
                observe_frame(track, frame, sequence, scenario, offset) for offset, frame in enumerate(frames[1:])
            ]
    return observations


def ablate_rules(
    network: LoadedNetwork, sequences: list[TrackingSequence], scenario_count: int, seed: int, rules: list[str]
) -> None:
    """Print the change in IoU after an occlusion, and in reports of an occluded target, without each of `rules`."""
    records = defaultdict(list)
    for index, sequence in enumerate(sequences):
        sequence_seed = seed + 100 * index
        augmented = augment_sequence(sequence, sequence_seed)
        scenarios = list(
            plan_occlusion_scenarios(
                augmented, scenario_count, FITTED_OCCLUDERS, DURATION_RANGE, FRAMES_BEFORE, FRAMES_AFTER, sequence_seed
            )
        )
        for scenario in scenarios:
            indices = range(scenario.segment.start, scenario.segment.frames.stop)
            frames = [frame for _, frame in augmented.read_frames(indices)]
            observations = run_scenario(network, augmented, scenario, frames, rules)
            for name, results in observations.items():
                records[name].append(
                    (
                        index,
                        np.nanmean([frame.iou for frame in results[scenario.occluded_offsets.stop :]]),
                        np.mean([frame.result.state is not TrackState.LOST for frame in results if frame.is_occluded]),
                        scenario.is_reacquired(results, REACQUISITION_FRAME_COUNT),
                        [frame.result for frame in results] != [frame.result for frame in observations[BASELINE]],
                    )
                )
    baseline, rows = np.array(records[BASELINE]), []
    for name in rules:
        values = np.array(records[name])
        differences = np.array(
            [(values - baseline)[values[:, 0] == index].mean(0) for index in np.unique(values[:, 0])]
        )
        changes = [
            f"{np.nanmean(values[:, column]):.4f}" if name == BASELINE else format_difference(differences[:, column])
            for column in (1, 2)
        ]
        rows.append([name, *changes, *(f"{values[:, column].sum():.0f} of {len(values)}" for column in (3, 4))])
    print_table(
        ("Removed rule", "IoU after occlusion", "Not lost while occluded", "Reacquired", "Scenarios changed"), rows
    )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("subject", choices=("features", "rules"))
    parser.add_argument("bundle", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--scenarios", type=int, default=4, help="the number of scenarios in each sequence")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rules", nargs="+", choices=list(RULES)[1:], default=list(RULES)[1:], metavar="RULE")
    arguments = parser.parse_args()
    sequences = subsample_sequences(read_sequences(arguments.data))
    selector = VariantSelector(Bundle(arguments.bundle), RunOptions("openvino", "fp32", threads=1))
    with closing(selector.load_best_network()) as network:
        if arguments.subject == "features":
            ablate_features(network, sequences, arguments.scenarios, arguments.seed)
        else:
            ablate_rules(network, sequences, arguments.scenarios, arguments.seed, [BASELINE, *arguments.rules])


if __name__ == "__main__":
    main()
