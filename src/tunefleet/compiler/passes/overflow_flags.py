"""Has a GPU's float16 layers report an overflow themselves, since a check would cost a launch.

An input that does not fit float16 becomes infinite, and then so does every sum that it is part of.
The kernel leaves its layer's number in a flag, which the run reads once, at its end.
"""

from collections.abc import Collection

from tunefleet.compiler.graph.ir import FLAG_OVERFLOW, Graph, Node
from tunefleet.compiler.graph.operators import Trait
from tunefleet.compiler.graph.origins import node_names
from tunefleet.compiler.graph.rewriter import Rewriter
from tunefleet.compiler.graph.values import Tensor
from tunefleet.core.hardware import Target


class OverflowFlags(Rewriter):
    """Appends the layers' names to `flagged`, in the order of their numbers, from 1 on."""

    name = "overflow_flags"

    def __init__(
        self, source: Graph, target: Target, layers: Collection[str], flagged: list[str]
    ) -> None:
        super().__init__(source)
        self._layers, self._flagged = layers, flagged

    def rewrite(self, node: Node) -> Tensor | None:
        if not (layer := rounded_layer(node, self.graph, self._layers)):
            return None
        self._flagged.append(layer)
        sums, number = self.put(node), self.constant(len(self._flagged), "float32")
        return self.append(FLAG_OVERFLOW, [sums, number], sums.kind)


def rounded_layer(node: Node, graph: Graph, layers: Collection[str]) -> str | None:
    """The name of the node's layer, if it is one of those and multiplies float16."""
    if not (node.has(Trait.PRODUCT) and graph.types[node.inputs[0]].dtype == "float16"):
        return None
    return min(set(node_names([graph.origin(node.output)])).intersection(layers), default=None)
