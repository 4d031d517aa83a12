"""The meaning of a box file's columns, from the names in its header."""

import re
from dataclasses import dataclass
from typing import Literal


def _list_axis_names(names: str) -> tuple[list[str], list[str]]:
    """Return the space-separated `names` for the x axis, and their counterparts for the y axis."""
    counterparts = {"left": "top", "right": "bottom", "width": "height", "w": "h", "X": "y"}
    return names.lower().split(), re.sub("|".join(counterparts), lambda match: counterparts[match[0]], names).split()


# In order of preference: plain `x` can be a center, and plain `width` the width of the image.
MINIMUM_NAMES = _list_axis_names("Xmin minX Xtl tlX left Xleft leftX X0 X1 X")
MAXIMUM_NAMES = _list_axis_names("Xmax maxX Xbr brX right Xright rightX X2 X1")
CENTER_NAMES = _list_axis_names("cX Xc Xcenter centerX Xcentre centreX")
SIZE_NAMES = _list_axis_names("w width")
COORDINATE_NAMES = {
    name for axes in (MINIMUM_NAMES, MAXIMUM_NAMES, CENTER_NAMES, SIZE_NAMES) for names in axes for name in names
}
BOX_PREFIX = re.compile(r"^(boundingbox|bbox|box|bb|rect|gt)")
POLYGON_NAMES = [[f"{axis}{corner}" for corner in range(first, first + 4) for axis in "xy"] for first in (0, 1)]
FRAME_NAME = re.compile(r"frame(id|idx|index|no|nr|num|number)?|index|idx")
ORDER_NAME = re.compile(r"(image|img|file)(id|name|path)?|t|time(stamp)?(s|ms)?")


@dataclass(frozen=True)
class Columns:
    """The header's normalized names, and which columns hold the box."""

    names: list[str]
    geometry: Literal["size", "corners", "center", "polygon"]
    coordinate_indices: list[int]
    order_index: int | None
    """The column that orders the rows: a frame number, or else a file name or a time."""

    @property
    def has_frame_numbers(self) -> bool:
        return self.order_index is not None and bool(FRAME_NAME.fullmatch(self.names[self.order_index]))

    def convert_row(self, values: list[float]) -> list[float]:
        """Return the coordinates `values` as x, y, w, h, or a polygon's as they are."""
        x, y, third, fourth = values[:4]
        if self.geometry == "corners":
            return [x, y, third - x, fourth - y]
        return [x - third / 2, y - fourth / 2, third, fourth] if self.geometry == "center" else values


def normalize_name(cell: str) -> str:
    """Return a lowercase header `cell` without its unit and punctuation."""
    return re.sub(r"[(\[].*|[\s_](px|pixels?)$|[\W_]", "", cell)


def find_coordinate_words(line: str) -> list[str]:
    """Return the coordinate names in a line of prose, such as "# Boxes are x1 y1 x2 y2"."""
    words = map(normalize_name, re.findall(r"\w+", line.lower()))
    return [word for word in words if BOX_PREFIX.sub("", word) in COORDINATE_NAMES]


def parse_header(cells: list[str]) -> Columns | None:
    """Return the columns that the header `cells` name, or None if they do not define one box."""
    names = [normalize_name(cell) for cell in cells]
    # `bbox_width` overrides a plain `width`.
    prefixed = {BOX_PREFIX.sub("", name) for name in names if BOX_PREFIX.match(name)}
    names = ["" if name in prefixed else BOX_PREFIX.sub("", name) for name in names]
    if any(names.count(name) > 1 for name in COORDINATE_NAMES):
        return None
    orders = (
        index for pattern in (FRAME_NAME, ORDER_NAME) for index, name in enumerate(names) if pattern.fullmatch(name)
    )
    order_index = next(orders, None)

    def find_pair(axes: tuple[list[str], list[str]], excluded: list[int]) -> list[int]:
        pairs = ([names.index(x), names.index(y)] for x, y in zip(*axes, strict=True) if x in names and y in names)
        return next((pair for pair in pairs if pair != excluded), [])

    for polygon in POLYGON_NAMES:
        if set(polygon) <= set(names):
            return Columns(names, "polygon", [names.index(name) for name in polygon], order_index)
    if "x3" in names or {"x0", "x1", "x2"} <= set(names):
        return None
    minimum, center, size = (find_pair(axes, []) for axes in (MINIMUM_NAMES, CENTER_NAMES, SIZE_NAMES))
    if minimum and (maximum := find_pair(MAXIMUM_NAMES, minimum)):
        return Columns(names, "corners", minimum + maximum, order_index)
    used_names = {names[index] for index in minimum}
    if any(name in names and name not in used_names for axis in MAXIMUM_NAMES for name in axis):
        return None  # With half of a corner missing, `width` and `height` may be those of the image.
    if size and (minimum or center):
        return Columns(names, "size" if minimum else "center", (minimum or center) + size, order_index)
    return None
