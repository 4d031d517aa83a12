"""Scoring a bundle on a dataset with the standard tracking metrics."""

import copy
import threading
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from siamedge.data.datasets import Data, list_data_paths
from siamedge.data.formats import ScoringConventions
from siamedge.data.sequence import SequenceError, TrackingSequence, capture_error
from siamedge.data.trajectory import Trajectory
from siamedge.evaluation.protocols import EvaluationResult, get_scoring, run_protocols
from siamedge.evaluation.protocols.result import finish_evaluation, read_evaluation_data
from siamedge.runtime import defaults
from siamedge.runtime.bundle.overrides import override_settings
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.errors import InputError, import_optional, summarize_error
from siamedge.runtime.files import compute_digest
from siamedge.runtime.inference.cache import make_cache_key
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.io.overwrite import check_outputs
from siamedge.runtime.options import RunOptions
from siamedge.runtime.progress import create_progress_bar
from siamedge.runtime.system.hardware import get_cpu_count
from siamedge.runtime.tracking.track import Track


@dataclass(frozen=True)
class _NetworkRequest:
    """What a worker loads. `identity` differs whenever the bundle's graphs or settings do."""

    bundle: Bundle = field(compare=False)
    identity: str
    options: RunOptions


def evaluate(
    bundle: Bundle | str | Path,
    data: Data,
    options: RunOptions | None = None,
    *,
    output: str | Path | None = None,
    resets: bool = True,
    recover: bool = False,
    eao_range: tuple[int, int] | None = None,
    jobs: int = defaults.EVALUATION_JOBS,
    scheduler: str | None = None,
    settings: Mapping[str, Any] | None = None,
    format: str | None = None,
    track: int | None = None,
    allow_partial: bool = False,
) -> EvaluationResult:
    """Track and score every sequence. Each trajectory is cached when it ends, so an interrupted run resumes.

    Args:
        bundle: The bundle, or its path.
        data: A dataset directory, a video, or sequences.
        options: The variant to run, and how.
        output: The directory for the result files, which each sequence's dataset format writes.
        resets: Whether to run VOT's protocol, with resets or from 2020 on with anchors, besides the one-pass protocol.
        recover: Whether to enable re-detection.
        eao_range: The inclusive range of sequence lengths that EAO averages over. By default, the VOT year's.
        jobs: The number of worker processes.
        scheduler: The address of a Dask scheduler, whose workers need `bundle` and `data` at the same paths.
        settings: Tracking settings that replace the bundle's.
        format: The name of the annotations' format. By default, each sequence's is recognized.
        track: The ID of the target in a CVAT or MOTChallenge file that has several.
        allow_partial: Whether to return the other sequences' scores if some are invalid, instead of raising an error.

    Returns:
        The metrics of each sequence and of the whole dataset.

    Raises:
        PartialEvaluationError: If some sequences are invalid. It is an InputError whose `result` scores the others.
        InputError: If no sequence is valid, an argument is invalid, `output` would replace an input, or `scheduler` is
            unreachable.
        BundleError: If `bundle` is missing or damaged.
        EngineError: If the requested variant cannot run.
    """
    bundle, options = override_settings(bundle, settings), options or RunOptions()
    dataset = read_evaluation_data(data, eao_range, format, track)
    sequences = dataset.sequences
    check_outputs([], [bundle.path, *list_data_paths(data, sequences)], output_directories=[output])
    selector = VariantSelector(bundle, options)
    with closing(selector.load_best_network()) as network:
        assert network.variant_key and network.engine
        variant_key, label, engine = network.variant_key, network.label, network.engine
        identity = compute_digest(
            bundle.hash_tracker(variant_key),
            bundle.hash_graphs(*network.entries),
            repr((network.policy, network.confidence, network.stages)),
        )
    outcomes: dict[int, Trajectory | SequenceError] = {}
    pending_keys: dict[int, str] = {}
    for index, sequence in enumerate(sequences):
        if isinstance(sequence_hash := capture_error(sequence.name, _hash_sequence, sequence), SequenceError):
            outcomes[index] = sequence_hash
            continue
        key = make_cache_key("trajectory", [identity, sequence_hash], [engine], [resets, recover])
        if trajectory := selector.cache.load(key, Trajectory):
            outcomes[index] = trajectory
        else:
            pending_keys[index] = key
    resumed_count = sum(isinstance(outcome, Trajectory) for outcome in outcomes.values())

    threads = options.threads or (max(1, get_cpu_count() // jobs) if jobs > 1 else None)
    worker_bundle = copy.copy(bundle)
    worker_bundle.path = bundle.path.absolute()  # A worker may have another working directory.
    request = _NetworkRequest(worker_bundle, identity, options.with_variant(variant_key, threads=threads))
    with ExitStack() as stack:
        stack.callback(_load_network.cache_clear)
        if scheduler:
            stack.enter_context(_connect_scheduler(scheduler))
            stack.enter_context(joblib.parallel_config("dask"))
        pool = joblib.Parallel(-1 if scheduler else jobs, return_as="generator_unordered", batch_size=1)
        finished = pool(
            joblib.delayed(_track_sequence)(
                index, sequences[index], get_scoring(sequences[index]), request, resets, recover
            )
            for index in pending_keys
        )
        for index, outcome in create_progress_bar(finished, "Evaluating", len(pending_keys), "sequence"):
            if isinstance(outcome, Trajectory):
                selector.cache.store(pending_keys[index], Trajectory, outcome)
            outcomes[index] = outcome
    return finish_evaluation(
        label,
        dataset,
        [outcomes[index] for index in range(len(sequences))],
        eao_range=eao_range,
        allow_partial=allow_partial,
        output=output,
        resumed_count=resumed_count,
    )


def _hash_sequence(sequence: TrackingSequence) -> str:
    """A trajectory also depends on the protocol and on annotations that the fingerprint covers only as boxes."""
    masks = [np.hstack(tuple(region)).tolist() for region in sequence.masks or ()]
    arrays = [None if array is None else array.tolist() for array in (sequence.polygons, sequence.anchors)]
    return compute_digest(sequence.fingerprint, sequence.has_ground_truth, masks, arrays, get_scoring(sequence))


def _connect_scheduler(scheduler: str) -> ExitStack:
    stack = ExitStack()
    try:
        stack.enter_context(import_optional("distributed", "cluster").Client(scheduler, timeout=10))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach the Dask scheduler: {summarize_error(error)}. Check its address.") from error
    return stack


@lru_cache(maxsize=1)
def _load_network(request: _NetworkRequest) -> LoadedNetwork:
    """Load the network once for each worker."""
    return VariantSelector(request.bundle, request.options).load_best_network()


_load_lock = threading.Lock()


def _track_sequence(
    index: int,
    sequence: TrackingSequence,
    scoring: ScoringConventions,
    request: _NetworkRequest,
    resets: bool,
    recover: bool,
) -> tuple[int, Trajectory | SequenceError]:
    with _load_lock:
        network = _load_network(request)
    run_tracker = partial(run_protocols, partial(Track, network, recover=recover), resets=resets, accepts_yuv=True)
    return index, capture_error(sequence.name, run_tracker, sequence, scoring)
