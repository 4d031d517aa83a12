"""Checkpoints as training scripts save them: each one loads, or is rejected with its true cause."""

import argparse
import collections
import datetime
import pathlib
import sys
import warnings

import numpy as np
import pytest
import torch
from toy import TOY_SPEC, Toy

from siamedge.export.frontends.sources import load_export_source
from siamedge.models.custom import load_custom_model
from siamedge.models.registry import build_model, load_model
from siamedge.models.spec import read_spec
from siamedge.runtime.errors import CheckpointError


class AttributeDict(dict):
    pass


class Call:
    def __init__(self, function, *arguments):
        self.reduction = function, arguments

    def __reduce__(self):
        return self.reduction


@pytest.fixture(scope="module")
def network():
    return build_model("siamfc", {"widths": (8, 16, 16, 16, 8)}).network


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pth"


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    "extra",
    [
        argparse.Namespace(lr=0.1, data=pathlib.Path("data")),
        pathlib.PureWindowsPath("C:/data"),
        [np.arange(3.0), np.array(["a"]), np.array([None]), np.random.RandomState(0).get_state(), np.uint8(1)],
        AttributeDict(lr=0.1),
        [collections.defaultdict(list, a=[1]), datetime.date(2020, 1, 1), range(3)],
    ],
    ids=["namespace", "path", "arrays", "dict subclass", "standard library"],
)
def test_objects_beside_the_weights_are_ignored(extra, is_zip, network, path):
    torch.save({"args": extra, "state_dict": network.state_dict()}, path, _use_new_zipfile_serialization=is_zip)
    assert_same_weights(load_model(path).network, network)


def test_settings_in_a_namespace_are_applied(network, path):
    torch.save({"state_dict": network.state_dict(), "settings": argparse.Namespace(window_influence=0.3)}, path)
    assert load_model(path).tracking_settings.window_influence == 0.3


def test_an_ignored_global_is_neither_imported_nor_called(network, path, tmp_path, monkeypatch):
    (tmp_path / "payload.py").write_text("def create_file(path): open(path, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    call = Call(__import__("payload").create_file, str(tmp_path / "created"))
    torch.save({"state_dict": network.state_dict(), "hook": call}, path)
    del sys.modules["payload"]
    assert_same_weights(load_model(path).network, network)
    assert "payload" not in sys.modules
    assert not (tmp_path / "created").exists()


def test_eval_beside_the_weights_is_rejected(network, path):
    torch.save({"state_dict": network.state_dict(), "hook": Call(eval, "1")}, path)
    with pytest.raises(CheckpointError, match=r"asks to run code \(builtins\.eval\)"):
        load_model(path)


@pytest.mark.parametrize("pattern", ["model.{}.{}", "{}._orig_mod.{}", "net._orig_mod.module.{}._orig_mod.{}"])
def test_wrapper_prefixes_are_removed(pattern, network, path):
    def save_renamed(module):
        tensors = {pattern.format(*key.split(".", 1)): value for key, value in module.state_dict().items()}
        torch.save({"state_dict": tensors}, path)

    save_renamed(network)
    assert_same_weights(load_model(path).network, network)
    save_renamed(Toy(seed=1))
    assert_same_weights(load_custom_model(path, "toy:Toy", read_spec(TOY_SPEC)).network.wrapped, Toy(seed=1))


def test_a_key_outside_the_owner_prefix_is_named(network, path):
    torch.save(network.state_dict(prefix="model.") | {"adjust.weight": torch.ones(1)}, path)
    with pytest.raises(CheckpointError, match=r"unexpected: adjust\.weight"):
        load_model(path)


def test_flat_siamfc_keys_are_recognized(network, path):
    layers = torch.nn.Sequential(*(layer for stage in network.backbone for layer in stage))
    torch.save(layers.state_dict(prefix="feature."), path)
    model = load_model(path)
    assert model.name == "siamfc"
    assert_same_weights(model.network, network)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda module, path: torch.jit.trace(module, torch.zeros(2)).save(path), "is a TorchScript archive"),
        (lambda module, path: torch.save(module.state_dict(), path, pickle_protocol=4), "pickle protocol 4"),
        (lambda module, path: torch.save(module.state_dict(), path, pickle_protocol=5), "pickle protocol 5"),
        (torch.save, r"no state dict.*torch\.nn\.modules\.linear\.Linear"),
        (lambda module, path: torch.save({"model": module}, path), r"no state dict.*Linear"),
    ],
)
def test_an_unsupported_format_is_named(save, message, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        save(torch.nn.Linear(2, 2), path)
    with pytest.raises(CheckpointError, match=message):
        load_model(path)


@pytest.mark.parametrize("name", ["model.pth", "model.onnx"])
def test_a_git_lfs_pointer_is_named(name, tmp_path):
    (tmp_path / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
    with pytest.raises(CheckpointError, match="git lfs pull"):
        load_export_source(tmp_path / name)
