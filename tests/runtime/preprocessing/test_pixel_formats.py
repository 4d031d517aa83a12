"""RGB, NV12 and I420 frames, against the conversion of the whole frame by OpenCV and by FFmpeg."""

import tracemalloc
from itertools import islice

import av
import cv2
import numpy as np
import pytest
from helpers import stack_boxes, track_frames
from hypothesis import given
from hypothesis import strategies as st

from siamedge.data.datasets import read_sequences
from siamedge.runtime import MultiTracker, Tracker, YuvFrame
from siamedge.runtime.boxes import Box, CenterBox, compute_iou
from siamedge.runtime.bundle.settings import CenterSettings, PointsSettings
from siamedge.runtime.errors import InputError
from siamedge.runtime.io.container import FrameConverter
from siamedge.runtime.io.video import VideoFile
from siamedge.runtime.preprocessing.crop import MAX_PADDED_PX, Cropper
from siamedge.runtime.preprocessing.geometry import Rectangle, create_geometry
from siamedge.runtime.preprocessing.pixels import wrap_frame
from siamedge.runtime.preprocessing.texture import generate_texture

GEOMETRIES = [create_geometry(PointsSettings()), create_geometry(CenterSettings())]


def pad_rows(array):
    padded = np.full((len(array), array.shape[1] + 38), 255, np.uint8)
    padded[:, : array.shape[1]] = array
    return padded[:, : array.shape[1]]


def encode_layouts(frame):
    """Return the BGR `frame` in each accepted layout, with its pixel format."""
    i420, height = cv2.cvtColor(frame, cv2.COLOR_BGR2YUV_I420), len(frame)
    luma, (u, v) = i420[:height], i420[height:].reshape(2, height // 2, -1)
    uv = np.dstack([u, v])
    nv12 = np.vstack([luma, uv.reshape(height // 2, -1)])
    return {
        "i420": ("i420", i420),
        "i420 strided": ("i420", pad_rows(i420)),
        "i420 planes": ("i420", tuple(map(pad_rows, (luma, u, v)))),
        "nv12": ("nv12", nv12),
        "nv12 strided": ("nv12", pad_rows(nv12)),
        "nv12 planes": ("nv12", (pad_rows(luma), pad_rows(nv12[height:]))),
        "nv12 interleaved plane": ("nv12", [luma, uv]),
        "rgb": ("rgb", frame[..., ::-1].copy()),
        "rgba": ("rgb", cv2.cvtColor(frame, cv2.COLOR_BGR2RGBA)),
    }


# With 121 chroma rows, V starts in the middle of a row of the I420 array.
TEXTURE = generate_texture(320, 242, np.random.default_rng(0))
LAYOUTS = encode_layouts(TEXTURE)
DECODED = cv2.cvtColor(LAYOUTS["i420"][1], cv2.COLOR_YUV2BGR_I420)


def crop_frame(frame, geometry, rectangle):
    crop = np.empty((63, 63, 3), np.uint8)
    Cropper(frame, Box(0, 0, 9, 9), geometry).crop_rectangle(frame, rectangle, crop)
    return crop.astype(int)


@given(st.sampled_from(GEOMETRIES), st.integers(-500, 350), st.integers(-500, 260), st.integers(1, 1100))
def test_crop_equals_that_of_the_converted_frame(geometry, left, top, side):
    rectangle = Rectangle(left, top, side, side)
    crops = {name: crop_frame(wrap_frame(data, fmt), geometry, rectangle) for name, (fmt, data) in LAYOUTS.items()}
    for name in ("rgb", "rgba"):
        assert np.abs(crops.pop(name) - crop_frame(TEXTURE, geometry, rectangle)).max() <= 1
    assert all(np.abs(crop - crops["i420"]).max() <= 3 * (side > MAX_PADDED_PX) for crop in crops.values())
    errors = np.abs(crops["i420"] - crop_frame(DECODED, geometry, rectangle))
    # A larger crop interpolates chroma, which OpenCV's conversion repeats.
    assert errors.max() <= 4 if side <= MAX_PADDED_PX else errors.mean() < 1.5


@pytest.mark.parametrize("corner", [(0, 0), (7, 5), (12, 9)])
def test_large_crop_is_aligned_with_the_bgr_one(corner):
    smooth = cv2.GaussianBlur(np.random.default_rng(0).normal(0, 400, (900, 900, 3)).astype(np.float32), (0, 0), 5)
    frame, rectangle = (smooth + 128).clip(0, 255).astype(np.uint8), Rectangle(*corner, 800, 800)
    nv12 = YuvFrame(encode_layouts(frame)["nv12"][1], "nv12")
    errors = [
        np.abs(
            crop_frame(nv12, GEOMETRIES[0], rectangle)
            - crop_frame(np.roll(nv12.to_bgr(), shift, (0, 1)), GEOMETRIES[0], rectangle)
        ).mean()
        for shift in [(0, 0), (0, 1), (0, -1), (1, 0), (-1, 0)]
    ]
    assert errors[0] < 0.7 * min(errors[1:])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["i420", "i420 strided", "nv12 strided", "rgb"])
def test_memory_does_not_grow_with_the_frame(name):
    pixel_format, data = encode_layouts(np.zeros((2160, 3840, 3), np.uint8))[name]
    cropper, crop = (
        Cropper(wrap_frame(data, pixel_format), Box(0, 0, 9, 9), GEOMETRIES[0]),
        np.empty_like(TEXTURE[:, :242]),
    )
    tracemalloc.start()
    cropper.crop_search(wrap_frame(data, pixel_format), CenterBox(2000, 1000, 60, 60), crop)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1 << 20


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nv12 strided", "i420 planes", "rgb"])
def test_trackers_follow_the_bgr_track(name, toy, scene):
    frames = [*map(scene.render_frame, range(4)), *[generate_texture(640, 360, np.random.default_rng(5))] * 2]
    pixel_format, encoded = LAYOUTS[name][0], [encode_layouts(frame)[name][1] for frame in frames]
    with Tracker(toy, "onnxruntime", recover=True) as tracker:
        expected = track_frames(tracker, frames, scene.boxes[0])
    with Tracker(toy, "onnxruntime", recover=True, pixel_format=pixel_format) as tracker:
        results = track_frames(tracker, encoded, scene.boxes[0])
    assert compute_iou(stack_boxes(results), stack_boxes(expected))[:4].min() > 0.95
    assert [result.state for result in results] == ["tracking"] * 4 + ["lost"] * 2
    with MultiTracker(toy, backend="onnxruntime", pixel_format=pixel_format) as tracker:
        target_id = tracker.add(encoded[0], scene.boxes[0])
        assert tracker.update(encoded[1])[target_id].box == pytest.approx(results[1].box)


def test_deferred_template_outlives_the_frame():
    for center_box in (CenterBox(160, 120, 40, 30), CenterBox(5, 5, 40, 30)):
        frame, expected = TEXTURE.copy(), np.empty((127, 127, 3), np.uint8)
        cropper = Cropper(frame, Box(0, 0, 9, 9), GEOMETRIES[0])
        cropper.crop_template(frame, center_box, expected)
        get_crop = cropper.defer_template(frame, center_box, 127)
        frame[:] = 0
        np.testing.assert_array_equal(get_crop(), expected)


@pytest.mark.parametrize(
    ("pixel_format", "frame", "message"),
    [
        ("nv12", TEXTURE, r"height × 3 / 2.*uint8 \(242, 320, 3\)"),
        ("nv12", np.zeros((361, 640), np.uint8), r"uint8 \(361, 640\)"),
        ("i420", np.zeros((360, 641), np.uint8), "even width"),
        ("nv12", np.zeros((360, 640), np.uint16), "uint16"),
        ("nv12", np.zeros(360 * 640, np.uint8), r"\(230400,\)"),
        ("nv12", None, "NoneType"),
        ("nv12", (), "empty"),
        ("nv12", LAYOUTS["i420 planes"][1], "Y .* and UV"),
        ("i420", LAYOUTS["nv12 planes"][1], "U and V"),
        ("i420", (TEXTURE[..., 0],) * 3, "U and V"),
        ("rgb", TEXTURE[..., 0], "3 or 4"),
        ("rgb", TEXTURE[:0], "shape"),
        ("bgr", LAYOUTS["nv12 planes"][1], "Planes need pixel_format"),
        ("yuyv", TEXTURE, "no pixel_format 'yuyv'. Choose bgr, rgb, nv12, i420"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_frame_in_another_format_is_refused(pixel_format, frame, message, toy):
    with pytest.raises(InputError, match=message), Tracker(toy, "onnxruntime", pixel_format=pixel_format) as tracker:
        tracker.init(frame, (10, 10, 20, 20))


def test_unknown_matrix_is_refused():
    with pytest.raises(InputError, match=r"matrix='709'.*bt709"):
        YuvFrame(LAYOUTS["nv12"][1], "nv12", matrix="709")


@pytest.mark.parametrize("color_range", [1, 2], ids=["limited", "full"])
@pytest.mark.parametrize(("colorspace", "weights"), [(1, (0.2126, 0.0722)), (2, (0.299, 0.114)), (9, (0.2627, 0.0593))])
def test_video_is_decoded_with_its_tagged_matrix_and_range(colorspace, weights, color_range, tmp_path):
    blue, green, red = color = np.array([40, 200, 90])
    luma = weights[0] * red + weights[1] * blue + (1 - sum(weights)) * green
    u, v = (blue - luma) / (2 - 2 * weights[1]), (red - luma) / (2 - 2 * weights[0])
    values = (16 + luma * 219 / 255, 128 + u * 224 / 255, 128 + v * 224 / 255)
    planes = np.repeat(np.round(values if color_range == 1 else (luma, 128 + u, 128 + v)), (4 * 576, 576, 576))
    with av.open(str(tmp_path / "clip.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 25, width=48, height=48, pix_fmt="yuv420p")
        frame = av.VideoFrame.from_ndarray(planes.astype(np.uint8).reshape(72, 48), "yuv420p")
        frame.colorspace = stream.codec_context.colorspace = colorspace
        frame.color_range = stream.codec_context.color_range = color_range
        container.mux(stream.encode(frame) + stream.encode(None))
    video = VideoFile(tmp_path / "clip.mkv")
    ((_, unconverted),), (converted,) = video.read_unconverted_frames(), video
    assert isinstance(unconverted, YuvFrame)
    assert np.abs(unconverted.to_bgr() - color).max() <= 1
    assert np.abs(converted - color).max() <= 3


@pytest.mark.parametrize("quarter_turns", [0, 1, 2, -1])
def test_wrapped_frame_is_rotated_like_the_converted_one(quarter_turns):
    frame, converter = av.VideoFrame.from_ndarray(LAYOUTS["i420"][1], "yuv420p"), FrameConverter()
    converter._geometry = (320, 242, quarter_turns)
    wrapped, expected = converter.wrap(frame), np.rot90(DECODED, quarter_turns)
    assert np.abs(wrapped.to_bgr() - expected.astype(int)).max() <= 1
    assert wrapped.shape == converter.convert(frame).shape


@pytest.mark.parametrize(("width", "pixel_format"), [(320, "yuv444p"), (319, "yuv420p"), (320, "yuv420p10le")])
def test_other_video_is_converted(width, pixel_format):
    frame = av.VideoFrame.from_ndarray(TEXTURE, "bgr24").reformat(width, 242, pixel_format)
    np.testing.assert_array_equal(FrameConverter().wrap(frame), FrameConverter().convert(frame))


@pytest.mark.parametrize("name", ["nv12", "i420"])
def test_step_agreement_with_bgr_on_real_video(name, exported, shared):
    sequence = read_sequences(shared / "sequences" / "evaluation" / "Crossing")[0]
    layouts = [encode_layouts(frame) for frame in islice(sequence.open_source(), 40)]
    frames = [cv2.cvtColor(layout["i420"][1], cv2.COLOR_YUV2BGR_I420) for layout in layouts]
    with (
        Tracker(exported("nanotrackv3"), "openvino", "fp32") as reference,
        Tracker(exported("nanotrackv3"), "openvino", "fp32", pixel_format=name) as tracker,
    ):
        expected = stack_boxes(track_frames(reference, frames, sequence.boxes[0]))
        first, *others = (layout[name][1] for layout in layouts)
        tracker.init(first, sequence.boxes[0])
        previous_boxes = [None, *expected[1:-1]]
        boxes = [tracker.update(frame, around=box).box for frame, box in zip(others, previous_boxes, strict=True)]
    assert compute_iou(boxes, expected[1:]).mean() > 0.99
