"""The base class of the graph rewrites."""

from abc import abstractmethod
from typing import ClassVar

import onnx_ir as ir

from siamedge.export.graph.builder import canonicalize_graph, sort_and_prune_graph


class RewritePass(ir.passes.InPlacePass):
    """Rewrites every match of one pattern, and preserves the graph's outputs up to rounding.

    The input graph must be canonical (see `canonicalize_graph`), and the output graph is. A subclass implements
    `rewrite_first_match`, and documents what it matches and what it skips.
    """

    reads_inferred_shapes: ClassVar[bool] = False
    """Whether matching reads the shape of an intermediate value that an earlier rewrite of this pass added.

    If False, shape inference, which is most of the cost of a rewrite, runs only after the last match.
    """

    @abstractmethod
    def rewrite_first_match(self, model: ir.Model) -> bool:
        """Rewrite the first match in node order, and return whether there was one. Dead nodes may be left behind."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = False
        while self.rewrite_first_match(model):
            modified = True
            if self.reads_inferred_shapes:
                canonicalize_graph(model)
            else:
                sort_and_prune_graph(model)
        if modified and not self.reads_inferred_shapes:
            canonicalize_graph(model)
        return ir.passes.PassResult(model, modified)
