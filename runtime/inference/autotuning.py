"""Timing variants and thread counts on this device."""

import logging
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import partial
from statistics import median

import numpy as np

from siamedge.runtime.bundle.manifest import PROBES, Backend, LatencyRecord, VariantKey
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.engines import GraphSource
from siamedge.runtime.errors import EngineError, NotBuiltError
from siamedge.runtime.inference.cache import make_cache_key
from siamedge.runtime.inference.catalog import VariantCatalog
from siamedge.runtime.inference.network import list_sources, load_network
from siamedge.runtime.system.hardware import get_cpu_count
from siamedge.runtime.timing import time_interleaved
from siamedge.runtime.tracking.local_search import InferenceStats
from siamedge.runtime.tracking.track import Track

log = logging.getLogger("siamedge")

# Under this many multiply-accumulates, waking threads for each layer can cost more than they save.
SMALL_NETWORK_MACS = 500_000_000
# With more threads an update must be this much faster: their gain varies with the load, and reading video
# needs a core too.
MIN_THREAD_GAIN = 1.25
SECONDS_PER_CONFIGURATION = 0.1


def is_small_network(bundle: Bundle) -> bool:
    return bundle.get_fp32_graph_entry("search").counts.macs < SMALL_NETWORK_MACS


def log_skipped_variant(error: EngineError) -> None:
    """Report why `auto` passes over a variant. NotBuiltError is raised, since `build=False` asks for an error."""
    if isinstance(error, NotBuiltError):
        raise error
    log.warning("auto skips a variant: %s", error)


class Autotuner:
    def __init__(self, catalog: VariantCatalog) -> None:
        self._catalog, self._bundle, self._options = catalog, catalog.bundle, catalog.options

    def list_thread_counts(self, variant_key: VariantKey) -> list[int | None]:
        """Return the thread counts worth timing. None is the engine's default."""
        is_tunable = self._options.threads is None and is_small_network(self._bundle) and get_cpu_count() > 1
        is_tunable = is_tunable and self._catalog.create_engine(variant_key.backend).on_cpu
        return [None, 1] if is_tunable else [self._options.threads]

    def get_or_measure_latencies(
        self, variant_keys: list[VariantKey], *, force_measure: bool = False
    ) -> list[LatencyRecord]:
        """Return the latencies of the variants that load, fastest first: from the cache, the bundle, or measured now.

        Raises:
            EngineError: None of them loads.
        """
        cache, threads = self._catalog.cache, self._options.threads
        engines = {key: self._catalog.create_engine(key.backend) for key in variant_keys}
        hashes = [self._bundle.hash_graphs(*self._bundle.list_graph_entries(key)) for key in variant_keys]
        cache_key = make_cache_key(
            "timings", hashes, engines.values(), [list(map(str, variant_keys)), threads, get_cpu_count()]
        )
        records = None if force_measure else cache.load(cache_key, list[LatencyRecord])
        if records is None and not force_measure and threads is None:
            hardware = {key: engine.hardware for key, engine in engines.items()}
            stored = [
                record for record in self._bundle.manifest.timings if hardware.get(record.choice) == record.hardware
            ]
            records = stored if len(stored) == len(variant_keys) else None
        if records is None:
            records = self._measure_latencies(variant_keys)
            if len(records) == len(variant_keys):  # A variant that failed to load may load next time.
                cache.store(cache_key, list[LatencyRecord], records)
        return sorted(records, key=lambda record: record.network_ms)

    def _prepare_engines(self, variant_keys: list[VariantKey]) -> None:
        """Let each backend build the first form of all its variants at once."""
        catalog, sources = self._catalog, defaultdict[Backend, list[GraphSource]](list)
        for key in variant_keys:
            forms = catalog.create_engine(key.backend).list_forms(self._bundle.list_graph_entries(key))
            policy = catalog.find_adaptive_policy(key) if self._options.adaptive else None
            sources[key.backend] += list_sources(self._bundle, next(iter(forms.values())), policy)
        for backend, backend_sources in sources.items():
            catalog.create_engine(backend, self._options.threads).prepare(backend_sources)

    def _measure_latencies(self, variant_keys: list[VariantKey]) -> list[LatencyRecord]:
        """Time whole updates, since threads that wait for the next inference slow the code between two of them."""
        frame, tracks, errors = self._bundle.load_arrays(PROBES)["search"][0], {}, []
        box = np.array([3, 3, 2, 2]) * len(frame) / 8  # About the target of the probe.
        self._prepare_engines(variant_keys)
        with ExitStack() as stack:
            for key in variant_keys:
                try:
                    for threads in self.list_thread_counts(key):
                        engine = self._catalog.create_engine(key.backend, threads)
                        network = stack.enter_context(closing(load_network(self._bundle, engine, key)))
                        track = stack.enter_context(closing(Track(network)))
                        track.init(frame, box)
                        tracks[key, threads, engine.hardware] = track
                except EngineError as error:
                    errors.append(error)
            for skipped in errors if tracks else errors[:-1]:
                log_skipped_variant(skipped)
            if not tracks:
                raise errors[-1]
            network_times: dict[Track, list[float]] = {track: [] for track in tracks.values()}

            def update_track(track: Track) -> None:
                track.local_search.stats = stats = InferenceStats()
                track.update(frame, box)
                network_times[track].append(1e3 * stats.network_s)

            jobs = {configuration: partial(update_track, track) for configuration, track in tracks.items()}
            times = time_interleaved(jobs, seconds=SECONDS_PER_CONFIGURATION * len(jobs))
        records = {}
        for key, threads, hardware in sorted(
            times, key=lambda c: -median(times[c]) * (1 if c[1] == 1 else MIN_THREAD_GAIN)
        ):
            network_ms = median(network_times[tracks[key, threads, hardware]])
            records[key] = LatencyRecord(choice=key, threads=threads, network_ms=network_ms, hardware=hardware)
        return list(records.values())
