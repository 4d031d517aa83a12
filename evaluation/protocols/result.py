"""The result of an evaluation, whichever tracker or files its trajectories came from."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field

from siamedge.data.datasets import Data, Dataset, read_dataset
from siamedge.data.formats import DATASET_FORMATS
from siamedge.data.sequence import SequenceError, TrackingSequence, capture_error
from siamedge.data.trajectory import TrackedSequence, Trajectory
from siamedge.evaluation.protocols.scoring import TrackingMetrics, compute_metrics
from siamedge.runtime.bundle.settings import FrozenModel
from siamedge.runtime.errors import InputError

MAX_EAO_LENGTH = 1_000_000


class FormatSummary(FrozenModel):
    """The rules by which the sequences of one dataset format were read and scored. `str` gives them as one line."""

    name: str
    sequence_count: int
    pixel_origin: int
    counts_absent_frames: bool
    vot_protocol: str | None
    eao_range: tuple[int, int] | None

    def __str__(self) -> str:
        rules = [f"first pixel {self.pixel_origin}"] + ["absent frames count"] * self.counts_absent_frames
        if self.eao_range:
            rules.append(
                f"VOT's protocol with {self.vot_protocol}, EAO over {self.eao_range[0]} to {self.eao_range[1]}"
            )
        return (
            f"Format {self.name} ({self.sequence_count} sequence{'s' * (self.sequence_count != 1)}): {', '.join(rules)}"
        )


class EvaluationResult(FrozenModel):
    """The metrics of one tracker on a dataset.

    Attributes:
        variant: The label of the bundle's variant, or the name of another tracker.
        overall: The scores of all of `sequences`.
        sequences: The scores of each sequence that has no error.
        resumed: The number of sequences that came from the cache.
        results: The directory of the result files.
        fps: The one-pass protocol's updates per second, without decoding. None if there are no times.
        attributes: The scores of the sequences with each of the dataset's attributes.
        formats: The rules that were applied.
        errors: The sequences that are missing from the scores, and why.
        partial: Whether there are `errors`, so that `overall` is not the dataset's score.
        tracked: The sequence and the trajectory of each of `sequences`. It is not in the JSON.
    """

    variant: str
    overall: TrackingMetrics
    sequences: list[TrackingMetrics]
    resumed: int
    results: str | None
    fps: float | None = None
    attributes: list[TrackingMetrics] = Field(default_factory=list)
    formats: list[FormatSummary] = Field(default_factory=list)
    errors: list[SequenceError] = Field(default_factory=list)
    partial: bool = False
    tracked: list[tuple[Any, Trajectory]] = Field(default_factory=list, exclude=True, repr=False)


class PartialEvaluationError(InputError):
    """Some sequences could not be scored. `result` has the scores of the others."""

    def __init__(self, result: EvaluationResult) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        error_count, scored_count = len(self.result.errors), len(self.result.sequences)
        return f"{self.result.errors[0]} The scores lack {error_count} of {error_count + scored_count} sequences."


def read_evaluation_data(
    data: Data, eao_range: tuple[int, int] | None, format: str | None, track: int | None
) -> Dataset:
    """Check `eao_range`, and read `data` with an error for each sequence that has no box or no readable first frame.

    Raises:
        InputError: If `eao_range` is invalid, or `data` has no sequence.
    """
    if eao_range is not None and not 2 <= eao_range[0] <= eao_range[1] <= MAX_EAO_LENGTH:
        raise InputError(f"eao_range={eao_range} is invalid. Give two ascending lengths from 2 to {MAX_EAO_LENGTH}.")
    dataset = read_dataset(data, format=format, track=track)
    entries = [capture_error(sequence.name, _check_sequence, sequence) for sequence in dataset.sequences]
    return replace(
        dataset,
        sequences=[entry for entry in entries if isinstance(entry, TrackingSequence)],
        errors=dataset.errors + [entry for entry in entries if isinstance(entry, SequenceError)],
    )


def _check_sequence(sequence: TrackingSequence) -> TrackingSequence:
    if not sequence.has_box.any():
        raise InputError(f"{sequence.name} has no box file. Add a groundtruth.txt with at least its first box.")
    _ = sequence.frame_size  # Scoring needs it, and must not fail.
    return sequence


def finish_evaluation(
    name: str,
    dataset: Dataset,
    outcomes: Sequence[Trajectory | SequenceError],
    *,
    eao_range: tuple[int, int] | None,
    allow_partial: bool,
    output: str | Path | None = None,
    resumed_count: int = 0,
) -> EvaluationResult:
    """Score the `outcomes` of the sequences of `dataset`, and write their result files to `output`.

    Raises:
        InputError: If no sequence has a trajectory.
        PartialEvaluationError: If some have none and `allow_partial` is False. The files are written first.
    """
    errors = dataset.errors + [outcome for outcome in outcomes if isinstance(outcome, SequenceError)]
    results: list[TrackedSequence] = []
    by_format: dict[str, list[TrackedSequence]] = defaultdict(list)
    by_attribute: dict[str, list[TrackedSequence]] = defaultdict(list)
    for sequence, outcome in zip(dataset.sequences, outcomes, strict=True):
        if isinstance(outcome, Trajectory):
            for group in (results, by_format[sequence.dataset], *(by_attribute[key] for key in sequence.attributes)):
                group.append((sequence, outcome))
    if errors and not results:
        raise InputError(str(errors[0]))
    if output:
        for format_name, group in by_format.items():
            DATASET_FORMATS.get_required(format_name).write_results(Path(output), group)
    result = EvaluationResult(
        variant=name,
        overall=compute_metrics("all (partial)" if errors else "all", results, eao_range),
        sequences=[compute_metrics(pair[0].name, [pair], eao_range) for pair in results],
        resumed=resumed_count,
        results=str(output) if output else None,
        fps=_compute_fps(results),
        attributes=[compute_metrics(key, by_attribute[key], eao_range) for key in sorted(by_attribute)],
        formats=[_summarize_format(key, group, eao_range) for key, group in by_format.items()],
        errors=errors,
        partial=bool(errors),
        tracked=results,
    )
    if errors and not allow_partial:
        raise PartialEvaluationError(result)
    return result


def _compute_fps(results: Sequence[TrackedSequence]) -> float | None:
    """The initialization and the frames before it are excluded."""
    seconds = [
        value
        for sequence, trajectory in results
        for value in trajectory.seconds[int(sequence.has_box.argmax()) + 1 :]
        if value > 0
    ]
    return len(seconds) / sum(seconds) if seconds else None


def _summarize_format(
    name: str, results: Sequence[TrackedSequence], eao_range: tuple[int, int] | None
) -> FormatSummary:
    dataset_format = DATASET_FORMATS.get_required(name)
    scoring = dataset_format.scoring
    has_vot_runs = any(trajectory.resets or trajectory.anchor_runs for _, trajectory in results)
    return FormatSummary(
        name=name,
        sequence_count=len(results),
        pixel_origin=dataset_format.pixel_origin,
        counts_absent_frames=scoring.counts_absent_frames,
        vot_protocol=scoring.vot_protocol if has_vot_runs else None,
        eao_range=(eao_range or scoring.eao_range) if has_vot_runs else None,
    )
