"""The `tune` command."""

from pathlib import Path
from typing import Any

import click

from siamedge.cli import options
from siamedge.cli.base import OUTPUT_DIRECTORY, PATH, ApiCommand, DerivedOption
from siamedge.cli.formatting import print_line, print_table, save_json
from siamedge.runtime import defaults


@click.command(cls=ApiCommand)
@click.argument("bundle", type=PATH)
@click.argument("data", type=PATH)
@click.option(
    "-o",
    "--output",
    cls=DerivedOption,
    derive_default=lambda arguments: defaults.get_tuned_bundle_path(arguments["bundle"]),
    type=OUTPUT_DIRECTORY,
    metavar="BUNDLE",
    help="The bundle directory to write.  [default: NAME-tuned.bundle, beside NAME.bundle]",
)
@click.option("--trials", default=defaults.TUNING_TRIALS, help="The number of settings to evaluate.")
@click.option("--frames", default=defaults.TUNING_FRAMES, help="The approximate number of frames in each trial.")
@click.option("--min-gain", default=defaults.TUNING_MIN_GAIN, help="The smallest held-out AUC gain to accept.")
@click.option("--seed", default=0, help="The seed of the search.")
@options.run_options
@options.json_file
def tune(json_file: Path | None, **arguments: Any) -> None:
    """Search the tracking settings, and write a new bundle if they gain on held-out videos.

    DATA has at least six annotated videos. Here auto means the FP32 tracker.
    """
    from siamedge.pipeline.tuning.tune import tune

    result = tune(**arguments)
    save_json(json_file, result)
    original, best = result.original, result.best
    rows = [(key, f"{value:g}", f"{best.settings[key]:g}") for key, value in original.settings.items()]
    print_table(("Setting", "Original", "Best"), [*rows, ("AUC on the search videos", original.auc, best.auc)])
    print_table(
        ("Held-out video", "Original AUC", "Best AUC"),
        ((score.name, score.original_auc, score.tuned_auc) for score in result.held_out),
    )
    if result.output:
        print_line(f"{result.reason}. Wrote the float bundle {result.output}; 'siamedge calibrate' adds INT8 to it.")
    else:
        print_line(f"{result.reason}. No bundle was written.")
