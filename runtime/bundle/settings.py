"""Tracking settings: the crop and decoder parameters that the weights do not determine."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SerializeAsAny, field_validator, model_validator

from siamedge.runtime.preprocessing.geometry import create_geometry

CropSide = Annotated[int, Field(ge=15, le=1024)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Stride = Annotated[int, Field(ge=1, le=64)]
CropFactor = Annotated[float, Field(ge=1, le=16)]
DEFAULT_ONLINE_TEMPLATE_INTERVAL = 200
"""MixFormerV2's interval, for a network that has an online template and no setting for it."""


class FrozenModel(BaseModel):
    """Frozen data that rejects unknown keys and numbers that are not finite."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class CropSettings(FrozenModel):
    """The geometry of the template and search crops."""

    centers_on_pixels: ClassVar[bool] = False
    """SiamFC's convention: coordinates are pixel centers, and crop corners and padding are rounded to nearest."""

    crop: str = "context"
    template_px: CropSide = 127
    search_px: CropSide = 255
    context: Annotated[float, Field(ge=0, le=2)] = 0.5
    template_factor: CropFactor | None = None
    search_factor: CropFactor | None = None
    padding: Literal["mean", "black"] | None = None
    """The color outside the frame. None is the geometry's default."""


class DecoderSettings(CropSettings):
    """The base of every decoder's settings, which also declare the outputs that the decoder reads."""

    format2_keys: ClassVar[tuple[str, ...]] = ("crop", "template_factor", "search_factor", "padding")
    graph_keys: ClassVar[tuple[str, ...]] = ("decoder", "template_px", "search_px", "stride_px")
    """The settings that describe the graphs' inputs and outputs, and therefore cannot change after export."""

    decoder: str
    stride_px: Stride
    window_influence: Fraction
    size_rate: Fraction
    min_size_px: Annotated[float, Field(ge=2)] = 10

    @model_validator(mode="after")
    def _check_geometry(self) -> "DecoderSettings":
        create_geometry(self)
        return self

    @property
    def distance_outputs(self) -> tuple[str, ...]:
        """Outputs that hold positive distances in crop pixels. They are validated on a logarithmic scale."""
        return ()

    @property
    def has_online_template(self) -> bool:
        """Whether the template graph takes a second crop, which is updated during a track."""
        return False

    def get_output_channels(self) -> dict[str, int]:
        """Return the name and the channel count of each output that the decoder reads."""
        raise NotImplementedError

    def find_inapplicable_keys(self) -> set[str]:
        """Return the settings that are unset, or that have no effect with this crop and these other settings."""
        return {key for key, value in self if value is None} | ({"context"} if self.crop != "context" else set())

    def dump_for_hashing(self) -> dict[str, Any]:
        """Return the settings without the format 2 keys that have their defaults, so that format 1 hashes hold."""
        fields = type(self).model_fields
        return self.model_dump(exclude={key for key in self.format2_keys if self.__dict__[key] == fields[key].default})


class ResponseSettings(DecoderSettings):
    """SiamFC: one response map for each of several scales."""

    centers_on_pixels = True

    decoder: Literal["response"] = "response"
    stride_px: Stride = 8
    window_influence: Fraction = 0.176
    size_rate: Fraction = 0.59
    min_size_px: Annotated[float, Field(ge=2)] = 2
    scale_count: Annotated[int, Field(ge=1, le=9)] = 3
    scale_step: Annotated[float, Field(ge=1, le=2)] = 1.0375
    scale_penalty: Fraction = 0.9745
    upsample: Annotated[int, Field(ge=2, le=32)] = 16

    @field_validator("scale_count")
    @classmethod
    def _check_odd(cls, count: int) -> int:
        if count % 2 == 0:
            raise ValueError("must be odd, so that one scale keeps the size")
        return count

    def get_output_channels(self) -> dict[str, int]:
        return {"response": 1}


class ProposalSettings(DecoderSettings):
    """The base for heads that regress a box at each cell."""

    penalty_k: Fraction

    def find_inapplicable_keys(self) -> set[str]:
        return super().find_inapplicable_keys() - ({"context"} if self.penalty_k else set())


class PointsSettings(ProposalSettings):
    """NanoTrack, SiamBAN, FEAR, LightTrack and SiamFC++: a score and a box for each cell."""

    format2_keys = (*DecoderSettings.format2_keys, "score_type", "box_type", "smooth_size", "size_rate_power")
    graph_keys = (*DecoderSettings.graph_keys, "score_type", "box_type")

    decoder: Literal["points"] = "points"
    stride_px: Stride = 16
    window_influence: Fraction = 0.455
    size_rate: Fraction = 0.348
    penalty_k: Fraction = 0.138
    score_type: Literal["softmax", "logit", "probability"] = "softmax"
    """`cls` holds background and target logits, one logit, or a score from 0 to 1."""
    box_type: Literal["distances", "corners"] = "distances"
    """`loc` holds distances to the left, top, right and bottom, or the inclusive corners x0, y0, x1, y1 in the crop."""
    smooth_size: bool = True
    size_rate_power: Annotated[int, Field(ge=1, le=2)] = 1
    """LightTrack blends the size twice, which squares the rate."""

    @property
    def distance_outputs(self) -> tuple[str, ...]:
        return ("loc",) if self.box_type == "distances" else ()

    def get_output_channels(self) -> dict[str, int]:
        return {"cls": 2 if self.score_type == "softmax" else 1, "loc": 4}

    def find_inapplicable_keys(self) -> set[str]:
        return super().find_inapplicable_keys() | (set() if self.smooth_size else {"size_rate", "size_rate_power"})


class CenternessSettings(ProposalSettings):
    """SiamCAR and SiamDCFF: as points, with a centerness map."""

    decoder: Literal["centerness"] = "centerness"
    stride_px: Stride = 8
    window_influence: Fraction = 0.45
    size_rate: Fraction = 0.35
    penalty_k: Fraction = 0.2
    smooth_size: bool = True

    @property
    def distance_outputs(self) -> tuple[str, ...]:
        return ("loc",)

    def get_output_channels(self) -> dict[str, int]:
        return {"cls": 2, "loc": 4, "cen": 1}

    def find_inapplicable_keys(self) -> set[str]:
        return super().find_inapplicable_keys() | (set() if self.smooth_size else {"size_rate"})


class AnchorsSettings(ProposalSettings):
    """SiamRPN and SiamRPN++: a class and four offsets for each anchor of each cell."""

    graph_keys = (*DecoderSettings.graph_keys, "anchors")

    decoder: Literal["anchors"] = "anchors"
    stride_px: Stride = 8
    window_influence: Fraction = 0.42
    size_rate: Fraction = 0.38
    penalty_k: Fraction = 0.05
    anchors: Annotated[
        tuple[tuple[Annotated[float, Field(gt=0)], Annotated[float, Field(gt=0)]], ...],
        Field(min_length=1, max_length=32),
    ] = ((104, 32), (88, 40), (64, 64), (40, 80), (32, 96))

    def get_output_channels(self) -> dict[str, int]:
        return {"cls": 2 * len(self.anchors), "loc": 4 * len(self.anchors)}


class AreaCropSettings(DecoderSettings):
    """The defaults of OSTrack and the trackers that follow it."""

    crop: str = "area"
    template_px: CropSide = 128
    search_px: CropSide = 256
    stride_px: Stride = 16
    size_rate: Fraction = 1

    @model_validator(mode="before")
    @classmethod
    def _add_factors(cls, values: Any) -> Any:
        is_area = isinstance(values, Mapping) and values.get("crop", "area") == "area"
        return {"template_factor": 2, "search_factor": 4, **values} if is_area else values


class CenterSettings(AreaCropSettings):
    """OSTrack, VitTrack and LightFC: a score, a size and a sub-cell offset for each cell."""

    decoder: Literal["center"] = "center"
    window_influence: Fraction = 1
    """The window multiplies the scores. 1 is the full Hann window, and 0 is none."""

    def get_output_channels(self) -> dict[str, int]:
        return {"score": 1, "size": 2, "offset": 2}


class BoxSettings(AreaCropSettings):
    """HiT, AsymTrack and MixFormerV2: one box as fractions of the search crop, and optionally one score logit."""

    graph_keys = (*DecoderSettings.graph_keys, "has_score")

    decoder: Literal["box"] = "box"
    window_influence: Annotated[float, Field(ge=0, le=0)] = 0
    has_score: bool = False
    online_template_interval: Annotated[int, Field(ge=1)] | None = None
    """The number of frames between updates of the online template. None if the network has no online template."""
    online_template_threshold: Fraction = 0.5
    """A crop must score above this to become the online template."""

    @model_validator(mode="after")
    def _check_online_template(self) -> "BoxSettings":
        if self.online_template_interval is not None and not self.has_score:
            raise ValueError("online_template_interval needs has_score, because the score selects the online template")
        return self

    @property
    def has_online_template(self) -> bool:
        return self.online_template_interval is not None

    def get_output_channels(self) -> dict[str, int]:
        return {"box": 4, "score": 1} if self.has_score else {"box": 4}

    def find_inapplicable_keys(self) -> set[str]:
        online_keys = set() if self.has_online_template else {"online_template_threshold"}
        return super().find_inapplicable_keys() | {"stride_px", "window_influence"} | online_keys


def _parse_settings(value: Any) -> Any:
    from siamedge.runtime.decoders import DECODERS  # Decoders import this module.

    if not isinstance(value, Mapping):
        return value
    return DECODERS.get_required(str(value.get("decoder"))).settings.model_validate(value)


TrackingSettings = Annotated[SerializeAsAny[DecoderSettings], BeforeValidator(_parse_settings)]
"""The settings of any registered decoder, selected by their `decoder` key."""
