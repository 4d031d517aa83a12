"""Writers of tracking results: text rows and an annotated video."""

import json
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Literal, TextIO, cast

import av
import cv2
import numpy as np

from siamedge.runtime.boxes import format_box
from siamedge.runtime.errors import InputError
from siamedge.runtime.files import is_stream
from siamedge.runtime.io.container import open_container
from siamedge.runtime.io.layout import ANNOTATED_VIDEO_TAG
from siamedge.runtime.preprocessing.frames import Frame
from siamedge.runtime.preprocessing.pixels import convert_to_bgr, estimate_levels
from siamedge.runtime.tracking.state import TrackingResult

Results = Mapping[int, TrackingResult]
RowFormat = Literal["boxes", "mot", "jsonl"]
COLORS = {"tracking": (80, 220, 60), "uncertain": (0, 200, 255), "lost": (60, 60, 240)}
CODECS = {".mp4": "mpeg4", ".m4v": "mpeg4", ".mov": "mpeg4", ".mkv": "mpeg4", ".avi": "mjpeg"}
BITS_PER_PIXEL = 1.5
MAX_TIME_BASE_DENOMINATOR = 65535  # MPEG-4's limit.


def write_rows(file: TextIO, row_format: RowFormat, index: int, results: Results) -> None:
    """Write and flush the rows of frame `index` in one call, so that a reader never gets a partial row."""
    file.write(
        "".join(f"{_format_row(row_format, index, target_id, result)}\n" for target_id, result in results.items())
    )
    file.flush()


def _format_row(row_format: RowFormat, index: int, target_id: int, result: TrackingResult) -> str:
    x, y, w, h = result.box
    if row_format == "boxes":
        return format_box(result.box)
    if row_format == "mot":  # MOTChallenge counts frames and pixels from 1.
        return f"{index + 1},{target_id},{format_box((x + 1, y + 1, w, h))},{result.confidence:.3f},-1,-1,-1"
    box = [round(value, 3) for value in result.box]
    scores = {"score": round(result.score, 4), "confidence": round(result.confidence, 4)}
    return json.dumps({"frame": index, "id": target_id, "box": box, "state": result.state, **scores})


def draw_results(frame: Frame, results: Results, caption: str = "") -> np.ndarray:
    """Return a BGR copy of `frame` with each result's box and state, and `caption`."""
    image = convert_to_bgr(frame, estimate_levels(frame)).copy()
    scale = max(0.45, image.shape[0] / 900)
    thickness = max(1, round(2 * scale))
    for target_id, result in results.items():
        x, y, w, h = map(round, result.box)
        label = result.state if len(results) == 1 else f"{target_id} {result.state}"
        cv2.rectangle(image, (x, y), (x + w, y + h), COLORS[result.state], thickness + 1)
        origin = (max(x, 0), max(y - 6, round(24 * scale)))
        cv2.putText(image, label, origin, cv2.FONT_HERSHEY_SIMPLEX, scale, COLORS[result.state], thickness, cv2.LINE_AA)
    if caption:
        cv2.putText(image, caption, (8, round(32 * scale)), cv2.FONT_HERSHEY_SIMPLEX, scale, (255, 255, 255), thickness)
    return image


def check_video_name(path: Path) -> None:
    """Raise an InputError if the suffix of `path` is not a supported video container."""
    if path.suffix.lower() not in CODECS:
        raise InputError(f"Cannot write the video {path}. End its name with one of {', '.join(CODECS)}.")


class AnnotatedVideoWriter:
    """Draws and encodes in a thread, one frame behind the tracker."""

    def __init__(self, path: Path, fps: float, first_frame: Frame) -> None:
        self._path, self._frame_count = path, 0
        codec = CODECS[path.suffix.lower()]
        rate = Fraction(fps).limit_denominator(MAX_TIME_BASE_DENOMINATOR // math.ceil(fps))
        with self._translate_errors():
            self._container = av.open(str(path.absolute()), "w")
            self._container.metadata["comment"] = ANNOTATED_VIDEO_TAG
            self._stream = cast(av.VideoStream, self._container.add_stream(codec, rate, {"qmin": "3"}))
            encoder = self._stream.codec_context
            encoder.height, encoder.width = first_frame.shape[:2]
            encoder.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
            encoder.bit_rate = min(round(BITS_PER_PIXEL * encoder.width * encoder.height * fps), 1 << 30)
            encoder.bit_rate_tolerance = encoder.bit_rate * math.ceil(1 / fps)
        self._pool = ThreadPoolExecutor(1, "siamedge-write")
        self._pending: Future[None] | None = None

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            raise InputError(f"Cannot write the video {self._path}: {error.strerror}.") from error

    def _encode_frame(self, frame: Frame, results: Results) -> None:
        video_frame = av.VideoFrame.from_ndarray(draw_results(frame, results), format="bgr24")
        video_frame.pts = self._frame_count
        self._container.mux(self._stream.encode(video_frame))
        self._frame_count += 1

    def _wait_for_encoder(self) -> None:
        if self._pending:
            self._pending.result()

    def write(self, frame: Frame, results: Results) -> None:
        """Queue `frame` with its `results`.

        Raises:
            InputError: If writing the previous frame failed.
        """
        with self._translate_errors():
            self._wait_for_encoder()
        self._pending = self._pool.submit(self._encode_frame, frame, results)

    def close(self) -> None:
        """Finish the file.

        Raises:
            InputError: If a write failed, or the file does not hold every frame.
        """
        self._pool.shutdown()
        with self._translate_errors():
            with closing(self._container):
                self._wait_for_encoder()
                self._container.mux(self._stream.encode(None))
            if self._frame_count and not is_stream(self._path) and self._count_packets() != self._frame_count:
                raise InputError(f"Cannot write the video {self._path} completely. Check the free space on its disk.")

    def _count_packets(self) -> int:
        """Read the file back, because a muxer can ignore an error in its last buffered write."""
        if not (container := open_container(str(self._path.absolute()))):
            return 0
        with container:
            return sum(packet.size > 0 and not packet.is_corrupt for packet in container.demux())
