"""Which of a custom module's tensors pass between the graphs, and how its first frame is handled."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from siamedge.models.adapter.analysis import Step, add_prefixes
from siamedge.models.adapter.snapshot import ValuePath


class FirstFrame(enum.Enum):
    """How to run a module whose first search call may take another path through its code than the later ones."""

    REGULAR = enum.auto()
    """It takes the same path."""
    PRIMED = enum.auto()
    """It fills caches that do not depend on the search crop, so the template graph makes it on a blank crop."""
    SELECTED = enum.auto()
    """The search graph computes both paths, and selects by one more state tensor, which is 1 on the first frame."""


@dataclass(frozen=True)
class StatePlan:
    """The result of observing a module. Only `mutable_paths` are saved and restored around each call."""

    first_frame: FirstFrame
    mutable_paths: frozenset[ValuePath]
    feature_paths: tuple[ValuePath, ...]
    state_paths: tuple[ValuePath, ...]
    first_step: Step
    """The module before its first search call."""
    steady_step: Step
    """The module before any later search call."""


def list_state_plans(recordings: Sequence[Sequence[Step]]) -> list[StatePlan]:
    """Return the plans that may reproduce the recorded tracks, cheapest first."""
    first, steady = recordings[0][:2]
    mutable_paths = add_prefixes(path for steps in recordings for step in steps for path in step.changed_paths)

    def find_paths(attribute: str, start: int, stop: int | None = None) -> set[ValuePath]:
        return {path for steps in recordings for step in steps[start:stop] for path in getattr(step, attribute)}

    def select_tensors(step: Step, paths: set[ValuePath]) -> tuple[ValuePath, ...]:
        return tuple(path for path in step.values if path in paths and path in mutable_paths)

    def create_plan(first_frame: FirstFrame, features: Iterable[ValuePath], state: Iterable[ValuePath]) -> StatePlan:
        steps = (_restrict_step(step, mutable_paths) for step in (first, steady))
        return StatePlan(first_frame, mutable_paths, tuple(features), tuple(state), *steps)

    read, read_first, read_later = (find_paths("read_paths", *bounds) for bounds in ((1,), (1, 2), (2,)))
    written, written_later = find_paths("changed_paths", 1), find_paths("changed_paths", 2)
    if not first.snapshot.find_signature_changes(steady.snapshot):
        features, state = select_tensors(first, read - written), select_tensors(first, read & written)
        return [create_plan(FirstFrame.REGULAR, features, state)]
    return [
        create_plan(
            FirstFrame.PRIMED,
            select_tensors(steady, read_later - written_later),
            select_tensors(steady, read_later & written_later),
        ),
        create_plan(
            FirstFrame.SELECTED,
            select_tensors(first, read_first | read_later),
            select_tensors(steady, read_later & written),
        ),
    ]


def _restrict_step(step: Step, paths: frozenset[ValuePath]) -> Step:
    """Return `step` without its copies of the weights."""
    return Step(step.snapshot, {path: value for path, value in step.values.items() if path in paths}, {})
