"""Reading a file with one box, or one four-cornered polygon, for each frame."""

import csv
import math
import re
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from siamedge.data.columns import Columns, find_coordinate_words, parse_header
from siamedge.data.regions import Region, parse_region
from siamedge.runtime.errors import InputError
from siamedge.runtime.io.images import parse_frame_numbers

# Not a spreadsheet's error value, such as #REF!.
COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A)")
MISSING = {"nan", "na", "n/a", "#n/a", "null", "none"}
# The polygons of tracking datasets are rotated rectangles, or rectangles in perspective.
MAX_OPPOSITE_SIDE_RATIO = 3
HEADER_EXAMPLES = "x,y,w,h or x1,y1,x2,y2 or cx,cy,w,h"


class Line(NamedTuple):
    """A line of a box file, with its 1-based `number`."""

    number: int
    text: str
    cells: list[str]

    def create_error(self, path: Path, problem: str) -> InputError:
        """Return an error that quotes this line of `path`, followed by `problem`."""
        return InputError(f"{path}, line {self.number}: {self.text.strip()[:60]!r} {problem}")


def read_text(path: Path) -> str:
    """Return the text of `path`, or raise an InputError if it is not UTF-8."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_regions(path: Path) -> np.ndarray:
    """Return (frames, 4) x, y, w, h or (frames, 8) corners. A frame without the target is a row of NaN.

    Raises:
        InputError: If the header or a row is not understood, or has more than one meaning.
    """
    preamble, lines = split_lines(path)
    if not lines:
        raise InputError(f"{path} has no row of numbers. Give one x,y,w,h for each frame.")
    columns = _find_columns(path, preamble, lines[0])
    coordinates = [_select_coordinates(line.cells, columns) for line in lines]
    check_decimal_marks(path, lines, coordinates)
    rows = []
    for line, cells in zip(lines, coordinates, strict=True):
        if not (values := parse_numbers(cells)):
            expected = "a row that matches the header" if columns else "x,y,w,h or a polygon's 8 numbers"
            raise line.create_error(path, f"is not {expected}.")
        if not columns and len(values) == 8 and not _is_plausible_polygon(values):
            raise line.create_error(path, "has 8 numbers that are not a box's corners. Add a header that names them.")
        rows.append(columns.convert_row(values) if columns else values)
    if columns:
        rows = [rows[index] for index in _sort_rows(path, lines, columns)]
    if any(len(row) == 8 for row in rows):
        rows = [row if len(row) == 8 else convert_to_corners(np.array(row)).tolist() for row in rows]
    regions = np.array(rows, np.float64)
    if 0 < np.abs(np.nan_to_num(regions)).max() <= 1:
        raise InputError(f"{path} has no value above 1, so its boxes appear to be normalized. Give them in pixels.")
    return regions


def read_region_rows(path: Path) -> list[Region]:
    """Return the box, polygon, mask or status code in each row of a file that a program wrote.

    Raises:
        InputError: If a row is none of these.
    """
    regions = []
    for number, text in enumerate(read_text(path).splitlines(), 1):
        try:
            regions += [parse_region(text)] if text.strip() else []
        except InputError as error:
            raise Line(number, text, []).create_error(path, str(error)) from error
    return regions


def has_masks(path: Path) -> bool:
    """Return whether a row of `path` is one of VOT's run-length encoded masks."""
    return bool(re.search(r"(?m)^m-?\d+,-?\d+,\d", read_text(path)))


def is_box_file(path: Path) -> bool:
    """Return whether `read_regions` reads at least one box from `path`."""
    try:
        return len(read_regions(path)) > 0
    except InputError:
        return False


def split_lines(path: Path) -> tuple[list[Line], list[Line]]:
    """Return the titles, comments and headers before the first row of numbers, and the rows."""
    preamble: list[Line] = []
    rows: list[Line] = []
    has_header = False
    for number, text in enumerate(read_text(path).splitlines(), 1):
        is_comment = COMMENT.match(text.strip())
        cells = _split_cells(re.sub(r"^[#\s]*([\w ]+:)?", "", text) if is_comment else text)
        if not cells or (is_comment and rows):
            continue
        # After a header, a line with a number in it is a row, even if it starts with a file name.
        is_row = bool(rows) or not (is_comment or (_is_text_row(cells) and not (has_header and re.search(r"\d", text))))
        (rows if is_row else preamble).append(Line(number, text, cells))
        has_header = has_header or not (is_row or is_comment or parse_header(cells) is None)
    return preamble, rows


def _find_columns(path: Path, preamble: list[Line], first_row: Line) -> Columns | None:
    """Return the columns of the last header in `preamble`, or None if that has only titles and comments."""
    for line in reversed(preamble):
        if (columns := parse_header(line.cells)) and _select_coordinates(first_row.cells, columns):
            return columns
    for line in reversed(preamble):
        words = find_coordinate_words(line.text)
        is_prose = COMMENT.match(line.text.strip()) or any(" " in cell for cell in line.cells)
        if is_prose and len(words) == len(first_row.cells) and (columns := parse_header(words)):
            return columns
        if columns := parse_header(line.cells):
            return columns
        is_delimited_alike = bool(re.search("[,;\t]", line.text)) == bool(re.search("[,;\t]", first_row.text))
        is_aligned = len(line.cells) == len(first_row.cells) and is_delimited_alike
        is_sentence = COMMENT.match(line.text.strip()) and not re.fullmatch(r"[#\s]*\w+([,;\t] ?\w+)+\s*", line.text)
        if len(words) > 2 or (is_aligned and not is_sentence):
            raise line.create_error(path, f"is not a known header. Name the columns {HEADER_EXAMPLES}.")
    return None


def _split_cells(line: str) -> list[str]:
    """A comma is a decimal mark only in quotes, or where semicolons or tabs separate the cells."""
    line = line.lower().replace("−", "-").strip(" []()")
    tab_cells = [cell for cell in line.split("\t") if cell.strip() and not cell.strip().endswith(",")]
    delimiter = ";" if ";" in line else "\t" if len(tab_cells) >= 4 else "," if "," in line else None
    if delimiter and '"' in line and len(line) < csv.field_size_limit():
        cells = next(csv.reader([line.replace("\0", "")], delimiter=delimiter, skipinitialspace=True))
    else:
        cells = re.split(r"[;\t]", line) if delimiter == ";" else line.split(delimiter)
    cells = [cell.strip().strip("\"'").strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_text_row(cells: list[str]) -> bool:
    """Return whether `cells` are a header or a title, rather than a first box with a typing error."""
    numeric = [bool(re.match(r"[-+.]?\d[-+.,\de\s]*$", cell)) or cell in MISSING for cell in cells if cell]
    return not numeric[0] and sum(numeric) < 3


def _select_coordinates(cells: list[str], columns: Columns | None) -> list[str]:
    """Return the coordinate cells in the order of `columns`, or nothing if the row does not fit the header."""
    if columns is None:
        return cells[next(index for index, cell in enumerate(cells) if cell) :]
    padded = cells + [""] * (len(columns.names) - len(cells))
    coordinates = [padded[index] for index in columns.coordinate_indices]
    if len(cells) > len(columns.names):
        return []
    if not any(coordinates) and columns.order_index is not None and padded[columns.order_index].isdecimal():
        return ["nan"] * len(coordinates)
    return coordinates if all(coordinates) else []


def check_decimal_marks(path: Path, lines: list[Line], coordinates: list[list[str]]) -> None:
    """Refuse numbers in which a point or a comma may separate thousands."""
    decimal_separators: set[str] = set()
    cells_with_separator: list[tuple[Line, str]] = []
    for line, cells in zip(lines, coordinates, strict=True):
        decimal_separators.update(re.findall("[.,]", "".join(cells)))
        if len(decimal_separators) > 1:
            raise line.create_error(path, "mixes points and commas in the file's numbers. Use no thousands marks.")
        cells_with_separator += [(line, cell) for cell in cells if "," in cell or ("." in cell and ";" in line.text)]
    has_integers = any(cell.isdecimal() for cells in coordinates for cell in cells)
    if (
        cells_with_separator
        and has_integers
        and all(re.fullmatch(r"-?[1-9][.,]\d{3}", cell) for _, cell in cells_with_separator)
    ):
        line, cell = cells_with_separator[0]
        raise line.create_error(path, f"has the ambiguous number {cell}. Use no thousands marks.")


def _is_plausible_polygon(values: list[float]) -> bool:
    """Return whether 8 `values` are a convex quadrilateral with similar opposite sides, or mark an absent target."""
    points = [complex(x, y) for x, y in zip(values[::2], values[1::2], strict=True)]
    sides = [points[index] - points[index - 1] for index in range(4)]
    if math.isnan(values[0]) or not any(sides):
        return True
    turns = [(sides[index - 1].conjugate() * sides[index]).imag for index in range(4)]
    is_convex = min(turns) > 0 or max(turns) < 0
    return is_convex and all(abs(sides[index]) <= MAX_OPPOSITE_SIDE_RATIO * abs(sides[index - 2]) for index in range(4))


def _sort_rows(path: Path, lines: list[Line], columns: Columns) -> list[int]:
    """Return the indices of `lines` in frame order."""
    index = columns.order_index
    cells = [line.cells[index] if index is not None and index < len(line.cells) else "" for line in lines]
    keys = [parse_frame_numbers(cell.replace(",", ".")) for cell in cells]
    if not columns.has_frame_numbers and len(set(keys)) < len(keys):  # A video's name, or a coarse time.
        return list(range(len(lines)))
    if () in keys and len(keys) > 1:
        raise lines[keys.index(())].create_error(path, "has no frame number.")
    order = sorted(range(len(lines)), key=keys.__getitem__)
    if columns.has_frame_numbers and all(len(key) == 1 for key in keys):
        if len(keys) == 1 and keys[0][0] > 1:
            raise lines[0].create_error(path, "is the only box, but is not for the first frame.")
        steps = [keys[after][0] - keys[before][0] for before, after in pairwise(order)]
        smallest_step = min(steps, default=1)
        for row, step in zip(order[1:], steps, strict=True):
            if step == 0 or (smallest_step and step != smallest_step):
                problem = "follows a gap in the frame numbers" if step else "repeats a frame number"
                raise lines[row].create_error(path, f"{problem}. Give one row for each frame, with NaN for no box.")
    return order


def parse_numbers(cells: list[str]) -> list[float]:
    """Return 4 or 8 values that are all finite or all NaN, or an empty list for any other `cells`."""
    if len(cells) not in (4, 8):
        return []
    if all(cell in MISSING for cell in cells):
        return [math.nan] * len(cells)
    try:
        values = [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        return []
    return values if all(map(math.isfinite, values)) else []


def convert_to_corners(boxes: np.ndarray) -> np.ndarray:
    """Return x, y, w, h `boxes` as their 8 corner coordinates, clockwise from the top left."""
    x, y, w, h = np.moveaxis(boxes, -1, 0)
    return np.stack([x, y, x + w, y, x + w, y + h, x, y + h], -1)


def compute_enclosing_boxes(regions: np.ndarray) -> np.ndarray:
    """Return the axis-aligned x, y, w, h of `regions`, which are boxes or polygons."""
    if regions.shape[1] == 4:
        return regions.copy()
    points = regions.reshape(-1, 4, 2)
    return np.hstack([points.min(1), points.max(1) - points.min(1)])


def read_flags(path: Path, frame_count: int, frame_limit: int | None = None) -> np.ndarray:
    """Return one integer for each frame up to `frame_limit`, as in GOT-10k's and LaSOT's absence files.

    Raises:
        InputError: If `path` does not have exactly `frame_count` integers.
    """
    cells = read_text(path).replace(",", " ").split()[:frame_limit]
    if len(cells) != frame_count or not all(cell.isdecimal() for cell in cells):
        raise InputError(f"{path} has {len(cells)} values for {frame_count} boxes. It needs one whole number for each.")
    return np.array(cells, int)


def read_attribute_flags(path: Path, names: tuple[str, ...]) -> tuple[str, ...]:
    """Return the `names` whose flag in `path` is 1, as in UAV123's and LaSOT's files. A missing file gives none.

    Raises:
        InputError: If `path` does not have one 0 or 1 for each of `names`.
    """
    if not path.is_file():
        return ()
    flags = read_text(path).replace(",", " ").split()
    if len(flags) != len(names) or not set(flags) <= {"0", "1"}:
        raise InputError(f"{path} has {len(flags)} values. It needs a 0 or 1 for each of {len(names)} attributes.")
    return tuple(name for name, flag in zip(names, flags, strict=True) if flag == "1")
