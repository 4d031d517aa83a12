"""Weight initialization for training."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from siamedge.models.architectures.siamcar import SiamCAR
from siamedge.models.base import TrackerModel
from siamedge.models.checkpoint import load_strictly
from siamedge.runtime.errors import CheckpointError, InputError, import_optional, summarize_error

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@torch.no_grad()
def initialize_weights(model: TrackerModel, pretrained: str | None) -> None:
    """Initialize the weights of `model` in place.

    Args:
        model: A built-in network.
        pretrained: A Hugging Face model name or a safetensors file for a ResNet-50 backbone. SiamFC ignores it.

    Raises:
        InputError: If `pretrained` cannot be loaded or does not fit the backbone.
    """
    network = model.network
    if not isinstance(network, SiamCAR):
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.xavier_uniform_(layer.weight)
        return
    head = network.car_head
    for layer in head.modules():
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            nn.init.normal_(layer.weight, std=0.01)
            layer.bias.fill_(3.0 if layer is head.bbox_pred else 0.0)  # Boxes start 40 pixels wide, not 2.
    if pretrained:
        _load_imagenet(network.backbone, pretrained)


def _load_imagenet(backbone: nn.Module, source: str) -> None:
    """Load ImageNet weights, converted for unnormalized BGR input and 3×3 shortcut convolutions."""
    hub, safetensors = import_optional("huggingface_hub", "train"), import_optional("safetensors.torch", "train")
    try:
        weights = safetensors.load_file(
            source if Path(source).is_file() else hub.hf_hub_download(source, "model.safetensors")
        )
        mean, std = (255 * torch.tensor(values).view(1, 3, 1, 1) for values in (IMAGENET_MEAN, IMAGENET_STD))
        stem = weights["conv1.weight"] / std
        weights["bn1.running_mean"] += (stem * mean).sum((1, 2, 3))
        weights["conv1.weight"] = stem.flip(1)
        for key in (f"layer{stage}.0.downsample.0.weight" for stage in (2, 3, 4)):
            weights[key] = F.pad(weights[key], (1, 1, 1, 1))
    except Exception as error:  # The hub's and safetensors' errors share no base class.
        raise InputError(
            f"Cannot load the ResNet-50 '{source}': {summarize_error(error)}. Set pretrained to a file, or to null."
        ) from error
    try:
        load_strictly(backbone, weights, ("fc.",))
    except CheckpointError as error:
        raise InputError(f"'{source}' does not fit this backbone: {error}. Set pretrained=null.") from error
