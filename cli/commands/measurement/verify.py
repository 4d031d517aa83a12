"""The `verify` command."""

from pathlib import Path
from typing import Any

import click

from siamedge.cli import options
from siamedge.cli.base import PATH, ApiCommand
from siamedge.cli.formatting import save_json
from siamedge.cli.tables.verification import print_verification
from siamedge.runtime import defaults
from siamedge.runtime.files import write_text
from siamedge.runtime.io.overwrite import check_outputs


@click.command(cls=ApiCommand)
@click.argument("bundle", type=PATH)
@click.argument("data", type=PATH)
@options.first_box
@click.option(
    "--max-drop",
    type=float,
    help="The maximum paired AUC drop.  [default: the bundle's, or twice that with --adaptive]",
)
@click.option(
    "--max-minutes", default=defaults.VERIFY_MINUTES, help="The nominal time budget, which sets the segment count."
)
@options.output_file("--record", help="Save the FP32 segments, for --reference on a device.")
@click.option("--reference", type=PATH, help="Compare with the segments that --record saved.")
@options.output_file("--save-baseline", help="Save this variant's segments and speed, if it passes.")
@click.option("--baseline", type=PATH, help="Also gate against a saved baseline.")
@click.option("--against", type=PATH, metavar="BUNDLE", help="Also gate against another bundle.")
@click.option(
    "--max-slowdown",
    default=defaults.MAX_SLOWDOWN,
    help="The maximum latency increase over --baseline or --against, as a fraction.",
)
@click.option(
    "--original-results",
    type=PATH,
    metavar="DIR",
    help="Instead, check that FP32 reproduces the box files that the original tracker wrote.",
)
@options.output_file("--junit", help="Also write JUnit XML.")
@options.run_options
@options.json_file
def verify(json_file: Path | None, junit: Path | None, **arguments: Any) -> int:
    """Check that FP32 tracks, and gate the calibrated variants against it.

    Exits with 0 for a pass, 1 for a regression, 2 for bad input and 3 for too little data to tell.
    """
    from siamedge.benchmarks.regression.original import list_result_files
    from siamedge.benchmarks.regression.result import EXIT_CODES
    from siamedge.benchmarks.verify import verify

    if directory := arguments["original_results"]:
        check_outputs([json_file, junit], list_result_files(directory))
    verification = verify(**arguments)
    save_json(json_file, verification)
    if junit:
        write_text(junit, verification.format_junit())
    print_verification(verification)
    return EXIT_CODES[verification.verdict]
