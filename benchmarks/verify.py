"""The regression gate."""

import logging
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from siamedge.benchmarks.regression.baseline import check_against_baseline, check_against_network, create_baseline
from siamedge.benchmarks.regression.original import verify_against_original
from siamedge.benchmarks.regression.result import VerificationResult, merge_verifications
from siamedge.benchmarks.regression.segment_files import BaselineFile, ReferenceFile, read_segment_file
from siamedge.benchmarks.regression.variant_checks import (
    count_steps,
    create_parallel_selector,
    select_unseen,
    track_reference,
    verify_variant,
)
from siamedge.data.datasets import Data, list_data_paths, read_sequences
from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation import cost, gate, variants
from siamedge.evaluation.acceptance import AcceptanceRule, create_rule
from siamedge.evaluation.comparison import PASSES_PER_STEP, Tracks
from siamedge.runtime import defaults
from siamedge.runtime.bundle.manifest import VariantKey
from siamedge.runtime.bundle.reader import Bundle, open_bundle
from siamedge.runtime.errors import InputError
from siamedge.runtime.files import write_text
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.io.overwrite import check_outputs
from siamedge.runtime.options import RunOptions

log = logging.getLogger("siamedge")

NO_VARIANT = gate.CheckResult(
    verdict="undecided",
    reason="the bundle has no calibrated variant that runs here; calibrate it, or set precision to fp32 to check that",
)
AnyPath = str | Path


def verify(
    bundle: Bundle | AnyPath,
    data: Data,
    options: RunOptions | None = None,
    *,
    box: Iterable[float] | None = None,
    max_drop: float | None = None,
    max_minutes: float = defaults.VERIFY_MINUTES,
    record: AnyPath | None = None,
    reference: AnyPath | None = None,
    baseline: AnyPath | None = None,
    save_baseline: AnyPath | None = None,
    against: Bundle | AnyPath | None = None,
    max_slowdown: float = defaults.MAX_SLOWDOWN,
    original_results: AnyPath | None = None,
) -> VerificationResult:
    """Check the FP32 tracker against a static box, and variants on their real engines against the FP32 tracker.

    Args:
        bundle: The bundle to verify.
        data: Sequences that it was not calibrated on.
        options: Select one variant by its precision. By default every calibrated variant is checked.
        box: The first box, when `data` is one video.
        max_drop: The maximum paired AUC drop. By default the bundle's budget, or twice that if adaptive.
        max_minutes: The nominal time that sets the number of segments.
        record: The file to save the FP32 segments to.
        reference: A file of FP32 segments that `record` saved.
        baseline: A file to also gate accuracy and speed against.
        save_baseline: The file to save a baseline to, if the verdict is a pass.
        against: Another bundle to also gate accuracy and speed against.
        max_slowdown: The fraction by which an update may be slower than those.
        original_results: A directory of the box files that the original tracker wrote for `data`. With it, the only
            check is that the FP32 tracker reproduces their steps.

    Returns:
        The result of the variant with the worst verdict, with the rest in `other_variants`.

    Raises:
        InputError: An argument is invalid, an output would replace an input, or a saved file does not fit.
    """
    bundle, options = open_bundle(bundle), options or RunOptions()
    other_bundle = open_bundle(against) if against else None
    if max_drop is None:
        max_drop = bundle.manifest.max_drop * (gate.ADAPTIVE_FACTOR if options.adaptive else 1)
    gate.check_budget(max_drop, max_minutes)
    if record and reference:
        raise InputError("`record` writes the file that `reference` reads. Give only one of them.")
    if not max_slowdown >= 0:
        raise InputError(f"`max_slowdown` is {max_slowdown}. Give a fraction, such as 0.1.")
    if original_results:
        variant_arguments = {
            "`record`": record,
            "`reference`": reference,
            "`baseline`": baseline,
            "`save_baseline`": save_baseline,
            "`against`": against,
            "adaptive=True": options.adaptive,
            f"precision={options.precision}": options.precision not in ("auto", "fp32"),
        }
        if conflict := next((name for name, value in variant_arguments.items() if value), None):
            raise InputError(f"`original_results` checks only the FP32 tracker. Verify with {conflict} in another run.")
        return verify_against_original(bundle, read_sequences(data, box), Path(original_results), options, max_minutes)
    sequences = read_sequences(data, box)
    inputs = [bundle.path, other_bundle.path if other_bundle else None, reference, baseline]
    check_outputs([record, save_baseline], [*inputs, *list_data_paths(data, sequences)])
    return _Verifier(
        bundle,
        options,
        sequences,
        max_drop,
        max_minutes,
        max_slowdown,
        recorded_tracks=_read_reference(Path(reference), bundle, sequences) if reference else None,
        baseline=_read_baseline(Path(baseline), sequences) if baseline else None,
        other_bundle=other_bundle,
        reference_output=Path(record) if record else None,
        baseline_output=Path(save_baseline) if save_baseline else None,
    ).verify_variants()


def assert_no_regression(
    bundle: Bundle | AnyPath, data: Data, options: RunOptions | None = None, **verify_options: Any
) -> VerificationResult:
    """Call `verify` with the same arguments and return its result. Raises AssertionError unless it is a pass."""
    __tracebackhide__ = True
    verification = verify(bundle, data, options, **verify_options)
    if verification.verdict != "pass":
        raise AssertionError(verification.format_summary())
    return verification


@dataclass(frozen=True)
class _LoadedBaseline:
    path: Path
    content: BaselineFile
    tracks: Tracks


def _read_baseline(path: Path, sequences: list[TrackingSequence]) -> _LoadedBaseline:
    content = read_segment_file(path, BaselineFile)
    return _LoadedBaseline(path, content, content.get_tracks(sequences, path))


def _read_reference(path: Path, bundle: Bundle, sequences: list[TrackingSequence]) -> Tracks:
    content = read_segment_file(path, ReferenceFile)
    if content.tracker != bundle.hash_tracker():
        raise InputError(f"{path} was recorded from another export. Record it again from this bundle.")
    return content.get_tracks(sequences, path)


@dataclass(frozen=True)
class _Verifier:
    """The validated arguments of `verify`. Only the first variant is compared with a baseline or another bundle."""

    bundle: Bundle
    options: RunOptions
    sequences: list[TrackingSequence]
    max_drop: float
    max_minutes: float
    max_slowdown: float
    recorded_tracks: Tracks | None
    baseline: _LoadedBaseline | None
    other_bundle: Bundle | None
    reference_output: Path | None
    baseline_output: Path | None

    def verify_variants(self) -> VerificationResult:
        variant_keys = variants.list_variants_to_verify(self.bundle, self.options)
        if baseline := self.baseline:
            variant_keys.sort(key=lambda key: str(key) != baseline.content.variant.removesuffix(" adaptive"))
        concurrent = not (self.baseline or self.baseline_output or self.other_bundle)  # These time one tracker.
        create_selector = create_parallel_selector if concurrent else variants.create_selector
        first_selector, *selectors = (create_selector(self.bundle, self.options, key) for key in variant_keys)
        unseen, is_recorded = select_unseen(self.bundle, self.sequences), self.recorded_tracks is not None
        with closing(first_selector.load_best_network(concurrent=concurrent)) as network:
            assert network.engine
            self._check_baseline_hardware(network.engine.hardware)
            counterpart = None
            if self.other_bundle:
                counterpart = variants.choose_counterpart(self.other_bundle, self.options, variant_keys[0])
            rule = self._create_rule(network, variant_keys, unseen)
            self._save_reference(rule.tracks, network.engine.hardware)
            first = verify_variant(first_selector, network, rule, self.max_drop, is_recorded=is_recorded)
            results = [first.add_checks(self._run_extra_checks(network, rule, counterpart))]
            for selector in selectors:
                with closing(selector.load_best_network(concurrent=concurrent)) as other:
                    results.append(verify_variant(selector, other, rule, self.max_drop, is_recorded=is_recorded))
            result = merge_verifications(results)
            self._save_baseline(network, rule.tracks, result)
        left_out = [sequence.name for sequence in self.sequences if unseen and sequence not in unseen]
        return result.model_copy(update={"left_out": left_out})

    def _check_baseline_hardware(self, hardware: str) -> None:
        if self.baseline and (saved_hardware := self.baseline.content.hardware) != hardware:
            raise InputError(
                f"{self.baseline.path} was saved on {saved_hardware}, and this is {hardware}. Save one here."
            )

    def _create_rule(
        self, network: LoadedNetwork, variant_keys: list[VariantKey], unseen: list[TrackingSequence]
    ) -> AcceptanceRule:
        """Return the rule of the recorded tracks, or else of as many new FP32 segments as `max_minutes` allows."""
        if self.recorded_tracks:
            unseen_tracks = {sequence: items for sequence, items in self.recorded_tracks.items() if sequence in unseen}
            return create_rule(self.bundle, network, unseen_tracks or self.recorded_tracks)
        frame_seconds = [cost.estimate_frame_seconds(self.bundle, key.precision) for key in variant_keys]
        extra_passes = bool(self.baseline) + bool(self.baseline_output) + 2 * bool(self.other_bundle)
        step_seconds = PASSES_PER_STEP * sum(frame_seconds) + extra_passes * frame_seconds[0]
        step_count = count_steps(self.bundle, self.max_minutes, step_seconds)
        return track_reference(self.bundle, self.options, unseen or self.sequences, step_count)

    def _run_extra_checks(
        self, network: LoadedNetwork, rule: AcceptanceRule, counterpart: VariantSelector | None
    ) -> dict[str, gate.CheckResult]:
        """Check against the baseline and the other bundle, and that FP32 is verified alone only on request."""
        checks: dict[str, gate.CheckResult] = {}
        limits = (self.max_drop, self.max_slowdown)
        if self.baseline:
            checks |= check_against_baseline(network, self.baseline.content, self.baseline.tracks, *limits)
        if counterpart:
            with closing(counterpart.load_best_network()) as other:
                checks |= check_against_network(network, other, rule.tracks, rule.videos, *limits)
        uses_files = any((self.reference_output, self.recorded_tracks, self.baseline, self.baseline_output))
        is_fp32_requested = self.options.precision == "fp32" or self.options.adaptive or uses_files or counterpart
        assert network.variant_key
        if network.variant_key.precision == "fp32" and not network.variant_key.compressed and not is_fp32_requested:
            checks["calibrated variants"] = NO_VARIANT
        return checks

    def _save_reference(self, tracks: Tracks, hardware: str) -> None:
        if self.reference_output:
            metadata = {"tracker": self.bundle.hash_tracker(), "hardware": hardware}
            content = ReferenceFile.model_validate(ReferenceFile.create_fields(self.sequences, tracks) | metadata)
            write_text(self.reference_output, content.model_dump_json())

    def _save_baseline(self, network: LoadedNetwork, tracks: Tracks, result: VerificationResult) -> None:
        if self.baseline_output and result.verdict != "pass":
            log.warning("%s is not saved, since the verdict is %s.", self.baseline_output, result.verdict)
        elif self.baseline_output:
            write_text(self.baseline_output, create_baseline(network, self.sequences, tracks).model_dump_json())
