"""The search for the smallest compressed network that passes the gate, with quantization, on one target."""

import logging
from contextlib import closing
from dataclasses import dataclass, replace
from statistics import median

import onnx_ir as ir

from siamedge.calibration.compression.allocation import CPU_COSTS, GPU_COSTS, list_allocations
from siamedge.calibration.compression.analysis import GraphAnalysis, analyze_graph
from siamedge.calibration.compression.rewrite import compress_graph
from siamedge.calibration.compression.samples import generate_augmented_samples
from siamedge.calibration.dataset import CalibrationDataset
from siamedge.calibration.mixed_precision.search import get_agreement_target, has_passed_with_margin
from siamedge.calibration.recorder import ManifestRecorder
from siamedge.calibration.samples import CalibrationSample, compute_iou_error, relabel_samples
from siamedge.calibration.variants import VariantCalibrator
from siamedge.evaluation.comparison import Tracks, compare_to_reference, compute_reference_tracks
from siamedge.evaluation.gate import get_agreement_floor
from siamedge.evaluation.holdout import split_holdout
from siamedge.evaluation.independence import find_videos
from siamedge.evaluation.segments import plan_segments
from siamedge.export.graph.counts import count_operations
from siamedge.export.writer import load_graph
from siamedge.runtime.bundle.manifest import AccuracyRecord, CompressionTrial, GraphEntry, WorkBudget
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.engines import BACKENDS, CompiledGraph
from siamedge.runtime.engines.openvino import OpenVINOEngine, read_model
from siamedge.runtime.inference.cache import Cache
from siamedge.runtime.timing import time_interleaved

log = logging.getLogger("siamedge")

# The IoU error that a size may have in FP32 to be quantized and validated, as a multiple of max_drop.
ERROR_LIMIT_FACTOR = 2.0
# Each size after a failed one has at most this fraction of its error.
RETRY_ERROR_RATIO = 0.7
HELD_OUT_FRACTION = 0.25
# The steps tracked on other targets, as a fraction of the validation steps.
OTHER_TARGET_STEP_FRACTION = 0.5
TIMING_SECONDS = 0.1


@dataclass(frozen=True)
class CompressionDataset:
    """What the compression of all targets shares."""

    analysis: GraphAnalysis
    screening_samples: list[CalibrationSample]
    """From held-out scenes, half of them augmented, with the FP32 tracker's boxes."""
    other_target_tracks: Tracks
    """The FP32 tracker's segments of automatically selected targets in the held-out videos."""


def collect_compression_dataset(
    bundle: Bundle, dataset: CalibrationDataset, budget: WorkBudget, cache: Cache
) -> CompressionDataset:
    """Analyze the search graph of `bundle` on augmented samples of `dataset`. `cache` holds the FP32 tracks."""
    reference, count = dataset.reference, budget.compression_samples
    fitting_sequences, held_out_sequences = split_holdout(dataset.sequences, "calibration")
    log.info("Analyzing the search graph on %d augmented samples", count)
    samples = generate_augmented_samples(reference, fitting_sequences, count, budget.seed)
    held_out = generate_augmented_samples(reference, held_out_sequences, int(HELD_OUT_FRACTION * count), budget.seed)
    # Only tracked samples have a state in its usual range.
    samples += dataset.range_samples[: count * reference.is_stateful]
    analysis = analyze_graph(load_graph(bundle, bundle.get_fp32_graph_entry("search")), reference, samples, held_out)
    augmented = relabel_samples(reference.search, reference.decoder, held_out)
    planned = plan_segments(dataset.other_targets, OTHER_TARGET_STEP_FRACTION * budget.validation_steps)
    tracks = compute_reference_tracks(bundle, reference, planned, cache)
    return CompressionDataset(analysis, augmented + dataset.held_out_samples[: len(augmented)], tracks)


class CompressionSearch:
    """Adds the compressed variants of the backend `budget.target` through `recorder`."""

    def __init__(
        self,
        compression: CompressionDataset,
        dataset: CalibrationDataset,
        recorder: ManifestRecorder,
        budget: WorkBudget,
        max_drop: float,
    ) -> None:
        self._analysis, self._samples = compression.analysis, compression.screening_samples
        self._other_target_tracks = compression.other_target_tracks
        self._dataset, self._recorder, self._budget, self._max_drop = dataset, recorder, budget, max_drop
        self._entry = recorder.bundle.get_fp32_graph_entry("search")
        costs = GPU_COSTS if BACKENDS[budget.target].is_accelerator else CPU_COSTS
        self._allocations = list_allocations(self._analysis, costs)
        self._trials: dict[int, CompressionTrial] = {}
        """By the index of the allocation."""

    def add_variants(self) -> tuple[VariantCalibrator, AccuracyRecord] | None:
        """Validate sizes, from the smallest that the screening allows to larger ones, until one passes with a margin.

        Returns:
            The calibrator and the best record of the stored size, whatever its verdict. None if no size is allowed.
        """
        validator, limit = self._dataset.validator, ERROR_LIMIT_FACTOR * self._max_drop
        result, selected_index, index = None, None, self._find_candidate(limit, len(self._allocations))
        for attempts_left in reversed(range(self._budget.precision_trials)):
            if index is None:
                break
            result = None  # Frees the previous size's graphs.
            self._recorder.remove_compressed_variants(self._budget.target)
            result, selected_index = self._calibrate_size(index), index
            if has_passed_with_margin(result[1]) or not (validator.can_pass and attempts_left):
                break
            # The disagreement on the held-out video is about proportional to the screened error.
            ratio = (1 - get_agreement_target(self._max_drop)) / max(1 - (result[1].agreement or 0), 1e-6)
            index = self._find_candidate(min(ratio, RETRY_ERROR_RATIO) * self._trials[index].iou_error, index)
        if result is None:
            log.warning(
                "No compressed network is within max_drop=%g, so %s has none.", self._max_drop, self._budget.target
            )
        self._record_trials(selected_index)
        return result

    def _find_candidate(self, error_limit: float, stop: int) -> int | None:
        """As `_find_smallest`, but the size must also reach the floor of step agreement on other targets, in FP32.

        Compression removes what its samples did not need, which the few annotated targets of a calibration set hide.
        """
        tracks, floor = self._other_target_tracks, get_agreement_floor(self._max_drop)
        while (index := self._find_smallest(error_limit, stop)) is not None:
            trial = self._trials[index]
            label = f"{trial.mac_fraction:.0%} of the arithmetic"
            network = replace(self._dataset.reference, label=label, search=self._build_size(index)[1])
            agreement = compare_to_reference(network, tracks, find_videos(tracks)).agreement
            log.info("With %s, the step agreement on other targets is %.3f", label, agreement)
            if agreement >= floor:
                break
            error_limit, stop = RETRY_ERROR_RATIO * trial.iou_error, index
        return index

    def _find_smallest(self, error_limit: float, stop: int) -> int | None:
        """Return by bisection the last index before `stop` whose IoU error is at most `error_limit`, or None."""
        known_errors = {index: trial.iou_error for index, trial in self._trials.items() if index < stop}
        low, high = max((index for index, error in known_errors.items() if error <= error_limit), default=-1), stop
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self._screen_size(middle) <= error_limit else (low, middle)
        return None if low < 0 else low

    def _screen_size(self, index: int) -> float:
        if index not in self._trials:
            model, graph = self._build_size(index)
            iou_error = compute_iou_error(graph, self._dataset.reference.decoder, self._samples)
            mac_fraction = count_operations(model).macs / self._entry.counts.macs
            self._trials[index] = self._create_trial(graph, mac_fraction, iou_error)
            log.info("With %.0f%% of the arithmetic, the IoU error is %.3f", 100 * mac_fraction, iou_error)
        return self._trials[index].iou_error

    def _compress(self, entry: GraphEntry, index: int) -> ir.Model:
        return compress_graph(load_graph(self._recorder.bundle, entry), self._analysis, self._allocations[index])

    def _build_size(self, index: int) -> tuple[ir.Model, CompiledGraph]:
        engine, model = self._dataset.engine, self._compress(self._entry, index)
        assert isinstance(engine, OpenVINOEngine)
        return model, engine.compile(read_model(ir.to_proto(model).SerializeToString()), self._entry, "fp32")

    def _calibrate_size(self, index: int) -> tuple[VariantCalibrator, AccuracyRecord]:
        model, mac_fraction = self._compress(self._entry, index), self._trials[index].mac_fraction

        def get_model(entry: GraphEntry) -> ir.Model:
            return model if entry == self._entry else self._compress(entry, index)

        log.info("Calibrating the network with %.0f%% of the arithmetic", 100 * mac_fraction)
        # In the same time, a smaller network gets a finer ranking, which finds its few sensitive layers.
        counts = {"precision_trials": 1, "ranking_trials": int(self._budget.ranking_trials / mac_fraction)}
        budget = self._budget.model_copy(update=counts)
        calibrator = VariantCalibrator(self._dataset, self._recorder, budget, self._max_drop, get_model)
        return calibrator, calibrator.add_variants()

    def _create_trial(self, graph: CompiledGraph, mac_fraction: float, iou_error: float) -> CompressionTrial:
        with closing(graph.create_session()) as session:
            session.bind_template_features(self._samples[0].template)
            session.crops[:] = self._samples[0].crops[:1]
            network_ms = median(time_interleaved({0: session.run}, TIMING_SECONDS, min_rounds=1)[0])
        return CompressionTrial(
            target=self._budget.target, mac_fraction=mac_fraction, iou_error=iou_error, network_ms=network_ms
        )

    def _record_trials(self, selected_index: int | None) -> None:
        """Store the exact graph as a trial, and then the screened sizes in descending order."""
        trials = [self._create_trial(self._dataset.reference.search, 1, 0)] + [
            trial.model_copy(update={"is_selected": index == selected_index})
            for index, trial in sorted(self._trials.items())
        ]
        self._recorder.append_records(compression_trials=trials)
