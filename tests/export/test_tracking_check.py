"""Export rejects a tracker whose box does not follow a generated target."""

from contextlib import closing
from dataclasses import replace

import pytest
from toy import TOY_SPEC, Toy

from siamedge.export.exporter import export
from siamedge.export.tracking_check import check_tracking
from siamedge.models.engine import create_torch_network
from siamedge.models.registry import load_model
from siamedge.runtime import Bundle
from siamedge.runtime.bundle.settings import AnchorsSettings
from siamedge.runtime.errors import ExportError, InputError


def check_nanotrack(checkpoint, edit_outputs=dict, tracking=None, **settings):
    model = load_model(checkpoint("nanotrackv3"))
    model.network.search = lambda *inputs, search=model.network.search: edit_outputs(search(*inputs))
    tracking = tracking or model.tracking_settings.model_copy(update=settings)
    with closing(create_torch_network(replace(model, tracking_settings=tracking))) as network:
        check_tracking(network)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"stride_px": 8}, "stride_px=8 is probably too small"),
        ({"stride_px": 32}, "stride_px=32 is probably too large"),
        ({"tracking": AnchorsSettings(stride_px=16, anchors=((64, 64),))}, "decoder='anchors'"),
        ({"edit_outputs": lambda maps: maps | {"cls": maps["cls"].flip(1)}}, r"\[outputs\]"),
        ({"edit_outputs": lambda maps: maps | {"loc": maps["loc"][:, [1, 0, 3, 2]]}}, r"\[outputs\]"),
        ({"edit_outputs": lambda maps: maps | {"loc": maps["loc"][:, [2, 3, 0, 1]]}}, r"\[outputs\]"),
    ],
    ids=["half stride", "double stride", "wrong decoder", "swapped classes", "swapped axes", "swapped sides"],
)
def test_wrong_decoding_is_rejected_with_the_likely_setting(fault, message, checkpoint):
    with pytest.raises(ExportError, match=message):
        check_nanotrack(checkpoint, **fault)


def test_export_rejects_a_static_box_and_writes_nothing(tmp_path):
    with pytest.raises(ExportError, match=r"window_influence=1\.0.*allow_untrained=True"):
        export(Toy(), tmp_path / "b", spec=TOY_SPEC | {"window_influence": 1}, adaptive=False)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "fault",
    [
        {"decoder": "response", "outputs": {}, "ignored_outputs": ["output2", "output3"]},
        {"outputs": {"size": "output3", "offset": "output2"}},
        {"mean": [0, 0, 0], "std": [1, 1, 1]},
    ],
    ids=["wrong decoder", "swapped size and offset", "no normalization"],
)
def test_export_rejects_vittrack_with_a_wrong_spec(fault, shared, tmp_path):
    with pytest.raises(ExportError, match=r"does not follow|after a sigmoid"):
        export(shared / "checkpoints" / "vittrack.onnx", tmp_path / "b", spec="vittrack", settings=fault)


def test_a_checked_bundle_is_not_marked_untrained(toy):
    assert not Bundle(toy).manifest.model.untrained


def test_export_does_not_overwrite_its_source(toy_copy):
    with pytest.raises(InputError, match="would be overwritten"):
        export(toy_copy / "search.onnx", toy_copy, spec=TOY_SPEC)
