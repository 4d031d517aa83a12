"""ResNet-50 with torchvision's key names and the stride-8 geometry of SiamRPN++ and SiamCAR."""

import torch.nn.functional as F
from torch import Tensor, nn


class Bottleneck(nn.Module):
    def __init__(self, in_channels: int, width: int, stride: int, dilation: int, shortcut_kernel: int | None) -> None:
        super().__init__()
        padding = 0 if stride == 2 else dilation
        self.conv1 = nn.Conv2d(in_channels, width, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, stride, padding, dilation, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = nn.Conv2d(width, 4 * width, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(4 * width)
        self.downsample: nn.Module = nn.Identity()
        if shortcut_kernel:
            padding = padding if shortcut_kernel == 3 else 0
            self.downsample = nn.Sequential(
                nn.Conv2d(in_channels, 4 * width, shortcut_kernel, stride, padding, dilation, bias=False),
                nn.BatchNorm2d(4 * width),
            )

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.bn1(self.conv1(x)))
        y = F.relu(self.bn2(self.conv2(y)))
        return F.relu(self.bn3(self.conv3(y)) + self.downsample(x))


def _build_layer(
    in_channels: int, width: int, block_count: int, *, stride: int = 1, dilation: int = 1, shortcut: int = 3
) -> nn.Module:
    first_block = Bottleneck(in_channels, width, stride, max(1, dilation // 2), shortcut)
    return nn.Sequential(
        first_block, *(Bottleneck(4 * width, width, 1, dilation, None) for _ in range(block_count - 1))
    )


class ResNet50(nn.Module):
    """Returns the outputs of `layer2`, `layer3` and `layer4`, with 8, 16 and 32 times `width` channels."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, width, 7, 2, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.layer1 = _build_layer(width, width, 3, shortcut=1)
        self.layer2 = _build_layer(4 * width, 2 * width, 4, stride=2)
        self.layer3 = _build_layer(8 * width, 4 * width, 6, dilation=2)
        self.layer4 = _build_layer(16 * width, 8 * width, 3, dilation=4)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, 2, 1)
        layer2_output = self.layer2(self.layer1(x))
        layer3_output = self.layer3(layer2_output)
        return layer2_output, layer3_output, self.layer4(layer3_output)
