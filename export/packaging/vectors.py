"""Test vectors for a port: every intermediate value of a short track, in files that any language reads."""

import json
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from siamedge.data.synthetic import SyntheticSequence
from siamedge.runtime.boxes import Box
from siamedge.runtime.engines import Arrays
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.tracking.local_search import LocalSearch

VECTORS_DIRECTORY, INDEX_FILE = "vectors", "vectors.json"
FRAME_WIDTH, FRAME_HEIGHT = 240, 180
# The target's top-left corner in each frame. It leaves the frame, which tests padding and the limits on a box.
TARGET_CORNERS = ((62, 45), (51, 38), (37, 33), (22, 21), (9, 12), (-4, 1), (-15, -9))
# Frames of the generated video between two vectors, in which the target changes size.
FRAME_STRIDE = 4


def write_test_vectors(network: LoadedNetwork, output_tolerance: float, package_directory: Path) -> None:
    """Track a generated clip with `network`, and write the vectors to a new subdirectory of `package_directory`."""
    directory = package_directory / VECTORS_DIRECTORY
    directory.mkdir()
    geometry, steps = network.decoder.geometry, []
    (first_frame, first_box), *later_frames = _generate_frames()
    with closing(LocalSearch(network)) as search:
        state = search.set_template(first_frame, first_box)
        initial = {
            "frame": _write_image(directory, "0-frame", first_frame),
            "box": first_box,
            "state": state,
            "padding_color": geometry.get_padding_color(cv2.mean(first_frame)[:3]),
            "rectangle": geometry.compute_template_rectangle(state),
            "crop": _write_image(directory, "0-crop", search.template_crop),
            "outputs": _write_tensors(directory, "0", network.encode_template(search.template_crop)),
        }
        for index, (frame, _) in enumerate(later_frames, 1):
            crops = search.prepare_crops(frame, state)
            images = [_write_image(directory, f"{index}-crop-{i}", crop) for i, crop in enumerate(crops.session.crops)]
            outputs = crops.session.run()
            tensors = _write_tensors(directory, str(index), outputs)
            detection = search.consume_outputs(crops, outputs)
            search.finish_frame(frame, detection.center_box, detection.score, detection.next_state)
            steps.append(
                {
                    "frame": _write_image(directory, f"{index}-frame", frame),
                    "state": state,
                    "rectangles": [
                        geometry.compute_search_rectangle(state, network.search.crop_px, factor)
                        for factor in network.decoder.scale_factors
                    ],
                    "crops": images,
                    "outputs": tensors,
                    "score": detection.score,
                    "next_state": detection.center_box,
                    "box": geometry.to_box(detection.center_box),
                }
            )
            state = detection.center_box
    content = {"output_tolerance": output_tolerance, "init": initial, "steps": steps}
    (directory / INDEX_FILE).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def _generate_frames() -> Iterator[tuple[np.ndarray, Box]]:
    """Yield the frames of a camera that pans over a generated video, each with the target's box."""
    video = SyntheticSequence(FRAME_STRIDE * len(TARGET_CORNERS), 3 * FRAME_WIDTH, 270)
    for index, (x, y) in enumerate(TARGET_CORNERS):
        box = video.boxes[FRAME_STRIDE * index]
        shift = np.array([[1, 0, x - box.x], [0, 1, y - box.y]])
        frame = video.render_frame(FRAME_STRIDE * index)
        yield (
            cv2.warpAffine(frame, shift, (FRAME_WIDTH, FRAME_HEIGHT), borderMode=cv2.BORDER_REFLECT),
            Box(x, y, *box[2:]),
        )


def _write_image(directory: Path, stem: str, image: np.ndarray) -> str:
    (directory / f"{stem}.png").write_bytes(cv2.imencode(".png", image)[1].tobytes())
    return f"{stem}.png"


def _write_tensors(directory: Path, prefix: str, tensors: Arrays) -> dict[str, Any]:
    """Write each tensor as raw little-endian values in row-major order, and return its file, type and shape by name."""
    descriptions = {}
    for index, (name, array) in enumerate(tensors.items()):
        file = f"{prefix}-output-{index}.bin"  # A tensor's name need not be a valid file name.
        array.astype(array.dtype.newbyteorder("<")).tofile(directory / file)
        descriptions[name] = {"file": file, "dtype": array.dtype.name, "shape": array.shape}
    return descriptions
