"""Adding INT8 variants to a bundle, with the verdicts, latencies and policies that `auto` uses."""

from collections.abc import Iterable
from pathlib import Path

from siamedge.calibration.budget import plan_budget
from siamedge.calibration.compression.search import collect_compression_dataset
from siamedge.calibration.dataset import collect_dataset
from siamedge.calibration.recorder import ManifestRecorder
from siamedge.calibration.target import TargetCalibrator
from siamedge.data.datasets import Data, read_sequences
from siamedge.evaluation import gate
from siamedge.evaluation.holdout import split_holdout
from siamedge.evaluation.independence import group_by_fingerprint
from siamedge.export.staging import stage_bundle
from siamedge.export.writer import BundleWriter
from siamedge.runtime import defaults
from siamedge.runtime.bundle.manifest import Backend
from siamedge.runtime.bundle.reader import Bundle, open_bundle
from siamedge.runtime.engines import BACKENDS, parse_backends
from siamedge.runtime.errors import InputError
from siamedge.runtime.inference.cache import Cache


def calibrate(
    bundle: Bundle | str | Path,
    data: Data,
    targets: Iterable[str] = defaults.CALIBRATION_TARGETS,
    *,
    box: Iterable[float] | None = None,
    max_drop: float = gate.DEFAULT_MAX_DROP,
    max_minutes: float | None = None,
    adaptive: bool = True,
    compress: bool = False,
    cache_dir: str | Path | None = None,
) -> Bundle:
    """Add an INT8 variant for each target to `bundle`. The bundle is replaced atomically, after all targets.

    Args:
        bundle: The bundle to modify.
        data: A directory of sequences or one video, with or without ground truth.
        targets: The backends to calibrate for. Their earlier results are replaced.
        box: The first box, when `data` is one video.
        max_drop: The maximum paired AUC drop on held-out video.
        max_minutes: The nominal time for each target, which sets the counts in the manifest's `work_budgets`.
            By default it depends on the size of the network.
        adaptive: Whether to also tune an adaptive policy.
        compress: Whether to also add variants of a pruned and factorized search graph. Compression and quantization
            together stay within `max_drop`.
        cache_dir: The cache directory for the FP32 tracks.

    Returns:
        The updated bundle. A variant that misses `max_drop` is stored with its verdict, and `auto` avoids it.

    Raises:
        InputError: An argument is invalid, or `data` has no target to track.
        BundleError: `bundle` is missing or damaged.
    """
    bundle, backends = open_bundle(bundle), validate_targets(targets)
    gate.check_budget(max_drop, max_minutes)
    sequences = read_sequences(data, box, split="train")
    held_out_count = len(group_by_fingerprint(split_holdout(sequences, "calibration")[1]))
    budget = plan_budget(bundle, backends[0], max_minutes, held_out_count, compress)
    with stage_bundle(bundle.path) as directory:
        recorder = ManifestRecorder(BundleWriter(directory, Bundle(bundle.path)))
        dataset = collect_dataset(recorder.bundle, sequences, budget, cache := Cache(cache_dir))
        compression = collect_compression_dataset(recorder.bundle, dataset, budget, cache) if compress else None
        for target in backends:
            recorder.remove_target(target)
            target_budget = budget.model_copy(update={"target": target})
            TargetCalibrator(dataset, recorder, target_budget, max_drop).calibrate_target(adaptive, compression)
        recorder.record_latencies()
        recorder.record_provenance(sequences)
    return Bundle(bundle.path)


def validate_targets(targets: Iterable[str]) -> list[Backend]:
    """Return `targets` without repeats. Raises InputError if there is none, or one is unknown or has no quantizer."""
    if not (backends := parse_backends(targets)):
        raise InputError("`targets` is empty. Name at least one backend to calibrate for.")
    if unsupported := [name for name in backends if not BACKENDS[name].quantizers]:
        raise InputError(f"The backend {unsupported[0]!r} has no quantizer, so it cannot be in `targets`.")
    return backends
