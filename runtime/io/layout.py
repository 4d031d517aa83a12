"""Which files of a sequence directory are frames and which are ground truth. Imports neither OpenCV nor PyAV."""

import re
from pathlib import Path

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ts", ".mts", ".wmv", ".flv"}
BOX_SUFFIXES = (".txt", ".csv", ".tsv")
FRAME_DIRECTORIES = ("img", "imgs", "color", "images", "frames")
MAX_DATASET_DEPTH = 4
GROUND_TRUTH_FILE = re.compile(r"ground[-_ ]?truth(_rect)?(\.\d+)?\.(txt|csv|tsv)", re.IGNORECASE)
# Read only where no GROUND_TRUTH_FILE exists.
FALLBACK_BOX_FILE = re.compile(r"(boxes|annotations?|gt|.+_gt)\.(txt|csv|tsv)", re.IGNORECASE)
# Each per-frame flag file, with the value that marks the target as absent.
ABSENCE_FLAGS = {"absence.label": 1, "cover.label": 0, "full_occlusion.txt": 1, "out_of_view.txt": 1}
METADATA_FILES = {
    *ABSENCE_FLAGS,
    "meta_info.ini",
    "sequence",
    "testing_set.txt",
    "training_set.txt",
    "annotations.xml",
    "anchor.value",
}
# The `comment` tag of the videos that `track` writes.
ANNOTATED_VIDEO_TAG = "Annotated by SiamEdge"

_SAMPLE_BYTES = 1 << 16
_BOX_ROW = re.compile(rb"""(?m)^[^\n]*?(?<![\d.])(?:\d[\d.]*[-,;\t "']+){3}\d""")
_TRACKED_BOX = rb"-?\d+\.\d{3}(?:,-?\d+\.\d{3}){3}"
_TRACKED_ROW = re.compile(rb"%s|\d+,\d+,%s,[01]\.\d{3},-1,-1,-1" % (_TRACKED_BOX, _TRACKED_BOX))


def _read_sample(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(_SAMPLE_BYTES)


def is_tracking_output(path: Path) -> bool:
    """Return whether the file `path` has exactly the row format that `track` writes.

    The content decides, so that copies and redirected standard output are recognized too. After its first row, a
    tracker's output has fractional coordinates, which tells it from whole-pixel annotations printed as 12.000.
    """
    sample = _read_sample(path)
    rows = sample.splitlines()[: -1 if len(sample) == _SAMPLE_BYTES else None]
    return all(map(_TRACKED_ROW.fullmatch, rows)) and any(re.search(rb"\.(?!000)", row) for row in rows[1:])


def has_box_annotations(path: Path) -> bool:
    """Return whether `path` is a text file with rows of at least four numbers that `track` did not write."""
    is_text = path.suffix.lower() in BOX_SUFFIXES
    return is_text and bool(_BOX_ROW.search(_read_sample(path))) and not is_tracking_output(path)


def is_annotated_video(path: Path) -> bool:
    """Return whether `track` wrote the video `path`."""
    from siamedge.runtime.io.container import open_container

    if not (container := open_container(str(path.absolute()))):
        return False
    with container:
        return ANNOTATED_VIDEO_TAG in container.metadata.values()
