"""How much each value of the search graph's outputs matters to the decoded box."""

import numpy as np

from siamedge.calibration.samples import MAX_IOU_ERROR, CalibrationSample
from siamedge.runtime.boxes import compute_iou
from siamedge.runtime.decoders import Decoder
from siamedge.runtime.engines import Arrays

# An output's unit is the size of the noise that causes this mean IoU error.
UNIT_IOU_ERROR = 0.03
# Multiples of an output's standard deviation.
NOISE_LEVELS = np.geomspace(1e-3, 1, 7)
NOISE_DRAW_COUNT = 512
# The weight of a cell with the lowest score, against 1 for the peak. Such a cell must not rise to a false peak.
BACKGROUND_WEIGHT = 0.03


class BoxObjective:
    """Weights outputs by probing `decoder` with noise, so that it needs no gradient of the decoder.

    Args:
        decoder: Any decoder.
        samples: Calibration samples.
        outputs: The FP32 outputs for the first crop of each sample.
    """

    def __init__(self, decoder: Decoder, samples: list[CalibrationSample], outputs: list[Arrays]) -> None:
        self._decoder, self._rng = decoder, np.random.default_rng(0)
        self._units = {
            name: self._measure_unit(name, samples, outputs) for name in decoder.settings.get_output_channels()
        }

    def draw_gradients(self, sample: CalibrationSample, outputs: Arrays) -> dict[str, np.ndarray]:
        """Return output gradients with random signs, whose covariance is the weight of each value's squared error."""
        scores = self._decoder.decode(outputs, sample.previous_box).scores
        cell_weights = ((scores - scores.min()) / (np.ptp(scores) + 1e-12)) ** 4 + BACKGROUND_WEIGHT
        gradients = {}
        for name, unit in self._units.items():
            array = outputs[name]
            weights = cell_weights if array.shape[2:] == scores.shape else np.ones(array.shape[2:])
            gradient = self._rng.choice((-1, 1), array.shape) * weights / np.sqrt((weights**2).sum() * array.shape[1])
            gradients[name] = (gradient / (unit * self._get_scale(name, array))).astype(np.float32)
        return gradients

    def _get_scale(self, name: str, array: np.ndarray) -> np.ndarray | float:
        """A distance matters relative to its size."""
        return np.abs(array) + 1 if name in self._decoder.settings.distance_outputs else 1.0

    def _measure_unit(self, name: str, samples: list[CalibrationSample], outputs: list[Arrays]) -> float:
        decoder, is_distance = self._decoder, name in self._decoder.settings.distance_outputs
        levels = NOISE_LEVELS * (1 if is_distance else np.std([maps[name] for maps in outputs]) + 1e-12)
        errors = np.zeros(len(levels))
        for draw in range(NOISE_DRAW_COUNT):
            maps, previous = outputs[draw % len(outputs)], samples[draw % len(outputs)].previous_box
            noise = self._rng.standard_normal(maps[name].shape, np.float32) * self._get_scale(name, maps[name])
            reference, *boxes = (
                decoder.geometry.to_box(decoder.decode({**maps, name: maps[name] + level * noise}, previous).center_box)
                for level in [0, *levels.tolist()]
            )
            errors += np.fmin(1 - compute_iou(np.array(boxes), np.array(reference)), MAX_IOU_ERROR) / NOISE_DRAW_COUNT
        return float(np.exp(np.interp(UNIT_IOU_ERROR, np.maximum.accumulate(errors), np.log(levels))))
