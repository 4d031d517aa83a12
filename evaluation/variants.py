"""Selection of the variants that `verify` checks. No selection here depends on a timing."""

import logging
from dataclasses import replace

from siamedge.runtime.bundle.manifest import VariantKey
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.engines import BACKENDS
from siamedge.runtime.errors import EngineError
from siamedge.runtime.inference.autotuning import is_small_network
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.options import RunOptions

log = logging.getLogger("siamedge")

PRECISION_ORDER = ("int8", "fp16", "bf16", "fp32")
# The FP32 tracker that calibration and verification compare variants with.
REFERENCE_VARIANT = VariantKey(backend="openvino", precision="fp32")


def choose_thread_count(bundle: Bundle) -> int | None:
    """Return a thread count by rule. The count can change rounding, so the fastest one would not be reproducible."""
    return 1 if is_small_network(bundle) else None


def create_selector(bundle: Bundle, options: RunOptions, variant_key: VariantKey) -> VariantSelector:
    """Return a selector that opens exactly `variant_key`, without timing anything."""
    return VariantSelector(
        bundle, options.with_variant(variant_key, threads=options.threads or choose_thread_count(bundle))
    )


def sort_variants(variant_keys: list[VariantKey]) -> list[VariantKey]:
    """Return `variant_keys` with the uncompressed ones first, and among those the lowest precision."""
    return sorted(
        variant_keys,
        key=lambda key: (key.compressed, PRECISION_ORDER.index(key.precision), list(BACKENDS).index(key.backend)),
    )


def choose_reference(bundle: Bundle, options: RunOptions) -> VariantKey:
    """Return the FP32 tracker's variant: on OpenVINO if it is installed, and on a GPU only as a last resort."""
    fp32_options = RunOptions(precision="fp32", cache_dir=options.cache_dir)
    try:
        variant_keys = VariantSelector(
            bundle, replace(fp32_options, backend=REFERENCE_VARIANT.backend)
        ).list_available_variants()
    except EngineError:
        variant_keys = VariantSelector(bundle, fp32_options).list_available_variants()
    return min(variant_keys, key=lambda variant_key: BACKENDS[variant_key.backend].is_accelerator)


def list_variants_to_verify(bundle: Bundle, options: RunOptions) -> list[VariantKey]:
    """Return the variant that `options` name, or else every calibrated one that they allow, whatever its verdict.

    FP16 is included where it is the engine's only 16-bit type, as on an Arm CPU or an NPU: calibration cannot judge
    it, so `auto` depends on this verdict. Without any of these, the result is one FP32 variant.

    Raises:
        EngineError: This device can run nothing that `options` allow.
    """
    selector = VariantSelector(bundle, options)
    variant_keys = sort_variants(selector.list_available_variants())
    if options.adaptive:
        variant_keys = [variant_key for variant_key in variant_keys if selector.find_adaptive_policy(variant_key)]
        if not variant_keys:
            raise EngineError(f"{bundle.path} has no adaptive policy for this engine. Run 'siamedge calibrate' on it.")
    if options.precision != "auto":
        return variant_keys[:1]
    calibrated = [
        variant_key
        for variant_key in variant_keys
        if bundle.manifest.get_accuracy_record(variant_key, options.adaptive)
        or (not options.adaptive and _needs_device_verdict(selector, variant_key))
    ]
    return calibrated or [
        next((variant_key for variant_key in variant_keys if variant_key.precision == "fp32"), variant_keys[0])
    ]


def _needs_device_verdict(selector: VariantSelector, variant_key: VariantKey) -> bool:
    """Return whether `variant_key`, which has no record in the bundle, is a reduced precision that `auto` could use."""
    if variant_key.precision in set(BACKENDS[variant_key.backend].trusted_precisions) - {"fp32"}:
        return True
    if variant_key.precision != "fp16" or "bf16" in selector.create_engine(variant_key.backend).precisions:
        return False
    try:
        create_selector(selector.bundle, selector.options, variant_key).load_best_network().close()
    except EngineError as error:  # A network that overflows FP16 must not prevent the other variants' verdicts.
        log.warning("%s is not verified, and auto avoids it: %s", variant_key, error)
        return False
    return True


def choose_counterpart(bundle: Bundle, options: RunOptions, variant_key: VariantKey) -> VariantSelector:
    """Return a selector of `variant_key` if it has passed in `bundle`, or else of the first variant that has."""
    candidates = sort_variants(VariantSelector(bundle, options).list_candidates())
    return create_selector(bundle, options, variant_key if variant_key in candidates else candidates[0])
