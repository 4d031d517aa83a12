"""The logic of the example ROS 2 node, with plain objects as messages."""

import array
import runpy
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from helpers import ROOT

from siamedge.runtime import Tracker
from siamedge.runtime.boxes import compute_iou

TargetFollower = runpy.run_path(ROOT / "examples" / "ros2" / "tracker_node.py")["TargetFollower"]


def encode_nv12(frame):
    planes, height = cv2.cvtColor(frame, cv2.COLOR_BGR2YUV_I420), len(frame)
    return np.vstack([planes[:height], planes[height:].reshape(2, -1).T.reshape(height // 2, -1)])


ENCODERS = {
    "bgr8": np.asarray,
    "rgba8": lambda frame: cv2.cvtColor(frame, cv2.COLOR_BGR2RGBA),
    "mono16": lambda frame: (frame[..., 1].astype(np.uint16) * 7 + 9000).astype(">u2"),
    "nv12": encode_nv12,
}


def create_image(frame, encoding="bgr8"):
    pixels = ENCODERS[encoding](frame)
    rows = np.pad(pixels.reshape(len(pixels), -1).view(np.uint8), ((0, 0), (0, 16)))
    return SimpleNamespace(
        height=frame.shape[0],
        width=frame.shape[1],
        encoding=encoding,
        is_bigendian=encoding == "mono16",
        step=rows.shape[1],
        data=array.array("B", rows.tobytes()),
    )


def create_region(box):
    return SimpleNamespace(**dict(zip(("x_offset", "y_offset", "width", "height"), map(int, box), strict=True)))


@pytest.fixture
def follower(toy):
    with Tracker(toy, "onnxruntime") as tracker:
        yield TargetFollower(tracker)


@pytest.mark.parametrize("encoding", ENCODERS)
def test_target_is_followed_through_a_change_of_resolution(encoding, follower, scene):
    assert follower.handle_image(create_image(scene.render_frame(0), encoding)) is None
    follower.handle_target(create_region(scene.boxes[0]))
    for index, step in ((1, 1), (2, 2), (3, 2)):
        result = follower.handle_image(create_image(scene.render_frame(index)[::step, ::step].copy(), encoding))
        assert compute_iou(np.multiply(result.box, step), scene.boxes[index]) > 0.75


def test_lost_or_cleared_target_has_no_result(follower, scene):
    image = create_image(scene.render_frame(0))
    follower.handle_image(image)
    follower.handle_target(create_region(scene.boxes[0]))
    assert follower.handle_image(image).state == "tracking"
    follower.handle_target(create_region((0, 0, 0, 0)))
    assert follower.handle_image(image) is None
    follower.handle_target(create_region(scene.boxes[0]))
    assert [follower.handle_image(create_image(scene._background)) for _ in range(3)][-1] is None


def test_invalid_messages_are_refused(follower, scene):
    with pytest.raises(ValueError, match="before the first image"):
        follower.handle_target(create_region(scene.boxes[0]))
    image = vars(create_image(scene.render_frame(0)))
    with pytest.raises(ValueError, match=r"'bayer_rggb8'\. Publish one of bgr8"):
        follower.handle_image(SimpleNamespace(**image | {"encoding": "bayer_rggb8"}))
    with pytest.raises(ValueError, match="360 rows with step=1920"):
        follower.handle_image(SimpleNamespace(**image | {"step": 1920}))
