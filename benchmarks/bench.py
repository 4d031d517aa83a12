"""Latency, memory and arithmetic of every variant, interleaved in one run."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from siamedge.benchmarks.profiling.clip import PreloadedClip, load_clips
from siamedge.benchmarks.profiling.footprint import measure_footprint
from siamedge.benchmarks.profiling.power import find_power_meter, measure_joules_per_run
from siamedge.data.datasets import Data
from siamedge.runtime import defaults
from siamedge.runtime.bundle.manifest import PROBES, OpCounts
from siamedge.runtime.bundle.reader import Bundle, open_bundle
from siamedge.runtime.bundle.settings import FrozenModel
from siamedge.runtime.engines import BACKENDS, LayerProfile
from siamedge.runtime.errors import EngineError, InputError
from siamedge.runtime.inference.selection import VariantSelector, select_fallback_variants
from siamedge.runtime.options import RunOptions
from siamedge.runtime.progress import create_progress_bar
from siamedge.runtime.system.hardware import get_cpu_name, get_package_versions
from siamedge.runtime.system.jetson import query_power_mode
from siamedge.runtime.timing import time_interleaved
from siamedge.runtime.tracking.local_search import InferenceStats
from siamedge.runtime.tracking.track import Track

if TYPE_CHECKING:
    from siamedge.models.base import TrackerModel

log = logging.getLogger("siamedge")

Job = Callable[[], object]
SLOWEST_LAYER_COUNT = 8
# The minimum number of timing rounds over all clips.
MIN_ROUNDS = 5
PACKAGES = ("siamedge", "numpy", "openvino", "onnxruntime", "tensorrt", "torch")


class LatencyStats(FrozenModel):
    """Statistics of the time per frame, in ms."""

    mean: float
    p50: float
    p95: float
    p99: float
    fps: float

    @staticmethod
    def from_clip_times(clip_times: list[list[float]]) -> "LatencyStats":
        """Summarize the times in ms of each clip. Clips have equal weight in the mean."""
        mean = float(np.mean([np.mean(times) for times in clip_times]))
        p50, p95, p99 = np.percentile(np.concatenate(clip_times), (50, 95, 99)).tolist()
        return LatencyStats(mean=mean, p50=p50, p95=p95, p99=p99, fps=1e3 / mean)


class VariantProfile(FrozenModel):
    """The latency of one variant, and with `details` its memory and layers."""

    variant: str
    hardware: str
    threads: int | None
    update: LatencyStats
    crop_ms: float
    network_ms: float
    decode_ms: float
    init_ms: float
    full_graph_share: float
    """The fraction of updates that ran the full-size search graph."""
    coasted_share: float
    """The fraction of updates that ran no graph."""
    joules: float | None = None
    load_ms: float | None = None
    peak_mb: float | None = None
    file_mb: float | None = None
    int8_share: float | None = None
    """The fraction of the multiply-accumulates that the engine reports as INT8."""
    slowest_layers: tuple[LayerProfile, ...] = ()


class BenchmarkResult(FrozenModel):
    """Each variant's profile, with the operation counts and a description of the machine."""

    rows: list[VariantProfile]
    auto: str | None
    others: dict[str, LatencyStats]
    """Networks that were timed alone, with no cropping or decoding."""
    parameters: int
    counts: dict[str, OpCounts]
    """From the ONNX graphs, as traced and as rewritten."""
    pytorch_macs: dict[str, int] | None
    crops_per_frame: int
    cpu: str
    power_mode: str | None
    versions: dict[str, str]


@dataclass
class _VariantProfiler:
    """Accumulates one variant's measurements over the clips. `options` is None for PyTorch."""

    track: Track
    options: RunOptions | None
    clip_times: list[list[float]] = field(default_factory=list)
    clip_stats: list[np.ndarray] = field(default_factory=list)
    init_ms: list[float] = field(default_factory=list)
    joules: float | None = None
    update_count = 0

    def create_job(self, clip: PreloadedClip) -> Job:
        start_time = time.perf_counter()
        update = clip.create_update_job(self.track)
        self.init_ms.append((time.perf_counter() - start_time) * 1e3)
        self.track.local_search.stats, self.update_count = InferenceStats(), 0

        def run_counted_update() -> None:
            self.update_count += 1
            update()

        return run_counted_update

    def record_clip(self, times: list[float]) -> None:
        self.clip_times.append(times)
        self.clip_stats.append(np.array(astuple(self.track.local_search.stats)) / self.update_count)

    def create_profile(self) -> VariantProfile:
        network = self.track.network
        crop_seconds, network_seconds, decode_seconds, full_fraction, skipped_fraction = np.mean(self.clip_stats, 0)
        return VariantProfile(
            variant=network.label,
            hardware=network.engine.hardware if network.engine else get_cpu_name(),
            threads=network.engine.options.threads if network.engine else None,
            update=LatencyStats.from_clip_times(self.clip_times),
            crop_ms=crop_seconds * 1e3,
            network_ms=network_seconds * 1e3,
            decode_ms=decode_seconds * 1e3,
            init_ms=float(np.median(self.init_ms)),
            full_graph_share=full_fraction,
            coasted_share=skipped_fraction,
            joules=self.joules,
        )


def bench(
    bundle: Bundle | str | Path,
    source: Data | None = None,
    options: RunOptions | None = None,
    *,
    box: Iterable[float] | None = None,
    model: "TrackerModel | None" = None,
    others: Mapping[str, Job] | None = None,
    seconds: float = defaults.BENCH_SECONDS,
    details: bool = True,
) -> BenchmarkResult:
    """Time the variants of `bundle`, interleaved so that system load affects all of them equally.

    Args:
        bundle: The bundle to time.
        source: The video or sequences to track. By default a generated 720p clip.
        options: Restrict the variants. By default all that can run here are timed.
        box: The first box, when `source` is one video.
        model: A PyTorch model to time as well.
        others: Further jobs to time, by name.
        seconds: The approximate time for each variant, up to 3600.
        details: Whether to also measure load time, memory and the slowest layers.

    Returns:
        One profile for each variant that loads.

    Raises:
        InputError: `seconds` is out of range, or `source` cannot be tracked.
        EngineError: No variant loads.
    """
    bundle, options = open_bundle(bundle), options or RunOptions()
    clip_count, clips = load_clips(source, box)
    if not 0 < seconds <= 3600:
        raise InputError(f"`seconds` is {seconds}. Give a time above 0 and up to 3600.")
    with ExitStack() as stack:
        profilers, pytorch_macs = _create_profilers(bundle, options, stack), None
        if model:
            from siamedge.benchmarks.profiling import pytorch

            pytorch_macs = pytorch.count_macs(model)
            on_gpu = any(item.options and BACKENDS[item.options.backend].is_accelerator for item in profilers)
            network = pytorch.create_reference_network(model, options.threads, on_gpu)
            profilers.insert(0, _VariantProfiler(Track(network), None))
        auto_label = _find_auto_label(bundle, options)
        other_latencies = _time_clips(profilers, others or {}, clips, clip_count, seconds, auto_label)
        rows = [_add_details(bundle, item) if details else item.create_profile() for item in profilers]
    traced_counts = bundle.manifest.model.counts
    return BenchmarkResult(
        rows=rows,
        auto=auto_label,
        others=other_latencies,
        parameters=bundle.manifest.model.parameters,
        counts={f"{role} as traced": counts for role, counts in traced_counts.items()}
        | {f"{role} as run": bundle.get_fp32_graph_entry(role).counts for role in traced_counts},
        pytorch_macs=pytorch_macs,
        crops_per_frame=len(profilers[0].track.network.decoder.scale_factors),
        cpu=get_cpu_name(),
        power_mode=query_power_mode(),
        versions=get_package_versions(*PACKAGES),
    )


def _create_profilers(bundle: Bundle, options: RunOptions, stack: ExitStack) -> list[_VariantProfiler]:
    """Load each variant, and its adaptive form if a policy was tuned for it or `options.adaptive` is set."""
    selector, profilers, errors = VariantSelector(bundle, options), [], []
    variant_keys = selector.list_available_variants()
    tuned_keys = {policy.choice for policy in bundle.manifest.policies}
    if options.adaptive:
        selector.list_candidates()  # Raises EngineError if no variant has a usable policy.
    for key in variant_keys:
        if key in select_fallback_variants(variant_keys):
            continue
        includes_adaptive = selector.find_adaptive_policy(key) and (options.adaptive or key in tuned_keys)
        for adaptive in (False, True) if includes_adaptive else (False,):
            variant_options = options.with_variant(key, adaptive=adaptive)
            try:
                network = stack.enter_context(closing(VariantSelector(bundle, variant_options).load_best_network()))
            except EngineError as error:
                errors.append(error)
            else:
                profilers.append(_VariantProfiler(stack.enter_context(closing(Track(network))), variant_options))
    if not profilers:
        raise errors[0]
    for load_error in errors:
        log.warning("Skipped a variant: %s", load_error)
    return profilers


def _find_auto_label(bundle: Bundle, options: RunOptions) -> str | None:
    try:
        with closing(VariantSelector(bundle, options).load_best_network()) as network:
            return network.label
    except EngineError:
        return None


def _time_clips(
    profilers: list[_VariantProfiler],
    other_jobs: Mapping[str, Job],
    clips: Iterable[PreloadedClip],
    clip_count: int,
    seconds: float,
    auto_label: str | None,
) -> dict[str, LatencyStats]:
    """Record each clip's times in `profilers`, and return the latencies of `other_jobs`."""
    other_times: dict[str, list[list[float]]] = {name: [] for name in other_jobs}
    meter, min_rounds = find_power_meter(), math.ceil(MIN_ROUNDS / clip_count)
    # Second-stage confidence makes every tracker's cost periodic, but whole periods of the slow variants take minutes.
    networks = enumerate(profiler.track.network for profiler in profilers)
    periodic_jobs = {index for index, network in networks if network.policy or network.label == auto_label}
    for clip in create_progress_bar(clips, "Timing", clip_count, "clip"):
        jobs: dict[int | str, Job] = {index: profiler.create_job(clip) for index, profiler in enumerate(profilers)}
        jobs.update(other_jobs.items())
        times = time_interleaved(jobs, seconds * len(jobs) / clip_count, min_rounds, periodic_jobs)
        for name in other_jobs:
            other_times[name].append(times[name])
        for index, profiler in enumerate(profilers):
            profiler.record_clip(times[index])
            if meter and profiler.joules is None:
                profiler.joules = measure_joules_per_run(jobs[index], meter)
    return {name: LatencyStats.from_clip_times(times) for name, times in other_times.items()}


def _add_details(bundle: Bundle, profiler: _VariantProfiler) -> VariantProfile:
    """Return the profile with load time, memory, file size and layer times. PyTorch's has none of these."""
    profile, network = profiler.create_profile(), profiler.track.network
    if not (profiler.options and network.engine):
        return profile
    probes = bundle.load_arrays(PROBES)
    run_count = int(np.clip(300 / profile.network_ms, 8, 300))  # Amortizes the first, cold run.
    layers = network.search.profile(probes["search"][0], network.encode_template(probes["template"][0]), run_count)
    int8_macs = sum(layer.macs for layer in layers if layer.precision == "int8")
    file_names = {name for graph in network.entries for name in (graph.file, *graph.weights)}
    load_ms, peak_mb = measure_footprint(bundle.path, profiler.options)
    return profile.model_copy(
        update={
            "load_ms": load_ms,
            "peak_mb": peak_mb,
            "file_mb": sum(bundle.manifest.files[name].bytes for name in file_names) / 1e6,
            "int8_share": int8_macs / network.entries[1].counts.macs if any(layer.macs for layer in layers) else None,
            "slowest_layers": tuple(sorted(layers, key=lambda layer: -layer.ms)[:SLOWEST_LAYER_COUNT]),
        }
    )
