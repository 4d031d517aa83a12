"""Calling a custom module in its own way."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from siamedge.models.adapter.devices import CudaRedirection
from siamedge.models.calls import Call
from siamedge.models.spec import OutputKey

Outputs = dict[OutputKey, Tensor]
# The patch size of OSTrack, whose candidate elimination takes a mask of the template's patches.
PATCH_PX = 16


class ModuleRunner:
    """Makes the spec's two calls on normalized crops. Whatever the module stores stays on it."""

    def __init__(self, module: nn.Module, template_call: Call, search_call: Call) -> None:
        self.template_call, self.search_call = template_call, search_call
        self.scope: dict[str, Any] = {"self": module}
        """Everything that lasts from one call to the next."""
        self.uses_cuda: bool | None = None
        """Whether a call names a CUDA device. Redirection slows every operator, so False turns it off."""
        self.has_online_template = "online_template" in template_call.argument_names | search_call.argument_names
        self.has_redirected = False

    def call_template(self, template: Tensor, online_template: Tensor) -> None:
        """Make the template call, and keep the arguments that the search call reads."""
        arguments = {"template": template, "online_template": online_template}
        if "center_mask" in self.template_call.argument_names | self.search_call.argument_names:
            arguments["center_mask"] = _create_center_mask(template)
        arguments["features"] = self._evaluate(self.template_call, arguments, template.device)
        self.scope |= {name: value for name, value in arguments.items() if name in self.search_call.argument_names}

    def call_search(self, search: Tensor) -> Outputs:
        """Make the search call, and return the tensors of its result by name or by index."""
        result = self._evaluate(self.search_call, self.scope | {"search": search}, search.device)
        if not isinstance(result, Tensor | Mapping | Sequence):
            raise TypeError(f"{self.search_call.text} returned {type(result).__name__}, and not tensors")
        values = [result] if isinstance(result, Tensor) else result
        items = values.items() if isinstance(values, Mapping) else enumerate(values)
        return {key: value for key, value in items if isinstance(value, Tensor)}

    def _evaluate(self, call: Call, arguments: Mapping[str, Any], device: torch.device) -> Any:
        # A model may normalize a crop in place.
        crop_names = call.argument_names & {"template", "online_template", "search"}
        arguments = {**arguments, **{name: arguments[name].clone() for name in sorted(crop_names)}}
        redirection = CudaRedirection(device)
        with (
            nullcontext() if self.uses_cuda is False else redirection,
            _TraceableDataAttribute() if torch.compiler.is_exporting() else nullcontext(),
        ):
            result = call.evaluate(self.scope["self"], arguments)
        self.has_redirected |= redirection.has_redirected
        return result


class _TraceableDataAttribute(TorchFunctionMode):
    """Replaces `Tensor.data`, which tracing does not follow, by operators with the same effect."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__self__", None) is not Tensor.data:
            return func(*args, **(kwargs or {}))
        if func.__name__ == "__get__":
            return args[0].detach()
        args[0].copy_(args[1])
        return None


def _create_center_mask(template: Tensor) -> Tensor:
    """Return a bool (1, n·n) mask of the template's patches that is True at the center, rounded up and left."""
    side = template.shape[-1] // PATCH_PX
    return (torch.arange(side * side, device=template.device) == (side - 1) // 2 * (side + 1))[None]
