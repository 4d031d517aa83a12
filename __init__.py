"""SiamEdge: from a Siamese tracker's PyTorch checkpoint to a verified bundle for an edge device.

Each name is imported on first use, so a device needs only the packages of the functions that it calls.
"""

from typing import TYPE_CHECKING

from siamedge.runtime.lazy_imports import create_lazy_exports
from siamedge.runtime.system import telemetry

if TYPE_CHECKING:
    from siamedge.benchmarks.bench import bench
    from siamedge.benchmarks.evaluate import evaluate
    from siamedge.benchmarks.leaderboard.compare import compare_trackers
    from siamedge.benchmarks.verify import assert_no_regression, verify
    from siamedge.calibration.calibrate import calibrate
    from siamedge.data.datasets import read_sequences
    from siamedge.export.exporter import export as export_bundle
    from siamedge.export.packaging.packager import package_bundle
    from siamedge.pipeline.compile import compile_bundle
    from siamedge.pipeline.report.leaderboard import write_report
    from siamedge.pipeline.tuning.tune import tune
    from siamedge.runtime import (
        Box,
        Bundle,
        MultiTracker,
        RunOptions,
        SiamEdgeError,
        Tracker,
        TrackingResult,
        YuvFrame,
        to_detections,
        track,
    )
    from siamedge.runtime.inference.selection import build_engines
    from siamedge.training.train import train

__version__ = "0.2.0"
__all__ = [
    "Box",
    "Bundle",
    "MultiTracker",
    "RunOptions",
    "SiamEdgeError",
    "Tracker",
    "TrackingResult",
    "YuvFrame",
    "assert_no_regression",
    "bench",
    "build_engines",
    "calibrate",
    "compare_trackers",
    "compile_bundle",
    "evaluate",
    "export_bundle",
    "package_bundle",
    "read_sequences",
    "to_detections",
    "track",
    "train",
    "tune",
    "verify",
    "write_report",
]
__getattr__, __dir__ = create_lazy_exports(
    __name__,
    {
        "Box": "runtime:Box",
        "Bundle": "runtime:Bundle",
        "MultiTracker": "runtime:MultiTracker",
        "RunOptions": "runtime:RunOptions",
        "SiamEdgeError": "runtime:SiamEdgeError",
        "Tracker": "runtime:Tracker",
        "TrackingResult": "runtime:TrackingResult",
        "YuvFrame": "runtime:YuvFrame",
        "to_detections": "runtime:to_detections",
        "track": "runtime:track",
        "assert_no_regression": "benchmarks.verify:assert_no_regression",
        "bench": "benchmarks.bench:bench",
        "build_engines": "runtime.inference.selection:build_engines",
        "calibrate": "calibration.calibrate:calibrate",
        "compile_bundle": "pipeline.compile:compile_bundle",
        "evaluate": "benchmarks.evaluate:evaluate",
        "export_bundle": "export.exporter:export",
        "read_sequences": "data.datasets:read_sequences",
        "package_bundle": "export.packaging.packager:package_bundle",
        "tune": "pipeline.tuning.tune:tune",
        "compare_trackers": "benchmarks.leaderboard.compare:compare_trackers",
        "write_report": "pipeline.report.leaderboard:write_report",
        "train": "training.train:train",
        "verify": "benchmarks.verify:verify",
    },
)

telemetry.disable_telemetry()
