"""Temple Color 128."""

from pathlib import Path

from siamedge.data.boxfile import read_text
from siamedge.data.formats.base import AnnotatedMedia, DatasetLocation
from siamedge.data.formats.directory import DirectoryFormat
from siamedge.data.sequence import Media, TrackingSequence
from siamedge.runtime.errors import InputError
from siamedge.runtime.io.images import parse_frame_numbers


class Tc128Format(DirectoryFormat):
    """Matches NAME_gt.txt beside NAME_frames.txt, which has the numbers of the first and last annotated image."""

    pixel_origin = 1

    def matches_target(self, location: DatasetLocation, target: AnnotatedMedia) -> bool:
        return target.box_file.stem.lower().endswith("_gt") and _find_range_file(target) is not None

    def select_annotated_frames(self, target: AnnotatedMedia) -> Media:
        if isinstance(target.media, Path) or not (range_file := _find_range_file(target)):
            return target.media
        cells = read_text(range_file).replace(",", " ").split()
        if len(cells) != 2 or not all(cell.isdecimal() for cell in cells):
            raise InputError(f"{range_file} is not a frame range. It needs the first and the last frame's number.")
        first, last = map(int, cells)
        return tuple(image for image in target.media if first <= parse_frame_numbers(image.stem)[-1] <= last)

    def list_result_names(self, sequence: TrackingSequence) -> list[str]:
        """The second name is pytracking's."""
        return [sequence.name, f"tpl_{sequence.name}"]


def _find_range_file(target: AnnotatedMedia) -> Path | None:
    return min(target.box_file.parent.glob("[!.]*_frames.txt"), default=None)
