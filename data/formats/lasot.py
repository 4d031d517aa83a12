"""LaSOT."""

import logging
from pathlib import Path

from siamedge.data.boxfile import read_attribute_flags, read_text
from siamedge.data.formats.base import AnnotatedMedia, DatasetLocation, ScoringConventions
from siamedge.data.formats.directory import DirectoryFormat

log = logging.getLogger("siamedge")

# The toolkit's annotation of this sequence ends before the download's frames do.
FRAME_LIMITS = {"monkey-17": 2260}
# The order of the flags in the toolkit's att/NAME.txt.
LASOT_ATTRIBUTES = (
    "Illumination variation",
    "Partial occlusion",
    "Deformation",
    "Motion blur",
    "Camera motion",
    "Rotation",
    "Background clutter",
    "Viewpoint change",
    "Scale variation",
    "Full occlusion",
    "Fast motion",
    "Out of view",
    "Low resolution",
    "Aspect ratio change",
)


class LasotFormat(DirectoryFormat):
    """Matches LaSOT's absence flag files. In a root with `testing_set.txt`, only one split is read."""

    pixel_origin = 1
    scoring = ScoringConventions(counts_absent_frames=True, is_lenient_with_results=True)

    def matches_target(self, location: DatasetLocation, target: AnnotatedMedia) -> bool:
        return location.has_any_entry("full_occlusion.txt", "out_of_view.txt")

    def select_subdirectories(self, directory: Path) -> list[Path] | None:
        return _list_split(directory / "testing_set.txt")

    def select_training_subdirectories(self, directory: Path) -> list[Path] | None:
        if (listed := _list_split(directory / "training_set.txt")) is not None:
            return listed
        if not (test_file := directory / "testing_set.txt").is_file():
            return None
        test_names = set(read_text(test_file).split())
        box_files = sorted([*directory.glob("*/groundtruth.txt"), *directory.glob("*/*/groundtruth.txt")])
        return [file.parent for file in box_files if file.parent.name not in test_names]

    def get_frame_limit(self, target: AnnotatedMedia) -> int | None:
        return FRAME_LIMITS.get(target.name)

    def read_attributes(self, target: AnnotatedMedia) -> tuple[str, ...]:
        # The root is above the sequence's directory, or above that of its category.
        files = (root / "att" / f"{target.name}.txt" for root in list(target.box_file.parents)[1:3])
        return next((read_attribute_flags(file, LASOT_ATTRIBUTES) for file in files if file.is_file()), ())


def _list_split(split_file: Path) -> list[Path] | None:
    """Return the directories of the sequences in `split_file`, or None if it does not exist."""
    if not split_file.is_file():
        return None
    root, names = split_file.parent, read_text(split_file).split()
    directories = [
        path for name in names for path in {root / name.rpartition("-")[0] / name, root / name} if path.is_dir()
    ]
    if 0 < len(directories) < len(names):
        log.warning("%s lists %d sequences, of which only %d are present.", split_file, len(names), len(directories))
    return directories
