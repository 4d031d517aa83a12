"""Opening and decoding video files and network streams with PyAV."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from siamedge.runtime.preprocessing.frames import Frame
from siamedge.runtime.preprocessing.yuv import YuvFrame

DEFAULT_FPS = 30.0
# Demuxers whose header stores the duration of the longest stream, and no frame count.
DURATION_FORMATS = {"matroska,webm", "flv", "asf"}
MAX_MISSING_SECONDS = 0.25
# A DTS or PTS, with the packet's duration, is rounded to the stream's time base.
MAX_MISSING_FRAMES = 0.75
# By FFmpeg's AVColorSpace. Its own conversion takes an untagged video (2) for BT.601 too.
COLOR_MATRICES = {1: "bt709", 2: "bt601", 5: "bt601", 6: "bt601", 9: "bt2020"}
FULL_COLOR_RANGE = 2  # AVCOL_RANGE_JPEG


def open_container(address: str, timeout: float = 30.0) -> InputContainer | None:
    """Open the absolute path or URL `address`, with a `timeout` in seconds for opening and for each read.

    Returns:
        The container, or None if it has no video stream or cannot be opened. FFmpeg's error is dropped because it
        quotes `address`, credentials included.
    """
    options: dict[str, Any] = {"timeout": timeout}
    if address.lower().startswith("rtsp"):
        options["container_options"] = {"rtsp_flags": "prefer_tcp"}  # UDP drops packets, and so damages frames.
    with suppress(av.FFmpegError):
        try:
            container = av.open(address, "r", **options)
        except UnicodeDecodeError:  # Only older PyAV releases, the last for Python 3.10, reject such metadata.
            options["metadata_errors"] = "replace"
            container = av.open(address, "r", **options)
        if container.streams.video and container.format.name != "tty":  # FFmpeg renders a text file as video.
            return container
        container.close()
    return None


def get_frame_rate(stream: av.VideoStream) -> float:
    """Return the FPS. `average_rate` counts an AVI's empty packets, and `guessed_rate` can be a multiple."""
    rates = (float(rate) for rate in (stream.average_rate, stream.guessed_rate) if rate)
    return min((rate for rate in rates if 0 < rate <= 1000), default=DEFAULT_FPS)


class FrameConverter:
    """Converts decoded frames to upright arrays of the first frame's size."""

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()
        self._geometry: tuple[int, int, int] | None = None

    def _get_geometry(self, frame: av.VideoFrame) -> tuple[int, int, int]:
        self._geometry = self._geometry or (frame.width, frame.height, round(frame.rotation / 90))
        return self._geometry

    def wrap(self, frame: av.VideoFrame) -> Frame:
        """Return a view of the planes of an 8-bit 4:2:0 `frame`, or `convert(frame)` for any other."""
        width, height, quarter_turns = self._get_geometry(frame)
        format_name, matrix = frame.format.name, COLOR_MATRICES.get(frame.colorspace)
        is_supported = format_name in ("yuv420p", "yuvj420p") and (frame.width, frame.height) == (width, height)
        if not is_supported or matrix is None or width % 2 or height % 2 or frame.planes[0].line_size < 0:
            return self.convert(frame)
        planes = [
            np.ndarray((plane.height, plane.width), np.uint8, memoryview(plane), strides=(plane.line_size, 1))
            for plane in frame.planes
        ]
        planes = [np.rot90(plane, quarter_turns) for plane in planes] if quarter_turns else planes
        full_range = format_name == "yuvj420p" or frame.color_range == FULL_COLOR_RANGE
        return YuvFrame(planes, "i420", matrix=matrix, full_range=full_range)

    def convert(self, frame: av.VideoFrame) -> np.ndarray:
        """Return uint8 BGR, or uint16 for gray frames of over 8 bits and color frames of over 10."""
        width, height, quarter_turns = self._get_geometry(frame)
        bit_depth = frame.format.components[0].bits
        if frame.format.name.startswith("gray") and bit_depth > 8:
            pixel_format = "gray16le"
        else:
            pixel_format = "rgb48le" if bit_depth > 10 else "bgr24"
        # With bicubic chroma interpolation the pixels equal those of cv2.VideoCapture.
        converted = self._reformatter.reformat(frame, width, height, pixel_format, interpolation="BICUBIC", threads=1)
        pixels = converted.to_ndarray()[..., ::-1] if pixel_format == "rgb48le" else converted.to_ndarray()
        return np.ascontiguousarray(np.rot90(pixels, quarter_turns))


class FileDecoder:
    """Decodes the first video stream of `container` once, and records whether it was complete."""

    def __init__(self, container: InputContainer) -> None:
        self._container, self._stream = container, container.streams.video[0]
        self._stream.codec_context.thread_type = "AUTO"
        self._packet_count = 0
        self._end_seconds: dict[int, float] = {}
        self.is_damaged = False

    def decode_frames(self) -> Iterator[av.VideoFrame]:
        """Yield the frames up to the first damaged packet, and demultiplex the rest for `is_truncated`."""
        has_frame, has_index = False, self._stream.frames > 0
        for packet in self._read_packets():
            self.is_damaged |= has_index and packet.is_corrupt
            if not self.is_damaged:
                try:
                    for frame in self._stream.decode(packet):
                        has_frame = True
                        yield frame
                except av.FFmpegError:  # A captured broadcast can start before its first key frame.
                    self.is_damaged = has_frame or has_index

    def _read_packets(self) -> Iterator[av.Packet]:
        try:
            for packet in self._container.demux():
                assert packet.stream is not None
                index, timestamp = packet.stream.index, packet.dts if packet.pts is None else packet.pts
                if timestamp is not None and packet.time_base:
                    end_seconds = float((timestamp + (packet.duration or 0)) * packet.time_base)
                    self._end_seconds[index] = max(self._end_seconds.get(index, 0), end_seconds)
                if index == self._stream.index:
                    self._packet_count += packet.size > 0
                    yield packet
        except av.FFmpegError:
            self.is_damaged = True

    def is_truncated(self) -> bool:
        """Return whether the packets ended before the length that the container's header declares."""
        stream, format_name = self._stream, self._container.format.name
        frame_seconds = 1 / get_frame_rate(stream)
        if format_name in DURATION_FORMATS:
            missing_seconds = (self._container.duration or 0) / av.time_base - max(
                self._end_seconds.values(), default=0
            )
            return missing_seconds > MAX_MISSING_SECONDS + frame_seconds
        # Fewer packets than declared are valid where an edit list hides some, or an AVI has empty ones.
        duration = (stream.frames if format_name == "avi" else stream.duration or 0) * (stream.time_base or 0)
        missing_seconds = float(duration) - self._end_seconds.get(stream.index, 0)
        return self._packet_count < stream.frames and missing_seconds > MAX_MISSING_FRAMES * frame_seconds
