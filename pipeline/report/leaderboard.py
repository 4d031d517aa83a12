"""The self-contained HTML report on a comparison of trackers."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from siamedge.benchmarks.leaderboard.result import SCORE_HEADERS, Leaderboard, list_scores
from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation.protocols import TrackingMetrics
from siamedge.pipeline.report import leaderboard_plots as plots
from siamedge.pipeline.report.figures import draw_boxes, render_page
from siamedge.runtime.files import write_text
from siamedge.runtime.system.hardware import get_cpu_name

MAX_SEQUENCE_COUNT, FRAMES_PER_SEQUENCE, FRAME_WIDTH_PX = 6, 4, 360
GROUND_TRUTH_COLOR = "#22dd44"
ScoresByTracker = dict[str, TrackingMetrics]
_ColoredTrack = tuple[str, list[list[float]]]


class _Cell(NamedTuple):
    value: float | None
    is_best: bool


def write_report(leaderboard: Leaderboard, path: str | Path, title: str = "Tracker comparison") -> None:
    """Write the tables, plots and sample frames of `leaderboard` to the HTML file `path`, which loads no other file.

    Args:
        leaderboard: The result of `compare_trackers`.
        path: The file to write.
        title: The page's heading, such as the dataset's name.

    Raises:
        InputError: If `path` is not writable, or a sequence's frames are no longer readable.
    """
    entries = leaderboard.trackers
    styles = {entry.name: plots.get_style(index) for index, entry in enumerate(entries)}
    overall = {entry.name: entry.result.overall for entry in entries}
    by_attribute = _group_scores({entry.name: entry.result.attributes for entry in entries})
    by_sequence = _group_scores({entry.name: entry.result.sequences for entry in entries})
    columns = zip(*([*list_scores(entry.result.overall), entry.result.fps] for entry in entries), strict=True)
    summary = {
        header: _mark_best(list(values), lower_is_better=header == SCORE_HEADERS["failures"])
        for header, values in zip([*SCORE_HEADERS.values(), "FPS"], columns, strict=True)
        if any(value is not None for value in values)
    }
    field = "auc" if any(scores.auc is not None for scores in overall.values()) else "accuracy"

    def tabulate_groups(groups: Mapping[str, ScoresByTracker]) -> list[tuple[TrackingMetrics, list[_Cell]]]:
        return [
            (next(iter(group.values())), _mark_best([getattr(group.get(name), field, None) for name in styles]))
            for group in groups.values()
        ]

    overall_plots = {plot.title: plots.plot_curves(overall, styles, curve) for curve, plot in plots.CURVE_PLOTS.items()}
    overall_plots["Accuracy-robustness plot"] = plots.plot_accuracy_robustness(overall, styles)
    attribute_plots = {
        name: plots.plot_curves(group, styles, "success", f"{name} ({next(iter(group.values())).sequence_count})")
        for name, group in by_attribute.items()
    }
    page = render_page(
        "leaderboard.html",
        title=title,
        leaderboard=leaderboard,
        cpu=get_cpu_name(),
        styles=styles,
        ground_truth_color=GROUND_TRUTH_COLOR,
        summary=summary,
        overall_plots={name: image for name, image in overall_plots.items() if image},
        attribute_plots={name: image for name, image in attribute_plots.items() if image},
        group_score=SCORE_HEADERS[field],
        attribute_rows=tabulate_groups(by_attribute),
        sequence_rows=tabulate_groups(by_sequence),
        frames=_draw_sample_frames(leaderboard, by_sequence, styles),
    )
    write_text(Path(path), page)


def _group_scores(scores_by_tracker: Mapping[str, list[TrackingMetrics]]) -> dict[str, ScoresByTracker]:
    """Return each tracker's scores for each sequence or attribute."""
    groups: dict[str, ScoresByTracker] = {}
    for tracker_name, items in scores_by_tracker.items():
        for scores in items:
            groups.setdefault(scores.name, {})[tracker_name] = scores
    return groups


def _mark_best(values: list[float | None], lower_is_better: bool = False) -> list[_Cell]:
    numbers = [value for value in values if value is not None]
    best = (min if lower_is_better else max)(numbers) if len(set(numbers)) > 1 else None
    return [_Cell(value, value is not None and value == best) for value in values]


def _draw_sample_frames(
    leaderboard: Leaderboard, by_sequence: Mapping[str, ScoresByTracker], styles: Mapping[str, plots.Style]
) -> dict[str, list[tuple[int, str]]]:
    """Return frame indices and images for the sequences on which the trackers' AUCs differ most."""
    sequences: dict[str, TrackingSequence] = {}
    tracks: dict[str, list[_ColoredTrack]] = {}
    for entry in leaderboard.trackers:
        for sequence, trajectory in entry.result.tracked:
            if trajectory.boxes:
                sequences[sequence.name] = sequence
                tracks.setdefault(sequence.name, []).append((styles[entry.name].color, trajectory.boxes))

    def get_priority(name: str) -> tuple[float, float]:
        aucs = [scores.auc for scores in by_sequence[name].values() if scores.auc is not None] or [1.0]
        return min(aucs) - max(aucs), min(aucs)

    return {
        name: list(_draw_sequence(sequences[name], tracks[name]))
        for name in sorted(sequences, key=get_priority)[:MAX_SEQUENCE_COUNT]
    }


def _draw_sequence(sequence: TrackingSequence, tracks: list[_ColoredTrack]) -> Iterator[tuple[int, str]]:
    """Yield evenly spaced frames with the ground truth and the boxes of `tracks`."""
    first_index = int(sequence.has_box.argmax())
    candidates = (
        np.flatnonzero(sequence.has_box) if sequence.has_ground_truth else np.arange(first_index, len(sequence))
    )
    indices = candidates[np.linspace(0, len(candidates) - 1, FRAMES_PER_SEQUENCE + 1)[1:].round().astype(int)]
    # The best tracker is drawn last, so that it is on top.
    colors, rows = zip((GROUND_TRUTH_COLOR, sequence.reference_boxes), *reversed(tracks), strict=True)
    bgr_colors = [tuple(bytes.fromhex(color[1:])[::-1]) for color in colors]
    for index, frame in sequence.read_frames(set(indices.tolist())):
        boxes = np.array([track[index] for track in rows], float)
        boxes[~(boxes[:, 2:] > 0).all(1)] = np.nan
        yield index, draw_boxes(frame, _find_view(boxes, frame.shape[1::-1]), FRAME_WIDTH_PX, boxes, bgr_colors)


def _find_view(boxes: np.ndarray, frame_size: tuple[int, ...]) -> tuple[float, ...]:
    """Return a region with the frame's shape that shows all `boxes` with a margin, to enlarge a small target."""
    size, boxes = np.array(frame_size, float), boxes[np.isfinite(boxes).all(1)]
    if not len(boxes):
        return (0, 0, *size)
    low, high = boxes[:, :2].min(0).clip(0, size), (boxes[:, :2] + boxes[:, 2:]).max(0).clip(0, size)
    view_size = size * np.clip((1.6 * (high - low) / size).max(), 0.3, 1)
    return (*np.clip((low + high - view_size) / 2, 0, size - view_size), *view_size)
