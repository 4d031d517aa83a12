"""Crops, boxes and decoders, against the plain way of doing each."""

import tracemalloc

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from siamedge.runtime.boxes import Box, CenterBox, compute_iou, validate_box
from siamedge.runtime.bundle.settings import (
    AnchorsSettings,
    CenternessSettings,
    PointsSettings,
    ResponseSettings,
)
from siamedge.runtime.decoders import create_decoder
from siamedge.runtime.decoders.upsample import BicubicPeakFinder
from siamedge.runtime.errors import EngineError, InputError
from siamedge.runtime.preprocessing.crop import MAX_PADDED_PX, Cropper
from siamedge.runtime.preprocessing.geometry import Rectangle, create_geometry
from siamedge.runtime.preprocessing.texture import generate_texture

FRAME = generate_texture(320, 240, np.random.default_rng(0))
CROPPER = Cropper(FRAME, Box(0, 0, 9, 9), create_geometry(PointsSettings()))
SETTINGS = [ResponseSettings(), PointsSettings(), CenternessSettings(), AnchorsSettings()]
PREVIOUS = CenterBox(100, 100, 63.5, 63.5)  # Its template crop is 127 pixels wide, so crop pixels are frame pixels.


@given(st.integers(-900, 400), st.integers(-900, 400), st.integers(1, 1400))
def test_a_crop_is_the_resized_padded_square(left, top, side):
    padded = cv2.copyMakeBorder(
        FRAME, 900, 1700, 900, 1700, cv2.BORDER_CONSTANT, value=FRAME.mean((0, 1)).astype(int).tolist()
    )
    expected = cv2.resize(padded[900 + top :, 900 + left :][:side, :side], (63, 63))
    crop = np.empty_like(expected)
    CROPPER.crop_rectangle(FRAME, Rectangle(left, top, side, side), crop)
    # OpenCV 4 rounds warp coordinates to 1/32 of a pixel, which shows at a sharp edge.
    assert np.abs(crop.astype(int) - expected).max() <= (
        0 if side <= MAX_PADDED_PX else 1 if cv2.__version__ >= "5" else 4
    )


def test_a_huge_crop_takes_no_memory():
    crop = np.empty((255, 255, 3), np.uint8)
    tracemalloc.start()
    CROPPER.crop_rectangle(FRAME, Rectangle(-100_000, -100_000, 200_000, 200_000), crop)
    assert tracemalloc.get_traced_memory()[1] < 1 << 20
    tracemalloc.stop()
    assert (crop[0, 0] == FRAME.mean((0, 1)).astype(int)).all()


@given(st.lists(st.floats() | st.floats(-400, 400), max_size=5))
def test_a_box_is_trackable_or_refused(values):
    try:
        box = validate_box(values, 320, 240)
    except InputError:
        return
    assert compute_iou(box, (0, 0, 320, 240)) > 0 or min(box.x + box.w, box.y + box.h) < 1e-9
    assert min(box.w, box.h) >= 1


@given(st.integers(0, 10**6), st.sampled_from([(17, 272), (33, 528), (25, 193)]), st.floats(0.3, 3))
def test_the_peak_is_that_of_the_whole_upsampled_map(seed, sizes, blur):
    grid = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(sizes[0],) * 2).astype(np.float32), None, blur)
    whole = cv2.resize(grid, (sizes[1],) * 2, interpolation=cv2.INTER_CUBIC)
    value, row, column = BicubicPeakFinder(*sizes).find_peak(grid)
    assert value == pytest.approx(whole.max(), abs=1e-5)
    assert whole[row, column] == pytest.approx(whole.max(), abs=1e-5)


@given(st.integers(0, 10**6), st.floats(0.5, 3), st.sampled_from([0.002, 0.03, 0.3]))
def test_the_scale_is_that_of_the_highest_upsampled_peak(seed, blur, difference):
    rng, settings = np.random.default_rng(seed), ResponseSettings(scale_penalty=0.995)
    noise = (rng.normal(size=(17, 17)) + difference * rng.normal(size=(3, 17, 17))).astype(np.float32)
    maps = np.array([cv2.GaussianBlur(grid, None, blur) for grid in noise]) + 1
    peaks = [cv2.resize(grid, (272, 272), interpolation=cv2.INTER_CUBIC).max() for grid in maps]
    decoder = create_decoder(settings, 17)
    factor = decoder.scale_factors[np.argmax(np.multiply(peaks, (1, 0.995, 0.995)))]
    assert decoder.decode({"response": maps[:, None]}, PREVIOUS).center_box.w == pytest.approx(
        63.5 * (1 + 0.59 * (factor - 1))
    )


def make_maps(settings, fill, cells=17):
    crops = getattr(settings, "scale_count", 1)
    return {
        name: fill((crops, channels, cells, cells)).astype(np.float32)
        for name, channels in settings.get_output_channels().items()
    }


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: settings.decoder)
@given(seed=st.integers(0, 10**6), magnitude=st.sampled_from([0, 1e-6, 1, 1e3, 1e7]))
def test_any_finite_maps_give_a_box_in_the_frame(settings, seed, magnitude):
    rng, decoder = np.random.default_rng(seed), create_decoder(settings, 17)
    maps = make_maps(settings, lambda dims: magnitude * rng.normal(size=dims))
    if settings.decoder in ("points", "centerness"):
        maps["loc"] = np.abs(maps["loc"])
    box = decoder.geometry.to_box(decoder.geometry.clip_to_frame(decoder.decode(maps, PREVIOUS).center_box, 320, 240))
    assert compute_iou(box, (0, 0, 320, 240)) > 0
    assert 2 <= box.w <= 320 and 2 <= box.h <= 240


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: settings.decoder)
def test_nan_from_the_network_is_an_error(settings):
    decoder = create_decoder(settings, 17)
    with pytest.raises(EngineError, match="NaN"):
        decoder.geometry.clip_to_frame(
            decoder.decode(make_maps(settings, lambda dims: np.full(dims, np.nan)), PREVIOUS).center_box, 320, 240
        )


@pytest.mark.parametrize("settings", SETTINGS[:3], ids=lambda settings: settings.decoder)
def test_flat_maps_keep_the_box_where_it_is(settings):
    center_box = (
        create_decoder(settings, 17).decode(make_maps(settings, lambda dims: np.full(dims, 31.75)), PREVIOUS).center_box
    )
    assert center_box == pytest.approx(PREVIOUS, abs=0.3)


@pytest.mark.parametrize("settings", [PointsSettings(), CenternessSettings()])
def test_unwindowed_decoding_takes_the_predicted_size(settings):
    maps, decoder = make_maps(settings, lambda dims: np.full(dims, 45.0)), create_decoder(settings, 17)
    assert decoder.decode(maps, PREVIOUS, windowed=False).center_box[2:] == pytest.approx((90, 90), abs=0.01)
    assert decoder.decode(maps, PREVIOUS).center_box.w < 80


@pytest.mark.parametrize("windowed", [False, True])
@given(seed=st.integers(0, 10**6), spread=st.sampled_from([0.02, 0.2, 1]), sharpness=st.sampled_from([0.1, 3, 10]))
def test_the_point_is_the_best_after_penalizing_every_cell(windowed, seed, spread, sharpness):
    rng, settings = np.random.default_rng(seed), PointsSettings()
    maps = make_maps(settings, lambda dims: rng.normal(size=dims))
    maps["cls"] *= sharpness
    maps["loc"] = 31.75 * np.exp(spread * maps["loc"])
    (left, top, right, bottom), logits = maps["loc"][0].astype(float), maps["cls"][0].astype(float)
    w, h = left + right, top + bottom
    side = np.sqrt((w + (w + h) / 2) * (h + (w + h) / 2)) / 127
    change = np.maximum(w / h, h / w) * np.maximum(side, 1 / side)
    scores = np.exp(logits[1]) / np.exp(logits).sum(0)
    worth, influence = scores * np.exp((1 - change) * settings.penalty_k), settings.window_influence * windowed
    worth = worth * (1 - influence) + np.outer(np.hanning(17), np.hanning(17)) * influence
    row, column = np.unravel_index(worth.argmax(), worth.shape)
    across, down = (right - left)[row, column] / 2, (bottom - top)[row, column] / 2
    expected = (100 + (column - 8) * settings.stride_px + across, 100 + (row - 8) * settings.stride_px + down)
    assert create_decoder(settings, 17).decode(maps, PREVIOUS, windowed=windowed).center_box[:2] == pytest.approx(
        expected, abs=1e-3
    )


@pytest.mark.parametrize("settings", SETTINGS[1::2], ids=lambda settings: settings.decoder)
@given(seed=st.integers(0, 10**6), top=st.integers(0, 6), left=st.integers(0, 6))
def test_a_region_decodes_like_the_padded_full_map(settings, seed, top, left):
    rng, decoder = np.random.default_rng(seed), create_decoder(settings, 17)
    part = make_maps(settings, lambda dims: rng.normal(size=dims), cells=11)
    part["loc"] = 31.75 * np.exp(part["loc"] / 5) if settings.decoder == "points" else part["loc"] / 5
    whole = make_maps(settings, np.ones)
    whole["cls"][:, : whole["cls"].shape[1] // 2] = 50
    for name, maps in part.items():
        whole[name][:, :, top : top + 11, left : left + 11] = maps
    decoded, expected = decoder.decode_region(part, PREVIOUS, top, left), decoder.decode(whole, PREVIOUS)
    assert decoded.center_box == pytest.approx(expected.center_box)
    np.testing.assert_allclose(decoded.scores, expected.scores, atol=1e-9)


def test_anchors_match_a_worked_example():
    settings = AnchorsSettings(penalty_k=0)
    maps = make_maps(settings, np.zeros)
    maps["cls"][0, :5] = 30
    maps["cls"][0, 5 + 1, 9, 6] = 60
    maps["loc"][0, 1::5, 9, 6] = 0.25, -0.5, np.log(2), 0
    center_box = create_decoder(settings, 17).decode(maps, PREVIOUS).center_box
    # Anchor 1 is 88×40, two cells left of the middle and one below.
    assert center_box == pytest.approx(
        (100 - 16 + 22, 100 + 8 - 20, 63.5 + 0.38 * (176 - 63.5), 63.5 + 0.38 * (40 - 63.5))
    )


def test_centerness_can_take_the_size_unsmoothed():
    settings = CenternessSettings(smooth_size=False)
    assert create_decoder(settings, 17).decode(
        make_maps(settings, lambda dims: np.full(dims, 20)), PREVIOUS
    ).center_box[2:] == pytest.approx((40, 40))
