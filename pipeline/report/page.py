"""The self-contained HTML report on a compiled bundle."""

from itertools import groupby

from siamedge.benchmarks.bench import BenchmarkResult
from siamedge.benchmarks.regression.result import VERDICT_LABELS, VerificationResult
from siamedge.data.sequence import TrackingSequence
from siamedge.pipeline.report import plots
from siamedge.pipeline.report.figures import render_page
from siamedge.runtime.bundle.manifest import Manifest

MAX_FRAME_COUNT = 8


def render_report(
    manifest: Manifest,
    verifications: list[VerificationResult],
    decisive: VerificationResult,
    auto: str,
    benchmark: BenchmarkResult,
    sequences: list[TrackingSequence],
) -> str:
    """Return the report as HTML with embedded images.

    Args:
        manifest: The bundle's manifest.
        verifications: The result of each variant.
        decisive: The result that determines the overall verdict.
        auto: The name of the variant that `auto` selects.
        benchmark: The latencies.
        sequences: The verified sequences, from which the frames with the lowest agreement are read.
    """
    sequences_by_name = {sequence.name: sequence for sequence in sequences}
    frames_per_variant = max(2, MAX_FRAME_COUNT // len(verifications))
    steps = [
        (result.variant, step)
        for result in verifications
        for step in result.comparison.worst_frames[:frames_per_variant]
    ]
    steps = [(variant, step) for variant, step in steps if step.agreement < 0.9999]
    frames = [
        (variant, step, plots.draw_disagreement(frame, step))
        for variant, step in sorted(steps, key=lambda pair: pair[1].agreement)[:MAX_FRAME_COUNT]
        for _, frame in sequences_by_name[step.sequence].read_frames({step.frame})
    ]
    return render_page(
        "report.html",
        manifest=manifest,
        decisive=decisive,
        auto=auto,
        verified={result.variant: result for result in verifications},
        benchmark=benchmark,
        verdict_labels=VERDICT_LABELS,
        trade_off=plots.plot_accuracy_against_latency(verifications, benchmark),
        curves={name: plots.plot_curve(verifications, name) for name in ("success", "precision")},
        sensitivities=[
            (variant, plots.plot_sensitivity(variant)) for variant in manifest.variants if variant.sensitivity
        ],
        compressions={
            target: plots.plot_compression(list(trials))
            for target, trials in groupby(manifest.compression_trials, lambda trial: trial.target)
        },
        frames=frames,
    )
