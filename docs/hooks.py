"""MkDocs hooks. The repository's root is the `siamedge` package, but mkdocstrings needs a directory of that name."""

import shutil
import tempfile
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority

ROOT = Path(__file__).resolve().parent.parent
_search_directory = tempfile.TemporaryDirectory()


@event_priority(100)
def on_config(config: MkDocsConfig) -> None:
    """Copy the source to a temporary `siamedge` directory, before mkdocstrings reads its search paths."""
    package_directory = Path(_search_directory.name, "siamedge")
    for marker in ROOT.glob("*/__init__.py"):
        shutil.copytree(marker.parent, package_directory / marker.parent.name, dirs_exist_ok=True)
    shutil.copy(ROOT / "__init__.py", package_directory)
    config.plugins["mkdocstrings"].config["handlers"]["python"]["paths"] = [_search_directory.name]
