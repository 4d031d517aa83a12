"""Frames are read correctly from videos, image directories and 16-bit sources, or refused."""

import os
import shutil
import subprocess
import sys
import traceback
from contextlib import closing
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from camera import Camera
from helpers import stack_boxes, track_frames, write_images
from media import write_video

from siamedge.data.datasets import read_sequences
from siamedge.data.synthetic import SyntheticSequence
from siamedge.runtime import Tracker
from siamedge.runtime.boxes import compute_iou
from siamedge.runtime.bundle.settings import PointsSettings
from siamedge.runtime.errors import InputError
from siamedge.runtime.io import live
from siamedge.runtime.io.live import open_source
from siamedge.runtime.preprocessing.crop import Cropper
from siamedge.runtime.preprocessing.geometry import Rectangle, create_geometry

SCENE = SyntheticSequence(16, seed=1)
THERMAL_FRAMES = [cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY).astype(np.uint16) + 7000 for frame in SCENE]


def write_named_images(directory, names):
    """Each image is filled with ten times its index in `names`."""
    for index, name in enumerate(names):
        write_images((directory / name).parent, [np.full((16, 16), 10 * index, np.uint8)], Path(name).name)


def encode_video(path, frames, codec, pixel_format, audio_seconds=0.0):
    with av.open(str(path), "w") as container:
        video = container.add_stream(codec, 25)
        encoder = video.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = *frames[0].shape[:2], pixel_format
        audio = container.add_stream("libopus", 48000, layout="mono") if audio_seconds else None
        for frame in frames:
            container.mux(video.encode(av.VideoFrame.from_ndarray(frame, "gray16le" if frame.ndim == 2 else "bgr24")))
        container.mux(video.encode(None))
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, int(48000 * audio_seconds)), np.int16), "s16", "mono")
            silence.sample_rate, silence.pts = 48000, 0
            container.mux(audio.encode(silence) + audio.encode(None))


@pytest.mark.parametrize(
    ("frame_names", "stray_names"),
    [
        (["0.025.jpg", "0.05.jpg", "0.1.jpg", "1.jpg"], []),
        (["t_9.75s.png", "t_9.8s.png", "t_10.0s.png"], []),
        (["frame_0001.jpg", "frame_0002.JPEG", "frame_0010.jpg"], ["cover.jpg", "thumbnail.png"]),
        (["img/8_f3.jpg", "img/9_a07.jpg", "img/10_c.jpg"], ["1.jpg", "2.jpg"]),
    ],
)
def test_frames_are_ordered_by_value_without_stray_images(frame_names, stray_names, tmp_path):
    write_named_images(tmp_path, frame_names + stray_names)
    assert [frame[0, 0, 0] for frame in open_source(tmp_path)] == [10 * index for index in range(len(frame_names))]
    assert len(read_sequences(tmp_path)[0]) == len(frame_names)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["1.jpg", "2.jpg", "1.png", "2.png"], "1.jpg, 1.png"),
        (["1.jpg", "2.jpg", "1_mask.jpg", "2_mask.jpg"], "1.jpg, 1_mask.jpg"),
        (["left1.jpg", "left2.jpg", "right1.jpg", "right2.jpg"], "left1.jpg, right1.jpg"),
        (["1.jpg", "2.jpg", "2 (1).jpg"], r"2.jpg, 2 \(1\).jpg"),
        (["front.jpg", "back.jpg"], "back.jpg, front.jpg"),
        (["img/1.jpg", "img/2.jpg", "frames/1.jpg", "frames/2.jpg"], "frames, img"),
    ],
)
@pytest.mark.parametrize("read", [open_source, read_sequences])
def test_ambiguous_directory_error_names_the_files(read, names, message, tmp_path):
    write_named_images(tmp_path, names)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


def test_images_beside_a_video_are_not_its_frames(tmp_path):
    write_video(tmp_path / "video.mp4", [np.zeros((32, 32, 3), np.uint8)] * 5)
    write_named_images(tmp_path, ["cover.jpg", "poster.jpg"])
    assert len(list(open_source(tmp_path))) == 5
    write_named_images(tmp_path, ["shot1.jpg", "shot2.jpg"])
    with pytest.raises(InputError, match=r"video\.mp4 and shot1\.jpg, shot2\.jpg"):
        open_source(tmp_path)
    (tmp_path / "groundtruth.txt").write_text("1,2,3,4\n" * 5)
    assert read_sequences(tmp_path)[0].media == tmp_path / "video.mp4"


def test_multi_page_tiff_is_refused(tmp_path):
    assert cv2.imwritemulti(str(tmp_path / "stack.tif"), [np.zeros((16, 16), np.uint16)] * 60)
    for source in (tmp_path, tmp_path / "stack.tif"):
        with pytest.raises(InputError, match=r"stack\.tif is a multi-page TIFF"):
            list(open_source(source))


def test_decoded_frames_match_opencv(tmp_path):
    write_video(tmp_path / "clip.mp4", map(SCENE.render_frame, range(3)))
    capture = cv2.VideoCapture(str(tmp_path / "clip.mp4"))
    differences = [cv2.absdiff(frame, capture.read()[1]).mean() for frame in open_source(tmp_path / "clip.mp4")]
    assert len(differences) == 3
    assert max(differences) < 1.5  # Another build of libswscale may round differently.


def test_video_path_need_not_be_utf8(toy, tmp_path):
    write_video(tmp_path / "clip.mp4", map(SCENE.render_frame, range(3)))
    source, output = (tmp_path / os.fsdecode(name) for name in (b"caf\xe9.mp4", b"th\xe9.mp4"))
    shutil.copy(tmp_path / "clip.mp4", source)
    script = (
        "import sys; from siamedge.runtime import track; track(*sys.argv[1:3], [(9, 9, 40, 40)], video=sys.argv[3])"
    )
    subprocess.run(
        [sys.executable, "-c", script, toy, source, output], check=True
    )  # A subprocess, because the regression is a segmentation fault.
    assert len(list(open_source(output))) == 3


@pytest.mark.parametrize(("suffix", "codec"), [(".webm", "libvpx"), (".mkv", "mpeg4")])
def test_audio_may_be_longer_than_the_video(suffix, codec, tmp_path):
    encode_video(tmp_path / f"clip{suffix}", [np.zeros((32, 32, 3), np.uint8)] * 10, codec, "yuv420p", audio_seconds=1)
    assert len(list(open_source(tmp_path / f"clip{suffix}"))) == 10


def test_gray16_video_keeps_its_bit_depth(tmp_path):
    encode_video(tmp_path / "thermal.mkv", THERMAL_FRAMES[:2], "ffv1", "gray16le")
    np.testing.assert_array_equal(list(open_source(tmp_path / "thermal.mkv")), THERMAL_FRAMES[:2])


@pytest.mark.parametrize("defect", ["dead row", "distant spot", "adjacent spot", "drift", "offset jump"])
def test_16_bit_levels_ignore_outliers_and_follow_drift(defect, toy):
    frames = np.array(THERMAL_FRAMES)
    x, y = int(SCENE.boxes[0].x), int(SCENE.boxes[0].y)
    if defect == "dead row":
        frames[:, y // 4 * 4] = 0
    elif defect == "distant spot":
        frames[:, :16, :16] = 30_000
    elif defect == "adjacent spot":
        frames[:, y - 16 : y, x - 16 : x] = 30_000
    elif defect == "drift":
        frames += 60 * np.arange(len(frames), dtype=np.uint16)[:, None, None]
    else:
        frames[3:] -= 2000
    # The toy tracker tolerates low contrast, so compare the network's input too.
    crops = np.empty((2, 40, 40, 3), np.uint8)
    for frame, crop in zip((frames[0], THERMAL_FRAMES[0]), crops, strict=True):
        Cropper(frame, SCENE.boxes[0], create_geometry(PointsSettings())).crop_rectangle(
            frame, Rectangle(x, y + 1, 40, 40), crop
        )
    assert cv2.absdiff(*crops).mean() < 5
    with Tracker(toy) as tracker:
        assert compute_iou(stack_boxes(track_frames(tracker, frames, SCENE.boxes[0])), SCENE.boxes).mean() > 0.75


@pytest.mark.parametrize(
    "source", [Path("http://user:hunter2@host/x"), "user:hunter2@host", Path("http://host/x?auth=hunter2")]
)
@pytest.mark.parametrize("read", [open_source, read_sequences])
def test_missing_source_error_has_no_password(read, source):
    with pytest.raises(InputError, match="host") as caught:
        read(source)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_opening_a_source_keeps_the_opencv_log_level(tmp_path, monkeypatch):
    logging = getattr(cv2.utils, "logging", cv2)
    monkeypatch.delenv("OPENCV_FFMPEG_LOGLEVEL", raising=False)
    monkeypatch.setattr(live, "has_gstreamer", lambda: True)
    write_named_images(tmp_path / "images", ["1.jpg", "2.jpg"])
    write_video(tmp_path / "clip.mp4", [SCENE.render_frame(0)])
    previous_level = logging.setLogLevel(2)
    try:
        assert [len(list(open_source(tmp_path / name))) for name in ("images", "clip.mp4")] == [2, 1]
        with pytest.raises(InputError, match="Cannot open"):
            open_source("nonexistent ! appsink")
        assert logging.getLogLevel() == 2
        assert "OPENCV_FFMPEG_LOGLEVEL" not in os.environ
    finally:
        logging.setLogLevel(previous_level)


def test_network_stream_needs_no_opencv_thread_property(monkeypatch):
    monkeypatch.delattr(cv2, "CAP_PROP_N_THREADS", raising=False)
    with closing(Camera()) as camera, closing(iter(open_source(camera.address))) as frames:
        assert next(frames).shape == (360, 640, 3)


@pytest.mark.parametrize(
    ("source", "sensor_id", "mode"),
    [
        ("csi:0", 0, "width=1280,height=720,framerate=30/1"),
        ("csi:1,1920x1080@60", 1, "width=1920,height=1080,framerate=60/1"),
        ("csi:0@29.97", 0, "width=1280,height=720,framerate=2997/100"),
    ],
)
def test_csi_pipeline_delivers_bgrx_in_the_requested_mode(source, sensor_id, mode):
    assert live.build_csi_pipeline(source).startswith(
        f"nvarguscamerasrc sensor-id={sensor_id} ! video/x-raw(memory:NVMM),{mode} ! nvvidconv ! "
        "video/x-raw,format=BGRx ! appsink"
    )


def test_malformed_csi_source_is_refused():
    with pytest.raises(InputError, match="not a CSI source"):
        open_source("csi:0,1080p")
