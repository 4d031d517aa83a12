"""Layer ranking by the ratio of INT8 box error to latency saved."""

from collections.abc import Iterator
from itertools import accumulate

from siamedge.calibration.quantizers.base import Quantizer
from siamedge.calibration.samples import CalibrationSample, compute_iou_error
from siamedge.evaluation.cost import estimate_saved_ms
from siamedge.runtime.bundle.manifest import LayerSensitivity
from siamedge.runtime.decoders import Decoder
from siamedge.runtime.progress import create_progress_bar

# Each candidate retains at most this fraction of the previous candidate's summed IoU error.
RESIDUAL_ERROR_RATIO = 0.6
# The fraction of INT8's latency saving that may be traded for an accuracy margin.
CHEAP_LATENCY_FRACTION = 0.03


def rank_layers(
    quantizer: Quantizer, decoder: Decoder, samples: list[CalibrationSample], trial_count: int
) -> list[LayerSensitivity]:
    """Return groups of layers in descending order of IoU error per millisecond saved.

    Evaluating every layer of a large network is too slow, so the group with the largest error on `samples` is
    bisected until `trial_count` groups have been evaluated.
    """
    with create_progress_bar(None, "Ranking layers", unit="trial") as progress_bar:

        def evaluate_halves(layers: tuple[str, ...]) -> Iterator[LayerSensitivity]:
            for half in filter(None, (layers[: len(layers) // 2], layers[len(layers) // 2 :])):
                iou_error = compute_iou_error(quantizer.compile_graph(half, isolated=True), decoder, samples)
                progress_bar.update()
                saved_ms = estimate_saved_ms(sum(quantizer.layers[name] for name in half))
                yield LayerSensitivity(layers=half, box_change=iou_error, saved_ms=saved_ms)

        groups = list(evaluate_halves(tuple(quantizer.layers)))
        for _ in range(trial_count // 2 - 1):
            if not (divisible := [group for group in groups if len(group.layers) > 1]):
                break
            worst = max(divisible, key=lambda group: group.box_change)
            groups.remove(worst)
            groups += evaluate_halves(worst.layers)
    return sorted(groups, key=lambda group: -group.box_change / max(group.saved_ms, 1e-9))


def generate_float_layer_sets(ranking: list[LayerSensitivity]) -> Iterator[list[str]]:
    """Yield growing sets of float layers, from none to all but the last group of `ranking`."""
    residual_error = error_threshold = sum(group.box_change for group in ranking)
    float_layer_names: list[str] = []
    for rank, group in enumerate(ranking, 1):
        if residual_error <= error_threshold or rank == len(ranking):
            yield list(float_layer_names)
            error_threshold = RESIDUAL_ERROR_RATIO * residual_error
        float_layer_names += group.layers
        residual_error -= group.box_change


def select_cheap_layers(ranking: list[LayerSensitivity], float_layer_names: list[str]) -> list[str]:
    """Return the next layers of `ranking` after `float_layer_names` that fit in CHEAP_LATENCY_FRACTION."""
    int8_groups = [group for group in ranking if group.layers[0] not in float_layer_names]
    costs_ms, budget_ms = (
        accumulate(group.saved_ms for group in int8_groups),
        CHEAP_LATENCY_FRACTION * sum(group.saved_ms for group in ranking),
    )
    return [
        name
        for group, cost_ms in zip(int8_groups[:-1], costs_ms, strict=False)
        if cost_ms <= budget_ms
        for name in group.layers
    ]
