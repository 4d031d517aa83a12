"""The scores of several trackers on the same sequences, and the columns of their tables."""

from collections.abc import Mapping
from typing import Any, Literal

from siamedge.data.datasets import Dataset
from siamedge.data.sequence import SequenceError
from siamedge.evaluation.protocols import EvaluationResult, FormatSummary, TrackingMetrics
from siamedge.evaluation.protocols.result import finish_evaluation
from siamedge.runtime.bundle.settings import FrozenModel
from siamedge.runtime.errors import InputError

# The header of each field of `TrackingMetrics` that the tables show.
SCORE_HEADERS = {
    "auc": "AUC",
    "precision": "Precision",
    "normalised_precision": "Normalized",
    "ao": "AO",
    "sr50": "SR50",
    "sr75": "SR75",
    "accuracy": "Accuracy",
    "robustness": "Robustness",
    "failures": "Failures",
    "eao": "EAO",
}


def list_scores(scores: TrackingMetrics) -> list[float | None]:
    """Return the values of the columns `SCORE_HEADERS`."""
    return [getattr(scores, name) for name in SCORE_HEADERS]


class LeaderboardEntry(FrozenModel):
    """One tracker. The FPS of the kind "results" is from the machine that wrote its files."""

    name: str
    kind: Literal["bundle", "results", "kcf"]
    result: EvaluationResult

    @property
    def source_label(self) -> str:
        """What produced the boxes."""
        return {"bundle": self.result.variant, "results": "result files", "kcf": "OpenCV"}[self.kind]


class Leaderboard(FrozenModel):
    """A comparison of trackers.

    Attributes:
        trackers: In descending order of AUC, then EAO. Their `overall`, `attributes` and `fps` cover only the
            sequences that all of them have.
        settings: The tracking settings that replaced those of every bundle.
        errors: One message for each sequence that the dataset or a tracker lacks.
        partial: Whether there are `errors`, so that the totals are not the dataset's scores.
    """

    trackers: list[LeaderboardEntry]
    settings: dict[str, Any]
    errors: list[str]
    partial: bool

    @property
    def formats(self) -> list[FormatSummary]:
        """The rules of each dataset format, with VOT's if any tracker was scored by them."""
        summaries = (summary for entry in self.trackers for summary in entry.result.formats)
        return list({item.name: item for item in sorted(summaries, key=lambda item: bool(item.eao_range))}.values())


def rank_entries(
    entries: list[LeaderboardEntry], eao_range: tuple[int, int] | None = None, settings: Mapping[str, Any] | None = None
) -> Leaderboard:
    """Return the leaderboard of `entries`, scored again on their common sequences if those differ.

    Raises:
        InputError: If the entries have no sequence in common.
    """
    error_sets = [entry.result.errors for entry in entries]
    messages = [
        str(error) if all(error in errors for errors in error_sets) else f"{entry.name}: {error}"
        for entry in entries
        for error in entry.result.errors
    ]
    if any(errors != error_sets[0] for errors in error_sets):
        common_names = set.intersection(*({scores.name for scores in entry.result.sequences} for entry in entries))
        if not common_names:
            raise InputError(f"No sequence has results from every tracker. {messages[0]}")
        all_errors = [error for errors in error_sets for error in errors]
        entries = [_restrict_totals(entry, common_names, all_errors, eao_range) for entry in entries]
    ranked = sorted(entries, key=lambda entry: (-(entry.result.overall.auc or 0), -(entry.result.overall.eao or 0)))
    return Leaderboard(
        trackers=ranked, settings=dict(settings or {}), errors=list(dict.fromkeys(messages)), partial=bool(messages)
    )


def _restrict_totals(
    entry: LeaderboardEntry, names: set[str], errors: list[SequenceError], eao_range: tuple[int, int] | None
) -> LeaderboardEntry:
    sequences, trajectories = zip(*(pair for pair in entry.result.tracked if pair[0].name in names), strict=True)
    common = finish_evaluation(
        entry.name, Dataset(list(sequences), errors), trajectories, eao_range=eao_range, allow_partial=True
    )
    totals = {field: getattr(common, field) for field in ("overall", "attributes", "fps", "formats", "partial")}
    return entry.model_copy(update={"result": entry.result.model_copy(update=totals)})
