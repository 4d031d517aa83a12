"""What every command does around its API call."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from siamedge.cli.parameter_names import translate_parameter_names
from siamedge.runtime.errors import SiamEdgeError
from siamedge.runtime.io.overwrite import check_outputs

# `ApiCommand` identifies the role of a parameter by its type. PATH and SOURCE are inputs.
PATH = click.Path(path_type=Path)
SOURCE = click.types.StringParamType()
OUTPUT_FILE = click.Path(path_type=Path)
OUTPUT_DIRECTORY = click.Path(path_type=Path)


class DerivedOption(click.Option):
    """An option whose default `derive_default` computes from the command's other arguments."""

    def __init__(self, *args: Any, derive_default: Callable[[Mapping[str, Any]], Path | None], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.derive_default = derive_default


class ApiCommand(click.Command):
    """Checks all path arguments, including default ones, for conflicts, and names options in the library's errors."""

    def invoke(self, ctx: click.Context) -> Any:
        def get_values(*types: click.ParamType) -> list[Any]:
            values = (ctx.params[str(param.name)] for param in self.params if param.type in types)
            return [item for value in values for item in (value if isinstance(value, tuple) else [value])]

        for param in self.params:
            if isinstance(param, DerivedOption) and ctx.params[str(param.name)] is None:
                ctx.params[str(param.name)] = param.derive_default(ctx.params)
        try:
            check_outputs(
                get_values(OUTPUT_FILE), get_values(PATH, SOURCE), output_directories=get_values(OUTPUT_DIRECTORY)
            )
            return super().invoke(ctx)
        except SiamEdgeError as error:
            error.args = (translate_parameter_names(str(error), self.params, ctx.params.values()),)
            raise
