"""NanoTrack v1 to v3: a truncated MobileNetV3-Small, pixel-wise correlation, and two depthwise-separable towers."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from siamedge.models.base import BuiltInNetwork, Maps, StateDictInspector, correlate_depthwise, correlate_pixels
from siamedge.runtime.bundle.settings import FrozenModel, PointsSettings

# kernel, stride, hidden width, squeezed width (0 for no SE), output width
BLOCKS = (
    (3, 2, 16, 8, 16),
    (3, 2, 72, 0, 24),
    (3, 1, 88, 0, 24),
    (5, 2, 96, 24, 40),
    (5, 1, 240, 64, 40),
    (5, 1, 240, 64, 40),
    (5, 1, 120, 32, 48),
    (5, 1, 144, 40, 48),
    (5, 1, 288, 72, 96),
)
TEMPLATE_POSITIONS = 64
# window influence, penalty k, size rate
PUBLISHED_TRACKING = {1: (0.462, 0.148, 0.390), 2: (0.490, 0.150, 0.385), 3: (0.455, 0.138, 0.348)}

Stages = tuple[tuple[PositiveInt, PositiveInt], ...]


class NanoTrackConfig(FrozenModel):
    """Each tower stage is its depthwise kernel and its output width."""

    version: Literal[1, 2, 3]
    cls_stages: Stages
    bbox_stages: Stages


def _build_conv(in_channels: int, out_channels: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel, stride, (kernel - 1) // 2, groups=groups, bias=False)


def _get_head_keys(version: int) -> tuple[str, str, str]:
    """Return the checkpoint names of the classification tower, the box tower and the classification layer."""
    return ("cls_pw_tower", "bbox_pw_tower", "cls_pred") if version == 2 else ("cls_tower", "bbox_tower", "cls_logits")


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, squeezed_channels: int) -> None:
        super().__init__()
        self.fc = nn.Sequential(
            nn.Linear(channels, squeezed_channels), nn.ReLU(), nn.Linear(squeezed_channels, channels), nn.Hardsigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.fc(x.mean((2, 3)))[:, :, None, None]


class InvertedResidual(nn.Module):
    def __init__(self, block_number: int, in_channels: int) -> None:
        super().__init__()
        kernel, stride, hidden_channels, squeezed_channels, out_channels = BLOCKS[block_number - 1]
        activation = nn.ReLU if block_number <= 3 else nn.Hardswish
        depthwise = [
            _build_conv(hidden_channels, hidden_channels, kernel, stride, groups=hidden_channels),
            nn.BatchNorm2d(hidden_channels),
        ]
        excite = SqueezeExcite(hidden_channels, squeezed_channels) if squeezed_channels else nn.Identity()
        if block_number == 1:
            layers = [*depthwise, activation(), excite]
        else:
            layers = [
                _build_conv(in_channels, hidden_channels),
                nn.BatchNorm2d(hidden_channels),
                activation(),
                *depthwise,
                excite,
                activation(),
            ]
        self.conv = nn.Sequential(*layers, _build_conv(hidden_channels, out_channels), nn.BatchNorm2d(out_channels))
        self.residual = stride == 1 and in_channels == out_channels

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv(x) if self.residual else self.conv(x)


class ChannelGate(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.fc1 = nn.Conv2d(channels, channels, 1)
        self.fc2 = nn.Conv2d(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(self.fc2(torch.relu(self.fc1(x.mean((2, 3), keepdim=True)))))


class Correlation(nn.Module):
    """Base class with the 1×1 projections of the kernel and the search features, which v1 lacks."""

    def __init__(self, channels: int, version: int) -> None:
        super().__init__()
        self.conv_kernel, self.conv_search = (
            nn.Sequential(nn.Conv2d(channels, channels, 1), nn.BatchNorm2d(channels)) if version > 1 else nn.Identity()
            for _ in range(2)
        )


class PixelCorrelation(Correlation):
    def __init__(self, channels: int, version: int) -> None:
        super().__init__(channels, version)
        n = TEMPLATE_POSITIONS
        self.CA_layer = ChannelGate(n)
        self.conv: nn.Module = nn.Identity()
        if version == 3:
            self.conv = nn.Sequential(
                _build_conv(n, n, 2, groups=n), nn.BatchNorm2d(n), nn.ReLU6(), nn.Conv2d(n, n, 1), nn.BatchNorm2d(n)
            )

    def forward(self, kernel: Tensor, x: Tensor) -> Tensor:
        return self.conv(self.CA_layer(correlate_pixels(self.conv_search(x), kernel)))


class DepthwiseCorrelation(Correlation):
    def forward(self, kernel: Tensor, x: Tensor) -> Tensor:
        return correlate_depthwise(self.conv_search(x), kernel, padding=1)


def _build_tower(in_channels: int, stages: Stages, version: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for kernel, out_channels in stages:
        depthwise, pointwise = (
            _build_conv(in_channels, in_channels, kernel, groups=in_channels),
            _build_conv(in_channels, out_channels),
        )
        if version == 3:
            layers += [depthwise, nn.BatchNorm2d(in_channels), nn.ReLU6(), pointwise, nn.BatchNorm2d(out_channels)]
        else:
            layers += [depthwise, pointwise, nn.BatchNorm2d(out_channels), nn.ReLU6()]
        in_channels = out_channels
    return nn.Sequential(*layers)


class NanoTrack(BuiltInNetwork):
    """NanoTrack v1, v2 or v3, with the checkpoint keys of its author's releases."""

    config_class = NanoTrackConfig
    unused_prefixes = ("neck.",)

    def __init__(self, structure: NanoTrackConfig) -> None:
        super().__init__()
        self.structure = structure
        version = structure.version
        features: list[nn.Module] = [nn.Sequential(_build_conv(3, 16, 3, 2), nn.BatchNorm2d(16), nn.Hardswish())]
        channels = 16
        for block_number in range(1, 10 if version == 3 else 9):
            features.append(InvertedResidual(block_number, channels))
            channels = BLOCKS[block_number - 1][-1]
        self.backbone = nn.ModuleDict({"features": nn.Sequential(*features)})

        head = self.ban_head = nn.ModuleDict()
        for suffix in ("",) if version == 1 else ("_cls", "_reg"):
            head[f"corr_pw{suffix}"] = PixelCorrelation(channels, version)
            if version == 3:
                head[f"corr_dw{suffix}"] = DepthwiseCorrelation(channels, version)
                head[f"down{suffix}"] = nn.Sequential(nn.Conv2d(TEMPLATE_POSITIONS + channels, channels, 1))
        self._correlations = [name for name in head if name.startswith("corr")]
        cls_tower, bbox_tower, cls_layer = _get_head_keys(version)
        in_channels = channels if version == 3 else TEMPLATE_POSITIONS
        head[cls_tower] = _build_tower(in_channels, structure.cls_stages, version)
        head[bbox_tower] = _build_tower(in_channels, structure.bbox_stages, version)
        head[cls_layer] = nn.Sequential(nn.Conv2d(structure.cls_stages[-1][1], 2, 1))
        head["bbox_pred"] = nn.Sequential(nn.Conv2d(structure.bbox_stages[-1][1], 4, 1))

    @staticmethod
    def matches_state_dict(weights: StateDictInspector) -> bool:
        return weights.has_prefix("ban_head.") and weights.has_prefix("backbone.features.")

    @staticmethod
    def read_structure(weights: StateDictInspector) -> dict[str, Any]:
        version = 3 if weights.has_prefix("ban_head.corr_dw") else 2 if weights.has_prefix("ban_head.corr_pw_") else 1
        period, pointwise = (5, 3) if version == 3 else (4, 1)
        inferred: dict[str, Any] = {"version": version}
        for name, tower in zip(("cls_stages", "bbox_stages"), _get_head_keys(version), strict=False):
            key = f"ban_head.{tower}"
            inferred[name] = tuple(
                (
                    weights.get_shape(f"{key}.{first_index}.weight")[2],
                    weights.get_shape(f"{key}.{first_index + pointwise}.weight")[0],
                )
                for first_index in range(0, max(1, weights.count_children(key)), period)
            )
        return inferred

    def get_default_tracking_settings(self) -> PointsSettings:
        window, penalty_k, size_rate = PUBLISHED_TRACKING[self.structure.version]
        return PointsSettings(window_influence=window, penalty_k=penalty_k, size_rate=size_rate)

    def template(self, z: Tensor) -> Sequence[Tensor]:
        z = self.backbone["features"](z)
        return [
            self.ban_head.get_submodule(f"{name}.conv_kernel")(z[:, :, 2:6, 2:6] if "_dw" in name else z)
            for name in self._correlations
        ]

    def search(self, features: Sequence[Tensor], x: Tensor) -> Maps:
        x, head, version = self.backbone["features"](x), self.ban_head, self.structure.version
        correlation_maps = {
            name: head[name](kernel, x) for name, kernel in zip(self._correlations, features, strict=True)
        }

        def compute_tower_input(branch: str) -> Tensor:
            if version == 3:
                return head[f"down_{branch}"](
                    torch.cat([correlation_maps[f"corr_pw_{branch}"], correlation_maps[f"corr_dw_{branch}"]], 1)
                )
            return correlation_maps["corr_pw" if version == 1 else f"corr_pw_{branch}"]

        cls_tower, bbox_tower, cls_layer = _get_head_keys(version)
        return {
            "cls": head[cls_layer](head[cls_tower](compute_tower_input("cls"))),
            "loc": head["bbox_pred"](head[bbox_tower](compute_tower_input("reg"))).exp(),
        }
