"""One inference around a box: `prepare_crops`, the engine, and `consume_outputs`."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from siamedge.runtime.boxes import Box, CenterBox
from siamedge.runtime.bundle.manifest import PEAK_WEIGHTS, STATE_PREFIX
from siamedge.runtime.engines.base import Arrays, Session, unstack_outputs
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.inference.probes import check_finite
from siamedge.runtime.preprocessing.crop import Cropper
from siamedge.runtime.preprocessing.frames import Frame
from siamedge.runtime.tracking.memory import TrackMemory, advance_memory, create_memory, split_outputs


class PreparedCrops(NamedTuple):
    """A search whose crops are in the input buffer of `session`."""

    session: Session
    previous_box: CenterBox
    crop_box: CenterBox
    """`previous_box`, moved to the center of the first crop."""
    region_origin: tuple[int, int] | None
    """For the small graph: the row and column of the full score map at which its own map starts."""
    slot: int = 0
    """The index of the first crop in the buffer."""


class PendingSearch(NamedTuple):
    """A search that the engine has been given. Its session must not be used until it is finished."""

    crops: PreparedCrops
    wait_for_outputs: Callable[[], Arrays]
    windowed: bool


class Detection(NamedTuple):
    """The result of one search. Its arrays may be the session's buffers, which the next search overwrites."""

    center_box: CenterBox
    """Clipped to the frame."""
    score: float
    score_map: np.ndarray
    crops: PreparedCrops
    next_state: Arrays
    """A copy of the state for the next frame, if the track continues from this search."""


@dataclass
class InferenceStats:
    """Running totals for `bench`."""

    crop_s: float = 0.0
    network_s: float = 0.0
    decode_s: float = 0.0
    full_passes: int = 0
    skipped_frames: int = 0


class LocalSearch:
    """Keeps one template's features on the device, and searches frames for that template.

    A search never changes `memory`, so a frame can have any number of them. `finish_frame` advances it.
    `max_batch_size` is the most boxes that `detect_in_batch` will be given.
    """

    def __init__(self, network: LoadedNetwork, max_batch_size: int = 1) -> None:
        self.network, self.decoder = network, network.decoder
        scale_count = len(self.decoder.scale_factors)
        self.sessions = [network.search.create_session(max(scale_count, max_batch_size))]
        self.sessions += [network.small.create_session(scale_count)] if network.small else []
        margin_px = (network.search.crop_px - network.searches[-1].crop_px) / 2
        self.margin_cells = margin_px / self.decoder.settings.stride_px
        """The number of cells on each side of a small score map that is centered in the full one."""
        gains = network.policy and network.policy.distance_gains
        self._distance_gains = np.array(gains, np.float32)[:, None, None] if gains else None
        self.stats = InferenceStats()
        self._is_stateful, self._is_window_bound = False, True
        self.cropper: Cropper
        self.memory: TrackMemory

    @property
    def template_crop(self) -> np.ndarray:
        return self.memory.template_crop

    def set_template(self, frame: Frame, box: Box) -> CenterBox:
        """Encode the target in `box`, bind its features to the search sessions, and return its initial center box."""
        cropper = Cropper(frame, box, self.decoder.geometry)
        center_box = self.decoder.geometry.from_initial_box(box)
        crop = self._allocate_template_crop()
        cropper.crop_template(frame, center_box, crop)
        self.bind_memory(create_memory(self.network, crop))
        self.cropper = cropper
        return center_box

    def bind_memory(self, memory: TrackMemory) -> None:
        """Use `memory` for all later searches."""
        for session in self.sessions:
            session.bind_template_features(memory.inputs)
        self._is_window_bound = True
        has_state = any(name.startswith(STATE_PREFIX) for name in memory.inputs)
        self.memory, self._is_stateful = memory, has_state or self.decoder.settings.has_online_template

    def finish_frame(self, frame: Frame, center_box: CenterBox, score: float, next_state: Arrays) -> None:
        """Advance `memory` by one frame, in which the target is at `center_box`. See `advance_memory`."""
        if not self._is_stateful:
            return
        memory = advance_memory(
            self.network, self.memory, next_state, score, lambda: self.crop_template(frame, center_box)
        )
        if memory.inputs is not self.memory.inputs:
            self.bind_memory(memory)
        self.memory = memory

    def crop_template(self, frame: Frame, center_box: CenterBox) -> np.ndarray:
        """Return a new template crop for a target at `center_box`."""
        crop = self._allocate_template_crop()
        self.cropper.update_levels(frame, center_box)
        self.cropper.crop_template(frame, center_box, crop)
        return crop

    def defer_template(self, frame: Frame, center_box: CenterBox) -> Callable[[], np.ndarray]:
        """Return a function that returns `crop_template(frame, center_box)`, for a crop that is seldom needed."""
        self.cropper.update_levels(frame, center_box)
        return self.cropper.defer_template(frame, center_box, self.network.template.crop_px)

    def detect_target(
        self,
        frame: Frame,
        previous_box: CenterBox,
        *,
        scale_count: int | None = None,
        region_origin: tuple[int, int] | None = None,
        windowed: bool = True,
    ) -> Detection:
        """Run `prepare_crops`, the engine and `consume_outputs`, which document the arguments, and update `stats`."""
        return self.finish_search(self.start_search(frame, previous_box, scale_count, region_origin, windowed=windowed))

    def start_search(
        self,
        frame: Frame,
        previous_box: CenterBox,
        scale_count: int | None = None,
        region_origin: tuple[int, int] | None = None,
        *,
        windowed: bool = True,
    ) -> PendingSearch:
        """Run the part of `detect_target` that does not wait for the engine."""
        start_time = time.perf_counter()
        crops = self.prepare_crops(frame, previous_box, scale_count, region_origin, windowed=windowed)
        crop_end_time = time.perf_counter()
        wait_for_outputs = crops.session.start_run(scale_count or len(self.decoder.scale_factors))
        self.stats.crop_s += crop_end_time - start_time
        self.stats.network_s += time.perf_counter() - crop_end_time
        self.stats.full_passes += region_origin is None
        return PendingSearch(crops, wait_for_outputs, windowed)

    def finish_search(self, search: PendingSearch) -> Detection:
        """Wait for the outputs of `search`, and decode them."""
        start_time = time.perf_counter()
        outputs = search.wait_for_outputs()
        network_end_time = time.perf_counter()
        detection = self.consume_outputs(search.crops, outputs, windowed=search.windowed)
        self.stats.network_s += network_end_time - start_time
        self.stats.decode_s += time.perf_counter() - network_end_time
        return detection

    def detect_in_batch(self, frame: Frame, boxes: Sequence[CenterBox]) -> list[Detection]:
        """Search around each of `boxes` at one scale and without the window, in one run of the engine."""
        if not boxes:
            return []
        batch = [self.prepare_crops(frame, box, 1, windowed=False, slot=slot) for slot, box in enumerate(boxes)]
        outputs = unstack_outputs(self.sessions[0].run(len(boxes)), len(boxes))
        self.stats.full_passes += len(boxes)
        return [self.consume_outputs(*pair, windowed=False) for pair in zip(batch, outputs, strict=True)]

    def prepare_crops(
        self,
        frame: Frame,
        previous_box: CenterBox,
        scale_count: int | None = None,
        region_origin: tuple[int, int] | None = None,
        *,
        windowed: bool = True,
        slot: int = 0,
    ) -> PreparedCrops:
        """Write the search crops into a session's input buffer.

        Args:
            frame: The image to search.
            previous_box: The box to search around.
            scale_count: The number of the decoder's scales to crop. None crops all of them.
            region_origin: Selects the small graph, and the row and column of the full score map where its map starts.
            windowed: The value that `consume_outputs` will be given. A graph that finds its own peak needs it now.
            slot: The index of the first crop in the buffer.

        Returns:
            The session to run, and the geometry that `consume_outputs` needs.
        """
        decoder, crop_box = self.decoder, previous_box
        session = self.sessions[region_origin is not None]
        if windowed != self._is_window_bound:
            self._bind_window(windowed)
        self.cropper.update_levels(frame, previous_box)
        for index in reversed(range(scale_count or len(decoder.scale_factors))):
            factor = decoder.scale_factors[index]
            if region_origin:
                cell_px = decoder.settings.stride_px * factor
                dy, dx = ((start - self.margin_cells) * cell_px for start in region_origin)
                cx, cy, _, _ = decoder.geometry.map_to_frame(previous_box, CenterBox(dx, dy, 0, 0))
                crop_box = CenterBox(cx, cy, previous_box.w, previous_box.h)
            self.cropper.crop_search(frame, crop_box, session.crops[slot + index], factor)
        return PreparedCrops(session, previous_box, crop_box, region_origin, slot)

    def consume_outputs(self, crops: PreparedCrops, outputs: Arrays, *, windowed: bool = True) -> Detection:
        """Decode the engine's `outputs` for `crops`. With `windowed=False`, displacement is not penalized.

        Raises:
            EngineError: An output is not finite.
        """
        check_finite(outputs, self.network.label)
        next_state: Arrays = {}
        if self._is_stateful:
            outputs, next_state = split_outputs(outputs, self.memory.inputs)
        if crops.region_origin:
            if self._distance_gains is not None:
                outputs = {**outputs, "loc": outputs["loc"] * self._distance_gains}
            decoded = self.decoder.decode_region(outputs, crops.previous_box, *crops.region_origin)
        else:
            decoded = self.decoder.decode(outputs, crops.previous_box, windowed=windowed)
        center_box = self.cropper.clip_to_frame(decoded.center_box)
        return Detection(center_box, decoded.score, decoded.scores, crops, next_state)

    def close(self) -> None:
        """Release the sessions."""
        for session in self.sessions:
            session.close()

    def _bind_window(self, windowed: bool) -> None:
        inputs, self._is_window_bound = self.memory.inputs, windowed
        if PEAK_WEIGHTS in inputs:
            weights = inputs[PEAK_WEIGHTS] if windowed else np.ones_like(inputs[PEAK_WEIGHTS])
            self.sessions[0].bind_template_features({**inputs, PEAK_WEIGHTS: weights})

    def _allocate_template_crop(self) -> np.ndarray:
        return np.empty((self.network.template.crop_px,) * 2 + (3,), np.uint8)
