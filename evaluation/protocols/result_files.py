"""Reading a tracker's result directory, in the layouts of got10k, pysot, pytracking, vot-toolkit and SiamEdge."""

import struct
from contextlib import suppress
from functools import cache
from itertools import count, takewhile, zip_longest
from pathlib import Path

import numpy as np

from siamedge.data.boxfile import read_region_rows, read_text
from siamedge.data.formats import DATASET_FORMATS
from siamedge.data.regions import Mask, Region, convert_to_box, create_mask
from siamedge.data.sequence import TrackingSequence
from siamedge.data.trajectory import FAILED, INITIALIZED, SKIPPED, AnchorRun, Trajectory
from siamedge.evaluation.protocols.scoring import get_scoring
from siamedge.evaluation.protocols.tracking import compute_run_overlaps, list_anchor_indices
from siamedge.runtime.errors import InputError

ONE_PASS_DIRECTORIES = ("", "one-pass", "got10k", "unsupervised")
VOT_DIRECTORY = "baseline"
# Stands for NaN, which a trajectory cannot hold. It is a miss at every threshold.
MISSING_BOX = (-1e4, -1e4, 0, 0)


class ResultDirectory:
    """The result files of one tracker. Names match in any case, since the toolkits differ in that."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._list_entries = cache(_list_entries)

    def read_trajectory(self, sequence: TrackingSequence, resets: bool) -> Trajectory:
        """Return the results for `sequence`, including those of its VOT protocol if `resets` is True.

        Raises:
            InputError: If there are none, or a file is invalid or has too few rows.
        """
        one_pass_files = self._find_one_pass_files(sequence)
        reset_files, anchor_runs = [], []
        if resets and sequence.has_ground_truth and self._find_path(VOT_DIRECTORY):
            if get_scoring(sequence).vot_protocol == "anchors":
                anchor_runs = [self._read_anchor_run(sequence, indices) for indices in list_anchor_indices(sequence)]
            elif not (reset_files := self._find_repetitions(VOT_DIRECTORY, sequence.name)):
                raise InputError(f"{self._directory / VOT_DIRECTORY} has no {sequence.name}/{sequence.name}_001.txt.")
        if not (one_pass_files or reset_files or anchor_runs):
            raise InputError(f"{self._directory} has no {sequence.name}.txt. Give the directory of one tracker.")
        first, *repetitions = [
            Trajectory(
                boxes=_read_boxes(one_pass_file, sequence) if one_pass_file else [],
                seconds=_read_seconds(one_pass_file) if one_pass_file else [],
                **_read_resets(reset_file, sequence) if reset_file else {"resets": [], "reset_overlaps": []},
            )
            for one_pass_file, reset_file in list(zip_longest(one_pass_files, reset_files)) or [(None, None)]
        ]
        return first.model_copy(update={"anchor_runs": tuple(anchor_runs), "repetitions": tuple(repetitions)})

    def _find_path(self, *names: str) -> Path | None:
        path = self._directory
        for name in filter(None, names):
            entries = self._list_entries(path)
            if not (entry := entries.get(name) or entries.get(name.lower())):
                return None
            path = entry
        return path

    def _find_run_file(self, subdirectory: str, name: str, suffix: str) -> Path | None:
        paths = (self._find_path(subdirectory, name, f"{name}_{suffix}.{extension}") for extension in ("txt", "bin"))
        return next(filter(None, paths), None)

    def _find_repetitions(self, subdirectory: str, name: str) -> list[Path]:
        files = (self._find_run_file(subdirectory, name, f"{number:03d}") for number in count(1))
        return list(filter(None, takewhile(bool, files)))

    def _find_one_pass_files(self, sequence: TrackingSequence) -> list[Path]:
        for subdirectory in ONE_PASS_DIRECTORIES:
            for name in DATASET_FORMATS[sequence.dataset].list_result_names(sequence):
                if files := self._find_repetitions(subdirectory, name):
                    return files
                if file := self._find_path(subdirectory, f"{name}.txt"):
                    return [file]
        return []

    def _read_anchor_run(self, sequence: TrackingSequence, indices: range) -> AnchorRun:
        name, suffix = sequence.name, f"{indices[0]:08d}"
        if not (file := self._find_run_file(VOT_DIRECTORY, name, suffix)):
            raise InputError(f"{self._directory / VOT_DIRECTORY} has no {name}/{name}_{suffix}.txt for that anchor.")
        regions = _read_regions(file, sequence, len(indices))
        overlaps = compute_run_overlaps(regions, sequence, indices)
        return AnchorRun(frame_index=indices[0], rows=list(map(_convert_to_row, regions)), overlaps=overlaps)


def _list_entries(directory: Path) -> dict[str, Path]:
    """Return the entries of `directory` by their names and by their lowercase names."""
    entries = list(directory.iterdir()) if directory.is_dir() else []
    return {entry.name.lower(): entry for entry in entries} | {entry.name: entry for entry in entries}


def _read_regions(file: Path, sequence: TrackingSequence, frame_count: int, omitted_count: int = 0) -> list[Region]:
    """Return the 0-based regions of `frame_count` frames, or of all but the first `omitted_count`."""
    regions = _read_binary_regions(file) if file.suffix == ".bin" else read_region_rows(file)
    dataset_format = DATASET_FORMATS[sequence.dataset]
    if dataset_format.scoring.is_lenient_with_results:
        regions = regions[:frame_count]
    if len(regions) not in (frame_count, frame_count - omitted_count):
        raise InputError(f"{file} has {len(regions)} rows for {frame_count} frames. It needs one for each.")
    for region in regions:
        if not isinstance(region, Mask) and len(region) > 1:
            region[: 2 if len(region) == 4 else None] -= dataset_format.pixel_origin
    return regions


def _read_binary_regions(file: Path) -> list[Region]:
    """Read vot-toolkit's format: a version and a count, then each region's type and little-endian values."""

    def read_values(layout: str) -> list[int]:
        return list(struct.unpack(f"<{layout}", stream.read(struct.calcsize(f"<{layout}"))))

    regions: list[Region] = []
    with file.open("rb") as stream:
        try:
            for _ in range(read_values("hI")[1]):
                if (region_type := read_values("B")[0]) == 3:
                    *rectangle, run_count = read_values("2h3H")
                    regions.append(create_mask(rectangle + read_values(f"{run_count}H")))
                else:
                    layout = f"{2 * read_values('H')[0]}f" if region_type == 2 else ("I", "4f")[region_type]
                    regions.append(np.array(read_values(layout), float))
        except (struct.error, IndexError, InputError) as error:
            raise InputError(f"{file} is damaged at region {len(regions) + 1}. Run the tracker again.") from error
    return regions


def _read_boxes(file: Path, sequence: TrackingSequence) -> list[list[float]]:
    """As in the toolkits, the first box is the ground truth's. A row without a region becomes `MISSING_BOX`."""
    omitted_count = DATASET_FORMATS[sequence.dataset].count_omitted_frames(sequence)
    regions, start_index = _read_regions(file, sequence, len(sequence), omitted_count), int(sequence.has_box.argmax())
    regions = [*sequence.reference_boxes[: len(sequence) - len(regions)], *regions]
    if any(_convert_to_row(region) == FAILED for region in regions):
        raise InputError(
            f"{file} has the failures of VOT's reset protocol. Give the directory that has {VOT_DIRECTORY}/."
        )
    boxes, is_lenient = np.array(list(map(convert_to_box, regions))), get_scoring(sequence).is_lenient_with_results
    boxes[start_index] = sequence.reference_boxes[start_index]
    is_finite = np.isfinite(boxes).all(1)
    for index in np.flatnonzero(~(is_finite & (boxes[:, 2:] > 0).all(1))):
        if is_lenient and index > start_index and sequence.has_box[index]:
            boxes[index] = boxes[index - 1]
        elif not is_finite[index]:
            boxes[index] = MISSING_BOX
    return boxes.tolist()


def _read_resets(file: Path, sequence: TrackingSequence) -> dict[str, list]:
    regions = _read_regions(file, sequence, len(sequence))
    rows = list(map(_convert_to_row, regions))
    if next((row for row in rows if row != SKIPPED), None) != INITIALIZED:
        raise InputError(f"{file} does not start with 1, which marks the initialization in VOT's reset protocol.")
    is_scored = sequence.has_box | get_scoring(sequence).is_vot_dataset
    overlaps = compute_run_overlaps(regions, sequence, range(len(sequence)))
    scored_overlaps = [overlaps[index] if len(row) > 1 and is_scored[index] else None for index, row in enumerate(rows)]
    return {"resets": rows, "reset_overlaps": scored_overlaps}


def _convert_to_row(region: Region) -> list[float]:
    """Return a status code as it is, and any other region as a finite box."""
    is_status_code = not isinstance(region, Mask) and len(region) == 1
    return np.nan_to_num(region if is_status_code else convert_to_box(region), posinf=0, neginf=0).tolist()


def _read_seconds(result_file: Path) -> list[float]:
    """Return the first column of the time file of `result_file`. Without a valid one, there is only no frame rate."""
    stem = result_file.stem
    for name in (
        f"times/{stem}_time.txt",
        f"{stem}_time.txt",
        f"{stem.removesuffix('_001')}_time.txt",
        f"{stem}_time.value",
    ):
        with suppress(OSError, ValueError):
            cells = [row.split(",")[0].strip() or "0" for row in read_text(result_file.parent / name).splitlines()]
            return np.nan_to_num(np.array(cells, float), posinf=0, neginf=0).tolist()
    return []
