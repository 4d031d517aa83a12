"""Cameras, network streams and GStreamer pipelines. The reader always gets the newest frame."""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing
from fractions import Fraction
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from siamedge.runtime import defaults
from siamedge.runtime.errors import InputError
from siamedge.runtime.io.capture import Capture, NetworkCapture, OpenCVCapture
from siamedge.runtime.io.container import MAX_MISSING_SECONDS
from siamedge.runtime.io.redaction import redact_credentials
from siamedge.runtime.io.video import FrameSource, VideoFile, open_file_source

log = logging.getLogger("siamedge")

CSI_SOURCE = re.compile(r"csi(?::(\d+))?(?:,([1-9]\d*)[x×]([1-9]\d*))?(?:,?@([1-9]\d*(?:\.\d+)?))?")
BACKOFF_RANGE_SECONDS = (0.1, 2.0)


def build_csi_pipeline(source: str) -> str:
    """Return the GStreamer pipeline for `csi[:SENSOR][,WIDTHxHEIGHT][@FPS]`. The default is csi:0,1280x720@30.

    The hardware converter delivers BGRx, which the tracker reads as it is, so the CPU converts no frame.
    """
    if not (match := CSI_SOURCE.fullmatch(source)):
        raise InputError(
            f"{redact_credentials(source)} is not a CSI source. Write csi:0, or for example csi:0,1920x1080@60."
        )
    sensor_id, width, height, fps = match[1] or 0, match[2] or 1280, match[3] or 720, Fraction(match[4] or 30)
    return (
        f"nvarguscamerasrc sensor-id={sensor_id} ! video/x-raw(memory:NVMM),width={width},height={height},"
        f"framerate={fps.numerator}/{fps.denominator} ! nvvidconv ! video/x-raw,format=BGRx ! "
        "appsink drop=true max-buffers=1 sync=false"
    )


def has_gstreamer() -> bool:
    """Return whether OpenCV was built with GStreamer."""
    return bool(cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER))


def open_source(
    source: str | int | Path,
    *,
    timeout: float = defaults.STREAM_TIMEOUT_SECONDS,
    give_up: float = defaults.STREAM_GIVE_UP_SECONDS,
    stop: threading.Event | None = None,
) -> FrameSource:
    """Open a recorded or live source of frames.

    Args:
        source: A file or directory, a camera's index or device, a CSI source, a stream URL or a GStreamer pipeline.
        timeout: The seconds without a frame after which a live source is reopened.
        give_up: The seconds without a frame after which iterating over a live source raises an InputError.
        stop: An event that ends the iteration over a live source.

    Raises:
        InputError: If `source` cannot be opened. The message has no credentials.
    """
    text = str(source)
    exists = os.path.exists(text)  # noqa: PTH110 (Path.exists raises for a long name, and quotes it)
    name = redact_credentials(text)
    connect: Callable[[], Capture]
    if isinstance(source, int) or (text.isdecimal() and not exists):
        name, connect = f"camera {text}", partial(OpenCVCapture, int(text), cv2.CAP_ANY, timeout)
    elif text.startswith("/dev/video") and text.isascii():
        connect = partial(OpenCVCapture, text, cv2.CAP_V4L2, timeout)
    elif isinstance(source, Path) or exists:
        return open_file_source(Path(source))
    elif re.match(r"csi($|[:,@])", text):
        connect = _prepare_pipeline(build_csi_pipeline(text), timeout)
    elif re.match(r"\w+://", text):
        connect = partial(NetworkCapture, text, timeout)
    elif "!" in text and "appsink" in text:
        connect = _prepare_pipeline(text, timeout)
    elif " ! " in text or "://" in text:
        raise InputError(f"{name} is not a file, a URL or a complete pipeline. End a pipeline with '! appsink'.")
    else:
        return open_file_source(Path(text))
    stream = LiveStream(connect, name, timeout, give_up, stop or threading.Event())
    if stream.capture.has_length and text.startswith("http"):
        stream.capture.close()
        return VideoFile(text, name)
    if stream.capture.has_length and "filesrc" in text and isinstance(stream.capture, OpenCVCapture):
        return FilePipeline(stream.capture, name)
    return stream


def _prepare_pipeline(pipeline: str, timeout: float) -> Callable[[], Capture]:
    if not has_gstreamer():
        raise InputError("This OpenCV has no GStreamer (pip builds never do). Use the system's; see 'siamedge doctor'.")
    if pipeline != pipeline.encode(errors="replace").decode():  # OpenCV's binding crashes on it.
        raise InputError("The GStreamer pipeline is not valid UTF-8. Rename the file that it reads.")
    return partial(OpenCVCapture, pipeline, cv2.CAP_GSTREAMER, timeout)


class FilePipeline(FrameSource):
    """A GStreamer pipeline that reads a file. No frame is dropped."""

    def __init__(self, capture: OpenCVCapture, name: str) -> None:
        self._capture, self.name, self.fps, self.length = capture, name, capture.fps, capture.frame_count

    def __iter__(self) -> Generator[np.ndarray, None, None]:
        frame_count, declared_count = 0, self._capture.frame_count
        with closing(self._capture):
            while (frame := self._capture.read_frame()) is not None:
                frame_count += 1
                yield frame
        if declared_count - frame_count > MAX_MISSING_SECONDS * self.fps:
            raise InputError(f"{self.name} ends after {frame_count} of its {declared_count} frames. Check the file.")


class LiveStream(FrameSource):
    """Reconnects after a read of `timeout` seconds, and fails after `total_timeout` seconds without a frame."""

    is_live = True

    def __init__(
        self, connect: Callable[[], Capture], name: str, timeout: float, total_timeout: float, stop: threading.Event
    ) -> None:
        self._connect, self.name, self._timeout, self._total_timeout, self._stop = (
            connect,
            name,
            timeout,
            total_timeout,
            stop,
        )
        self._frame_available = threading.Condition()
        self._latest_frame: np.ndarray | None = None
        self._closed = threading.Event()
        self.reconnection_count = 0
        self.capture = connect()
        if not self.capture.is_open:
            raise InputError(f"Cannot open {self.name}. Check that it is on, and the address and password.")
        self.fps = self.capture.fps

    def _receive_frames(self) -> None:
        backoff_seconds = BACKOFF_RANGE_SECONDS[0]
        while not self._closed.is_set():
            if (frame := self.capture.read_frame()) is not None:
                backoff_seconds = BACKOFF_RANGE_SECONDS[0]
                with self._frame_available:
                    self._dropped_count += self._latest_frame is not None
                    self._latest_frame = frame
                    self._frame_available.notify()
                continue
            self.capture.close()
            if backoff_seconds == BACKOFF_RANGE_SECONDS[0]:
                self.reconnection_count += 1
                log.warning("Lost %s. Reconnecting.", self.name)
            if not self._closed.wait(backoff_seconds):
                self.capture = self._connect()
            backoff_seconds = min(2 * backoff_seconds, BACKOFF_RANGE_SECONDS[1])
        self.capture.close()

    def __iter__(self) -> Generator[np.ndarray, None, None]:
        self._dropped_count = 0
        receiver = threading.Thread(target=self._receive_frames, name="siamedge-live", daemon=True)
        receiver.start()
        try:
            while (frame := self._wait_for_frame()) is not None:
                yield frame
        finally:
            self._closed.set()
            receiver.join(self._timeout + 1)

    def _wait_for_frame(self) -> np.ndarray | None:
        deadline = time.monotonic() + self._total_timeout
        with self._frame_available:
            while self._latest_frame is None and not self._stop.is_set():
                if time.monotonic() > deadline:
                    raise InputError(
                        f"{self.name} gave no frame for {self._total_timeout:g} s. Check it, or increase `give_up`."
                    )
                self._frame_available.wait(0.1)
            frame, self._latest_frame, self.dropped = self._latest_frame, None, self._dropped_count
        return frame
