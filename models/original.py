"""Loading the PyTorch model that a bundle was exported from."""

from pathlib import Path

from siamedge.models.base import TrackerModel
from siamedge.models.custom import load_custom_model
from siamedge.models.registry import FAMILIES, load_model
from siamedge.models.spec import read_spec
from siamedge.runtime.bundle.manifest import Manifest
from siamedge.runtime.errors import InputError
from siamedge.runtime.files import hash_file


def load_original_model(manifest: Manifest, checkpoint: str | Path, model: str | None = None) -> TrackerModel:
    """Load `checkpoint` with the settings in `manifest`.

    Args:
        manifest: The bundle's manifest.
        checkpoint: The file that the bundle was exported from.
        model: The `package.module:factory` of a custom network. A bundle never names code to run.

    Raises:
        InputError: If the bundle was exported from another file, or a custom network has no `model`.
        CheckpointError: If `checkpoint` is unreadable or does not fit the network.
    """
    entry, path = manifest.model, Path(checkpoint)
    if path.is_file() and hash_file(path) != entry.checkpoint_sha256:
        raise InputError(f"The bundle was not exported from {path}. Give the checkpoint that it came from.")
    settings = entry.structure | manifest.tracking.model_dump()
    if model and ":" in model:
        return load_custom_model(path, model, read_spec(settings | {"color": entry.color, "ignored_outputs": None}))
    if entry.name not in FAMILIES:
        raise InputError(f"{entry.name} is not a built-in network. Give its package.module:factory as `model`.")
    return load_model(path, entry.name, settings)
