"""SiamFC on AlexNet (V1, V2, V3, any widths), and its dual-attention form."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from siamedge.models.base import BuiltInNetwork, Maps, StateDictInspector, correlate
from siamedge.runtime.bundle.settings import FrozenModel, ResponseSettings

RESPONSE_GAIN = 0.001
V2_WIDTHS = (96, 256, 384, 384, 32)
PerStageInts = Annotated[tuple[PositiveInt, ...], Field(min_length=5, max_length=5)]

# The first release of siamfc-pytorch has AlexNet V1 as one nn.Sequential named `feature`.
FLAT_LAYER_NAMES = {
    f"feature.{start + offset}": f"backbone.conv{stage}.{offset}"
    for stage, start in enumerate((0, 4, 8, 11, 14), 1)
    for offset in (0, 1)
}


def rename_flat_keys(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors` with `feature.N.*` keys renamed to those of `SiamFC`, if they have all five convolutions."""
    if not all(f"{layer}.weight" in tensors for layer, name in FLAT_LAYER_NAMES.items() if name.endswith(".0")):
        return tensors
    renamed = {}
    for key, value in tensors.items():
        layer, dot, parameter = key.rpartition(".")
        renamed[f"{FLAT_LAYER_NAMES.get(layer, layer)}{dot}{parameter}"] = value
    return renamed


def _build_norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=1e-6, momentum=0.05)


def _build_stage(in_channels: int, out_channels: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(in_channels, out_channels, kernel, stride, groups=groups), _build_norm(out_channels), nn.ReLU()]


def _is_separable(weights: StateDictInspector) -> bool:
    """Return whether `weights` is the dual-attention network's, whose `conv2` has its normalization at index 2."""
    return weights.has_prefix("backbone.conv2.2.") or weights.has_prefix("backbone.attention")


class SiamFCConfig(FrozenModel):
    widths: PerStageInts = (96, 256, 384, 384, 256)
    groups: PerStageInts = (1, 2, 1, 2, 2)
    last_norm: bool = False
    pool_stride: Annotated[int, Field(ge=1, le=2)] | None = None


class SiamFC(BuiltInNetwork):
    """SiamFC on an AlexNet backbone."""

    config_class = SiamFCConfig
    color = "rgb"

    def __init__(self, structure: SiamFCConfig) -> None:
        super().__init__()
        w, g = structure.widths, structure.groups
        pool_stride = structure.pool_stride or (1 if w == V2_WIDTHS else 2)
        self.structure = structure.model_copy(update={"pool_stride": pool_stride})
        stages = [
            [*_build_stage(3, w[0], 11, stride=2), nn.MaxPool2d(3, 2)],
            [*_build_stage(w[0], w[1], 5, groups=g[1]), nn.MaxPool2d(3, pool_stride)],
            _build_stage(w[1], w[2], 3, groups=g[2]),
            _build_stage(w[2], w[3], 3, groups=g[3]),
            _build_stage(w[3], w[4], 3, groups=g[4])[: 2 if structure.last_norm else 1],
        ]
        self.backbone = nn.Sequential()
        for stage_number, layers in enumerate(stages, 1):
            self.backbone.add_module(f"conv{stage_number}", nn.Sequential(*layers))

    @staticmethod
    def matches_state_dict(weights: StateDictInspector) -> bool:
        return weights.has_prefix("backbone.conv5.0.") and not _is_separable(weights)

    @staticmethod
    def read_structure(weights: StateDictInspector) -> dict[str, Any]:
        shapes = [weights.get_shape(f"backbone.conv{stage_number}.0.weight") for stage_number in range(1, 6)]
        widths = tuple(shape[0] for shape in shapes)
        groups = tuple(
            max(1, in_channels // shape[1]) for in_channels, shape in zip((3, *widths), shapes, strict=False)
        )
        return {"widths": widths, "groups": groups, "last_norm": weights.has_prefix("backbone.conv5.1.")}

    def get_default_tracking_settings(self) -> ResponseSettings:
        return ResponseSettings(stride_px=4 * self.structure.pool_stride)

    def template(self, z: Tensor) -> Sequence[Tensor]:
        return [self.backbone(z)]

    def search(self, features: Sequence[Tensor], x: Tensor) -> Maps:
        return {"response": correlate(self.backbone(x), features[0]) * RESPONSE_GAIN}


class DualAttention(nn.Module):
    """A channel gate, then, for the search crop only, a spatial gate."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden_channels = max(1, channels // 16)
        self.mlp = nn.Sequential(
            nn.Conv2d(channels, hidden_channels, 1, bias=False),
            nn.ReLU(),
            nn.Conv2d(hidden_channels, channels, 1, bias=False),
        )
        self.spatial = nn.Conv2d(2, 1, 7, padding=3, bias=False)

    def forward(self, x: Tensor, is_search: bool) -> Tensor:
        x = x * torch.sigmoid(self.mlp(x.mean((2, 3), keepdim=True)) + self.mlp(x.amax((2, 3), keepdim=True)))
        if is_search:
            x = x * torch.sigmoid(self.spatial(torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)))
        return x


class AttentionSiamFCConfig(FrozenModel):
    widths: PerStageInts = (96, 256, 384, 384, 256)
    attention: bool = True


class AttentionSiamFC(BuiltInNetwork):
    """SiamFC with a depthwise-separable second stage, and `DualAttention` after stages 2 to 4."""

    config_class = AttentionSiamFCConfig
    color = "rgb"

    def __init__(self, structure: AttentionSiamFCConfig) -> None:
        super().__init__()
        self.structure = structure
        w = structure.widths
        stages = [
            [*_build_stage(3, w[0], 11, stride=2), nn.MaxPool2d(3, 2)],
            [nn.Conv2d(w[0], w[0], 5, groups=w[0]), *_build_stage(w[0], w[1], 1), nn.MaxPool2d(3, 1)],
            _build_stage(w[1], w[2], 3),
            _build_stage(w[2], w[3], 3),
            [*_build_stage(w[3], w[4], 3), nn.Conv2d(w[4], w[4], 1)],
        ]
        self.backbone = nn.ModuleDict()
        for stage_number, layers in enumerate(stages, 1):
            self.backbone[f"conv{stage_number}"] = nn.Sequential(*layers)
            if structure.attention and 2 <= stage_number <= 4:
                self.backbone[f"attention{stage_number}"] = DualAttention(w[stage_number - 1])

    @staticmethod
    def matches_state_dict(weights: StateDictInspector) -> bool:
        return weights.has_prefix("backbone.conv5.") and _is_separable(weights)

    @staticmethod
    def read_structure(weights: StateDictInspector) -> dict[str, Any]:
        keys = ("conv1.0", "conv2.1", "conv3.0", "conv4.0", "conv5.0")
        widths = tuple(weights.get_shape(f"backbone.{key}.weight")[0] for key in keys)
        return {"widths": widths, "attention": weights.has_prefix("backbone.attention")}

    def get_default_tracking_settings(self) -> ResponseSettings:
        return ResponseSettings(stride_px=4)

    def _extract_features(self, x: Tensor, is_search: bool) -> Tensor:
        for layer in self.backbone.values():
            x = layer(x, is_search) if isinstance(layer, DualAttention) else layer(x)
        return x

    def template(self, z: Tensor) -> Sequence[Tensor]:
        return [self._extract_features(z, is_search=False)]

    def search(self, features: Sequence[Tensor], x: Tensor) -> Maps:
        return {"response": correlate(self._extract_features(x, is_search=True), features[0]) * RESPONSE_GAIN}
