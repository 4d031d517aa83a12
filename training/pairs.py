"""Training pairs, cropped by the runtime's code. A pair depends only on the seed and its index, for exact resuming."""

import cv2
import numpy as np
from torch.utils.data import Dataset

from siamedge.runtime.boxes import Box, CenterBox
from siamedge.runtime.decoders import Decoder
from siamedge.runtime.errors import InputError
from siamedge.runtime.preprocessing.crop import Cropper
from siamedge.training.config import TrainingConfig
from siamedge.training.sources.table import TargetTable

TEMPLATE_SHIFT_PX, TEMPLATE_ZOOM = 4.0, 0.05
BLUR_LENGTHS_PX = range(5, 46, 2)


def blur_crop(crop: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random mix of a horizontal and a vertical motion blur of `crop`, as SiamCAR is trained with."""
    length, weight = int(rng.choice(BLUR_LENGTHS_PX)), rng.random()
    return cv2.addWeighted(cv2.blur(crop, (length, 1)), weight, cv2.blur(crop, (1, length)), 1 - weight, 0)


def _expand_setting(name: str, value: float | tuple[float, ...], tables: list[TargetTable]) -> np.ndarray:
    """Return the value of the setting `name` for each of `tables`."""
    if isinstance(value, tuple) and len(value) != len(tables):
        raise InputError(
            f"{name} has {len(value)} values. Give one, or one for each of the {len(tables)} datasets: "
            f"{', '.join(table.name for table in tables)}."
        )
    return np.broadcast_to(value, len(tables))


class PairDataset(Dataset):
    """An unbounded dataset of uint8 template crops, uint8 search crops, and targets as `compute_loss` takes them.

    Raises:
        InputError: If a per-dataset setting of `config` does not have one value for each of `tables`.
    """

    def __init__(self, tables: list[TargetTable], decoder: Decoder, config: TrainingConfig) -> None:
        self._tables, self._decoder, self._config = tables, decoder, config
        self._max_gaps = _expand_setting("max_gap_frames", config.max_gap_frames, tables)
        weights = _expand_setting("dataset_weights", config.dataset_weights, tables)
        self._probabilities = weights / weights.sum()

    def __getitem__(self, pair_index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        config, settings = self._config, self._decoder.settings
        # The order of the draws is part of the checkpoint format, because it determines a resumed run's pairs.
        rng = np.random.default_rng([config.seed, pair_index])
        table_index = rng.choice(len(self._tables), p=self._probabilities) if len(self._tables) > 1 else 0
        table = self._tables[table_index]
        template_row, search_row = table.sample_rows(rng, self._max_gaps[table_index])
        template = table.read_row(template_row)
        search = template if search_row == template_row else table.read_row(search_row)
        z, _ = self._crop_with_jitter(*template, settings.template_px, TEMPLATE_SHIFT_PX, TEMPLATE_ZOOM, rng)
        x, target = self._crop_with_jitter(*search, settings.search_px, config.max_shift_px, config.max_zoom, rng)
        # Both crops get the same flip and channel permutation, so that they still show the same target.
        if rng.random() < 0.5:
            z, x, target[0] = z[:, ::-1], x[:, ::-1], -target[0]
        channels = rng.permutation(3) if rng.random() < 0.5 else np.arange(3)
        z, x = (cv2.convertScaleAbs(crop[:, :, channels], alpha=rng.uniform(0.8, 1.2)) for crop in (z, x))
        return z, blur_crop(x, rng) if rng.random() < config.blur_probability else x, target

    def _crop_with_jitter(
        self, frame: np.ndarray, box: Box, side: int, shift_px: float, zoom: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        geometry, size_factor = self._decoder.geometry, 1 + rng.uniform(-zoom, zoom)
        true_box = geometry.from_initial_box(box)
        width, height = box.w * size_factor, box.h * size_factor
        crop_scale = 1 / geometry.compute_search_scale(true_box._replace(w=width, h=height))[0]
        dx, dy = rng.uniform(-shift_px, shift_px, 2)
        crop = np.empty((side, side, 3), np.uint8)
        crop_box = CenterBox(true_box.cx - dx / crop_scale, true_box.cy - dy / crop_scale, width, height)
        Cropper(frame, box, geometry).crop_search(frame, crop_box, crop)
        return crop, np.array([dx, dy, box.w * crop_scale, box.h * crop_scale], np.float32)
