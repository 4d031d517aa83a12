"""The search for the smallest set of float layers that keeps one target's INT8 variant within its budget."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import numpy as np

from siamedge.calibration.budget import RANKING_SAMPLES
from siamedge.calibration.dataset import create_engine_options
from siamedge.calibration.holdout import HoldoutValidator
from siamedge.calibration.mixed_precision import sensitivity
from siamedge.calibration.quantizers.base import Quantizer
from siamedge.calibration.samples import CalibrationSample, compute_iou_error, relabel_samples
from siamedge.evaluation import gate
from siamedge.export.writer import BundleWriter
from siamedge.runtime.bundle.manifest import (
    MAX_INT8_TOLERANCE,
    PROBES,
    AccuracyRecord,
    Backend,
    GraphEntry,
    LayerSensitivity,
    QuantizedVariant,
    VariantKey,
    WorkBudget,
)
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.engines import BACKENDS, CompiledGraph, open_engine
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.inference.probes import find_worst_output_error, run_probes
from siamedge.runtime.registry import resolve_reference

log = logging.getLogger("siamedge")

# Another CPU rounds differently, and its outputs can differ from the stored ones as much as those differ from FP32.
TOLERANCE_FACTOR, MIN_TOLERANCE = 2.0, 0.05
# Other quantizers are tried above this IoU error, and one is adopted if it reduces the error by this ratio.
ACCEPTABLE_IOU_ERROR, REQUIRED_ERROR_RATIO = 0.02, 0.8
# The first candidate to pass a noisy test is subject to selection bias, so the search prefers this margin.
AGREEMENT_MARGIN = 0.015
# IoU error is less noisy than AUC. A candidate is validated only if its error is at most this multiple of max_drop.
# The samples' automatically selected targets are ambiguous, and have up to twice the error of annotated ones.
ERROR_LIMIT_FACTOR = 3.0


class MixedPrecisionSearch:
    """Selects the quantizer and the float layers of one target, and builds its INT8 graphs for any crop size.

    `get_float_graph` returns the bundle and the entry to quantize for a crop size. By default that is the exact graph.
    """

    def __init__(
        self,
        bundle: Bundle,
        target: Backend,
        reference: LoadedNetwork,
        samples: list[CalibrationSample],
        get_float_graph: Callable[[int], tuple[Bundle, GraphEntry]] | None = None,
    ) -> None:
        self._bundle, self._reference, self._samples = bundle, reference, samples
        spec = BACKENDS[target]
        self._get_float_graph = get_float_graph or (lambda px: (bundle, bundle.get_fp32_graph_entry("search", px)))
        self._entry = self._get_float_graph(bundle.manifest.tracking.search_px)[1]
        self.variant_key = VariantKey(backend=target, precision="int8", compressed=self._entry.compressed)
        self.is_simulated = spec.simulator is not None
        self.engine = open_engine(spec.simulator or target, create_engine_options(bundle))
        self._quantizer_class, *self._alternative_classes = resolve_reference(spec.quantizers)(bundle)
        self._quantizers: dict[int, Quantizer] = {}
        self._fallback: Quantizer | None = None
        """For the full crop, if that form has passed too."""
        self._ranking: list[LayerSensitivity] = []
        self._float_layer_names: list[str] = []
        self._probe_outputs: dict[str, np.ndarray] = {}

    @property
    def int8_mac_fraction(self) -> float:
        """The fraction of the layers' multiply-accumulates that is in INT8. Correlations are float in any variant."""
        entry = self._entry
        layers = self._get_quantizer(entry.crop_px).layers
        return sum(layers[name] for name in self._get_int8_layer_names(entry.crop_px)) / entry.counts.layer_macs

    def compile_graph(self, crop_px: int) -> CompiledGraph:
        """Return the search graph for `crop_px` with the selected float layers."""
        return self._get_quantizer(crop_px).compile_graph(self._get_int8_layer_names(crop_px))

    def select_float_layers(
        self, validator: HoldoutValidator, held_out: list[CalibrationSample], max_drop: float, budget: WorkBudget
    ) -> AccuracyRecord:
        """Evaluate growing sets of float layers on `validator`, at most `budget.precision_trials` of them.

        Args:
            validator: Gives each candidate its verdict.
            held_out: The exact FP32 tracker's samples, on which layers are ranked and candidates are screened.
            max_drop: The maximum paired AUC drop.
            budget: The trial counts.

        Returns:
            The first record that passes with AGREEMENT_MARGIN, or else the last that passes, or else the last.
        """
        decoder, full_px = self._reference.decoder, self._bundle.manifest.tracking.search_px
        # Layers are ranked by the error of quantization alone, but the screening includes that of compression.
        own_samples = self._relabel_samples(held_out) if self._entry.compressed else held_out
        self._select_quantizer(own_samples)
        quantizer = self._get_quantizer(full_px)
        self._ranking = sensitivity.rank_layers(
            quantizer, decoder, own_samples[:RANKING_SAMPLES], budget.ranking_trials
        )

        evaluated: list[tuple[list[str], AccuracyRecord]] = []
        candidates = list(sensitivity.generate_float_layer_sets(self._ranking))
        for names in candidates:
            self._float_layer_names = names
            graph = self.compile_graph(full_px)
            iou_error = compute_iou_error(graph, decoder, held_out)
            log.info("With %d float layers, the IoU error of INT8 is %.3f", len(names), iou_error)
            if names is not candidates[-1] and iou_error > ERROR_LIMIT_FACTOR * max_drop:
                continue
            if iou_error > max_drop and (cheap_names := sensitivity.select_cheap_layers(self._ranking, names)):
                self._float_layer_names = names = names + cheap_names
                graph = self.compile_graph(full_px)
            label = f"{self.variant_key} with {len(names)} of {len(quantizer.layers)} layers in float"
            network = replace(self._reference, label=label, search=graph)
            record = validator.measure_accuracy(
                network, self.variant_key, self.engine.hardware, max_drop, simulated=self.is_simulated
            )
            evaluated.append((names, record))
            if _should_stop(record, validator) or len(evaluated) == budget.precision_trials:
                break
        self._float_layer_names, record = max(reversed(evaluated), key=lambda pair: pair[1].verdict == "pass")
        if record.verdict == "pass" and (fallback := quantizer.create_fallback()):
            graph = fallback.compile_graph(self._get_int8_layer_names(full_px))
            network = replace(self._reference, label=f"{self.variant_key} for other devices", search=graph)
            if validator.measure_accuracy(network, self.variant_key, self.engine.hardware, max_drop).verdict == "pass":
                self._fallback = fallback
        return record

    def save_variant(self, writer: BundleWriter, crop_px: int) -> tuple[list[GraphEntry], QuantizedVariant]:
        """Write the graphs for `crop_px`. Return their entries, and the variant for all crop sizes saved so far."""
        quantizer, int8_names = self._get_quantizer(crop_px), self._get_int8_layer_names(crop_px)
        entries = quantizer.save_graphs(int8_names, writer)
        if fallback := self._fallback and (
            self._fallback if crop_px == self._entry.crop_px else quantizer.create_fallback()
        ):
            entries += fallback.save_graphs(int8_names, writer)
        probes, file_name = self._bundle.load_arrays(PROBES), f"probes-{self.variant_key}.npz"
        self._probe_outputs |= run_probes(self._reference.template, [self.compile_graph(crop_px)], probes)
        writer.add_arrays(file_name, self._probe_outputs)
        error = find_worst_output_error(self._probe_outputs, probes, self._bundle.manifest.tracking)[0]
        return entries, QuantizedVariant(
            target=self.variant_key.backend,
            compressed=self.variant_key.compressed,
            answers=file_name,
            tolerance=min(max(MIN_TOLERANCE, TOLERANCE_FACTOR * error), MAX_INT8_TOLERANCE),
            float_layers=tuple(self._float_layer_names),
            sensitivity=tuple(self._ranking),
        )

    def _get_quantizer(self, crop_px: int) -> Quantizer:
        if crop_px not in self._quantizers:
            log.info("Collecting ranges for %s from %d samples at %d px", self.variant_key, len(self._samples), crop_px)
            self._quantizers[crop_px] = self._quantizer_class(
                *self._get_float_graph(crop_px), self._samples, self.engine
            )
        return self._quantizers[crop_px]

    def _get_int8_layer_names(self, crop_px: int) -> set[str]:
        return set(self._get_quantizer(crop_px).layers) - set(self._float_layer_names)

    def _relabel_samples(self, samples: list[CalibrationSample]) -> list[CalibrationSample]:
        """Return `samples` with the boxes of the float graph that is quantized."""
        bundle, entry = self._get_float_graph(self._entry.crop_px)
        with closing(self.engine.load(bundle.get_graph_path(entry), entry, "fp32")) as graph:
            return relabel_samples(graph, self._reference.decoder, samples)

    def _select_quantizer(self, held_out: list[CalibrationSample]) -> None:
        """Adopt an alternative quantizer only for a clear reduction in error, since it can increase latency."""
        entry, decoder = self._entry, self._reference.decoder
        best_error = compute_iou_error(self.compile_graph(entry.crop_px), decoder, held_out)
        for quantizer_class in self._alternative_classes:
            if best_error > ACCEPTABLE_IOU_ERROR:
                quantizer = quantizer_class(*self._get_float_graph(entry.crop_px), self._samples, self.engine)
                error = compute_iou_error(quantizer.compile_graph(quantizer.layers), decoder, held_out)
                if error < REQUIRED_ERROR_RATIO * best_error:
                    self._quantizer_class, best_error = quantizer_class, error
                    self._quantizers = {entry.crop_px: quantizer}


def get_agreement_target(max_drop: float) -> float:
    """Return the step agreement at which a search for a passing variant stops."""
    return gate.get_agreement_floor(max_drop) + AGREEMENT_MARGIN


def _has_margin(record: AccuracyRecord) -> bool:
    return (record.agreement or 0) >= get_agreement_target(record.max_drop)


def has_passed_with_margin(record: AccuracyRecord) -> bool:
    """Return whether `record` is a pass whose step agreement exceeds the floor by AGREEMENT_MARGIN."""
    return record.verdict == "pass" and _has_margin(record)


def _should_stop(record: AccuracyRecord, validator: HoldoutValidator) -> bool:
    """Return whether `record` passes with a margin, or more float layers cannot improve its verdict."""
    if validator.can_pass:
        return has_passed_with_margin(record)
    return _has_margin(record) or validator.rule.tracking.verdict == "regression"
