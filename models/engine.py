"""PyTorch as an engine, so that the reference shares the runtime's cropping and decoding."""

import numpy as np
import torch

from siamedge.models.base import SiameseNetwork, TrackerModel
from siamedge.runtime.bundle.manifest import ONLINE_TEMPLATE_CROP, STATE_PREFIX
from siamedge.runtime.decoders import create_decoder
from siamedge.runtime.engines import Arrays, CompiledGraph, Session
from siamedge.runtime.inference.encoder import TemplateEncoder
from siamedge.runtime.inference.network import LoadedNetwork


class TorchSession(Session):
    """A session of a `TorchGraph`."""

    def __init__(self, graph: "TorchGraph", count: int) -> None:
        self.crops = np.zeros((count, graph.crop_px, graph.crop_px, 3), np.uint8)
        self._graph = graph
        self._inputs: dict[str, torch.Tensor] = {}

    def bind_template_features(self, tensors: Arrays) -> None:
        self._inputs = {name: torch.tensor(array, device=self._graph.device) for name, array in tensors.items()}

    @torch.inference_mode()
    def run(self, count: int | None = None) -> Arrays:
        network = self._graph.model.network
        crops = torch.from_numpy(self.crops[:count]).to(self._graph.device)
        pixels = network.convert_opencv_crops(crops)
        if self._graph.is_template:
            online_pixels = pixels
            if network.has_online_template:  # As on every engine, an input holds zeros until it is bound.
                online_pixels = network.convert_opencv_crops(self._inputs.get(ONLINE_TEMPLATE_CROP, crops * 0))
            features = network.encode_templates(pixels, online_pixels)
            outputs = dict(zip(_list_feature_names(network, len(features)), features, strict=True))
        else:
            names = _list_feature_names(network, len(self._inputs))
            outputs = network.search([self._inputs[name] for name in names], pixels)
        return {name: tensor.cpu().numpy() for name, tensor in outputs.items()}


def _list_feature_names(network: SiameseNetwork, feature_count: int) -> list[str]:
    """Return the names of the template graph's `feature_count` outputs, which end with the initial state."""
    template_names = [f"template_{index}" for index in range(feature_count - network.state_count)]
    return template_names + [f"{STATE_PREFIX}{index}" for index in range(network.state_count)]


class TorchGraph(CompiledGraph):
    """The template branch or the search branch of a PyTorch model, as a compiled graph."""

    def __init__(self, model: TrackerModel, crop_px: int, *, is_template: bool = False, device: str = "cpu") -> None:
        self.model, self.crop_px, self.is_template, self.device = model, crop_px, is_template, device

    def create_session(self, count: int = 1) -> TorchSession:
        return TorchSession(self, count)


def create_torch_network(model: TrackerModel, device: str = "cpu") -> LoadedNetwork:
    """Move `model` to `device`, put it in evaluation mode, and return it behind the runtime's interface."""
    model.network.move_to_device(device)
    model.network.eval()
    tracking = model.tracking_settings
    with torch.inference_mode():
        z, x = (torch.zeros(1, 3, side, side, device=device) for side in (tracking.template_px, tracking.search_px))
        score_map_size = next(iter(model.network(z, x).values())).shape[-1]
    template = TorchGraph(model, tracking.template_px, is_template=True, device=device)
    search = TorchGraph(model, tracking.search_px, device=device)
    return LoadedNetwork("pytorch", create_decoder(tracking, score_map_size), TemplateEncoder(template), search)
