"""The `build` command."""

from pathlib import Path
from typing import Any

import click

from siamedge.cli import options
from siamedge.cli.base import PATH, ApiCommand
from siamedge.cli.formatting import print_table, save_json


@click.command(cls=ApiCommand)
@click.argument("bundle", type=PATH)
@click.option("--retry-failed", is_flag=True, help="Repeat TensorRT builds that have failed before.")
@options.run_options
@options.json_file
def build(json_file: Path | None, **arguments: Any) -> None:
    """Build and validate engines ahead of their first use."""
    from siamedge.runtime.inference.selection import build_engines

    timings = build_engines(**arguments)
    save_json(json_file, timings)
    print_table(
        ("Ready", "Network ms", "Threads", "On"),
        ((timing.choice, timing.network_ms, timing.threads, timing.hardware) for timing in timings),
        digits=2,
    )
