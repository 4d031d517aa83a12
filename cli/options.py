"""Options that several commands share."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

from siamedge.cli.base import OUTPUT_DIRECTORY, OUTPUT_FILE, PATH
from siamedge.runtime import defaults
from siamedge.runtime.bundle.manifest import DEFAULT_MAX_DROP, Precision
from siamedge.runtime.engines import BACKENDS
from siamedge.runtime.options import RunOptions

Command = Callable[..., Any]


class BoxParamType(click.ParamType):
    """Parses four numbers, separated by commas, semicolons or spaces."""

    name = "X,Y,W,H"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[float, ...]:
        try:
            x, y, w, h = map(float, re.split(r"\s*[,;\s]\s*", value.strip().strip("[]()").strip()))
        except ValueError:
            self.fail(f"{value!r} is not four numbers, such as 120,80,40,60.", param, ctx)
        return x, y, w, h


def _parse_settings(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    settings = {}
    for pair in pairs:
        key, separator, text = pair.partition("=")
        if not separator:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE.")
        try:
            settings[key.strip().replace("-", "_")] = json.loads(
                f"[{text}]" if "," in text and "[" not in text else text
            )
        except ValueError:
            settings[key.strip().replace("-", "_")] = text
    return settings


def combine_options(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Return one decorator that applies `decorators`, listed in the order of the help text."""
    return lambda command: functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


def output_file(*names: str, help: str) -> Callable[[Command], Command]:
    """Return an option for a file that the command writes."""
    return click.option(*names, type=OUTPUT_FILE, metavar="FILE", help=help)


bundle_output = click.option(
    "-o", "--output", required=True, type=OUTPUT_DIRECTORY, metavar="BUNDLE", help="The bundle directory to write."
)
json_file = output_file("--json", "json_file", help="Also write the result as JSON.")
cache_dir = click.option(
    "--cache-dir", type=click.Path(path_type=Path), help="The cache directory for engines and results."
)
first_box = click.option("--box", type=BoxParamType(), help="The initial box, if the data is one video.")
recover = click.option("--recover", is_flag=True, help="Re-detect a lost target outside the local search region.")
settings = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_parse_settings,
    help="A tracking setting or, where a network is built, a structure or training setting. May be repeated.",
)
network = combine_options(
    click.option("--model", help="A built-in family, or package.module:factory for your own."),
    click.option("--spec", type=PATH, help="The TOML spec of your own network or ONNX file, or the name of a preset."),
    click.option("--head", type=PATH, help="The second ONNX file, when CHECKPOINT is a backbone or a template graph."),
    settings,
)
prepare_adaptive = click.option(
    "--adaptive/--no-adaptive", default=True, help="Also prepare the graphs and the policy for adaptive tracking."
)
calibration = combine_options(
    click.option(
        "--target",
        "targets",
        multiple=True,
        default=defaults.CALIBRATION_TARGETS,
        type=click.Choice(list(BACKENDS)),
        help="A backend to quantize for. May be repeated.",
    ),
    first_box,
    click.option("--max-drop", default=DEFAULT_MAX_DROP, help="The maximum paired AUC drop of a quantized variant."),
    click.option(
        "--max-minutes",
        type=float,
        help="The nominal time budget for each target.  [default: 1 to 8, by the network's size]",
    ),
    prepare_adaptive,
    click.option("--compress", is_flag=True, help="Also add a pruned and factorized variant, within the same budget."),
    cache_dir,
)


def run_options(command: Command) -> Command:
    """Add an option for each field of `RunOptions`, and pass them to `command` as one `options` argument."""

    @functools.wraps(command)
    def run_with_options(**arguments: Any) -> Any:
        names = [field.name for field in dataclasses.fields(RunOptions) if field.name in arguments]
        options = RunOptions(**{name: arguments.pop(name) for name in names})
        return command(options=options, **arguments)

    return combine_options(
        click.option(
            "--backend",
            default=RunOptions.backend,
            type=click.Choice(("auto", *BACKENDS)),
            help="The inference engine. auto selects the fastest verified one.",
        ),
        click.option(
            "--precision",
            default=RunOptions.precision,
            type=click.Choice(("auto", *get_args(Precision))),
            help="The numeric precision. auto selects the fastest verified one.",
        ),
        click.option("--device", help="A GPU index for TensorRT, or an OpenVINO device name."),
        click.option("--threads", type=int, help="The number of CPU threads.  [default: the fastest count]"),
        cache_dir,
        click.option(
            "--build/--no-build", default=RunOptions.build, help="Build a missing TensorRT engine, or fail at once."
        ),
        click.option(
            "--adaptive", is_flag=True, help="Use a smaller search crop or template matching on high-confidence frames."
        ),
        click.option(
            "--compressed/--no-compressed",
            default=None,
            help="Require or exclude the compressed variant.  [default: auto uses it if it has passed]",
        ),
    )(run_with_options)
