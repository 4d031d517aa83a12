"""Loading an unmodified custom module as a tracker model."""

import importlib
import sys
from pathlib import Path

from torch import nn

from siamedge.models.adapter.devices import CudaRedirection
from siamedge.models.adapter.errors import describe_user_error
from siamedge.models.adapter.factory import create_adapter, measure_output_shapes
from siamedge.models.adapter.preparation import prepare_module
from siamedge.models.base import TrackerModel
from siamedge.models.checkpoint import load_strictly, normalize_key, read_checkpoint, remove_owner_prefix
from siamedge.models.spec import ModelSpec, create_missing_spec_error
from siamedge.runtime.errors import CheckpointError, InputError, SiamEdgeError
from siamedge.runtime.files import hash_file


def adapt_module(module: nn.Module, spec: ModelSpec | None, checkpoint_sha256: str | None = None) -> TrackerModel:
    """Wrap `module`, whose weights are loaded. It is put in evaluation mode in FP32 on the CPU, and gets `after_load`.

    Raises:
        InputError: If `spec` is None or does not match the module, or `module` fails on the spec's crop sizes.
        ExportError: If the module has state that graphs cannot carry, or is not deterministic.
    """
    prepare_module(module, spec.calls.after_load if spec else "")
    if spec is None:
        raise create_missing_spec_error(measure_output_shapes(module, 127, 255))
    network, spec = create_adapter(module, spec)
    network.eval()
    return TrackerModel(
        type(module).__name__, network, spec.tracking_settings, spec.to_structure(network.outputs), checkpoint_sha256
    )


def load_custom_model(checkpoint: Path, factory: str, spec: ModelSpec | None) -> TrackerModel:
    """Call `factory`, given as `package.module:name`, and load `checkpoint` strictly into the module that it returns.

    Raises:
        InputError: If `factory` fails, or `adapt_module` rejects the module or `spec`.
        CheckpointError: If `checkpoint` is unreadable or does not fit the module.
    """
    content = read_checkpoint(checkpoint)
    module = _call_factory(factory)
    module_keys = {normalize_key(key): key for key in module.state_dict()}
    tensors = remove_owner_prefix(content.tensors, lambda state: not module_keys.keys().isdisjoint(state))
    try:
        if spec:
            load_strictly(module, {module_keys.get(key, key): value for key, value in tensors.items()}, spec.unused)
    except CheckpointError as error:
        raise CheckpointError(
            f"{checkpoint} does not fit {factory}: {error}. List keys to ignore under 'unused' in the spec."
        ) from error
    return adapt_module(module, spec, hash_file(checkpoint))


def _call_factory(factory: str) -> nn.Module:
    module_path, _, name = factory.rpartition(":")
    directory, module_name = (
        (Path(module_path).parent, Path(module_path).stem) if module_path.endswith(".py") else (Path(), module_path)
    )
    # As with `python -m`. The entries are not removed, since the model may import modules lazily.
    for path in dict.fromkeys(str(entry.resolve()) for entry in (Path(), directory)):
        if path not in sys.path:
            sys.path.insert(0, path)
    try:
        with CudaRedirection():
            module = getattr(importlib.import_module(module_name), name)()
    except SiamEdgeError:
        raise
    except Exception as error:  # The user's code may raise anything.
        advice = "Give package.module:factory, importable from the working directory and callable with no arguments."
        raise InputError(f"{factory} failed with {describe_user_error(error, advice)}") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{factory} returned {type(module).__name__}. It must return a torch.nn.Module.")
    return module
