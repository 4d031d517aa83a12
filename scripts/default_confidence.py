"""Refit the default confidence weights on calibration video, for bundles whose scores are of the same type."""

from pathlib import Path

from common import create_parser

from siamedge.calibration import confidence
from siamedge.calibration.holdout import subsample_sequences
from siamedge.data.datasets import read_sequences
from siamedge.runtime import Bundle, RunOptions
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.tracking.confidence.classifier import get_default_weights


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("bundles", type=Path, nargs="+")
    parser.add_argument(
        "--scenarios", type=int, nargs="+", required=True, help="the number of scenarios for each bundle"
    )
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    sequences, observations = subsample_sequences(read_sequences(arguments.data)), []
    for index, (path, count) in enumerate(zip(arguments.bundles, arguments.scenarios, strict=True)):
        network = VariantSelector(Bundle(path), RunOptions(threads=arguments.threads)).load_best_network()
        network.confidence = None
        observations += confidence.record_observations(
            network, sequences, count * confidence.SCENARIO_COST, seed=1000 * (index + 1)
        )
    fitted = confidence.fit_weights(observations, get_default_weights(network.decoder), network.stages.confidence)
    print(tuple(tuple(round(weight, 1) for weight in model.values()) for model in (fitted.stage1, fitted.stage2)))


if __name__ == "__main__":
    main()
