"""A tracker's output for one sequence."""

from siamedge.data.sequence import TrackingSequence
from siamedge.runtime.bundle.settings import FrozenModel

# The one-number rows of VOT's result files.
SKIPPED, INITIALIZED, FAILED = [0.0], [1.0], [2.0]


class AnchorRun(FrozenModel):
    """One run of VOT's anchor protocol, in tracking order.

    Attributes:
        frame_index: The anchor's frame.
        rows: `INITIALIZED`, then the box in each later frame, or in each earlier one for a backward run.
        overlaps: The IoU of each row with the ground truth. It is 0 where either has no region.
    """

    frame_index: int
    rows: list[list[float]]
    overlaps: list[float]


class Trajectory(FrozenModel):
    """The per-frame results of the tracking protocols.

    Attributes:
        boxes: The 0-based x, y, w, h of the one-pass protocol. Empty if only a VOT protocol was run.
        seconds: The tracking time of each frame in the one-pass protocol.
        resets: A box, `SKIPPED`, `INITIALIZED` or `FAILED` for each frame. Empty if the reset protocol was not run.
        reset_overlaps: The IoU of each row of `resets` with the ground truth, or None where either has no box.
        anchor_runs: Empty if the anchor protocol was not run.
        repetitions: The further runs of a stochastic tracker, which the scores average over.
    """

    boxes: list[list[float]]
    seconds: list[float]
    resets: list[list[float]]
    reset_overlaps: list[float | None]
    anchor_runs: tuple[AnchorRun, ...] = ()
    repetitions: tuple["Trajectory", ...] = ()


TrackedSequence = tuple[TrackingSequence, Trajectory]
