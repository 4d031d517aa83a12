"""Bicubic upsampling of only the regions that can hold the peak."""

import cv2
import numpy as np

# A value plus half of its curvature, which is no less than any value between it and its neighbors.
_UPPER_BOUND_KERNEL = np.array([[0, -0.5, 0], [-0.5, 3, -0.5], [0, -0.5, 0]], np.float32)
# For a larger product OpenBLAS wakes its threads, which then spin on the engine's cores for the whole next frame.
SINGLE_THREAD_MACS = 250_000


class BicubicPeakFinder:
    """Computes regions of `cv2.resize(grid, (size, size), INTER_CUBIC)`, which is `basis @ grid @ basis.T`."""

    def __init__(self, grid_size: int, size: int) -> None:
        self.size = size
        self._basis = cv2.resize(np.eye(grid_size, dtype=np.float32), (grid_size, size), interpolation=cv2.INTER_CUBIC)
        self._basis_sums = self._basis.sum(0)
        self._coarse_size = (2 * grid_size, 2 * grid_size)
        self._coarse_step = size / (2 * grid_size)

    def upsample_region(self, grid: np.ndarray, rows: slice, columns: slice) -> np.ndarray:
        left, right = self._basis[rows], self._basis[columns].T
        block = max(1, SINGLE_THREAD_MACS // (len(grid) * max(len(grid), right.shape[1])))
        if len(left) <= block:
            return left @ grid @ right
        return np.vstack([left[start : start + block] @ grid @ right for start in range(0, len(left), block)])

    def interpolate(self, grids: np.ndarray, row: int, column: int) -> np.ndarray:
        return self._basis[row] @ grids @ self._basis[column]

    def compute_sum(self, grid: np.ndarray) -> float:
        """Return the sum of the full-size map."""
        return float(self._basis_sums @ grid @ self._basis_sums)

    def upsample_coarsely(self, grid: np.ndarray) -> np.ndarray:
        """Return the map at twice its resolution, in which peaks are first located."""
        return cv2.resize(grid, self._coarse_size, interpolation=cv2.INTER_CUBIC)

    def find_peak_region(self, coarse: np.ndarray) -> tuple[slice, slice]:
        """Return the rows and columns of the full-size map that hold the maximum of what `coarse` samples."""
        x, y, w, h = cv2.boundingRect((compute_upper_bound(coarse) >= cv2.minMaxLoc(coarse)[1]).view(np.uint8))
        return self._to_full_slice(y, h), self._to_full_slice(x, w)

    def find_peak(self, grid: np.ndarray, coarse: np.ndarray | None = None) -> tuple[float, int, int]:
        """Return the maximum of the full-size map, with its row and column."""
        rows, columns = self.find_peak_region(self.upsample_coarsely(grid) if coarse is None else coarse)
        return find_maximum(self.upsample_region(grid, rows, columns), rows, columns)

    def estimate_minimum(self, grid: np.ndarray, coarse: np.ndarray) -> float:
        """Return the full-size minimum near the minimum of `coarse`. Another local minimum can be slightly lower."""
        x, y = cv2.minMaxLoc(coarse)[2]
        return cv2.minMaxLoc(self.upsample_region(grid, self._to_full_slice(y, 1), self._to_full_slice(x, 1)))[0]

    def _to_full_slice(self, start: int, count: int) -> slice:
        return slice(max(0, int((start - 1) * self._coarse_step)), int((start + count + 1) * self._coarse_step) + 1)


def compute_upper_bound(coarse: np.ndarray) -> np.ndarray:
    return cv2.max(cv2.filter2D(coarse, -1, _UPPER_BOUND_KERNEL, borderType=cv2.BORDER_REPLICATE), coarse)


def find_maximum(region: np.ndarray, rows: slice, columns: slice) -> tuple[float, int, int]:
    """Return the maximum of `region`, with its row and column in the map that `rows` and `columns` index."""
    row, column = divmod(int(region.argmax()), region.shape[1])
    return float(region[row, column]), rows.start + row, columns.start + column
