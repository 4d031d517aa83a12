"""The confidence fit, and the augmented video that it uses."""

import numpy as np
import pytest
from helpers import write_images

from siamedge.calibration import confidence
from siamedge.data.augmentation import augment_sequence
from siamedge.data.datasets import read_sequences
from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation.occlusion import (
    FITTED_OCCLUDERS,
    FrameObservation,
    plan_occlusion_scenarios,
    run_occlusion_scenarios,
)
from siamedge.runtime import RunOptions
from siamedge.runtime.bundle.settings import PointsSettings
from siamedge.runtime.bundle.stages import STAGE2_FEATURES, ConfidenceSettings
from siamedge.runtime.decoders import create_decoder
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.tracking.confidence.classifier import ConfidenceEstimate, get_default_weights

DEFAULT_WEIGHTS = get_default_weights(create_decoder(PointsSettings(), 16))


@pytest.mark.parametrize("seed", range(6))
def test_augmented_boxes_stay_on_the_target(seed, tmp_path):
    rows, columns = np.mgrid[:120, :160]
    boxes = np.array([(40.0 + 2 * index, 50, 30, 16) for index in range(20)])
    frames = [np.hypot((columns + 0.5 - x - 15) / 15, (rows + 0.5 - y - 8) / 8) < 1 for x, y, *_ in boxes]
    write_images(tmp_path / "frames", [np.uint8(160) * frame for frame in frames])
    boxes[7] = np.nan
    augmented = augment_sequence(
        TrackingSequence("ellipse", tuple(sorted(tmp_path.glob("frames/*"), key=lambda f: int(f.stem))), boxes), seed
    )
    assert np.flatnonzero(~augmented.has_box).tolist() == [7]
    for index, frame in augmented.read_frames(np.flatnonzero(augmented.has_box).tolist()):
        ys, xs = np.nonzero(frame[..., 0] > frame.max() / 2)
        assert (xs.min(), ys.min(), np.ptp(xs) + 1, np.ptp(ys) + 1) == pytest.approx(augmented.boxes[index], abs=2.5)


def test_fit_without_observations_returns_the_prior():
    assert confidence.fit_weights([], DEFAULT_WEIGHTS, ConfidenceSettings()) == DEFAULT_WEIGHTS


def create_scenario(distance):
    """Return well-tracked second-stage frames. They are false alarms at `distance` 2, and confirmed at -2."""
    features = tuple({"bias": 1.0, "embedding_distance": distance}.get(name, 0.0) for name in STAGE2_FEATURES)
    return [FrameObservation(None, ConfidenceEstimate(0.5, stage2_features=features), is_occluded=False, iou=1.0)] * 20


@pytest.mark.parametrize(("clean_count", "false_alarm_count", "expected"), [(30, 0, 0), (29, 1, 0.2), (80, 10, 0.36)])
def test_bias_offset_grows_with_the_scenario_count_and_is_never_negative(clean_count, false_alarm_count, expected):
    default = DEFAULT_WEIGHTS
    fitted = confidence.fit_weights(
        [create_scenario(-2)] * clean_count + [create_scenario(2)] * false_alarm_count, default, ConfidenceSettings()
    )
    assert fitted.stage2["bias"] - default.stage2["bias"] == pytest.approx(expected, abs=0.01)


def test_fit_generalizes_to_other_video(exported, shared):
    network = VariantSelector(exported("nanotrackv3"), RunOptions("openvino", "fp32")).load_best_network()
    sequences = read_sequences(shared / "sequences" / "calibration")
    default = DEFAULT_WEIGHTS
    network.confidence = confidence.fit_weights(
        confidence.record_observations(network, sequences[::2], 24 * confidence.SCENARIO_COST),
        default,
        ConfidenceSettings(),
    )
    assert network.confidence != default
    observations = [
        observation
        for sequence in sequences[1::2]
        for scenario in run_occlusion_scenarios(
            network, sequence, list(plan_occlusion_scenarios(sequence, 4, FITTED_OCCLUDERS, (10, 30), 15, 15, seed=1))
        )
        for observation in scenario
    ]
    assert np.mean([frame.result.state == "lost" for frame in observations if frame.is_occluded]) > 0.7
    assert np.mean([frame.result.state == "lost" for frame in observations if frame.is_well_tracked]) < 0.06


def test_logistic_regression_is_deterministic_and_minimizes_the_penalized_loss():
    rng = np.random.default_rng(0)
    features, sample_weights, prior = rng.normal(size=(500, 3)), rng.uniform(1, 5, 500), np.array([3.0, 3.0, -3.0])
    labels = features @ (2, -1, 0) + rng.logistic(size=500) > 0
    first, second = (confidence.fit_logistic_regression(features, labels, sample_weights, prior, 50) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    errors = 1 / (1 + np.exp(-features @ first)) - labels
    np.testing.assert_allclose(features.T @ (sample_weights * errors), 50 * (prior - first), atol=1e-3)
