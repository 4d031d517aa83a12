"""The outcome of `verify`, and its JUnit form."""

import re
from xml.etree import ElementTree

from siamedge.benchmarks.regression.replay import SequenceReplay
from siamedge.evaluation.comparison import PairedComparison
from siamedge.evaluation.gate import CheckResult, combine_checks, get_worst_verdict
from siamedge.runtime.bundle.manifest import VariantKey, Verdict
from siamedge.runtime.bundle.settings import FrozenModel

EXIT_CODES = {"pass": 0, "regression": 1, "undecided": 3}
VERDICT_LABELS = {"pass": "pass", "regression": "regression", "undecided": "too little data to tell"}
INVALID_XML_CHARACTERS = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class VerificationResult(FrozenModel):
    """The checks of one variant, and their worst verdict."""

    verdict: Verdict
    variant: str
    choice: VariantKey
    adaptive: bool
    hardware: str
    max_drop: float
    checks: dict[str, CheckResult]
    comparison: PairedComparison
    left_out: list[str]
    """The sequences that were excluded because the bundle was calibrated on them."""
    cache_error: str | None = None
    """Why a regression could not be stored, in which case `auto` on this device does not know of it."""
    other_variants: list["VerificationResult"] = []  # noqa: RUF012 (pydantic copies defaults)
    """The other variants that were checked. None of them has a worse verdict."""
    replays: list[SequenceReplay] = []  # noqa: RUF012
    """With `original_results`, the steps of each sequence that differ from the original's."""

    def add_checks(self, checks: dict[str, CheckResult]) -> "VerificationResult":
        """Return a copy with `checks` added, and with the verdict of the worst check."""
        checks = self.checks | checks
        return self.model_copy(update={"checks": checks, "verdict": combine_checks(checks.values())})

    def format_summary(self) -> str:
        """Return the verdict and checks of each variant as text."""
        lines = [self._format_headline()]
        lines += [f"  {name}: {VERDICT_LABELS[check.verdict]}; {check.reason}" for name, check in self.checks.items()]
        if self.cache_error:
            lines.append(f"  not stored: {self.cache_error}")
        return "\n".join([*lines, *(other.format_summary() for other in self.other_variants)])

    def format_junit(self) -> str:
        """Return JUnit XML with a test case for each check. An undecided check is an error, so that CI reports it."""
        suite, rows = ElementTree.Element("testsuite", name="siamedge verify"), []
        for result in (self, *self.other_variants):
            checks = dict(result.checks)
            if result.cache_error:
                checks["storing the verdict"] = CheckResult(verdict="undecided", reason=result.cache_error)
            for name, check in checks.items():
                case = ElementTree.SubElement(suite, "testcase", classname=result.variant, name=name)
                if check.verdict != "pass":
                    tag = "failure" if check.verdict == "regression" else "error"
                    ElementTree.SubElement(case, tag, message=check.reason)
                ElementTree.SubElement(case, "system-out").text = check.reason
            rows.append(result._format_headline())
            rows += [
                f"{row.name}: agreement {row.agreement:.3f}, drop {row.drop}, AUC {row.auc}"
                for row in result.comparison.sequences
            ]
        for attribute, path in (("tests", "testcase"), ("failures", "*/failure"), ("errors", "*/error")):
            suite.set(attribute, str(len(suite.findall(path))))
        ElementTree.SubElement(suite, "system-out").text = "\n".join(rows)
        text = ElementTree.tostring(suite, encoding="unicode", xml_declaration=False)
        return INVALID_XML_CHARACTERS.sub("\ufffd", text) + "\n"

    def _format_headline(self) -> str:
        auc = "" if self.comparison.auc is None else f" (AUC {self.comparison.auc:.3f})"
        return f"{self.variant}: {VERDICT_LABELS[self.verdict]}{auc}"


def merge_verifications(verifications: list[VerificationResult]) -> VerificationResult:
    """Return the first of `verifications` that has the worst verdict, with the rest as its `other_variants`."""
    verdict = get_worst_verdict([result.verdict for result in verifications])
    first = next(result for result in verifications if result.verdict == verdict)
    return first.model_copy(update={"other_variants": [result for result in verifications if result is not first]})
