"""Output validation: every engine must reproduce the stored outputs for the probe crops before it tracks."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing

import numpy as np

from siamedge.runtime.bundle.manifest import (
    NEXT_PREFIX,
    ONLINE_TEMPLATE_CROP,
    PEAK_INDEX,
    PEAK_WEIGHTS,
    STATE_PREFIX,
    GraphEntry,
)
from siamedge.runtime.bundle.settings import TrackingSettings
from siamedge.runtime.engines import Arrays, CompiledGraph, Session
from siamedge.runtime.errors import EngineError
from siamedge.runtime.preprocessing.crop import crop_center

# Several times the error of rounding, and far below that of a broken layer.
FLOAT_TOLERANCES = {"fp32": 2e-3, "fp16": 0.04, "bf16": 0.25}
# An error of this size adds about 0.03 to the cosine distance of two embeddings.
EMBEDDING_TOLERANCE = 0.25


def run_probes(template: CompiledGraph, searches: Iterable[CompiledGraph], probes: Arrays) -> dict[str, np.ndarray]:
    """Return each search graph's outputs for the probes' pairs of crops, under keys such as '255/cls'.

    An initial state is often zero, which would hide errors in the layers that read it. A graph with state therefore
    runs each crop again from the resulting state, under keys such as '255 frame 2/cls'.

    Rounding can move a peak to the next cell, so a graph that regresses only there runs with forced peaks instead.
    """
    outputs: dict[str, list[np.ndarray]] = {}
    features = _encode_templates(template, probes)
    for search in searches:
        with closing(search.create_session()) as session:
            for tensors, crop in zip(features, crop_center(probes["search"], search.crop_px), strict=True):
                session.crops[0] = crop
                for suffix, arrays in _run_probe(session, tensors):
                    for name, array in arrays.items():
                        outputs.setdefault(f"{search.crop_px}{suffix}/{name}", []).append(np.atleast_1d(array))
    return {key: np.concatenate(arrays) for key, arrays in outputs.items()}


def _run_probe(session: Session, tensors: Arrays) -> Iterator[tuple[str, Arrays]]:
    """Yield the suffix of the key and the outputs of each run of the crop in `session`."""

    def run_with(changes: Arrays) -> Arrays:
        session.bind_template_features({**tensors, **changes})
        return _copy_arrays(session.run())

    if (window := tensors.get(PEAK_WEIGHTS)) is not None:
        for cell in list_probe_cells(window.shape[-1]):
            yield "", run_with({PEAK_WEIGHTS: 2.0 * (np.arange(window.size) == cell).reshape(window.shape)})
        return
    yield "", (first := run_with({}))
    if state := {name: first[NEXT_PREFIX + name] for name in tensors if name.startswith(STATE_PREFIX)}:
        yield " frame 2", run_with(state)


def list_probe_cells(map_size: int) -> list[int]:
    """Return the row-major cells at which a peak is forced: two opposite corners, and two cells inside."""
    last = map_size - 1
    return [row * map_size + column for row, column in ((0, last), (last // 4, last // 3), (last // 2,) * 2, (last, 0))]


def select_probe_cells(probes: Arrays, entry: GraphEntry) -> dict[str, np.ndarray]:
    """Convert the dense outputs in `probes` to those that `run_probes` gives for the peak-only graph `entry`."""
    cells, expected = list_probe_cells(entry.score_map_size), {}
    for name, dims in entry.outputs.items():
        key = f"{entry.crop_px}/{name}"
        if name == PEAK_INDEX:
            expected[key] = np.tile(cells, len(probes["search"]))
        elif dims[2:] == (1, 1):
            expected[key] = (
                probes[key].reshape(*probes[key].shape[:2], -1)[..., cells].swapaxes(1, 2).reshape(-1, *dims[1:])
            )
        else:
            expected[key] = probes[key].repeat(len(cells), 0)
    return expected


def run_template_graph(session: Session, crop: np.ndarray, online_crop: np.ndarray) -> Arrays:
    """Return the outputs of a template graph's `session`. A graph without an online template ignores `online_crop`."""
    session.crops[0] = crop
    session.bind_template_features({ONLINE_TEMPLATE_CROP: online_crop[None]})
    return session.run()


def find_worst_output_error(outputs: Arrays, expected: Arrays, settings: TrackingSettings) -> tuple[float, str]:
    """Return the largest RMS error as a fraction of an output's spread, and that output's key. NaN is infinite."""
    errors = {}
    for key, actual in outputs.items():
        pair = [array.astype(np.float64) for array in (actual, expected[key])]
        if key.partition("/")[2] in settings.distance_outputs:  # They come from exp, and are huge far from the target.
            pair = [np.log1p(np.abs(array)) for array in pair]
        errors[key] = _compute_normalized_rms_error(*pair)
    worst = max(errors, key=errors.__getitem__)
    return errors[worst], worst


def compare_templates(template: CompiledGraph, reference: CompiledGraph, probes: Arrays) -> float:
    """Return the largest normalized RMS error of a template graph's joined features against those of `reference`."""
    features = (
        map(join_features, _encode_templates(graph, probes), probes["template"]) for graph in (template, reference)
    )
    return max(map(_compute_normalized_rms_error, *features))


def join_features(outputs: Arrays, crop: np.ndarray) -> np.ndarray:
    """Return the template graph's `outputs` for `crop` as one vector, from which an embedding is computed."""
    # Indices have no distance, and the peak weights depend only on the settings.
    features = [array.ravel() for name, array in outputs.items() if array.dtype.kind == "f" and name != PEAK_WEIGHTS]
    return np.concatenate(features or [crop.ravel()], dtype=np.float32)


def check_finite(outputs: Arrays, label: str) -> None:
    """Raise EngineError if any output has a NaN or an infinity, which could steer the box from any cell."""
    for name, array in outputs.items():
        # argmax and argmin return the first NaN. On a small map they take half the time of np.isfinite.
        if not (math.isfinite(array.item(array.argmax())) and math.isfinite(array.item(array.argmin()))):
            raise EngineError(f"Output {name!r} of {label} has NaN or infinity for this frame. Try precision 'fp32'.")


def _encode_templates(template: CompiledGraph, probes: Arrays) -> list[Arrays]:
    # The online template is a mirror image, so that exchanged inputs fail validation.
    with closing(template.create_session()) as session:
        return [_copy_arrays(run_template_graph(session, crop, crop[:, ::-1].copy())) for crop in probes["template"]]


def _copy_arrays(arrays: Arrays) -> Arrays:
    return {name: array.copy() for name, array in arrays.items()}


def _compute_normalized_rms_error(actual: np.ndarray, expected: np.ndarray) -> float:
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    spread = max(expected.std(), 0.05 * np.abs(expected).max(), 1e-12)
    return float(np.nan_to_num(np.sqrt(np.mean((actual - expected) ** 2)) / spread, nan=np.inf, posinf=np.inf))
