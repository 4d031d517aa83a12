"""Defaults that the API and the command line share. They are here so that `--help` imports no heavy package."""

from pathlib import Path

STREAM_TIMEOUT_SECONDS = 5.0
STREAM_GIVE_UP_SECONDS = 60.0
CALIBRATION_TARGETS = ("openvino",)
# VOT2017 and VOT2018's typical sequence lengths.
EAO_RANGE = (100, 356)
EVALUATION_JOBS = 1
VERIFY_MINUTES = 10.0
MAX_SLOWDOWN = 0.1
BENCH_SECONDS = 2.0
TRAINING_WORKERS = 2
TUNING_TRIALS = 40
TUNING_FRAMES = 1200
TUNING_MIN_GAIN = 0.01
DEMO_DIRECTORY = "siamedge-demo"


def get_report_path(bundle: Path) -> Path:
    """Return the default path of the HTML report of `bundle`."""
    return Path(f"{bundle.resolve()}.report.html")


def get_results_directory(bundle: Path, data: Path) -> Path:
    """Return the default output directory of the `evaluate` command."""
    return Path("results", bundle.resolve().name, data.resolve().stem)


def get_comparison_directory(data: Path) -> Path:
    """Return the default output directory of the `evaluate` command for several trackers."""
    return Path("results", "comparison", data.resolve().stem)


def get_tuned_bundle_path(bundle: Path) -> Path:
    """Return the default output of the `tune` command."""
    path = bundle if bundle.name not in ("", "..") else bundle.resolve()
    return path.with_name(f"{path.name.removesuffix('.bundle')}-tuned.bundle")
