"""Creating the adapter that reproduces a custom module's own consecutive calls."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from siamedge.models.adapter.analysis import Crops, Step, check_python_values, record_tracks
from siamedge.models.adapter.errors import describe_user_error
from siamedge.models.adapter.network import CustomModuleAdapter
from siamedge.models.adapter.plan import list_state_plans
from siamedge.models.adapter.runner import ModuleRunner
from siamedge.models.calls import CallSpec
from siamedge.models.spec import ModelSpec, OutputShapes
from siamedge.runtime.bundle.settings import DEFAULT_ONLINE_TEMPLATE_INTERVAL, BoxSettings
from siamedge.runtime.errors import ExportError, InputError

FRAME_COUNT = 5
# Both sides run the same PyTorch kernels. The error is relative to a tensor's largest value.
TOLERANCE = 1e-5


def generate_tracks(template_px: int, search_px: int) -> list[Crops]:
    """Return two tracks of `FRAME_COUNT` frames, as seeded float (1, 3, side, side) crops of integers from 0 to 255."""
    generator = torch.Generator().manual_seed(0)

    def generate_crop(side: int) -> Tensor:
        # Blocks of color survive pooling, which makes all crops of plain noise look alike.
        blocks = F.interpolate(torch.rand(1, 3, 4, 4, generator=generator), side)
        return (191 * blocks + 64 * torch.rand(1, 3, side, side, generator=generator)).round()

    return [
        Crops(
            generate_crop(template_px),
            generate_crop(template_px),
            [generate_crop(search_px) for _ in range(FRAME_COUNT)],
        )
        for _ in range(2)
    ]


@torch.no_grad()
def measure_output_shapes(module: nn.Module, template_px: int, search_px: int) -> OutputShapes | None:
    """Return the shapes of the outputs of `module` under the default calls, or None if it fails on these sizes."""
    crops = generate_tracks(template_px, search_px)[0]
    try:
        runner = ModuleRunner(module, *CallSpec().select_calls(module))
        return _get_output_shapes(record_tracks(runner, [replace(crops, searches=crops.searches[:1])]))
    except Exception:  # The user's code may raise anything.
        return None


@torch.no_grad()
def create_adapter(module: nn.Module, spec: ModelSpec) -> tuple[CustomModuleAdapter, ModelSpec]:
    """Observe `module` on two tracks, and return its adapter and `spec` with the settings that its outputs determine.

    Raises:
        InputError: If the module fails, or its methods or outputs do not fit `spec`.
        ExportError: If the module has state that graphs cannot carry, or is not deterministic.
    """
    runner, tracking = ModuleRunner(module, *spec.calls.select_calls(module)), spec.tracking_settings
    spec = _configure_online_template(spec, runner.has_online_template)
    tracks = generate_tracks(tracking.template_px, tracking.search_px)
    with _report_failure(module, spec):
        recordings = record_tracks(runner, (_normalize_crops(crops, spec) for crops in tracks))
    runner.uses_cuda = runner.has_redirected
    check_python_values(recordings)
    shapes = _get_output_shapes(recordings)
    spec = spec.infer_settings(shapes)
    outputs = spec.match_outputs(shapes)
    for plan in list_state_plans(recordings):
        adapter = CustomModuleAdapter(runner, plan, spec, outputs)
        with _report_failure(module, spec):
            if (mismatch := _find_mismatch(adapter, tracks, recordings)) is None:
                return adapter, spec
    raise ExportError(
        f"{type(module).__name__} cannot be reproduced from the tensors that it stores: {mismatch}. Check the model "
        "for randomness, for state in a global variable or a closure, and for in-place updates of a shared tensor."
    )


def _configure_online_template(spec: ModelSpec, has_online_template: bool) -> ModelSpec:
    """Return `spec` with an `online_template_interval` exactly if its calls pass an online template."""
    tracking = spec.tracking_settings
    if tracking.has_online_template == has_online_template:
        return spec
    if not has_online_template:
        raise InputError("The spec sets online_template_interval, but none of its calls passes online_template.")
    if not (isinstance(tracking, BoxSettings) and tracking.has_score):
        raise InputError(
            'A score selects the online template, so online_template needs decoder = "box" and has_score = true. '
            "To keep it fixed, pass template instead."
        )
    tracking = tracking.model_copy(update={"online_template_interval": DEFAULT_ONLINE_TEMPLATE_INTERVAL})
    return spec.model_copy(update={"tracking_settings": tracking})


def _get_output_shapes(recordings: Sequence[Sequence[Step]]) -> OutputShapes:
    return {key: tuple(value.shape) for key, value in recordings[0][1].outputs.items()}


def _normalize_crops(crops: Crops, spec: ModelSpec) -> Crops:
    gain, offset = map(torch.tensor, spec.input_spec.compute_gain_and_offset() or (1.0, 0.0))
    template, online, *searches = (c * gain + offset for c in (crops.template, crops.online_template, *crops.searches))
    return Crops(template, online, searches)


def _find_mismatch(
    adapter: CustomModuleAdapter, tracks: Sequence[Crops], recordings: Sequence[Sequence[Step]]
) -> str | None:
    """Describe the first difference between `adapter` and the recorded tracks, or return None if there is none."""
    inputs = [list(adapter.encode_templates(crops.template, crops.online_template)) for crops in tracks]
    # The tracks alternate, so that state which the adapter does not hold passes from one to the other.
    for frame_index in range(FRAME_COUNT):
        for crops, steps, tensors in zip(tracks, recordings, inputs, strict=True):
            actual, step = adapter.search(tensors, crops.searches[frame_index]), steps[frame_index + 1]
            for name, expected in adapter.convert_outputs(step.outputs, step.values).items():
                if not _are_close(actual[name], expected):
                    description = adapter.state_descriptions.get(name, f"output '{name}'")
                    return f"{description} differs from the source network's on frame {frame_index + 1}"
            tensors[len(tensors) - adapter.state_count :] = list(actual.values())[len(adapter.outputs) :]
    return None


def _are_close(actual: Tensor, expected: Tensor) -> bool:
    scale = float(expected.double().nan_to_num(0, 0, 0).abs().max())
    return actual.shape == expected.shape and torch.allclose(actual, expected, 0, TOLERANCE * scale, equal_nan=True)


@contextmanager
def _report_failure(module: nn.Module, spec: ModelSpec) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The user's code may raise anything.
        tracking = spec.tracking_settings
        advice = "Check the spec's template_px, search_px, template_call and search_call."
        raise InputError(
            f"{type(module).__name__} fails on crops of {tracking.template_px} and {tracking.search_px} pixels with "
            f"{describe_user_error(error, advice)}"
        ) from error
