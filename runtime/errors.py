"""Errors that a user can act on. Each message names the cause and the fix in one line."""

import importlib
from types import ModuleType

from pydantic import ValidationError


class SiamEdgeError(Exception):
    """Base of every error that the command line prints without a traceback."""


class InputError(SiamEdgeError, ValueError):
    """A frame, box, video, dataset or option cannot be used."""


class BundleError(SiamEdgeError):
    """A bundle is missing, damaged or from a newer release."""


class CheckpointError(SiamEdgeError):
    """A checkpoint is unreadable, unsafe or not the network that it should be."""


class ExportError(SiamEdgeError):
    """A network cannot be exported, or its graphs disagree with it."""


class EngineError(SiamEdgeError):
    """An engine is missing, cannot run a graph, or fails output validation."""


class NotBuiltError(EngineError):
    """An engine would have to be built, which takes minutes, and `build` is off."""


class CacheError(SiamEdgeError):
    """A result that later runs depend on cannot be stored in the cache."""


def import_optional(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an EngineError that names the `extra` that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise EngineError(describe_missing_package(error, extra)) from error


def describe_missing_package(error: ImportError, extra: str) -> str:
    """Return the message for a failed import, with the command that installs `extra`."""
    command = f'pip install ".[{extra}]"'
    return f"{summarize_error(error)}. Install SiamEdge with its '{extra}' extra: {command} in its source directory."


def summarize_error(error: BaseException) -> str:
    """Return another library's `error` as one short line."""
    if isinstance(error, ValidationError):
        problems = (f"{'.'.join(map(str, item['loc'])) or 'content'}: {item['msg']}" for item in error.errors()[:4])
        return "; ".join(problems)
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
