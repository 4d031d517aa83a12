"""Locating an exception in the user's code."""

import linecache
import re
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from siamedge.runtime.errors import summarize_error

_LIBRARIES = sys.stdlib_module_names | {"siamedge", "torch", "onnx", "onnx_ir", "onnxscript", "numpy", "einops"}


def list_causes(error: BaseException) -> list[BaseException]:
    """Return `error` and the chain of its explicit causes, outermost first."""
    return [error, *(list_causes(error.__cause__) if error.__cause__ else ())]


def locate_error(error: BaseException) -> str:
    """Return two indented lines with the innermost file, line and statement of the user's code, or "" if none ran."""
    location = None
    for cause in list_causes(error):
        for frame, line_number in traceback.walk_tb(cause.__traceback__):
            package = str(frame.f_globals.get("__name__", "")).partition(".")[0]
            if package not in _LIBRARIES and not frame.f_code.co_filename.startswith("<"):
                location = (frame.f_code.co_filename, line_number)
    if location is None:
        return ""
    return f"\n  {location[0]}, line {location[1]}:\n    {linecache.getline(*location).strip()}"


def locate_untranslated_operator(error: BaseException, run_network: Callable[[], object]) -> str:
    """Return the location of the first call of the operator whose translation to ONNX raised `error`, or "".

    The exporter records only the stack frames of methods named `forward`, so `run_network` runs up to that call.
    """
    frames = (frame for cause in list_causes(error) for frame, _ in traceback.walk_tb(cause.__traceback__))
    nodes = [node for frame in frames if isinstance(node := frame.f_locals.get("node"), torch.fx.Node)]
    if nodes:
        try:
            with _OperatorBreakpoint(nodes[-1].target, nodes[-1].meta.get("original_aten")):
                run_network()
        except _OperatorReachedError as reached:
            return locate_error(reached)
    return ""


class _OperatorReachedError(Exception):
    pass


class _OperatorBreakpoint(TorchDispatchMode):
    def __init__(self, *operators: object) -> None:
        super().__init__()
        self.operator_names = set(map(str, operators))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if str(func) in self.operator_names:
            raise _OperatorReachedError
        return func(*args, **(kwargs or {}))


def describe_user_error(error: BaseException, advice: str) -> str:
    """Return the type and message of `error`, `advice` on its usual cause, and its location in the user's code."""
    if re.search(r"cuda|nvidia", str(error), re.IGNORECASE):
        advice = 'Export redirects .cuda(), .to("cuda") and device="cuda" to the CPU, but no other use of CUDA.'
    return f"{type(error).__name__}: {summarize_error(error)}. {advice}{locate_error(error)}"
