"""The `package` command."""

from pathlib import Path
from typing import Any, get_args

import click

from siamedge.cli import options
from siamedge.cli.base import OUTPUT_DIRECTORY, PATH, ApiCommand
from siamedge.cli.formatting import print_line
from siamedge.runtime.bundle.manifest import Precision
from siamedge.runtime.engines import BACKENDS


@click.command(cls=ApiCommand)
@click.argument("bundle", type=PATH)
@click.option("-o", "--output", required=True, type=OUTPUT_DIRECTORY, metavar="DIR", help="The directory to write.")
@click.option("--bundle", "as_bundle", is_flag=True, help="Write a smaller bundle with one backend's variants instead.")
@click.option(
    "--backend",
    "--target",
    "backend",
    type=click.Choice(list(BACKENDS)),
    help="The engine that will run the output.  [default: onnxruntime, or with --bundle the bundle's only target]",
)
@click.option(
    "--precision",
    default="auto",
    type=click.Choice(("auto", *get_args(Precision))),
    help="The numeric precision. auto selects the fastest verified one on this machine.",
)
@click.option(
    "--compressed/--no-compressed",
    default=None,
    help="Require or exclude the compressed variant.  [default: auto uses it if it has passed]",
)
@click.option("--device", help="A GPU index for TensorRT, or an OpenVINO device name.")
@options.cache_dir
def package(output: Path, **arguments: Any) -> None:
    """Write graphs, settings and test vectors for a C++, Rust or DeepStream program."""
    from siamedge.export.packaging.packager import package_bundle

    variant_keys = package_bundle(output=output, **arguments)
    megabytes = sum(path.stat().st_size for path in output.rglob("*") if path.is_file()) / 1e6
    print_line(f"Wrote {', '.join(map(str, variant_keys))} to {output} ({megabytes:.1f} MB)")
