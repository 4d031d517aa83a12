import re
import shlex
import shutil
from contextlib import closing

import numpy as np
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, compute_relative_error, count_published_steps, run_command
from torch import nn
from toy import TOY_SPEC, Toy

from siamedge.export.exporter import export
from siamedge.export.frontends.trace import suppress_exporter_warnings
from siamedge.export.graph.queries import find_search_dependent_values
from siamedge.models.original import load_original_model
from siamedge.models.registry import load_model
from siamedge.models.spec import read_spec
from siamedge.runtime import Bundle, Tracker
from siamedge.runtime.errors import ExportError, InputError
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.options import RunOptions
from siamedge.runtime.preprocessing.texture import generate_texture

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


class PlainNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 8, 5, 4, padding=2), nn.ReLU(), nn.Conv2d(8, 8, 3, 2))
        self.norm = nn.BatchNorm2d(1)

    def forward(self, exemplar, instance):
        return self.norm(F.conv2d(self.features(instance), self.features(exemplar)))


class DeformableNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Conv2d(3, 8, 15, 16)
        self.offsets, self.boxes, self.classes = nn.Conv2d(8, 2, 1), nn.Conv2d(8, 4, 1), nn.Conv2d(8, 2, 1)

    def forward(self, z, x):
        fused = self.backbone(x / 255) * self.backbone(z / 255).mean((2, 3), keepdim=True)
        line = torch.linspace(-1, 1, fused.shape[-1])
        grid = torch.stack(torch.meshgrid(line, line, indexing="xy"), -1) + self.offsets(fused).tanh().permute(
            0, 2, 3, 1
        )
        sampled = F.grid_sample(fused, grid, align_corners=False)
        return self.boxes(sampled).exp(), self.classes(sampled)


def preprocess_crop(crop, rgb=False, mean=0.0, std=1.0, white=255):
    pixels = (crop[..., ::-1] if rgb else crop) / 255 * white
    return (
        torch.tensor((pixels - np.array(mean)) / np.array(std), dtype=torch.float32).permute(2, 0, 1)[None].contiguous()
    )


@torch.no_grad()
def assert_bundle_matches(bundle, run_reference):
    """Assert that the outputs match for two templates, and that every search graph node depends on the search crop."""
    rng = np.random.default_rng(5)
    x = generate_texture(255, 255, rng)
    with closing(VariantSelector(bundle, RunOptions("openvino", "fp32")).load_best_network()) as network:
        session = network.search.create_session()
        for z in (generate_texture(127, 127, rng), generate_texture(127, 127, rng)):
            session.bind_template_features(network.encode_template(z))
            session.crops[0] = x
            expected = run_reference(z, x)
            assert all(
                compute_relative_error(array, expected[name].numpy()) < 1e-4 for name, array in session.run().items()
            )
    search = ir.load(bundle.path / "search.onnx")
    assert all(node.outputs[0] in find_search_dependent_values(search) for node in search.graph)


@pytest.mark.slow
def test_the_documented_example(tmp_path, monkeypatch, scene):
    project_directory = shutil.copytree(ROOT / "examples" / "own_model", tmp_path / "project")
    monkeypatch.syspath_prepend(project_directory)
    from my_tracker import build

    torch.manual_seed(0)
    module = build().eval()
    torch.save(module.state_dict(), project_directory / "my_tracker.pth")
    command = re.search(r"^siamedge (export my_tracker.*)$", (ROOT / "docs" / "own-model.md").read_text(), re.MULTILINE)
    process = run_command(*shlex.split(command[1]), cwd=project_directory)
    assert process.returncode == 0, process.stderr

    def run_reference(z, x):
        module.template(preprocess_crop(z))
        return module.track(preprocess_crop(x))

    bundle = Bundle(project_directory / "my.bundle")
    assert_bundle_matches(bundle, run_reference)
    assert bundle.manifest.tracking.stride_px == 8
    assert bundle.manifest.model.untrained
    assert any("conv_kernel" in node.name for node in ir.load(bundle.path / "template.onnx").graph)
    assert str(tmp_path).encode() not in (bundle.path / "search.onnx").read_bytes()
    assert (
        load_original_model(bundle.manifest, project_directory / "my_tracker.pth", "my_tracker:build").tracking_settings
        == bundle.manifest.tracking
    )
    with Tracker(bundle) as tracker:
        tracker.init(scene.render_frame(0), scene.boxes[0])
        assert np.isfinite(tracker.update(scene.render_frame(1)).box).all()


def test_forward_with_imagenet_normalization(tmp_path):
    module = PlainNetwork()
    bundle = export(module, tmp_path / "b", spec=TOY_SPEC | IMAGENET, adaptive=False, allow_untrained=True)
    assert_bundle_matches(
        bundle, lambda *crops: {"response": module(*(preprocess_crop(c, True, white=1, **IMAGENET) for c in crops))}
    )
    assert "Gather" not in {node.op_type for node in ir.load(bundle.path / "search.onnx").graph}


def test_grid_sample_with_outputs_matched_by_shape(tmp_path):
    module = DeformableNetwork()
    bundle = export(
        module, tmp_path / "b", spec={"decoder": "points", "color": "bgr"}, adaptive=False, allow_untrained=True
    )
    assert_bundle_matches(
        bundle, lambda z, x: dict(zip(("loc", "cls"), module(preprocess_crop(z), preprocess_crop(x)), strict=True))
    )
    assert bundle.manifest.tracking.stride_px == 16


def export_onnx(module, inputs, path):
    with suppress_exporter_warnings():
        torch.onnx.export(module.eval(), inputs, path, dynamo=True, verbose=False)
    return path


def test_one_onnx_graph_with_the_search_crop_first(tmp_path):
    class SwappedInputsNetwork(PlainNetwork):
        def forward(self, x, z):
            return super().forward(z, x)

    module = SwappedInputsNetwork()
    path = export_onnx(module, (torch.zeros(1, 3, 255, 255), torch.zeros(1, 3, 127, 127)), tmp_path / "both.onnx")
    bundle = export(path, tmp_path / "b", spec=TOY_SPEC | IMAGENET, allow_untrained=True)
    assert_bundle_matches(
        bundle, lambda z, x: {"response": module(*(preprocess_crop(c, True, white=1, **IMAGENET) for c in (x, z)))}
    )


@pytest.mark.slow
def test_nanotrack_as_a_backbone_and_a_head(checkpoint, shared, tmp_path):
    network = load_model(checkpoint("nanotrackv3")).network
    backbone = export_onnx(network.backbone["features"], (torch.zeros(1, 3, 255, 255),), tmp_path / "backbone.onnx")
    network.backbone["features"] = nn.Identity()
    head = export_onnx(network, (torch.zeros(1, 96, 8, 8), torch.zeros(1, 96, 16, 16)), tmp_path / "head.onnx")
    with Tracker(export(backbone, tmp_path / "b", head=head, spec={"decoder": "points", "color": "bgr"})) as tracker:
        for sequence in ("Crossing", "bag"):
            assert count_published_steps(shared, "nanotrackv3", sequence, tracker) >= 38


def test_a_missing_spec_error_contains_a_valid_example(tmp_path):
    with pytest.raises(InputError, match="needs `spec`") as caught:
        export(DeformableNetwork(), tmp_path / "b")
    (tmp_path / "tracker.toml").write_text(str(caught.value).partition("\n\n")[2])
    assert read_spec(tmp_path / "tracker.toml").tracking_settings.decoder == "points"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (TOY_SPEC | {"colour": "rgb"}, "colour"),
        (TOY_SPEC | {"penalty_k": 0.1}, "penalty_k"),
        ({"decoder": "response"}, "color"),
        (TOY_SPEC | {"decoder": "points"}, "'loc' map with 4 channels"),
        (TOY_SPEC | {"outputs": {"response": "0"}}, r"name it under \[outputs\]"),
        (TOY_SPEC | {"template_px": 15}, "fails on crops of 15"),
    ],
)
def test_an_invalid_spec_is_rejected(spec, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export(Toy(), tmp_path / "b", spec=spec)


def test_outputs_and_unused_round_trip_through_the_manifest_structure():
    spec = read_spec(TOY_SPEC | {"outputs": {"response": 1}, "ignored_outputs": [0], "unused": ["mask."]})
    structure = spec.to_structure(spec.match_outputs({0: (1, 1, 9, 9), 1: (1, 1, 9, 9)}))
    restored = read_spec(TOY_SPEC | structure)
    assert (restored.outputs, restored.unused) == ({"response": 1}, ("mask.",))


def test_a_spec_with_bom_and_crlf_is_read(tmp_path):
    (tmp_path / "s.toml").write_bytes(b'\xef\xbb\xbfdecoder = "response"\r\ncolor = "rgb"\r\n')
    assert read_spec(tmp_path / "s.toml") == read_spec(TOY_SPEC)


class NondeterministicNetwork(Toy):
    def forward(self, z, x):
        return super().forward(z, x + 50 * torch.rand_like(x))


class NanNetwork(Toy):
    def forward(self, z, x):
        return super().forward(z, x).log()


class UnsupportedOperatorNetwork(Toy):
    class Determinant(nn.Module):
        def forward(self, maps):
            return maps + torch.linalg.det(maps[:, :, :2, :2])[..., None, None]

    def __init__(self):
        super().__init__()
        self.determinant = self.Determinant()

    def forward(self, z, x):
        return self.determinant(super().forward(z, x))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (NondeterministicNetwork, "differs from the source network's"),
        (NanNetwork, "NaN"),
        (UnsupportedOperatorNetwork, "openvino cannot run the operator Det in determinant"),
    ],
)
@pytest.mark.slow
def test_a_failed_export_names_the_cause_and_writes_nothing(module, message, tmp_path):
    with pytest.raises(ExportError, match=message):
        export(module(), tmp_path / "b", spec=TOY_SPEC, adaptive=False)
    assert list(tmp_path.iterdir()) == []
