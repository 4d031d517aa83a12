"""Pascal VOC's XML annotations, which ImageNet DET and VID also use."""

import os
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from xml.etree import ElementTree

from siamedge.data.boxfile import read_text
from siamedge.runtime.errors import InputError, summarize_error
from siamedge.runtime.io.layout import IMAGE_SUFFIXES
from siamedge.runtime.progress import create_progress_bar
from siamedge.training.sources.table import Annotation, TargetTable

IMAGENET_TASKS = ("DET", "VID")
# For the annotations and the images: VOC's layout, a common variation, and LabelImg's.
VOC_LAYOUTS = (("Annotations", "JPEGImages"), ("annotations", "images"), ("train", "train"), (".", "."))


def read_voc(path: Path) -> list[TargetTable]:
    """Return the tables of the training splits in the directory `path`. Empty if it has no such annotations.

    Raises:
        InputError: If an annotation file is invalid, or an image is missing.
    """
    if imagenet_directories := _find_imagenet_directories(path.absolute()):
        return [
            _read_table(annotations, images, _list_xml_files(annotations), pixel_origin=0)
            for annotations, images in imagenet_directories
        ]
    for annotations, images in ((path / first, path / second) for first, second in VOC_LAYOUTS):
        if images.is_dir() and any(map(_is_voc_file, annotations.glob("[!.]*.xml"))):
            files = _read_training_split(path, annotations) or _list_xml_files(annotations)
            return [_read_table(annotations, images, files, pixel_origin=1)]
    return []


def _find_imagenet_directories(path: Path) -> list[tuple[Path, Path]]:
    """Return the annotation and image directories for ILSVRC's root, or for a directory in its Annotations or Data."""
    for root in (path, *path.parents):
        parts = path.relative_to(root).parts
        if parts and parts[0] not in ("Annotations", "Data"):
            continue
        subpaths = [Path(task, *parts[2:] or ["train"]) for task in IMAGENET_TASKS if parts[1:2] in ((), (task,))]
        pairs = [(root / "Annotations" / subpath, root / "Data" / subpath) for subpath in subpaths]
        if pairs := [pair for pair in pairs if pair[0].is_dir()]:
            return pairs
    return []


def _is_voc_file(file: Path) -> bool:
    """CVAT's XML export has the root element `annotations`, and is a sequence's ground truth."""
    with file.open("rb") as stream:
        try:
            return next(ElementTree.iterparse(stream, ("start",)))[1].tag == "annotation"
        except (ElementTree.ParseError, ValueError):
            return False


def _list_xml_files(directory: Path) -> list[Path]:
    """Unlike `Path.rglob`, follow the symbolic links with which pysot's instructions arrange these datasets."""
    return [
        Path(parent, name)
        for parent, _, names in sorted(os.walk(directory, followlinks=True))
        for name in sorted(names)
        if name.endswith(".xml") and not name.startswith(".")
    ]


def _read_training_split(root: Path, annotation_directory: Path) -> list[Path]:
    for name in ("train.txt", "trainval.txt"):
        if (file := root / "ImageSets" / "Main" / name).is_file():
            names = filter(None, map(str.strip, read_text(file).splitlines()))
            return [annotation_directory / f"{name}.xml" for name in names]
    return []


def _read_table(annotation_directory: Path, image_directory: Path, files: list[Path], pixel_origin: int) -> TargetTable:
    def read_targets() -> Iterator[list[Annotation]]:
        progress = create_progress_bar(files, f"Reading {annotation_directory}", unit="file")
        for directory, directory_files in groupby(progress, lambda file: file.parent):
            subpath = directory.relative_to(annotation_directory)
            images = {
                image.stem: image.name
                for image in (image_directory / subpath).glob("*")
                if image.suffix.lower() in IMAGE_SUFFIXES
            }
            tracks: dict[str, list[Annotation]] = {}
            for file in directory_files:
                image = str(subpath / images.get(file.stem, f"{file.stem}.jpg"))
                for track_id, annotation in _read_objects(file, image, pixel_origin):
                    if track_id is None:
                        yield [annotation]
                    else:
                        tracks.setdefault(track_id, []).append(annotation)
            yield from tracks.values()

    return TargetTable(str(annotation_directory), image_directory, read_targets())


def _read_objects(file: Path, image: str, pixel_origin: int) -> Iterator[tuple[str | None, Annotation]]:
    """Yield the track ID, which only VID has, and the annotation of each object that is not marked as difficult."""
    try:
        root = ElementTree.parse(file).getroot()
        width, height = (float(root.findtext(f"size/{name}") or 0) for name in ("width", "height"))
        for item in root.iterfind("object"):
            if item.findtext("difficult", "").strip() == "1":
                continue
            x0, y0, x1, y1 = (float(item.findtext(f"bndbox/{name}", "")) for name in ("xmin", "ymin", "xmax", "ymax"))
            box = (x0 - pixel_origin, y0 - pixel_origin, x1 - x0 + 1, y1 - y0 + 1)  # Both corners are inclusive.
            track_id = item.findtext("trackid") if file.stem.isdecimal() else None
            yield track_id, Annotation(image, box, 0 if track_id is None else int(file.stem), (width, height))
    except (ElementTree.ParseError, ValueError, OSError) as error:
        raise InputError(
            f"Cannot read the VOC annotation {file}: {summarize_error(error)}. "
            "Each object needs a bndbox with xmin, ymin, xmax and ymax."
        ) from error
