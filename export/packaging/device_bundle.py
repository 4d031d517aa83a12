"""A bundle that holds one target's variants, and no tensor that they do not use."""

import re
import shutil
from itertools import product
from pathlib import Path
from typing import get_args

from siamedge.export.staging import stage_bundle
from siamedge.export.writer import BundleWriter, load_graph
from siamedge.runtime.bundle.manifest import PORTABLE, PROBES, Backend, GraphEntry, Precision, VariantKey
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.errors import InputError


def write_device_bundle(bundle: Bundle, output: Path, target: Backend) -> list[VariantKey]:
    """Write the variants of `target` to the bundle `output`, and return those that have graphs of their own.

    The portable FP32 graphs stay, since they are the reference of `verify` and the last fallback of `auto`.

    Raises:
        InputError: `bundle` has no graphs for `target`.
        BundleError: `output` exists and is not a bundle.
    """
    manifest = bundle.manifest
    keys = [
        VariantKey(backend=target, precision=precision, compressed=compressed)
        for compressed, precision in product((False, True), get_args(Precision))
    ]
    entries = {key: bundle.list_graph_entries(key) for key in keys}
    if not any(entries.values()):
        raise InputError(
            f"{bundle.path} has no graphs for {target}. Give --target {target} to 'siamedge calibrate' or 'export'."
        )
    policies = [policy for policy in manifest.policies if policy.choice.backend == target]
    search_sizes = {manifest.tracking.search_px, *(policy.crop_px for policy in policies)}
    graphs = [
        graph
        for graph in manifest.graphs
        if any(graph in used for used in (bundle.list_graph_entries(), *entries.values()))
        and (graph.role != "search" or graph.crop_px in search_sizes)
    ]
    variants = [variant for variant in manifest.variants if variant.target == target]
    with stage_bundle(output) as directory:
        writer = BundleWriter(directory)
        for file in (PROBES, *(variant.answers for variant in variants)):
            arrays = bundle.load_arrays(file)
            writer.add_arrays(file, {key: arrays[key] for key in arrays if _is_probe_used(key, search_sizes)})
        changes = {
            "graphs": _copy_graphs(bundle, graphs, writer),
            "variants": variants,
            "policies": policies,
            "measurements": [record for record in manifest.measurements if record.choice.backend == target],
            "timings": [record for record in manifest.timings if record.choice.backend == target],
            "work_budgets": [budget for budget in manifest.work_budgets if budget.target == target],
            "compression_trials": [trial for trial in manifest.compression_trials if trial.target == target],
        }
        writer.update(**dict(manifest) | changes)
    # Engines derive FP16 and bf16 from the portable graphs, where the device has them.
    return [key for key in keys if any(graph.precision == key.precision for graph in entries[key])]


def _is_probe_used(key: str, search_sizes: set[int]) -> bool:
    """Return whether `key` names probe crops, or an output (such as '255/cls') for one of `search_sizes`."""
    size = re.match(r"\d+", key)
    return size is None or int(size[0]) in search_sizes


def _copy_graphs(bundle: Bundle, graphs: list[GraphEntry], writer: BundleWriter) -> list[GraphEntry]:
    """Write the files of `graphs`, and return their entries. ONNX graphs get new weight files, with no other tensor."""
    weights: dict[str, tuple[str, ...]] = {}
    for graph in graphs:
        if graph.file in weights:
            continue
        if graph.file.endswith(".onnx"):
            weights_file = "weights.bin" if graph.target == PORTABLE else f"weights-{graph.target}.bin"
            weights[graph.file] = writer.add_graph(load_graph(bundle, graph), graph.file, weights_file).weights
        else:
            weights[graph.file] = graph.weights
            for name in (graph.file, *graph.weights):
                shutil.copyfile(bundle.get_verified_path(name), writer.directory / name)
    return [graph.model_copy(update={"weights": weights[graph.file]}) for graph in graphs]
