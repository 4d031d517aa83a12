"""Generated images with the statistics of a photograph."""

import cv2
import numpy as np


def generate_texture(width: int, height: int, rng: np.random.Generator) -> np.ndarray:
    """Return a BGR image with smooth color at several scales, with edges and corners, as in a photograph."""
    canvas = np.full((height, width, 3), 125, np.float32)
    for cells, strength in ((3, 38), (9, 20), (30, 10), (110, 6)):
        noise = rng.normal(size=(cells, cells, 1)) + 0.45 * rng.normal(size=(cells, cells, 3))
        canvas += strength * cv2.resize(noise.astype(np.float32), (width, height), interpolation=cv2.INTER_CUBIC)
    image = canvas.clip(0, 255).astype(np.uint8)
    for _ in range(14):
        corners = (rng.random(2) + rng.normal(0, 0.07, (4, 2))) * (width, height)
        color = rng.integers(30, 190) + rng.integers(0, 60, 3)
        cv2.fillPoly(image, [corners.astype(np.int32)], color.tolist(), cv2.LINE_AA)
    return image
