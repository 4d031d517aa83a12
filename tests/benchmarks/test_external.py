"""Each dataset's scores, against its toolkit or a worked example, for trackers and result files from outside."""

import json
import shutil
import zipfile
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from got10k.datasets import OTB
from got10k.experiments import ExperimentGOT10k, ExperimentOTB
from layouts import NoisyTracker, generate_polygons, write_frames, write_rows, write_vot_sequence

from siamedge.benchmarks.external import evaluate_results, evaluate_tracker
from siamedge.data.boxfile import compute_enclosing_boxes
from siamedge.data.datasets import read_sequences
from siamedge.evaluation.protocols import PartialEvaluationError
from siamedge.runtime.errors import InputError

BOX = [11, 11, 20, 20]
ABSENT = [np.nan] * 4


class StaticTracker:
    def __init__(self, result=None):
        self.result = result

    def init(self, frame, box):
        pass

    def update(self, frame):
        return self.result


def write_sequence(directory, rows, name="groundtruth.txt"):
    write_frames(directory / "img", len(rows))
    write_rows(directory / name, rows)


def generate_boxes(frame_count, seed):
    return compute_enclosing_boxes(generate_polygons(frame_count, seed)).round()


def run_noisy_tracker(data, output, seed=0):
    tracker = partial(NoisyTracker, read_sequences(data), seed, 0.03)
    return evaluate_tracker(tracker, data, name="ours", output=output, resets=False)


@pytest.mark.slow
def test_otb_scores_match_got10k_report(tmp_path):
    data = tmp_path / "OTB100"
    for seed, (name, frame_count, box_count) in enumerate(
        [("Football1", 81, 74), ("Human4", 40, 40), ("Jogging", 50, 50)]
    ):
        write_frames(data / name / "img", frame_count, "{:04d}.jpg")
        write_rows(data / name / f"groundtruth_rect{'.2' * bool(seed)}.txt", generate_boxes(box_count, seed))
    write_rows(data / "Human4" / "groundtruth_rect.1.txt", [])
    write_rows(data / "Jogging" / "groundtruth_rect.1.txt", generate_boxes(50, 3))

    result = run_noisy_tracker(data, tmp_path / "out")

    experiment = object.__new__(ExperimentOTB)  # The constructor would download the other sequences.
    vars(experiment).update(dataset=OTB(str(data), download=False), nbins_iou=21, nbins_ce=51, plot_curves=list)
    experiment.result_dir, experiment.report_dir = str(tmp_path / "out"), str(tmp_path / "report")
    expected = experiment.report(["one-pass"])["one-pass"]
    assert 0.2 < result.overall.auc < 0.9
    assert result.overall.curves.success == pytest.approx(expected["overall"]["success_curve"], abs=1e-3)
    assert result.overall.curves.precision == pytest.approx(expected["overall"]["precision_curve"], abs=1e-3)
    for scores in result.sequences:
        row = expected["seq_wise"][scores.name]
        assert (scores.auc, scores.precision) == pytest.approx((row["success_score"], row["precision_score"]), abs=1e-3)
    occlusion = next(scores for scores in result.attributes if scores.name == "Occlusion")
    assert occlusion.auc == pytest.approx(np.mean([scores.auc for scores in result.sequences[1:]]))


@pytest.mark.slow
@pytest.mark.parametrize("repetition_count", [1, 3])
def test_got10k_scores_match_got10k_report(repetition_count, tmp_path):
    data, names = tmp_path / "data", ["GOT-10k_Val_000001", "GOT-10k_Val_000002"]
    write_rows(data / "val" / "list.txt", names)
    for seed, (name, frame_count) in enumerate(zip(names, (60, 35), strict=True)):
        directory, is_absent = data / "val" / name, np.arange(frame_count) // 5 == 3
        write_frames(directory, frame_count, "{:08d}.jpg")
        write_rows(directory / "groundtruth.txt", generate_boxes(frame_count, seed))
        for label, flags in {"absence": is_absent, "cover": 8 * ~is_absent, "cut_by_image": 0 * is_absent}.items():
            write_rows(directory / f"{label}.label", flags)
        write_rows(directory / "meta_info.ini", ["[METAINFO]", "resolution: (96, 64)"])
    results = tmp_path / "results" / "GOT-10k" / "ours"
    for seed in range(repetition_count):
        scores = run_noisy_tracker(data, tmp_path / "out", seed).overall
        for name in names:
            file = tmp_path / "out" / "got10k" / name / f"{name}_001.txt"
            file.rename(file.with_name(f"{name}_{repetition_count - seed:03d}.txt"))
    shutil.copytree(tmp_path / "out" / "got10k", results)
    if repetition_count > 1:
        scores = evaluate_results(results, data).overall

    experiment = ExperimentGOT10k(str(data), "val", str(tmp_path / "results"), str(tmp_path / "report"))
    experiment.plot_curves = lambda *_: None
    expected = experiment.report(["ours"])["ours"]["overall"]
    assert 0.2 < scores.ao < 0.8
    assert (scores.ao, scores.sr50, scores.sr75) == pytest.approx(
        (expected["ao"], expected["sr"], expected["succ_curve"][75]), abs=1e-3
    )


@pytest.mark.parametrize(
    ("layout", "auc", "precision", "normalized_precision"),
    [
        # Of the 21 thresholds, an IoU of 1 exceeds 20, and one of 1/3 exceeds 7. The target is in four of five frames.
        ("plain", (20 + 20 + 7 + 0) / 21 / 4, 3 / 4, 2 / 4),
        ("lasot", (20 + 20 + 7 + 0) / 21 / 5, 3 / 5, 2 / 5),
        ("uav123", (20 + 20 + 7 + 0) / 21 / 5, 4 / 5, 3 / 5),
    ],
)
def test_all_frames_rule_matches_worked_example(layout, auc, precision, normalized_precision, tmp_path):
    data = tmp_path / "data"
    if layout == "uav123":
        write_frames(data / "data_seq" / "UAV123" / "clip", 8)
        write_rows(data / "anno" / "UAV123" / "clip.txt", [BOX, BOX, ABSENT, BOX, BOX])
    else:
        write_sequence(data / "clip", [BOX, BOX, BOX if layout == "lasot" else ABSENT, BOX, BOX])
    if layout == "lasot":
        write_rows(data / "clip" / "full_occlusion.txt", ["0,0,1,0,0"])
    write_rows(tmp_path / "results" / "clip.txt", [[0, 0, 1, 1], BOX, BOX, [21, 11, 20, 20], [41, 11, 20, 20]])

    scores = evaluate_results(tmp_path / "results", data).overall

    assert (scores.auc, scores.precision, scores.normalised_precision) == pytest.approx(
        (auc, precision, normalized_precision)
    )
    assert (scores.curves.precision[20], scores.curves.normalized_precision[20]) == (
        scores.precision,
        scores.normalised_precision,
    )
    assert scores.accuracy is None


@pytest.mark.parametrize("missing_row", ["nan,nan,nan,nan", "0,0,0,0"])
def test_missing_box_is_a_miss_except_where_the_toolkit_repeats_the_last(missing_row, tmp_path):
    write_sequence(tmp_path / "data" / "clip", [[51, 31, 20, 20]] * 2)
    write_rows(tmp_path / "results" / "clip.txt", [[51, 31, 20, 20], missing_row])
    assert evaluate_results(tmp_path / "results", tmp_path / "data").overall.precision == 0.5
    assert evaluate_results(tmp_path / "results", tmp_path / "data", format="lasot").overall.precision == 1


def test_results_are_written_and_read_under_each_toolkits_name(tmp_path):
    data = tmp_path / "data"
    for name in ("Jogging/groundtruth_rect.1.txt", "Jogging/groundtruth_rect.2.txt", "Human4/groundtruth_rect.2.txt"):
        write_sequence((data / name).parent, [BOX] * 2, (data / name).name)
    expected = evaluate_tracker(StaticTracker, data, name="static", output=tmp_path / "out", resets=False)
    assert {file.stem for file in (tmp_path / "out" / "one-pass").glob("*.txt")} == {
        *("Human4", "Jogging.1", "Jogging.2"),
        *(
            f"{video}{separator}{number}"
            for video, number in [("Human4", 2), ("Jogging", 1), ("Jogging", 2)]
            for separator in "-_"
        ),
    }
    for name in ("human4_2", "Jogging-1", "Jogging_2"):
        write_rows(tmp_path / "other" / f"{name}.txt", ["11\t11\t20\t20"] * 2)
        write_rows(tmp_path / "other" / f"{name}_time.txt", [9, 0.02])
    actual = evaluate_results(tmp_path / "other", data)
    assert (actual.variant, actual.sequences, actual.fps) == ("other", expected.sequences, pytest.approx(50))


def test_results_for_tiger1_may_omit_its_first_five_frames(tmp_path):
    rows = generate_boxes(8, 0)
    write_sequence(tmp_path / "Tiger1", rows, "groundtruth_rect.txt")
    write_rows(tmp_path / "results" / "Tiger1.txt", rows[5:])
    assert evaluate_results(tmp_path / "results", tmp_path / "Tiger1").overall.ao == 1


@pytest.mark.parametrize(
    ("path", "content", "message"),
    [
        ("other.txt", "", "has no clip.txt"),
        ("clip.txt", "1,1,5,5\n" * 2, "2 rows for 3 frames"),
        ("clip.txt", "1,1,5,5\n" * 4, "4 rows for 3 frames"),
        ("clip.txt", "1,1,5,5\n1,1,5\n1,1,5,5", "line 2.* is not a box"),
        ("clip.txt", "1,1,5,5\n1,,1,5,5\n1,1,5,5", "line 2.* is not a box"),
        ("clip/clip_001.txt", "1\n2\n0", "failures of VOT's reset protocol"),
        ("baseline/clip/clip_001.txt", "1,1,5,5\n" * 3, "does not start with 1"),
        ("baseline/clip/clip_001.txt", "1\nm0,0,2,2,9\n0", "line 2.* invalid mask"),
        ("baseline/clip/clip_001.bin", "\1\0\3\0\0\0\1", "damaged at region 1"),
    ],
)
def test_invalid_result_file_is_refused(path, content, message, tmp_path):
    write_sequence(tmp_path / "clip", [BOX] * 3)
    write_rows(tmp_path / "results" / path, [content])
    with pytest.raises(InputError, match=message):
        evaluate_results(tmp_path / "results", tmp_path / "clip")


def test_tracker_may_return_a_box_a_result_or_none(tmp_path):
    write_sequence(tmp_path, [BOX] * 2)

    def track_second_frame(result):
        return evaluate_tracker(partial(StaticTracker, result), tmp_path, name="static").tracked[0][1].boxes[1]

    assert track_second_frame((1, 2, 3, 4)) == track_second_frame(SimpleNamespace(box=(1, 2, 3, 4))) == [1, 2, 3, 4]
    assert track_second_frame(None) == BOX
    for invalid_result in ((True, (1, 2, 3, 4)), ABSENT):
        with pytest.raises(InputError, match="not a finite x, y, w, h"):
            track_second_frame(invalid_result)


def test_robustness_matches_worked_example(tmp_path):
    write_sequence(tmp_path, [BOX] * 11 + [[50, 30, 20, 20]] * 19)
    scores = evaluate_tracker(StaticTracker, tmp_path, name="static").overall
    assert (scores.failures, scores.accuracy, scores.robustness) == (1, 1, pytest.approx(np.exp(-30 * 1 / 30)))


def test_vot2022_without_anchors_is_not_scored_by_resets(tmp_path):
    write_frames(tmp_path / "VOT2022" / "clip" / "color", 3)
    write_vot_sequence(tmp_path / "VOT2022" / "clip", [BOX] * 3)
    with pytest.raises(InputError, match=r"no anchor\.value"):
        evaluate_tracker(StaticTracker, tmp_path, name="static")
    assert evaluate_tracker(StaticTracker, tmp_path, name="static", resets=False).overall.ao == 1
    (summary,) = evaluate_tracker(StaticTracker, tmp_path, name="static", format="vot2019").formats
    assert str(summary) == "Format vot2019 (1 sequence): first pixel 0, VOT's protocol with resets, EAO over 46 to 291"


def test_invalid_sequences_leave_the_other_scores(tmp_path):
    data = tmp_path / "data"
    for name in ("bad_box", "bad_first_frame", "bad_frame", "good", "no_boxes"):
        write_sequence(data / name, [BOX] * 3)
    write_rows(data / "bad_box" / "groundtruth.txt", [BOX, "1,2,x,4", BOX])
    (data / "bad_first_frame" / "img" / "00000001.png").write_bytes(b"")
    (data / "bad_frame" / "img" / "00000003.png").write_bytes(b"not an image")
    (data / "no_boxes" / "groundtruth.txt").unlink()

    with pytest.raises(PartialEvaluationError, match=r"bad_box: .* lack 4 of 5 sequences") as raised:
        evaluate_tracker(StaticTracker, data, name="static", output=tmp_path / "out")

    result = raised.value.result
    assert (result.overall.name, result.overall.frames, result.overall.ao) == ("all (partial)", 3, 1)
    files = {"bad_box": "groundtruth.txt", "bad_first_frame": "00000001.png", "bad_frame": "00000003.png"}
    assert {error.name for error in result.errors} == {*files, "no_boxes"}
    assert all(files.get(error.name, "no box file") in error.message for error in result.errors)
    assert (tmp_path / "out" / "one-pass" / "good.txt").is_file()
    stored = json.loads(evaluate_tracker(StaticTracker, data, name="static", allow_partial=True).model_dump_json())
    assert (stored["partial"], len(stored["errors"]), "tracked" in stored) == (True, 4, False)


def test_trackingnet_test_chunk_is_submitted_and_training_chunk_is_scored(tmp_path):
    for chunk, row_count in (("TRAIN_0", 12), ("TEST", 1)):
        write_frames(tmp_path / "data" / chunk / "frames" / "clip_0", 12, "{}.jpg", first=0)
        write_rows(tmp_path / "data" / chunk / "anno" / "clip_0.txt", [BOX] * row_count)
    result = evaluate_tracker(StaticTracker, tmp_path / "data", name="static", output=tmp_path / "out")
    assert [scores.ao for scores in result.sequences] == [None, 1]
    assert [image.stem for image in result.tracked[1][0].media] == list(map(str, range(12)))
    with zipfile.ZipFile(tmp_path / "out" / "trackingnet.zip") as submission:
        assert submission.namelist() == ["clip_0.txt"]
        assert submission.read("clip_0.txt").decode() == "11.000,11.000,20.000,20.000\n" * 12
