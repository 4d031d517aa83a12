"""The tables that describe a bundle."""

from collections.abc import Mapping
from typing import Any

from siamedge.cli.formatting import print_line, print_table
from siamedge.runtime.bundle.manifest import Manifest


def _format_pairs(values: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value}".replace(" ", "") for key, value in values.items())


def print_manifest(manifest: Manifest) -> None:
    """Print the model, graphs, accuracy records and latencies in `manifest`."""
    model = manifest.model
    print_line(f"{model.name}: {model.parameters:,} parameters, {model.color.upper()}, bundle format {manifest.format}")
    settings = manifest.tracking.model_dump(exclude=manifest.tracking.find_inapplicable_keys())
    default_keys = settings.keys() & model.default_settings
    print_line(f"Structure: {_format_pairs(model.structure)}")
    print_line(f"Tracking: {_format_pairs({key: settings[key] for key in settings if key not in default_keys})}")
    if default_keys:
        defaults = _format_pairs({key: settings[key] for key in settings if key in default_keys})
        print_line(f"Defaults, to check against the original tracker: {defaults}")
    print_line()
    print_table(
        ("Graph", "Role", "Crop", "Target", "Precision", "MMAC"),
        (
            (
                graph.file,
                graph.role,
                graph.crop_px,
                graph.target,
                graph.precision + " (compressed)" * graph.compressed,
                round(graph.counts.macs / 1e6),
            )
            for graph in manifest.graphs
        ),
    )
    print_table(
        ("Variant", "Verdict", "AUC", "AUC drop", "Bound", "Agreement", "Sequences"),
        (
            (
                f"{record.choice}{' adaptive' * record.adaptive}",
                record.verdict + " (simulated)" * record.simulated,
                record.auc,
                record.drop,
                record.drop_bound,
                record.agreement,
                record.sequences,
            )
            for record in manifest.measurements
        ),
    )
    print_table(
        ("Variant", "Network ms", "Threads"),
        ((timing.choice, timing.network_ms, timing.threads) for timing in manifest.timings),
        digits=2,
    )
    print_table(
        ("Compression for", "MAC fraction", "IoU error", "Network ms", "Selected"),
        (
            (trial.target, trial.mac_fraction, trial.iou_error, trial.network_ms, "yes" if trial.is_selected else "no")
            for trial in manifest.compression_trials
        ),
    )
    for variant in manifest.variants:
        if variant.precision == "int8":
            print_line(f"{variant.key} keeps {len(variant.float_layers)} sensitive layers in float.")
    for hardware in sorted(
        {record.hardware for record in manifest.measurements} | {timing.hardware for timing in manifest.timings}
    ):
        print_line(f"Measured on {hardware}")
