"""The built-in network families: detecting one in a checkpoint, resolving its settings, and loading it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from siamedge.models.architectures.nanotrack import NanoTrack
from siamedge.models.architectures.siamcar import SiamCAR
from siamedge.models.architectures.siamdcff import SiamDCFF
from siamedge.models.architectures.siamfc import AttentionSiamFC, SiamFC, rename_flat_keys
from siamedge.models.base import BuiltInNetwork, StateDictInspector, TrackerModel
from siamedge.models.checkpoint import load_strictly, read_checkpoint, remove_owner_prefix
from siamedge.runtime.errors import CheckpointError, InputError, summarize_error
from siamedge.runtime.files import hash_file

FAMILIES: dict[str, type[BuiltInNetwork]] = {
    "siamfc": SiamFC,
    "siamfc-attention": AttentionSiamFC,
    "siamcar": SiamCAR,
    "siamdcff": SiamDCFF,
    "nanotrack": NanoTrack,
}


def build_model(name: str, settings: Mapping[str, Any], checkpoint_sha256: str | None = None) -> TrackerModel:
    """Build a randomly initialized network.

    Args:
        name: A key of `FAMILIES`.
        settings: Structure and tracking settings. Omitted ones take their defaults.
        checkpoint_sha256: The hash of the checkpoint that the caller will load, for the manifest.

    Raises:
        InputError: If `name` or a setting is unknown or invalid.
    """
    family = _get_family(name)
    structure_keys = family.config_class.model_fields.keys()
    try:
        network = family(
            family.config_class(**{key: value for key, value in settings.items() if key in structure_keys})
        )
        defaults = network.get_default_tracking_settings()
        known_keys = [*structure_keys, *type(defaults).model_fields]
        if unknown_keys := [str(key) for key in settings if key not in known_keys]:
            raise InputError(f"{name} has no setting {', '.join(unknown_keys)}. It has: {', '.join(known_keys)}.")
        overrides = {key: value for key, value in settings.items() if key not in structure_keys}
        tracking = type(defaults).model_validate(defaults.model_dump() | overrides)
    except ValidationError as error:
        raise InputError(f"A setting of {name} is invalid: {summarize_error(error)}.") from error
    if tracking.stride_px != defaults.stride_px:
        raise InputError(f"This {name} has stride_px={defaults.stride_px}, which follows from its layers. Omit it.")
    return TrackerModel(name, network, tracking, network.structure.model_dump(mode="json"), checkpoint_sha256)


def load_model(
    checkpoint: str | Path, name: str | None = None, settings: Mapping[str, Any] | None = None
) -> TrackerModel:
    """Load a built-in network strictly, in evaluation mode.

    Args:
        checkpoint: The path of a `torch.save` file.
        name: A key of `FAMILIES`. By default it is detected from the checkpoint's keys.
        settings: Structure and tracking settings that override those in the checkpoint.

    Raises:
        CheckpointError: If the file is unreadable or does not fit the network.
        InputError: If a setting is invalid, or one that the weights do not determine is missing.
    """
    path = Path(checkpoint)
    content = read_checkpoint(path)
    tensors = rename_flat_keys(
        remove_owner_prefix(content.tensors, lambda state: bool(_detect_family(rename_flat_keys(state))))
    )
    weights, name = StateDictInspector(tensors), name or _detect_family(tensors)
    if name is None:
        raise CheckpointError(
            f"{path} is none of {', '.join(FAMILIES)}: its keys start with {next(iter(content.tensors))}. "
            "For a custom network, set `model` to package.module:factory and give `spec`."
        )
    family, given_settings = _get_family(name), {**content.settings, **(settings or {})}
    try:
        inferred = family.read_structure(weights)
        if missing_settings := [key for key in family.get_required_settings(inferred) if key not in given_settings]:
            raise InputError(
                f"{path}: the weights of {name} do not determine {', '.join(missing_settings)}. "
                "Give the values that it was trained with in `settings`: "
                f"{', '.join(f'{key}=VALUE' for key in missing_settings)}."
            )
        with torch.device("meta"):
            model = build_model(name, inferred | given_settings, hash_file(path))
        load_strictly(model.network, tensors, family.unused_prefixes)
    except CheckpointError as error:
        raise CheckpointError(
            f"{path} does not fit {name}: {error}. Check the file, `model` and `settings`."
        ) from error
    model.network.eval()
    return model


def _detect_family(tensors: Mapping[str, torch.Tensor]) -> str | None:
    return next(
        (name for name, family in FAMILIES.items() if family.matches_state_dict(StateDictInspector(tensors))), None
    )


def _get_family(name: str) -> type[BuiltInNetwork]:
    if name not in FAMILIES:
        raise InputError(f"There is no model '{name}'. Choose one of {', '.join(FAMILIES)}.")
    return FAMILIES[name]
