"""The VOT short-term challenges, with one format for each year's rules."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from siamedge.data.boxfile import read_text
from siamedge.data.formats.base import AnnotatedMedia, DatasetLocation, ScoringConventions
from siamedge.data.formats.directory import DirectoryFormat
from siamedge.data.sequence import TrackingSequence
from siamedge.runtime import defaults
from siamedge.runtime.errors import InputError

EAO_RANGES = {
    2015: (108, 371),
    2016: (108, 371),
    2017: (100, 356),
    2018: (100, 356),
    2019: (46, 291),
    2020: (115, 755),
    2021: (115, 755),
    2022: (115, 755),
}
FIRST_ANCHOR_YEAR = 2020
ANCHOR_FILE = "anchor.value"
# As in VOT2016, vot_2019 and VOT-ST2020.
YEAR = re.compile(r"(?<![a-z])vot[-_ ]?(?:[a-z]{2,6}[-_ ]?)?(20\d\d)(?!\d)", re.IGNORECASE)
# The files that name a download's challenge: vot-toolkit's workspace configuration, and the dataset's description.
YEAR_FIELDS = {"config.yaml": r"(?m)^stack:.*", "description.json": r'"name"\s*:\s*"[^"]*"'}
# The sequence, the dataset, and two more levels, as in vot2019/workspace/sequences/ball.
YEAR_SEARCH_DEPTH = 4


class VotFormat(DirectoryFormat):
    """Matches polygons, masks, or VOT's `sequence` file or tags. With a `year`, it matches only that year's."""

    def __init__(self, year: int | None = None) -> None:
        self.year = year
        self.scoring = ScoringConventions(
            vot_protocol="anchors" if year and year >= FIRST_ANCHOR_YEAR else "resets",
            eao_range=EAO_RANGES[year] if year else defaults.EAO_RANGE,
            is_vot_dataset=True,
        )

    def matches_target(self, location: DatasetLocation, target: AnnotatedMedia) -> bool:
        has_vot_files = location.has_any_entry("sequence", ANCHOR_FILE, "camera_motion.tag", "camera_motion.label")
        if not (has_vot_files or target.masks or target.regions.shape[1] == 8):
            return False
        year = _find_year(location.directory) or 0
        if year < FIRST_ANCHOR_YEAR and (target.masks or location.has_any_entry(ANCHOR_FILE)):
            year = FIRST_ANCHOR_YEAR
        return self.year in (None, min(year, max(EAO_RANGES)))

    def read_target(self, target: AnnotatedMedia) -> TrackingSequence:
        sequence, anchor_file = super().read_target(target), target.box_file.with_name(ANCHOR_FILE)
        if not (sequence.has_ground_truth and anchor_file.is_file()):
            return sequence
        return replace(sequence, anchors=_read_anchors(anchor_file, len(sequence)))


def _find_year(sequence_directory: Path) -> int | None:
    """Return the year that the nearest file of `YEAR_FIELDS` or directory name gives."""
    for directory in [sequence_directory, *sequence_directory.parents][:YEAR_SEARCH_DEPTH]:
        fields = [
            field
            for name, pattern in YEAR_FIELDS.items()
            if (directory / name).is_file()
            for field in re.findall(pattern, (directory / name).read_text(encoding="utf-8", errors="replace"))
        ]
        if match := YEAR.search(" ".join([*fields, directory.name])):
            return int(match[1])
    return None


def _read_anchors(file: Path, frame_count: int) -> np.ndarray:
    """As in vot-toolkit, the zeros after the last anchor may be left out."""
    try:
        values = np.array(read_text(file).split(), float)
    except ValueError as error:
        raise InputError(f"{file} has a row that is not a number. It needs 1, -1 or 0 for each frame.") from error
    if len(values) > frame_count:
        raise InputError(f"{file} has {len(values)} values for {frame_count} frames. It needs one for each.")
    return np.pad(np.sign(np.nan_to_num(values)).astype(int), (0, frame_count - len(values)))
