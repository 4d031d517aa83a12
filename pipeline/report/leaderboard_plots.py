"""The plots of a comparison of trackers, with the axes and legends of the OTB, LaSOT and VOT toolkits."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from siamedge.evaluation import metrics
from siamedge.evaluation.protocols import TrackingMetrics
from siamedge.pipeline.report.figures import create_axes, render_svg

# Green is missing, because it marks the ground truth in frames.
COLORS = ("#d62728", "#1f77b4", "#ff9f0e", "#9467bd", "#17becf", "#e377c2", "#8c564b", "#7f7f7f", "#bcbd22")
LINE_STYLES, MARKERS = ("-", "--", "-.", ":"), "os^Dv*PX"
MAX_INSET_LEGEND_ROWS = 8


class Style(NamedTuple):
    """A tracker's appearance in every plot and frame."""

    color: str
    line_style: str
    marker: str


class _CurvePlot(NamedTuple):
    title: str
    x_label: str
    y_label: str
    thresholds: np.ndarray
    score_field: str
    legend_corner: str


CURVE_PLOTS = {
    "success": _CurvePlot(
        "Success plots of OPE", "Overlap threshold", "Success rate", metrics.OVERLAP_THRESHOLDS, "auc", "lower left"
    ),
    "precision": _CurvePlot(
        "Precision plots of OPE",
        "Location error threshold (px)",
        "Precision",
        metrics.DISTANCE_THRESHOLDS,
        "precision",
        "lower right",
    ),
    "normalized_precision": _CurvePlot(
        "Normalized precision plots of OPE",
        "Normalized location error threshold",
        "Normalized precision",
        metrics.NORMALIZED_THRESHOLDS,
        "normalised_precision",
        "lower right",
    ),
}


def get_style(index: int) -> Style:
    """Return the style of the tracker with this index."""
    return Style(COLORS[index % len(COLORS)], LINE_STYLES[index % len(LINE_STYLES)], MARKERS[index % len(MARKERS)])


@contextmanager
def _use_literal_text() -> Iterator[None]:
    """Names are not TeX, and the browser draws them, so that Matplotlib's font need not have their script."""
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def _shorten_label(text: str, max_length: int = 32) -> str:
    """Control characters are replaced too, because they are invalid in SVG."""
    text = "".join(character if character.isprintable() else "?" for character in text)
    return text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"


def _add_legend(axes: Axes, corner: str) -> None:
    row_count = len(axes.lines)
    if row_count <= MAX_INSET_LEGEND_ROWS:
        axes.legend(loc=corner, fontsize="small")  # type: ignore[call-overload]
    else:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="x-small", frameon=False)
        axes.figure.set_size_inches(6.5, max(3.6, 0.17 * row_count + 0.8))  # type: ignore[union-attr]


def plot_curves(
    scores: Mapping[str, TrackingMetrics], styles: Mapping[str, Style], curve: str, title: str | None = None
) -> str | None:
    """Plot `curve`, a key of `CURVE_PLOTS`, of each tracker, ranked by its score. Return None if none has it."""
    plot = CURVE_PLOTS[curve]
    values = {name: getattr(item, plot.score_field) for name, item in scores.items() if item.curves}
    if not values:
        return None
    with _use_literal_text():
        axes = create_axes(plot.x_label, plot.y_label, 4.0 if title else 5.2)
        for name in sorted(values, key=values.__getitem__, reverse=True):
            style, label = styles[name], f"[{values[name]:.3f}] {_shorten_label(name)}"
            points = getattr(scores[name].curves, curve)
            axes.plot(plot.thresholds, points, color=style.color, linestyle=style.line_style, label=label)
        axes.set(xlim=(0, plot.thresholds[-1]), ylim=(0, 1.01), title=_shorten_label(title or plot.title, 48))
        _add_legend(axes, plot.legend_corner)
        return render_svg(axes)


def plot_accuracy_robustness(scores: Mapping[str, TrackingMetrics], styles: Mapping[str, Style]) -> str | None:
    """Plot VOT's accuracy against robustness, with the EAO in the legend. Return None if no tracker has both."""
    scored = {name: item for name, item in scores.items() if None not in (item.accuracy, item.robustness)}
    if not scored:
        return None
    with _use_literal_text():
        axes = create_axes("Robustness", "Accuracy")
        for name, item in sorted(scored.items(), key=lambda pair: pair[1].eao or 0, reverse=True):
            style, label = styles[name], f"[{'-' if item.eao is None else f'{item.eao:.3f}'}] {_shorten_label(name)}"
            point = np.array([[item.robustness], [item.accuracy]])
            axes.plot(*point, style.marker, color=style.color, markersize=8, clip_on=False, label=label)
        axes.set(xlim=(0, 1), ylim=(0, 1), title="Accuracy-robustness plot")
        _add_legend(axes, "lower left")
        return render_svg(axes)
