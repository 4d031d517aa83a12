"""`verify` against the box files of an original tracker."""

import json
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import track_frames, write_images

from siamedge.benchmarks.regression.original import match_result_files
from siamedge.benchmarks.regression.replay import replay_sequence
from siamedge.benchmarks.verify import verify
from siamedge.cli.commands.measurement.verify import verify as verify_command
from siamedge.data.datasets import read_sequences
from siamedge.data.sequence import TrackingSequence
from siamedge.data.synthetic import SyntheticSequence
from siamedge.export.exporter import export
from siamedge.runtime import RunOptions, Tracker
from siamedge.runtime.decoders import create_decoder
from siamedge.runtime.errors import InputError

OPTIONS = RunOptions("onnxruntime", threads=1)
POSITION = np.array([1, 1, 0, 0])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A sequence of 32 frames, whose annotations have fractions."""
    directory, scene = tmp_path_factory.mktemp("original") / "walk", SyntheticSequence(32, 320, 240, seed=2)
    write_images(directory, scene)
    np.savetxt(directory / "groundtruth.txt", np.array(scene.boxes) + 0.7, "%.1f", ",")
    return directory


@pytest.fixture(scope="module")
def rows(toy, data):
    sequence = read_sequences(data)[0]
    with Tracker(toy, "onnxruntime", threads=1, confidence=False) as tracker:
        results = track_frames(tracker, (frame for _, frame in sequence.read_frames()), sequence.boxes[0])
    return np.array([result.box for result in results])


def verify_rows(toy, data, directory, rows, number_format="%.3f"):
    np.savetxt(directory / "walk.txt", rows, number_format, "\t")
    return verify(toy, data, OPTIONS, original_results=directory)


@pytest.mark.parametrize(("offset", "number_format"), [(0, "%.2f"), (1, "%.3f"), (0, "%d"), (0, "%.0f")])
def test_the_same_tracker_passes_in_each_file_convention(toy, data, rows, tmp_path, offset, number_format):
    result = verify_rows(toy, data, tmp_path, rows + offset * POSITION, number_format)
    assert (result.verdict, result.replays[0].step_count) == ("pass", 31)


def test_a_differing_tracker_fails_and_names_its_first_frame_in_every_output(toy, data, rows, tmp_path):
    changed = rows.copy()
    changed[10::4, 0] += 3
    np.savetxt(tmp_path / "walk.txt", changed, "%.3f", ",")
    outputs = ["--json", tmp_path / "result.json", "--junit", tmp_path / "result.xml"]
    arguments = [toy, data, "--original-results", tmp_path, "--backend", "onnxruntime", *outputs]
    process = CliRunner().invoke(verify_command, list(map(str, arguments)), standalone_mode=False)
    assert process.return_value == 1
    assert "walk first differs at frame 11" in process.output
    assert '<failure message="walk first differs at frame 11' in (tmp_path / "result.xml").read_text()
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["verdict"], result["replays"][0]["mismatches"][0]["frame"]) == ("regression", 10)


def test_missing_rows_or_files_are_not_a_pass(toy, data, rows, tmp_path):
    assert verify_rows(toy, data, tmp_path, rows[:1]).verdict == "undecided"
    assert "walk.txt has 5 rows" in verify_rows(toy, data, tmp_path, rows[:5]).format_summary()
    with_gap = verify_rows(toy, data, tmp_path, np.where(np.arange(32)[:, None] == 31, np.nan, rows))
    assert with_gap.verdict == "undecided" and "row 32 of walk.txt" in with_gap.format_summary()
    sequence = read_sequences(data)[0]
    partial = verify_rows(toy, [sequence, replace(sequence, name="run")], tmp_path, rows)
    assert partial.verdict == "undecided" and "run has no result file" in partial.format_summary()


def test_unusable_arguments_are_refused(toy, data, rows, tmp_path):
    with pytest.raises(InputError, match=r"such as walk\.txt"):
        verify(toy, data, original_results=tmp_path)
    with pytest.raises(InputError, match="64 rows, but walk has only 32 frames"):
        verify_rows(toy, data, tmp_path, np.vstack([rows, rows]))
    with pytest.raises(InputError, match="precision=int8 in another run"):
        verify(toy, data, RunOptions(precision="int8"), original_results=tmp_path)


def test_an_output_does_not_replace_a_result_file(toy, data, tmp_path):
    (file := tmp_path / "walk.txt").write_text("10,10,20,20\n")
    process = CliRunner().invoke(
        verify_command, list(map(str, [toy, data, "--original-results", tmp_path, "--json", file]))
    )
    assert "is also an input" in str(process.exception)
    assert file.read_text() == "10,10,20,20\n"


def test_files_are_matched_by_the_toolkits_names(tmp_path):
    expected = {
        "Jogging-1": "jogging_1.txt",
        "car1": "uav_car1.txt",
        "car1_s": "car1_s.txt",
        "G_07": "G_07/G_07_001.txt",
    }
    (tmp_path / "G_07").mkdir()
    for name in (*expected.values(), "uav_car1_time.txt", "G_07/G_07_time.txt", "other_car1_s.txt", "._car1.txt"):
        (tmp_path / name).touch()
    sequences = [TrackingSequence(name, (), np.zeros((1, 4))) for name in expected]
    matched = match_result_files(tmp_path, sequences)
    assert {sequence.name: path.relative_to(tmp_path).as_posix() for sequence, path in matched.items()} == expected
    (tmp_path / "other_car1.txt").touch()
    with pytest.raises(InputError, match="could be the results for car1"):
        match_result_files(tmp_path, sequences)


def test_published_vittrack_results_pass_with_the_preset_and_fail_with_other_settings(shared, tmp_path):
    data, results = shared / "sequences" / "evaluation" / "Crossing", tmp_path / "results"
    results.mkdir()
    rows = np.loadtxt(shutil.copy(shared / "expected" / "tracks" / "vittrack_Crossing.txt", results), delimiter=",")
    bundle = export(shared / "checkpoints" / "vittrack.onnx", tmp_path / "vittrack.bundle", spec="vittrack")
    assert verify(bundle, data, OPTIONS, original_results=results).verdict == "pass"
    sequence = read_sequences(data)[0]
    with closing(Tracker(bundle, "onnxruntime", threads=1)) as tracker:
        network, decoder = tracker.network, tracker.network.decoder
        assert replay_sequence(network, sequence, np.trunc(rows)).is_match
        for changes in ({"search_factor": 4.5}, {"window_influence": 0}):
            changed = create_decoder(decoder.settings.model_copy(update=changes), decoder.score_map_size)
            assert not replay_sequence(replace(network, decoder=changed), sequence, rows).is_match
