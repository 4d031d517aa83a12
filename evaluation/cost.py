"""A cost model with fixed nominal rates. It converts time budgets to counts without reading a clock."""

from siamedge.runtime.bundle.manifest import Precision
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.inference.network import create_bundle_decoder

# These approximate two idle cores of a recent x86 processor. Changing one changes every default calibration.
FP32_MACS_PER_SECOND = 1.2e11
INT8_TIME_RATIO = 0.4
FRAME_OVERHEAD_SECONDS = 0.0035
LOAD_OVERHEAD_SECONDS, LOAD_SECONDS_PER_PARAMETER = 0.25, 4e-8


def estimate_frame_seconds(bundle: Bundle, precision: Precision = "fp32") -> float:
    """Return the nominal time to read one frame and track it at every scale."""
    macs = bundle.get_fp32_graph_entry("search").counts.macs * len(create_bundle_decoder(bundle).scale_factors)
    return FRAME_OVERHEAD_SECONDS + macs / FP32_MACS_PER_SECOND * (INT8_TIME_RATIO if precision == "int8" else 1)


def estimate_load_seconds(bundle: Bundle) -> float:
    """Return the nominal time to compile the search graph for an engine."""
    return LOAD_OVERHEAD_SECONDS + LOAD_SECONDS_PER_PARAMETER * bundle.get_fp32_graph_entry("search").counts.parameters


def estimate_saved_ms(macs: int) -> float:
    """Return the nominal time that INT8 saves on `macs` multiply-accumulates."""
    return 1e3 * (1 - INT8_TIME_RATIO) * macs / FP32_MACS_PER_SECOND
