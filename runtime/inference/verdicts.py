"""Accuracy verdicts: those in the bundle, and those that `verify` stored on this device."""

import math

from siamedge.runtime.bundle.manifest import ADAPTIVE_FACTOR, AccuracyRecord, VariantKey
from siamedge.runtime.bundle.overrides import get_stored_bundle
from siamedge.runtime.engines import BACKENDS
from siamedge.runtime.errors import CacheError
from siamedge.runtime.inference.cache import make_cache_key
from siamedge.runtime.inference.catalog import VariantCatalog


class VerdictStore:
    def __init__(self, catalog: VariantCatalog) -> None:
        self._catalog, self._manifest = catalog, catalog.bundle.manifest

    def get_accuracy_record(self, variant_key: VariantKey, adaptive: bool = False) -> AccuracyRecord | None:
        """Return what `verify` measured on this device, or else what the bundle records."""
        local = self._catalog.cache.load(self._make_key(variant_key, adaptive), AccuracyRecord)
        return local or self._manifest.get_accuracy_record(variant_key, adaptive)

    def store_verdict(self, record: AccuracyRecord) -> None:
        """Store a verdict for `auto` on this device, if it was reached at the bundle's own budget.

        Raises:
            CacheError: The verdict is a regression and cannot be stored.
        """
        if not math.isclose(record.max_drop, self._get_budget(record.adaptive)):
            return
        cache = self._catalog.cache
        is_stored = cache.store(self._make_key(record.choice, record.adaptive), AccuracyRecord, record)
        if record.verdict == "regression" and not is_stored:
            raise CacheError(
                f"The regression of {record.choice} cannot be stored in the cache {cache.directory}, so auto may still "
                "select it. Verify again with a writable cache, or set backend and precision explicitly."
            )

    def has_passed(self, variant_key: VariantKey) -> bool:
        """Return whether `auto` may run the variant: by a verdict on a real engine, or else by its precision."""
        spec = BACKENDS[variant_key.backend]
        is_exact = not variant_key.compressed
        if is_exact and variant_key.precision == "fp32" and not spec.is_accelerator:  # It is the reference.
            return True
        record = self.get_accuracy_record(variant_key)
        if record and not record.simulated:
            return record.verdict == "pass"
        return is_exact and variant_key.precision in spec.trusted_precisions

    def has_policy_regressed(self, variant_key: VariantKey, tuned_key: VariantKey) -> bool:
        """Return whether the adaptive tracker regressed with this variant or, if untested, with `tuned_key`."""
        is_tuned_available = tuned_key in self._catalog.list_available_variants()
        inherited = (self if is_tuned_available else self._manifest).get_accuracy_record(tuned_key, True)
        record = self.get_accuracy_record(variant_key, True) or inherited
        return record is not None and record.verdict == "regression"

    def _get_budget(self, adaptive: bool) -> float:
        return self._manifest.max_drop * (ADAPTIVE_FACTOR if adaptive else 1)

    def _make_key(self, variant_key: VariantKey, adaptive: bool) -> str:
        catalog = self._catalog
        inputs = [get_stored_bundle(catalog.bundle).hash_tracker(variant_key)]
        if adaptive:  # Only then do the stages affect the boxes that `verify` compares.
            stages, policy = self._manifest.stages, catalog.find_adaptive_policy(variant_key)
            inputs.append(repr((policy, self._manifest.confidence, stages.confidence, stages.adaptive)))
        return make_cache_key(
            "verdict", inputs, [catalog.create_engine(variant_key.backend)], self._get_budget(adaptive)
        )
