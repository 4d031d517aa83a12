"""Presets, the matching of a network's outputs, and the suggested spec."""

import pytest

from siamedge.models.spec import compute_map_shape, create_missing_spec_error, list_presets, read_spec
from siamedge.runtime.errors import InputError

CENTER, POINTS = ({"decoder": decoder, "color": "rgb"} for decoder in ("center", "points"))
SIZES = {"template_px": 128, "search_px": 256}


def make_shapes(**channels):
    return {name: (1, count, 16, 16) for name, count in channels.items()}


@pytest.mark.parametrize("for_onnx", [False, True])
@pytest.mark.parametrize("name", list_presets())
def test_every_preset_is_valid(name, for_onnx):
    assert "decoder" in read_spec(name, for_onnx=for_onnx).given_keys


def test_a_file_takes_precedence_over_a_preset_but_a_directory_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fear").write_text('decoder = "response"\ncolor = "bgr"')
    (tmp_path / "lightfc").mkdir()
    assert [read_spec(name).tracking_settings.decoder for name in ("fear", "lightfc")] == ["response", "center"]
    with pytest.raises(InputError, match=r"neither a file nor a preset.*vittrack"):
        read_spec("vitrack")


def test_the_onnx_table_applies_only_to_onnx_files():
    assert read_spec("fear", for_onnx=True).input_spec.compute_gain_and_offset() is None
    assert read_spec("fear").input_spec.resolved_white == 1


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((1, 2, 9, 9), (1, 2, 9, 9)),
        ((1, 289, 4), (1, 4, 17, 17)),
        ((1, 1, 4), (1, 4, 1, 1)),
        ((1, 4), (1, 4, 1, 1)),
        ((1,), (1, 1, 1, 1)),
        ((1, 320, 48), None),
        ((2, 16, 4), None),
        ((1, 1, 1, 1, 4), None),
    ],
)
def test_map_shapes(shape, expected):
    assert compute_map_shape(shape) == expected


def test_size_and_offset_are_matched_by_name_and_never_by_position():
    matched = read_spec(CENTER).match_outputs(make_shapes(offset_map=2, heat=1, size_map=2))
    assert matched == {"score": "heat", "size": "size_map", "offset": "offset_map"}
    unnamed = dict(enumerate(make_shapes(a=1, b=2, c=2).values()))
    with pytest.raises(InputError, match=r"'size' map.*\[outputs\]"):
        read_spec(CENTER).match_outputs(unnamed)
    assert read_spec(CENTER | {"outputs": {"size": 2}}).match_outputs(unnamed) == {"score": 0, "size": 2, "offset": 1}
    with pytest.raises(InputError, match="'offset' map"):
        read_spec(CENTER | {"outputs": {"size": 2, "offset": 2}}).match_outputs(unnamed)


def test_an_unread_output_must_be_listed():
    shapes = make_shapes(cls=2, loc=4, cen=1)
    with pytest.raises(InputError, match=r'ignored_outputs = \["cen"\]'):
        read_spec(POINTS).match_outputs(shapes)
    assert read_spec(POINTS | {"ignored_outputs": ["cen", "mask"]}).match_outputs(shapes).keys() == {"cls", "loc"}


def test_one_cls_channel_is_a_logit_unless_the_spec_says_otherwise():
    shapes = make_shapes(a=1, b=4)
    assert read_spec(POINTS).infer_settings(shapes).tracking_settings.score_type == "logit"
    with pytest.raises(InputError, match="'cls' map with 2 channels"):
        read_spec(POINTS | {"score_type": "softmax"}).match_outputs(shapes)


@pytest.mark.parametrize(
    ("shapes", "decoder", "preset"),
    [
        (make_shapes(score_map=1, size_map=2, offset_map=2) | {"pred_boxes": (1, 1, 4)}, "center", "lightfc"),
        (make_shapes(cls=1, loc=4), "points", "fear"),
        ({"pred_boxes": (1, 1, 4)}, "box", "hit"),
        (make_shapes(cls=10, loc=20), "anchors", "No preset"),
        (make_shapes(cls=2, loc=4, cen=1), "centerness", "No preset"),
    ],
)
def test_the_suggested_spec_reads_the_outputs(shapes, decoder, preset, tmp_path):
    message, _, example = str(create_missing_spec_error(shapes, SIZES)).partition("\n\n")
    (tmp_path / "tracker.toml").write_text(example)
    spec = read_spec(tmp_path / "tracker.toml")
    assert (spec.tracking_settings.decoder, spec.tracking_settings.search_px) == (decoder, 256)
    assert spec.match_outputs(shapes) and preset in message


def test_no_spec_is_suggested_if_no_decoder_reads_the_outputs():
    message = str(create_missing_spec_error(make_shapes(a=3, b=7), SIZES))
    assert "No decoder reads" in message and "decoder =" not in message
