"""The training losses."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from siamedge.training.config import TrainingConfig

POSITIVE_RADIUS_PX = 16
# SiamCAR's positive cells lie in this central fraction of the box.
POSITIVE_FRACTION = 0.4


def compute_loss(maps: Mapping[str, Tensor], target: Tensor, stride_px: int, config: TrainingConfig) -> Tensor:
    """Return the scalar loss of a batch.

    Args:
        maps: The network's outputs: `response`, or `cls`, `loc` and `cen`.
        target: (N, 4) in crop pixels: the box center relative to the search crop's center, and the box size.
        stride_px: The stride of the maps.
        config: Supplies `class_loss` and `iou_weight`.
    """
    maps = {name: tensor.float() for name, tensor in maps.items()}
    score_map_size = next(iter(maps.values())).shape[-1]
    offsets_px = (torch.arange(score_map_size, device=target.device) - (score_map_size - 1) / 2) * stride_px
    points = torch.stack(torch.meshgrid(offsets_px, offsets_px, indexing="xy"))
    return (_compute_response_loss if "response" in maps else _compute_centerness_loss)(
        maps, points, target[:, :, None, None], config
    )


def _compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1)


def compute_class_loss(logits: Tensor, positive: Tensor, config: TrainingConfig) -> Tensor:
    """Return the focal loss, or the cross-entropy with equal total weight on positive and negative cells."""
    entropy = F.binary_cross_entropy_with_logits(logits, positive.float(), reduction="none")
    if config.class_loss == "focal":
        weights = torch.where(positive, 0.25, 0.75) * (1 - torch.exp(-entropy)) ** 2
        return (weights * entropy).sum() / positive.sum().clamp(min=1)
    return (_compute_weighted_mean(entropy, positive) + _compute_weighted_mean(entropy, ~positive)) / 2


def _compute_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the IoU of boxes given on axis 1 as left, top, right and bottom distances from a common point."""

    def compute_area(distances: Tensor) -> Tensor:
        return (distances[:, :2] + distances[:, 2:]).clamp(min=0).prod(1)

    intersection = compute_area(torch.minimum(first, second))
    return (intersection + 1) / (compute_area(first) + compute_area(second) - intersection + 1)


def _compute_side_distances(points: Tensor, target: Tensor) -> Tensor:
    offset, half = points - target[:, :2], target[:, 2:] / 2
    return torch.cat([half + offset, half - offset], 1)


def _compute_response_loss(
    maps: Mapping[str, Tensor], points: Tensor, target: Tensor, config: TrainingConfig
) -> Tensor:
    """Return SiamFC's loss. The IoU term uses a box of the true size at the response's soft-argmax."""
    response = maps["response"]
    positive = (points - target[:, :2]).norm(dim=1, keepdim=True) <= POSITIVE_RADIUS_PX
    peak = (response.flatten(2).softmax(2).view_as(response) * points).sum((2, 3), keepdim=True)
    iou = _compute_iou(_compute_side_distances(peak, target), target[:, 2:].repeat(1, 2, 1, 1) / 2)
    return compute_class_loss(response, positive, config) + config.iou_weight * (1 - iou).mean()


def _compute_centerness_loss(
    maps: Mapping[str, Tensor], points: Tensor, target: Tensor, config: TrainingConfig
) -> Tensor:
    distances = _compute_side_distances(points, target)
    # The radius is at least half a stride, so that a thin box has a positive cell.
    positive_radius = (POSITIVE_FRACTION / 2 * target[:, 2:]).clamp(min=float(points[0, 0, 1] - points[0, 0, 0]) / 2)
    positive = ((points - target[:, :2]).abs() <= positive_radius).all(1)
    left_top, right_bottom = distances[:, :2].clamp(min=1e-3), distances[:, 2:].clamp(min=1e-3)
    centerness = (torch.minimum(left_top, right_bottom) / torch.maximum(left_top, right_bottom)).prod(1).sqrt()
    box_loss = _compute_weighted_mean(-_compute_iou(maps["loc"], distances).log(), positive * centerness)
    centerness_loss = _compute_weighted_mean(
        F.binary_cross_entropy_with_logits(maps["cen"][:, 0], centerness, reduction="none"), positive
    )
    return (
        compute_class_loss(maps["cls"][:, 1] - maps["cls"][:, 0], positive, config)
        + config.iou_weight * box_loss
        + centerness_loss
    )
