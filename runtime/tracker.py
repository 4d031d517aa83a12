"""The public single-target and multi-target trackers."""

import ctypes
import os
import sys
import weakref
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from siamedge.runtime.boxes import Box, validate_box
from siamedge.runtime.bundle.overrides import override_settings
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.errors import InputError
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.options import RunOptions
from siamedge.runtime.preprocessing.frames import Frame
from siamedge.runtime.preprocessing.pixels import PIXEL_FORMATS, FrameLike, wrap_frame
from siamedge.runtime.tracking.state import TrackingResult
from siamedge.runtime.tracking.track import Track, check_stage_options

MAX_TARGETS = 256
SPAWN_HINT = "Start the process with multiprocessing's 'spawn' method, and create the tracker in it."
Self = TypeVar("Self", bound="_TrackerBase")

_instances: "weakref.WeakSet[_TrackerBase]" = weakref.WeakSet()
_has_inherited_openvino = False


def _disable_inherited_trackers() -> None:
    """Run in a forked child, which has the engines' state but neither their threads nor their CUDA context."""
    global _has_inherited_openvino
    # OpenVINO's thread pools belong to the process, so even a new tracker would wait for the parent's threads.
    _has_inherited_openvino = "siamedge.runtime.engines.openvino" in sys.modules
    for tracker in _instances:
        tracker._is_inherited = True
        # An engine's destructor would wait forever for its threads, so it must not run, even at interpreter exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(tracker))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disable_inherited_trackers)


class _TrackerBase:
    """Owns a network until it is closed."""

    def __init__(
        self,
        bundle: Bundle,
        options: RunOptions,
        *,
        concurrent: bool,
        recover: bool,
        confidence: bool,
        pixel_format: str,
    ) -> None:
        check_stage_options(confidence=confidence, recover=recover, adaptive=options.adaptive)
        self.pixel_format = pixel_format
        self._track_options = {"recover": recover, "confidence": confidence}
        if _has_inherited_openvino and options.backend in ("auto", "openvino"):
            raise InputError(
                f"backend={options.backend!r} cannot run in a child of fork() after its parent has used OpenVINO. "
                f"{SPAWN_HINT}"
            )
        self._network: LoadedNetwork | None = VariantSelector(bundle, options).load_best_network(concurrent=concurrent)
        assert self._network.variant_key is not None
        self.backend, self.precision = self._network.variant_key.backend, self._network.variant_key.precision
        self.compressed = self._network.variant_key.compressed
        self._is_inherited = False
        _instances.add(self)

    @property
    def pixel_format(self) -> str:
        """The format of the next frames. It can be changed during a track."""
        return self._pixel_format

    @pixel_format.setter
    def pixel_format(self, name: str) -> None:
        if name not in PIXEL_FORMATS:
            raise InputError(f"There is no pixel_format {name!r}. Choose {', '.join(PIXEL_FORMATS)}.")
        self._pixel_format = name

    @property
    def network(self) -> LoadedNetwork:
        """The loaded network. Raises `InputError` if the tracker is closed."""
        self._check_open()
        assert self._network is not None
        return self._network

    def _check_open(self) -> None:
        if self._network is None:
            raise InputError("This tracker is closed. Create a new one.")
        if self._is_inherited:
            raise InputError(
                f"This tracker was created before fork(), and its engine cannot run in the child process. {SPAWN_HINT}"
            )

    def close(self) -> None:
        """Free the engine and its buffers. In a forked child, this does nothing."""
        if not self._is_inherited:
            self._release_resources()

    def _release_resources(self) -> None:
        if self._network is not None:
            self._network.close()
            self._network = None

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Tracker(_TrackerBase):
    """Tracks one target. By default frames are uint8 BGR, as OpenCV returns them, or grayscale, BGRA or 16-bit.

    The attributes `backend`, `precision` and `compressed` hold the selected variant. Use a tracker in one thread at a
    time, and only in the process that created it.

    Args:
        bundle: A bundle, or the path of its directory.
        backend: A registered backend, or "auto" for the fastest variant that has passed verification.
        precision: "fp32", "fp16", "bf16", "int8" or "auto".
        device: The backend's name for the device. None selects its default.
        threads: The number of CPU threads. None selects it automatically.
        cache_dir: The directory for compiled engines and timings. None selects the default cache.
        build: Whether an engine that is missing from the cache may be built.
        adaptive: Reduces inference on easy frames. This needs a policy from calibration.
        compressed: False excludes the compressed variant, and True requires it. By default, precision "auto" uses it
            if it has passed verification.
        recover: Searches the frame for a lost target.
        confidence: Estimates `state` and `confidence`. If False, a frame is only cropped, inferred and decoded, and
            they are always "tracking" and 1.
        settings: Tracking settings that override the bundle's, such as `{"window_influence": 0.3}`. Those that the
            graphs fix, such as `search_px`, are refused.
        pixel_format: "bgr", "rgb", "nv12" or "i420". Only the crops are converted. A YUV frame is one array of shape
            (height × 3 / 2, width) or a tuple of planes, in limited-range BT.601. Give a `YuvFrame` for another
            color matrix or range.

    Raises:
        InputError: An option or a setting is invalid, or `confidence` is False while `recover` or `adaptive` is True.
        BundleError: The bundle is missing or damaged.
        EngineError: The requested variant cannot run here.
    """

    def __init__(
        self,
        bundle: Bundle | str | Path,
        backend: str = "auto",
        precision: str = "auto",
        *,
        device: str | None = None,
        threads: int | None = None,
        cache_dir: str | Path | None = None,
        build: bool = True,
        adaptive: bool = False,
        compressed: bool | None = None,
        recover: bool = False,
        confidence: bool = True,
        settings: Mapping[str, Any] | None = None,
        pixel_format: str = "bgr",
    ) -> None:
        super().__init__(
            override_settings(bundle, settings),
            RunOptions(backend, precision, device, threads, cache_dir, build, adaptive, compressed),
            concurrent=False,
            recover=recover,
            confidence=confidence,
            pixel_format=pixel_format,
        )
        self._tracks = [Track(self.network, **self._track_options)]

    @property
    def _track(self) -> Track:
        self._check_open()
        return self._tracks[0]

    def init(self, frame: FrameLike, box: Iterable[float]) -> TrackingResult:
        """Start or restart tracking.

        Args:
            frame: The first frame. Later frames must have the same size, until `rescale`.
            box: The target's 0-based (x, y, w, h), in pixels.

        Returns:
            A result that holds `box`.

        Raises:
            InputError: `frame` or `box` is invalid, or the tracker is closed.
        """
        return self._track.init(wrap_frame(frame, self._pixel_format), box)

    def update(self, frame: FrameLike, around: Iterable[float] | None = None) -> TrackingResult:
        """Locate the target in the next frame.

        Args:
            frame: The next frame.
            around: An (x, y, w, h) box to search around, instead of the last one.

        Returns:
            The target's box, score, state and confidence.

        Raises:
            InputError: `frame` or `around` is invalid, `init` has not been called, or the tracker is closed.
        """
        return self._track.update(wrap_frame(frame, self._pixel_format), around)

    def update_template(self, frame: FrameLike, box: Iterable[float]) -> None:
        """Replace the template. Unlike after `init`, the next frame is still searched around the last result.

        The network's state, its online template and the confidence's appearance model restart from the new template.

        Args:
            frame: A frame of the same size and type as the first.
            box: The target's 0-based (x, y, w, h) in `frame`.

        Raises:
            InputError: `frame` or `box` is invalid, `init` has not been called, or the tracker is closed.
        """
        self._track.update_template(wrap_frame(frame, self._pixel_format), box)

    def score_boxes(self, frame: FrameLike, boxes: Iterable[Iterable[float]]) -> np.ndarray:
        """Rate candidates, such as a detector's, against the target's appearance. The track is unchanged.

        Each box costs one search and one run of the template graph. Its position relative to the track does not count.

        Args:
            frame: A frame of the same size and type as the first.
            boxes: The candidates' 0-based (x, y, w, h), as a list or an (N, 4) array. It may be empty.

        Returns:
            For each box, the confidence from 0 to 1 that it is the target.

        Raises:
            InputError: `frame` or a box is invalid, `init` has not been called, or `confidence` is False.
        """
        return self._track.score_boxes(wrap_frame(frame, self._pixel_format), boxes)

    def rescale(self, frame: FrameLike) -> None:
        """Continue on frames of another resolution, with the same template. Call `update(frame)` next.

        Args:
            frame: A frame of the new size, which shows the same field of view. Later boxes are in its pixels.

        Raises:
            InputError: `frame` is invalid or not of the first frame's type, or `init` has not been called.
        """
        self._track.rescale(wrap_frame(frame, self._pixel_format))

    def _release_resources(self) -> None:
        while self._tracks:
            self._tracks.pop().close()
        super()._release_resources()


class MultiTracker(_TrackerBase):
    """Tracks several targets on one engine, in parallel where that is faster. Takes the options of `Tracker`."""

    def __init__(
        self,
        bundle: Bundle | str | Path,
        *,
        recover: bool = False,
        confidence: bool = True,
        settings: Mapping[str, Any] | None = None,
        pixel_format: str = "bgr",
        **options: Any,
    ) -> None:
        bundle = override_settings(bundle, settings)
        super().__init__(
            bundle,
            RunOptions(**options),
            concurrent=True,
            recover=recover,
            confidence=confidence,
            pixel_format=pixel_format,
        )
        self._tracks: dict[int, Track] = {}
        self._next_id = 1
        self._stream_count = self.network.engine.options.streams if self.network.engine else 1
        self._pool = ThreadPoolExecutor(max(1, self._stream_count - 1), "siamedge")

    @property
    def ids(self) -> list[int]:
        """The IDs of the current targets, in the order in which they were added."""
        return list(self._tracks)

    def add(self, frame: FrameLike, box: Iterable[float]) -> int:
        """Start tracking the target in `box`, and return its ID. IDs start at 1 and are never reused.

        Raises:
            InputError: `frame` or `box` is invalid, or there are already `MAX_TARGETS` targets.
        """
        if len(self._tracks) >= MAX_TARGETS:
            raise InputError(f"There are already {MAX_TARGETS} targets, which is the limit. Remove one first.")
        image = self._wrap_frame(frame)
        track = Track(self.network, **self._track_options)
        try:
            track.init(image, box)
        except BaseException:
            track.close()
            raise
        self._tracks[self._next_id] = track
        self._next_id += 1
        return self._next_id - 1

    def reinit(self, target_id: int, frame: FrameLike, box: Iterable[float]) -> TrackingResult:
        """Restart a target from `box`, with a new template and the same ID. Return a result that holds `box`.

        Raises:
            InputError: `target_id` is unknown, or `frame` or `box` is invalid. The target is unchanged.
        """
        return self._get_track(target_id).init(self._wrap_frame(frame), box)

    def remove(self, target_id: int) -> None:
        """Stop tracking a target. Raises `InputError` if `target_id` is unknown."""
        track = self._get_track(target_id)
        del self._tracks[target_id]
        track.close()

    def update_template(self, target_id: int, frame: FrameLike, box: Iterable[float]) -> None:
        """Replace one target's template, as `Tracker.update_template` does.

        Raises:
            InputError: `target_id` is unknown, or `frame` or `box` is invalid.
        """
        self._get_track(target_id).update_template(wrap_frame(frame, self._pixel_format), box)

    def score_boxes(self, target_id: int, frame: FrameLike, boxes: Iterable[Iterable[float]]) -> np.ndarray:
        """Return the confidence that each of `boxes` is one target, as `Tracker.score_boxes` does.

        Raises:
            InputError: `target_id` is unknown, `frame` or a box is invalid, or `confidence` is False.
        """
        return self._get_track(target_id).score_boxes(wrap_frame(frame, self._pixel_format), boxes)

    def rescale(self, frame: FrameLike) -> None:
        """Continue all targets on frames of the size of `frame`, as `Tracker.rescale` does."""
        self._check_open()
        image = wrap_frame(frame, self._pixel_format)
        for track in self._tracks.values():
            track.rescale(image)

    def _wrap_frame(self, frame: FrameLike) -> Frame:
        """Return `frame` in the tracker's pixel format, after checking that it fits the current targets."""
        image = wrap_frame(frame, self._pixel_format)
        if track := next(iter(self._tracks.values()), None):
            track.local_search.cropper.check_frame(image)
        return image

    def _get_track(self, target_id: int) -> Track:
        self._check_open()
        if target_id not in self._tracks:
            raise InputError(f"There is no target {target_id!r}. The ids are {self.ids}.")
        return self._tracks[target_id]

    def update(
        self, frame: FrameLike, around: Mapping[int, Iterable[float]] | None = None
    ) -> dict[int, TrackingResult]:
        """Locate every target in the next frame.

        Args:
            frame: The next frame.
            around: For some IDs, an (x, y, w, h) box to search around instead of the last one.

        Returns:
            Each target's result, by ID.

        Raises:
            InputError: `frame`, or an ID or a box in `around`, is invalid. No target has moved.
        """
        self._check_open()
        image, search_boxes = self._wrap_frame(frame), {}
        if not isinstance(around, Mapping | None):
            raise InputError(f"around must map IDs to boxes, such as {{1: (x, y, w, h)}}, but is {around!r:.80}.")
        for target_id, box in (around or {}).items():
            self._get_track(target_id)
            search_boxes[target_id] = validate_box(box, image.shape[1], image.shape[0])
        if self.network.engine and self.network.engine.runs_asynchronously:
            updates = {key: track.start_update(image, search_boxes.get(key)) for key, track in self._tracks.items()}
            return {key: self._tracks[key].finish_update(update) for key, update in updates.items()}
        return self._update_in_threads(image, search_boxes)

    def _update_in_threads(self, image: Frame, search_boxes: Mapping[int, Box]) -> dict[int, TrackingResult]:
        pending = iter(list(self._tracks.items()))
        results: dict[int, TrackingResult] = {}

        def update_pending_tracks() -> None:
            for target_id, track in pending:
                results[target_id] = track.update(image, search_boxes.get(target_id))

        futures = [
            self._pool.submit(update_pending_tracks) for _ in range(min(self._stream_count, len(self._tracks)) - 1)
        ]
        try:
            update_pending_tracks()
        finally:
            failures = [future.exception() for future in futures]
        if failure := next(filter(None, failures), None):
            raise failure
        return {target_id: results[target_id] for target_id in self._tracks}

    def _release_resources(self) -> None:
        self._pool.shutdown()
        while self._tracks:
            self._tracks.popitem()[1].close()
        super()._release_resources()
