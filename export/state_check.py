"""Checking the graphs of a network with state or an online template against the module, over consecutive frames."""

from contextlib import closing

import numpy as np
import torch

from siamedge.export.validation import TOLERANCE
from siamedge.models.adapter.factory import generate_tracks
from siamedge.models.adapter.network import CustomModuleAdapter
from siamedge.models.base import TrackerModel
from siamedge.runtime.errors import ExportError
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.inference.probes import find_worst_output_error
from siamedge.runtime.tracking.memory import split_outputs


@torch.no_grad()
def check_consecutive_frames(model: TrackerModel | None, exported: LoadedNetwork) -> None:
    """Compare the maps and the state of `exported` with those of the module's own calls, on two short tracks.

    For any other network, the probes prove as much: its adapter was compared with the module on these tracks.

    Raises:
        ExportError: If a map or a state tensor differs by more than `TOLERANCE`.
    """
    adapter = model and model.network
    if not (model and isinstance(adapter, CustomModuleAdapter)):
        return
    if not adapter.state_count and not adapter.has_online_template:
        return
    tracking = model.tracking_settings
    with closing(exported.search.create_session()) as session:
        for crops in generate_tracks(tracking.template_px, tracking.search_px):
            templates = (_convert_to_opencv(crop, adapter.color) for crop in (crops.template, crops.online_template))
            inputs = exported.encode_template(*templates)
            for frame_index, expected_tensors in enumerate(adapter.run_original(crops)):
                session.bind_template_features(inputs)
                session.crops[0] = _convert_to_opencv(crops.searches[frame_index], adapter.color)
                outputs = session.run()
                expected = {f"{frame_index}/{name}": tensor.numpy() for name, tensor in expected_tensors.items()}
                actual = {f"{frame_index}/{name}": outputs[name] for name in expected_tensors}
                error, key = find_worst_output_error(actual, expected, tracking)
                if error > TOLERANCE:
                    name = key.partition("/")[2]
                    raise ExportError(
                        f"On frame {frame_index + 1}, {adapter.state_descriptions.get(name, f'output {name}')} "
                        f"differs from the source network's by {error:.3g} (tolerance {TOLERANCE}). The trace does not "
                        "reproduce how the model updates it. Assign a new tensor instead of writing in place."
                    )
                inputs = {**inputs, **split_outputs(outputs, inputs)[1]}


def _convert_to_opencv(crop: torch.Tensor, color: str) -> np.ndarray:
    return (crop.flip(1) if color == "rgb" else crop)[0].permute(1, 2, 0).to(torch.uint8).contiguous().numpy()
