"""The `demo` command."""

from pathlib import Path
from typing import Any

import click

from siamedge.cli import options
from siamedge.cli.base import OUTPUT_DIRECTORY, ApiCommand
from siamedge.cli.formatting import print_line, print_table, save_json
from siamedge.runtime import defaults
from siamedge.runtime.io.overwrite import check_outputs


@click.command(cls=ApiCommand)
@click.option("-o", "--output", default=defaults.DEMO_DIRECTORY, type=OUTPUT_DIRECTORY, help="The directory to write.")
@options.cache_dir
@options.json_file
def demo(output: Path, json_file: Path | None, **arguments: Any) -> None:
    """Run the whole pipeline on built-in weights."""
    files = [output / name for name in ("boxes.txt", "tracked.mp4", "report.html")]
    datasets = [output / "calibration", output / "verification"]
    check_outputs([json_file, *files], datasets, output_directories=[output / "siamfc.bundle"])

    from siamedge.pipeline.demo import run_demo

    result = run_demo(output, **arguments)
    save_json(json_file, result)
    print_table(
        ("Variant", "update() ms", "Speed-up", "Agreement with PyTorch"),
        ((row.variant, f"{row.update_ms:.1f}", f"{row.speed_up:.1f}×", row.agreement) for row in result.rows),
    )
    print_line(f"Bundle: {result.compilation.bundle}\nVideo:  {result.video}\nReport: {result.compilation.report}")
