"""Comparisons with vot-toolkit. Its API is used because its command line checks for updates over the network."""

import shlex
from functools import partial

import numpy as np
import pytest
from helpers import COMMAND, write_images
from layouts import FRAME_SIZE, NoisyTracker, encode_mask, generate_polygons, write_frames, write_vot_sequence

from siamedge.benchmarks.evaluate import evaluate
from siamedge.benchmarks.external import evaluate_results, evaluate_tracker
from siamedge.data.boxfile import compute_enclosing_boxes, convert_to_corners
from siamedge.data.datasets import read_sequences
from siamedge.data.formats.vot import EAO_RANGES
from siamedge.data.regions import parse_region
from siamedge.evaluation.protocols.overlap import compute_region_overlap
from siamedge.runtime.options import RunOptions

vot_workspace = pytest.importorskip("vot.workspace")
pytestmark = pytest.mark.slow

STACKS = {
    2015: "vot2015/rgb",
    2016: "vot2016/rgb",
    2017: "vot2017",
    2018: "vot2018/shortterm",
    2019: "vot2019/shortterm",
    2020: "vot2020/shortterm",
    2021: "vot2021/shortterm",
    2022: "vot2022/shorttermbox",
}


def load_workspace(directory, command="unused"):
    """The dataset's list.txt exists, so the toolkit downloads nothing."""
    assert (directory / "sequences" / "list.txt").is_file()
    (directory / "trackers.ini").write_text(f"[ours]\nprotocol = trax\ncommand = {command}\ntimeout = 120\n")
    workspace = vot_workspace.Workspace.load(str(directory))
    return workspace, workspace.stack.experiments["baseline"], workspace.registry["ours"]


def write_configuration(directory, year):
    (directory / "config.yaml").write_text(f"registry:\n- ./trackers.ini\nstack: {STACKS[year]}\n")


def compute_toolkit_scores(workspace, experiment, tracker):
    """Return the accuracy, robustness and EAO of the stack's own analyses."""
    from vot.analysis.processor import AnalysisProcessor

    results = {
        type(analysis).__name__: AnalysisProcessor.run_default(analysis, experiment, [tracker], list(workspace.dataset))
        for analysis in experiment.analyses
        if type(analysis).__name__ in ("AverageAccuracyRobustness", "EAOScore")
    }
    robustness, accuracy = results["AverageAccuracyRobustness"][0, 0][2]
    return accuracy, robustness, results["EAOScore"][0, 0][0]


def test_eao_ranges_match_toolkit():
    import yaml
    from vot.stack import resolve_stack

    for year, stack in STACKS.items():
        with open(resolve_stack(stack)) as file:  # noqa: PTH123
            analyses = yaml.safe_load(file)["experiments"]["baseline"]["analyses"]
        assert [(item["low"], item["high"]) for item in analyses if "low" in item] == [EAO_RANGES[year]]


def test_region_overlaps_match_toolkit():
    from vot.region import calculate_overlap
    from vot.region.io import parse_region as parse_toolkit_region

    rng, polygons = np.random.default_rng(0), generate_polygons(300, 0)
    boxes = np.hstack([polygons[:, :2] - rng.uniform(0, 30, (300, 2)), rng.uniform(5, 50, (300, 2))]).round(2)
    box_rows, polygon_rows = ([",".join(map(str, row)) for row in rows] for rows in (boxes, polygons))
    for rows in (box_rows[::-1], polygon_rows, list(map(encode_mask, polygons))):
        pairs = list(zip(box_rows, rows, strict=True))
        expected = [calculate_overlap(*map(parse_toolkit_region, pair), FRAME_SIZE) for pair in pairs]
        actual = [compute_region_overlap(*map(parse_region, pair), FRAME_SIZE) for pair in pairs]
        assert np.count_nonzero(expected) > 50
        assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("year", [2016, 2019, 2020, 2022])
def test_scores_match_toolkit(year, tmp_path):
    for seed, frame_count in enumerate((250, 190, 130)):
        # The toolkit caches its analyses by the sequence's name.
        polygons, directory = generate_polygons(frame_count, seed), tmp_path / "sequences" / f"clip{year}_{seed}"
        polygons[70 : 73 if year < 2020 else 85] = np.nan
        boxes = compute_enclosing_boxes(polygons)
        rows = {2020: list(map(encode_mask, polygons)), 2022: boxes}.get(year, polygons)
        write_frames(directory / "color", frame_count)
        write_vot_sequence(directory, rows, {0: 1, 50: 1, 100: -1, frame_count - 1: -1} if year >= 2020 else None)
    write_configuration(tmp_path, year)
    sequences, output = read_sequences(tmp_path / "sequences"), tmp_path / "results" / "ours"

    result = evaluate_tracker(partial(NoisyTracker, sequences, 0, 0.004), sequences, name="ours", output=output)

    scores = result.overall
    assert result.formats[0].name == f"vot{year}"
    assert 0.05 < scores.eao < scores.accuracy and 0.3 < scores.robustness < 0.95
    expected = compute_toolkit_scores(*load_workspace(tmp_path))
    assert (scores.accuracy, scores.robustness, scores.eao) == pytest.approx(expected, abs=1e-3)
    assert evaluate_results(output, sequences).overall == scores


@pytest.mark.parametrize("year", [2019, 2020])
def test_toolkit_runs_a_bundle_through_trax(year, toy, scene, tmp_path):
    polygons, directory = convert_to_corners(np.array(scene.boxes[:20])), tmp_path / "sequences" / "clip"
    polygons += [3, 0, 0, 3, -3, 0, 0, -3]  # Rotated, so that the area-preserving box is not the enclosing one.
    polygons[4] = 1, 1, 9, 1, 9, 9, 1, 9  # Far from the target, so the reset protocol reports a failure.
    write_images(directory / "color", map(scene.render_frame, range(20)), "{:08d}.png")
    if year < 2020:
        write_vot_sequence(directory, polygons)
    else:
        write_vot_sequence(directory, [encode_mask(polygon, (640, 360)) for polygon in polygons], {0: 1, 15: -1})
    write_configuration(tmp_path, year)
    command = [*COMMAND, "trax", str(toy), "--backend", "openvino", "--precision", "fp32", "--threads", "1"]
    workspace, experiment, tracker = load_workspace(tmp_path, shlex.join(command))

    experiment.execute(tracker, workspace.dataset["clip"])

    from_toolkit = evaluate_results(tmp_path / "results" / "ours", tmp_path / "sequences").overall
    expected = evaluate(toy, tmp_path / "sequences", RunOptions("openvino", "fp32", threads=1)).overall
    assert expected.accuracy > 0.6
    assert from_toolkit.failures == expected.failures == (1 if year < 2020 else None)
    assert (from_toolkit.accuracy, from_toolkit.robustness) == pytest.approx(
        (expected.accuracy, expected.robustness), abs=1e-3
    )
