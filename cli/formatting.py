"""Writing text, tables and JSON."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click
from pydantic_core import to_json

from siamedge.runtime.files import write_text


def sanitize_text(text: str) -> str:
    """Return `text` with control characters escaped, and the credentials of any URL redacted."""
    text = re.sub(r"(\w\w:/{1,2})\S*@", r"\1***@", text)
    return "".join(
        character if character.isprintable() or character == "\n" else repr(character)[1:-1] for character in text
    )


def print_line(text: str = "") -> None:
    """Print sanitized `text` to standard output."""
    click.echo(sanitize_text(text))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]], digits: int = 3) -> None:
    """Print `rows`, with floats to `digits` decimals and None as an empty cell. Print nothing if there is no row."""
    from tabulate import tabulate

    cells = [
        [
            f"{cell:.{digits}f}" if isinstance(cell, float) else "" if cell is None else sanitize_text(str(cell))
            for cell in row
        ]
        for row in rows
    ]
    if cells:
        print_line(
            tabulate(cells, headers, disable_numparse=True, colalign=["left", *["right"] * (len(headers) - 1)]) + "\n"
        )


def save_json(path: Path | None, result: Any) -> None:
    """Write `result` to `path` as JSON, unless `path` is None."""
    if path:
        write_text(path, to_json(result, indent=1).decode() + "\n")
