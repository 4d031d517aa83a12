"""The PyTorch reference of `bench`."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from siamedge.models.base import TrackerModel
from siamedge.models.engine import create_torch_network
from siamedge.runtime.inference.network import LoadedNetwork


def count_macs(model: TrackerModel) -> dict[str, int]:
    """Return each branch's MACs by PyTorch's counter, which counts attention only in the math kernel."""
    network, tracking = model.network, model.tracking_settings
    z, x = (torch.zeros(1, 3, side, side) for side in (tracking.template_px, tracking.search_px))
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
        with FlopCounterMode(display=False) as template:
            features = network.encode_templates(z, z)
        with FlopCounterMode(display=False) as search:
            network.search(features, x)
    return {"template": template.get_total_flops() // 2, "search": search.get_total_flops() // 2}


def create_reference_network(model: TrackerModel, threads: int | None, on_gpu: bool) -> LoadedNetwork:
    """Return the PyTorch network of `model`, on the GPU if `on_gpu` and CUDA is available."""
    if threads:
        torch.set_num_threads(threads)
    on_gpu = on_gpu and torch.cuda.is_available()
    network = create_torch_network(model, "cuda" if on_gpu else "cpu")
    network.label = "pytorch-cuda" if on_gpu else "pytorch"
    return network
