"""The `compile` command."""

from pathlib import Path
from typing import Any

import click

from siamedge.cli import options
from siamedge.cli.base import OUTPUT_FILE, PATH, ApiCommand, DerivedOption
from siamedge.cli.commands.authoring.export import allow_untrained_option
from siamedge.cli.formatting import print_line, save_json
from siamedge.cli.options import bundle_output
from siamedge.cli.tables.manifest import print_manifest
from siamedge.runtime import defaults


@click.command("compile", cls=ApiCommand)
@click.argument("checkpoint", type=PATH)
@click.argument("data", type=PATH)
@bundle_output
@click.option("--verify-data", type=PATH, help="Sequences to verify on.  [default: a holdout split of DATA]")
@click.option(
    "--report",
    cls=DerivedOption,
    derive_default=lambda arguments: defaults.get_report_path(arguments["output"]),
    type=OUTPUT_FILE,
    metavar="FILE",
    help="The HTML report.  [default: BUNDLE.report.html]",
)
@options.network
@options.calibration
@allow_untrained_option
@options.json_file
def compile_(checkpoint: Path, json_file: Path | None, **arguments: Any) -> int:
    """Export, calibrate, verify and write a report.

    Exits with 1 if the FP32 tracker does not track.
    """
    from siamedge.pipeline.compile import compile_bundle
    from siamedge.runtime.bundle.reader import Bundle

    result = compile_bundle(checkpoint, **arguments)
    save_json(json_file, result)
    print_manifest(Bundle(result.bundle).manifest)
    print_line()
    for verification in result.verifications:
        print_line(verification.format_summary())
    print_line(f"\nauto takes {result.auto} on this machine.\nBundle: {result.bundle}\nReport: {result.report}")
    return int(result.verdict == "regression")
