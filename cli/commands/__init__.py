"""The commands, one module for each. They import the library only when they run."""

import importlib
import pkgutil

import click


def list_commands() -> list[click.Command]:
    """Return the commands that the modules of this package define."""
    modules = (importlib.import_module(module.name) for module in pkgutil.walk_packages(__path__, f"{__name__}."))
    return [value for module in modules for value in vars(module).values() if isinstance(value, click.Command)]
