"""OTB2013 and OTB2015."""

import json
import re
from functools import cache
from importlib import resources

from siamedge.data.formats.base import AnnotatedMedia, DatasetLocation
from siamedge.data.formats.directory import DirectoryFormat
from siamedge.data.sequence import Media, TrackingSequence

# The first and last annotated frame, counted from 1, of the OTB sequences that have more frames than boxes.
OTB_RANGES = {"david": (300, 770), "football1": (1, 74), "freeman3": (1, 460), "freeman4": (1, 283), "diving": (1, 215)}


@cache
def _load_sequence_names() -> dict[str, list[str]]:
    """Return the lowercase names of the videos that the OTB2015 authors list for each attribute."""
    text = resources.files("siamedge.data.formats").joinpath("otb_attributes.json").read_text(encoding="utf-8")
    return {attribute: names.lower().split() for attribute, names in json.loads(text).items()}


class OtbFormat(DirectoryFormat):
    """Matches box files named groundtruth_rect."""

    pixel_origin = 1

    def matches_target(self, location: DatasetLocation, target: AnnotatedMedia) -> bool:
        return target.box_file.name.lower().startswith("groundtruth_rect")

    def select_annotated_frames(self, target: AnnotatedMedia) -> Media:
        media, frame_range = target.media, OTB_RANGES.get(target.name.lower())
        if frame_range and isinstance(media, tuple) and len(media) > len(target.regions):
            return media[frame_range[0] - 1 : frame_range[1]]
        return media

    def read_attributes(self, target: AnnotatedMedia) -> tuple[str, ...]:
        video = re.sub(r"[-_.]\d$", "", target.name.lower())
        return tuple(attribute for attribute, videos in _load_sequence_names().items() if video in videos)

    def count_omitted_frames(self, sequence: TrackingSequence) -> int:
        """pytracking starts Tiger1 at its sixth frame, and got10k at its first."""
        return 5 if sequence.name.lower() == "tiger1" else 0

    def list_result_names(self, sequence: TrackingSequence) -> list[str]:
        """A video's numbered target is Jogging.1 in got10k, Jogging-1 in pysot and Jogging_1 in pytracking."""
        number = re.search(r"\.(\d+)$", sequence.annotation_file.stem) if sequence.annotation_file else None
        if not number:
            return [sequence.name]
        video = sequence.name.removesuffix(number[0])
        return [sequence.name, f"{video}-{number[1]}", f"{video}_{number[1]}"]
