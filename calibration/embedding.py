"""An INT8 copy of a large template graph, for the embeddings that set the latency of a track's slowest frames."""

import logging
from dataclasses import dataclass

import numpy as np

from siamedge.calibration.budget import MIN_SAMPLES
from siamedge.calibration.dataset import CalibrationDataset
from siamedge.calibration.quantizers.nncf_quantizer import NNCFQuantizer
from siamedge.calibration.recorder import ManifestRecorder
from siamedge.runtime.bundle.manifest import PROBES, SEARCH_CROP, GraphEntry
from siamedge.runtime.inference.probes import EMBEDDING_TOLERANCE, compare_templates

log = logging.getLogger("siamedge")

# A smaller graph spends much of its time outside the dense layers, so INT8 saves little.
MIN_TEMPLATE_MACS = 500_000_000


class _EmbeddingQuantizer(NNCFQuantizer):
    clips_outliers = False  # An embedding is computed when a crop is unlike the target, so outliers matter.


@dataclass(frozen=True)
class _TemplateSample:
    crop: np.ndarray
    entry: GraphEntry

    def create_feed(self, crop_px: int) -> dict[str, np.ndarray]:
        return dict.fromkeys(self.entry.inputs, self.crop)


def add_int8_embedding_graph(dataset: CalibrationDataset, recorder: ManifestRecorder) -> None:
    """Store the embedding graph of OpenVINO's exact INT8 variant, if the template graph is large and tolerates INT8."""
    bundle = recorder.bundle
    entry = bundle.get_fp32_graph_entry("template").model_copy(update={"role": "embedding"})
    if entry.counts.layer_macs < MIN_TEMPLATE_MACS:
        return
    # The center of a search crop resembles a template. Textures like the probes set the scale of embedding distances.
    crops = [sample.create_feed(entry.crop_px)[SEARCH_CROP] for sample in dataset.range_samples[:MIN_SAMPLES]]
    probes = bundle.load_arrays(PROBES)
    samples = [_TemplateSample(crop, entry) for crop in (*probes["template"][:, None], *crops)]
    quantizer = _EmbeddingQuantizer(bundle, entry, samples, dataset.engine, allow_vnni=False)
    graph = quantizer.compile_graph(quantizer.layers)
    error = compare_templates(graph, dataset.reference.template, probes)
    log.info("In INT8, the template graph's normalized RMS error is %.3f", error)
    if error <= EMBEDDING_TOLERANCE:
        recorder.append_records(graphs=quantizer.save_graphs(quantizer.layers, recorder.writer))
