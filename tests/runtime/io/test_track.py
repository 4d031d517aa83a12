"""`siamedge track`: its sources and outputs."""

import json
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import closing, contextmanager

import numpy as np
import pytest
from camera import Camera
from helpers import COMMAND, assert_refused, format_box_argument, run_command, write_images

from siamedge.data.synthetic import SyntheticSequence
from siamedge.runtime.boxes import compute_iou
from siamedge.runtime.errors import InputError
from siamedge.runtime.io.live import open_source
from siamedge.runtime.io.redaction import redact_credentials
from siamedge.runtime.io.video import VideoFile

SCENE = SyntheticSequence(60, seed=20)
BOX = format_box_argument(SCENE.boxes[0])


@pytest.fixture
def video(scenes):
    return scenes / "unseen" / "scene20" / "video.mp4"


def require_programs(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"{missing[0]} is not installed")


def run_ffmpeg(*arguments):
    require_programs("ffmpeg")
    subprocess.run(["ffmpeg", "-v", "error", *map(str, arguments)], check=True)


def test_track_writes_boxes_video_and_summary(toy, video, tmp_path):
    output_directory = tmp_path / "new földer"
    result = run_command(
        "track",
        toy,
        video,
        "--box",
        BOX,
        "-o",
        output_directory / "boxes.txt",
        "--video",
        output_directory / "out.mp4",
        "--json",
        output_directory / "run.json",
    )
    assert (result.returncode, result.stdout) == (0, "")
    rows = np.loadtxt(output_directory / "boxes.txt", delimiter=",")
    assert tuple(rows[0]) == SCENE.boxes[0]
    assert compute_iou(rows, SCENE.boxes).mean() > 0.7
    assert (
        len(list(VideoFile(output_directory / "out.mp4")))
        == json.loads((output_directory / "run.json").read_text())["frames"]
        == 60
    )
    assert sorted(path.name for path in output_directory.iterdir()) == ["boxes.txt", "out.mp4", "run.json"]


def test_several_boxes_give_mot_rows_and_json_lines(toy, video, tmp_path):
    result = run_command(
        "track", toy, video, "--box", BOX, "--box", "10,20,50,60", "-o", tmp_path / "mot.txt", "--jsonl"
    )
    rows, lines = np.loadtxt(tmp_path / "mot.txt", delimiter=","), list(map(json.loads, result.stdout.splitlines()))
    assert rows.shape == (120, 10)
    assert rows[1].tolist() == [1, 2, 11, 21, 50, 60, 1, -1, -1, -1]
    assert (lines[-1]["frame"], lines[-1]["id"], lines[0]["state"]) == (59, 2, "tracking")


def test_image_directory_ignores_unrelated_files(tmp_path):
    directory = tmp_path / "mes vidéos 100%"
    write_images(directory, (np.full((8, 8), 1000 * index, np.uint16) for index in range(1, 13)), "{}.PNG")
    for unrelated_name in ("._1.PNG", "Thumbs.db", "notes.txt"):
        (directory / unrelated_name).write_bytes(b"x")
    assert [frame[0, 0, 0] for frame in open_source(str(directory))] == list(range(1000, 13000, 1000))


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_truncated_image_is_an_error(suffix, tmp_path):
    write_images(tmp_path, map(SCENE.render_frame, range(3)), "{}" + suffix)
    (tmp_path / f"2{suffix}").write_bytes((tmp_path / f"2{suffix}").read_bytes()[:9000])
    with pytest.raises(InputError, match=f"2{suffix} is damaged"):
        list(open_source(tmp_path))


def test_rotation_tag_is_applied(video, tmp_path):
    require_programs("ffmpeg")
    try:
        run_ffmpeg("-display_rotation", 90, "-i", video, "-c", "copy", tmp_path / "phone.MOV")
    except subprocess.CalledProcessError:  # Before FFmpeg 6.
        run_ffmpeg("-i", video, "-c", "copy", "-metadata:s:v", "rotate=90", tmp_path / "phone.MOV")
    assert next(iter(open_source(tmp_path / "phone.MOV"))).shape == (640, 360, 3)


@pytest.mark.parametrize("suffix", [".mp4", ".avi", ".mkv"])
def test_truncated_video_keeps_previous_output(suffix, toy, video, tmp_path):
    truncated_video = tmp_path / f"cut{suffix}"
    run_ffmpeg("-i", video, "-c", "copy", *(["-movflags", "faststart"] if suffix == ".mp4" else []), truncated_video)
    truncated_video.write_bytes(truncated_video.read_bytes()[: truncated_video.stat().st_size * 2 // 3])
    (tmp_path / "boxes.txt").write_text("earlier")
    assert_refused(
        run_command("track", toy, truncated_video, "--box", BOX, "-o", tmp_path / "boxes.txt"),
        "ends after",
        "boxes.partial.txt",
    )
    assert (tmp_path / "boxes.txt").read_text() == "earlier"
    assert 20 < len(np.loadtxt(tmp_path / "boxes.partial.txt", delimiter=",")) < 60


def test_complete_videos_with_inexact_declared_length_are_accepted(video, tmp_path):
    run_ffmpeg("-ss", 0.3, "-i", video, "-c", "copy", tmp_path / "trimmed.mp4")
    run_ffmpeg("-i", video, "-vf", r"select=lt(n\,10)+gt(n\,40)", "-vsync", "vfr", tmp_path / "uneven.mkv")
    run_ffmpeg("-i", video, "-c", "copy", tmp_path / "padded.avi")
    assert [len(list(VideoFile(tmp_path / name))) for name in ("trimmed.mp4", "uneven.mkv", "padded.avi")] == [
        51,
        29,
        60,
    ]


def test_invalid_arguments_are_refused(toy, video, tmp_path):
    (tmp_path / "text.mp4").write_text("not a video\n" * 99)
    original_bytes = video.read_bytes()
    for arguments, expected_message in [
        ((tmp_path / "text.mp4", "--box", BOX), "not a video"),
        ((video.with_name("groundtruth.txt"), "--box", BOX), "not a video"),
        ((tmp_path / "absent.mp4", "--box", BOX), "does not exist"),
        ((video, "--box", "1,2,3"), "four numbers"),
        ((video, "--box", "900,2,3,4"), "outside"),
        ((video,), "no box"),
        ((video, "--box", BOX, "--video", video), "also an input"),
        ((video, "--box", BOX, "--video", tmp_path / "out.gif"), ".mp4"),
        ((video, "--box", BOX, "-o", tmp_path), "is a directory"),
    ]:
        assert_refused(run_command("track", toy, *arguments), expected_message)
    assert_refused(run_command("track", tmp_path, video, "--box", BOX), "not a bundle")
    assert video.read_bytes() == original_bytes


@pytest.fixture
def camera():
    with closing(Camera()) as running:
        yield running


def test_slow_reader_gets_latest_frame_and_dropped_count(camera):
    source = open_source(camera.address)
    with closing(iter(source)) as frames:
        first, dropped = Camera.decode_frame_number(next(frames)), source.dropped
        time.sleep(15 * Camera.FRAME_SECONDS)
        camera.stalled = True
        time.sleep(0.5)
        last = Camera.decode_frame_number(next(frames))
    assert last >= camera.sent_count - 1
    assert source.dropped - dropped == last - first - 1 > 0


def test_stream_reconnects_after_server_restart(camera):
    source = open_source(camera.address, give_up=30)
    with closing(iter(source)) as frames:
        next(frames)
        camera.close()
        time.sleep(0.5)
        with closing(Camera(camera.port)) as restarted_camera:
            restarted_camera.sent_count = 4000
            assert max(Camera.decode_frame_number(next(frames)) for _ in range(3)) > 4000
    assert source.reconnection_count >= 1


def test_authenticated_rtsp_reconnects_after_server_restart(video, tmp_path):
    require_programs("mediamtx", "ffmpeg")
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unused_socket.getsockname()[1]}"
    address = f"rtsp://admin:hunter2@{host}/live"
    publish_command = f"ffmpeg -v error -re -stream_loop 20 -i {video} -c:v libx264 -tune zerolatency -g 10"
    settings = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {
        "rtspAddress": host,
        "rtspTransports": ["tcp"],
        "authInternalUsers": [
            {"user": "admin", "pass": "hunter2", "permissions": [{"action": "publish"}, {"action": "read"}]}
        ],
        "paths": {"live": {"runOnInit": f"{publish_command} -rtsp_transport tcp -f rtsp {address}"}},
    }
    (tmp_path / "server.yml").write_text(json.dumps(settings))

    @contextmanager
    def run_server():
        with subprocess.Popen(["mediamtx", "server.yml"], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert any("is publishing" in line for line in server.stdout)
                yield
            finally:
                server.send_signal(signal.SIGINT)

    with run_server():
        source = open_source(address, give_up=30)
        frames = iter(source)
        assert next(frames).shape == (360, 640, 3)
    with run_server(), closing(frames):
        assert len({next(frames).tobytes() for _ in range(10)}) > 5
    assert source.reconnection_count >= 1


def test_a_stalled_stream_times_out(camera):
    with closing(iter(open_source(camera.address, timeout=1, give_up=1.5))) as frames:
        next(frames)
        camera.stalled = True
        with pytest.raises(InputError, match=r"no frame for 1\.5 s"):
            list(frames)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, "closed pipe"])
def test_stopped_live_run_leaves_complete_outputs_and_no_password(ending, toy, camera, tmp_path):
    outputs = ["-o", tmp_path / "boxes.txt", "--video", tmp_path / "out.mp4", "--json", tmp_path / "run.json"]
    arguments = [*COMMAND, "track", toy, camera.address, "--box", BOX, "--jsonl", *outputs]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert all(json.loads(process.stdout.readline())["state"] == "tracking" for _ in range(8))
        process.stdout.close() if ending == "closed pipe" else process.send_signal(ending)
        errors = process.stderr.read()
    assert process.returncode == 0, errors
    assert len(np.loadtxt(tmp_path / "boxes.txt", delimiter=",")) == len(list(VideoFile(tmp_path / "out.mp4"))) >= 8
    assert "hunter2" not in errors + (tmp_path / "run.json").read_text()


def test_a_refused_connection_hides_the_password(toy):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = run_command(
            "track", toy, f"rtsp://admin:hunter2@127.0.0.1:{unused.getsockname()[1]}/live", "--box", BOX
        )
    assert_refused(result, "Cannot open rtsp://***@127.0.0.1")
    assert "hunter2" not in result.stderr


@pytest.mark.parametrize(
    "address",
    [
        "rtsp://u:hunter2@host/live",
        "rtsp://u:a@b/c hunter2@host/live",
        "http://host/video?user=u&pwd=hunter2",
        "rtsp://host:554/user=admin&password=hunter2&channel=1",
        "rtspsrc location=rtsp://host/live user-id=u user-pw='a hunter2' ! appsink",
    ],
)
def test_credentials_are_redacted(address):
    assert "hunter2" not in redact_credentials(address)
    assert "host" in redact_credentials(address)


def test_preview_window_accepts_dragged_box(toy, camera, tmp_path):
    require_programs("Xvfb", "xdotool")
    pytest.importorskip("tkinter")
    with subprocess.Popen(
        ["Xvfb", "-displayfd", "1", "-screen", "0", "1024x768x24"], stdout=subprocess.PIPE, text=True
    ) as screen:
        try:
            environment = os.environ | {"DISPLAY": f":{screen.stdout.readline().strip()}"}

            def run_xdotool(*arguments):
                return subprocess.check_output(
                    ["xdotool", *map(str, arguments)], env=environment, text=True, timeout=60
                )

            arguments = [*COMMAND, "track", toy, camera.address, "--show"]
            with subprocess.Popen(arguments, env=environment, stdout=subprocess.PIPE, text=True) as process:
                watchdog = threading.Timer(60, process.kill)
                watchdog.start()
                window = run_xdotool("search", "--sync", "--onlyvisible", "--name", "SiamEdge").split()[0]
                run_xdotool(
                    "mousemove",
                    "-w",
                    window,
                    160,
                    150,
                    "mousedown",
                    1,
                    "mousemove",
                    "-w",
                    window,
                    100,
                    80,
                    "mouseup",
                    1,
                )
                rows = [process.stdout.readline() for _ in range(5)]
                run_xdotool("windowfocus", window, "key", "q")
                process.communicate()
                watchdog.cancel()
        finally:
            screen.terminate()
    assert (process.returncode, rows[0]) == (0, "100.000,80.000,60.000,70.000\n")
