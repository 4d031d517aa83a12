"""The whole pipeline, on built-in weights and generated video."""

import logging
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from importlib import resources
from pathlib import Path

import cv2
import numpy as np

from siamedge.benchmarks.bench import BenchmarkResult
from siamedge.data.datasets import read_sequences
from siamedge.data.sequence import TrackingSequence
from siamedge.data.synthetic import SyntheticSequence
from siamedge.evaluation.comparison import measure_step_agreement
from siamedge.evaluation.segments import sample_segments, track_segments
from siamedge.evaluation.variants import REFERENCE_VARIANT
from siamedge.models.base import TrackerModel
from siamedge.models.engine import create_torch_network
from siamedge.models.registry import load_model
from siamedge.pipeline.compile import CompileResult, compile_bundle
from siamedge.runtime import defaults
from siamedge.runtime.boxes import format_box
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.bundle.settings import FrozenModel
from siamedge.runtime.errors import InputError
from siamedge.runtime.files import write_atomically, write_text
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.io.playback import track
from siamedge.runtime.options import RunOptions

log = logging.getLogger("siamedge")

AGREEMENT_STEPS = 20
# With the paper's three scales of 255 pixels, the FP32 reference alone takes minutes on a small CPU.
DEMO_SETTINGS = {"scale_count": 1, "search_px": 191}


class DemoVariantResult(FrozenModel):
    """One variant's latency and accuracy, relative to PyTorch."""

    variant: str
    update_ms: float
    speed_up: float
    agreement: float
    """Mean IoU with PyTorch's box."""


class DemoResult(FrozenModel):
    """The variants, the path of the annotated video, and the result of compilation."""

    rows: list[DemoVariantResult]
    video: str
    compilation: CompileResult


def write_synthetic_sequences(directory: Path, seeds: Iterable[int], frame_count: int = 60) -> None:
    """Write one subdirectory of `directory` for each of `seeds`, with a generated video and its ground truth."""
    for seed in seeds:
        scene = SyntheticSequence(frame_count, seed=seed)
        with write_atomically(directory / f"scene{seed}" / "video.mp4") as path:
            writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 30, scene.render_frame(0).shape[1::-1])
            for frame in scene:
                writer.write(frame)
            writer.release()
        write_text(
            directory / f"scene{seed}" / "groundtruth.txt", "".join(f"{format_box(box)}\n" for box in scene.boxes)
        )


def run_demo(output: str | Path = defaults.DEMO_DIRECTORY, cache_dir: str | Path | None = None) -> DemoResult:
    """Compile the built-in dual-attention SiamFC on generated video, and track a clip with it.

    Args:
        output: The directory for the sequences, bundle, report and tracked video.
        cache_dir: The engine cache directory.

    Returns:
        The latency and accuracy of each variant, and the paths of the outputs.

    Raises:
        InputError: `output` exists and is neither empty nor from an earlier demo.
    """
    directory = Path(output)
    if (
        directory.exists()
        and not (directory / "calibration" / "scene1").is_dir()
        and (directory.is_file() or any(directory.iterdir()))
    ):
        raise InputError(f"{directory} exists and is not from an earlier demo. Choose another `output`.")
    write_synthetic_sequences(directory / "calibration", range(1, 6))
    write_synthetic_sequences(directory / "verification", range(6, 10))
    with resources.as_file(resources.files("siamedge.pipeline") / "weights" / "siamfc_attention.pth") as weights:
        model = load_model(weights, settings=DEMO_SETTINGS)
    compilation = compile_bundle(
        model,
        directory / "calibration",
        directory / "siamfc.bundle",
        verify_data=directory / "verification",
        max_minutes=0.25,
        adaptive=False,
        compress=True,
        report=directory / "report.html",
        cache_dir=cache_dir,
    )

    bundle, options = Bundle(compilation.bundle), RunOptions(cache_dir=cache_dir)
    clip = read_sequences(directory / "verification")[0]
    log.info("Tracking a clip, and comparing with PyTorch")
    video = directory / "tracked.mp4"
    track(bundle, clip.open_source().name, [clip.boxes[0]], options, output=directory / "boxes.txt", video=video)
    rows = _compare_variants(bundle, options, model, clip, compilation.benchmark)
    return DemoResult(rows=rows, video=str(video), compilation=compilation)


def _compare_variants(
    bundle: Bundle, options: RunOptions, model: TrackerModel, clip: TrackingSequence, benchmark: BenchmarkResult
) -> list[DemoVariantResult]:
    reference = track_segments(create_torch_network(model), clip, sample_segments(clip, 1, AGREEMENT_STEPS))
    update_ms = {row.variant: row.update.mean for row in benchmark.rows}
    rows = [DemoVariantResult(variant="pytorch", update_ms=update_ms["pytorch"], speed_up=1, agreement=1)]
    for variant_key in VariantSelector(
        bundle, replace(options, backend=REFERENCE_VARIANT.backend)
    ).list_available_variants():
        if ms := update_ms.get(str(variant_key)):
            with closing(VariantSelector(bundle, options.with_variant(variant_key)).load_best_network()) as network:
                agreement = np.mean([step.agreement for step in measure_step_agreement(network, clip, reference)])
            rows.append(
                DemoVariantResult(
                    variant=str(variant_key),
                    update_ms=ms,
                    speed_up=update_ms["pytorch"] / ms,
                    agreement=float(agreement),
                )
            )
    return rows
