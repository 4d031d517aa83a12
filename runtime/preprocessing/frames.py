"""Frames that are not BGR arrays. They wrap the caller's memory, and only their crops are converted."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import cv2
import numpy as np

from siamedge.runtime.errors import InputError

Color = tuple[float, ...]
Region = tuple[slice, slice]
WARP_FLAGS = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP


class UnconvertedFrame(ABC):
    """An 8-bit color frame. Its native pixels have three interleaved channels, which are not B, G and R."""

    dtype = np.dtype(np.uint8)
    shape: tuple[int, ...]
    """(height, width, 3), as for the equivalent BGR array."""

    @abstractmethod
    def __getitem__(self, region: Region) -> np.ndarray:
        """Return the native pixels of `region`, whose slices have a start and a stop inside the frame."""

    @abstractmethod
    def convert_pixels(self, pixels: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Return native `pixels` as BGR, in `out` if it is given."""

    @abstractmethod
    def encode_color(self, color: Color) -> Color:
        """Return the native value of the BGR `color`."""

    @abstractmethod
    def compute_mean_color(self) -> Color:
        """Return the mean BGR color."""

    def warp_region(self, region: Region, to_region: np.ndarray, size: Sequence[int], padding: Color) -> np.ndarray:
        """Return `size` native pixels, sampled from `region` through the affine map `to_region`."""
        return cv2.warpAffine(self[region], to_region, size, flags=WARP_FLAGS, borderValue=padding)

    def to_bgr(self) -> np.ndarray:
        """Return the whole frame as a new BGR array."""
        return self.convert_pixels(self[0 : self.shape[0], 0 : self.shape[1]])


Frame = np.ndarray | UnconvertedFrame


class RgbFrame(UnconvertedFrame):
    """A uint8 RGB or RGBA array."""

    def __init__(self, pixels: np.ndarray) -> None:
        if not isinstance(pixels, np.ndarray) or pixels.dtype != np.uint8 or pixels.shape[2:] not in ((3,), (4,)):
            raise InputError(
                f"pixel_format='rgb' takes a uint8 (height, width, 3 or 4) array, not {describe_array(pixels)}."
            )
        self._pixels, self.shape = pixels, (*pixels.shape[:2], 3)

    def __getitem__(self, region: Region) -> np.ndarray:
        return self._pixels[region]

    def convert_pixels(self, pixels: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        return cv2.cvtColor(pixels, cv2.COLOR_RGBA2BGR if pixels.shape[2] == 4 else cv2.COLOR_RGB2BGR, out)

    def encode_color(self, color: Color) -> Color:
        return color[2::-1]

    def compute_mean_color(self) -> Color:
        return tuple(cv2.mean(self._pixels)[2::-1])


def describe_array(value: object) -> str:
    """Return the type and the shape of `value`, for an error message."""
    return f"{value.dtype} {value.shape}" if isinstance(value, np.ndarray) else type(value).__name__
