"""The tiled global search for a lost target, spread over frames."""

import math
from itertools import cycle

from siamedge.runtime.boxes import CenterBox
from siamedge.runtime.tracking.local_search import LocalSearch

# One tile of each band, or a refinement instead of one of them.
MAX_SEARCHES_PER_FRAME = 4


class TileSearch:
    """Schedules the tiles around `confirmed_box`, the target's last confirmed box. Near tiles recur more often."""

    def __init__(self, local_search: LocalSearch, confirmed_box: CenterBox) -> None:
        self._settings = settings = local_search.network.stages.redetection.tiles
        self._decoder, self._cropper, self._confirmed_box = local_search.decoder, local_search.cropper, confirmed_box
        self._refinement_factors = cycle(settings.refinement_scale_factors)
        tiles, (middle_start, far_start) = self._list_tiles(1.0), settings.band_starts
        scaled_grids = (self._list_tiles(factor)[: settings.scaled_tile_count] for factor in settings.scale_factors)
        scaled_tiles = [tile for group in zip(*scaled_grids, strict=False) for tile in group]
        bands = [tiles[:middle_start], tiles[middle_start:far_start], tiles[far_start:], scaled_tiles]
        self._bands = [cycle(band) for band in bands if band]
        self._skipped_indices = cycle(settings.skipped_band_indices if all(bands) else (None,))

    def get_next_tiles(self, *, is_refining: bool) -> list[CenterBox]:
        """Return the boxes to search around in this frame: at most four, or three if `is_refining`."""
        skipped_index = next(self._skipped_indices) if is_refining else None
        return [next(band) for index, band in enumerate(self._bands) if index != skipped_index]

    def get_next_refinement(self, box: CenterBox) -> CenterBox:
        """Return a box at the center of `box`, with the next of the refinement sizes."""
        return self._scale_box(box, next(self._refinement_factors))

    def compute_penalty(self, box: CenterBox) -> float:
        """Return the prior against the target reappearing with the size of `box`, in log-odds."""
        _, _, w, h = self._confirmed_box
        log_scale = math.log(box.w * box.h / (w * h)) / 2
        return self._settings.size_penalty * log_scale**2

    def _scale_box(self, box: CenterBox, factor: float) -> CenterBox:
        _, _, w, h = self._confirmed_box
        return self._cropper.clip_to_frame(CenterBox(box.cx, box.cy, factor * w, factor * h))

    def _list_tiles(self, factor: float) -> list[CenterBox]:
        """Return the grid for `factor` times the confirmed size, nearest tile first."""
        decoder, center = self._decoder, self._scale_box(self._confirmed_box, factor)
        span_px = min(decoder.span_px, decoder.settings.search_px - decoder.settings.template_px / 2)
        x_scale, y_scale = decoder.geometry.compute_search_scale(center)
        x_offsets = self._list_offsets(center.cx, span_px * x_scale, self._cropper.width)
        y_offsets = self._list_offsets(center.cy, span_px * y_scale, self._cropper.height)
        offsets = sorted(((dx, dy) for dx in x_offsets for dy in y_offsets), key=lambda offset: math.hypot(*offset))
        return [CenterBox(center.cx + dx, center.cy + dy, center.w, center.h) for dx, dy in offsets]

    def _list_offsets(self, center: float, span_px: float, frame_px: int) -> list[float]:
        """Return the tiles' offsets from `center` along one axis, on which a search covers `span_px` of the frame."""
        step_px, ring_count = self._settings.step_fraction * span_px, self._settings.max_ring_count
        offsets = (ring * step_px for ring in range(-ring_count, ring_count + 1))
        return [offset for offset in offsets if -step_px / 2 <= center + offset <= frame_px + step_px / 2]
