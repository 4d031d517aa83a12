"""Loading a variant's graphs on an engine, with output validation."""

import logging
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from siamedge.runtime.bundle.manifest import (
    PROBES,
    AdaptivePolicy,
    ConfidenceWeights,
    GraphEntry,
    Precision,
    VariantKey,
)
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.bundle.stages import StageSettings
from siamedge.runtime.decoders import Decoder, create_decoder
from siamedge.runtime.engines import Arrays, CompiledGraph, Engine, GraphSource
from siamedge.runtime.errors import EngineError, NotBuiltError
from siamedge.runtime.inference.encoder import TemplateEncoder
from siamedge.runtime.inference.probes import (
    EMBEDDING_TOLERANCE,
    FLOAT_TOLERANCES,
    compare_templates,
    find_worst_output_error,
    run_probes,
)

log = logging.getLogger("siamedge")


@dataclass
class LoadedNetwork:
    """Everything that the tracks of one tracker share. `small` and `policy` are for adaptive tracking only."""

    label: str
    decoder: Decoder
    encoder: TemplateEncoder
    search: CompiledGraph
    small: CompiledGraph | None = None
    policy: AdaptivePolicy | None = None
    confidence: ConfidenceWeights | None = None
    stages: StageSettings = field(default_factory=StageSettings)
    variant_key: VariantKey | None = None
    engine: Engine | None = field(default=None, repr=False)
    entries: tuple[GraphEntry, ...] = field(default=(), repr=False)
    """The manifest entries of the template graph and of `searches`."""

    @property
    def template(self) -> CompiledGraph:
        return self.encoder.graph

    @property
    def searches(self) -> list[CompiledGraph]:
        return [self.search, self.small] if self.small else [self.search]

    @property
    def is_stateful(self) -> bool:
        """Whether a search depends on earlier frames, through state tensors or an online template."""
        return self.decoder.settings.has_online_template or self.encoder.has_state

    def encode_template(self, template_crop: np.ndarray, online_crop: np.ndarray | None = None) -> Arrays:
        return self.encoder.encode_template(template_crop, online_crop)

    def close(self) -> None:
        self.encoder.close()
        for graph in {self.template, self.encoder.embedding_graph, *self.searches}:
            graph.close()


def create_bundle_decoder(bundle: Bundle) -> Decoder:
    return create_decoder(bundle.manifest.tracking, bundle.get_fp32_graph_entry("search").score_map_size)


def load_network(
    bundle: Bundle, engine: Engine, variant_key: VariantKey, policy: AdaptivePolicy | None = None
) -> LoadedNetwork:
    """Load the first form of a variant that builds and passes output validation, which also warms it up.

    Args:
        bundle: The bundle that holds the graphs.
        engine: The engine of `variant_key.backend`.
        variant_key: The variant to load.
        policy: An adaptive policy, whose smaller search graph is loaded too.

    Returns:
        The network, which the caller closes.

    Raises:
        EngineError: The engine or the bundle lacks the variant, or no form of it works.
    """
    backend, precision = variant_key.backend, variant_key.precision
    if precision not in engine.precisions:
        raise EngineError(
            f"{backend} has no {precision} on {engine.hardware}. Choose {' or '.join(engine.precisions)}."
        )
    if not bundle.list_graph_entries(variant_key):
        raise EngineError(f"{bundle.path} has no {variant_key} variant. Run 'siamedge calibrate --target {backend}'.")
    forms = list(engine.list_forms(bundle.list_graph_entries(variant_key)).items())
    for (_, graphs), (next_name, _) in pairwise(forms):
        try:
            return _load_form(bundle, engine, variant_key, policy, graphs)
        except NotBuiltError:
            raise
        except EngineError as error:
            log.warning("%s Falling back to %s.", error, next_name)
    return _load_form(bundle, engine, variant_key, policy, forms[-1][1])


def list_sources(bundle: Bundle, graphs: list[GraphEntry], policy: AdaptivePolicy | None = None) -> list[GraphSource]:
    """Return the template graph, the search graph and, if `policy` has one, the smaller search graph of a form."""
    settings = bundle.manifest.tracking
    search_sizes = dict.fromkeys([settings.search_px, *([policy.crop_px] if policy else [])])
    keys = [("template", settings.template_px), *(("search", crop_px) for crop_px in search_sizes)]
    entries = (next(graph for graph in graphs if (graph.role, graph.crop_px) == key) for key in keys)
    return [_create_source(bundle, entry) for entry in entries]


def _create_source(bundle: Bundle, entry: GraphEntry) -> GraphSource:
    return GraphSource(bundle.get_graph_path(entry), entry, bundle.hash_graphs(entry))


def _load_form(
    bundle: Bundle, engine: Engine, variant_key: VariantKey, policy: AdaptivePolicy | None, graphs: list[GraphEntry]
) -> LoadedNetwork:
    template_source, *search_sources = sources = list_sources(bundle, graphs, policy)
    engine.prepare(sources)
    with ExitStack() as on_failure:

        def load(source: GraphSource, precision: Precision) -> CompiledGraph:
            return on_failure.enter_context(closing(engine.load(source.path, source.entry, precision, source.identity)))

        # A template serves a whole track, so it runs in FP32. Embeddings for the confidence tolerate rounding.
        template = load(template_source, "fp32" if "fp32" in engine.precisions else variant_key.precision)
        searches = [load(source, variant_key.precision) for source in search_sources]
        probes, variant = bundle.load_arrays(PROBES), bundle.find_quantized_variant(variant_key)
        expected = bundle.load_arrays(variant.answers) if variant else probes
        tolerance = variant.tolerance if variant else FLOAT_TOLERANCES[variant_key.precision]
        error, output = find_worst_output_error(
            run_probes(template, searches, probes), expected, bundle.manifest.tracking
        )
        if error > tolerance:
            raise EngineError(
                f"Output validation failed for {variant_key} on {engine.hardware}: the normalized RMS error of output "
                f"{output} is {error:.3g}, and the tolerance is {tolerance:.3g}."
            )
        embedding_graph, embedding_precision = template, None
        if entry := next((graph for graph in graphs if graph.role == "embedding"), None):
            embedding_graph = load(_create_source(bundle, entry), embedding_precision := entry.precision)
        elif variant_key.precision != "fp32" and "bf16" in engine.precisions:
            embedding_graph = load(template_source, embedding_precision := "bf16")
        # A compressed graph drops what the box does not depend on, so only rounded graphs can be compared.
        is_rounded = embedding_precision in ("int8", "bf16")
        if is_rounded and compare_templates(embedding_graph, template, probes) > EMBEDDING_TOLERANCE:
            log.warning(
                "The %s template graph failed output validation, so the confidence uses the FP32 one.",
                embedding_precision,
            )
            embedding_graph.close()
            embedding_graph = template
        on_failure.pop_all()
    return LoadedNetwork(
        label=f"{variant_key}{' adaptive' if policy else ''}",
        decoder=create_bundle_decoder(bundle),
        encoder=TemplateEncoder(template, embedding_graph),
        search=searches[0],
        small=searches[1] if len(searches) > 1 else None,
        policy=policy,
        confidence=_select_confidence_weights(bundle.manifest.confidence, variant_key),
        variant_key=variant_key,
        stages=bundle.manifest.stages,
        engine=engine,
        entries=tuple(source.entry for source in sources),
    )


def _select_confidence_weights(
    fitted: Iterable[ConfidenceWeights], variant_key: VariantKey
) -> ConfidenceWeights | None:
    """Return the variant's own weights, or else another's, since variants of one network score alike."""
    return max(fitted, key=lambda confidence: confidence.choice == variant_key, default=None)
