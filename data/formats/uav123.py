"""UAV123, at 30 or 10 FPS."""

from collections.abc import Iterator
from pathlib import Path

from siamedge.data.boxfile import read_attribute_flags
from siamedge.data.formats.base import AnnotatedMedia, DatasetLocation, ScoringConventions
from siamedge.data.formats.directory import DirectoryFormat
from siamedge.data.sequence import SequenceError, TrackingSequence, capture_error
from siamedge.runtime.errors import InputError
from siamedge.runtime.io.images import select_frames
from siamedge.runtime.io.video import list_images, list_visible_entries

# The 1-based start frames, at 30 FPS, of the second and later parts of UAV123's long videos.
UAV123_STARTS = {
    "bird1": (775, 1573),
    "car1": (751, 1627),
    "car6": (487, 1807, 2953, 3925),
    "car8": (1357,),
    "car16": (415,),
    "group1": (1333, 2515, 3925),
    "group2": (907, 1771),
    "group3": (1567, 2827, 4369),
    "person2": (1189,),
    "person4": (1501,),
    "person5": (877,),
    "person7": (1249,),
    "person8": (1075,),
    "person12": (601,),
    "person14": (847, 1813),
    "person17": (1501,),
    "person19": (1243, 2791),
    "truck4": (577,),
    "uav1": (1555, 2473),
}
# The order of the flags in att/NAME.txt.
UAV123_ATTRIBUTES = (
    "Scale variation",
    "Aspect ratio change",
    "Low resolution",
    "Fast motion",
    "Full occlusion",
    "Partial occlusion",
    "Out of view",
    "Background clutter",
    "Illumination variation",
    "Viewpoint change",
    "Camera motion",
    "Similar object",
)


class Uav123Format(DirectoryFormat):
    """Matches a root with anno/ and data_seq/. UAV20L's annotations, which repeat the videos, are skipped."""

    pixel_origin = 1
    # The toolkits give a frame without the target a center error of -1, which is below every threshold.
    scoring = ScoringConventions(counts_absent_frames=True, is_precise_when_absent=True, is_lenient_with_results=True)

    def matches(self, location: DatasetLocation) -> bool:
        return location.target is None and all((location.directory / name).is_dir() for name in ("anno", "data_seq"))

    def read_sequences(self, location: DatasetLocation) -> Iterator[TrackingSequence | SequenceError]:
        if location.target:
            yield self.read_target(location.target)
            return
        root = location.directory
        annotation_root, frame_root = (
            min((root / name).glob("UAV123*"), default=root / name) for name in ("anno", "data_seq")
        )
        frame_stride = 3 if "10fps" in f"{annotation_root.name}{root.name}" else 1
        for file in (file for file in list_visible_entries(annotation_root) if file.suffix == ".txt"):
            yield capture_error(file.stem, self._read_annotation, file, frame_root, frame_stride)

    def _read_annotation(self, file: Path, frame_root: Path, frame_stride: int) -> TrackingSequence:
        video, _, part = file.stem.rpartition("_")
        start_frames = (1, *UAV123_STARTS.get(video, ()))
        is_part = video in UAV123_STARTS and part.isdecimal() and 0 < int(part) <= len(start_frames)
        is_part = is_part and not (frame_root / file.stem).is_dir()
        directory = frame_root / (video if is_part else file.stem)
        images = select_frames(list_images(directory)) if directory.is_dir() else []
        if not images:
            raise InputError(f"{file} has no frames in {directory}. Unpack the whole dataset, or remove that file.")
        start_index = (start_frames[int(part) - 1] - 1) // frame_stride if is_part else 0
        return self.read_target(AnnotatedMedia(file.stem, tuple(images[start_index:]), file))

    def get_frame_limit(self, target: AnnotatedMedia) -> int | None:
        """Many videos continue after their last annotated frame."""
        return len(target.regions) if len(target.regions) > 1 else None

    def read_attributes(self, target: AnnotatedMedia) -> tuple[str, ...]:
        return read_attribute_flags(target.box_file.parent / "att" / target.box_file.name, UAV123_ATTRIBUTES)

    def list_result_names(self, sequence: TrackingSequence) -> list[str]:
        """The second name is pytracking's."""
        return [sequence.name, f"uav_{sequence.name}"]
