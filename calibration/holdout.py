"""Validation of calibration candidates on held-out sequences."""

import logging
from dataclasses import dataclass

from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation import gate
from siamedge.evaluation.acceptance import AcceptanceRule
from siamedge.evaluation.comparison import compare_to_reference
from siamedge.evaluation.segments import SEGMENT_STEPS
from siamedge.runtime.bundle.manifest import AccuracyRecord, VariantKey
from siamedge.runtime.inference.network import LoadedNetwork

log = logging.getLogger("siamedge")

FRAME_STRIDE = 3


def subsample_sequences(sequences: list[TrackingSequence]) -> list[TrackingSequence]:
    """Keep one frame in FRAME_STRIDE of every second sequence, since calibration video often has little motion."""
    candidates = (sequence.subsample_frames(FRAME_STRIDE) for sequence in sequences)
    return [
        subsampled if index % 2 and subsampled.is_valid_start[:-SEGMENT_STEPS].any() else sequence
        for index, (sequence, subsampled) in enumerate(zip(sequences, candidates, strict=True))
    ]


@dataclass(frozen=True)
class HoldoutValidator:
    """Applies the acceptance rule to candidates on the held-out segments."""

    rule: AcceptanceRule

    @property
    def can_pass(self) -> bool:
        """Whether any candidate can pass: the FP32 tracker tracks, and there are enough distinct frames."""
        return gate.combine_checks([self.rule.tracking, self.rule.check_evidence()]) == "pass"

    def measure_accuracy(
        self, network: LoadedNetwork, variant_key: VariantKey, hardware: str, max_drop: float, **fields: bool
    ) -> AccuracyRecord:
        """Compare `network` with the FP32 tracker, and return its verdict and metrics.

        Args:
            network: The candidate.
            variant_key: The variant that the record describes.
            hardware: The device that `network` runs on.
            max_drop: The maximum paired AUC drop.
            **fields: The record's `adaptive` and `simulated` flags.
        """
        comparison = compare_to_reference(network, self.rule.tracks, self.rule.videos)
        checks = self.rule.check_comparison(comparison, max_drop).values()
        verdict, reasons = gate.combine_checks(checks), "; ".join(check.reason for check in checks)
        log.info("%s: %s (%s; agreement %.3f)", network.label, verdict, reasons, comparison.agreement)
        return comparison.to_accuracy_record(variant_key, hardware, max_drop, verdict, **fields)
