"""The statistical tests that give a verdict: pass, regression or undecided."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from siamedge.runtime.bundle.manifest import ADAPTIVE_FACTOR as ADAPTIVE_FACTOR
from siamedge.runtime.bundle.manifest import DEFAULT_MAX_DROP as DEFAULT_MAX_DROP
from siamedge.runtime.bundle.manifest import Verdict
from siamedge.runtime.bundle.settings import FrozenModel
from siamedge.runtime.errors import InputError

CONFIDENCE = 0.95
# A dozen sequences cannot bound the drop below max_drop, so a pass needs a bound below this multiple of it.
BOUND_FACTOR = 3
MIN_SEQUENCES = 3
# Distinct frames that a pass needs, with at least MIN_SEQUENCES independent videos and with fewer.
MIN_STEPS, MIN_STEPS_FEW_VIDEOS = 100, 300
# FP32's AUC must exceed a static box's by this much, or by this fraction of the AUC that the static box lacks.
STATIC_MARGIN, STATIC_MARGIN_FRACTION = 0.1, 0.2
# Above these AUCs of a static box and of FP32, the targets move too little to tell the two apart.
STATIONARY_AUC, ON_TARGET_AUC = 0.6, 0.5


class ConfidenceInterval(FrozenModel):
    """A mean over independent videos. `low` and `high` are each a one-sided 95% bound."""

    mean: float
    low: float | None
    high: float | None
    sequences: int

    def __str__(self) -> str:
        return f"{self.mean:+.4f}" + ("" if self.low is None else f" [{self.low:+.4f}, {self.high:+.4f}]")


class CheckResult(FrozenModel):
    """The verdict of one check, with its reason."""

    verdict: Verdict
    reason: str


def check_budget(max_drop: float, max_minutes: float | None) -> None:
    """Raise InputError unless `max_drop` is in (0, 1) and `max_minutes` is None or positive and finite."""
    if not 0 < max_drop < 1:
        raise InputError(f"`max_drop` is {max_drop}. Give an AUC drop between 0 and 1, such as 0.01.")
    if max_minutes is not None and not 0 < max_minutes < math.inf:
        raise InputError(f"`max_minutes` is {max_minutes}. Give a time above 0.")


def get_agreement_floor(max_drop: float) -> float:
    """Return the step agreement below which a variant is a regression, regardless of its AUC."""
    return min(0.95, 1 - 5 * max_drop)


def get_unannotated_floor(max_drop: float) -> float:
    """Return the step agreement that a pass needs without ground truth."""
    return 1 - 2.5 * max_drop


def compute_t_quantile(probability: float, degrees_of_freedom: int) -> float:
    """Return a quantile of Student's t distribution, for `probability` of at least 0.5.

    With t = √ν tan θ, the density is proportional to cos^(ν−1) θ. SciPy is not a dependency on devices.
    """
    angles = np.linspace(0, math.pi / 2, 20_001)
    mass = np.concatenate([[0], np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees_of_freedom - 1))])
    return math.sqrt(degrees_of_freedom) * math.tan(np.interp((2 * probability - 1) * mass[-1], mass, angles))


def compute_interval(drops: Sequence[float]) -> ConfidenceInterval | None:
    """Return the t interval of `drops`, or None if it is empty. Pass one drop for each independent video."""
    if not drops:
        return None
    mean, count = float(np.mean(drops)), len(drops)
    if count < MIN_SEQUENCES:
        return ConfidenceInterval(mean=mean, low=None, high=None, sequences=count)
    margin = compute_t_quantile(CONFIDENCE, count - 1) * float(np.std(drops, ddof=1)) / math.sqrt(count)
    return ConfidenceInterval(mean=mean, low=mean - margin, high=mean + margin, sequences=count)


def check_auc_drop(drop: ConfidenceInterval | None, max_drop: float) -> CheckResult:
    """Return the verdict on the interval `drop` for a budget of `max_drop`."""
    if drop is None or drop.low is None or drop.high is None:
        count = drop.sequences if drop else 0
        return CheckResult(verdict="undecided", reason=f"{count} annotated videos give no interval; {MIN_SEQUENCES} do")
    if drop.low > max_drop:
        return CheckResult(verdict="regression", reason=f"AUC drop {drop} exceeds the budget of {max_drop:g}")
    if drop.mean <= max_drop and drop.high < BOUND_FACTOR * max_drop:
        return CheckResult(verdict="pass", reason=f"AUC drop {drop} is within the budget of {max_drop:g}")
    return CheckResult(
        verdict="undecided", reason=f"AUC drop {drop} is too uncertain for a budget of {max_drop:g}; add sequences"
    )


def check_evidence(frame_count: int, video_count: int) -> CheckResult:
    """Return whether `frame_count` distinct frames in `video_count` independent videos are enough for a pass."""
    reason = (
        f"the segments have {frame_count} distinct frames in {video_count} independent video{'s' * (video_count != 1)}"
    )
    if frame_count >= (MIN_STEPS if video_count >= MIN_SEQUENCES else MIN_STEPS_FEW_VIDEOS):
        return CheckResult(verdict="pass", reason=reason)
    required = f"a pass needs {MIN_STEPS} in {MIN_SEQUENCES} videos, or {MIN_STEPS_FEW_VIDEOS} in fewer"
    return CheckResult(verdict="undecided", reason=f"{reason}; {required}")


def check_tracking(auc: float, static_auc: float) -> CheckResult:
    """Return whether a tracker with `auc` clearly beats a box that never moves, which has `static_auc`."""
    required_auc = static_auc + min(STATIC_MARGIN, STATIC_MARGIN_FRACTION * (1 - static_auc))
    reason = f"AUC is {auc:.3f}, and a box that never moves has {static_auc:.3f}"
    if auc > required_auc:
        return CheckResult(verdict="pass", reason=reason)
    if static_auc > STATIONARY_AUC and auc > ON_TARGET_AUC:
        return CheckResult(verdict="undecided", reason=f"{reason}; add video in which the target moves")
    return CheckResult(verdict="regression", reason=f"{reason}; a tracker that works exceeds {required_auc:.3f}")


def check_acceptance(
    drop: ConfidenceInterval | None, agreement: float, frame_count: int, video_count: int, max_drop: float
) -> CheckResult:
    """Return the verdict on a variant, given `frame_count` distinct frames in `video_count` videos."""
    floor = get_agreement_floor(max_drop)
    if agreement < floor:
        return CheckResult(
            verdict="regression", reason=f"step agreement {agreement:.3f} is under the floor of {floor:g}"
        )
    if (evidence := check_evidence(frame_count, video_count)).verdict != "pass":
        return evidence
    if drop is not None and (drop.high is not None or drop.mean >= BOUND_FACTOR * max_drop):
        return check_auc_drop(drop, max_drop)
    floor = get_unannotated_floor(max_drop)
    relation = "meets" if agreement >= floor else "is under"
    reason = f"step agreement {agreement:.3f} {relation} the {floor:g} that a pass needs"
    reason += f" with fewer than {MIN_SEQUENCES} annotated videos"
    return CheckResult(verdict="pass" if agreement >= floor else "undecided", reason=reason)


def combine_checks(checks: Iterable[CheckResult]) -> Verdict:
    """Return the worst verdict among `checks`."""
    return get_worst_verdict([check.verdict for check in checks])


def get_worst_verdict(verdicts: Sequence[Verdict]) -> Verdict:
    """Return the worst of `verdicts`: regression, then undecided, then pass."""
    return "regression" if "regression" in verdicts else "undecided" if "undecided" in verdicts else "pass"
