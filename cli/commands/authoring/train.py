"""The `train` command."""

from pathlib import Path
from typing import Any

import click

from siamedge.cli import options
from siamedge.cli.base import OUTPUT_FILE, PATH, ApiCommand
from siamedge.cli.formatting import print_table, save_json
from siamedge.runtime import defaults


@click.command(cls=ApiCommand)
@click.argument("model")
@click.argument("data", type=PATH, nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    required=True,
    type=OUTPUT_FILE,
    metavar="CHECKPOINT",
    help="The file to write, and to resume from.",
)
@click.option("--init", type=PATH, help="A checkpoint to fine-tune.")
@click.option(
    "--validation-data", type=PATH, help="Sequences to track after each epoch.  [default: a holdout split of DATA]"
)
@click.option("--epochs", type=int, help="The number of epochs.  [default: the paper's]")
@click.option("--pairs-per-epoch", type=int, help="The number of training pairs in an epoch.  [default: the paper's]")
@click.option("--batch-size", type=int, help="The batch size, summed over all processes.  [default: the paper's]")
@click.option(
    "--mixed-precision",
    type=click.Choice(["no", "fp16", "bf16"]),
    help="The autocast precision.  [default: Accelerate's]",
)
@click.option(
    "--workers", default=defaults.TRAINING_WORKERS, type=click.IntRange(0), help="The number of data loader processes."
)
@options.settings
@options.json_file
def train(json_file: Path | None, settings: dict[str, Any], **arguments: Any) -> None:
    """Train a tracker on one or more datasets.

    MODEL is siamfc, siamfc-v2, siamfc-v3-focal, siamfc-attention, siamcar or siamdcff.
    """
    from siamedge.training.train import train

    overrides = {
        name: value
        for name in ("epochs", "pairs_per_epoch", "batch_size")
        if (value := arguments.pop(name)) is not None
    }
    if history := train(settings=settings | overrides, **arguments):
        save_json(json_file, history)
        print_table(("Epoch", "Loss", "Short-run AUC"), ((epoch.number, epoch.loss, epoch.auc) for epoch in history))
