"""The area and stretch crops, and the center, box and points heads, against worked examples."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from siamedge.runtime.boxes import Box, CenterBox
from siamedge.runtime.bundle.settings import BoxSettings, CenterSettings, PointsSettings, TrackingSettings
from siamedge.runtime.decoders import create_decoder
from siamedge.runtime.errors import ExportError
from siamedge.runtime.preprocessing.crop import Cropper
from siamedge.runtime.preprocessing.geometry import create_geometry

PREVIOUS = CenterBox(100, 80, 32, 32)  # Its area crop is 128 pixels, so one crop pixel is half a frame pixel.
STRETCH = PointsSettings(crop="stretch", template_factor=1.4, search_factor=5, search_px=256, min_size_px=3)
coordinates, sizes = st.floats(-1e3, 1e3), st.floats(0, 1e3)


def test_the_area_crop_is_black_from_the_frames_last_column():
    geometry, frame = create_geometry(CenterSettings(template_px=64)), np.full((100, 100, 3), 200, np.uint8)
    assert geometry.compute_search_rectangle(CenterBox(50.3, 40, 10, 21), 256, 1) == (21, 11, 58, 58)
    crop = np.empty((64, 64, 3), np.uint8)
    Cropper(frame, Box(0, 0, 9, 9), geometry).crop_template(frame, CenterBox(68, 40, 32, 32), crop)
    assert (crop[:, :63] == 200).all() and not crop[:, 63].any()


def test_the_stretch_crop_scales_each_axis_separately():
    geometry, origin = create_geometry(STRETCH), CenterBox(125, 60, 50, 20)
    assert geometry.compute_template_rectangle(origin) == (90, 46, 70, 28)
    assert geometry.map_to_frame(origin, CenterBox(128, -128, 256, 256)) == (250, 10, 250, 100)


@given(st.sampled_from([CenterSettings(), STRETCH]), coordinates, coordinates, sizes, sizes)
def test_a_clipped_box_is_inside_the_frame_and_maps_back(settings, cx, cy, w, h):
    geometry = create_geometry(settings)
    clipped = geometry.clip_to_frame(CenterBox(cx, cy, w, h), 320, 240)
    x, y, w, h = geometry.to_box(clipped)
    assert min(x, y, 320 - x - w, 240 - y - h) > -1e-9 and min(w, h) >= settings.min_size_px
    assert geometry.map_to_frame(clipped, geometry.map_to_crop(clipped, PREVIOUS)) == pytest.approx(PREVIOUS)


def test_the_center_head_takes_the_windowed_peak():
    maps = {
        name: np.zeros((1, count, 16, 16), np.float32) for name, count in CenterSettings().get_output_channels().items()
    }
    maps["score"][0, 0, 0, 0], maps["score"][0, 0, 6, 9] = 1, 0.5
    maps["size"][0, :, 6, 9], maps["offset"][0, :, 6, 9] = (0.25, 0.5), (0.5, 0.25)
    decoder = create_decoder(CenterSettings(), 16)
    assert decoder.decode(maps, PREVIOUS)[:2] == ((112, 66, 32, 64), 0.5)
    assert decoder.decode(maps, PREVIOUS, windowed=False).center_box[:2] == (36, 16)
    with pytest.raises(ExportError, match=r"'size'.*sigmoid"):
        decoder.validate_outputs(maps | {"size": maps["size"] - 1})


@pytest.mark.parametrize(("has_score", "score"), [(False, 1), (True, 0.75)])
def test_the_box_head_reads_fractions_of_the_crop(has_score, score):
    maps = {"box": np.float32([0.75, 0.5, 0.25, 0.5]).reshape(1, 4, 1, 1), "score": np.full((1, 1, 1, 1), np.log(3))}
    decoder = create_decoder(BoxSettings(has_score=has_score), 1)
    decoded = decoder.decode(maps, PREVIOUS)
    assert decoded.center_box == (132, 80, 32, 64) and decoded.score == pytest.approx(score)
    with pytest.raises(ExportError, match="not as pixels"):
        decoder.validate_outputs(maps | {"box": maps["box"] * 256})


@pytest.mark.parametrize("seed", range(3))
def test_every_form_of_the_points_head_gives_one_box(seed):
    rng = np.random.default_rng(seed)
    logit, loc = rng.normal(0, 2, (1, 1, 17, 17)).astype(np.float32), rng.uniform(20, 40, (1, 4, 17, 17))
    y, x = 127 + 8 * (np.indices((17, 17)) - 8)
    corners = np.stack([x - loc[0, 0] + 0.5, y - loc[0, 1] + 0.5, x + loc[0, 2] - 0.5, y + loc[0, 3] - 0.5])[None]
    forms = [
        ({}, np.concatenate([np.zeros_like(logit), logit], 1), loc),
        ({"score_type": "logit"}, logit, loc),
        ({"score_type": "probability", "box_type": "corners"}, 1 / (1 + np.exp(-logit)), corners),
    ]
    expected, *others = (
        create_decoder(PointsSettings(stride_px=8, **settings), 17).decode({"cls": cls, "loc": boxes}, PREVIOUS)
        for settings, cls, boxes in forms
    )
    for decoded in others:
        assert (*decoded.center_box, decoded.score) == pytest.approx((*expected.center_box, expected.score))


@pytest.mark.parametrize(("settings", "width"), [({}, 48), ({"size_rate_power": 2}, 40), ({"smooth_size": False}, 64)])
def test_the_size_rate_applies_once_twice_or_not_at_all(settings, width):
    decoder = create_decoder(PointsSettings(score_type="probability", penalty_k=0, size_rate=0.5, **settings), 15)
    maps = {"cls": np.ones((1, 1, 15, 15)), "loc": np.full((1, 4, 15, 15), 63.5)}
    assert decoder.decode(maps, PREVIOUS).center_box.w == pytest.approx(width)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"crop": "area"}, "needs template_factor"),
        ({"search_factor": 4}, "need another crop"),
        ({"crop": "x"}, "stretch"),
    ],
)
def test_contradictory_crop_settings_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        TypeAdapter(TrackingSettings).validate_python({"decoder": "points", **settings})


def test_the_center_head_takes_the_peak_that_its_graph_found():
    scores = np.zeros((1, 1, 16, 16), np.float32)
    scores[0, 0, 8, 8], scores[0, 0, 6, 9] = 1, 0.5
    size, offset = np.float32([[0.25, 0.5], [0.5, 0.25]]).reshape(2, 1, 2, 1, 1)
    maps = {"score": scores, "size": size, "offset": offset, "peak": np.int32([6 * 16 + 9])}
    assert create_decoder(CenterSettings(), 16).decode(maps, PREVIOUS)[:2] == ((112, 66, 32, 64), 0.5)


@given(st.integers(0, 1000), st.sampled_from([0.02, 0.3, 1]), st.sampled_from([0.01, 1]), st.booleans())
def test_the_points_head_finds_the_best_of_all_penalized_proposals(seed, penalty_k, spread, windowed):
    rng, decoder = np.random.default_rng(seed), create_decoder(PointsSettings(penalty_k=penalty_k), 15)
    cls, loc = rng.normal(0, 2, (1, 2, 15, 15)), 32 * np.exp(rng.normal(0, spread, (1, 4, 15, 15)))
    maps = {"cls": cls.astype(np.float32), "loc": loc.astype(np.float32)}
    scores = decoder.compute_scores(maps["cls"])
    penalized = scores * decoder.compute_penalty(decoder.compute_sizes(maps["loc"][0]), PREVIOUS)
    best = (decoder.apply_window(penalized) if windowed else penalized).argmax()
    assert decoder.decode(maps, PREVIOUS, windowed=windowed).score == scores.item(best)
