"""The contract and the registry of crop geometries: from a box to a crop, and from the crop back to the frame."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from siamedge.runtime.boxes import Box, CenterBox
from siamedge.runtime.errors import EngineError, InputError
from siamedge.runtime.registry import Registry, resolve_reference

if TYPE_CHECKING:
    from siamedge.runtime.bundle.settings import DecoderSettings


class Rectangle(NamedTuple):
    """Whole frame pixels. It may extend outside the frame."""

    left: int
    top: int
    width: int
    height: int


class CropGeometry(ABC):
    """A tracker's crop rule and its limits on a box. It has no state, so targets and threads share one."""

    default_padding = "mean"
    rounds_padding = False
    """Whether the mean color is rounded to nearest, rather than down."""
    excluded_border_px = 0
    """Rows and columns at the frame's bottom and right that are padded like those outside it."""

    def __init__(self, settings: "DecoderSettings") -> None:
        self.settings = settings

    @abstractmethod
    def compute_template_crop_size(self, width: float, height: float) -> float:
        """Return the side of the template crop, or of a square of its area, in the units of `width` and `height`."""

    @abstractmethod
    def compute_search_scale(self, center_box: CenterBox) -> tuple[float, float]:
        """Return the frame pixels per pixel of the search crop around `center_box`, along x and along y."""

    @abstractmethod
    def compute_template_rectangle(self, center_box: CenterBox) -> Rectangle:
        """Return the part of the frame that is resized to the template crop."""

    @abstractmethod
    def compute_search_rectangle(self, center_box: CenterBox, crop_px: int, scale_factor: float) -> Rectangle:
        """Return the part of the frame for a search crop of `crop_px` a side, enlarged by `scale_factor`."""

    def compute_search_center(self, center_box: CenterBox) -> tuple[float, float]:
        """Return the frame coordinates that offsets in the search crop around `center_box` are measured from."""
        return center_box.cx, center_box.cy

    def get_padding_color(self, mean_color: Sequence[float]) -> tuple[float, ...]:
        """Return the color of pixels outside the frame, given the mean color of the first frame."""
        if (self.settings.padding or self.default_padding) == "black":
            return (0.0,) * len(mean_color)
        rounds = self.rounds_padding or self.settings.centers_on_pixels
        return tuple(float(round(value) if rounds else int(value)) for value in mean_color)

    def map_to_frame(self, origin: CenterBox, crop_box: CenterBox) -> CenterBox:
        """Convert a box in pixels from the center of the search crop around `origin` to frame pixels."""
        (x_scale, y_scale), (x, y) = self.compute_search_scale(origin), self.compute_search_center(origin)
        dx, dy, w, h = crop_box
        return CenterBox(x + dx * x_scale, y + dy * y_scale, w * x_scale, h * y_scale)

    def map_to_crop(self, origin: CenterBox, center_box: CenterBox) -> CenterBox:
        """The inverse of `map_to_frame`."""
        (x_scale, y_scale), (x, y) = self.compute_search_scale(origin), self.compute_search_center(origin)
        cx, cy, w, h = center_box
        return CenterBox((cx - x) / x_scale, (cy - y) / y_scale, w / x_scale, h / y_scale)

    def from_initial_box(self, box: Box) -> CenterBox:
        """Return the state that a track starts from. Published trackers do not always use `from_box` for it."""
        return self.from_box(box)

    def from_box(self, box: Box) -> CenterBox:
        """The inverse of `to_box`."""
        return CenterBox(box.x + box.w / 2, box.y + box.h / 2, box.w, box.h)

    def to_box(self, center_box: CenterBox) -> Box:
        """Return the box to report for a track's state."""
        cx, cy, w, h = center_box
        return Box(cx - w / 2, cy - h / 2, w, h)

    def clip_to_frame(self, center_box: CenterBox, width: int, height: int) -> CenterBox:
        """Apply the tracker's limits: by default a center in the frame, and a size from `min_size_px` to the frame's.

        Raises:
            EngineError: `center_box` is not finite.
        """
        if not math.isfinite(sum(center_box)):
            raise EngineError("The decoded box has NaN or infinity for this frame. Try precision 'fp32'.")
        return self._clip_finite(center_box, width, height)

    def _clip_finite(self, center_box: CenterBox, width: int, height: int) -> CenterBox:
        (cx, cy, w, h), min_px = center_box, self.settings.min_size_px
        cx, cy = min(max(cx, 0.0), width), min(max(cy, 0.0), height)
        return CenterBox(float(cx), float(cy), float(min(max(w, min_px), width)), float(min(max(h, min_px), height)))


class FactorGeometry(CropGeometry):
    """The base for geometries whose crops are `template_factor` and `search_factor` times the box."""

    def __init__(self, settings: "DecoderSettings") -> None:
        super().__init__(settings)
        if settings.template_factor is None or settings.search_factor is None:
            raise InputError(f"crop={settings.crop!r} needs template_factor and search_factor.")
        self.template_factor, self.search_factor = settings.template_factor, settings.search_factor


CROP_GEOMETRIES = Registry[type[CropGeometry] | str](
    "crop geometry",
    {
        "context": "siamedge.runtime.preprocessing.context:ContextGeometry",
        "area": "siamedge.runtime.preprocessing.area:AreaGeometry",
        "stretch": "siamedge.runtime.preprocessing.stretch:StretchGeometry",
    },
)


def create_geometry(settings: "DecoderSettings") -> CropGeometry:
    geometry: CropGeometry = resolve_reference(CROP_GEOMETRIES.get_required(settings.crop))(settings)
    return geometry
