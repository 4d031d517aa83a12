"""8-bit YUV 4:2:0 frames, as video decoders and cameras deliver them."""

from collections.abc import Sequence
from functools import cache, lru_cache

import cv2
import numpy as np

from siamedge.runtime.errors import InputError
from siamedge.runtime.preprocessing.frames import WARP_FLAGS, Color, Region, UnconvertedFrame, describe_array

# The weights of red and blue in luma.
LUMA_WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}
PLANE_SHAPES = {
    "nv12": "Y (height, width) and UV (height / 2, width)",
    "i420": "Y (height, width), U and V (height / 2, width / 2)",
}
Planes = np.ndarray | Sequence[np.ndarray]


@cache
def get_bgr_transform(matrix: str, full_range: bool) -> np.ndarray:
    """Return the 3×4 affine transform from Y, U and V to B, G and R."""
    red, blue = LUMA_WEIGHTS[matrix]
    green, u_gain, v_gain = 1 - red - blue, 2 * (1 - blue), 2 * (1 - red)
    linear = np.array([[1, u_gain, 0], [1, -u_gain * blue / green, -v_gain * red / green], [1, 0, v_gain]])
    linear *= 1 if full_range else 255 / np.array([219, 224, 224])
    return np.column_stack([linear, -linear @ (0 if full_range else 16, 128, 128)]).astype(np.float32)


@lru_cache(1024)
def _encode_color(color: Color, matrix: str, full_range: bool) -> Color:
    transform = get_bgr_transform(matrix, full_range)
    return tuple(np.linalg.solve(transform[:, :3], color[:3] - transform[:, 3]).round().tolist())


class _PackedChromaPlane:
    """U or V of an I420 array with padded rows. Each holds two chroma rows, so no strided 2D view of them exists."""

    def __init__(self, chroma: np.ndarray, first_row: int) -> None:
        self._row_pairs, self._first_row = chroma.reshape(len(chroma), 2, -1), first_row

    def __getitem__(self, region: Region) -> np.ndarray:
        rows, columns = region
        start, stop = rows.start + self._first_row, rows.stop + self._first_row
        pairs = self._row_pairs[start // 2 : (stop + 1) // 2, :, columns]
        return pairs.reshape(-1, pairs.shape[2])[start % 2 :][: stop - start]


class YuvFrame(UnconvertedFrame):
    """An NV12 or I420 frame with its color encoding. Any tracker accepts it, whatever its `pixel_format`.

    Args:
        planes: One uint8 array of shape (height × 3 / 2, width), or a tuple of the planes: (Y, UV) for NV12, and
            (Y, U, V) for I420. Each array can have any row stride. The pixels are not copied.
        pixel_format: "nv12" or "i420".
        matrix: The color matrix: "bt601", "bt709" or "bt2020".
        full_range: Whether the values span 0 to 255, rather than 16 to 235 for luma.

    Raises:
        InputError: An argument is invalid, or the width or the height is odd.
    """

    def __init__(self, planes: Planes, pixel_format: str, *, matrix: str = "bt601", full_range: bool = False) -> None:
        for name, value, allowed in (("pixel_format", pixel_format, PLANE_SHAPES), ("matrix", matrix, LUMA_WEIGHTS)):
            if value not in allowed:
                raise InputError(f"{name}={value!r} is invalid for a YUV frame. Choose {' or '.join(allowed)}.")
        is_nv12 = pixel_format == "nv12"
        split = _split_array(planes, is_nv12) if isinstance(planes, np.ndarray) else _check_planes(planes, is_nv12)
        if split is None:
            arrays = planes if isinstance(planes, tuple | list) else [planes]
            raise InputError(
                f"pixel_format={pixel_format!r} takes one uint8 array of shape (height × 3 / 2, width), or a tuple of "
                f"{PLANE_SHAPES[pixel_format]}, with an even width and height. "
                f"This frame is {', '.join(map(describe_array, arrays[:4])) or 'empty'}."
            )
        self._luma, self._chroma = split
        self.shape, self._encoding = (*self._luma.shape, 3), (matrix, bool(full_range))

    def __getitem__(self, region: Region) -> np.ndarray:
        rows, columns = region
        luma, chroma = self._read_planes(region)
        # Repeating chroma samples by interleaving is several times faster than a nearest-neighbor resize.
        u, v = (cv2.merge((plane, plane)).reshape(len(plane), -1) for plane in chroma)
        pixels = np.empty((*luma.shape, 3), np.uint8)
        cv2.merge((luma[::2], u, v), pixels[::2])
        cv2.merge((luma[1::2], u, v), pixels[1::2])
        return pixels[rows.start % 2 :, columns.start % 2 :][: rows.stop - rows.start, : columns.stop - columns.start]

    def warp_region(self, region: Region, to_region: np.ndarray, size: Sequence[int], padding: Color) -> np.ndarray:
        rows, columns = region
        to_luma = np.add(to_region, [[0, 0, columns.start % 2], [0, 0, rows.start % 2]])
        to_chroma = to_luma / 2 - (0, 0, 0.25)
        chroma_region = _to_chroma_region(region)
        luma = self._luma[rows.start // 2 * 2 : rows.stop, columns.start // 2 * 2 : columns.stop]
        planes = [cv2.warpAffine(luma, to_luma, size, flags=WARP_FLAGS, borderValue=padding)]
        planes += [
            cv2.warpAffine(plane[chroma_region], to_chroma, size, flags=WARP_FLAGS, borderValue=padding[index:])
            for index, plane in enumerate(self._chroma, 1)
        ]
        return cv2.merge(planes)

    def convert_pixels(self, pixels: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        return cv2.transform(pixels, get_bgr_transform(*self._encoding), out)

    def encode_color(self, color: Color) -> Color:
        return _encode_color(color, *self._encoding)

    def compute_mean_color(self) -> Color:
        luma, chroma = self._read_planes((slice(0, self.shape[0]), slice(0, self.shape[1])))
        mean = [cv2.mean(plane)[0] for plane in (luma, *chroma)]
        return tuple((get_bgr_transform(*self._encoding) @ (*mean, 1)).clip(0, 255).tolist())

    def _read_planes(self, region: Region) -> tuple[np.ndarray, Sequence[np.ndarray]]:
        """Return Y, and U and V, of `region` extended to even coordinates."""
        rows, columns = chroma_region = _to_chroma_region(region)
        luma = self._luma[2 * rows.start : 2 * rows.stop, 2 * columns.start : 2 * columns.stop]
        chroma = [plane[chroma_region] for plane in self._chroma]
        return luma, cv2.split(chroma[0]) if len(chroma) == 1 else chroma


_SplitPlanes = tuple[np.ndarray, Sequence[np.ndarray | _PackedChromaPlane]]


def _to_chroma_region(region: Region) -> Region:
    rows, columns = region
    return slice(rows.start // 2, (rows.stop + 1) // 2), slice(columns.start // 2, (columns.stop + 1) // 2)


def _split_array(array: np.ndarray, is_nv12: bool) -> _SplitPlanes | None:
    """Return views of the luma and chroma planes in `array`, or None if it cannot be a 4:2:0 frame."""
    array = array[..., 0] if array.shape[2:] == (1,) else array
    if array.dtype != np.uint8 or array.ndim != 2 or len(array) % 3 or array.shape[1] % 2 or not array.size:
        return None
    chroma_rows = len(array) // 3
    luma, chroma = array[: 2 * chroma_rows], array[2 * chroma_rows :]
    if is_nv12:
        return luma, [chroma.reshape(chroma_rows, -1, 2)]
    if chroma.flags.c_contiguous:
        return luma, list(chroma.reshape(2, chroma_rows, -1))
    return luma, [_PackedChromaPlane(chroma, 0), _PackedChromaPlane(chroma, chroma_rows)]


def _check_planes(planes: Sequence[np.ndarray], is_nv12: bool) -> _SplitPlanes | None:
    """Return the luma and chroma planes in `planes`, or None if they are not those of one 4:2:0 frame."""
    if not isinstance(planes, tuple | list) or len(planes) != (2 if is_nv12 else 3):
        return None
    if not all(isinstance(plane, np.ndarray) and plane.dtype == np.uint8 and plane.size for plane in planes):
        return None
    luma, *chroma = planes
    if luma.ndim != 2 or luma.shape[0] % 2 or luma.shape[1] % 2:
        return None
    rows, columns = luma.shape[0] // 2, luma.shape[1] // 2
    if is_nv12:
        is_valid = chroma[0].shape in ((rows, 2 * columns), (rows, columns, 2))
        return (luma, [chroma[0].reshape(rows, columns, 2)]) if is_valid else None
    return (luma, chroma) if chroma[0].shape == chroma[1].shape == (rows, columns) else None
