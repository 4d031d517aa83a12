import json

import numpy as np
import pytest
import torch
from helpers import write_images
from safetensors.torch import save_file

from siamedge.data.synthetic import SyntheticSequence
from siamedge.models.registry import build_model, load_model
from siamedge.training import trainer
from siamedge.training.recipes import RECIPES
from siamedge.training.schedule import compute_learning_rate, freeze_backbone
from siamedge.training.train import train

STRUCTURE = {"backbone_width": 2, "channels": 32, "mlp_width": 32, "heads": 2, "offset_groups": 2, "search_px": 215}


@pytest.fixture
def coco(tmp_path):
    scenes = [SyntheticSequence(1, 160, 120, seed) for seed in range(4)]
    write_images(tmp_path / "coco" / "train2017", [scene.render_frame(0) for scene in scenes], first=0)
    content = {
        "images": [{"id": index, "file_name": f"{index:04d}.jpg", "width": 160, "height": 120} for index in range(4)],
        "annotations": [{"image_id": index, "bbox": scene.boxes[0]} for index, scene in enumerate(scenes)],
    }
    (tmp_path / "coco" / "annotations").mkdir()
    (tmp_path / "coco" / "annotations" / "instances_train2017.json").write_text(json.dumps(content))
    return tmp_path / "coco"


@pytest.mark.parametrize("name", ["siamcar", "siamdcff"])
def test_learning_rate_warms_up_for_five_epochs_and_decays_logarithmically(name):
    config, _ = RECIPES[name].resolve_settings({})
    rates = np.array([compute_learning_rate(config, step, config.epochs) for step in range(config.epochs)])
    # With one step in an epoch, these are the values of pysot's per-epoch schedule.
    np.testing.assert_allclose(rates[:6], np.geomspace(0.001, 0.005, 6))
    np.testing.assert_allclose(rates[5:], np.geomspace(0.005, 0.0005, 15))
    assert (config.backbone_lr_factor, config.frozen_stages, config.blur_probability) == (0.1, 2, 0.2)


def test_a_random_backbone_has_no_permanently_frozen_stage():
    config, _ = RECIPES["siamdcff"].resolve_settings({"pretrained": None})
    assert (config.backbone_lr_factor, config.frozen_stages) == (1, 0)
    config, _ = RECIPES["siamdcff"].resolve_settings({"pretrained": None}, is_fine_tuning=True)
    assert (config.backbone_lr_factor, config.frozen_stages) == (0.1, 2)


def test_attention_is_frozen_with_its_stage():
    backbone = build_model("siamfc-attention", {"widths": (4,) * 5}).network.backbone
    freeze_backbone(backbone, RECIPES["siamfc-attention"].resolve_settings({"frozen_stages": 2})[0], 0)
    assert [name for name, child in backbone.items() if not child.training] == ["conv1", "conv2", "attention2"]


@pytest.mark.parametrize(
    ("name", "parameter_count", "stride_px", "class_loss"),
    [("siamfc-v2", 1_949_024, 4, "balanced"), ("siamfc-v3-focal", 14_921_856, 8, "focal")],
)
def test_siamfc_presets_have_the_published_structure(name, parameter_count, stride_px, class_loss):
    config, settings = RECIPES[name].resolve_settings({})
    with torch.device("meta"):
        model = build_model(RECIPES[name].family, settings)
    assert (model.parameters, model.tracking_settings.stride_px) == (parameter_count, stride_px)
    assert (config.class_loss, config.iou_weight) == (class_loss, 0)


@pytest.mark.slow
def test_siamdcff_trains_on_coco_with_the_schedule_and_frozen_stages(coco, tmp_path, monkeypatch):
    weights = build_model("siamdcff", STRUCTURE).network.backbone.state_dict()
    for key in (f"layer{stage}.0.downsample.0.weight" for stage in (2, 3, 4)):
        weights[key] = weights[key][:, :, 1:2, 1:2].contiguous()  # The shortcuts of an ImageNet ResNet are 1×1.
    save_file(weights, tmp_path / "resnet.safetensors")
    rates, changed_stages, train_step = [], [], trainer.Trainer.train_step

    def record_step(self, *batch):
        state = self._model.network.backbone.state_dict()
        previous = {key: value.clone() for key, value in state.items()}
        loss = train_step(self, *batch)
        rates.append([group["lr"] for group in self._optimizer.param_groups])
        changed_stages.append({key.split(".")[0] for key in state if not torch.equal(state[key], previous[key])})
        assert self._optimizer.param_groups[0]["params"] == list(self._model.network.backbone.parameters())
        return loss

    monkeypatch.setattr(trainer.Trainer, "train_step", record_step)
    settings = {"pairs_per_epoch": 2, "batch_size": 2, "pretrained": str(tmp_path / "resnet.safetensors")}
    history = train("siamdcff", coco, tmp_path / "new.pth", settings=STRUCTURE | settings, workers=0)

    expected_rates = np.concatenate([np.geomspace(0.001, 0.005, 6)[:5], np.geomspace(0.005, 0.0005, 15)])
    np.testing.assert_allclose(rates, np.outer(expected_rates, [0.1, 1]))
    assert changed_stages == [set()] * 10 + [{"layer2", "layer3", "layer4"}] * 10
    losses = [epoch.loss for epoch in history]
    assert np.mean(losses[-5:]) < np.mean(losses[:5])
    assert load_model(tmp_path / "new.pth").tracking_settings.smooth_size is False


@pytest.mark.slow
def test_an_existing_checkpoint_and_its_fine_tuned_copy_keep_size_smoothing(coco, tmp_path):
    model = build_model("siamdcff", STRUCTURE)
    torch.save({"state_dict": model.network.state_dict(), "settings": model.structure}, tmp_path / "old.pth")
    settings = {"epochs": 1, "pairs_per_epoch": 2, "batch_size": 2}
    train("siamdcff", coco, tmp_path / "tuned.pth", settings=settings, init=tmp_path / "old.pth", workers=0)
    assert all(load_model(tmp_path / file).tracking_settings.smooth_size for file in ("old.pth", "tuned.pth"))
