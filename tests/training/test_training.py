import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import run_command, write_images

from siamedge.data.datasets import read_sequences
from siamedge.data.synthetic import SyntheticSequence
from siamedge.models.engine import create_torch_network
from siamedge.models.registry import build_model, load_model
from siamedge.runtime import Bundle
from siamedge.runtime.boxes import CenterBox
from siamedge.runtime.errors import InputError
from siamedge.training import train as training
from siamedge.training import trainer
from siamedge.training.initialization import initialize_weights
from siamedge.training.losses import compute_loss
from siamedge.training.pairs import PairDataset
from siamedge.training.recipes import RECIPES
from siamedge.training.sources import sequences as sequence_source
from siamedge.training.sources.sequences import tabulate_sequences, unpack_frames

SMALL_SETTINGS = {
    "siamfc": {"widths": (8, 16, 16, 16, 32), "search_px": 191},
    "siamfc-attention": {"widths": (8, 16, 16, 16, 32), "search_px": 191},
    "siamcar": {"backbone_width": 2, "channels": 32, "search_px": 215},
    "siamdcff": {
        "backbone_width": 2,
        "channels": 32,
        "mlp_width": 32,
        "heads": 2,
        "offset_groups": 2,
        "search_px": 215,
    },
}
SHORT_SCHEDULE = {"epochs": 2, "pairs_per_epoch": 8, "batch_size": 2, "pretrained": None}


@pytest.fixture(autouse=True)
def short_validation(monkeypatch):
    monkeypatch.setattr(trainer, "VALIDATION_FRAME_COUNT", 10)


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL_SETTINGS)
def test_one_batch_is_overfitted_and_the_runtime_decodes_it(name, scenes, tmp_path):
    torch.manual_seed(0)
    model, config = build_model(name, SMALL_SETTINGS[name]), RECIPES[name].resolve_settings({"blur_probability": 0})[0]
    initialize_weights(model, None)
    network, decoder = model.network, create_torch_network(model).decoder
    pairs = PairDataset(
        [tabulate_sequences("scenes", read_sequences(scenes / "calibration")[:2], tmp_path)], decoder, config
    )
    z, x, target = torch.utils.data.default_collate([pairs[0], pairs[1]])
    optimizer, losses = torch.optim.Adam(network.train().parameters(), 0.02 if "fc" in name else 0.003), []
    for _ in range(60):
        maps = network(network.convert_opencv_crops(z), network.convert_opencv_crops(x))
        losses.append(compute_loss(maps, target, model.tracking_settings.stride_px, config))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.3 * losses[0]
    decoded = decoder.decode(
        {key: value[:1].detach().numpy() for key, value in maps.items()}, CenterBox(0, 0, 63.5, 63.5), windowed=False
    )
    assert target[0, :2].abs().max() > 14, "the crop's center must not pass the next assertion"
    assert decoded.center_box[:2] == pytest.approx(target[0, :2].tolist(), abs=14)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["siamfc-attention", "siamdcff"])
def test_a_resumed_run_equals_an_uninterrupted_one(name, scenes, tmp_path, monkeypatch):
    def train(file, **changes):
        return training.train(
            name,
            scenes / "calibration",
            tmp_path / file,
            settings=SMALL_SETTINGS[name] | SHORT_SCHEDULE | changes,
            workers=0,
        )

    monkeypatch.setattr(trainer, "SAVE_INTERVAL_STEPS", 3)
    expected_history, train_step = train("whole.pth"), trainer.Trainer.train_step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            trainer.Trainer, "train_step", lambda self, *batch: train_step(self, *batch) if self.step < 7 else 1 / 0
        )
        train("interrupted.pth")
    assert torch.load(tmp_path / "interrupted.pth")["step"] == 6
    assert train("interrupted.pth") == expected_history
    whole, resumed = (load_model(tmp_path / file).network.state_dict() for file in ("whole.pth", "interrupted.pth"))
    assert all(torch.equal(whole[key], resumed[key]) for key in whole)
    with pytest.raises(InputError, match="other settings or data"):
        train("whole.pth", first_lr=0.5)


def test_the_backbone_is_frozen_and_fine_tuning_starts_from_init(scenes, tmp_path):
    initial_state = build_model("siamcar", SMALL_SETTINGS["siamcar"]).network.state_dict()
    torch.save(initial_state, tmp_path / "init.pth")
    settings = SHORT_SCHEDULE | {"frozen_share": 1.0}
    training.train(
        "siamcar",
        scenes / "calibration",
        tmp_path / "tuned.pth",
        settings=settings,
        init=tmp_path / "init.pth",
        workers=0,
    )
    tuned = load_model(tmp_path / "tuned.pth").network.state_dict()
    assert {key.split(".")[0] for key in initial_state if not torch.equal(initial_state[key], tuned[key])} == {
        "neck",
        "down",
        "car_head",
    }


@pytest.mark.slow
def test_two_processes_train_a_checkpoint_that_exports_with_no_options(scenes, tmp_path):
    settings = [
        f"--set={key}={value}"
        for key, value in (
            SMALL_SETTINGS["siamdcff"] | SHORT_SCHEDULE | {"pretrained": "null", "frozen_stages": 2}
        ).items()
    ]
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    arguments = [
        "-m",
        "siamedge.cli",
        "train",
        "siamdcff",
        scenes / "calibration",
        "-o",
        tmp_path / "two.pth",
        "--workers=0",
    ]
    subprocess.run([*launch, *arguments, *settings], check=True, timeout=300)
    assert torch.load(tmp_path / "two.pth")["step"] == 8
    process = run_command(
        "export", tmp_path / "two.pth", "-o", tmp_path / "bundle", "--no-adaptive", "--allow-untrained"
    )
    assert "heads=2" in process.stdout, process.stderr
    assert Bundle(tmp_path / "bundle").manifest.tracking.smooth_size is False


@pytest.mark.slow
def test_a_format1_checkpoint_resumes(shared, tmp_path, monkeypatch):
    """The stored run is complete, so its counters are moved back by one step."""
    content = torch.load(shared / "format1" / "trained.pth")
    final_step = content["step"]
    torch.save(content | {"step": final_step - 1, "history": []}, tmp_path / "trained.pth")
    # Decoding all videos is most of the cost, and the run's digest is computed from the sequences before that.
    monkeypatch.setattr(
        sequence_source, "unpack_frames", lambda sequence, path: unpack_frames(sequence.slice_frames(0, 3), path)
    )
    settings = {"epochs": 1, "widths": [8, 16, 16, 16, 16], "pairs_per_epoch": 32}
    data = shared / "sequences" / "calibration"
    (epoch,) = training.train("siamfc-attention", data, tmp_path / "trained.pth", settings=settings, workers=0)
    resumed = torch.load(tmp_path / "trained.pth")
    assert (epoch.number, resumed["step"], resumed["run"]) == (1, final_step, content["run"])
    counter = "backbone.conv1.1.num_batches_tracked"
    assert resumed["state_dict"][counter] == content["state_dict"][counter] + 2  # One step, with two crops.


@pytest.mark.slow
def test_the_imagenet_backbone_is_the_reference_checkpoints(checkpoint):
    """Their stems were never trained, and the reference stores ImageNet's weights rounded to FP16."""
    model = build_model("siamcar", {})
    initialize_weights(model, RECIPES["siamcar"].training["pretrained"])
    initialized, reference = model.network.backbone, load_model(checkpoint("siamcar")).network.backbone
    x = torch.rand(1, 3, 31, 31) * 255
    torch.testing.assert_close(
        initialized.eval().bn1(initialized.conv1(x)), reference.bn1(reference.conv1(x)), atol=0.05, rtol=0.01
    )


@pytest.mark.slow
def test_a_format1_siamdcff_run_resumes_with_its_original_recipe(tmp_path):
    sequence = SyntheticSequence(3, 160, 120)
    write_images(tmp_path / "data" / "img", sequence)
    np.savetxt(tmp_path / "data" / "groundtruth.txt", sequence.boxes, "%d", ",")
    settings, output = SMALL_SETTINGS["siamdcff"] | SHORT_SCHEDULE, tmp_path / "old.pth"
    format1_settings = {"first_lr": 1e-3, "warmup_share": 0, "blur_probability": 0, "smooth_size": True}
    training.train("siamdcff", tmp_path / "data", output, settings=settings | format1_settings, workers=0)
    content = torch.load(output)
    assert content["run"] == "af6399ed0e389e4426ed876ac17e05f4"  # What release 0.1.0 stores for `settings`.
    del content["optimizer"]["param_groups"][0]["lr_factor"]
    torch.save(content | {"step": 4, "history": content["history"][:1]}, output)

    assert len(training.train("siamdcff", tmp_path / "data", output, settings=settings, workers=0)) == 2
    resumed = torch.load(output)
    assert (resumed["step"], resumed["run"], resumed["settings"]["smooth_size"]) == (8, content["run"], True)
    assert [group["lr"] for group in resumed["optimizer"]["param_groups"]] == [pytest.approx(5e-4)]
