"""A small SiamRPN++ in the manner of pysot: `template` keeps a list of features, and `track` returns a dict."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def build_block(in_channels: int, out_channels: int, kernel: int, stride: int = 1, padding: int = 0) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel, stride, padding, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(),
    )


class Branch(nn.Module):
    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv_kernel = build_block(channels, channels, 3)
        self.conv_search = build_block(channels, channels, 3)
        self.head = nn.Sequential(build_block(channels, channels, 1), nn.Conv2d(channels, out_channels, 1))

    def forward(self, kernel: Tensor, search: Tensor) -> Tensor:
        kernel, search = self.conv_kernel(kernel), self.conv_search(search)
        batch, channels = kernel.size(0), kernel.size(1)
        search = search.view(1, batch * channels, search.size(2), search.size(3))
        kernel = kernel.view(batch * channels, 1, kernel.size(2), kernel.size(3))
        out = F.conv2d(search, kernel, groups=batch * channels)
        return self.head(out.view(batch, channels, out.size(2), out.size(3)))


class MyTracker(nn.Module):
    def __init__(self, channels: int = 16, anchor_count: int = 5) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            build_block(3, channels, 7, 2), nn.MaxPool2d(3, 2, 1), build_block(channels, channels, 3, 2)
        )
        self.levels = nn.ModuleList(build_block(channels, channels, 3, padding=1) for _ in range(2))
        self.cls = nn.ModuleList(Branch(channels, 2 * anchor_count) for _ in self.levels)
        self.loc = nn.ModuleList(Branch(channels, 4 * anchor_count) for _ in self.levels)
        self.weights = nn.Parameter(torch.ones(len(self.levels)))

    def extract_features(self, image: Tensor) -> list[Tensor]:
        feature_maps = [self.stem(image)]
        for level in self.levels:
            feature_maps.append(level(feature_maps[-1]))
        return feature_maps[1:]

    def template(self, z: Tensor) -> None:
        self.zf = [feature[:, :, 4:11, 4:11] for feature in self.extract_features(z)]

    def track(self, x: Tensor) -> dict[str, Tensor | None]:
        xf, weights = self.extract_features(x), F.softmax(self.weights, 0)

        def compute_weighted_sum(branches: nn.ModuleList) -> Tensor:
            maps = [weights[i] * branch(self.zf[i], xf[i]) for i, branch in enumerate(branches)]
            return torch.stack(maps).sum(0)

        return {"cls": compute_weighted_sum(self.cls), "loc": compute_weighted_sum(self.loc), "mask": None}


def build() -> nn.Module:
    return MyTracker()
