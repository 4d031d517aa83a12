"""The spec of a custom network: a small TOML file with its decoder, preprocessing and tracking settings."""

import json
import math
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, TypeAdapter, ValidationError

from siamedge.models.calls import CallSpec
from siamedge.runtime.bundle.settings import FrozenModel, PointsSettings, TrackingSettings
from siamedge.runtime.decoders import DECODERS
from siamedge.runtime.errors import InputError, summarize_error

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

OutputKey = str | NonNegativeInt
Shape = tuple[int, ...]
OutputShapes = Mapping[OutputKey, Shape]
Spec = TypeVar("Spec")
PRESET_DIRECTORY = Path(__file__).with_name("presets")
DECODER_BY_CHANNELS = {
    (1,): "response",
    (1, 4): "points",
    (2, 4): "points",
    (1, 2, 4): "centerness",
    (1, 2, 2): "center",
}
BOX_DECODER_BY_CHANNELS = {(4,): "box", (1, 4): "box"}
INFERRED_KEYS = {"stride_px", "score_type"}
# The published settings of SiamRPN with AlexNet, which is identified by its 287-pixel search crop.
ALEXNET_ANCHORS = {"window_influence": 0.40, "penalty_k": 0.16, "size_rate": 0.30}


class InputSpec(FrozenModel):
    """The network's input is `(pixel / 255 × white − mean) / std`, in the channel order `color`."""

    color: Literal["bgr", "rgb"]
    white: PositiveFloat | None = None
    mean: Annotated[tuple[float, ...], Field(min_length=3, max_length=3)] = (0, 0, 0)
    std: Annotated[tuple[PositiveFloat, ...], Field(min_length=3, max_length=3)] = (1, 1, 1)

    @property
    def resolved_white(self) -> float:
        """`white` if given. Otherwise 1 if `mean` and `std` are on a 0 to 1 scale, as ImageNet's are, or else 255."""
        return self.white or (1.0 if max(self.std) < 1 and max(map(abs, self.mean)) <= 1 else 255.0)

    def compute_gain_and_offset(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the gain and offset that normalize (1, 3, H, W) pixels from 0 to 255, or None for the identity."""
        std = np.reshape(self.std, (1, 3, 1, 1))
        gain, offset = self.resolved_white / 255 / std, -np.reshape(self.mean, std.shape) / std
        return None if (gain == 1).all() and not offset.any() else (gain.astype(np.float32), offset.astype(np.float32))


def compute_map_shape(shape: Shape) -> Shape | None:
    """Return the (batch, channels, n, n) shape of the map that an output of `shape` holds, or None if it holds none.

    An output of rank 4 is a map already. A flat one, (1, n·n, channels), (1, channels) or (1,), has its channels last,
    so it becomes the map by `output.reshape(-1, channels).T.reshape(map_shape)`.
    """
    if len(shape) == 4:
        return shape
    batch_size, cell_count, channels = (1,) * (3 - len(shape)) + shape[-3:]
    side = math.isqrt(cell_count)
    return (1, channels, side, side) if len(shape) < 4 and batch_size == 1 and side**2 == cell_count else None


def count_map_channels(shapes: OutputShapes) -> dict[OutputKey, int]:
    """Return the channel count of each output in `shapes` that holds a map."""
    return {key: map_shape[1] for key, shape in shapes.items() if (map_shape := compute_map_shape(tuple(shape)))}


def _find_keys(requested: OutputKey | tuple[OutputKey, ...], shapes: OutputShapes) -> list[OutputKey]:
    """Return the keys of `shapes` for those of the `requested` names and indices that the network has."""
    keys = list(shapes)
    alternatives = requested if isinstance(requested, tuple) else (requested,)
    # A tuple's items that are not tensors have no entry, so its keys are not always consecutive.
    has_names = any(isinstance(key, str) for key in keys)
    resolved = (keys[key] if has_names and isinstance(key, int) and key < len(keys) else key for key in alternatives)
    return [key for key in resolved if key in shapes]


def _has_word(key: OutputKey, word: str) -> bool:
    return word in re.split(r"[\W_]+", str(key).lower())


class ModelSpec(FrozenModel):
    """A validated spec."""

    input_spec: InputSpec
    tracking_settings: TrackingSettings
    calls: CallSpec
    given_keys: frozenset[str]
    """The tracking settings that the spec gives. The others are inferred from the graph, or are defaults."""
    outputs: dict[str, OutputKey | tuple[OutputKey, ...]] = Field(default_factory=dict)
    """The network's output for a map of the decoder, where the spec gives it. Of a list, the first that exists."""
    ignored_outputs: tuple[OutputKey, ...] | None = ()
    """The outputs that the decoder does not read. The network need not have them. None allows any."""
    unused: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """The prefixes of checkpoint keys that the network does not have."""

    def to_structure(self, outputs: Mapping[str, OutputKey]) -> dict[str, Any]:
        """Return the manifest's `structure`: the input fields, the given call keys, and the matched `outputs`."""
        input_fields = self.input_spec.model_dump(mode="json", exclude={"color"})
        input_fields["white"] = self.input_spec.resolved_white
        call_fields = self.calls.model_dump(mode="json", exclude_defaults=True)
        return input_fields | call_fields | {"outputs": dict(outputs), "unused": list(self.unused)}

    def list_default_keys(self) -> list[str]:
        """Return the tracking settings that the spec omits, other than those that export infers from the graph."""
        return [key for key, _ in self.tracking_settings if key not in self.given_keys | INFERRED_KEYS]

    def infer_settings(self, shapes: OutputShapes) -> "ModelSpec":
        """Return the spec with `score_type="logit"` if it gives none, and its points head has one `cls` channel."""
        if not isinstance(self.tracking_settings, PointsSettings) or "score_type" in self.given_keys:
            return self
        channels, ignored_keys = count_map_channels(shapes), _find_keys(self.ignored_outputs or (), shapes)
        cls_keys = _find_keys(self.outputs.get("cls", "cls"), shapes)[:1] or channels.keys() - ignored_keys
        channel_counts = {channels.get(key) for key in cls_keys}
        if 2 in channel_counts or 1 not in channel_counts:
            return self
        settings = self.tracking_settings.model_copy(update={"score_type": "logit"})
        return self.model_copy(update={"tracking_settings": settings})

    def match_outputs(self, shapes: OutputShapes) -> dict[str, OutputKey]:
        """Return the key in `shapes` of each of the decoder's maps: from `outputs`, by name, or else by channel count.

        Raises:
            InputError: If `outputs` names a map that the decoder does not read, a map has no unique match, or an
                output is neither read nor in `ignored_outputs`.
        """
        settings = self.infer_settings(shapes).tracking_settings
        expected_channels, channels = settings.get_output_channels(), count_map_channels(shapes)
        if unknown_names := self.outputs.keys() - expected_channels.keys():
            raise InputError(
                f"The {settings.decoder} decoder reads no {', '.join(unknown_names)}. Remove it from [outputs]."
            )
        ignored_keys = _find_keys(self.ignored_outputs or (), shapes)
        candidates = {}
        for name, count in expected_channels.items():
            if name in self.outputs:
                keys = _find_keys(self.outputs[name], shapes)[:1]
            else:
                keys = [key for key in channels if channels[key] == count and key not in ignored_keys]
                named_keys = [key for key in keys if _has_word(key, name)]
                keys = [name] if name in keys else named_keys or keys
            candidates[name] = [key for key in keys if channels.get(key) == count]
        matched: dict[str, OutputKey] = {}
        for name in sorted(candidates, key=lambda name: len(candidates[name])):
            keys = [key for key in candidates[name] if key not in matched.values()]
            if len(keys) != 1:
                raise InputError(
                    f"The {settings.decoder} decoder needs one '{name}' map with {expected_channels[name]} channels, "
                    f"but the network outputs {dict(shapes)}. "
                    "Check the spec's decoder and anchors, or name it under [outputs]."
                )
            matched[name] = keys[0]
        unread_keys = [key for key in shapes if key not in (*matched.values(), *ignored_keys)]
        if unread_keys and self.ignored_outputs is not None:
            raise InputError(
                f"The {settings.decoder} decoder does not read the outputs { {k: shapes[k] for k in unread_keys} }. "
                "Check the spec's decoder. If the original tracker does not read them either, set ignored_outputs = "
                f"{json.dumps([*ignored_keys, *unread_keys], ensure_ascii=False)}."
            )
        return {name: matched[name] for name in expected_channels}


def list_presets() -> list[str]:
    """Return the names of the shipped specs."""
    return sorted(path.stem for path in PRESET_DIRECTORY.glob("*.toml"))


def resolve_spec(spec: Spec) -> Spec | Path:
    """Return the shipped file if `spec` is the name of a preset and not of an existing file, or else `spec`."""
    is_preset = isinstance(spec, str | Path) and str(spec).lower() in list_presets() and not Path(spec).is_file()
    return PRESET_DIRECTORY / f"{str(spec).lower()}.toml" if is_preset else spec


def read_spec(
    spec: str | Path | Mapping[str, Any],
    settings: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
    *,
    for_onnx: bool = False,
) -> ModelSpec:
    """Read and validate a spec.

    Args:
        spec: The path of a TOML file, the name of a preset, or a dictionary with the same keys.
        settings: Values that override those of `spec`.
        defaults: Values for the keys that `spec` omits.
        for_onnx: Whether the keys of the spec's `[onnx]` table override the others.

    Raises:
        InputError: If the file is unreadable, or a key is missing, unknown or invalid.
    """
    name = "The spec" if isinstance(spec, Mapping) else str(spec)
    spec = resolve_spec(spec)
    if not isinstance(spec, Mapping) and not Path(spec).exists():
        raise InputError(f"{name} is neither a file nor a preset. The presets are {', '.join(list_presets())}.")
    try:
        fields = dict(spec if isinstance(spec, Mapping) else tomllib.loads(Path(spec).read_text(encoding="utf-8-sig")))
    except (OSError, ValueError) as error:
        raise InputError(f"{name} cannot be read as UTF-8 TOML: {summarize_error(error)}.") from error
    if not isinstance(onnx_fields := fields.pop("onnx", {}), Mapping):
        raise InputError(f"{name} is invalid: 'onnx' must be a table of the keys that apply only to ONNX files.")
    fields = {**(defaults or {}), **fields, **(onnx_fields if for_onnx else {}), **(settings or {})}
    input_fields = {key: fields.pop(key) for key in InputSpec.model_fields if key in fields}
    call_fields = {key: fields.pop(key) for key in CallSpec.model_fields if key in fields}
    network_fields = {key: fields.pop(key) for key in ("outputs", "ignored_outputs", "unused") if key in fields}
    given_keys = frozenset(fields)
    if fields.get("decoder") == "anchors" and fields.get("search_px") == 287:
        fields = ALEXNET_ANCHORS | fields
    if "decoder" not in fields:
        raise InputError(f"{name} names no decoder. Set decoder to one of {', '.join(DECODERS)}.")
    try:
        tracking: TrackingSettings = TypeAdapter(TrackingSettings).validate_python(fields)
        input_spec = InputSpec.model_validate(input_fields)
        calls = CallSpec.model_validate(call_fields)
        return ModelSpec(
            input_spec=input_spec, tracking_settings=tracking, calls=calls, given_keys=given_keys, **network_fields
        )
    except ValidationError as error:
        raise InputError(f"{name} is invalid: {summarize_error(error)}. See docs/own-model.md for its keys.") from error


def create_missing_spec_error(shapes: OutputShapes | None, crop_sizes: Mapping[str, int] | None = None) -> InputError:
    """Return the error for a missing spec, with the presets that fit and an example.

    Args:
        shapes: The network's output shapes, or None if it could not be run.
        crop_sizes: The `template_px` and `search_px` that the network is known to take.
    """
    message, crop_sizes = "A custom network needs `spec`, a TOML file or the name of a preset.", crop_sizes or {}
    decoder_lines = _suggest_decoder(shapes) if shapes else [f'decoder = "response"  # {", ".join(DECODERS)}']
    if not decoder_lines:
        return InputError(
            f"{message} No decoder reads its outputs {dict(shapes or {})}. "
            "See docs/own-model.md for the outputs of each decoder."
        )
    if not shapes:
        message += f" The presets are {', '.join(list_presets())}."
    elif presets := [name for name in list_presets() if _fits_preset(name, shapes, crop_sizes)]:
        message += f" These presets fit its sizes and outputs: {', '.join(presets)}. Use one only for its own tracker."
    else:
        message += " No preset fits its sizes and outputs."
    # Every published tracker with these heads takes ImageNet's normalization.
    color, comment = ("rgb", "") if decoder_lines[0] in ('decoder = "center"', 'decoder = "box"') else ("bgr", "# ")
    lines = [
        decoder_lines[0],
        f'color = "{color}"  # "bgr" or "rgb": the order that the network was trained on',
        *(f"{name} = {side}" for name, side in {"template_px": 127, "search_px": 255, **crop_sizes}.items()),
        f"{comment}mean = [0.485, 0.456, 0.406]  # if pixels are normalized before the network",
        f"{comment}std = [0.229, 0.224, 0.225]",
        *decoder_lines[1:],
    ]
    return InputError(f"{message} To write one, save this as tracker.toml and check each line:\n\n" + "\n".join(lines))


def _fits_preset(name: str, shapes: OutputShapes, crop_sizes: Mapping[str, int]) -> bool:
    spec = read_spec(PRESET_DIRECTORY / f"{name}.toml")
    try:
        spec.match_outputs(shapes)
    except InputError:
        return False
    return crop_sizes.items() <= spec.tracking_settings.model_dump().items()


def _suggest_decoder(shapes: OutputShapes) -> list[str]:
    """Return the lines of a spec for the decoder that reads the outputs `shapes`, or none if no decoder does."""
    maps = {key: dims for key, shape in shapes.items() if (dims := compute_map_shape(shape)) and dims[2] == dims[3]}
    # Outputs of another size, such as OSTrack's box beside its maps, are by-products.
    for side in sorted({dims[2] for dims in maps.values()}, reverse=True):
        channels = {key: dims[1] for key, dims in maps.items() if dims[2] == side}
        counts = tuple(sorted(channels.values()))
        has_anchors = side > 1 and len(counts) == 2 and counts[1] == 2 * counts[0] and counts[0] % 2 == 0
        decoder = (DECODER_BY_CHANNELS if side > 1 else BOX_DECODER_BY_CHANNELS).get(counts)
        if not (decoder := decoder or ("anchors" if has_anchors else None)):
            continue
        lines = [f'decoder = "{decoder}"']
        if decoder == "box" and 1 in counts:
            lines.append("has_score = true")
        if decoder == "anchors":
            lines.append(f"# anchors = [[104, 32], ...]  # the widths and heights of its {counts[0] // 2} anchors")
        if ignored_keys := [key for key in shapes if key not in channels]:
            lines.append(f"ignored_outputs = {json.dumps(ignored_keys, ensure_ascii=False)}")
        pair = [key for key in channels if channels[key] == 2]
        if decoder == "center" and not any(_has_word(key, word) for key in pair for word in ("size", "offset")):
            lines.append(f"# outputs = {{ size = ..., offset = ... }}  # which of {json.dumps(pair)} is which")
        return lines
    return []
