"""The `bench` command."""

from pathlib import Path
from typing import Any

import click

from siamedge.cli import options
from siamedge.cli.base import PATH, ApiCommand
from siamedge.cli.formatting import save_json
from siamedge.cli.tables.benchmark import print_benchmark
from siamedge.runtime import defaults


@click.command(cls=ApiCommand)
@click.argument("bundle", type=PATH)
@click.argument("source", type=PATH, required=False)
@options.first_box
@click.option("--checkpoint", type=PATH, help="Time PyTorch too, with the checkpoint that was exported.")
@click.option("--model", help="The package.module:factory of a custom network, for --checkpoint.")
@click.option(
    "--stock",
    is_flag=True,
    help="Also time the unoptimized ONNX export, and NNCF's default quantization. Needs --checkpoint.",
)
@click.option("--seconds", default=defaults.BENCH_SECONDS, help="The measurement time for each variant.")
@options.run_options
@options.json_file
def bench(json_file: Path | None, **arguments: Any) -> None:
    """Time every variant, interleaved.

    SOURCE is a video or a directory of sequences. Without it, a 720p clip is generated.
    """
    from siamedge.pipeline.baselines import bench_with_baselines

    benchmark = bench_with_baselines(**arguments)
    save_json(json_file, benchmark)
    print_benchmark(benchmark)
