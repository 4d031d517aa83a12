"""Recording of calibration results in a bundle's manifest."""

import tempfile
from collections.abc import Sequence

from siamedge.data.sequence import TrackingSequence
from siamedge.export.writer import BundleWriter
from siamedge.runtime.bundle.manifest import PORTABLE, Backend, GraphEntry, QuantizedVariant
from siamedge.runtime.bundle.settings import FrozenModel
from siamedge.runtime.engines import BACKENDS
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.options import RunOptions
from siamedge.runtime.system.hardware import get_package_versions


class ManifestRecorder:
    """Updates the manifest of `writer`. `bundle` is the bundle as of the last update."""

    def __init__(self, writer: BundleWriter) -> None:
        self.writer, self.bundle = writer, writer.update()

    def append_records(self, **records: Sequence[FrozenModel]) -> None:
        """Append each list in `records` to the manifest field of the same name."""
        manifest = self.writer.manifest
        self.bundle = self.writer.update(
            **{name: [*getattr(manifest, name), *items] for name, items in records.items()}
        )

    def set_variant(self, graphs: list[GraphEntry], variant: QuantizedVariant) -> None:
        """Append `graphs`, and add `variant` or replace the one with the same key."""
        manifest = self.writer.manifest
        other_variants = [other for other in manifest.variants if other.key != variant.key]
        self.bundle = self.writer.update(graphs=[*manifest.graphs, *graphs], variants=[*other_variants, variant])

    def remove_target(self, target: Backend) -> None:
        """Remove the results of an earlier calibration of `target`, and all timings."""
        manifest = self.writer.manifest
        self.bundle = self.writer.update(
            graphs=[graph for graph in manifest.graphs if graph.target != target],
            variants=[variant for variant in manifest.variants if variant.target != target],
            measurements=[record for record in manifest.measurements if record.choice.backend != target],
            policies=[policy for policy in manifest.policies if policy.choice.backend != target],
            confidence=[fit for fit in manifest.confidence if fit.choice and fit.choice.backend != target],
            work_budgets=[budget for budget in manifest.work_budgets if budget.target != target],
            compression_trials=[trial for trial in manifest.compression_trials if trial.target != target],
            timings=[],
        )

    def remove_compressed_variants(self, target: Backend) -> None:
        """Remove the graphs and the records of a compressed size of `target` that another size replaces."""
        self.remove_compression_sources()
        manifest, removed = self.writer.manifest, (target, True)
        self.bundle = self.writer.update(
            graphs=[graph for graph in manifest.graphs if (graph.target, graph.compressed) != removed],
            variants=[variant for variant in manifest.variants if (variant.target, variant.compressed) != removed],
            measurements=[r for r in manifest.measurements if (r.choice.backend, r.choice.compressed) != removed],
        )

    def remove_compression_sources(self) -> None:
        """Remove the portable compressed graphs, from which a target's own are made."""
        graphs = self.writer.manifest.graphs
        self.bundle = self.writer.update(graphs=[g for g in graphs if (g.target, g.compressed) != (PORTABLE, True)])

    def record_latencies(self) -> None:
        """Time the CPU variants on this machine and store the results."""
        with tempfile.TemporaryDirectory() as cache_directory:  # The staged bundle must not fill the user's cache.
            selector = VariantSelector(self.bundle, RunOptions(cache_dir=cache_directory))
            cpu_keys = [key for key in selector.list_available_variants() if not BACKENDS[key.backend].is_accelerator]
            timings = selector.autotuner.get_or_measure_latencies(cpu_keys, force_measure=True)
        self.bundle = self.writer.update(timings=timings)

    def record_provenance(self, sequences: list[TrackingSequence]) -> None:
        """Store the content fingerprints of `sequences`, which `verify` excludes, and NNCF's version."""
        manifest = self.writer.manifest
        fingerprints = {fingerprint for sequence in sequences for fingerprint in sequence.content_fingerprints}
        self.bundle = self.writer.update(
            calibrated_on=sorted({*manifest.calibrated_on, *fingerprints}),
            tools=manifest.tools | get_package_versions("nncf"),
        )
