"""Building and running tiny TensorRT engines with every operator that the built-in networks need."""

import time
from contextlib import closing
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from siamedge.runtime.bundle.manifest import GraphEntry
from siamedge.runtime.bundle.settings import FrozenModel
from siamedge.runtime.engines.base import EngineOptions
from siamedge.runtime.errors import EngineError

DATA_DIRECTORY = Path(__file__).with_name("self_test_data")
# Of an output's largest magnitude. FP16 can move an INT8 input by one step, which gives about a third of this.
TOLERANCE = 0.03


class SelfTestResult(FrozenModel):
    name: str
    error: str | None
    seconds: float
    """The time to build and run the engine, which several operators can share."""


def read_test_graphs() -> dict[str, list[GraphEntry]]:
    """Return every form of each test graph, by its subdirectory of `DATA_DIRECTORY`."""
    return TypeAdapter(dict[str, list[GraphEntry]]).validate_json((DATA_DIRECTORY / "graphs.json").read_bytes())


def run_self_test(device: str | None = None) -> list[SelfTestResult]:
    """Return a result for each group of operators. Nothing is read from the cache or written to it.

    Raises:
        EngineError: TensorRT, its CUDA bindings or the GPU is missing.
    """
    from siamedge.runtime.engines.tensorrt.engine import BuildRequest, TensorRTEngine, TensorRTGraph

    engine = TensorRTEngine(EngineOptions(device))
    with np.load(DATA_DIRECTORY / "arrays.npz") as archive:
        arrays = dict(archive)

    def test_graph(path: Path, entry: GraphEntry) -> list[SelfTestResult]:
        started, errors = time.perf_counter(), dict[str, str | None]()
        try:
            plan = engine.get_plan(replace(BuildRequest.from_entry(path, entry), optimization_level=0), str(path))
            with (
                closing(TensorRTGraph(plan, entry, engine.device)) as graph,
                closing(graph.create_session()) as session,
            ):
                session.crops[:] = arrays[entry.crop_name]
                session.bind_template_features(arrays)
                for name, output in session.run().items():
                    error = np.abs(output - arrays[name]).max() / np.abs(arrays[name]).max()
                    errors[name] = None if error <= TOLERANCE else f"Error {error:.3g}; the tolerance is {TOLERANCE}."
        except EngineError as failure:
            errors = dict.fromkeys(entry.outputs, str(failure))
        suffix, seconds = " as gathers" if entry.gathers else "", time.perf_counter() - started
        return [SelfTestResult(name=name + suffix, error=error, seconds=seconds) for name, error in errors.items()]

    cases = []
    for name, graphs in read_test_graphs().items():
        entries = [form[0] for form in engine.list_forms(graphs).values()]
        cases += [(DATA_DIRECTORY / name / entry.file, entry) for entry in entries if entry.typed == entries[0].typed]
    with ThreadPool(min(len(cases), engine.count_parallel_builds(0))) as pool:
        return [result for results in pool.starmap(test_graph, cases, 1) for result in results]
