"""The network inputs that a track carries from frame to frame: template features, state and the online template."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from siamedge.runtime.bundle.manifest import NEXT_PREFIX, PEAK_WEIGHTS, STATE_PREFIX
from siamedge.runtime.bundle.settings import BoxSettings
from siamedge.runtime.engines import Arrays
from siamedge.runtime.inference.network import LoadedNetwork


class TrackMemory(NamedTuple):
    """Its arrays are never modified, so keeping a reference saves it and `LocalSearch.bind_memory` restores it."""

    template_crop: np.ndarray
    inputs: Arrays
    """The search graph's inputs other than the crop: the template features and the current state."""
    candidate_crop: np.ndarray
    """The crop that becomes the online template at the end of the current interval."""
    candidate_score: float = 0.0
    frame_count: int = 0
    """The number of frames of the current interval that have been tracked."""


def create_memory(network: LoadedNetwork, template_crop: np.ndarray) -> TrackMemory:
    """Return the memory of a new template, which is also the first online template."""
    inputs, window = network.encode_template(template_crop), network.decoder.peak_window
    if PEAK_WEIGHTS in inputs and window is not None:  # The graph holds the window of the settings at export.
        inputs = {**inputs, PEAK_WEIGHTS: window[None, None]}
    return TrackMemory(template_crop, inputs, template_crop)


def split_outputs(outputs: Arrays, inputs: Arrays) -> tuple[Arrays, Arrays]:
    """Separate a search's maps from its state.

    Args:
        outputs: The search graph's outputs for one or more crops.
        inputs: The inputs that were bound for that search.

    Returns:
        The decoder's maps, and a copy of the first crop's next state under the names of the inputs.
    """
    next_state = {
        name: outputs[NEXT_PREFIX + name].ravel()[: array.size].reshape(array.shape).copy()
        for name, array in inputs.items()
        if name.startswith(STATE_PREFIX)
    }
    if not next_state:
        return outputs, next_state
    return {
        name: array for name, array in outputs.items() if not name.startswith(NEXT_PREFIX + STATE_PREFIX)
    }, next_state


def advance_memory(
    network: LoadedNetwork, memory: TrackMemory, next_state: Arrays, score: float, crop_target: Callable[[], np.ndarray]
) -> TrackMemory:
    """Return the memory for the next frame.

    The online template follows MixFormerV2. At the end of each `online_template_interval`, it becomes the interval's
    best-scoring crop above `online_template_threshold`, or the first template if there is none.

    Args:
        network: Provides the settings and the template graph.
        memory: The memory that this frame was searched with.
        next_state: The state from the search that the track continues from. Empty if the network did not run.
        score: That search's score.
        crop_target: Returns a template crop of the target in this frame. It is called only for a new candidate.

    Raises:
        EngineError: The template graph's outputs are not finite.
    """
    if next_state:
        memory = memory._replace(inputs={**memory.inputs, **next_state})
    settings = network.decoder.settings
    if not isinstance(settings, BoxSettings) or settings.online_template_interval is None:
        return memory
    if score > max(settings.online_template_threshold, memory.candidate_score):
        memory = memory._replace(candidate_crop=crop_target(), candidate_score=score)
    if memory.frame_count + 1 < settings.online_template_interval:
        return memory._replace(frame_count=memory.frame_count + 1)
    encoded = network.encode_template(memory.template_crop, memory.candidate_crop)
    inputs = {name: memory.inputs[name] if name.startswith(STATE_PREFIX) else array for name, array in encoded.items()}
    return TrackMemory(memory.template_crop, inputs, memory.template_crop)
