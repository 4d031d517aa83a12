"""Serving a bundle over TraX, the protocol with which vot-toolkit runs a tracker."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from siamedge.data.regions import compute_mask_box, convert_to_box
from siamedge.runtime.bundle.overrides import override_settings
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.errors import InputError, SiamEdgeError, import_optional, summarize_error
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.io.images import read_image
from siamedge.runtime.options import RunOptions
from siamedge.runtime.tracking.track import Track


def serve_trax(
    bundle: Bundle | str | Path,
    options: RunOptions | None = None,
    *,
    recover: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> None:
    """Answer a TraX client until it quits, on standard input and output or on the port in TRAX_SOCKET.

    A polygon or a mask starts the tracker from the same box as in `evaluate`. Each reply has the confidence.

    Args:
        bundle: The bundle, or its path.
        options: The variant to run, and how.
        recover: Whether to enable re-detection.
        settings: Tracking settings that replace the bundle's.

    Raises:
        InputError: If the client sends an invalid image or region, which it is also told, or breaks the protocol.
        BundleError: If `bundle` is missing or damaged.
        EngineError: If the `trax` extra is missing, or the requested variant cannot run.
    """
    trax = import_optional("trax", "trax")
    selector = VariantSelector(override_settings(bundle, settings), options or RunOptions())
    with closing(selector.load_best_network()) as network, closing(Track(network, recover=recover)) as track:
        try:
            region_types = [trax.Region.RECTANGLE, trax.Region.POLYGON, trax.Region.MASK]
            server = trax.Server(region_types, [trax.Image.PATH], tracker_name="SiamEdge")
            while (request := server.wait()).type != trax.TraxStatus.QUIT:
                try:
                    frame = read_image(Path(request.image["color"].path()))
                    is_start = request.type == trax.TraxStatus.INITIALIZE
                    result = track.init(frame, _read_start_box(request.objects)) if is_start else track.update(frame)
                except (SiamEdgeError, OSError) as error:
                    server.quit(summarize_error(error))
                    raise
                server.status([(trax.Rectangle.create(*result.box), {"confidence": result.confidence})])
        except trax.TraxException as error:
            raise InputError(
                f"The TraX session failed: {summarize_error(error)}. Start it from vot-toolkit."
            ) from error


def _read_start_box(objects: list[tuple[Any, Any]]) -> np.ndarray:
    if len(objects) != 1:
        raise InputError(f"The TraX client sent {len(objects)} targets. Run a single-target experiment.")
    region = objects[0][0]
    if region.type == "mask":
        return compute_mask_box(region.array(), *region.offset())
    return convert_to_box(np.ravel(list(region) if region.type == "polygon" else region.bounds()))
