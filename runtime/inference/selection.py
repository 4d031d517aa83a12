"""Which backend and precision to run. `auto` is the fastest variant that has passed its checks."""

import logging
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from siamedge.runtime.bundle.manifest import LatencyRecord, VariantKey
from siamedge.runtime.bundle.reader import Bundle, open_bundle
from siamedge.runtime.engines import BACKENDS
from siamedge.runtime.errors import EngineError
from siamedge.runtime.inference.autotuning import Autotuner, is_small_network, log_skipped_variant
from siamedge.runtime.inference.catalog import VariantCatalog
from siamedge.runtime.inference.network import LoadedNetwork, load_network
from siamedge.runtime.inference.verdicts import VerdictStore
from siamedge.runtime.options import RunOptions
from siamedge.runtime.system.hardware import get_cpu_count

log = logging.getLogger("siamedge")


def select_fallback_variants(variant_keys: list[VariantKey]) -> list[VariantKey]:
    """Return an accelerator's FP32 where it has a lower precision too: FP32 takes minutes to build and is slower."""
    exact_keys = [key for key in variant_keys if not key.compressed]
    reduced = {key.backend for key in exact_keys if key.precision != "fp32" and BACKENDS[key.backend].is_accelerator}
    return [key for key in variant_keys if key.precision == "fp32" and key.backend in reduced]


class VariantSelector(VariantCatalog):
    """Chooses among a catalog's variants by their verdicts and latencies, and loads the choice."""

    def __init__(self, bundle: Bundle, options: RunOptions, *, retry_failed: bool = False) -> None:
        super().__init__(bundle, options, retry_failed=retry_failed)
        self.verdicts, self.autotuner = VerdictStore(self), Autotuner(self)

    def list_candidates(self) -> list[VariantKey]:
        """Return the available variants that may run. An explicit precision needs no verdict.

        Raises:
            EngineError: There is none.
        """
        variant_keys = self.list_available_variants()
        if self.options.precision == "auto":
            available, variant_keys = variant_keys, [key for key in variant_keys if self.verdicts.has_passed(key)]
            if not variant_keys:
                raise EngineError(
                    f"{self.bundle.path} has no variant that has passed its checks for this engine, which can run "
                    f"{', '.join(map(str, available))}. Run 'siamedge verify' on this device with the same options, "
                    "run 'siamedge calibrate' again, or set precision explicitly."
                )
        if self.options.adaptive and not (variant_keys := [key for key in variant_keys if self._can_adapt(key)]):
            raise EngineError(
                f"{self.bundle.path} has no sound adaptive policy for this engine. Run 'siamedge calibrate' on it."
            )
        return variant_keys

    def list_tiers(self) -> list[list[VariantKey]]:
        """Return the candidates in groups. A group is timed, and the next is tried only if none of it loads."""
        candidates = self.list_candidates()
        fallbacks = select_fallback_variants(candidates)
        on_cpu = [key for key in candidates if not BACKENDS[key.backend].is_accelerator]
        preferred = [key for key in candidates if key not in fallbacks and key not in on_cpu]
        return [tier for tier in (preferred, fallbacks, on_cpu) if tier]

    def load_best_network(self, *, concurrent: bool = False, force_measure: bool = False) -> LoadedNetwork:
        """Load the fastest candidate that builds and passes output validation. The caller closes it.

        Args:
            concurrent: Whether several sessions will run at once.
            force_measure: Whether to time the candidates even if their latencies are known.

        Raises:
            EngineError: No candidate loads.
        """
        *tiers, last_tier = self.list_tiers()
        for tier in tiers:
            try:
                return self._load_fastest(tier, concurrent, force_measure)
            except EngineError as error:
                log_skipped_variant(error)
                self.backend_errors[tier[0].backend] = str(error)
        network = self._load_fastest(last_tier, concurrent, force_measure)
        reasons = [reason for backend, reason in self.backend_errors.items() if BACKENDS[backend].is_accelerator]
        if reasons and network.engine and network.engine.on_cpu:
            log.warning("auto is running on the CPU, not on the GPU, with %s. %s", network.label, " ".join(reasons))
        return network

    def find_best_variant(self) -> VariantKey:
        """Return the variant that `load_best_network` loads."""
        with closing(self.load_best_network()) as network:
            assert network.variant_key is not None
            return network.variant_key

    def _can_adapt(self, variant_key: VariantKey) -> bool:
        policy = self.find_adaptive_policy(variant_key)
        if policy is None or self.options.precision != "auto":
            return policy is not None
        return not self.verdicts.has_policy_regressed(variant_key, policy.choice)

    def _load_fastest(self, variant_keys: list[VariantKey], concurrent: bool, force_measure: bool) -> LoadedNetwork:
        ranking = [(variant_keys[0], self.options.threads)]
        if force_measure or len(variant_keys) > 1 or len(self.autotuner.list_thread_counts(variant_keys[0])) > 1:
            records = self.autotuner.get_or_measure_latencies(variant_keys, force_measure=force_measure)
            ranking = [(record.choice, record.threads) for record in records]
        for variant_key, threads in ranking[:-1]:
            try:
                return self._load_variant(variant_key, threads, concurrent)
            except EngineError as error:
                log_skipped_variant(error)
        return self._load_variant(*ranking[-1], concurrent)

    def _load_variant(self, variant_key: VariantKey, threads: int | None, concurrent: bool) -> LoadedNetwork:
        streams = 1
        if concurrent and is_small_network(self.bundle):  # A large network keeps every core busy by itself.
            threads, streams = 1, self.options.threads or get_cpu_count()
        policy = self.find_adaptive_policy(variant_key) if self.options.adaptive else None
        engine = self.create_engine(variant_key.backend, threads, streams)
        network = load_network(self.bundle, engine, variant_key, policy)
        if "auto" in (self.options.backend, self.options.precision):
            log.info("auto chose %s", network.label)
        return network


def build_engines(
    bundle: Bundle | str | Path, options: RunOptions | None = None, *, retry_failed: bool = False
) -> list[LatencyRecord]:
    """Build, validate and time now all that `Tracker` would with these options.

    Args:
        bundle: A bundle or its directory.
        options: The options that the tracker will be given.
        retry_failed: Whether to repeat TensorRT builds whose failure is cached.

    Returns:
        The latencies of the variants that `auto` chooses among, fastest first.

    Raises:
        EngineError: No variant builds and passes output validation.
    """
    options = replace(options or RunOptions(), build=True)
    selector = VariantSelector(open_bundle(bundle), options, retry_failed=retry_failed)
    with closing(selector.load_best_network(force_measure=True)) as network:
        tier = next(tier for tier in selector.list_tiers() if network.variant_key in tier)
    return selector.autotuner.get_or_measure_latencies(tier)
