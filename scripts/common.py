"""Argument parsing and table output for the measurement scripts."""

import argparse
import logging
from collections.abc import Iterable, Sequence
from typing import Any

from tabulate import tabulate


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Configure logging, and return an argument parser with `description`."""
    logging.basicConfig(format="%(message)s")
    return argparse.ArgumentParser(description=description)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print `rows` as a Markdown table."""
    print(tabulate(list(rows), headers, "github", disable_numparse=True), end="\n\n", flush=True)
