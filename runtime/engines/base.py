"""The engine contract: load a graph, run named arrays, close."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from siamedge.runtime.bundle.manifest import GraphEntry, Precision
from siamedge.runtime.inference.cache import Cache

Arrays = Mapping[str, np.ndarray]


class LayerProfile(NamedTuple):
    """One layer of the graph as the engine executes it."""

    name: str
    kind: str
    precision: str
    ms: float
    macs: int = 0


class Session(ABC):
    """The buffers of one user of a graph. Sessions of one graph can run in different threads."""

    crops: np.ndarray
    """uint8 (count, side, side, BGR), to be filled before `run`."""

    @abstractmethod
    def bind_template_features(self, tensors: Arrays) -> None:
        """Copy the template graph's outputs to the device, as inputs of every later run."""

    @abstractmethod
    def run(self, count: int | None = None) -> Arrays:
        """Run the first `count` crops, or all. The float32 outputs are overwritten by the next run."""

    def start_run(self, count: int | None = None) -> Callable[[], Arrays]:
        """Begin `run(count)`, and return a function that waits for its outputs. By default that function runs it."""
        return partial(self.run, count)

    def close(self) -> None:  # noqa: B027 (only some engines own device memory)
        """Free the device's memory."""


class HostSession(Session):
    """The base for engines that run one crop at a time on NumPy arrays."""

    def __init__(self, entry: GraphEntry, count: int) -> None:
        self.crops = np.zeros((count, entry.crop_px, entry.crop_px, 3), np.uint8)
        self.template_features = {
            name: np.zeros(dims, entry.get_dtype(name))
            for name, dims in entry.inputs.items()
            if name != entry.crop_name
        }
        outputs = {name: np.zeros((count, *dims), entry.get_dtype(name)) for name, dims in entry.outputs.items()}
        self.crop_inputs = [{entry.crop_name: crop[None], **self.template_features} for crop in self.crops]
        self.crop_outputs = [{name: array[index, ...] for name, array in outputs.items()} for index in range(count)]
        self._results = [stack_outputs(outputs, used) for used in range(count + 1)]

    @abstractmethod
    def run_crop(self, index: int) -> None:
        """Fill `crop_outputs[index]` from `crop_inputs[index]`."""

    def bind_template_features(self, tensors: Arrays) -> None:
        for name, array in self.template_features.items():
            array[...] = tensors[name]

    def run(self, count: int | None = None) -> Arrays:
        count = count or len(self.crops)
        for index in range(count):
            self.run_crop(index)
        return self._results[count]


def stack_outputs(outputs: Arrays, count: int) -> Arrays:
    """Return views of the first `count` runs' outputs, joined along the graph's own first axis."""
    return {
        name: array[0, ...] if count == 1 else array[:count].reshape(-1, *array.shape[2:])
        for name, array in outputs.items()
    }


def unstack_outputs(outputs: Arrays, count: int) -> list[Arrays]:
    """Return views of each run's outputs. This is the inverse of `stack_outputs`."""
    if count == 1:
        return [outputs]
    parts = {name: np.split(array, count) for name, array in outputs.items()}
    return [{name: arrays[index] for name, arrays in parts.items()} for index in range(count)]


class CompiledGraph(ABC):
    """A graph that is loaded on an engine."""

    crop_px: int

    @abstractmethod
    def create_session(self, count: int = 1) -> Session:
        """Allocate the buffers for `count` crops. The caller closes the session."""

    def profile(self, crop: np.ndarray, tensors: Arrays, runs: int) -> list[LayerProfile]:
        """Return each layer's mean time over `runs` runs of one crop, or nothing if the engine cannot profile."""
        return []

    def close(self) -> None:  # noqa: B027
        """Free the device's memory, after closing the sessions."""


@dataclass(frozen=True)
class EngineOptions:
    device: str | None = None
    threads: int | None = None
    streams: int = 1
    """How many sessions will run at once. `threads` is for each of them."""
    cache: Cache | None = None
    build: bool = True
    retry_failed: bool = False
    """Whether to repeat a build whose failure is in the cache."""


class GraphSource(NamedTuple):
    path: Path
    entry: GraphEntry
    identity: str
    """A hash of the graph and its weights."""


class Engine(ABC):
    """An engine on one device."""

    version: str
    hardware: str
    precisions: tuple[Precision, ...]
    on_cpu = True
    runs_asynchronously = False
    """Whether the device works between `Session.start_run` and the wait, so that one thread can keep it busy."""

    def __init__(self, options: EngineOptions) -> None:
        self.options = options

    @property
    def identity(self) -> list[str]:
        """Everything about this engine that can change its outputs, for cache keys."""
        # The thread count follows the process's CPU affinity, which must not hide a stored regression.
        return [type(self).__name__, self.version, re.sub(r", \d+ threads", "", self.hardware)]

    def list_forms(self, graphs: list[GraphEntry]) -> dict[str, list[GraphEntry]]:
        """Return the equivalent subsets of `graphs` that this engine can run, by name, in the order to try them."""
        return {"the graph": graphs}

    def prepare(self, sources: Iterable[GraphSource]) -> None:  # noqa: B027 (only some engines build slowly)
        """Build these graphs in parallel. A failure is reported by `load`."""

    @abstractmethod
    def load(self, path: Path, entry: GraphEntry, precision: Precision, identity: str | None = None) -> CompiledGraph:
        """Compile a graph. The caller closes it.

        Args:
            path: The graph file.
            entry: Its manifest entry.
            precision: One of `precisions`.
            identity: A hash of the graph and its weights. Without one, the result is not cached.

        Raises:
            EngineError: The engine cannot compile or run the graph.
        """
