import torch
import torch.nn.functional as F
from torch import nn

TOY_SPEC = {"decoder": "response", "color": "rgb"}


class Toy(nn.Module):
    """Matches smoothed colors, which is enough to follow a generated target. It needs no training."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.pool = nn.Conv2d(3, 8, 7, 4)
        self.mix = nn.Conv2d(8, 8, 3, bias=False)
        with torch.no_grad():
            self.pool.weight[:] = torch.randn(8, 3, 1, 1) / (49 * 64)
            self.pool.bias[:] = -128 * self.pool.weight.sum((1, 2, 3))
            self.mix.weight -= self.mix.weight.mean((2, 3), keepdim=True)

    def extract_features(self, crop):
        return torch.tanh(4 * self.mix(torch.tanh(self.pool(crop))))

    def forward(self, z, x):
        return F.conv2d(self.extract_features(x), self.extract_features(z)[:, :, 6:-6, 6:-6])[:, :, 6:-6, 6:-6]
