"""Lets the layers of `--precision float16` add some terms at a time in float16, on a CPU."""

from collections.abc import Collection

from tunefleet.compiler.graph.ir import HALF_TERMS, Graph, Node
from tunefleet.compiler.graph.rewriter import Rewriter
from tunefleet.compiler.passes.overflow_flags import rounded_layer
from tunefleet.core.hardware import Target


class HalfSums(Rewriter):
    name = "half_sums"

    def __init__(self, source: Graph, target: Target, layers: Collection[str], terms: int) -> None:
        super().__init__(source)
        self._layers, self._terms = layers, terms

    def rewrite(self, node: Node) -> Node | None:
        if not rounded_layer(node, self.graph, self._layers):
            return None
        return Node(node.op, node.inputs, node.output, node.attributes | {HALF_TERMS: self._terms})
