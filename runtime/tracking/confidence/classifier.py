"""The two logistic classifiers of whether a box is on the target."""

import math
from operator import mul
from typing import NamedTuple

from siamedge.runtime.bundle.manifest import ConfidenceWeights
from siamedge.runtime.bundle.stages import STAGE1_FEATURES, STAGE2_FEATURES
from siamedge.runtime.decoders import Decoder

FeatureVector = tuple[float, ...]

# For uncalibrated bundles, by the type of the head's scores. scripts/default_confidence.py refits them.
DEFAULT_WEIGHTS = {
    "probability_map": (
        (0.5, 6.1, 2.1, 1.0, -6.2, -1.2),
        (-2.0, 1.0, 0.3, 0.6, 0.2, 0.8, -1.7, -1.2, -4.4, 4.4, 3.4, 3.4),
    ),
    "heatmap": (
        (0.7, 6.7, 2.3, 0.4, -5.8, -2.2),
        (-1.4, 2.1, 1.3, 0.3, 1.5, 2.4, -0.4, 0.8, -5.0, 6.4, 0.7, 2.5),
    ),
    "response_map": (
        (-0.6, 6.0, 2.4, -1.3, -6.8, -1.9),
        (0.8, 1.0, 1.0, -0.3, -1.7, 0.9, -1.5, -0.3, -4.5, 4.5, 2.2, 2.6),
    ),
    "probability": (
        (-0.8, 5.5, 2.4, 0.0, -6.4, -1.7),
        (-2.2, 1.6, 0.1, 0.0, -0.8, 1.5, -2.8, -0.4, -4.0, 4.2, 4.4, 3.5),
    ),
    "none": ((-1.0, 5.5, 0.0, 0.0, -6.4, -1.8), (-2.1, 1.6, 0.0, 0.0, -0.7, 0.0, -2.8, -0.6, -4.1, 4.2, 4.3, 3.5)),
}


class ConfidenceEstimate(NamedTuple):
    """A confidence, and the inputs of the classifiers that it depends on. The other's vector is empty."""

    confidence: float
    stage1_features: FeatureVector = ()
    stage2_features: FeatureVector = ()

    @property
    def log_odds(self) -> float:
        """At most about 7. The lower limit is about -14, because very unlikely detections must still be ranked."""
        return math.log((self.confidence + 1e-6) / (1 - self.confidence + 1e-3))


class ConfidenceClassifier:
    """Evaluates feature vectors that are in the order of `STAGE1_FEATURES` and `STAGE2_FEATURES`."""

    def __init__(self, weights: ConfidenceWeights) -> None:
        self._stage1_weights = tuple(weights.stage1[name] for name in STAGE1_FEATURES)
        self._stage2_weights = tuple(weights.stage2[name] for name in STAGE2_FEATURES)

    def run_stage1(self, features: FeatureVector) -> ConfidenceEstimate:
        """Return the first-stage estimate."""
        return ConfidenceEstimate(_compute_probability(self._stage1_weights, features), features)

    def run_stage2(self, features: FeatureVector) -> ConfidenceEstimate:
        """Return the second-stage estimate."""
        return ConfidenceEstimate(_compute_probability(self._stage2_weights, features), (), features)


def get_default_weights(decoder: Decoder) -> ConfidenceWeights:
    """Return the default weights for the type of scores that `decoder` has."""
    if not decoder.has_score:
        score_type = "none"
    elif not decoder.scores_probability:
        score_type = "response_map"
    elif decoder.scores_heatmap:
        score_type = "heatmap"
    else:
        score_type = "probability_map" if decoder.has_score_map else "probability"
    stage1, stage2 = DEFAULT_WEIGHTS[score_type]
    return ConfidenceWeights(
        stage1=dict(zip(STAGE1_FEATURES, stage1, strict=True)), stage2=dict(zip(STAGE2_FEATURES, stage2, strict=True))
    )


def _compute_probability(weights: FeatureVector, features: FeatureVector) -> float:
    return 1 / (1 + math.exp(min(-sum(map(mul, weights, features)), 50)))
