"""Reading a `torch.save` file without running code from it."""

import pickle
import re
import warnings
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from siamedge.runtime.errors import CheckpointError, summarize_error

MAX_IGNORED_TYPES = 64
GIT_LFS_HEADER = b"version https://git-lfs.github.com/spec/"
# Safety does not depend on this pattern, since no unknown global is imported. It only selects the error for such files.
CODE_EXECUTION_GLOBAL = re.compile(
    r"(os|posix|nt|sys|subprocess|runpy|shutil|socket|importlib|ctypes)\..*|builtins\.(eval|exec|compile|open|__import__)"
)


class Unpickled(NamedTuple):
    content: Any
    ignored_types: tuple[str, ...]
    """The classes and functions whose results were replaced by placeholders."""


class _Placeholder:
    """Replaces an unknown global. It creates an OrderedDict, on which the unpickler can set items and attributes."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


class _IgnoredArray:
    """Replaces a NumPy array, whose own `__setstate__` is not safe for untrusted object arrays."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _list_numpy_globals() -> list[Any]:
    """Return the globals of NumPy scalars and arrays, under the module names of NumPy 1 and NumPy 2."""
    replacements = {"scalar": np.float64(0).__reduce__()[0], "_reconstruct": _IgnoredArray}
    named = [
        (replacement, f"numpy.{core}.multiarray.{name}")
        for core in ("core", "_core")
        for name, replacement in replacements.items()
    ]
    dtype_classes = {type(np.dtype(code)) for code in np.typecodes["All"]}
    return [*named, (_IgnoredArray, "numpy.ndarray"), np.dtype, *dtype_classes]


def check_model_file(path: Path) -> None:
    """Raise CheckpointError if `path` is not a file, or is a Git LFS pointer to one."""
    if not path.is_file():
        raise CheckpointError(f"{path} is not a file. Give the path of a checkpoint.")
    with path.open("rb") as file:
        if file.read(len(GIT_LFS_HEADER)) == GIT_LFS_HEADER:
            raise CheckpointError(f"{path} is a Git LFS pointer, not the weights. Download them with 'git lfs pull'.")


def load_torch_file(path: Path) -> Unpickled:
    """Load the tensors and plain data of a `torch.save` file with PyTorch's restricted unpickler.

    Training scripts save configuration objects, paths and arrays beside the weights. Their classes are never imported:
    each one that the unpickler rejects is mapped to an inert placeholder, and the file is read again.

    Raises:
        CheckpointError: If the file is damaged, has a format that the restricted unpickler cannot read, or names a
            function that executes code.
    """
    check_model_file(path)
    ignored_types: list[str] = []
    while len(ignored_types) <= MAX_IGNORED_TYPES:
        allowed_globals = [*_list_numpy_globals(), *((_Placeholder, name) for name in ignored_types)]
        with torch.serialization.safe_globals(allowed_globals), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                return Unpickled(torch.load(path, map_location="cpu", weights_only=True), tuple(ignored_types))
            except Exception as error:  # Damaged pickles raise errors of every type.
                name = _parse_rejected_global(error)
                if name and CODE_EXECUTION_GLOBAL.fullmatch(name):
                    raise CheckpointError(
                        f"{path} asks to run code ({name}), which is refused. Save only the model's state_dict()."
                    ) from error
                if name is None or name in ignored_types:
                    warning_text = " ".join(str(warning.message) for warning in caught)
                    raise CheckpointError(f"{path} {_explain_failure(error, warning_text, ignored_types)}") from error
                ignored_types.append(name)
    raise CheckpointError(f"{path} holds over {MAX_IGNORED_TYPES} types of object. Save only the model's state_dict().")


def _parse_rejected_global(error: Exception) -> str | None:
    match = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
    return match and (match[1] if "." in match[1] else f"builtins.{match[1]}")


def _explain_failure(error: Exception, warning_text: str, ignored_types: list[str]) -> str:
    if "TorchScript" in str(error):
        return (
            "is a TorchScript archive, which contains code and is not loaded. If you trust it, save its weights: "
            "torch.save(torch.jit.load(PATH).state_dict(), NEW_PATH)."
        )
    protocol = re.search(r"pickle protocol ([3-5])\b", warning_text)
    if protocol and "Unsupported operand" in str(error):
        return (
            f"was saved with pickle protocol {protocol[1]}, which PyTorch cannot load without running code. "
            "Save the state_dict() again with torch.save's default, pickle_protocol=2."
        )
    if ignored_types and not isinstance(error, EOFError | OSError | RuntimeError):
        return (
            f"holds objects that cannot be loaded without running code ({', '.join(ignored_types[-3:])}). "
            "Save only the model's state_dict()."
        )
    cause = "" if isinstance(error, pickle.UnpicklingError) else f" ({summarize_error(error).split('. ')[0]})"
    return f"is truncated or not a PyTorch checkpoint{cause}. Copy it again, or check the path."
