"""What the HTML reports share: the page template, and plots and images as data URIs."""

import base64
import io
from collections.abc import Iterable
from typing import Any

import cv2
import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from siamedge.runtime.preprocessing.pixels import convert_to_bgr, estimate_levels


def render_page(template_name: str, **values: Any) -> str:
    """Render a template of this package, escaping all `values`."""
    loader = jinja2.PackageLoader("siamedge.pipeline.report", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(template_name).render(values)


def _encode_data_uri(data: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(data).decode()}"


def create_axes(x_label: str, y_label: str, width: float = 5.2) -> Axes:
    """Return the axes of a new figure that is `width` inches wide."""
    axes = Figure((width, 3.6), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def render_svg(axes: Axes) -> str:
    """Return the figure of `axes` as a data URI."""
    stream = io.BytesIO()
    figure = axes.figure
    assert isinstance(figure, Figure)
    figure.savefig(stream, format="svg", metadata={"Creator": None, "Date": None, "Format": None, "Type": None})
    return _encode_data_uri(stream.getvalue(), "svg+xml")


def draw_boxes(
    frame: np.ndarray, region: Iterable[float], width_px: int, boxes: np.ndarray, colors: Iterable[tuple[int, ...]]
) -> str:
    """Return a data URI of the x, y, w, h `region` of `frame`, `width_px` wide, with `boxes` in the BGR `colors`."""
    x, y, w, h = region
    zoom = width_px / w
    transform = np.array([[zoom, 0, -x * zoom], [0, zoom, -y * zoom]])
    image = convert_to_bgr(frame, estimate_levels(frame))
    view = cv2.warpAffine(image, transform, (width_px, max(1, round(h * zoom))))
    for box, color in zip((boxes - (x, y, 0, 0)) * zoom, colors, strict=True):
        if np.isfinite(box).all():
            cv2.rectangle(view, box.clip(-1e6, 1e6).round().astype(int).tolist(), color, 2)
    return _encode_data_uri(cv2.imencode(".jpg", view, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes(), "jpeg")
