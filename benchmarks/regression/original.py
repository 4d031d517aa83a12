"""The check that a bundle is the same tracker as the original, from the box files that the original wrote."""

import re
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import numpy as np

from siamedge.benchmarks.regression.replay import SequenceReplay, replay_sequence
from siamedge.benchmarks.regression.result import VerificationResult
from siamedge.benchmarks.regression.variant_checks import count_steps
from siamedge.data.boxfile import compute_enclosing_boxes, read_regions
from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation import variants
from siamedge.evaluation.acceptance import TRACKING_CHECK, UNTRAINED
from siamedge.evaluation.comparison import PairedComparison, SequenceComparison
from siamedge.evaluation.gate import CheckResult, combine_checks
from siamedge.runtime.boxes import format_box, validate_box
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.errors import InputError
from siamedge.runtime.io.layout import BOX_SUFFIXES
from siamedge.runtime.options import RunOptions
from siamedge.runtime.progress import create_progress_bar

ORIGINAL_CHECK = "original results"
MIN_STEPS = 30
"""A pass needs this many steps in all, and of each sequence that has them."""


def list_result_files(directory: Path) -> list[Path]:
    """Return every file under `directory` that could hold a tracker's boxes."""
    return sorted(path for path in directory.rglob("*") if path.suffix.lower() in BOX_SUFFIXES and path.is_file())


def match_result_files(directory: Path, sequences: list[TrackingSequence]) -> dict[TrackingSequence, Path]:
    """Return the file of each of `sequences` that has one: NAME.txt, or else NAME_001.txt, or else PREFIX_NAME.txt.

    Toolkits differ in case and separators, as in Jogging-1, Jogging.1 and jogging_1, so those are ignored.

    Raises:
        InputError: No sequence has a file, or several files fit one sequence equally well.
    """
    names = {sequence: _normalize_name(sequence.name) for sequence in sequences}
    files = defaultdict[str, dict[int, list[Path]]](lambda: defaultdict(list))
    known_names = set(names.values())
    for path in list_result_files(directory):
        stem = _normalize_name(path.stem)
        suffixes = (stem[match.end() :] for match in re.finditer("_", stem))
        for rank, name in enumerate((stem, stem.removesuffix("_001"), *suffixes)):
            if name in known_names and not path.name.startswith("."):
                files[name][min(rank, 2)].append(path)
                break
    matched = {}
    for sequence, name in names.items():
        if name in files:
            matched[sequence], *others = files[name][min(files[name])]
            if others:
                raise InputError(
                    f"Both {matched[sequence]} and {others[0]} could be the results for {sequence.name}. "
                    "Set `original_results` to a directory with the results of one run."
                )
    if not matched:
        raise InputError(
            f"`original_results` must be a directory with a box file for each sequence, such as "
            f"{sequences[0].name}.txt, but {directory} has none."
        )
    return matched


def verify_against_original(
    bundle: Bundle, sequences: list[TrackingSequence], directory: Path, options: RunOptions, max_minutes: float
) -> VerificationResult:
    """Replay the result files under `directory` with the FP32 tracker.

    Args:
        bundle: The bundle to check.
        sequences: The sequences that the original tracker ran on.
        directory: Its box files.
        options: Select the backend.
        max_minutes: The nominal time, which limits the number of rows that are replayed for each sequence.

    Returns:
        A regression if a sequence differs, and otherwise undecided if a file or rows are missing.

    Raises:
        InputError: The files cannot be matched to `sequences`, or one is malformed or longer than its sequence.
    """
    files = match_result_files(directory, sequences)
    max_row_count = 1 + max(MIN_STEPS, count_steps(bundle, max_minutes, 0) // len(files))
    rows = {sequence: _read_rows(path, sequence)[:max_row_count] for sequence, path in files.items()}
    gaps = [f"{sequence.name} has no result file" for sequence in sequences if sequence not in files]
    for sequence, boxes in rows.items():
        rows[sequence] = boxes[: _count_valid_rows(boxes, sequence)]
        if len(rows[sequence]) < len(boxes):
            gaps.append(f"row {len(rows[sequence]) + 1} of {files[sequence].name} is not a box in the frame")
        elif len(boxes) < (required_count := min(len(sequence), MIN_STEPS + 1)):
            gaps.append(f"{files[sequence].name} has {len(boxes)} rows, and a pass needs {required_count}")
    if options.backend == "auto":
        variant_key = variants.choose_reference(bundle, options)
    else:
        variant_key = variants.REFERENCE_VARIANT.model_copy(update={"backend": options.backend})
    with closing(variants.create_selector(bundle, options, variant_key).load_best_network()) as network:
        assert network.engine
        replays = [
            replay_sequence(network, sequence, boxes)
            for sequence, boxes in create_progress_bar(rows.items(), "Replaying", unit="sequence")
            if len(boxes) > 1
        ]
    checks = {ORIGINAL_CHECK: _check_replays(replays, gaps)}
    if bundle.manifest.model.untrained:
        checks[TRACKING_CHECK] = UNTRAINED
    return VerificationResult(
        verdict=combine_checks(checks.values()),
        variant=network.label,
        choice=variant_key,
        adaptive=False,
        hardware=network.engine.hardware,
        max_drop=bundle.manifest.max_drop,
        checks=checks,
        comparison=_summarize_replays(replays),
        left_out=[],
        replays=replays,
    )


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_. ]", "_", name.casefold())


def _read_rows(path: Path, sequence: TrackingSequence) -> np.ndarray:
    rows = compute_enclosing_boxes(read_regions(path))
    if len(rows) > len(sequence):
        raise InputError(f"{path} has {len(rows)} rows, but {sequence.name} has only {len(sequence)} frames.")
    return rows


def _count_valid_rows(rows: np.ndarray, sequence: TrackingSequence) -> int:
    """Return the number of rows before the first one that cannot be searched around."""
    width, height = sequence.frame_size
    for index, row in enumerate(rows):
        try:
            validate_box(row, width, height)
        except InputError:
            return index
    return len(rows)


def _check_replays(replays: list[SequenceReplay], gaps: list[str]) -> CheckResult:
    """Return the verdict on `replays`, where `gaps` describe the missing files and rows."""
    if failures := [replay for replay in replays if not replay.is_match]:
        first, later = failures[0].mismatches[0], failures[0].mismatches[1:]
        reason = (
            f"{failures[0].name} first differs at frame {first.frame + 1}, where the bundle gives "
            f"{format_box(first.box)} and the original {format_box(first.original_box)}, and again at frame "
            f"{later[0].frame + 1}; {len(failures)} of {len(replays)} sequences differ, so check the crop, color, "
            "normalization and window settings"
        )
        return CheckResult(verdict="regression", reason=reason)
    step_count = sum(replay.step_count for replay in replays)
    if gaps or step_count < MIN_STEPS:
        gaps = gaps or [f"the files have {step_count} steps, and a pass needs {MIN_STEPS}"]
        return CheckResult(
            verdict="undecided", reason="; ".join(gaps[:3]) + f"; and {len(gaps) - 3} more" * (len(gaps) > 3)
        )
    match_count = step_count - sum(len(replay.mismatches) for replay in replays)
    return CheckResult(verdict="pass", reason=f"{match_count} of {step_count} steps match the original's")


def _summarize_replays(replays: list[SequenceReplay]) -> PairedComparison:
    """Return the step agreement with the original, in the form that every verification reports."""
    sequences = [
        SequenceComparison(
            name=replay.name, runs=1, steps=replay.step_count, agreement=np.mean(replay.step_ious), auc=None, drop=None
        )
        for replay in replays
    ]
    ious = [iou for replay in replays for iou in replay.step_ious]
    return PairedComparison(
        drop=None,
        agreement=float(np.mean(ious or 0)),
        agreement_p1=float(np.percentile(ious or 0, 1)),
        steps=len(ious),
        sequences=sorted(sequences, key=lambda sequence: sequence.agreement),
        worst_frames=[],
        curves=None,
        reference_curves=None,
        auc=None,
        reference_auc=None,
        static_auc=None,
        video_count=len(replays),
        distinct_frame_count=len(ious),
        planned_step_count=len(ious),
    )
