"""Export's behavioral check: the finished tracker must follow a generated target that moves and changes size.

Two tests share each target. The jump test searches from the first box after a large displacement, with no window.
It measures the decoder's geometry, which a running track hides: a wrong stride only over- or undershoots, and the next
frame corrects it. The clip test tracks consecutive frames with all of the tracking settings.
"""

import math
from contextlib import closing
from typing import NamedTuple

import numpy as np

from siamedge.data.synthetic import draw_target, generate_target
from siamedge.runtime.boxes import Box, CenterBox, compute_iou
from siamedge.runtime.bundle.settings import AreaCropSettings, TrackingSettings
from siamedge.runtime.errors import EngineError, ExportError
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.preprocessing.texture import generate_texture
from siamedge.runtime.tracking.local_search import LocalSearch

FRAME_PX = 480
BACKGROUND_CONTRAST = 0.3
# Not square, so that swapped axes lower the IoU. The second target is used only if the first fails.
TARGET_SIZES = ((84, 56), (56, 84))
# The x and y displacement, as fractions of the farthest that the search reaches, and the change in size.
JUMPS = ((0.55, 0.22, 0.8), (-0.22, 0.55, 1.25), (-0.55, -0.22, 0.8), (0.22, -0.55, 1.25))
CLIP_FRAME_COUNT = 6
# For each frame of the clip: the x and y displacement, as fractions of the target's size, and the change in size.
CLIP_STEP = (0.1, -0.07, 1.03)

MAX_MOTION_GAIN_ERROR = 0.25
MIN_SIZE_GAIN = 0.15
MIN_JUMP_IOU = 0.6
# Higher, because the size is constant in a response decoder's jumps, so only the position lowers their IoU.
MIN_RESPONSE_JUMP_IOU = 0.7
MIN_CLIP_IOU = 0.55


class TrackingMeasurement(NamedTuple):
    """How closely a tracker followed one generated target. Every field is 1 for a perfect tracker."""

    motion_gain: float
    """The median ratio of the box's displacement to the target's in the jumps."""
    size_gain: float | None
    """The same for the logarithm of the size. None for a response decoder, which has no size output."""
    jump_iou: float
    clip_iou: float


def check_tracking(network: LoadedNetwork) -> None:
    """Require `network` to follow one of the generated targets. This runs 10 frames, or 20 if the first target fails.

    Raises:
        ExportError: If it follows neither. The message names the settings that are likely to be wrong.
    """
    settings, problems = network.decoder.settings, []
    for target_index in range(len(TARGET_SIZES)):
        try:
            problem = find_problem(measure_tracking(network, target_index), settings)
        except EngineError as error:
            raise ExportError(f"The exported tracker fails on a generated clip: {error}") from error
        if problem is None:
            return
        problems.append(problem)
    raise ExportError(
        f"The exported tracker does not follow a generated target: {problems[0]}. "
        "For random weights, pass allow_untrained=True; such a bundle never passes verification."
    )


def find_problem(measurement: TrackingMeasurement, settings: TrackingSettings) -> str | None:
    """Return the first limit that `measurement` violates with its likely causes, or None if it violates none."""
    motion_gain, size_gain, jump_iou, clip_iou = measurement
    min_jump_iou = MIN_RESPONSE_JUMP_IOU if size_gain is None else MIN_JUMP_IOU
    has_wrong_gain = abs(motion_gain - 1) > MAX_MOTION_GAIN_ERROR
    reads_stride = not isinstance(settings, AreaCropSettings)  # Those heads give fractions of the crop.
    # A clip that is followed shows that the outputs are decoded correctly apart from their scale.
    if has_wrong_gain and clip_iou >= MIN_CLIP_IOU and reads_stride:
        return (
            f"its box moves {motion_gain:.2f} times as far as the target. "
            f"stride_px={settings.stride_px} is probably too {'large' if motion_gain > 1 else 'small'}"
        )
    if has_wrong_gain or jump_iou < min_jump_iou:
        return (
            f"after a jump its box has an IoU of {jump_iou:.2f} (minimum {min_jump_iou}) and has moved "
            f"{motion_gain:.2f} times as far as the target. Check decoder={settings.decoder!r}, [outputs] and the "
            f"order of their channels, color, mean and std, template_px={settings.template_px}, "
            f"search_px={settings.search_px} and "
            + (f"stride_px={settings.stride_px}" if reads_stride else "template_factor and search_factor")
        )
    if size_gain is not None and size_gain < MIN_SIZE_GAIN:
        return (
            f"its box follows {size_gain:.2f} of the target's change in size (minimum {MIN_SIZE_GAIN}). "
            f"Check decoder={settings.decoder!r} and which output holds the size"
        )
    if clip_iou < MIN_CLIP_IOU:
        return (
            f"its mean IoU over {CLIP_FRAME_COUNT} frames is {clip_iou:.2f} (minimum {MIN_CLIP_IOU}). Check "
            f"window_influence={settings.window_influence}, size_rate={settings.size_rate} and "
            f"min_size_px={settings.min_size_px}"
        )
    return None


def measure_tracking(network: LoadedNetwork, target_index: int) -> TrackingMeasurement:
    """Run the jump test and the clip test on the target of size `TARGET_SIZES[target_index]`."""
    decoder, settings = network.decoder, network.decoder.settings
    rng = np.random.default_rng(200 + target_index)
    background = (128 + BACKGROUND_CONTRAST * (generate_texture(FRAME_PX, FRAME_PX, rng) - 128.0)).astype(np.uint8)
    texture, (width, height) = generate_target(rng), TARGET_SIZES[target_index]

    def render_frame(dx: float, dy: float, scale: float) -> tuple[np.ndarray, Box]:
        w, h = round(width * scale), round(height * scale)
        box = Box(round((FRAME_PX - w) / 2 + dx), round((FRAME_PX - h) / 2 + dy), w, h)
        return draw_target(background, texture, box), box

    regresses_size = decoder.regresses_size
    reach_crop_px = min(decoder.span_px, settings.search_px - settings.template_px) / 2
    # The lower limit is for networks whose two crops have one size. The upper one keeps the target in the frame.
    reach_px = min(
        max(reach_crop_px * min(decoder.geometry.compute_search_scale(CenterBox(0, 0, width, height))), 32),
        FRAME_PX / 2,
    )
    motion_gains, size_gains, jump_ious, clip_ious = [], [], [], []
    with closing(LocalSearch(network)) as local_search:
        center_box = start = local_search.set_template(*render_frame(0, 0, 1))
        for x, y, scale in JUMPS:
            dx, dy = x * reach_px, y * reach_px
            frame, box = render_frame(dx, dy, scale if regresses_size else 1)
            detected = local_search.detect_target(frame, start, scale_count=1, windowed=False).center_box
            motion_gains.append(((detected.cx - start.cx) * dx + (detected.cy - start.cy) * dy) / (dx**2 + dy**2))
            size_gains.append(math.log(detected.w * detected.h / (width * height)) / math.log(scale**2))
            jump_ious.append(compute_iou(decoder.geometry.to_box(detected), box))
        x, y, scale = CLIP_STEP
        for step in range(1, CLIP_FRAME_COUNT + 1):
            frame, box = render_frame(step * x * width, step * y * height, scale**step)
            center_box = local_search.detect_target(frame, center_box).center_box
            clip_ious.append(compute_iou(decoder.geometry.to_box(center_box), box))
    # The mean cancels a constant bias in size, since the target shrinks as often as it grows.
    size_gain = float(np.mean(size_gains)) if regresses_size else None
    return TrackingMeasurement(
        float(np.median(motion_gains)), size_gain, float(np.median(jump_ious)), float(np.mean(clip_ious))
    )
