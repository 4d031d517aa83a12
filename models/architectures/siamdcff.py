"""SiamDCFF: SiamCAR with windowed, then deformable, attention over the correlation map."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from siamedge.models.architectures.siamcar import SiamCAR, SiamCARConfig
from siamedge.models.base import StateDictInspector
from siamedge.runtime.errors import InputError


class SiamDCFFConfig(SiamCARConfig):
    mlp_width: PositiveInt = 3072
    dynamic_blocks: NonNegativeInt = 1
    offset_groups: PositiveInt = 6
    heads: PositiveInt = 24
    window: PositiveInt = 5
    offset_range: PositiveFloat = 2.0
    reference_stride: Annotated[int, Field(ge=1, le=2)] = 1

    @model_validator(mode="after")
    def _check_channel_divisibility(self) -> "SiamDCFFConfig":
        for name in ("heads", "offset_groups"):
            if 3 * self.channels % getattr(self, name):
                raise ValueError(f"{name} must divide the {3 * self.channels} channels")
        return self


class TransformerBlock(nn.Module):
    """A pre-norm transformer block on the (N, tokens, C) cells of a square map. Subclasses implement `mix_tokens`."""

    def __init__(self, structure: SiamDCFFConfig) -> None:
        super().__init__()
        channels = 3 * structure.channels
        self.heads = structure.heads
        self.norm1 = nn.LayerNorm(channels)
        self.proj = nn.Linear(channels, channels)
        self.norm2 = nn.LayerNorm(channels)
        self.mlp = nn.Sequential(
            nn.Linear(channels, structure.mlp_width), nn.GELU(), nn.Linear(structure.mlp_width, channels)
        )

    def mix_tokens(self, x: Tensor) -> Tensor:
        """Return the attention output for the normalized tokens `x`, before the output projection."""
        raise NotImplementedError

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Apply multi-head attention to (N, tokens, C) queries, keys and values."""
        q, k, v = (tokens.unflatten(2, (self.heads, -1)).transpose(1, 2) for tokens in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.proj(self.mix_tokens(self.norm1(x)))
        return x + self.mlp(self.norm2(x))


class WindowAttentionBlock(TransformerBlock):
    """Self-attention within non-overlapping square windows."""

    def __init__(self, structure: SiamDCFFConfig) -> None:
        super().__init__(structure)
        self.window = structure.window
        self.qkv = nn.Linear(3 * structure.channels, 9 * structure.channels)

    def mix_tokens(self, x: Tensor) -> Tensor:
        side, channels = math.isqrt(x.shape[1]), x.shape[2]
        if side % self.window:
            raise InputError(f"window={self.window} does not divide the {side}×{side} map. Set one that does.")
        windows_per_side = side // self.window
        windows = x.reshape(-1, windows_per_side, self.window, windows_per_side, self.window, channels).transpose(2, 3)
        mixed = self.attend(*self.qkv(windows.reshape(-1, self.window**2, channels)).chunk(3, dim=2))
        return mixed.reshape(windows.shape).transpose(2, 3).reshape(x.shape)


class DeformableAttentionBlock(TransformerBlock):
    """Attention to keys and values that are sampled at learned offsets from a reference grid."""

    def __init__(self, structure: SiamDCFFConfig) -> None:
        super().__init__(structure)
        channels = 3 * structure.channels
        self.group_width = channels // structure.offset_groups
        self.offset_range = structure.offset_range
        self.stride = structure.reference_stride
        self.q, self.k, self.v = (nn.Linear(channels, channels) for _ in range(3))
        # At stride 2, no padding leaves ⌊25/2⌋² reference points, on the odd cells.
        self.offset_conv = nn.Conv2d(
            self.group_width, self.group_width, 3, self.stride, padding=2 - self.stride, groups=self.group_width
        )
        self.offset_norm = nn.LayerNorm(self.group_width)
        self.offset_proj = nn.Linear(self.group_width, 2, bias=False)

    def _split_groups(self, x: Tensor) -> Tensor:
        side = math.isqrt(x.shape[1])
        return x.transpose(1, 2).reshape(-1, self.group_width, side, side)

    def mix_tokens(self, x: Tensor) -> Tensor:
        batch, side, channels = x.shape[0], math.isqrt(x.shape[1]), x.shape[2]
        queries = self.q(x)
        hidden = self.offset_norm(self.offset_conv(self._split_groups(queries)).flatten(2).transpose(1, 2))
        offset_cells = self.offset_range * torch.tanh(self.offset_proj(F.gelu(hidden)))
        cells = torch.arange(math.isqrt(hidden.shape[1]), device=x.device) * self.stride + (self.stride - 1)
        reference_cells = torch.stack(torch.meshgrid(cells, cells, indexing="xy"), dim=-1).float()
        grid = (reference_cells + offset_cells.unflatten(1, reference_cells.shape[:2])) * (2 / (side - 1)) - 1
        samples = (
            F.grid_sample(self._split_groups(x), grid, align_corners=True).reshape(batch, channels, -1).transpose(1, 2)
        )
        return self.attend(queries, self.k(samples), self.v(samples))


class FeatureFusion(nn.Module):
    def __init__(self, structure: SiamDCFFConfig) -> None:
        super().__init__()
        self.local = WindowAttentionBlock(structure)
        self.dynamic = nn.Sequential(*(DeformableAttentionBlock(structure) for _ in range(structure.dynamic_blocks)))

    def forward(self, x: Tensor) -> Tensor:
        return self.dynamic(self.local(x.flatten(2).transpose(1, 2))).transpose(1, 2).reshape(x.shape)


class SiamDCFF(SiamCAR):
    """SiamCAR with `FeatureFusion` between the correlation and the head."""

    config_class = SiamDCFFConfig

    def __init__(self, structure: SiamDCFFConfig) -> None:
        super().__init__(structure)
        self.fusion = FeatureFusion(structure)

    @staticmethod
    def matches_state_dict(weights: StateDictInspector) -> bool:
        return weights.has_prefix("car_head.") and weights.has_prefix("fusion.")

    @staticmethod
    def read_structure(weights: StateDictInspector) -> dict[str, Any]:
        inferred = SiamCAR.read_structure(weights)
        inferred["mlp_width"] = weights.get_shape("fusion.local.mlp.0.weight", rank=2)[0]
        inferred["dynamic_blocks"] = weights.count_children("fusion.dynamic")
        if inferred["dynamic_blocks"]:
            inferred["offset_groups"] = (
                3 * inferred["channels"] // weights.get_shape("fusion.dynamic.0.offset_conv.weight")[0]
            )
        return inferred

    @staticmethod
    def get_required_settings(inferred: Mapping[str, Any]) -> tuple[str, ...]:
        return ("heads", "window", *(("offset_range", "reference_stride") if inferred["dynamic_blocks"] else ()))
