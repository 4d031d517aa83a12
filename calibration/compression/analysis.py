"""Measuring, at each layer's input and output, the effect on the box of keeping only some components."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir
import torch

from siamedge.calibration.compression import bases
from siamedge.calibration.compression.autograd import DifferentiableGraph
from siamedge.calibration.compression.bases import Basis, Moments
from siamedge.calibration.compression.objective import BoxObjective
from siamedge.calibration.compression.structure import (
    ChannelGroup,
    DenseLayer,
    find_channel_groups,
    find_dense_layers,
)
from siamedge.calibration.samples import CalibrationSample
from siamedge.export.graph.queries import count_elements, get_static_shape
from siamedge.runtime.engines import Arrays
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.progress import create_progress_bar

POSITIONS_PER_SAMPLE = 512
OBJECTIVE_SAMPLE_COUNT = 16
# A narrower tensor fills no more than one vector register, so reducing it saves nothing.
MIN_FACTORIZED_WIDTH = 17
Side = Literal["input", "output"]
SIDES: tuple[Side, ...] = ("input", "output")


class Site(NamedTuple):
    """One side of a layer."""

    layer_name: str
    side: Side


@dataclass(frozen=True)
class GraphAnalysis:
    """An error curve's element k is the mean squared effect on the outputs of keeping k components."""

    layers: list[DenseLayer]
    groups: list[ChannelGroup]
    moments: dict[Site, Moments]
    principal_bases: dict[Site, Basis]
    channel_orders: dict[str, np.ndarray]
    """By the name of the group."""
    width_errors: dict[str, np.ndarray]
    rank_errors: dict[Site, np.ndarray]


def list_factorizable_sites(layer: DenseLayer) -> list[Site]:
    """Return both sides of a spatial kernel. A matrix has only one rank, which is measured on its narrower side."""
    output_width, input_width = layer.weights.shape[:2]
    widths = {Site(layer.name, "input"): input_width, Site(layer.name, "output"): output_width}
    if count_elements(layer.output) == output_width:  # With one position, the layer's time is dispatch overhead.
        return []
    sites = list(widths) if layer.tap_count > 1 else [min(widths, key=widths.__getitem__)]
    return [site for site in sites if widths[site] >= MIN_FACTORIZED_WIDTH]


def analyze_graph(
    model: ir.Model, reference: LoadedNetwork, samples: list[CalibrationSample], held_out: list[CalibrationSample]
) -> GraphAnalysis:
    """Fit the bases of the search graph `model` on `samples`, and measure their error curves on `held_out`."""
    layers = find_dense_layers(model)
    groups = find_channel_groups(layers)
    factorizable = [site for layer in layers for site in list_factorizable_sites(layer)]
    pruned = {group: [Site(layer.name, "input") for layer in group.consumers] for group in groups}
    sites = list(dict.fromkeys([*factorizable, *(site for items in pruned.values() for site in items)]))
    if not sites:
        return GraphAnalysis(layers, groups, {}, {}, {}, {}, {})
    sampler = _GradientSampler(model, layers, sites, _create_objective(reference, samples[:OBJECTIVE_SAMPLE_COUNT]))
    padded_sites = {Site(layer.name, "input") for layer in layers if layer.is_padded}
    moments = _collect_moments(sampler.iter_tensors(samples, "Fitting the compression"), padded_sites)

    orders = {group.name: bases.order_channels([moments[site] for site in pruned[group]]) for group in groups}
    principal_bases = {site: bases.compute_principal_basis(moments[site]) for site in factorizable}
    # Each key of `terms` has one error curve, to which each of its sites contributes through one basis.
    terms: dict[Site | str, dict[Site, Basis]] = {site: {site: basis} for site, basis in principal_bases.items()}
    for group, group_sites in pruned.items():
        terms[group.name] = {
            site: bases.compute_channel_basis(moments[site], orders[group.name]) for site in group_sites
        }
    errors = _measure_errors(sampler.iter_tensors(held_out, "Measuring each rank's error"), terms, moments)
    width_errors = {group.name: errors[group.name] for group in groups}
    rank_errors = {site: errors[site] for site in factorizable}
    return GraphAnalysis(layers, groups, moments, principal_bases, orders, width_errors, rank_errors)


def _create_objective(reference: LoadedNetwork, samples: list[CalibrationSample]) -> BoxObjective:
    outputs: list[Arrays] = []
    with closing(reference.search.create_session()) as session:
        for sample in samples:
            session.bind_template_features(sample.template)
            session.crops[:] = sample.crops[:1]
            outputs.append({name: array.copy() for name, array in session.run().items()})
    return BoxObjective(reference.decoder, samples, outputs)


SiteTensors = dict[Site, tuple[torch.Tensor, torch.Tensor]]
"""The activations and the gradients of one sample, each with the shape (positions, channels)."""


class _GradientSampler:
    def __init__(self, model: ir.Model, layers: list[DenseLayer], sites: list[Site], objective: BoxObjective) -> None:
        by_name = {layer.name: layer for layer in layers}
        self._model, self._objective, self._layers = model, objective, {site: by_name[site[0]] for site in sites}
        self._graph = DifferentiableGraph(model, {layer.node for layer in self._layers.values()})

    def iter_tensors(self, samples: list[CalibrationSample], description: str) -> Iterator[SiteTensors]:
        crop_px = get_static_shape(self._model.graph.inputs[0])[1]
        for sample in create_progress_bar(samples, description, unit="sample"):
            with torch.enable_grad():
                values, inputs = self._graph.run(sample.create_feed(crop_px))
            outputs = {str(value.name): values[value] for value in self._model.graph.outputs}
            seeds = self._objective.draw_gradients(sample, {name: x.detach().numpy() for name, x in outputs.items()})
            names = [name for name in seeds if outputs[name].requires_grad]
            activations = [
                inputs[layer.node] if site.side == "input" else values[layer.output]
                for site, layer in self._layers.items()
            ]
            gradients = torch.autograd.grad(
                [outputs[name] for name in names],
                activations,
                [torch.from_numpy(seeds[name]) for name in names],
                materialize_grads=True,
            )
            yield {
                site: (_flatten_positions(activation, layer), _flatten_positions(gradient, layer))
                for (site, layer), activation, gradient in zip(
                    self._layers.items(), activations, gradients, strict=True
                )
            }


def _flatten_positions(tensor: torch.Tensor, layer: DenseLayer) -> torch.Tensor:
    return tensor.detach().movedim(layer.channel_axis, -1).reshape(-1, tensor.shape[layer.channel_axis])


def _collect_moments(samples: Iterator[SiteTensors], uncentered_sites: set[Site]) -> dict[Site, Moments]:
    """Positions are drawn in proportion to their gradient's norm, since an error matters only where that is large."""
    sums: dict[Site, list[torch.Tensor]] = {}
    origins: dict[Site, torch.Tensor] = {}
    generator, sample_count = torch.Generator().manual_seed(0), 0
    for tensors in samples:
        sample_count += 1
        for site, (x, gradient) in tensors.items():
            norms = gradient.norm(dim=1) + 1e-20
            rows = torch.multinomial(norms, min(len(x), POSITIONS_PER_SAMPLE), replacement=True, generator=generator)
            # An origin near the mean keeps float32 sums accurate.
            x = x[rows] - origins.setdefault(site, x[rows].mean(0) * (site not in uncentered_sites))
            gradient = gradient[rows] * (norms.sum() / norms[rows, None]).sqrt()
            if site not in sums:
                sums[site] = [torch.zeros(x.shape[1]), *torch.zeros(2, x.shape[1], x.shape[1])]
            sums[site][0] += x.mean(0) * (site not in uncentered_sites)
            for total, matrix in zip(sums[site][1:], (x, gradient), strict=True):
                total.addmm_(matrix.T, matrix, alpha=1 / len(rows))
    moments = {}
    for site in list(sums):
        shift, square, gradient_square = (total.numpy() / sample_count for total in sums.pop(site))
        moments[site] = Moments(origins[site].numpy() + shift, square - np.outer(shift, shift), gradient_square)
    return moments


def _measure_errors(
    samples: Iterator[SiteTensors], terms: dict[Site | str, dict[Site, Basis]], moments: dict[Site, Moments]
) -> dict[Site | str, np.ndarray]:
    """Return first-order error curves. Unlike eigenvalues, they include the correlation between positions."""
    matrices = {
        key: {site: [torch.from_numpy(a) for a in (moments[site].mean, *basis)] for site, basis in items.items()}
        for key, items in terms.items()
    }
    squares: dict[Site | str, list[np.ndarray]] = defaultdict(list)
    for tensors in samples:
        for key, items in matrices.items():
            effects = [
                ((tensors[site][0] - mean) @ analysis.T * (tensors[site][1] @ synthesis)).sum(0).numpy()
                for site, (mean, analysis, synthesis) in items.items()
            ]
            squares[key].append(np.append(np.cumsum(np.sum(effects, 0, float)[::-1])[::-1], 0) ** 2)
    # Terms can cancel by chance, so no rank is credited with less error than a higher one.
    return {key: np.maximum.accumulate(np.mean(rows, 0)[::-1])[::-1] for key, rows in squares.items()}
