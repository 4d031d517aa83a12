"""The benchmarks' protocols: running a tracker under them, reading their result files, and scoring both."""

from siamedge.evaluation.protocols.result import EvaluationResult, FormatSummary, PartialEvaluationError
from siamedge.evaluation.protocols.scoring import MetricCurves, TrackingMetrics, compute_metrics, get_scoring
from siamedge.evaluation.protocols.tracking import BoxTracker, run_protocols

__all__ = [
    "BoxTracker",
    "EvaluationResult",
    "FormatSummary",
    "MetricCurves",
    "PartialEvaluationError",
    "TrackingMetrics",
    "compute_metrics",
    "get_scoring",
    "run_protocols",
]
