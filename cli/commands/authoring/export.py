"""The `export` command."""

from pathlib import Path
from typing import Any

import click

from siamedge.cli import options
from siamedge.cli.base import PATH, ApiCommand
from siamedge.cli.formatting import print_line, save_json
from siamedge.cli.options import bundle_output
from siamedge.cli.tables.manifest import print_manifest
from siamedge.runtime.engines import BACKENDS

allow_untrained_option = click.option(
    "--allow-untrained",
    is_flag=True,
    help="For random weights: skip the check that the box follows a target. The bundle never passes verification.",
)


@click.command(cls=ApiCommand)
@click.argument("checkpoint", type=PATH)
@bundle_output
@click.option(
    "--target",
    "targets",
    multiple=True,
    type=click.Choice(list(BACKENDS)),
    help="tensorrt adds its FP32 and FP16 graphs. Every bundle runs on the CPU backends.",
)
@options.network
@options.prepare_adaptive
@allow_untrained_option
@options.json_file
def export(checkpoint: Path, json_file: Path | None, **arguments: Any) -> None:
    """Turn a checkpoint or ONNX file into an FP32 bundle."""
    from siamedge.export.exporter import export

    bundle = export(checkpoint, **arguments)
    save_json(json_file, bundle.manifest)
    print_manifest(bundle.manifest)
    print_line(f"Wrote {bundle.path}")
