"""Video augmentation: simulated camera shake, roll, zoom, motion blur and illumination change."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import cv2
import numpy as np

from siamedge.data.sequence import TrackingSequence
from siamedge.runtime.preprocessing.pixels import convert_to_bgr, estimate_levels

# Each parameter follows a sinusoid. These are its maximum amplitude, and its minimum and maximum period in frames.
SINUSOID_RANGES = {
    "x": (2.0, 25, 150),  # In sizes of the target.
    "y": (1.2, 25, 150),
    "roll": (60.0, 60, 300),  # Degrees.
    "zoom": (0.5, 80, 300),  # Natural logarithms, as are the next two.
    "stretch": (0.2, 30, 120),
    "light": (0.8, 30, 200),
}
GRAYSCALE_PROBABILITY = 0.2
# The length of the motion blur, as a fraction of the camera's displacement in one frame.
EXPOSURE_FRACTION = 0.5


@dataclass(frozen=True, eq=False)
class AugmentedSequence(TrackingSequence):
    """A sequence whose frames are transformed as they are read. Its boxes are transformed to match."""

    warps: np.ndarray = field(default_factory=lambda: np.empty((0, 2, 3)))
    gains: np.ndarray = field(default_factory=lambda: np.empty(0))
    blur_sizes_px: np.ndarray = field(default_factory=lambda: np.empty((0, 2), int))
    is_grayscale: bool = False

    def read_frames(self, indices: Collection[int] | None = None) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the index and the augmented uint8 BGR image of each frame in `indices`, or of every frame."""
        levels = None
        for index, frame in super().read_frames(indices):
            levels = levels or estimate_levels(frame)
            frame = convert_to_bgr(frame, levels)
            if self.is_grayscale:
                frame = cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY)
            frame = cv2.warpAffine(frame, self.warps[index], frame.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)
            if self.blur_sizes_px[index].max() > 1:
                frame = cv2.blur(frame, self.blur_sizes_px[index].tolist())
            yield index, convert_to_bgr(cv2.convertScaleAbs(frame, alpha=self.gains[index]), (0, 255))

    def read_unconverted_frames(self, indices: Collection[int] | None = None) -> Iterator[tuple[int, np.ndarray]]:
        """The same as `read_frames`, since the augmentations work on BGR."""
        return self.read_frames(indices)


def augment_sequence(sequence: TrackingSequence, seed: int) -> AugmentedSequence:
    """Return `sequence` with the augmentations that `seed` selects. Small amplitudes are the most likely."""
    rng, frame_indices, box_indices = (
        np.random.default_rng(seed),
        np.arange(len(sequence)),
        np.flatnonzero(sequence.has_box),
    )
    signals = {
        name: amplitude * rng.random() ** 2 * np.sin(math.tau * (frame_indices / rng.uniform(*periods) + rng.random()))
        for name, (amplitude, *periods) in SINUSOID_RANGES.items()
    }
    boxes = np.stack([np.interp(frame_indices, box_indices, column) for column in sequence.boxes[box_indices].T], 1)
    centers, sizes = boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:]
    shifts = np.stack([signals["x"], signals["y"]], 1) * np.sqrt(sizes.prod(1)).mean()
    shifted_centers = np.clip(centers + shifts, sizes / 2, np.array(sequence.frame_size) - sizes / 2)
    cos, sin = np.cos(np.radians(signals["roll"])), np.sin(np.radians(signals["roll"]))
    scales = np.exp(np.stack([signals["zoom"] + signals["stretch"], signals["zoom"] - signals["stretch"]], 1))
    linear = np.stack([cos, -sin, sin, cos], 1).reshape(-1, 2, 2) * scales[:, None]
    warps = np.concatenate([linear, shifted_centers[..., None] - linear @ centers[..., None]], 2)
    sizes = np.linalg.norm(linear * sizes[:, None], axis=2)  # The bounds of the box's inscribed ellipse.
    camera_speeds = np.abs(np.diff(shifted_centers - centers, axis=0, prepend=(shifted_centers - centers)[:1]))
    return AugmentedSequence(
        sequence.name,
        sequence.media,
        np.where(sequence.has_box[:, None], np.hstack([shifted_centers - sizes / 2, sizes]), np.nan),
        sequence.has_ground_truth,
        frame_stride=sequence.frame_stride,
        file_hashes=sequence.file_hashes,
        warps=warps,
        gains=np.exp(np.minimum(signals["light"], 0.4)),
        blur_sizes_px=(EXPOSURE_FRACTION * camera_speeds).astype(int) // 2 * 2 + 1,
        is_grayscale=rng.random() < GRAYSCALE_PROBABILITY,
    )
