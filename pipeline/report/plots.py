"""The report's plots and images, as data URIs."""

import numpy as np

from siamedge.benchmarks.bench import BenchmarkResult
from siamedge.benchmarks.regression.result import VerificationResult
from siamedge.evaluation import metrics
from siamedge.evaluation.comparison import FrameAgreement
from siamedge.pipeline.report.figures import create_axes, draw_boxes, render_svg
from siamedge.runtime.bundle.manifest import CompressionTrial, QuantizedVariant

FRAME_PX = 240
MAX_GROUP_COUNT = 12


def plot_accuracy_against_latency(verifications: list[VerificationResult], benchmark: BenchmarkResult) -> str:
    """Plot each variant's AUC change, or step agreement without ground truth, against its mean latency."""
    has_auc = all(result.comparison.drop for result in verifications)
    axes = create_axes(
        "Mean time of update(), ms", "AUC against FP32" if has_auc else "Step agreement with FP32", width=10
    )
    comparisons = {result.variant: result.comparison for result in verifications}
    for row in benchmark.rows:
        comparison = comparisons.get(row.variant)
        if comparison is None and not row.variant.endswith(("fp32", "pytorch")):
            continue
        drop = comparison.drop if comparison and has_auc else None
        value = -drop.mean if drop else comparison.agreement if comparison else float(not has_auc)
        margin = drop.high - drop.mean if drop and drop.high is not None else None
        axes.errorbar(row.update.mean, value, margin, fmt="o", capsize=4, label=row.variant)
    if has_auc:
        axes.axhline(-min(result.max_drop for result in verifications), color="0.4", linestyle="--", label="budget")
    axes.set_xlim(left=0)
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return render_svg(axes)


def plot_curve(verifications: list[VerificationResult], name: str) -> str | None:
    """Plot each variant's curve `name`, 'success' or 'precision'. Returns None without ground truth."""
    lines = {"FP32": verifications[0].comparison.reference_curves} | {
        result.variant: result.comparison.curves for result in verifications if not result.variant.endswith("fp32")
    }
    if lines["FP32"] is None:
        return None
    is_success = name == "success"
    axes = create_axes("Overlap above" if is_success else "Center within, px", "Fraction of frames")
    for label, curves in lines.items():
        values = getattr(curves, name)
        score = np.mean(values) if is_success else values[metrics.PRECISION_PX]
        axes.plot(
            metrics.OVERLAP_THRESHOLDS if is_success else metrics.DISTANCE_THRESHOLDS,
            values,
            label=f"{label} [{score:.3f}]",
        )
    axes.set(ylim=(0, 1), title=name.capitalize())
    axes.legend(frameon=False, fontsize="small")
    return render_svg(axes)


def plot_compression(trials: list[CompressionTrial]) -> str:
    """Plot the IoU error against the latency of each size that calibration screened for one target."""
    axes = create_axes("Search graph in FP32 on this CPU, ms", "IoU error against the exact graph", width=10)
    axes.plot([trial.network_ms for trial in trials], [trial.iou_error for trial in trials], "o-")
    for trial in trials:
        point = (trial.network_ms, trial.iou_error)
        label = f"{trial.mac_fraction:.0%}{', selected' * trial.is_selected}"
        axes.annotate(label, point, (6, 6), textcoords="offset points", color="C1" if trial.is_selected else "0.3")
    axes.set_xlim(left=0)
    axes.margins(y=0.1)
    return render_svg(axes)


def plot_sensitivity(variant: QuantizedVariant) -> str:
    """Plot the layer groups of `variant` that have the largest IoU error in INT8."""
    groups = sorted(variant.sensitivity, key=lambda group: group.box_change)[-MAX_GROUP_COUNT:]
    axes = create_axes("IoU error with only these layers in INT8 (1 − IoU). Orange: returned to float", "", width=10)
    names = [
        group.layers[0].rpartition("/")[0] + (f" and {len(group.layers) - 1} more" if group.layers[1:] else "")
        for group in groups
    ]
    colors = ["C1" if group.layers[0] in variant.float_layers else "C0" for group in groups]
    axes.barh(range(len(groups)), [group.box_change for group in groups], color=colors)
    axes.set_yticks(range(len(groups)), names, parse_math=False)
    return render_svg(axes)


def draw_disagreement(frame: np.ndarray, step: FrameAgreement) -> str:
    """Draw the region of `frame` around both boxes: FP32's in green, the variant's in red."""
    boxes = np.array([step.reference_box, step.box])
    low, high = boxes[:, :2].min(0), (boxes[:, :2] + boxes[:, 2:]).max(0)
    side = 1.8 * (high - low).max()
    return draw_boxes(frame, (*(low + high - side) / 2, side, side), FRAME_PX, boxes, ((80, 220, 60), (60, 60, 240)))
