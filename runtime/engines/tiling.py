"""The index tables that lay out a 3×3 convolution's input and output as Winograd tiles, with one Gather each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Appended to a convolution's name to form the scope of the nodes that replace it.
TILED = "/tiles"


class TileTables(NamedTuple):
    input_indices: np.ndarray
    """(tile_size + 2, tile_size + 2, tile count) row-major input cells. Padding is the index after the last cell."""
    output_indices: np.ndarray
    """For each output cell, its row-major index in an array of shape (tile_size, tile_size, tile count)."""


def compute_tile_tables(
    input_size: Sequence[int],
    output_size: Sequence[int],
    dilations: Sequence[int],
    leading_pads: Sequence[int],
    tile_size: int,
) -> TileTables:
    """Return the tables for tiles of `tile_size` × `tile_size` outputs. Each sequence is for rows, then columns."""
    (row_taps, row_offsets, row_tiles), (column_taps, column_offsets, column_tiles) = (
        _tile_axis(output_size[axis], dilations[axis], leading_pads[axis], tile_size) for axis in (0, 1)
    )
    (height, width), rows, columns = input_size, row_taps[:, None, :, None], column_taps[None, :, None, :]
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    input_indices = np.where(is_inside, rows * width + columns, height * width)
    tile_row_count, tile_column_count = input_indices.shape[2:]
    offsets = tile_size * row_offsets[:, None] + column_offsets
    output_indices = (offsets * tile_row_count + row_tiles[:, None]) * tile_column_count + column_tiles
    return TileTables(input_indices.reshape(tile_size + 2, tile_size + 2, -1), output_indices)


def _tile_axis(length: int, dilation: int, padding: int, tile_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the tiles' (tile_size + 2, tile count) input positions, each output's offset in its tile, and its tile."""
    positions = np.arange(length, dtype=np.int64)
    offsets = positions // dilation % tile_size
    tile_starts = positions[offsets == 0]
    taps = tile_starts - padding + dilation * np.arange(tile_size + 2)[:, None]
    return taps, offsets, np.searchsorted(tile_starts, positions - offsets * dilation)
