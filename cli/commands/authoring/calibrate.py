"""The `calibrate` command."""

from pathlib import Path
from typing import Any

import click

from siamedge.cli import options
from siamedge.cli.base import PATH, ApiCommand
from siamedge.cli.formatting import save_json
from siamedge.cli.tables.manifest import print_manifest


@click.command(cls=ApiCommand)
@click.argument("bundle", type=PATH)
@click.argument("data", type=PATH)
@options.calibration
@options.json_file
def calibrate(json_file: Path | None, **arguments: Any) -> None:
    """Add INT8 variants that meet an accuracy budget.

    DATA is a directory of sequences or a video, with or without boxes.
    """
    from siamedge.calibration.calibrate import calibrate

    manifest = calibrate(**arguments).manifest
    save_json(json_file, manifest)
    print_manifest(manifest)
