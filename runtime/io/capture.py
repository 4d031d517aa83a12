"""One connection to a live source: PyAV for network streams, OpenCV for cameras and GStreamer pipelines."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

import av
import cv2
import numpy as np

from siamedge.runtime.io.container import DEFAULT_FPS, FrameConverter, get_frame_rate, open_container

_log_level_lock = threading.Lock()


class Capture(Protocol):
    """An open connection to a live source."""

    is_open: bool
    fps: float
    has_length: bool
    """Whether the source declares a length, as a file does."""

    def read_frame(self) -> np.ndarray | None:
        """Return the next frame, or None after a timeout, an error or the end of the source."""

    def close(self) -> None: ...


class NetworkCapture:
    """Reads the stream at `url`, with a `timeout` in seconds."""

    def __init__(self, url: str, timeout: float) -> None:
        self._container = open_container(url, timeout)
        self.is_open = self._container is not None
        self.fps = get_frame_rate(self._container.streams.video[0]) if self._container else DEFAULT_FPS
        self.has_length = bool(self._container and self._container.duration)
        self._frames = self._decode_frames()

    def _decode_frames(self) -> Iterator[np.ndarray]:
        if not self._container:
            return
        stream, converter = self._container.streams.video[0], FrameConverter()
        stream.codec_context.thread_type = "SLICE"  # Each frame thread would add one frame of latency.
        with suppress(av.FFmpegError):
            for packet in self._container.demux(stream):
                with suppress(av.InvalidDataError):  # After packet loss, decoding resumes at the next key frame.
                    yield from map(converter.convert, stream.decode(packet))

    def read_frame(self) -> np.ndarray | None:
        return next(self._frames, None)

    def close(self) -> None:
        self._frames = iter(())
        if self._container:
            self._container.close()


@contextmanager
def _suppress_opencv_logging() -> Iterator[None]:
    """OpenCV logs a pipeline that it cannot open, credentials included. The host's level is restored afterwards."""
    logging = getattr(cv2.utils, "logging", cv2)  # It moved between releases.
    with _log_level_lock:
        previous_level = logging.setLogLevel(0)
        try:
            yield
        finally:
            logging.setLogLevel(previous_level)


class OpenCVCapture:
    """Reads a camera or a GStreamer pipeline through the OpenCV backend `api`."""

    def __init__(self, address: str | int, api: int, timeout: float) -> None:
        parameters = []
        # Before OpenCV 4.7, the GStreamer backend has no timeouts, and unsupported parameters are an error.
        if api == cv2.CAP_GSTREAMER and (cv2.getVersionMajor(), cv2.getVersionMinor()) >= (4, 7):
            timeout_ms = int(timeout * 1e3)
            parameters = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, timeout_ms, cv2.CAP_PROP_READ_TIMEOUT_MSEC, timeout_ms]
        with _suppress_opencv_logging():
            self._capture = cv2.VideoCapture(address, api, parameters)
            self.is_open = self._capture.isOpened()
            fps, frame_count = map(self._capture.get, (cv2.CAP_PROP_FPS, cv2.CAP_PROP_FRAME_COUNT))
        self.fps, self.has_length = fps if 0 < fps <= 1000 else DEFAULT_FPS, frame_count > 0
        self.frame_count = max(int(frame_count), 0)

    def read_frame(self) -> np.ndarray | None:
        return self._capture.read()[1]

    def close(self) -> None:
        self._capture.release()
