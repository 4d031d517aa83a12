"""A decoder, a crop geometry and a backend are added by an installed package, with no edit inside SiamEdge."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import format_box_argument, run_command

from siamedge.data.datasets import read_sequences
from siamedge.runtime import Bundle, Tracker
from siamedge.runtime.boxes import compute_iou
from siamedge.runtime.errors import BundleError

PLUGIN = """
from typing import Literal

import numpy as np
import onnxruntime

from siamedge.runtime.boxes import CenterBox
from siamedge.runtime.decoders import DECODERS, DecodedBox, Decoder, DecoderSettings, DecoderSpec
from siamedge.runtime.engines import BACKENDS, BackendSpec, CompiledGraph, Engine, HostSession
from siamedge.runtime.preprocessing.context import ContextGeometry
from siamedge.runtime.preprocessing.geometry import CROP_GEOMETRIES


class IntegerGeometry(ContextGeometry):
    def to_box(self, center_box):
        box = super().to_box(center_box)
        return box._make(float(round(value)) for value in box)


class ArgmaxSettings(DecoderSettings):
    decoder: Literal["argmax"] = "argmax"
    stride_px: int = 4
    window_influence: float = 0
    size_rate: float = 0
    reported_score: float = 0.5

    def get_output_channels(self):
        return {"heatmap": 1}


class ArgmaxDecoder(Decoder):
    regresses_size = False

    def decode(self, maps, previous, *, windowed=True):
        heatmap = maps["heatmap"][0, 0]
        dy, dx = (np.unravel_index(heatmap.argmax(), heatmap.shape) - np.array(heatmap.shape) / 2 + 0.5).tolist()
        offset = CenterBox(dx * self.settings.stride_px, dy * self.settings.stride_px, 0, 0)
        cx, cy, _, _ = self.geometry.map_to_frame(previous, offset)
        return DecodedBox(previous._replace(cx=cx, cy=cy), self.settings.reported_score)


class ToySession(HostSession):
    def run_crop(self, index):
        outputs = self.crop_outputs[index]
        for array, result in zip(outputs.values(), self.runner.run(list(outputs), self.crop_inputs[index])):
            array[:] = result


class ToyGraph(CompiledGraph):
    def __init__(self, path, entry):
        self.crop_px, self.entry, self.runner = entry.crop_px, entry, onnxruntime.InferenceSession(path)

    def create_session(self, count=1):
        session = ToySession(self.entry, count)
        session.runner = self.runner
        return session


class ToyEngine(Engine):
    version, hardware, precisions = "1", "toy device", ("fp32",)

    def load(self, path, entry, precision, identity=None):
        return ToyGraph(path, entry)


CROP_GEOMETRIES.register("integer", IntegerGeometry)
DECODERS.register("argmax", DecoderSpec(ArgmaxSettings, ArgmaxDecoder))
BACKENDS.register("toy", BackendSpec(import_name="onnxruntime", extra="toy", engine=ToyEngine))
"""
EXPORT = """
import sys
from toy import Toy
from siamedge.export.exporter import export
spec = {"decoder": "argmax", "crop": "integer", "color": "rgb", "reported_score": 0.75}
export(Toy(), sys.argv[1], spec=spec, adaptive=False)
"""


@pytest.mark.slow
def test_a_plugin_adds_a_decoder_a_geometry_and_a_backend(scenes, tmp_path):
    metadata = tmp_path / "toy_plugin-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: toy-plugin\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[siamedge.plugins]\ntoy = toy_plugin\n")
    (tmp_path / "toy_plugin.py").write_text(PLUGIN)
    environment, bundle = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}, tmp_path / "bundle"
    subprocess.run([sys.executable, "-c", EXPORT, bundle], env=environment, check=True)

    directory = scenes / "unseen" / "scene20"
    expected = read_sequences(directory)[0].boxes
    arguments = ["--box", format_box_argument(expected[0]), "--backend", "toy", "--jsonl"]
    process = run_command("track", bundle, directory, *arguments, env=environment)
    assert "with toy-fp32" in process.stderr
    rows = [json.loads(line) for line in process.stdout.splitlines()]
    boxes = np.array([row["box"] for row in rows])
    assert compute_iou(boxes, expected).mean() > 0.65
    assert (boxes == boxes.round()).all() and {row["score"] for row in rows[1:]} == {0.75}
    with pytest.raises(BundleError, match="no decoder 'argmax'"):
        Bundle(bundle)


def test_an_unknown_backend_in_a_manifest_is_skipped(toy_copy):
    from siamedge.runtime.bundle.reader import serialize_manifest

    manifest = Bundle(toy_copy).manifest
    unknown = manifest.graphs[1].model_copy(update={"target": "future", "precision": "int8"})
    updated = manifest.model_copy(update={"graphs": (*manifest.graphs, unknown)})
    (toy_copy / "manifest.json").write_text(serialize_manifest(updated))
    with Tracker(toy_copy) as tracker:
        assert tracker.precision == "fp32"
