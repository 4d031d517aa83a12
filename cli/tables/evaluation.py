"""The tables of the `evaluate` command."""

from siamedge.benchmarks.leaderboard.result import SCORE_HEADERS, Leaderboard, list_scores
from siamedge.cli.formatting import print_line, print_table
from siamedge.evaluation.protocols import EvaluationResult


def print_evaluation(result: EvaluationResult) -> None:
    """Print one tracker's scores for each attribute and each sequence, and the rules that were applied."""
    print_table(
        ("Attribute", "Sequences", *SCORE_HEADERS.values()),
        ((scores.name, scores.sequence_count, *list_scores(scores)) for scores in result.attributes),
    )
    print_table(
        ("Sequence", "Frames", *SCORE_HEADERS.values()),
        ((scores.name, scores.frames, *list_scores(scores)) for scores in (*result.sequences, result.overall)),
    )
    for summary in result.formats:
        print_line(str(summary))
    speed = f" at {result.fps:.1f} FPS" if result.fps else ""
    print_line(
        f"{result.variant}{speed}; {result.resumed} sequences were cached by an earlier run. "
        f"Results are in {result.results}"
    )


def print_leaderboard(leaderboard: Leaderboard) -> None:
    """Print one row for each tracker, and the rules that were applied."""
    print_table(
        ("Tracker (partial)" if leaderboard.partial else "Tracker", "Source", *SCORE_HEADERS.values(), "FPS"),
        (
            (
                entry.name,
                entry.source_label,
                *list_scores(entry.result.overall),
                entry.result.fps and f"{entry.result.fps:.1f}",
            )
            for entry in leaderboard.trackers
        ),
    )
    for summary in leaderboard.formats:
        print_line(str(summary))
