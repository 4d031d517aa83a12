"""Running a bundle over a source, as `siamedge track` does."""

import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from siamedge.runtime import defaults
from siamedge.runtime.boxes import Box, list_box_rows, validate_boxes
from siamedge.runtime.bundle.overrides import override_settings
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.bundle.settings import FrozenModel
from siamedge.runtime.errors import InputError, SiamEdgeError
from siamedge.runtime.files import IncrementalOutput
from siamedge.runtime.io.layout import GROUND_TRUTH_FILE
from siamedge.runtime.io.live import open_source
from siamedge.runtime.io.overwrite import check_outputs
from siamedge.runtime.io.video import FileFrameSource, FrameSource, read_ahead
from siamedge.runtime.io.writers import AnnotatedVideoWriter, Results, RowFormat, check_video_name, write_rows
from siamedge.runtime.options import RunOptions
from siamedge.runtime.preprocessing.frames import Frame
from siamedge.runtime.progress import create_progress_bar
from siamedge.runtime.tracker import MAX_TARGETS, MultiTracker, Tracker
from siamedge.runtime.tracking.state import TrackingResult, TrackState

if TYPE_CHECKING:
    from siamedge.runtime.io.preview import PreviewWindow


FrameWriter = Callable[[int, Frame, Results], None]


class TrackingSummary(FrozenModel):
    """The statistics of one `track` call, and the files that it wrote."""

    source: str
    variant: str
    frames: int
    dropped: int
    lost: int
    """The count of frames in which at least one target was lost."""
    update_ms: float
    fps: float
    """The throughput of the whole run, including reading and writing."""
    finished: bool
    """False if a recording was stopped before its end."""
    written: tuple[str, ...]


def track(
    bundle: Bundle | str | Path,
    source: str | int | Path,
    boxes: Iterable[Iterable[float]] = (),
    options: RunOptions | None = None,
    *,
    output: str | Path | None = None,
    video: str | Path | None = None,
    stream: TextIO | None = None,
    jsonl: bool = False,
    show: bool = False,
    recover: bool = False,
    confidence: bool = True,
    settings: Mapping[str, Any] | None = None,
    timeout: float = defaults.STREAM_TIMEOUT_SECONDS,
    give_up: float = defaults.STREAM_GIVE_UP_SECONDS,
    stop: threading.Event | None = None,
) -> TrackingSummary:
    """Track `boxes` from the first frame until `source` ends, `stop` is set or `stream` is closed.

    Files are written as NAME.partial.EXT, and renamed when the run succeeds.

    Args:
        bundle: The bundle, or its path.
        source: A video, a directory of images, a camera index, a CSI source, a stream URL or a GStreamer pipeline.
        boxes: The x, y, w, h of each target in the first frame.
        options: The variant to run, and how.
        output: The file for the rows: x,y,w,h for one target, and MOTChallenge rows for several.
        video: The file for an annotated video.
        stream: A text stream that receives each frame's rows at once.
        jsonl: Whether `stream` receives JSON Lines.
        show: Whether to open a preview window. Without `boxes`, the user drags one in it.
        recover: Whether to enable re-detection.
        confidence: Whether to estimate each result's state and confidence.
        settings: Tracking settings that override the bundle's.
        timeout: The seconds without a frame after which a live source is reopened.
        give_up: The seconds without a frame after which the run fails.
        stop: An event that ends the run after the current frame.

    Returns:
        The frame counts, the speed and the written paths.

    Raises:
        InputError: If the source or a box cannot be used, or an output is unwritable or would replace an input.
        BundleError: If `bundle` is missing or damaged.
        EngineError: If the requested variant cannot run.
    """
    boxes = list_box_rows(boxes)
    bundle, stop = override_settings(bundle, settings), stop or threading.Event()
    rows_path, video_path = (Path(path) if path else None for path in (output, video))
    _check_request(bundle, source, len(boxes), rows_path, video_path, show)
    row_format: RowFormat = "mot" if len(boxes) > 1 else "boxes"
    with ExitStack() as stack:
        arguments: dict[str, Any] = asdict(options or RunOptions()) | {"recover": recover, "confidence": confidence}
        tracker: Tracker | MultiTracker = (MultiTracker if len(boxes) > 1 else Tracker)(bundle, **arguments)
        stack.callback(tracker.close)
        frame_source = open_source(source, timeout=timeout, give_up=give_up, stop=stop)
        frames = stack.enter_context(closing(_read_frames(frame_source)))
        first_frame = next(frames, None)
        window = stack.enter_context(closing(_open_window(first_frame))) if show and first_frame is not None else None
        if first_frame is None or not (boxes := boxes or _prompt_for_box(window, first_frame, stop)):
            raise InputError("Stopped before there was a frame and a box to start from.")
        results, update = _initialize_tracker(tracker, first_frame, validate_boxes(boxes, *first_frame.shape[1::-1]))

        frame_count = lost_count = 0
        update_seconds, start_time = 0.0, time.perf_counter()
        outputs = [IncrementalOutput(path) if path else None for path in (rows_path, video_path)]
        with _open_writers(outputs, row_format, frame_source, first_frame) as writers:
            for frame in create_progress_bar(chain([first_frame], frames), "Tracking", frame_source.length):
                if frame_count:
                    update_start_time = time.perf_counter()
                    results = update(frame)
                    update_seconds += time.perf_counter() - update_start_time
                index, frame_count = frame_count + frame_source.dropped, frame_count + 1
                lost_count += any(result.state == "lost" for result in results.values())
                for write_frame in writers:
                    write_frame(index, frame, results)
                if window:
                    window.show(frame, results)
                try:
                    if stream:
                        write_rows(stream, "jsonl" if jsonl else row_format, index, results)
                except BrokenPipeError:
                    stop.set()
                if is_stopped := stop.is_set() or bool(window and not window.is_open):
                    break
        is_complete = frame_source.is_live or not is_stopped
        return TrackingSummary(
            source=frame_source.name,
            variant=tracker.network.label,
            frames=frame_count,
            dropped=frame_source.dropped,
            lost=lost_count,
            update_ms=update_seconds / max(1, frame_count - 1) * 1e3,
            fps=frame_count / (time.perf_counter() - start_time),
            finished=is_complete,
            written=tuple(str(file.publish(is_complete=is_complete)) for file in outputs if file),
        )


def _read_frames(source: FrameSource) -> Generator[Frame, None, None]:
    if isinstance(source, FileFrameSource):
        return read_ahead(frame for _, frame in source.read_unconverted_frames())
    return iter(source) if source.is_live else read_ahead(source)


def _check_request(
    bundle: Bundle,
    source: str | int | Path,
    box_count: int,
    rows_path: Path | None,
    video_path: Path | None,
    show: bool,
) -> None:
    if not box_count and not show:
        raise InputError("There is no box to start from. Give `boxes`, or show=True to drag one.")
    if box_count > MAX_TARGETS:
        raise InputError(f"{box_count} boxes exceed the limit of {MAX_TARGETS} targets.")
    if video_path:
        check_video_name(video_path)
    check_outputs([rows_path, video_path], [bundle.path, source if isinstance(source, str | Path) else None])
    if rows_path and GROUND_TRUTH_FILE.fullmatch(rows_path.name):
        raise InputError(f"The output {rows_path} would later be read as ground truth. Choose another name.")


def _open_window(first_frame: Frame) -> "PreviewWindow":
    try:
        from siamedge.runtime.io.preview import PreviewWindow
    except ImportError as error:
        raise InputError("show=True needs Python's Tk. Install it: sudo apt install python3-tk.") from error
    return PreviewWindow(first_frame)


def _prompt_for_box(window: "PreviewWindow | None", first_frame: Frame, stop: threading.Event) -> list[Box]:
    assert window is not None
    window.begin_drag(first_frame)
    while window.is_open and not stop.wait(0.01):
        if box := window.poll_dragged_box():
            return [box]
    return []


def _initialize_tracker(
    tracker: Tracker | MultiTracker, first_frame: Frame, boxes: list[Box]
) -> tuple[Results, Callable[[Frame], Results]]:
    if isinstance(tracker, Tracker):
        return {1: tracker.init(first_frame, boxes[0])}, lambda frame: {1: tracker.update(frame)}
    return {
        tracker.add(first_frame, box): TrackingResult(box, 1.0, TrackState.TRACKING, 1.0) for box in boxes
    }, tracker.update


@contextmanager
def _open_writers(
    outputs: list[IncrementalOutput | None], row_format: RowFormat, source: FrameSource, first_frame: Frame
) -> Iterator[list[FrameWriter]]:
    """Yield the writers of the rows and the video in `outputs`. An error in the block names their partial files."""
    rows_output, video_output = outputs
    writers: list[FrameWriter] = []
    with ExitStack() as stack:
        if video_output:
            encoder = stack.enter_context(
                closing(AnnotatedVideoWriter(video_output.partial_path, source.fps, first_frame))
            )
            writers.append(lambda _, frame, results: encoder.write(frame, results))
        if rows_output:
            rows_file = stack.enter_context(rows_output.partial_path.open("w", encoding="utf-8"))
            writers.append(lambda index, _, results: write_rows(rows_file, row_format, index, results))
        try:
            yield writers
        except SiamEdgeError as error:
            if not writers:
                raise
            partial_paths = " and ".join(str(file.partial_path) for file in outputs if file)
            raise type(error)(f"{error} The frames before that are in {partial_paths}.") from error
