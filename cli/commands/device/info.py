"""The `info` command."""

from pathlib import Path

import click

from siamedge.cli import options
from siamedge.cli.base import PATH, ApiCommand
from siamedge.cli.formatting import save_json
from siamedge.cli.tables.manifest import print_manifest


@click.command(cls=ApiCommand)
@click.argument("bundle", type=PATH)
@options.json_file
def info(bundle: Path, json_file: Path | None) -> None:
    """Validate a bundle's files, and print its manifest."""
    from siamedge.runtime.bundle.reader import validate_bundle

    manifest = validate_bundle(bundle)
    save_json(json_file, manifest)
    print_manifest(manifest)
