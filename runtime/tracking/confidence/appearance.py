"""The target's appearance model: template-graph embeddings and color histograms of two reference crops."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from siamedge.runtime.boxes import CenterBox
from siamedge.runtime.preprocessing.frames import Frame
from siamedge.runtime.tracking.confidence.color_histogram import ColorHistogram
from siamedge.runtime.tracking.confidence.features import compute_template_fractions
from siamedge.runtime.tracking.local_search import LocalSearch


class AppearanceDistances(NamedTuple):
    """The second-stage features that compare a box with the appearance model."""

    embedding_distance: float
    """To the latest reference."""
    embedding_drift: float
    """The distance to the initial template, minus that of the latest reference."""
    color_distance: float
    """To the nearer of the two references."""
    color_margin: float
    """The distance to the latest reference's surroundings, minus that to its box."""


class _AppearanceSample:
    """The template crop of a box and its descriptors, computed on first use, so that a confirmed track needs none."""

    # Not functools.cached_property, which before Python 3.12 holds one lock for all instances and threads.
    def __init__(
        self,
        local_search: LocalSearch,
        get_crop: Callable[[], np.ndarray],
        center_box: CenterBox,
        embedding: np.ndarray | None = None,
    ) -> None:
        self._network, self._get_crop, self._center_box = local_search.network, get_crop, center_box
        self._crop: np.ndarray | None = None
        self._embedding = embedding
        self._histogram: ColorHistogram | None = None

    @property
    def crop(self) -> np.ndarray:
        if self._crop is None:
            self._crop = self._get_crop()
        return self._crop

    @property
    def embedding(self) -> np.ndarray:
        if self._embedding is None:
            self._embedding = self._network.encoder.compute_embedding(self.crop)
        return self._embedding

    @property
    def histogram(self) -> ColorHistogram:
        if self._histogram is None:
            width, height = compute_template_fractions(self._network.decoder.geometry, self._center_box)
            self._histogram = ColorHistogram(self.crop, width, height, self._network.stages.confidence.color)
        return self._histogram


class AppearanceModel:
    """Compares boxes with the initial template and with the latest appearance reference."""

    def __init__(self, local_search: LocalSearch, initial_box: CenterBox) -> None:
        self._local_search = local_search
        crop, encoder = local_search.template_crop, local_search.network.encoder
        # Computing this now keeps one run of the template graph out of the first unconfirmed frame.
        embedding = encoder.compute_template_embedding(crop, local_search.memory.inputs)
        self._initial = self._latest = _AppearanceSample(local_search, lambda: crop, initial_box, embedding)

    def set_reference(self, frame: Frame, center_box: CenterBox) -> None:
        """Replace the latest reference by the target at `center_box`."""
        self._latest = self._crop_sample(frame, center_box)

    def compute_distances(self, frame: Frame, center_box: CenterBox) -> AppearanceDistances:
        """Return the distances of `center_box`. The template graph runs for it and for each new reference."""
        sample, initial, latest = self._crop_sample(frame, center_box), self._initial.embedding, self._latest.embedding
        compute_distance = self._local_search.network.encoder.compute_distance
        drift = compute_distance(sample.embedding, initial) - compute_distance(latest, initial)
        return AppearanceDistances(compute_distance(sample.embedding, latest), drift, *self._compare_colors(sample))

    def _compare_colors(self, sample: _AppearanceSample) -> tuple[float, float]:
        latest_distance, surroundings_distance = sample.histogram.compute_distances(self._latest.histogram)
        initial_distance, _ = sample.histogram.compute_distances(self._initial.histogram)
        return min(latest_distance, initial_distance), surroundings_distance - latest_distance

    def _crop_sample(self, frame: Frame, center_box: CenterBox) -> _AppearanceSample:
        return _AppearanceSample(self._local_search, self._local_search.defer_template(frame, center_box), center_box)
