"""The variants of one target that are made from one float network, which is exact or compressed."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from siamedge.calibration.dataset import CalibrationDataset
from siamedge.calibration.embedding import add_int8_embedding_graph
from siamedge.calibration.mixed_precision.search import MixedPrecisionSearch, has_passed_with_margin
from siamedge.calibration.recorder import ManifestRecorder
from siamedge.calibration.samples import iter_overflow_feeds
from siamedge.evaluation.variants import REFERENCE_VARIANT
from siamedge.runtime.bundle.manifest import (
    PORTABLE,
    PROBES,
    AccuracyRecord,
    GraphEntry,
    QuantizedVariant,
    VariantKey,
    WorkBudget,
)
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.engines import BACKENDS, CompiledGraph
from siamedge.runtime.errors import EngineError
from siamedge.runtime.inference.encoder import TemplateEncoder
from siamedge.runtime.inference.network import LoadedNetwork, load_network
from siamedge.runtime.inference.probes import FLOAT_TOLERANCES, run_probes
from siamedge.runtime.registry import resolve_reference

BF16_VARIANT = VariantKey(backend=REFERENCE_VARIANT.backend, precision="bf16")
# With at least this fraction of the MACs in INT8, no float variant can be faster.
MOSTLY_INT8_FRACTION = 0.8


class VariantCalibrator:
    """Adds the INT8 and float variants of the backend `budget.target` through `recorder`.

    With `get_compressed_model`, they are made from the model that it returns for an exact graph.
    """

    def __init__(
        self,
        dataset: CalibrationDataset,
        recorder: ManifestRecorder,
        budget: WorkBudget,
        max_drop: float,
        get_compressed_model: Callable[[GraphEntry], ir.Model] | None = None,
    ) -> None:
        self._dataset, self._recorder, self._budget, self._max_drop = dataset, recorder, budget, max_drop
        self._target, self._backend, self._get_model = budget.target, BACKENDS[budget.target], get_compressed_model
        self._full_px = recorder.bundle.manifest.tracking.search_px
        self._float_key = VariantKey(
            backend=self._target, precision=self._backend.trusted_precisions[-1], compressed=bool(self._get_model)
        )
        self._compressed_entries: dict[int, GraphEntry] = {}
        self._float_probe_outputs: dict[str, np.ndarray] = {}
        self._has_float_variant = not self._get_model
        self._search = MixedPrecisionSearch(
            recorder.bundle, self._target, dataset.reference, dataset.range_samples, self._get_float_graph
        )

    def add_variants(self) -> AccuracyRecord:
        """Store the variants for the full crop, with INT8's float layers selected on the held-out samples.

        Returns:
            The record of the lowest precision that passes. If none does, the last one.
        """
        recorder, search, held_out = self._recorder, self._search, self._dataset.held_out_samples
        int8_record = search.select_float_layers(self._dataset.validator, held_out, self._max_drop, self._budget)
        records, is_mostly_int8 = [int8_record], search.int8_mac_fraction >= MOSTLY_INT8_FRACTION
        if self._get_model:
            # If INT8 fails with most of the arithmetic, a larger size in INT8 is still faster than this one in float.
            self._has_float_variant = search.is_simulated or not is_mostly_int8
            records += [self._measure_compressed_float()] if self._has_float_variant else []
        else:
            self._add_lowered_graphs(recorder.bundle.get_fp32_graph_entry("template"))
            records += [] if is_mostly_int8 and int8_record.verdict == "pass" else self._measure_bf16()
            if self._target == REFERENCE_VARIANT.backend:
                add_int8_embedding_graph(self._dataset, recorder)
        self.add_crop_size(self._full_px)
        recorder.append_records(measurements=records)
        fallback = records[-1] if self._get_model else self._create_trusted_record()
        passed = sorted(
            (record for record in records if record.verdict == "pass"),
            key=lambda record: record.choice.compressed and not has_passed_with_margin(record),
        )
        return passed[0] if passed else fallback

    def add_network(self, variant_key: VariantKey) -> LoadedNetwork:
        """Return the network of one of the variants, for the full crop and on this machine's CPU.

        A compressed one gets an embedding graph, since the exact template graph can cost more than its whole search.
        """
        network, recorder = self._dataset.reference, self._recorder
        if self._get_model and not self._backend.lowering:
            model, stem = (
                self._get_model(recorder.bundle.get_fp32_graph_entry("template")),
                f"{self._target}-compressed",
            )
            fields = {"role": "embedding", "target": self._target, "compressed": True}
            entry = recorder.writer.add_graph(model, f"embedding-{stem}.onnx", f"weights-{stem}.bin", **fields)
            recorder.append_records(graphs=[entry])
            graph = self._search.engine.load(recorder.bundle.get_graph_path(entry), entry, "fp32")
            network = replace(network, encoder=TemplateEncoder(network.template, graph))
        return replace(network, search=self.compile_graph(variant_key, self._full_px))

    def compile_graph(self, variant_key: VariantKey, crop_px: int) -> CompiledGraph:
        """Return the search graph of one of the variants, on this machine's CPU."""
        if variant_key.precision == "int8":
            return self._search.compile_graph(crop_px)
        bundle, entry = self._get_float_graph(crop_px)
        engine = self._search.engine if variant_key.compressed else self._dataset.engine
        return engine.load(bundle.get_graph_path(entry), entry, "bf16" if variant_key == BF16_VARIANT else "fp32")

    def add_crop_size(self, crop_px: int) -> None:
        """Store each variant's search graph for `crop_px`."""
        recorder, entry = self._recorder, self._get_float_graph(crop_px)[1]
        recorder.set_variant(*self._search.save_variant(recorder.writer, crop_px))
        if self._has_float_variant:
            self._add_lowered_graphs(entry)
        if self._has_float_variant and entry.compressed:
            self._add_compressed_float(entry)

    def _get_float_graph(self, crop_px: int) -> tuple[Bundle, GraphEntry]:
        """A compressed graph is stored as a portable one, until the recorder's `remove_compression_sources`."""
        recorder = self._recorder
        exact_entry = recorder.bundle.get_fp32_graph_entry("search", crop_px)
        if self._get_model is None:
            return recorder.bundle, exact_entry
        if crop_px not in self._compressed_entries:
            stem, model = f"{self._target}-compressed", self._get_model(exact_entry)
            self._compressed_entries[crop_px] = entry = recorder.writer.add_graph(
                model, f"search-{crop_px}-{stem}.onnx", f"weights-{stem}.bin", target=PORTABLE, compressed=True
            )
            recorder.append_records(graphs=[entry])
        return recorder.bundle, self._compressed_entries[crop_px]

    def _add_compressed_float(self, entry: GraphEntry) -> None:
        recorder, key = self._recorder, self._float_key
        graph, file_name = self.compile_graph(key, entry.crop_px), f"probes-{key}.npz"
        probes = recorder.bundle.load_arrays(PROBES)
        self._float_probe_outputs |= run_probes(self._dataset.reference.template, [graph], probes)
        recorder.writer.add_arrays(file_name, self._float_probe_outputs)
        variant = QuantizedVariant(
            target=self._target,
            precision=key.precision,
            compressed=True,
            answers=file_name,
            tolerance=FLOAT_TOLERANCES[key.precision],
            float_layers=(),
            sensitivity=(),
        )
        recorder.set_variant(
            [] if self._backend.lowering else [entry.model_copy(update={"target": self._target})], variant
        )

    def _add_lowered_graphs(self, entry: GraphEntry) -> None:
        if lower_graph := resolve_reference(self._backend.lowering):
            recorder, feeds = self._recorder, iter_overflow_feeds(self._dataset.range_samples, entry.crop_px)
            graphs = lower_graph(recorder.bundle, entry, recorder.writer, feeds)
            precision = self._float_key.precision  # A compressed graph has a verdict and probes for only this one.
            recorder.append_records(graphs=[g for g in graphs if not g.compressed or g.precision == precision])

    def _measure_compressed_float(self) -> AccuracyRecord:
        key, search = self._float_key, self._search
        network = replace(self._dataset.reference, label=str(key), search=self.compile_graph(key, self._full_px))
        return self._dataset.validator.measure_accuracy(
            network, key, search.engine.hardware, self._max_drop, simulated=search.is_simulated
        )

    def _measure_bf16(self) -> list[AccuracyRecord]:
        """Return the accuracy of bf16, or nothing if this target cannot run it here."""
        engine, validator = self._dataset.engine, self._dataset.validator
        if self._target == BF16_VARIANT.backend and BF16_VARIANT.precision in engine.precisions:
            with suppress(EngineError):  # Output validation failed.
                network = load_network(self._recorder.bundle, engine, BF16_VARIANT)
                return [validator.measure_accuracy(network, BF16_VARIANT, engine.hardware, self._max_drop)]
        return []

    def _create_trusted_record(self) -> AccuracyRecord:
        """Return a passing record for the precision that needs no verdict. It is used for tuning and is not stored."""
        return AccuracyRecord(
            choice=self._float_key,
            verdict="pass",
            simulated=self._search.is_simulated,
            hardware=self._dataset.engine.hardware,
            max_drop=self._max_drop,
            drop=None,
            drop_bound=None,
            agreement=None,
            sequences=0,
        )
