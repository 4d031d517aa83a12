"""The example that re-acquires a target through a detector."""

import runpy
import sys

import numpy as np
import pytest
from helpers import ROOT, format_box_argument, stack_boxes, track_frames
from media import write_video

from siamedge.data.datasets import read_sequences
from siamedge.data.synthetic import SyntheticSequence, draw_target
from siamedge.evaluation.occlusion import interpolate_corners
from siamedge.runtime import Box, Tracker
from siamedge.runtime.boxes import compute_iou

EXAMPLE = runpy.run_path(ROOT / "examples" / "detector" / "detector_loop.py")


@pytest.mark.slow
def test_program_reacquires_a_target_with_its_default_detector(toy, tmp_path, monkeypatch, capsys):
    scene = SyntheticSequence(3, seed=1)
    moved_box = scene.boxes[0]._replace(x=20, y=20)
    moved = draw_target(scene._background, scene._target, moved_box)
    write_video(tmp_path / "clip.mp4", [*scene, *[scene._background] * 3, moved, moved])
    arguments = [str(toy), str(tmp_path / "clip.mp4"), "--box", format_box_argument(scene.boxes[0])]
    monkeypatch.setattr(sys, "argv", ["detector_loop.py", *arguments])
    EXAMPLE["main"]()
    rows = [line.split(",") for line in capsys.readouterr().out.splitlines()]
    assert [row[4] for row in rows] == ["tracking"] * 3 + ["lost"] * 3 + ["tracking"] * 2
    assert compute_iou(list(map(int, rows[-1][:4])), moved_box) > 0.7


def test_hidden_target_is_reacquired_and_another_player_rejected(exported, shared):
    sequence, hidden = read_sequences(shared / "sequences" / "calibration" / "Basketball")[0], range(10, 60)
    start, look_alike = 42, (440, 188, 40, 92)  # The other player's box is model-labelled.
    frames = [frame for _, frame in sequence.read_frames(range(start, start + 66))]
    true_boxes = sequence.boxes[start : start + 66]
    with Tracker(exported("nanotrackv3"), "openvino", "fp32") as tracker:
        look_alikes = stack_boxes(track_frames(tracker, frames, look_alike))
        assert compute_iou(look_alikes, true_boxes).max() < 0.1
        for index in hidden:
            x, y, w, h = Box(*true_boxes[index]).to_ints()
            interpolate_corners(frames[index], np.s_[y - 12 : y + h + 12, x - 12 : x + w + 12], None)
        detections = {
            id(frame): np.array([look_alikes[index], true_boxes[index]][: 1 if index in hidden else 2])
            for index, frame in enumerate(frames)
        }
        alone = track_frames(tracker, frames, true_boxes[0])
        results = list(EXAMPLE["track_with_detector"](tracker, frames, true_boxes[0], lambda f: detections[id(f)]))
        geometry = tracker.network.decoder.geometry
    search_region = geometry.compute_search_rectangle(geometry.from_box(results[hidden.start - 1].box), 255, 1)
    assert compute_iou(search_region, true_boxes[hidden.stop]) == 0
    assert compute_iou(alone[-1].box, true_boxes[-1]) < 0.1
    assert results[: hidden.stop] == alone[: hidden.stop]  # No detection of the look-alike was accepted.
    assert all(result.state != "tracking" for result in results[hidden.start : hidden.stop])
    assert results[-1].state == "tracking"
    assert compute_iou(results[-1].box, true_boxes[-1]) > 0.5


def test_runner_with_a_similar_silhouette_scores_far_below_the_target(exported, shared):
    sequence = read_sequences(shared / "sequences" / "calibration" / "bolt")[0]
    frames = [frame for _, frame in sequence.read_frames(range(118, 128))]
    with Tracker(exported("nanotrackv3"), "openvino", "fp32") as tracker:
        other_runner = track_frames(tracker, frames, (288, 158, 30, 76))[-1].box  # Its first box is model-labelled.
        track_frames(tracker, frames[:-1], sequence.boxes[118])
        target_score, other_score = tracker.score_boxes(frames[-1], [sequence.boxes[127], other_runner])
    assert target_score > 0.6 > 0.1 > other_score
