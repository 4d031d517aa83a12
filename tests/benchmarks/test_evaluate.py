import json
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from distributed import LocalCluster
from got10k.experiments import ExperimentGOT10k, ExperimentOTB
from got10k.utils.metrics import rect_iou
from helpers import run_command, write_images

from siamedge.benchmarks.evaluate import evaluate
from siamedge.data.sequence import TrackingSequence
from siamedge.data.trajectory import Trajectory
from siamedge.evaluation.metrics import compute_normalized_precision_curve
from siamedge.evaluation.protocols import compute_metrics
from siamedge.evaluation.protocols.vot import Fragment, compute_eao_curve
from siamedge.runtime.boxes import format_box
from siamedge.runtime.defaults import EAO_RANGE
from siamedge.runtime.options import RunOptions

OPTIONS = RunOptions("openvino", "fp32", threads=1)


def generate_boxes(seed):
    rng = np.random.default_rng(seed)
    ground_truth = rng.uniform((-10, -10, 15, 15), (80, 50, 40, 40), (200, 4))
    return ground_truth + rng.normal(0, 1, ground_truth.shape) * (9, 9, 2, 2), ground_truth


def test_scores_match_got10k_toolkit(tmp_path):
    write_images(tmp_path, [np.zeros((64, 96, 3), np.uint8)])
    boxes, ground_truth = generate_boxes(0)
    tracked = (
        TrackingSequence("s", tuple(tmp_path.iterdir()), ground_truth, True),
        Trajectory(boxes=boxes.tolist(), seconds=[], resets=[], reset_overlaps=[]),
    )
    actual = compute_metrics("s", [tracked], EAO_RANGE)

    otb = object.__new__(ExperimentOTB)
    otb.nbins_iou, otb.nbins_ce = 21, 51
    success, precision = otb._calc_curves(*otb._calc_metrics(boxes, ground_truth))
    overlaps = rect_iou(boxes[1:].copy(), ground_truth[1:].copy(), bound=(96, 64))
    ao, sr50, _, curve = ExperimentGOT10k._evaluate(None, overlaps, np.ones(1))
    assert (actual.auc, actual.precision, actual.ao, actual.sr50, actual.sr75) == pytest.approx(
        (success.mean(), precision[20], ao, sr50, curve[75])
    )


def test_normalized_precision_matches_worked_example():
    ground_truth = np.array([[0, 0, 100, 10]] * 2, float)
    boxes = np.add(ground_truth, [[19, 0, 0, 0], [0, 3, 0, 0]])
    assert compute_normalized_precision_curve(boxes, ground_truth, np.array([0.1, 0.2, 0.3])).tolist() == [0, 0.5, 1]


def test_eao_matches_worked_example():
    # One fragment fails after two frames. The other ends without a failure after three.
    fragments = [Fragment([0.8, 0.4], failed=True), Fragment([0.6, 0.6, 0.9], failed=False)]
    # Only the failed fragment counts at length 4.
    assert compute_eao_curve(fragments, 4) == pytest.approx([0.7, (0.6 + 0.6) / 2, (0.4 + 0.7) / 2, 0.3])
    assert np.isnan(compute_eao_curve(fragments[1:], 4)[3])


@pytest.mark.slow
def test_resets_and_result_files(toy, scene, tmp_path):
    ground_truth = np.array(scene.boxes)
    ground_truth[15] = 1, 1, 5, 5
    data = tmp_path / "data"
    write_images(data / "Jump" / "img", scene)
    (data / "Jump" / "groundtruth_rect.txt").write_text("\n".join(map(format_box, np.add(ground_truth, (1, 1, 0, 0)))))
    write_images(data / "GOT-10k_Test_000001", map(scene.render_frame, range(5)))
    (data / "GOT-10k_Test_000001" / "groundtruth.txt").write_text(format_box(ground_truth[0]))
    assert (
        run_command("evaluate", toy, data, "-o", tmp_path / "out", "--json", tmp_path / "scores.json").returncode == 0
    )

    unscored, jump = json.loads((tmp_path / "scores.json").read_text())["sequences"]
    assert (unscored["auc"], jump["failures"]) == (None, 1)
    assert jump["accuracy"] > 0.7
    reset_rows = (tmp_path / "out" / "baseline" / "Jump" / "Jump_001.txt").read_text().splitlines()
    assert [reset_rows[0], *reset_rows[15:21]] == list("1200001")
    assert (
        np.loadtxt(tmp_path / "out" / "one-pass" / "Jump.txt", delimiter=",")[0].tolist()
        == np.add(ground_truth[0], (1, 1, 0, 0)).tolist()
    )
    with zipfile.ZipFile(tmp_path / "out" / "got10k.zip") as submission:
        assert [name.split("/")[1] for name in submission.namelist()] == [
            "GOT-10k_Test_000001_001.txt",
            "GOT-10k_Test_000001_time.txt",
        ]
        assert submission.read(submission.namelist()[0]).decode().splitlines()[0] == format_box(ground_truth[0])


def test_evaluation_resumes_only_unchanged_sequences(toy, scenes, tmp_path):
    data, options = shutil.copytree(scenes / "unseen", tmp_path / "data"), RunOptions(cache_dir=tmp_path / "cache")
    evaluate(toy, data / "scene20", options)
    assert evaluate(toy, data, options).resumed == 1
    (data / "scene21" / "groundtruth.txt").write_text("9,9,50,50\n" * 60)
    assert evaluate(toy, data, options).resumed == 3


@pytest.mark.slow
def test_processes_and_a_dask_cluster_give_the_same_scores(toy, scenes, tmp_path):
    def compute_scores(name, **parallel_options):
        return evaluate(
            toy, scenes / "unseen", replace(OPTIONS, cache_dir=tmp_path / name), **parallel_options
        ).sequences

    expected = compute_scores("alone")
    assert compute_scores("jobs", jobs=2) == expected
    with LocalCluster(n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as cluster:
        assert compute_scores("dask", scheduler=cluster.scheduler_address) == expected


@pytest.mark.slow
def test_settings_change_the_track_and_a_damaged_video_leaves_the_other_scores(toy, scenes, tmp_path):
    data, options = tmp_path / "data", replace(OPTIONS, cache_dir=tmp_path / "cache")
    for name in ("scene20", "scene21"):
        shutil.copytree(scenes / "unseen" / name, data / name)
    video = data / "scene21" / "video.mp4"
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])

    default = evaluate(toy, data, options, allow_partial=True)
    changed = evaluate(toy, data, options, settings={"window_influence": 0.99}, allow_partial=True)

    assert ([error.name for error in default.errors], changed.resumed) == (["scene21"], 0)
    assert changed.overall.auc < default.overall.auc - 0.1
