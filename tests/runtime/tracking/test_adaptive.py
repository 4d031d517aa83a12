"""Frame skipping by NCC matching."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from siamedge.data.synthetic import SyntheticSequence
from siamedge.runtime.boxes import compute_iou
from siamedge.runtime.bundle.manifest import AdaptivePolicy
from siamedge.runtime.bundle.reader import open_bundle
from siamedge.runtime.inference.network import load_network
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.options import RunOptions
from siamedge.runtime.tracking.adaptive.ncc_tracker import NccTracker
from siamedge.runtime.tracking.track import Track

SCENE = SyntheticSequence(1, seed=3)
FRAME, BOX = SCENE.render_frame(0), SCENE.boxes[0]


def create_adaptive_track(bundle, skip_count=2, crop_px=255, **fields):
    bundle = open_bundle(bundle)
    network = VariantSelector(bundle, RunOptions("openvino", "fp32")).load_best_network()
    policy = AdaptivePolicy(
        choice=network.variant_key, crop_px=crop_px, min_confidence=0, reach=1, coast_frames=skip_count, **fields
    )
    return Track(load_network(bundle, network.engine, network.variant_key, policy))


def warp_frame(dx=0.0, dy=0.0, zoom=1.0):
    matrix = cv2.getRotationMatrix2D((BOX.x + BOX.w / 2, BOX.y + BOX.h / 2), 0, zoom) + np.array(
        [[0, 0, dx], [0, 0, dy]]
    )
    return cv2.warpAffine(FRAME, matrix, FRAME.shape[1::-1], borderMode=cv2.BORDER_REFLECT)


@pytest.fixture(scope="module")
def ncc_state(toy):
    track = create_adaptive_track(toy)
    track.init(FRAME, BOX)
    return NccTracker(track.local_search, FRAME, track.center_box), track.center_box


@given(st.floats(-30, 30), st.floats(-30, 30), st.floats(-4, 4), st.floats(-4, 4))
def test_shift_near_the_prediction_is_matched_within_one_pixel(ncc_state, dx, dy, error_x, error_y):
    ncc_tracker, (cx, cy, w, h) = ncc_state
    matched_box = ncc_tracker.match_patch(
        warp_frame(dx, dy), ncc_state[1]._replace(cx=cx + dx + error_x, cy=cy + dy + error_y), 0.75
    )
    assert matched_box == pytest.approx((cx + dx, cy + dy, w, h), abs=1)


@pytest.mark.parametrize("frame", [warp_frame(dx=0.25 * BOX.w), np.full_like(FRAME, 90), FRAME[::-1, ::-1]])
def test_distant_or_absent_patch_is_not_matched(frame, ncc_state):
    ncc_tracker, center_box = ncc_state
    assert ncc_tracker.match_patch(frame, center_box, 0.75) is None


@pytest.mark.parametrize("skip_count", [0, 1, 2])
def test_network_runs_on_the_first_frame_and_then_periodically(skip_count, toy):
    track = create_adaptive_track(toy, skip_count)
    track.init(FRAME, BOX)
    pass_counts = []
    for _ in range(7):
        track.update(FRAME)
        pass_counts.append(track.local_search.stats.full_passes)
    assert pass_counts == [1 + index // (skip_count + 1) for index in range(7)]
    assert track.local_search.stats.skipped_frames == 7 - pass_counts[-1]


@pytest.mark.parametrize(("full_after_skip", "expected"), [(False, 0), (True, 2)])
def test_crop_size_after_skipped_frames(full_after_skip, expected, exported):
    track = create_adaptive_track(exported("nanotrackv3"), crop_px=159, full_after_coast=full_after_skip)
    track.init(FRAME, BOX)
    assert min(compute_iou(track.update(FRAME).box, BOX) for _ in range(7)) > 0.8
    assert track.local_search.stats.full_passes == expected


@pytest.mark.parametrize("recover", [False, True])
def test_loss_is_detected_immediately_and_global_search_skips_no_frame(recover, exported):
    track = Track(create_adaptive_track(exported("nanotrackv3")).network, recover=recover)
    track.init(FRAME, BOX)
    assert {track.update(FRAME).state for _ in range(4)} == {"tracking"}
    occluded = FRAME.copy()
    x, y, w, h = map(int, BOX)
    occluded[y - 4 : y + h + 4, x - 4 : x + w + 4] = FRAME[: h + 8, : w + 8]
    assert {track.update(occluded).state for _ in range(6)} == {"lost"}
    assert (track.local_search.stats.skipped_frames == 2) == recover
    assert [track.update(FRAME).state for _ in range(3)][-1] == "tracking"


def test_scale_is_compensated_for_skipped_frames(exported):
    areas = []
    for skip_count in (0, 2):
        track = create_adaptive_track(exported("nanotrackv3"), skip_count)
        track.init(FRAME, BOX)
        box = [track.update(warp_frame(zoom=1.02**index)).box for index in range(1, 26)][-1]
        areas.append(box.w * box.h)
    assert track.local_search.stats.skipped_frames == 16
    assert areas[1] == pytest.approx(areas[0], rel=0.06)


def test_a_prediction_given_as_around_is_not_counted_twice(toy):
    track = create_adaptive_track(toy)
    track.init(FRAME, BOX)
    before = track.update(FRAME).box
    assert compute_iou(before, BOX) > 0.8
    predicted = before._replace(x=before.x + 20)
    assert compute_iou(track.update(warp_frame(dx=20), around=predicted).box, predicted) > 0.97
    assert track.local_search.stats.skipped_frames == 1
