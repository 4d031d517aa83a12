"""The holdout split of training, calibration and `compile_bundle`."""

from typing import Literal

import numpy as np

from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation.gate import MIN_SEQUENCES
from siamedge.evaluation.independence import group_by_fingerprint

TRAINING_HOLDOUT_PERIOD = 10


def split_holdout(
    sequences: list[TrackingSequence], purpose: Literal["training", "calibration", "verification"]
) -> tuple[list[TrackingSequence], list[TrackingSequence]]:
    """Split `sequences` deterministically into a fitting set and a held-out set.

    Args:
        sequences: The sequences to split.
        purpose: "training" holds out one sequence in ten. The other two keep all sequences of a video in one set.
            "calibration" holds out two videos in three, or the last two thirds of a single video.
            "verification" holds out one video in two, or one in three of nine or more. A single video is in both sets.

    Returns:
        The sequences to fit on, and the held-out sequences.
    """
    if purpose == "training":
        held_out_groups = [sequences[1::TRAINING_HOLDOUT_PERIOD]]
    elif len(groups := group_by_fingerprint(sequences)) == 1:
        return _split_frames(sequences[0]) if purpose == "calibration" else (sequences, sequences)
    elif purpose == "calibration":
        # Of four videos, three are held out: the minimum for a confidence interval.
        period = 4 if len(groups) == 4 else 3
        held_out_groups = [group for index, group in enumerate(groups) if index % period]
    else:
        held_out_groups = groups[1 :: 3 if len(groups) >= 3 * MIN_SEQUENCES else 2]
    held_out = [sequence for group in held_out_groups for sequence in group]
    excluded = set(held_out)
    return [sequence for sequence in sequences if sequence not in excluded], held_out


def _split_frames(sequence: TrackingSequence) -> tuple[list[TrackingSequence], list[TrackingSequence]]:
    """Split `sequence` after the first third of its valid start frames."""
    start_indices = np.flatnonzero(sequence.is_valid_start[:-1])
    if len(start_indices) < 2:
        return [sequence], [sequence]
    split_index = int(start_indices[max(1, len(start_indices) // 3)])
    return [sequence.slice_frames(0, split_index + 1)], [sequence.slice_frames(split_index, len(sequence))]
