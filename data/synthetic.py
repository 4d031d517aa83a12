"""Generated video with known boxes, for probes, the demo and timing."""

from collections.abc import Iterator

import cv2
import numpy as np

from siamedge.runtime.boxes import Box
from siamedge.runtime.preprocessing.texture import generate_texture


def generate_target(rng: np.random.Generator) -> np.ndarray:
    """Return a 96×96 BGR texture with random colors, a bright ring and a dark border."""
    target = cv2.resize(rng.integers(0, 256, (4, 4, 3), np.uint8), (96, 96), interpolation=cv2.INTER_CUBIC)
    cv2.circle(target, (48, 48), 22, (250, 250, 250), 7, cv2.LINE_AA)
    cv2.rectangle(target, (1, 1), (94, 94), (15, 15, 15), 5)
    return target


def draw_target(background: np.ndarray, target: np.ndarray, box: Box) -> np.ndarray:
    """Return a copy of `background` with `target` resized into `box`, which must lie inside it."""
    x, y, w, h = map(int, box)
    frame = background.copy()
    frame[y : y + h, x : x + w] = cv2.resize(target, (w, h), interpolation=cv2.INTER_AREA)
    return frame


class SyntheticSequence:
    """A textured target that moves and changes size sinusoidally over a static background."""

    def __init__(self, frames: int = 60, width: int = 640, height: int = 360, seed: int = 0) -> None:
        rng = np.random.default_rng(seed)
        self._background = generate_texture(width, height, rng)
        self._target = generate_target(rng)
        phases, base_size = rng.uniform(0, 2 * np.pi, 3), rng.uniform(0.15, 0.21, 2) * min(width, height)
        x, y, scale = np.sin(np.arange(frames) * np.array([[0.035], [0.05], [0.04]]) + phases[:, None])
        sizes = np.outer(1 + 0.15 * scale, base_size)
        centers = np.stack([width * (0.5 + 0.27 * x), height * (0.5 + 0.24 * y)], 1)
        self.boxes = [Box(*map(float, box)) for box in np.hstack([centers - sizes / 2, sizes]).round()]

    def render_frame(self, index: int) -> np.ndarray:
        """Return frame `index` as uint8 BGR."""
        return draw_target(self._background, self._target, self.boxes[index])

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.render_frame, range(len(self.boxes)))
