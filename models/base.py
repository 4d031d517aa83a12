"""The interface between a network and export, training and the PyTorch engine."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from siamedge.runtime.bundle.settings import FrozenModel, TrackingSettings
from siamedge.runtime.errors import CheckpointError

Maps = dict[str, Tensor]


class StateDictInspector:
    """Queries on a state dict, from which an architecture infers its structure."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors

    def has_prefix(self, prefix: str) -> bool:
        """Return whether any key starts with `prefix`."""
        return any(key.startswith(prefix) for key in self.tensors)

    def get_shape(self, key: str, rank: int = 4) -> tuple[int, ...]:
        """Return the shape of the tensor `key`.

        Raises:
            CheckpointError: If the tensor is missing, is empty, or does not have `rank` dimensions.
        """
        if key not in self.tensors:
            raise CheckpointError(f"key {key} is missing")
        shape = tuple(self.tensors[key].shape)
        if len(shape) != rank or 0 in shape:
            raise CheckpointError(f"key {key} has shape {shape}, but should have {rank} dimensions")
        return shape

    def count_children(self, prefix: str) -> int:
        """Return the length of the `nn.Sequential` at `prefix`: its highest index in the keys, plus one."""
        matches = (re.match(rf"{re.escape(prefix)}\.(\d{{1,3}})\.", key) for key in self.tensors)
        return max((int(match[1]) + 1 for match in matches if match), default=0)


class SiameseNetwork(nn.Module):
    """A network that takes float (N, 3, H, W) crops with values from 0 to 255, in the channel order `color`."""

    color: Literal["bgr", "rgb"] = "bgr"
    has_online_template = False
    state_count = 0
    """How many of the last template features are state. `search` returns their next values after the maps."""

    def template(self, z: Tensor) -> Sequence[Tensor]:
        """Return the features of the template crop `z`. The name is pysot's."""
        raise NotImplementedError

    def encode_templates(self, z: Tensor, online_z: Tensor) -> Sequence[Tensor]:
        """Return the features of the template crop `z` and, if `has_online_template`, of the crop `online_z`."""
        return self.template(z)

    def move_to_device(self, device: str) -> None:
        """Move every tensor of the network to `device`."""
        self.to(device)

    def search(self, features: Sequence[Tensor], x: Tensor) -> Maps:
        """Return the output maps, by name, for the template `features` and the search crops `x`."""
        raise NotImplementedError

    def forward(self, z: Tensor, x: Tensor) -> Maps:
        return self.search(self.template(z), x)

    def convert_opencv_crops(self, crops: Tensor) -> Tensor:
        """Convert uint8 (N, H, W, BGR) crops to the network's input format."""
        planes = crops.float().permute(0, 3, 1, 2)
        return planes[:, [2, 1, 0]] if self.color == "rgb" else planes


class BuiltInNetwork(SiameseNetwork):
    """A family of networks that is detected from a checkpoint, and built from an instance of `config_class`."""

    config_class: ClassVar[type[FrozenModel]]
    unused_prefixes: ClassVar[tuple[str, ...]] = ()
    structure: Any

    @staticmethod
    def matches_state_dict(weights: StateDictInspector) -> bool:
        """Return whether `weights` has the keys of this family."""
        raise NotImplementedError

    @staticmethod
    def read_structure(weights: StateDictInspector) -> dict[str, Any]:
        """Return the fields of `config_class` that can be inferred from `weights`."""
        raise NotImplementedError

    @staticmethod
    def get_required_settings(inferred: Mapping[str, Any]) -> tuple[str, ...]:
        """Return the fields of `config_class` that the user must supply, given the `inferred` ones."""
        return ()

    def get_default_tracking_settings(self) -> TrackingSettings:
        """Return the published tracking settings of this network."""
        raise NotImplementedError


@dataclass(frozen=True)
class TrackerModel:
    """A network with its weights and tracking settings."""

    name: str
    network: SiameseNetwork
    tracking_settings: TrackingSettings
    structure: Mapping[str, Any] = field(default_factory=dict)
    checkpoint_sha256: str | None = None

    @property
    def parameters(self) -> int:
        """The number of parameters, as in the manifest's field of this name."""
        return sum(parameter.numel() for parameter in self.network.parameters())


def correlate(x: Tensor, z: Tensor) -> Tensor:
    """Cross-correlate search features `x` with templates `z`, summing over channels. One template is broadcast."""
    if z.shape[0] == 1:
        return F.conv2d(x, z)
    return F.conv2d(x.flatten(0, 1)[None], z, groups=z.shape[0]).transpose(0, 1)


def correlate_depthwise(x: Tensor, z: Tensor, padding: int = 0) -> Tensor:
    """Cross-correlate each channel of the search features `x` with the same channel of the templates `z`."""
    kernels = z.flatten(0, 1)[:, None]
    maps = F.conv2d(x.flatten(0, 1)[None], kernels, padding=padding, groups=kernels.shape[0])
    return maps.reshape(*x.shape[:2], *maps.shape[2:])


def correlate_pixels(x: Tensor, z: Tensor) -> Tensor:
    """Return one channel for each position of `z`: its dot product with every position of `x`."""
    return torch.matmul(z.flatten(2).transpose(1, 2), x.flatten(2)).unflatten(2, x.shape[2:])
