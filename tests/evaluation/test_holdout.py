from dataclasses import replace

import numpy as np
import pytest

from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation.holdout import split_holdout


def create_sequence(directory, index, frame_count=12):
    paths = tuple(directory / f"{index}-{frame}.jpg" for frame in range(frame_count))
    for path in paths:
        path.write_text(path.name)  # The split hashes files and does not decode them.
    boxes = np.random.default_rng(index).uniform(10, 50, (frame_count, 4))
    sequence = TrackingSequence(str(index), paths, boxes, True)
    vars(sequence)["frame_size"] = (200, 200)
    return sequence


@pytest.mark.parametrize(
    ("purpose", "count", "expected_held_out"),
    [
        ("training", 1, []),
        ("training", 12, [1, 11]),
        ("calibration", 4, [1, 2, 3]),
        ("calibration", 7, [1, 2, 4, 5]),
        ("verification", 8, [1, 3, 5, 7]),
        ("verification", 9, [1, 4, 7]),
    ],
)
def test_held_out_indices(purpose, count, expected_held_out, tmp_path):
    fitting, held_out = split_holdout([create_sequence(tmp_path, index) for index in range(count)], purpose)
    assert [int(sequence.name) for sequence in held_out] == expected_held_out
    assert [int(sequence.name) for sequence in fitting] == sorted(set(range(count)) - set(expected_held_out))


@pytest.mark.parametrize("purpose", ["calibration", "verification"])
def test_targets_of_one_video_are_in_the_same_set(purpose, tmp_path):
    first, *others = (create_sequence(tmp_path, index) for index in range(4))
    second_target = replace(first, name="second target", boxes=first.boxes[::-1])
    for subset in split_holdout([first, second_target, *others], purpose):
        assert (first in subset) == (second_target in subset)


def test_single_video_is_split_by_frames_only_for_calibration(tmp_path):
    sequences = [create_sequence(tmp_path, 0)]
    (fitting,), (held_out,) = split_holdout(sequences, "calibration")
    assert np.flatnonzero(fitting.has_box)[-1] == np.flatnonzero(held_out.has_box)[0] == 3
    assert split_holdout(sequences, "verification") == (sequences, sequences)
