"""The optional stages with each crop and head, on stub graphs that locate a red target."""

from contextlib import closing
from dataclasses import replace

import cv2
import numpy as np
import pytest

from siamedge.calibration.policy import fit_distance_gains
from siamedge.calibration.samples import CalibrationSample
from siamedge.data.synthetic import draw_target
from siamedge.runtime.boxes import Box, CenterBox, compute_iou
from siamedge.runtime.bundle.manifest import AdaptivePolicy, VariantKey
from siamedge.runtime.bundle.settings import BoxSettings, CenterSettings, PointsSettings
from siamedge.runtime.decoders import create_decoder
from siamedge.runtime.engines import CompiledGraph, Session
from siamedge.runtime.inference.encoder import TemplateEncoder
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.preprocessing.texture import generate_texture
from siamedge.runtime.tracking.confidence.features import compute_template_fractions
from siamedge.runtime.tracking.redetection.tile_search import TileSearch
from siamedge.runtime.tracking.track import Track

CROPS = {
    "area": {"crop": "area", "template_factor": 2, "search_factor": 4.5},
    "stretch": {"crop": "stretch", "template_factor": 1.4, "search_factor": 5},
}
PLAIN_ARGMAX = {"window_influence": 0, "penalty_k": 0, "smooth_size": False}
HEADS = {
    "center": (CenterSettings, {}),
    "box": (BoxSettings, {}),
    "scored box": (BoxSettings, {"has_score": True}),
    "logit": (PointsSettings, {"score_type": "logit", **PLAIN_ARGMAX}),
    "corners": (PointsSettings, {"score_type": "probability", "box_type": "corners", **PLAIN_ARGMAX}),
}
SEARCH_PX, STRIDE_PX = 128, 8
BOX, DISTANT_BOX = Box(60, 100, 24, 48), Box(330, 150, 24, 48)
BACKGROUND = generate_texture(400, 300, np.random.default_rng(0)) // np.array([1, 1, 2], np.uint8)
TARGET = generate_texture(48, 48, np.random.default_rng(1))
TARGET[..., 2] = 255


class StubSession(Session):
    def __init__(self, graph, count):
        self.crops, self._graph = np.zeros((count, graph.crop_px, graph.crop_px, 3), np.uint8), graph

    def bind_template_features(self, tensors):
        pass

    def run(self, count=None):
        runs = [self._graph.compute_outputs(crop) for crop in self.crops[:count]]
        return {name: np.concatenate([outputs[name] for outputs in runs]) for name in runs[0]}


class StubGraph(CompiledGraph):
    def __init__(self, crop_px, compute_outputs):
        self.crop_px, self.compute_outputs = crop_px, compute_outputs

    def create_session(self, count=1):
        return StubSession(self, count)


def compute_head_outputs(head, crop):
    """Return the outputs for the red pixels' bounding box, or for a central box with a low score if there is none."""
    side, cell_count = len(crop), 1 if "box" in head else len(crop) // STRIDE_PX
    x, y, w, h = cv2.boundingRect((crop[..., 2] > 190).astype(np.uint8))
    score = 0.95 if w else 0.05
    x, y, w, h = (x, y, w, h) if w else (0.4 * side, 0.4 * side, 0.2 * side, 0.2 * side)
    cx, cy = x + w / 2, y + h / 2
    row, column = (min(int(value / STRIDE_PX), cell_count - 1) for value in (cy, cx))
    scores = np.full((1, 1, cell_count, cell_count), 0.04, np.float32)
    scores[0, 0, row, column] = score
    logits, cell_x, cell_y = np.log(scores / (1 - scores)), column * STRIDE_PX, row * STRIDE_PX

    def tile(*values):
        return np.tile(np.float32(values)[None, :, None, None], (cell_count, cell_count))

    if head == "center":
        offset = tile(cx - cell_x, cy - cell_y) / STRIDE_PX
        return {"score": scores, "size": tile(w, h) / side, "offset": offset}
    if head == "logit":
        return {"cls": logits, "loc": tile(cell_x - x, cell_y - y, x + w - cell_x, y + h - cell_y)}
    if head == "corners":
        return {"cls": scores, "loc": tile(x, y, x + w - 1, y + h - 1)}
    return {"box": tile(cx, cy, w, h) / side} | ({"score": logits} if head == "scored box" else {})


def create_network(head, crop):
    settings_class, fields = HEADS[head]
    settings = settings_class(template_px=64, search_px=SEARCH_PX, stride_px=STRIDE_PX, **CROPS[crop], **fields)
    template = StubGraph(
        64, lambda crop: {"template_0": cv2.resize(crop[16:48, 16:48], (8, 8), interpolation=cv2.INTER_AREA)}
    )
    search = StubGraph(SEARCH_PX, lambda crop: compute_head_outputs(head, crop))
    decoder = create_decoder(settings, 1 if "box" in head else SEARCH_PX // STRIDE_PX)
    return LoadedNetwork("stub", decoder, TemplateEncoder(template), search)


def render_frame(box):
    return draw_target(BACKGROUND, TARGET, box)


@pytest.mark.parametrize("crop", CROPS)
@pytest.mark.parametrize("head", HEADS)
def test_an_absent_target_is_lost_and_is_redetected_far_away(head, crop):
    with closing(Track(create_network(head, crop), recover=True)) as track:
        track.init(render_frame(BOX), BOX)
        assert {track.update(render_frame(BOX)).state for _ in range(5)} == {"tracking"}
        assert [track.update(BACKGROUND).state for _ in range(5)][1:] == ["lost"] * 4
        result = [track.update(render_frame(DISTANT_BOX)) for _ in range(25)][-1]
    assert result.state == "tracking"
    assert compute_iou(result.box, DISTANT_BOX) > 0.8


@pytest.mark.parametrize("crop", CROPS)
@pytest.mark.parametrize("head", HEADS)
def test_adaptive_tracking_skips_frames_and_stays_on_the_target(head, crop):
    variant_key = VariantKey(backend="stub", precision="fp32")
    policy = AdaptivePolicy(choice=variant_key, crop_px=SEARCH_PX, min_confidence=0.7, reach=0.5, coast_frames=2)
    boxes = [BOX._replace(x=BOX.x + index, y=BOX.y + index) for index in range(13)]
    with closing(Track(replace(create_network(head, crop), policy=policy))) as track:
        track.init(render_frame(BOX), BOX)
        results = [track.update(render_frame(box)) for box in boxes[1:]]
        assert track.local_search.stats.skipped_frames == 8
    assert compute_iou([result.box for result in results], boxes[1:]).min() > 0.8


@pytest.mark.parametrize(("crop", "expected"), [("area", (0.25, 1)), ("stretch", (1 / 1.4, 1 / 1.4))])
def test_a_box_is_located_in_the_template_crop_at_that_crops_scale(crop, expected):
    geometry = create_network("center", crop).decoder.geometry
    assert compute_template_fractions(geometry, CenterBox(200, 200, 50, 200)) == pytest.approx(expected, rel=0.01)


def test_tiles_of_a_stretched_crop_are_spaced_by_each_axis_own_scale():
    with closing(Track(create_network("box", "stretch"))) as track:
        box = Box(190, 130, 20, 40)
        track.init(render_frame(box), box)
        tiles = np.array(TileSearch(track.local_search, track.center_box)._list_tiles(1.0))
    x_step, y_step = (np.diff(np.unique(tiles[:, axis])).mean() for axis in (0, 1))
    assert (x_step, y_step) == pytest.approx((0.9 * 0.75 * 100, 0.9 * 0.75 * 200))


def test_distance_gains_are_fitted_for_one_logit_and_a_state_output():
    def compute_small_outputs(crop):
        outputs = compute_head_outputs("logit", crop)
        return outputs | {"loc": outputs["loc"] / 1.1}

    full = StubGraph(SEARCH_PX, lambda crop: compute_head_outputs("logit", crop) | {"next_state_0": np.zeros(3)})
    crops = draw_target(BACKGROUND[:SEARCH_PX, :SEARCH_PX], TARGET, Box(50, 50, 30, 30))[None]
    network, sample = (
        replace(create_network("logit", "area"), search=full),
        CalibrationSample({}, crops, None, None, ()),
    )
    assert fit_distance_gains(network, StubGraph(96, compute_small_outputs), [sample]) == pytest.approx([1.1] * 4)
