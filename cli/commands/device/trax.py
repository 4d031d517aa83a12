"""The `trax` command."""

from typing import Any

import click

from siamedge.cli import options
from siamedge.cli.base import PATH, ApiCommand


@click.command(cls=ApiCommand)
@click.argument("bundle", type=PATH)
@options.recover
@options.settings
@options.run_options
def trax(**arguments: Any) -> None:
    """Serve a bundle over TraX, so that vot-toolkit can run it. Give this command in trackers.ini."""
    from siamedge.benchmarks.trax import serve_trax

    serve_trax(**arguments)
