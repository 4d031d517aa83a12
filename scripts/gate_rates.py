"""Measure the gate's verdict rates on harmless variants, on damaged variants, and against a baseline."""

import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import TypeVar
from unittest import mock

import numpy as np
import onnx_ir as ir
import torch
from common import create_parser, print_table

from siamedge.benchmarks.regression.variant_checks import track_reference
from siamedge.benchmarks.verify import verify
from siamedge.data.datasets import read_sequences
from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation import gate, segments
from siamedge.evaluation.acceptance import AcceptanceRule
from siamedge.evaluation.comparison import (
    PairedComparison,
    Tracks,
    compare_to_reference,
    compute_aucs,
    compute_ope_curves,
    make_static_tracks,
)
from siamedge.export.exporter import export
from siamedge.export.graph.builder import GraphBuilder, canonicalize_graph, make_float32_array, make_int64_array
from siamedge.export.passes.convolution import find_constant_convs
from siamedge.export.writer import load_graph
from siamedge.models.registry import load_model
from siamedge.runtime import Bundle, RunOptions
from siamedge.runtime.engines.openvino import get_openvino_core
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.tracking.track import Track

FP32 = RunOptions("openvino", "fp32")
MIN_TRUE_DROP, CLEAR_DROP = 0.03, 0.08
DAMAGE_KINDS = ("bad scale", "corrupted layer", "shifted crop")
FRAME_CACHE = {}
T = TypeVar("T")


class CachedSequence(TrackingSequence):
    """Keeps its decoded frames in memory, since they are read about a hundred times."""

    def read_frames(self, indices: Collection[int] | None = None) -> Iterator[tuple[int, np.ndarray]]:
        frames = FRAME_CACHE.setdefault((self.media, self.frame_stride), {})
        requested = sorted(range(len(self)) if indices is None else indices)
        if missing := {index for index in requested if index not in frames}:
            frames.update(super().read_frames(missing))
        return ((index, frames[index]) for index in requested)


def compare_harmless_variant(network: LoadedNetwork, rule: AcceptanceRule, seed: int) -> PairedComparison:
    """Compare the FP32 tracker with itself, with every start box moved by up to half a pixel."""
    rng = np.random.default_rng(seed)

    def jitter_start_box(segment: segments.Segment) -> segments.Segment:
        return segment.model_copy(
            update={"box": tuple(np.array(segment.box) + np.append(rng.uniform(-0.5, 0.5, 2), (0, 0)))}
        )

    return compare_to_reference(
        network, {sequence: list(map(jitter_start_box, items)) for sequence, items in rule.tracks.items()}, rule.videos
    )


def create_damaged_variant(
    bundle: Bundle, network: LoadedNetwork, kind: str, rng: np.random.Generator
) -> LoadedNetwork:
    entry = bundle.get_fp32_graph_entry("search")
    model = load_graph(bundle, entry)
    convs = find_constant_convs(model)
    conv = convs[0] if kind == "shifted crop" else convs[rng.integers(1, len(convs))]
    builder = GraphBuilder(model, conv.node)
    if kind == "shifted crop":
        pixels = strength = int(rng.integers(3, 8))
        shifted = builder.slice(
            builder.add_node("Pad", conv.input, make_int64_array(0, 0, 0, pixels, 0, 0, 0, 0), mode="edge"),
            3,
            0,
            entry.crop_px,
        )
        conv.node.replace_input_with(0, shifted)
    elif kind == "bad scale":
        step = make_float32_array(strength := rng.uniform(0.5, 4))
        conv.node.replace_input_with(
            0, builder.add_node("Mul", builder.add_node("Round", builder.add_node("Div", conv.input, step)), step)
        )
    else:
        noise = rng.normal(1, strength := rng.uniform(0.2, 0.8), conv.weights.shape)
        conv.node.replace_input_with(1, builder.add_constant(make_float32_array(conv.weights * noise)))
    graph = get_openvino_core().read_model(ir.to_proto(canonicalize_graph(model)).SerializeToString())
    label = f"{kind} of {strength} in {conv.node.name}"
    return replace(network, label=label, search=network.engine.compile(graph, entry, "fp32"))


def memoize_by_label(measure: Callable[[LoadedNetwork], T]) -> Callable[[LoadedNetwork], T]:
    """Memoize `measure` by the network's label, since the same shifted crop is drawn repeatedly."""
    results: dict[str, T] = {}

    def get_result(network: LoadedNetwork) -> T:
        if network.label not in results:
            results[network.label] = measure(network)
        return results[network.label]

    return get_result


def measure_auc(network: LoadedNetwork, planned: Tracks) -> float:
    return float(
        np.mean(
            [
                compute_ope_curves(sequence, segments.track_segments(network, sequence, items)).auc
                for sequence, items in planned.items()
            ]
        )
    )


def sample_other_segments(tracks: Tracks, first: int, count: int) -> Tracks:
    """Return segments that the gate does not use, to estimate the true drop on."""
    planned = {}
    for sequence, used_segments in tracks.items():
        later = sequence.slice_frames(first, len(sequence))
        planned[later] = [
            segment
            for segment in segments.sample_segments(later, count)
            if segment.start not in {other.start for other in used_segments}
        ]
    return {sequence: items for sequence, items in planned.items() if items}


def generate_damaged_variants(
    bundle: Bundle, network: LoadedNetwork, tracks: Tracks
) -> Iterator[tuple[LoadedNetwork, float]]:
    """Yield damaged variants with their true AUC drops.

    Screening many candidates on few segments has selection bias, so a drop near the threshold is measured again on
    more segments, and the second value is used.
    """
    rng, screening, confirming = (
        np.random.default_rng(0),
        sample_other_segments(tracks, 5, 6),
        sample_other_segments(tracks, 3, 16),
    )
    screen, confirm = (memoize_by_label(partial(measure_auc, planned=planned)) for planned in (screening, confirming))
    for kind in cycle(DAMAGE_KINDS):
        drop = 0.0
        while drop < MIN_TRUE_DROP:
            variant = create_damaged_variant(bundle, network, kind, rng)
            drop = screen(network) - screen(variant)
            if MIN_TRUE_DROP <= drop < CLEAR_DROP:
                first, drop = drop, confirm(network) - confirm(variant)
                print(f"{kind}: {first:.3f} on screening, {drop:.3f} measured again", flush=True)
        yield variant, drop


def count_verdicts(
    rule: AcceptanceRule, comparisons: list[PairedComparison], sequence_count: int | None = None
) -> list[str]:
    """Return verdict counts, or rates over random subsets of `sequence_count` sequences from distinct videos."""
    rng, counts = np.random.default_rng(0), Counter()
    frame_counts = {video.sequences[0].name: video.distinct_frame_count for video in rule.videos}
    aucs, static_aucs = (
        {sequence.name: value for sequence, value in compute_aucs(tracks).items()}
        for tracks in (rule.tracks, make_static_tracks(rule.tracks))
    )
    for comparison in comparisons * (50 if sequence_count else 1):
        rows = [comparison.sequences[i] for i in rng.permutation(len(comparison.sequences))[:sequence_count]]
        drop, agreement = gate.compute_interval([row.drop for row in rows]), np.mean([row.agreement for row in rows])
        frame_count = sum(frame_counts[row.name] for row in rows)
        checks = [
            gate.check_acceptance(drop, agreement, frame_count, len(rows), gate.DEFAULT_MAX_DROP),
            gate.check_tracking(*(np.mean([values[row.name] for row in rows]) for values in (aucs, static_aucs))),
        ]
        counts[gate.combine_checks(checks)] += 1
    cell_format = "{:.0%}" if sequence_count else "{:.0f}"
    return [
        cell_format.format(counts[verdict] / (counts.total() if sequence_count else 1))
        for verdict in ("pass", "undecided", "regression")
    ]


@contextmanager
def slow_down_updates(fraction: float) -> Iterator[None]:
    update = Track.update

    def update_slowly(*arguments: object, **options: object) -> object:
        start_time = time.perf_counter()
        result = update(*arguments, **options)
        deadline = start_time + (time.perf_counter() - start_time) * (1 + fraction)
        while time.perf_counter() < deadline:
            pass
        return result

    with mock.patch.object(Track, "update", update_slowly):
        yield


@contextmanager
def generate_cpu_load() -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", "for _ in range(10**10): pass"]) for _ in range(2)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()


def check_baselines(
    checkpoint: Path, bundle: Bundle, sequences: list[TrackingSequence], directory: Path
) -> Iterator[tuple[str, ...]]:
    def check_against_baseline(name: str, candidate: Bundle) -> tuple[str, ...]:
        result = verify(candidate, sequences, FP32, baseline=directory / "baseline.json", max_minutes=0.1)
        return name, *(
            f"{check.verdict}: {check.reason}" for label, check in result.checks.items() if "baseline" in label
        )

    verify(bundle, sequences, FP32, save_baseline=directory / "baseline.json", max_minutes=0.3)
    yield check_against_baseline("unchanged", bundle)
    with generate_cpu_load():
        yield check_against_baseline("unchanged, on a busy machine", bundle)
    with slow_down_updates(0.2):
        yield check_against_baseline("20% slower", bundle)
    worse = load_model(checkpoint)
    torch.manual_seed(0)
    for parameter in worse.network.parameters():
        parameter.data *= 1 + 0.08 * torch.randn_like(parameter)
    yield check_against_baseline(
        "weights with 8% noise", export(worse, directory / "worse", adaptive=False, allow_untrained=True)
    )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("checkpoint", type=Path, help="or, without --baselines, a bundle")
    parser.add_argument("data", type=Path)
    parser.add_argument("--harmless", type=int, default=20)
    parser.add_argument("--damaged", type=int, default=20)
    parser.add_argument("--steps", type=int, default=10**6, help="frames to plan segments for; the default takes all")
    parser.add_argument("--baselines", action="store_true", help="check against a baseline instead, with timings")
    arguments = parser.parse_args()
    sequences = [
        CachedSequence(**{name: getattr(sequence, name) for name in sequence.__dataclass_fields__})
        for sequence in read_sequences(arguments.data)
    ]
    with tempfile.TemporaryDirectory() as directory:
        source = arguments.checkpoint
        bundle = Bundle(source) if source.is_dir() else export(source, Path(directory) / "bundle", adaptive=False)
        if arguments.baselines:
            rows = check_baselines(arguments.checkpoint, bundle, sequences, Path(directory))
            return print_table(("Against a baseline", "Accuracy", "Speed"), rows)
        single_thread = replace(FP32, threads=1)
        network, rule = (
            VariantSelector(bundle, single_thread).load_best_network(),
            track_reference(bundle, single_thread, sequences, arguments.steps),
        )
        tracks = rule.tracks
        print(f"{sum(map(len, tracks.values()))} segments", flush=True)
        groups = {
            "harmless": [compare_harmless_variant(network, rule, seed) for seed in range(arguments.harmless)],
            "damaged": [],
        }
        compare_once = memoize_by_label(lambda variant: compare_to_reference(variant, tracks, rule.videos))
        for variant, drop in islice(generate_damaged_variants(bundle, network, tracks), arguments.damaged):
            groups["damaged"].append(comparison := compare_once(variant))
            print(f"True drop {drop:.3f}: {comparison.check_acceptance(gate.DEFAULT_MAX_DROP)}", flush=True)
    groups = {name: comparisons for name, comparisons in groups.items() if comparisons}
    headers = ("Variants", "Sequences", "Pass", "Too little data", "Regression")
    print_table(
        headers,
        (
            [name, size or "all", *count_verdicts(rule, comparisons, size)]
            for name, comparisons in groups.items()
            for size in (None, 3, 5, 8)
        ),
    )


if __name__ == "__main__":
    main()
