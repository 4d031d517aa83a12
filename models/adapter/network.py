"""A custom module as a function of its crops, template features and state."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from siamedge.models.adapter.analysis import Crops, Step, Tensors
from siamedge.models.adapter.plan import FirstFrame, StatePlan
from siamedge.models.adapter.preparation import move_module
from siamedge.models.adapter.runner import ModuleRunner, Outputs
from siamedge.models.adapter.snapshot import Snapshot, format_path
from siamedge.models.base import Maps, SiameseNetwork
from siamedge.models.spec import ModelSpec, OutputKey, compute_map_shape
from siamedge.runtime.bundle.manifest import NEXT_PREFIX, STATE_PREFIX


class CustomModuleAdapter(SiameseNetwork):
    """Runs a custom module without changing it.

    The tensors that its calls store are removed from it and passed explicitly, so that tracing cannot record them as
    constants.
    """

    def __init__(
        self, runner: ModuleRunner, plan: StatePlan, spec: ModelSpec, outputs: Mapping[str, OutputKey]
    ) -> None:
        super().__init__()
        self.wrapped, self.runner, self.plan, self.outputs = runner.scope["self"], runner, plan, outputs
        self.color, self.search_px = spec.input_spec.color, spec.tracking_settings.search_px
        self.has_online_template = runner.has_online_template
        self.state_count = len(plan.state_paths) + (plan.first_frame is FirstFrame.SELECTED)
        scaling = spec.input_spec.compute_gain_and_offset()
        self.register_buffer("scaling", torch.stack([torch.tensor(part) for part in scaling]) if scaling else None)

    @property
    def state_descriptions(self) -> dict[str, str]:
        """The module's name for each of its tensors that is an output of `search`, by the name of that output."""
        return {_get_next_state_name(index): format_path(path) for index, path in enumerate(self.plan.state_paths)}

    def move_to_device(self, device: str) -> None:
        self.to(device)
        move_module(self.wrapped, device)

    def template(self, z: Tensor) -> Sequence[Tensor]:
        return self.encode_templates(z, z)

    def encode_templates(self, z: Tensor, online_z: Tensor) -> Sequence[Tensor]:
        plan = self.plan
        with self._preserve_module():
            template = self._normalize(z)
            self.runner.call_template(template, template if online_z is z else self._normalize(online_z))
            features = initial = self._collect_tensors()
            if plan.first_frame is FirstFrame.PRIMED:
                initial = {path: tensor.clone() for path, tensor in initial.items()}
                self.runner.call_search(z.new_zeros(1, 3, self.search_px, self.search_px))
                features = self._collect_tensors()
        state = []
        for path in plan.state_paths:
            steady, tensor = plan.steady_step.values[path], initial.get(path)
            if tensor is None or (tensor.shape, tensor.dtype) != (steady.shape, steady.dtype):
                tensor = z.new_zeros(steady.shape, dtype=steady.dtype)
            state.append(_add_batch_axis(tensor))
        flags = [z.new_ones(1, 1)] if plan.first_frame is FirstFrame.SELECTED else []
        return [*(features[path] for path in plan.feature_paths), *state, *flags]

    def search(self, features: Sequence[Tensor], x: Tensor) -> Maps:
        if self.state_count and x.shape[-1] != self.search_px:
            raise ValueError(f"A network with state runs only at search_px={self.search_px}.")
        if len(x) == 1:
            return self._search_crop(features, x)
        results = [self._search_crop(features, crop) for crop in x.split(1)]
        return {name: torch.cat([maps[name] for maps in results]) for name in results[0]}

    def run_original(self, crops: Crops) -> list[Maps]:
        """Return the result of `search` that is expected on each frame, from the module's own consecutive calls."""
        with self._preserve_module():
            self.runner.call_template(self._normalize(crops.template), self._normalize(crops.online_template))
            results = []
            for search in crops.searches:
                maps = self.convert_outputs(self.runner.call_search(self._normalize(search)), self._collect_tensors())
                results.append({name: tensor.clone() for name, tensor in maps.items()})
        return results

    def convert_outputs(self, outputs: Outputs, tensors: Tensors) -> Maps:
        """Return the decoder's maps from the module's `outputs`, and the next state from its stored `tensors`."""
        maps = {name: _reshape_to_map(outputs[key]) for name, key in self.outputs.items()}
        paths = self.plan.state_paths
        return maps | {_get_next_state_name(index): _add_batch_axis(tensors[path]) for index, path in enumerate(paths)}

    def _search_crop(self, inputs: Sequence[Tensor], x: Tensor) -> Maps:
        plan, search = self.plan, self._normalize(x)
        features = dict(zip(plan.feature_paths, inputs, strict=False))
        state = {
            path: tensor.reshape(plan.steady_step.values[path].shape)
            for path, tensor in zip(plan.state_paths, inputs[len(features) :], strict=False)
        }
        maps = self._run_step(plan.steady_step, features | state, search)
        if plan.first_frame is not FirstFrame.SELECTED:
            return maps
        first_maps, is_first = self._run_step(plan.first_step, features, search), inputs[-1].reshape(1) > 0.5
        maps = {name: torch.where(is_first, first_maps[name], tensor) for name, tensor in maps.items()}
        return maps | {_get_next_state_name(len(state)): inputs[-1] * 0}

    def _run_step(self, step: Step, tensors: Tensors, search: Tensor) -> Maps:
        """Run the search call on the module as it was at `step`, with copies of `tensors` replacing its own."""
        copies = {path: tensors.get(path, value).to(search.device, copy=True) for path, value in step.values.items()}
        with self._preserve_module():
            step.snapshot.restore(self.plan.mutable_paths, copies)
            return self.convert_outputs(self.runner.call_search(search), self._collect_tensors())

    def _normalize(self, pixels: Tensor) -> Tensor:
        scaling = self._buffers["scaling"]
        # A model may call `view` on a crop, which needs the memory layout that its own tracker gives it.
        return (pixels if scaling is None else pixels * scaling[0] + scaling[1]).contiguous()

    def _collect_tensors(self) -> Tensors:
        return Snapshot(self.runner.scope, self.plan.mutable_paths).tensors

    @contextmanager
    def _preserve_module(self) -> Iterator[None]:
        """Give the module copies of its mutable tensors, and restore it on exit."""
        paths = self.plan.mutable_paths
        snapshot = Snapshot(self.runner.scope, paths)
        try:
            snapshot.restore(paths, {path: tensor.clone() for path, tensor in snapshot.tensors.items()})
            yield
        finally:
            snapshot.restore(paths)


def _get_next_state_name(index: int) -> str:
    return f"{NEXT_PREFIX}{STATE_PREFIX}{index}"


def _add_batch_axis(tensor: Tensor) -> Tensor:
    """Return `tensor` with a first axis of 1, along which engines join the results of several crops."""
    return tensor if tensor.ndim > 1 and len(tensor) == 1 else tensor.reshape(1, *(tensor.shape or (1,)))


def _reshape_to_map(output: Tensor) -> Tensor:
    shape = compute_map_shape(tuple(output.shape))
    return output if output.ndim == 4 or shape is None else output.reshape(-1, shape[1]).T.reshape(shape)
