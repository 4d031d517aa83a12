"""Running code that names a CUDA device on another device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class CudaRedirection(TorchFunctionMode):
    """While entered, `.cuda()`, `.to("cuda")` and `device="cuda"` give `device`. It affects only the current thread."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        super().__init__()
        self.device = torch.device(device)
        self.has_redirected = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is Tensor.cuda:
            return args[0].to(self._redirect("cuda"))
        if func is Tensor.to:
            args = [args[0], *map(self._redirect, args[1:2]), *args[2:]]
        elif func is Tensor.type and args[1:] and (type_name := _get_cuda_type_name(args[1])):
            return args[0].type(type_name.replace(".cuda", "")).to(self._redirect("cuda"))
        if "device" in kwargs:
            kwargs["device"] = self._redirect(kwargs["device"])
        return func(*args, **kwargs)

    def _redirect(self, device: Any) -> Any:
        """Return `self.device` if `device` is a CUDA device, its name or its index, or else `device`."""
        if type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda")):
            self.has_redirected = True
            return self.device
        return device


def _get_cuda_type_name(tensor_type: Any) -> str | None:
    """Return the name of a legacy type such as `torch.cuda.FloatTensor`, or None for any other `tensor_type`."""
    name = f"{tensor_type.__module__}.{tensor_type.__name__}" if isinstance(tensor_type, type) else str(tensor_type)
    return name if name.startswith("torch.cuda.") else None
