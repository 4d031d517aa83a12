"""Still images with COCO's instance annotations."""

import json
import mmap
import re
from pathlib import Path, PurePosixPath
from typing import Any

from siamedge.runtime.errors import InputError, summarize_error
from siamedge.runtime.io.images import format_names
from siamedge.training.sources.table import Annotation, TargetTable

OTHER_TASK_FILE = re.compile(r"\.|captions|person_keypoints|stuff|panoptic|image_info")
# In UTF-8, UTF-16 or UTF-32.
REQUIRED_KEYS = [re.compile("\0{0,3}".join(f'"{key}"').encode()) for key in ("images", "annotations")]


def read_coco(path: Path) -> list[TargetTable]:
    """Return the table of the COCO file `path`, or of the training split in the directory `path`. Empty if neither.

    Raises:
        InputError: If the annotations are invalid or ambiguous, or the images are missing.
    """
    if (file := _find_annotation_file(path)) is None:
        return []
    try:
        content = json.loads(file.read_bytes(), object_hook=_drop_segmentation)
        images = {
            image["id"]: (
                image["file_name"].replace("\\", "/"),
                (float(image.get("width") or 0), float(image.get("height") or 0)),
            )
            for image in content["images"]
        }
        annotations = []
        for item in content["annotations"]:
            if not int(item.get("iscrowd") or 0):
                (name, size), (x, y, w, h) = images[item["image_id"]], map(float, item["bbox"])
                annotations.append(Annotation(name, (x, y, w, h), image_size=size))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{file} is not valid COCO JSON ({type(error).__name__}: {summarize_error(error)}). Each image needs an "
            "id and a file_name, and each annotation the image_id of one of them and a bbox of four numbers."
        ) from error
    root = _find_image_directory(file, annotations[0].file) if annotations else file.parent
    return [TargetTable(str(file), root, ([annotation] for annotation in annotations))]


def _drop_segmentation(item: dict[str, Any]) -> dict[str, Any]:
    """The polygons would take most of the memory."""
    item.pop("segmentation", None)
    return item


def _has_coco_keys(file: Path) -> bool:
    if not (file.is_file() and file.stat().st_size):
        return False
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return all(key.search(content) for key in REQUIRED_KEYS)


def _find_annotation_file(path: Path) -> Path | None:
    if not path.is_dir():
        return path if path.suffix.lower() == ".json" else None
    candidates = sorted(file for name in ("annotations", "train", ".") for file in (path / name).glob("*.json"))
    files = [file for file in candidates if not OTHER_TASK_FILE.match(file.name) and _has_coco_keys(file)]
    files = [file for file in files if "train" in str(file.relative_to(path)).lower()] or files
    if len(files) > 1:
        raise InputError(f"{path} has several COCO files: {format_names(files)}. Give the ones to train on as `data`.")
    return files[0] if files else None


def _find_image_directory(file: Path, image_name: str) -> Path:
    """Return the directory with `image_name`, in the layouts of COCO, CVAT, Roboflow and FiftyOne."""
    split, parent = file.stem.removeprefix("instances_"), file.absolute().parent
    bases = [parent.parent, parent] if parent.name == "annotations" else [parent]
    directories = [base / name for base in bases for name in (split, f"images/{split}", "images", "data", ".")]
    if directory := next((directory for directory in directories if (directory / image_name).is_file()), None):
        return directory
    raise InputError(
        f"{file} lists the image {PurePosixPath(image_name)}, which is not in {directories[0]}, in {directories[2]} "
        "or beside that file. Put the images in one of those directories."
    )
