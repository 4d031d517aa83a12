"""The reference and baseline files that `verify` saves and reads."""

import json
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import ValidationError

from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation.comparison import Tracks
from siamedge.evaluation.segments import Segment
from siamedge.runtime.bundle.manifest import FORMAT
from siamedge.runtime.bundle.migrations import migrate_saved_runs
from siamedge.runtime.bundle.settings import FrozenModel
from siamedge.runtime.errors import InputError, summarize_error


class SegmentFile(FrozenModel):
    """Tracked segments, with the fingerprints of the data that they belong to."""

    format: Literal[2] = 2
    hash_scheme: Literal["full", "sampled"] = "full"
    """The scheme of the fingerprints. Files that were migrated from format 1 have sampled ones."""
    data: dict[str, str]
    """The name of every sequence, by its fingerprint."""
    runs: dict[str, list[Segment]]
    """The tracked segments, by fingerprint."""

    @staticmethod
    def create_fields(sequences: list[TrackingSequence], tracks: Tracks) -> dict[str, object]:
        """Return the `data` and `runs` fields. `tracks` may cover a subset of `sequences`, matched by name."""
        fingerprints = {sequence.name: sequence.fingerprint for sequence in sequences}
        return {
            "data": {fingerprint: name for name, fingerprint in fingerprints.items()},
            "runs": {fingerprints[sequence.name]: segments for sequence, segments in tracks.items()},
        }

    def get_tracks(self, sequences: list[TrackingSequence], path: Path) -> dict[TrackingSequence, list[Segment]]:
        """Return the saved segments by sequence. Raises InputError, naming `path`, unless they match `sequences`."""
        is_sampled = self.hash_scheme == "sampled"
        by_fingerprint = {
            sequence.sampled_fingerprint if is_sampled else sequence.fingerprint: sequence for sequence in sequences
        }
        differing = [name for key, name in self.data.items() if key not in by_fingerprint]
        differing += [sequence.name for key, sequence in by_fingerprint.items() if key not in self.data]
        if differing:
            names = ", ".join(list(dict.fromkeys(differing))[:5])
            raise InputError(
                f"{path} was made on other data ({names} changed, missing or new). Use that data, or save it again."
            )
        tracks = {by_fingerprint[key]: segments for key, segments in self.runs.items() if key in by_fingerprint}
        is_valid = [
            len(segment.boxes) == segment.steps > 0 and 0 <= segment.start < len(sequence) - segment.steps
            for sequence, segments in tracks.items()
            for segment in segments
        ]
        if not (is_valid and all(is_valid) and all(tracks.values())):
            raise InputError(f"{path} has been edited: its segments do not fit the data. Save it again.")
        return tracks


class ReferenceFile(SegmentFile):
    """The FP32 tracker's segments, recorded for comparison on another device."""

    kind: Literal["reference"] = "reference"
    tracker: str
    hardware: str


class BaselineFile(SegmentFile):
    """A variant's segments and speed, saved for comparison with a later bundle."""

    kind: Literal["baseline"] = "baseline"
    variant: str
    hardware: str
    update_ms: float
    relative_latency: float
    """The time of an update over that of the fixed workload."""
    workload_repeats: int


SegmentFileType = TypeVar("SegmentFileType", ReferenceFile, BaselineFile)


def read_segment_file(path: Path, file_class: type[SegmentFileType]) -> SegmentFileType:
    """Read and migrate `path`. Raises InputError if it is unreadable, of another kind, or of a newer format."""
    expected_kind = file_class.model_fields["kind"].default
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > FORMAT:
            raise InputError(
                f"{path} has format {content['format']}, and this release reads {FORMAT}. Upgrade SiamEdge."
            )
        if content["kind"] != expected_kind:
            raise InputError(f"{path} is a {content['kind']}, not a {expected_kind}. Check the option.")
        return file_class.model_validate(migrate_saved_runs(content))
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, ValidationError, RecursionError) as error:
        raise InputError(
            f"{path} is not a {expected_kind} that 'siamedge verify' saved ({summarize_error(error)}). Save it again."
        ) from error
