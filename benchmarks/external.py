"""Scoring other trackers by the same rules as a bundle."""

from functools import partial
from pathlib import Path

from siamedge.data.datasets import Data, list_data_paths
from siamedge.data.sequence import capture_error
from siamedge.evaluation.protocols import EvaluationResult, get_scoring, run_protocols
from siamedge.evaluation.protocols.result import finish_evaluation, read_evaluation_data
from siamedge.evaluation.protocols.result_files import ResultDirectory
from siamedge.evaluation.protocols.tracking import TrackerFactory
from siamedge.runtime.errors import InputError
from siamedge.runtime.io.overwrite import check_outputs
from siamedge.runtime.progress import create_progress_bar


def evaluate_tracker(
    create_tracker: TrackerFactory,
    data: Data,
    *,
    name: str,
    output: str | Path | None = None,
    resets: bool = True,
    eao_range: tuple[int, int] | None = None,
    format: str | None = None,
    track: int | None = None,
    allow_partial: bool = False,
) -> EvaluationResult:
    """Run any tracker in this process, and score it. The other arguments and the errors are those of `evaluate`.

    Args:
        create_tracker: Returns a new tracker for each initialization. Its `init(frame, box)` gets a BGR frame and a
            0-based x, y, w, h. Its `update(frame)` returns such a box, an object that has one as `box`, or None to
            repeat the last one. Its `close()`, if it has one, is called after its last frame.
        data: A dataset directory, a video, or sequences.
        name: The tracker's name in the result.
    """
    dataset = read_evaluation_data(data, eao_range, format, track)
    check_outputs([], list_data_paths(data, dataset.sequences), output_directories=[output])
    run_tracker = partial(run_protocols, create_tracker, resets=resets)
    outcomes = [
        capture_error(sequence.name, run_tracker, sequence, get_scoring(sequence))
        for sequence in create_progress_bar(dataset.sequences, "Evaluating", len(dataset.sequences), "sequence")
    ]
    return finish_evaluation(name, dataset, outcomes, eao_range=eao_range, allow_partial=allow_partial, output=output)


def evaluate_results(
    directory: str | Path,
    data: Data,
    *,
    name: str | None = None,
    resets: bool = True,
    eao_range: tuple[int, int] | None = None,
    format: str | None = None,
    track: int | None = None,
    allow_partial: bool = False,
) -> EvaluationResult:
    """Score the result files of any tracker. The other arguments and the errors are those of `evaluate`.

    Args:
        directory: One tracker's results, as `evaluate`, got10k, pysot, pytracking or vot-toolkit write them. Boxes are
            in the pixel origin of `data`. A protocol that has no files there is not scored.
        data: A dataset directory, a video, or sequences.
        name: The tracker's name in the result. By default, that of `directory`.
    """
    if not Path(directory).is_dir():
        raise InputError(f"{directory} is not a directory. Give the directory of a tracker's result files.")
    dataset, result_directory = read_evaluation_data(data, eao_range, format, track), ResultDirectory(Path(directory))
    outcomes = [
        capture_error(sequence.name, result_directory.read_trajectory, sequence, resets)
        for sequence in create_progress_bar(dataset.sequences, "Scoring", len(dataset.sequences), "sequence")
    ]
    name = name or Path(directory).resolve().name
    return finish_evaluation(name, dataset, outcomes, eao_range=eao_range, allow_partial=allow_partial)
