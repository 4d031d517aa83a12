"""Graph passes that preserve a graph's outputs. Each is a `RewritePass`."""

import onnx_ir as ir

from siamedge.export.graph.builder import GraphBuilder, canonicalize_graph
from siamedge.export.passes.branches import MergeParallelTowersPass
from siamedge.export.passes.correlation import (
    CorrelationToMatMulPass,
    FoldConvIntoTemplatePass,
    PixelCorrelationToConvPass,
)
from siamedge.export.passes.linear import (
    FoldChannelOrderPass,
    MergePointwiseConvsPass,
    NarrowLastResidualPass,
    ReplacePointwiseConvTransposePass,
)
from siamedge.export.passes.normalization import FoldInputNormalizationPass
from siamedge.export.passes.peak import RegressAtPeakPass
from siamedge.export.passes.tokens import HoistTokenSlicePass
from siamedge.export.split import split_template_search
from siamedge.runtime.bundle.manifest import PEAK_WEIGHTS
from siamedge.runtime.decoders import Decoder
from siamedge.runtime.errors import ExportError

# For the unsplit graph, on every backend. The order matters: each pass creates patterns that later ones match.
PORTABLE_PASSES = ir.passes.Sequential(
    FoldChannelOrderPass(),
    FoldInputNormalizationPass(),
    ReplacePointwiseConvTransposePass(),
    HoistTokenSlicePass(),
    NarrowLastResidualPass(),
    PixelCorrelationToConvPass(),
    FoldConvIntoTemplatePass(),
    ReplacePointwiseConvTransposePass(),
    CorrelationToMatMulPass(),
    MergePointwiseConvsPass(),
)


def optimize_graph(model: ir.Model) -> ir.Model:
    """Run `PORTABLE_PASSES` in place on the canonical, unsplit graph `model`, and return it.

    Raises:
        ExportError: If a pass needs a shape that is not static.
    """
    try:
        return PORTABLE_PASSES(model).model
    except ir.passes.PassError as error:
        if isinstance(error.__cause__, ExportError):  # `Sequential` wraps every exception.
            raise ExportError(str(error.__cause__)) from error
        raise


def build_optimized_graphs(unsplit: ir.Model, decoder: Decoder | None = None) -> tuple[ir.Model, ir.Model]:
    """Optimize and split `unsplit`, and return the template graph and the search graph.

    If `decoder` has a `peak_window`, the search graph may regress the box only at the peak. The template graph
    then outputs that window, so that its outputs remain all that the search graph needs besides the crop.
    """
    template, search = split_template_search(optimize_graph(unsplit))
    peak_window = decoder.peak_window if decoder else None
    has_logits = getattr(decoder and decoder.settings, "score_type", None) != "probability"
    if peak_window is not None and RegressAtPeakPass(has_logits=has_logits)(search).modified:
        weights = GraphBuilder(template, "peak").add_node("Identity", peak_window[None, None])
        weights.name = PEAK_WEIGHTS
        template.graph.outputs.append(weights)
        canonicalize_graph(template)
    return template, MergeParallelTowersPass()(search).model
