"""SiamCAR: ResNet-50, depthwise correlation, and an anchor-free head with centerness."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from siamedge.models.architectures.resnet import ResNet50
from siamedge.models.base import BuiltInNetwork, Maps, StateDictInspector, correlate_depthwise
from siamedge.runtime.bundle.settings import CenternessSettings, FrozenModel

KERNEL_SIZE = 7


class SiamCARConfig(FrozenModel):
    backbone_width: PositiveInt = 64
    channels: Annotated[int, Field(gt=0, multiple_of=32)] = 256


class AdjustLayer(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.downsample = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 1, bias=False), nn.BatchNorm2d(out_channels)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.downsample(x)


def _build_tower(channels: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(4):
        layers += [nn.Conv2d(channels, channels, 3, padding=1), nn.GroupNorm(32, channels), nn.ReLU()]
    return nn.Sequential(*layers)


class CARHead(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.cls_tower = _build_tower(channels)
        self.bbox_tower = _build_tower(channels)
        self.cls_logits = nn.Conv2d(channels, 2, 3, padding=1)
        self.bbox_pred = nn.Conv2d(channels, 4, 3, padding=1)
        self.centerness = nn.Conv2d(channels, 1, 3, padding=1)

    def forward(self, x: Tensor) -> Maps:
        cls_features = self.cls_tower(x)
        distances = self.bbox_pred(self.bbox_tower(x)).float().exp()
        return {"cls": self.cls_logits(cls_features), "loc": distances, "cen": self.centerness(cls_features)}


class SiamCAR(BuiltInNetwork):
    """SiamCAR, with the checkpoint keys of its authors' code."""

    config_class = SiamCARConfig

    def __init__(self, structure: SiamCARConfig) -> None:
        super().__init__()
        self.structure = structure
        width, channels = structure.backbone_width, structure.channels
        self.backbone = ResNet50(width)
        self.neck = nn.ModuleDict({f"downsample{n}": AdjustLayer(width * 2 ** (n + 1), channels) for n in (2, 3, 4)})
        self.fusion: nn.Module = nn.Identity()
        self.down = nn.ConvTranspose2d(3 * channels, channels, 1)
        self.car_head = CARHead(channels)

    @staticmethod
    def matches_state_dict(weights: StateDictInspector) -> bool:
        return weights.has_prefix("car_head.") and not weights.has_prefix("fusion.")

    @staticmethod
    def read_structure(weights: StateDictInspector) -> dict[str, Any]:
        return {
            "backbone_width": weights.get_shape("backbone.conv1.weight")[0],
            "channels": weights.get_shape("down.weight")[1],
        }

    def get_default_tracking_settings(self) -> CenternessSettings:
        return CenternessSettings()

    def _extract_features(self, x: Tensor) -> Tensor:
        levels = zip(self.neck.values(), self.backbone(x), strict=True)
        return torch.cat([adjust(level) for adjust, level in levels], 1)

    def template(self, z: Tensor) -> Sequence[Tensor]:
        features = self._extract_features(z)
        start = (features.shape[2] - KERNEL_SIZE) // 2
        return [features[:, :, start : start + KERNEL_SIZE, start : start + KERNEL_SIZE]]

    def search(self, features: Sequence[Tensor], x: Tensor) -> Maps:
        return self.car_head(self.down(self.fusion(correlate_depthwise(self._extract_features(x), features[0]))))
