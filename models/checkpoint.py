"""Finding the state dict in a checkpoint, and loading it into a network."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from siamedge.models.unpickling import load_torch_file
from siamedge.runtime.errors import CheckpointError

STATE_KEYS = ("state_dict", "model_state_dict", "model", "net")
# DataParallel wraps the whole network. torch.compile may wrap any submodule.
WRAPPER_SEGMENTS = re.compile(r"^((module|_orig_mod)\.)+|(?<=\.)_orig_mod\.")
MAX_PREFIX_DEPTH = 3


@dataclass(frozen=True)
class Checkpoint:
    """A state dict, and the structure and tracking settings that were saved with it."""

    tensors: dict[str, Tensor]
    settings: Mapping[str, Any]


def read_checkpoint(path: Path) -> Checkpoint:
    """Return a bare or wrapped state dict in FP32, with normalized keys, and the settings saved beside it.

    Raises:
        CheckpointError: If the file is unreadable or holds no state dict.
    """
    content, ignored_types = load_torch_file(path)
    state, settings = content, dict[str, Any]()
    if isinstance(content, Mapping):
        state = next(
            (content[key] for key in STATE_KEYS if isinstance(content.get(key), Mapping) and content[key]), content
        )
        settings = content.get("settings", {}) if state is not content else {}
    if not isinstance(state, Mapping) or not state or not all(isinstance(v, Tensor) for v in state.values()):
        ignored_note = (
            f", and its objects ({ignored_types[0]}) cannot be loaded without running code" if ignored_types else ""
        )
        raise CheckpointError(
            f"{path} holds no state dict{ignored_note}. Save the model's state_dict(), bare or under 'state_dict'."
        )
    if not isinstance(settings, Mapping):
        raise CheckpointError(f"{path}: 'settings' is not a dictionary. Save it as one, or leave it out.")
    tensors = {normalize_key(str(k)): v.float() if v.is_floating_point() else v for k, v in state.items()}
    # The placeholder of a Namespace holds its values as attributes.
    return Checkpoint(tensors, {**getattr(settings, "__dict__", {}), **settings})


def normalize_key(key: str) -> str:
    """Remove the segments that DataParallel and torch.compile add to a state dict's key."""
    return WRAPPER_SEGMENTS.sub("", key)


def remove_owner_prefix(tensors: dict[str, Tensor], is_match: Callable[[dict[str, Tensor]], bool]) -> dict[str, Tensor]:
    """Remove the prefix of a module that owns the network, such as the `model.` of a LightningModule.

    Args:
        tensors: The checkpoint's state dict.
        is_match: Whether a state dict has the network's keys.

    Returns:
        The state dict without the shortest majority prefix whose removal gives a match, or unchanged if there is none.
        Keys outside the prefix are kept, so that strict loading reports them.
    """
    for depth in range(MAX_PREFIX_DEPTH + 1):
        ((prefix, _),) = Counter(".".join([*key.split(".")[:depth], ""]) for key in tensors).most_common(1)
        renamed = {key.removeprefix(prefix): value for key, value in tensors.items()}
        if len(renamed) == len(tensors) and is_match(renamed):
            return renamed
    return tensors


def load_strictly(network: nn.Module, tensors: Mapping[str, Tensor], unused_prefixes: tuple[str, ...] = ()) -> None:
    """Load `tensors` into `network`, ignoring keys that start with one of `unused_prefixes`.

    Raises:
        CheckpointError: If keys are missing or unexpected, or tensors have the wrong shape or are not finite.
    """
    expected = network.state_dict()
    # Only training reads these counters, and old releases of PyTorch did not save them.
    counters = {key: torch.tensor(0) for key in expected if key.endswith("num_batches_tracked")}
    provided = counters | {key: value for key, value in tensors.items() if not key.startswith(unused_prefixes)}
    problems = {
        "missing": [key for key in expected if key not in provided],
        "unexpected": [key for key in provided if key not in expected],
        "of the wrong shape": [
            f"{key} {tuple(provided[key].shape)} for {tuple(value.shape)}"
            for key, value in expected.items()
            if key in provided and provided[key].shape != value.shape
        ],
        "with NaN or infinity": [
            key for key, value in provided.items() if not np.isfinite(value.detach().numpy()).all()
        ],
    }
    messages = [
        f"keys {problem}: {', '.join(keys[:5])}{f' and {len(keys) - 5} more' if len(keys) > 5 else ''}"
        for problem, keys in problems.items()
        if keys
    ]
    if messages:
        raise CheckpointError("; ".join(messages))
    network.load_state_dict(provided, assign=any(value.is_meta for value in expected.values()))
