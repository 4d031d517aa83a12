import os
import pickle

import numpy as np
import pytest
import torch

from siamedge.export.exporter import export
from siamedge.export.frontends.sources import load_export_source
from siamedge.export.graph.counts import count_operations
from siamedge.export.split import split_template_search
from siamedge.models.registry import build_model, load_model
from siamedge.runtime.errors import CheckpointError, InputError

NARROW = {"widths": (8, 16, 16, 16, 8)}
SMALL_RESNET = {"backbone_width": 4, "channels": 32}
SMALL_FUSION = SMALL_RESNET | {"mlp_width": 16, "offset_groups": 2}
REQUIRED_SETTINGS = {"heads": 4, "window": 5, "offset_range": 2.0, "reference_stride": 1}


class ShallowBackbone(torch.nn.ModuleList):
    """Has ResNet50's output shapes. Tracing time grows with depth, and the checkpoint tests export ResNet50."""

    def __init__(self, width):
        super().__init__(torch.nn.Conv2d(3, factor * width, 15, 8) for factor in (8, 16, 32))

    def forward(self, x):
        return tuple(conv(x / 255) for conv in self)


def save_checkpoint(tmp_path, content):
    torch.save(content, tmp_path / "model.pth")
    return tmp_path / "model.pth"


def build_state_dict(name="siamfc", settings=NARROW):
    return dict(build_model(name, settings).network.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "parameters", "mmac", "stride"),
    [
        ({}, 2_336_320, 3179, 8),
        ({"widths": (96, 256, 384, 384, 32)}, 1_949_024, 6828, 4),
        ({"widths": (192, 512, 768, 768, 512), "groups": (1,) * 5, "last_norm": True}, 14_921_856, 18801, 8),
    ],
    ids=["V1", "V2", "V3"],
)
def test_siamfc_has_the_papers_counts(settings, parameters, mmac, stride, tmp_path):
    source = load_export_source(save_checkpoint(tmp_path, build_state_dict("siamfc", settings)))
    assert (source.model_fields["parameters"], source.tracking_settings.stride_px) == (parameters, stride)
    graphs = split_template_search(source.build_unsplit_graph(255))
    assert sum(count_operations(graph).layer_macs for graph in graphs) // 10**6 == mmac


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("siamfc", NARROW | {"groups": (1, 1, 2, 1, 4), "last_norm": True}),
        ("siamfc-attention", NARROW),
        ("siamfc-attention", NARROW | {"attention": False}),
        ("siamcar", SMALL_RESNET),
        ("siamdcff", SMALL_FUSION | REQUIRED_SETTINGS | {"dynamic_blocks": 3}),
        ("nanotrack", {"version": 2, "cls_stages": ((5, 8), (3, 12)), "bbox_stages": ((3, 8),)}),
    ],
)
def test_architecture_is_detected(name, settings, tmp_path):
    original = build_model(name, settings)
    content = {"state_dict": original.network.state_dict(), "settings": REQUIRED_SETTINGS if name == "siamdcff" else {}}
    loaded = load_model(save_checkpoint(tmp_path, content))
    assert (loaded.name, loaded.structure) == (name, original.structure)


@pytest.mark.slow
@pytest.mark.parametrize("variant", [{"dynamic_blocks": 0}, {"reference_stride": 2}])
def test_siamdcff_ablations_export(variant, tmp_path):
    model = build_model("siamdcff", SMALL_FUSION | REQUIRED_SETTINGS | variant)
    model.network.backbone = ShallowBackbone(SMALL_RESNET["backbone_width"])
    bundle = export(model, tmp_path / "b", adaptive=False, allow_untrained=True)
    window_macs = 2 * 625 * 25 * 96
    assert bundle.manifest.model.counts["search"].attention_macs == window_macs + (
        2 * 625 * 144 * 96 if "reference_stride" in variant else 0
    )


def test_siamdcff_settings_are_never_guessed(tmp_path):
    path = save_checkpoint(tmp_path, build_state_dict("siamdcff", SMALL_FUSION | REQUIRED_SETTINGS))
    with pytest.raises(InputError, match="`settings`: heads=VALUE, window=VALUE, offset_range=VALUE"):
        load_model(path)
    assert load_model(path, settings=REQUIRED_SETTINGS | {"heads": 8}).structure["heads"] == 8


def test_a_checkpoint_loads_with_fp16_weights_a_wrapper_prefix_and_extra_keys(tmp_path):
    tensors = {key: value.half() if value.is_floating_point() else value for key, value in build_state_dict().items()}
    wrapped = {f"module.{key}": value for key, value in tensors.items() if "num_batches" not in key}
    model = load_model(
        save_checkpoint(tmp_path, {"epoch": 3, "state_dict": wrapped, "optimizer": {"lr": np.float64(0.1)}})
    )
    assert torch.equal(
        model.network.state_dict()["backbone.conv1.0.weight"], tensors["backbone.conv1.0.weight"].float()
    )


@pytest.mark.parametrize(
    ("edit_state", "message"),
    [
        (lambda s: s.pop("backbone.conv3.1.running_var"), "missing: backbone.conv3.1.running_var"),
        (lambda s: s.pop("backbone.conv2.0.weight"), "backbone.conv2.0.weight is missing"),
        (lambda s: s.update({"head.scale": torch.ones(1)}), "unexpected: head.scale"),
        (lambda s: s.update({"backbone.conv1.0.bias": torch.ones(3)}), "wrong shape: backbone.conv1.0.bias"),
        (lambda s: s["backbone.conv4.0.bias"].fill_(np.nan), "NaN or infinity: backbone.conv4.0.bias"),
    ],
)
def test_an_invalid_key_is_named(edit_state, message, tmp_path):
    tensors = build_state_dict()
    edit_state(tensors)
    with pytest.raises(CheckpointError, match=message):
        load_model(save_checkpoint(tmp_path, tensors))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"windw": 1}, "no setting windw"),
        ({"window_influence": 7}, "window_influence"),
        ({"stride_px": 4}, "follows from"),
    ],
)
def test_an_invalid_setting_is_named(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_model(save_checkpoint(tmp_path, build_state_dict()), settings=settings)


@pytest.mark.parametrize("save", [torch.save, lambda content, path: path.write_bytes(pickle.dumps(content, 2))])
def test_a_pickle_cannot_run_code(save, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save({"state_dict": Payload()}, tmp_path / "model.pth")
    with pytest.raises(CheckpointError, match="asks to run code"):
        load_model(tmp_path / "model.pth")
    assert not (tmp_path / "ran").exists()


def test_truncated_and_unrelated_files_are_rejected(tmp_path):
    path = save_checkpoint(tmp_path, build_state_dict())
    for data in (path.read_bytes()[:5000], b"", b"just some text"):
        path.write_bytes(data)
        with pytest.raises(CheckpointError, match="truncated or not a PyTorch checkpoint"):
            load_model(path)
    with pytest.raises(CheckpointError, match="its keys start with weight"):
        load_model(save_checkpoint(tmp_path, torch.nn.Linear(2, 2).state_dict()))
    with pytest.raises(CheckpointError, match="no state dict"):
        load_model(save_checkpoint(tmp_path, [1, 2]))
