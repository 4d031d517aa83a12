"""The tables of a verification."""

from typing import TYPE_CHECKING

from siamedge.cli.formatting import print_line, print_table

if TYPE_CHECKING:
    from siamedge.benchmarks.regression.result import VerificationResult

WORST_SEQUENCE_COUNT = 5


def print_verification(verification: "VerificationResult") -> None:
    """Print the worst sequences and frames of `verification`, and its verdict."""
    comparison = verification.comparison
    print_table(
        ("Worst sequences", "Runs", "AUC", "Drop", "Agreement"),
        ((row.name, row.runs, row.auc, row.drop, row.agreement) for row in comparison.sequences[:WORST_SEQUENCE_COUNT]),
    )
    print_table(
        ("Worst frames", "Frame", "Agreement"),
        ((step.sequence, step.frame, step.agreement) for step in comparison.worst_frames),
    )
    if verification.left_out:
        print_line(f"Left out, since the bundle was calibrated on them: {', '.join(verification.left_out)}")
    if comparison.steps:
        print_line(
            f"Step agreement {comparison.agreement:.3f} over {comparison.steps} steps; p1 {comparison.agreement_p1:.2f}"
        )
    print_line(verification.format_summary())
