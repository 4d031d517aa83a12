import copy
import re
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest
import torch
import tracker_styles as styles
from helpers import ROOT, compute_relative_error

from siamedge.calibration import embedding
from siamedge.calibration.recorder import ManifestRecorder
from siamedge.calibration.samples import collect_samples
from siamedge.data.datasets import read_sequences
from siamedge.export.exporter import export
from siamedge.export.writer import BundleWriter
from siamedge.models.custom import adapt_module
from siamedge.models.engine import create_torch_network
from siamedge.models.spec import read_spec
from siamedge.runtime import Bundle, Tracker
from siamedge.runtime.bundle.manifest import PROBES
from siamedge.runtime.engines.openvino import get_openvino_core
from siamedge.runtime.inference.probes import compare_templates
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.options import RunOptions
from siamedge.runtime.preprocessing.texture import generate_texture
from siamedge.runtime.tracking.track import Track

POINTS_SPEC = {"decoder": "points", "color": "bgr", "white": 1}
STYLES = {
    "ostrack": (styles.OneStream, "ostrack", 0),
    "hit": (styles.ListInput, "hit", 0),
    "asymtrack": (styles.CachedTemplate, "asymtrack", 0),
    "mixformerv2": (styles.OnlineTemplate, "mixformerv2", 0),
    "siamfcpp": (styles.PhaseArgument, "siamfcpp", 0),
    "tctrack": (styles.TemporalMemory, POINTS_SPEC, 5),
    "lazy-memory": (styles.LazyMemory, POINTS_SPEC, 2),
}


def normalize_crop(crop, spec):
    pixels = crop[..., ::-1] if spec.input_spec.color == "rgb" else crop
    pixels = (pixels / 255 * spec.input_spec.resolved_white - spec.input_spec.mean) / spec.input_spec.std
    return torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)[None].contiguous()


@torch.no_grad()
def assert_frames_match(network, original, spec):
    """Compare five consecutive frames for each of two templates with a new copy of the module `original`."""
    rng, tracking = np.random.default_rng(3), spec.tracking_settings
    with closing(network.search.create_session()) as session:
        for _ in range(2):
            sides = [tracking.template_px] * 2 + [tracking.search_px] * 5
            crops = [generate_texture(side, side, rng) for side in sides]
            template, online_template, *searches = (normalize_crop(crop, spec) for crop in crops)
            inputs = network.encode_template(*crops[:2])
            expected_frames = copy.deepcopy(original).run_frames(template, online_template, searches)
            for crop, expected in zip(crops[2:], expected_frames, strict=True):
                session.bind_template_features(inputs)
                session.crops[0] = crop
                outputs = session.run()
                for name, tensor in expected.items():
                    assert compute_relative_error(outputs[name].ravel(), tensor.numpy().ravel()) < 1e-4, name
                inputs |= {name: outputs[f"next_{name}"].copy() for name in inputs if name.startswith("state_")}


@pytest.mark.parametrize("style", STYLES)
def test_pytorch_engine_matches_the_module(style):
    module_class, spec, state_count = STYLES[style]
    torch.manual_seed(0)
    module = module_class().eval()
    model = adapt_module(copy.deepcopy(module), read_spec(spec))
    assert model.network.state_count == state_count
    assert_frames_match(create_torch_network(model), module, read_spec(spec))


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
def test_bundle_matches_the_module(style, tmp_path, scene):
    module_class, spec, state_count = STYLES[style]
    torch.manual_seed(0)
    module = module_class().eval()
    bundle = export(copy.deepcopy(module), tmp_path / "b", spec=spec, allow_untrained=True, adaptive=bool(state_count))
    template, search = bundle.manifest.graphs
    assert len(search.state_outputs) == state_count
    assert ("online_template_crop" in template.inputs) == (style == "mixformerv2")
    if style == "asymtrack":
        for entry in (template, search):
            assert [node.op_type for node in ir.load(bundle.path / entry.file).graph].count("Softmax") == 1
    for backend in ("onnxruntime", "openvino"):
        with closing(VariantSelector(bundle, RunOptions(backend, "fp32")).load_best_network()) as network:
            assert_frames_match(network, module, read_spec(spec))
    reference = Track(create_torch_network(adapt_module(module, read_spec(spec))))
    with Tracker(bundle, precision="fp32") as tracker:
        for track in (reference, tracker):
            track.init(scene.render_frame(0), scene.boxes[0])
        for frame in map(scene.render_frame, range(1, 4)):
            np.testing.assert_allclose(tracker.update(frame).box, reference.update(frame).box, atol=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("style", ["ostrack", "mixformerv2", "tctrack"])
def test_int8_embedding_graph_has_the_template_graphs_signature(style, scenes, tmp_path, monkeypatch):
    module_class, spec, _ = STYLES[style]
    torch.manual_seed(0)
    bundle = export(module_class().eval(), tmp_path / "exported", spec=spec, allow_untrained=True, adaptive=False)
    reference = VariantSelector(bundle, RunOptions("openvino", "fp32")).load_best_network()
    samples = collect_samples(reference, read_sequences(scenes / "calibration")[:2], 8)
    (tmp_path / "calibrated").mkdir()
    recorder = ManifestRecorder(BundleWriter(tmp_path / "calibrated", bundle))
    monkeypatch.setattr(embedding, "MIN_TEMPLATE_MACS", 0)
    dataset = SimpleNamespace(engine=reference.engine, reference=reference, range_samples=samples)
    embedding.add_int8_embedding_graph(dataset, recorder)
    template, *_, entry = recorder.bundle.manifest.graphs
    assert entry.role == "embedding"
    saved = get_openvino_core().read_model(path := recorder.bundle.get_graph_path(entry))
    for get_port, expected_shapes in ((saved.input, template.inputs), (saved.output, template.outputs)):
        assert {name: tuple(get_port(name).shape) for name in expected_shapes} == expected_shapes
    graph = reference.engine.load(path, entry, "int8")
    assert 0 < compare_templates(graph, reference.template, bundle.load_arrays(PROBES)) < 0.1


@pytest.mark.slow
def test_the_documented_adapter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tracker.toml").write_text('decoder = "points"\ncolor = "bgr"\nwhite = 1\n')
    code = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "pytorch-modules.md").read_text())[1]
    monkeypatch.setattr("siamedge.export.exporter.export", partial(export, allow_untrained=True, adaptive=False))
    exec(code, {"network": styles.LazyMemory(), "__name__": __name__})
    assert len(Bundle("my.bundle").manifest.graphs[1].state_outputs) == 2
