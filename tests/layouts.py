"""Small datasets in the official layouts, and a tracker with known errors to score on them."""

import cv2
import numpy as np
from helpers import write_images

FRAME_SIZE = (96, 64)


def write_frames(directory, frame_count, name="{:08d}.png", first=1):
    """Write frames whose gray level, up to 255, is their index."""
    frames = (np.full((*FRAME_SIZE[::-1], 3), index % 256, np.uint8) for index in range(frame_count))
    write_images(directory, frames, name, first)


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (row if isinstance(row, str) else ",".join(f"{value:g}" for value in np.ravel(row)) for row in rows)
    path.write_text("".join(f"{line}\n" for line in lines))


def generate_polygons(frame_count, seed):
    """Return (frames, 8) corners of a rotating rectangle that moves across the frame's edges."""
    x, y, angle = np.random.default_rng(seed).uniform(0, 6, (3, 1)) + np.arange(frame_count) * [[0.03], [0.04], [0.05]]
    centers = 48 + 42 * np.sin(x) + 1j * (32 + 26 * np.sin(y))
    corners = centers[:, None] + np.exp(1j * angle)[:, None] * [-14 - 7j, 14 - 7j, 14 + 7j, -14 + 7j]
    return np.stack([corners.real, corners.imag], -1).reshape(-1, 8).round(2)


def encode_mask(polygon, frame_size=FRAME_SIZE):
    """Return VOT's row for the pixels of `polygon`, or for an empty mask if it is NaN."""
    if np.isnan(polygon).any():
        return "m0,0,0,0,0"
    image = cv2.fillConvexPoly(np.zeros(frame_size[::-1], np.uint8), polygon.reshape(-1, 2).astype(np.int32), 1)
    x, y, width, height = cv2.boundingRect(image)
    pixels = image[y : y + height, x : x + width].ravel()
    run_lengths = np.diff(np.flatnonzero(np.diff(pixels, prepend=0)), prepend=0, append=len(pixels))
    return "m" + ",".join(map(str, [x, y, width, height, *run_lengths]))


def write_vot_sequence(directory, rows, anchors=None):
    """Write the annotations of a VOT sequence, and add it to the dataset's list. `anchors` maps index to direction."""
    write_rows(directory / "groundtruth.txt", rows)
    (directory / "sequence").write_text("channels.color=color/%08d.png\nformat=default\nfps=30\n")
    if anchors:
        write_rows(directory / "anchor.value", [anchors.get(index, 0) for index in range(len(rows))])
    with (directory.parent / "list.txt").open("a") as file:
        file.write(f"{directory.name}\n")


class NoisyTracker:
    """Follows the nearest of `sequences` with seeded noise, and sometimes jumps away for 15 frames.

    It needs the frames of `write_frames`.
    """

    def __init__(self, sequences, seed=0, jump_probability=0.012):
        self.sequences, self.seed, self.jump_probability = sequences, seed, jump_probability

    def init(self, frame, box):
        index = int(frame[0, 0, 0])
        candidates = [sequence.reference_boxes for sequence in self.sequences if index < len(sequence)]
        self.boxes = next(boxes for boxes in candidates if np.allclose(boxes[index], box))
        self.rng, self.lost_frame_count = np.random.default_rng([self.seed, index, len(self.boxes)]), 0

    def update(self, frame):
        box = self.boxes[frame[0, 0, 0]] + self.rng.normal(0, 2, 4)
        self.lost_frame_count = 15 if self.rng.random() < self.jump_probability else max(0, self.lost_frame_count - 1)
        return None if np.isnan(box).any() else np.add(box, (40 * bool(self.lost_frame_count), 0, 0, 0))
