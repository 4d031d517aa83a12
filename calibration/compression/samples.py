"""Augmented samples, so that a compressed network keeps what video unlike the calibration set needs."""

import numpy as np

from siamedge.calibration.samples import CalibrationSample
from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation.segments import read_uniform_frames
from siamedge.runtime.boxes import Box, CenterBox
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.preprocessing.crop import Cropper

MAX_GAP_FRAMES, UNLABELED_GAP_FRAMES = 30, 2
# The side of a random target, as a fraction of the frame's shorter side.
RANDOM_SIZE_RANGE = (0.06, 0.4)
# Standard deviations: of the previous box's center in sizes of the target, and of logarithms of the others.
CENTER_JITTER, SIZE_JITTER, ASPECT_JITTER, GAMMA_JITTER, SATURATION_JITTER = 0.2, 0.1, 0.3, 0.3, 0.5
GRAYSCALE_PROBABILITY, INVERSION_PROBABILITY = 0.15, 0.1


def generate_augmented_samples(
    network: LoadedNetwork, sequences: list[TrackingSequence], count: int, seed: int
) -> list[CalibrationSample]:
    """Return `count` pairs of crops, each with its own target, colors and orientation. No search graph runs.

    Half of the targets are the sequences' own, and half are random regions. `reference_box` is the previous box, until
    `relabel_samples` replaces it.
    """
    rng, geometry, samples = np.random.default_rng(seed), network.decoder.geometry, []
    for index, sequence in enumerate(sequences[:count]):
        pairs = [_draw_pair(sequence, rng) for _ in range(index, count, len(sequences))]
        templates: dict[int, tuple[Cropper, np.ndarray]] = {}
        for frame_index, frame in read_uniform_frames(sequence, {i for pair in pairs for i in pair[::2]}):
            for pair_index, (start, box, end, end_box) in enumerate(pairs):
                if frame_index == start:
                    cropper = Cropper(frame, box, geometry)
                    template = np.empty((network.template.crop_px,) * 2 + (3,), np.uint8)
                    cropper.crop_template(frame, geometry.from_initial_box(box), template)
                    templates[pair_index] = cropper, template
                elif frame_index == end:
                    cropper, template = templates.pop(pair_index)
                    previous_box = _jitter_box(geometry.from_initial_box(end_box), rng)
                    crops = np.empty(
                        (len(network.decoder.scale_factors),) + (network.search.crop_px,) * 2 + (3,), np.uint8
                    )
                    for crop, factor in zip(crops, network.decoder.scale_factors, strict=True):
                        cropper.crop_search(frame, previous_box, crop, factor)
                    template, crops = _transform_crops([template, crops], rng)
                    features = network.encode_template(template)
                    samples.append(CalibrationSample(features, crops, previous_box, previous_box, sequence.frame_size))
    return [samples[index] for index in rng.permutation(len(samples))]


def _draw_pair(sequence: TrackingSequence, rng: np.random.Generator) -> tuple[int, Box, int, Box]:
    """Return the frame index and the box of a template, and those of a search in a later frame."""
    start = int(rng.choice(np.flatnonzero(sequence.is_valid_start[:-1])))
    box = Box(*sequence.boxes[start].tolist())
    if rng.random() < 0.5:
        frame_size = np.array(sequence.frame_size)
        aspect = np.exp(rng.normal(0, ASPECT_JITTER) * np.array([1, -1]))
        size = np.minimum(frame_size.min() * np.exp(rng.uniform(*np.log(RANDOM_SIZE_RANGE))) * aspect, frame_size)
        box = Box(*(rng.random(2) * (frame_size - size)).tolist(), *size.tolist())
    elif sequence.is_valid_start[end := min(start + int(rng.integers(MAX_GAP_FRAMES)) + 1, len(sequence) - 1)]:
        return start, box, end, Box(*sequence.boxes[end].tolist())
    return start, box, min(start + UNLABELED_GAP_FRAMES, len(sequence) - 1), box


def _jitter_box(box: CenterBox, rng: np.random.Generator) -> CenterBox:
    (dx, dy), scale = rng.normal(0, CENTER_JITTER, 2).tolist(), float(rng.lognormal(0, SIZE_JITTER))
    return CenterBox(box.cx + dx * box.w, box.cy + dy * box.h, box.w * scale, box.h * scale)


def _transform_crops(arrays: list[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
    """Apply one random mirroring, channel order, saturation and tone curve to all `arrays`, which end in (H, W, 3)."""
    saturation = 0 if rng.random() < GRAYSCALE_PROBABILITY else rng.lognormal(0, SATURATION_JITTER)
    colors = (saturation * np.eye(3)[rng.permutation(3)] + (1 - saturation) / 3).astype(np.float32)
    tones = (255 * np.linspace(0, 1, 256) ** rng.lognormal(0, GAMMA_JITTER)).round().astype(np.uint8)
    tones = 255 - tones if rng.random() < INVERSION_PROBABILITY else tones
    axes = tuple(axis for axis in (-3, -2) if rng.random() < 0.5)
    return [tones[(np.flip(array, axes) @ colors).clip(0, 255).astype(np.uint8)] for array in arrays]
