"""A dataset format can be added from outside the package."""

import json

import numpy as np
import pytest
from helpers import write_images

from siamedge.benchmarks.evaluate import evaluate
from siamedge.data.formats import DATASET_FORMATS, DatasetFormat, ScoringConventions
from siamedge.data.sequence import TrackingSequence
from siamedge.runtime.options import RunOptions

FRAME_COUNT = 12


class JsonFormat(DatasetFormat):
    pixel_origin = 1
    scoring = ScoringConventions(precision_px=1000, reset_delay_frames=2)

    def matches(self, location):
        return location.has_any_entry("labels.json")

    def read_sequences(self, location):
        for name, rows in json.loads((location.directory / "labels.json").read_text()).items():
            boxes = np.subtract(rows, [self.pixel_origin, self.pixel_origin, 0, 0])
            yield TrackingSequence(name, tuple(sorted((location.directory / name).iterdir())), boxes, True)

    def write_results(self, output_directory, results):
        super().write_results(output_directory, results)
        (output_directory / "index.json").write_text(json.dumps([sequence.name for sequence, _ in results]))


@pytest.fixture
def json_format(monkeypatch):
    monkeypatch.setattr(DATASET_FORMATS, "_items", dict(DATASET_FORMATS))
    DATASET_FORMATS.register("json", JsonFormat())


def test_registered_format_is_read_scored_and_written(json_format, toy, scene, tmp_path):
    rows = np.add(scene.boxes[:FRAME_COUNT], (1, 1, 0, 0))
    rows[4] = 1, 1, 5, 5  # Far from the target, so the reset protocol reports a failure.
    data, output = tmp_path / "data", tmp_path / "results"
    for directory in ("custom/clip", "plain"):
        write_images(data / directory, map(scene.render_frame, range(FRAME_COUNT)))
    (data / "custom" / "labels.json").write_text(json.dumps({"clip": rows.tolist()}))
    np.savetxt(data / "plain" / "groundtruth.txt", rows - (1, 1, 0, 0))

    custom, plain = evaluate(toy, data, RunOptions("openvino", "fp32", threads=1), output=output).sequences

    assert custom.auc == plain.auc > 0.5
    assert (custom.precision, plain.precision) == pytest.approx((1, 11 / 12))
    assert json.loads((output / "index.json").read_text()) == ["clip"]
    assert np.loadtxt(output / "one-pass" / "clip.txt", delimiter=",")[0].tolist() == rows[0].tolist()
    assert (output / "baseline" / "clip" / "clip_001.txt").read_text().splitlines()[4:7] == ["2", "0", "1"]
    assert (output / "baseline" / "plain" / "plain_001.txt").read_text().splitlines()[4:10] == list("200001")
