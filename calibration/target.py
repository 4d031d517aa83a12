"""The calibration of one target: its variants, confidence weights and adaptive policy."""

import logging
from dataclasses import replace
from functools import partial

from siamedge.calibration import confidence, policy
from siamedge.calibration.compression.search import CompressionDataset, CompressionSearch
from siamedge.calibration.dataset import CalibrationDataset
from siamedge.calibration.holdout import subsample_sequences
from siamedge.calibration.recorder import ManifestRecorder
from siamedge.calibration.variants import VariantCalibrator
from siamedge.runtime.bundle.manifest import AccuracyRecord, VariantKey, WorkBudget
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.tracking.confidence.classifier import get_default_weights

log = logging.getLogger("siamedge")


class TargetCalibrator:
    """Calibrates the backend `budget.target` on `dataset`, and stores the results through `recorder`."""

    def __init__(
        self, dataset: CalibrationDataset, recorder: ManifestRecorder, budget: WorkBudget, max_drop: float
    ) -> None:
        self._dataset, self._recorder, self._budget, self._max_drop = dataset, recorder, budget, max_drop
        self._full_px = recorder.bundle.manifest.tracking.search_px

    def calibrate_target(self, adaptive: bool, compression: CompressionDataset | None = None) -> None:
        """Add the variants, and with `compression` the compressed ones.

        The confidence weights and, if `adaptive`, a policy are tuned for the variant with the least arithmetic that
        passes. The other variants use them too.
        """
        dataset, recorder = self._dataset, self._recorder
        arguments = (dataset, recorder, self._budget, self._max_drop)
        calibrators = [VariantCalibrator(*arguments)]
        record = calibrators[0].add_variants()
        if compression:
            result = CompressionSearch(compression, *arguments).add_variants()
            if result and result[1].verdict == "pass":
                calibrators, record = [*calibrators, result[0]], result[1]
        for stored in recorder.bundle.manifest.measurements:
            if stored.choice.backend == self._budget.target and stored.verdict != "pass":
                log.warning("%s did not pass on the held-out video, so auto avoids it.", stored.choice)
        network = self._add_confidence_weights(record.choice, calibrators[-1].add_network(record.choice))
        if adaptive:
            self._add_adaptive_policy(network, calibrators, record)
        recorder.remove_compression_sources()
        recorder.append_records(work_budgets=[self._budget])

    def _add_confidence_weights(self, variant_key: VariantKey, network: LoadedNetwork) -> LoadedNetwork:
        """Fit and store the confidence weights of `variant_key`, and return a network that uses them."""
        budget = self._budget
        observations = confidence.record_observations(
            network, subsample_sequences(self._dataset.sequences), budget.confidence_steps, budget.seed
        )
        prior = get_default_weights(network.decoder)
        weights = confidence.fit_weights(observations, prior, network.stages.confidence)
        weights = weights.model_copy(update={"choice": variant_key})
        self._recorder.append_records(confidence=[weights])
        return replace(network, confidence=weights)

    def _add_adaptive_policy(
        self, network: LoadedNetwork, calibrators: list[VariantCalibrator], record: AccuracyRecord
    ) -> None:
        dataset, recorder, tuned_calibrator = self._dataset, self._recorder, calibrators[-1]
        crop_sizes = {graph.crop_px for graph in recorder.bundle.list_graph_entries() if graph.role == "search"}
        tuned = policy.tune_policy(
            sorted(crop_sizes),
            network,
            partial(tuned_calibrator.compile_graph, record.choice),
            dataset.range_samples,
            dataset.validator,
            record,
            self._max_drop,
            self._budget.policy_trials,
        )
        if tuned is None:
            return
        adaptive_policy, adaptive_record = tuned
        recorder.append_records(policies=[adaptive_policy], measurements=[adaptive_record])
        for calibrator in calibrators if adaptive_policy.crop_px < self._full_px else ():
            calibrator.add_crop_size(adaptive_policy.crop_px)
