"""Progress of long work, on standard error, when the 'siamedge' logger is at INFO (as the command line sets it)."""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def create_progress_bar(
    items: Iterable[Any] | None, description: str, total: int | None = None, unit: str = "frame"
) -> tqdm:
    """Return a progress bar over `items`. Outside a terminal it updates every 10 s, and first after 10 s."""
    is_enabled = logging.getLogger("siamedge").isEnabledFor(logging.INFO)
    interval_seconds = 0.2 if sys.stderr.isatty() else 10
    return tqdm(
        items,
        description,
        total,
        unit=unit,
        disable=not is_enabled,
        leave=False,
        mininterval=interval_seconds,
        delay=interval_seconds,
    )
