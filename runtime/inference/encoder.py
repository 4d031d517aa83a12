"""The template graph, which computes the search graph's template features and the confidence stage's embeddings."""

import math
import threading
from functools import cached_property
from itertools import combinations

import numpy as np

from siamedge.runtime.bundle.manifest import STATE_PREFIX
from siamedge.runtime.engines import Arrays, CompiledGraph, Session
from siamedge.runtime.inference.probes import check_finite, join_features, run_template_graph
from siamedge.runtime.preprocessing.texture import generate_texture


class TemplateEncoder:
    """Runs the template graph for all targets of a network, from any thread.

    Args:
        graph: The template graph.
        embedding_graph: A faster, less precise form of `graph` that is used only for embeddings.
    """

    def __init__(self, graph: CompiledGraph, embedding_graph: CompiledGraph | None = None) -> None:
        self.graph, self.embedding_graph, self._lock = graph, embedding_graph or graph, threading.RLock()
        self._sessions: dict[CompiledGraph, Session] = {}
        self._blank_features: np.ndarray | None = None
        self._distance_scale = 1.0

    @cached_property
    def has_state(self) -> bool:
        """Whether the graph outputs an initial state for the search graph."""
        outputs = self.encode_template(np.full((self.graph.crop_px,) * 2 + (3,), 128, np.uint8))
        return any(name.startswith(STATE_PREFIX) for name in outputs)

    def encode_template(self, crop: np.ndarray, online_crop: np.ndarray | None = None) -> Arrays:
        """Return a copy of the graph's outputs for a uint8 BGR `crop`, and an online template that defaults to it.

        Raises:
            EngineError: An output is not finite.
        """
        with self._lock:
            return {name: array.copy() for name, array in self._run_graph(self.graph, crop, online_crop).items()}

    def prepare_embeddings(self, negative_sample_count: int) -> None:
        """Measure the mean distance between `negative_sample_count` random textures. Later calls do nothing."""
        with self._lock:
            if self._blank_features is not None:
                return
            side_px = self.graph.crop_px
            self._blank_features = self._compute_features(np.full((side_px, side_px, 3), 128, np.uint8))
            embeddings = [
                self.compute_embedding(generate_texture(side_px, side_px, np.random.default_rng(seed)))
                for seed in range(negative_sample_count)
            ]
            distances = [self.compute_distance(*pair) for pair in combinations(embeddings, 2)]
            self._distance_scale = max(float(np.mean(distances)), 1e-6)

    def compute_embedding(self, crop: np.ndarray) -> np.ndarray:
        """Return the features of `crop` minus those of a gray crop, as a unit vector. Needs `prepare_embeddings`."""
        return self._normalize_features(self._compute_features(crop))

    def compute_template_embedding(self, crop: np.ndarray, outputs: Arrays) -> np.ndarray:
        """Return `compute_embedding(crop)`, from the `outputs` of `encode_template(crop)` if one graph gives both."""
        if self.embedding_graph is self.graph:
            return self._normalize_features(join_features(outputs, crop))
        return self._normalize_features(self._compute_features(crop))

    def compute_distance(self, first: np.ndarray, second: np.ndarray) -> float:
        """Return the scaled cosine distance of two embeddings: 0 for equal crops, and about 1 for unrelated ones."""
        return (1 - _compute_dot_product(first, second)) / self._distance_scale

    def close(self) -> None:
        """Release the sessions. The graphs stay open."""
        while self._sessions:
            self._sessions.popitem()[1].close()

    def _compute_features(self, crop: np.ndarray) -> np.ndarray:
        with self._lock:
            return join_features(self._run_graph(self.embedding_graph, crop), crop)

    def _normalize_features(self, features: np.ndarray) -> np.ndarray:
        assert self._blank_features is not None
        features = features - self._blank_features
        return features / (math.sqrt(_compute_dot_product(features, features)) + 1e-12)

    def _run_graph(self, graph: CompiledGraph, crop: np.ndarray, online_crop: np.ndarray | None = None) -> Arrays:
        if graph not in self._sessions:
            self._sessions[graph] = graph.create_session()
        outputs = run_template_graph(self._sessions[graph], crop, crop if online_crop is None else online_crop)
        check_finite(outputs, "the template graph")
        return outputs


def _compute_dot_product(first: np.ndarray, second: np.ndarray) -> float:
    # BLAS is avoided, because its threads would start and then busy-wait on the engine's cores.
    return float((first * second).sum())
