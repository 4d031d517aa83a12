"""Measure the confidence of a tracker whose score map, or also its score, is hidden from the confidence stage.

Weights are fitted on every second sequence, and measured on the others.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
from common import create_parser, print_table

from siamedge.calibration import confidence
from siamedge.calibration.holdout import subsample_sequences
from siamedge.data.datasets import read_sequences
from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation.occlusion import FITTED_OCCLUDERS, plan_occlusion_scenarios, run_occlusion_scenarios
from siamedge.runtime import Bundle, RunOptions
from siamedge.runtime.boxes import CenterBox
from siamedge.runtime.decoders.base import DecodedBox, Decoder, Maps
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.tracking.confidence.classifier import get_default_weights

HEADS = ("full", "score", "none")


class ReducedDecoder(Decoder):
    """Returns the boxes of `decoder` without its score map, and with its score only if `has_score`."""

    has_score_map = False

    def __init__(self, decoder: Decoder, has_score: bool) -> None:
        super().__init__(decoder.settings, decoder.score_map_size)
        self._decoder, self.has_score = decoder, has_score

    def decode(self, maps: Maps, previous: CenterBox, *, windowed: bool = True) -> DecodedBox:
        decoded = self._decoder.decode(maps, previous, windowed=windowed)
        return DecodedBox(decoded.center_box, decoded.score if self.has_score else 1.0)


def measure_lost_fractions(network: LoadedNetwork, sequences: list[TrackingSequence], count: int) -> list[str]:
    """Return the scenario count, and the fractions of occluded and of well-tracked frames that are reported as lost."""
    observations = confidence.Observations()
    for seed, sequence in enumerate(sequences):
        scenarios = plan_occlusion_scenarios(sequence, count, FITTED_OCCLUDERS, (10, 30), 20, 20, seed)
        observations += run_occlusion_scenarios(network, sequence, list(scenarios))
    frames = [frame for scenario in observations for frame in scenario]
    groups = ([frame for frame in frames if frame.is_occluded], [frame for frame in frames if frame.is_well_tracked])
    fractions = (
        f"{np.mean([frame.result.state == 'lost' for frame in group]):.1%} of {len(group)}" for group in groups
    )
    return [str(len(observations)), *fractions]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--heads", nargs="+", choices=HEADS, default=HEADS)
    parser.add_argument("--scenarios", type=int, default=6, help="the number for each measured sequence")
    parser.add_argument("--fit", type=int, help="refit the default weights on this many scenarios, and print them")
    arguments = parser.parse_args()
    sequences, rows = read_sequences(arguments.data), []
    full = VariantSelector(Bundle(arguments.bundle), RunOptions("openvino", "fp32", threads=1)).load_best_network()
    for head in arguments.heads:
        decoder = full.decoder if head == "full" else ReducedDecoder(full.decoder, has_score=head == "score")
        network = replace(full, decoder=decoder, confidence=None)
        if arguments.fit:
            frame_budget = arguments.fit * confidence.SCENARIO_COST
            observations = confidence.record_observations(network, subsample_sequences(sequences[::2]), frame_budget)
            fitted = confidence.fit_weights(observations, get_default_weights(decoder), network.stages.confidence)
            print(head, [[round(weight, 1) for weight in stage.values()] for stage in (fitted.stage1, fitted.stage2)])
            network.confidence = fitted
        rows.append([head, *measure_lost_fractions(network, sequences[1::2], arguments.scenarios)])
    print_table(("Head", "Scenarios", "Lost while occluded", "Lost while well tracked"), rows)


if __name__ == "__main__":
    main()
