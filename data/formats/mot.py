"""MOTChallenge's gt.txt, as that benchmark and as CVAT write it."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from siamedge.data.boxfile import check_decimal_marks, parse_numbers, read_text, split_lines
from siamedge.data.columns import parse_header
from siamedge.data.formats.base import DatasetFormat, DatasetLocation
from siamedge.data.formats.tracks import create_track_sequence, select_track
from siamedge.data.sequence import TrackingSequence
from siamedge.runtime.errors import InputError
from siamedge.runtime.io.layout import is_tracking_output
from siamedge.runtime.io.video import find_media

# Nine or ten numbers. With eight, a row could be a polygon.
MOT_ROW = re.compile(r"\s*\d+\s*,\s*-?\d+(\s*,\s*[-+.\de]+){7,8}\s*(\n|$)")
BOX_COLUMNS = ("size", [2, 3, 4, 5])


class MotFormat(DatasetFormat):
    """Matches gt/gt.txt beside img1/ or a video, and any box file with MOTChallenge's rows."""

    pixel_origin = 1
    has_tracks = True

    def matches(self, location: DatasetLocation) -> bool:
        if location.target:
            return bool(MOT_ROW.match(read_text(location.target.box_file)))
        return (location.directory / "gt" / "gt.txt").is_file()

    def can_read(self, location: DatasetLocation) -> bool:
        return location.target is not None or MotFormat.matches(self, location)

    def read_sequences(self, location: DatasetLocation) -> Iterator[TrackingSequence]:
        directory, target = location.directory, location.target
        file = target.box_file if target else directory / "gt" / "gt.txt"
        if not target and is_tracking_output(file):
            raise InputError(f"{file} has the format of SiamEdge's tracking output, which is not ground truth.")
        media = (
            target.media if target else find_media(directory / "img1" if location.has_any_entry("img1") else directory)
        )
        rows = _read_rows(file)
        # A box with an ID of -1 belongs to no track, and one with a confidence of 0 is not evaluated.
        rows = rows[(rows[:, 1] >= 0) & (rows[:, 6] != 0)]
        track_id = select_track(file, Counter(rows[:, 1].astype(int).tolist()), location.track)
        offset = np.array([1, 1, 0, 0]) * self.pixel_origin
        regions = ((int(row[0]) - 1, row[2:6] - offset) for row in rows[rows[:, 1] == track_id])
        yield create_track_sequence(target.name if target else directory.name, media, file, regions)


class CvatMotFormat(MotFormat):
    """Matches CVAT's MOT export, which adds gt/labels.txt and keeps CVAT's 0-based coordinates."""

    pixel_origin = 0

    def matches(self, location: DatasetLocation) -> bool:
        return location.has_any_entry("labels.txt" if location.target else "gt/labels.txt") and super().matches(
            location
        )


def _read_rows(file: Path) -> np.ndarray:
    """Return (rows, 7) of frame, ID, x, y, w, h and whether the confidence is absent or not 0."""
    preamble, lines = split_lines(file)
    for line in preamble:
        if (columns := parse_header(line.cells)) and (columns.geometry, columns.coordinate_indices) != BOX_COLUMNS:
            raise line.create_error(file, "is not the header of MOTChallenge's frame,id,x,y,w,h.")
    check_decimal_marks(file, lines, [line.cells[2:6] for line in lines])
    rows = []
    for line in lines:
        box, confidence = parse_numbers(line.cells[2:6]), [*line.cells[6:], "1"][0]
        if not (box and all(re.fullmatch(r"-?\d{1,9}([.,]0*)?", cell) for cell in line.cells[:2])):
            raise line.create_error(file, "is not MOTChallenge's frame,id,x,y,w,h.")
        frame, track_id = (float(cell.replace(",", ".")) for cell in line.cells[:2])
        rows.append([frame, track_id, *box, not re.fullmatch(r"0+([.,]0*)?", confidence)])
    return np.array(rows, float).reshape(-1, 7)
