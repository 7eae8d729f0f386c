"""Groups nodes into kernels. Only a group's last node is visible outside it."""

from tunefleet.graph import operators
from tunefleet.graph.ir import BLOCKED_CONV, VIEW, Graph, Node

# Inlining repeats shared values, so a group's expression can double with each node.
_LARGEST_GROUP = 12
_INLINED = operators.ELEMENTWISE | operators.MOVING
_ABSORBING = _INLINED | operators.REDUCING


def is_anchor(node: Node, graph: Graph) -> bool:
    """Whether the node is one that schedules are constructed for."""
    if node.op == "MatMul":
        operands = [graph.types[name] for name in node.inputs]
        return all(kind.dtype == "float32" and len(kind.shape) > 1 for kind in operands)
    return node.op == BLOCKED_CONV


def fuse(graph: Graph) -> list[list[Node]]:
    """The groups, in an order in which they can run."""
    fuser = _Fuser(graph)
    for node in graph.nodes:
        if is_anchor(node, graph):
            fuser.grow_epilogue(node)
    for node in reversed(graph.nodes):
        fuser.join_consumers(node)
    groups = (fuser.group_of[node.output] for node in graph.nodes)
    return [group for group, node in zip(groups, graph.nodes, strict=True) if group[-1] is node]


class _Fuser:
    def __init__(self, graph: Graph) -> None:
        self.group_of: dict[str, list[Node]] = {}
        self._graph = graph
        self._consumers = graph.consumers()
        self._outputs = set(graph.outputs.values())
        self._position = {node.output: position for position, node in enumerate(graph.nodes)}

    def grow_epilogue(self, anchor: Node) -> None:
        """Take the longest run of elementwise nodes that ends in one visible result."""
        grown, best = [anchor], [anchor]
        waiting = {node.output: node for node in self._consumers[anchor.output]}
        while waiting and len(grown) < _LARGEST_GROUP and grown[-1].output not in self._outputs:
            node = waiting.pop(min(waiting, key=self._position.__getitem__))
            if not self._fits_epilogue(node, anchor):
                break
            grown.append(node)
            if not waiting:
                best = list(grown)
            waiting.update({reader.output: reader for reader in self._consumers[node.output]})
        self.group_of.update(dict.fromkeys((node.output for node in best), best))

    def _fits_epilogue(self, node: Node, anchor: Node) -> bool:
        types = self._graph.types
        return (
            node.op in operators.EPILOGUE
            and node.output not in self.group_of
            and types[node.output] == types[anchor.output]
        )

    def join_consumers(self, node: Node) -> None:
        if node.output in self.group_of:
            return
        readers = self._consumers[node.output]
        group = self.group_of[readers[0].output] if readers else []
        private = node.output not in self._outputs and all(
            self.group_of[reader.output] is group for reader in readers
        )
        if not (private and self._may_join(node, readers, group)):
            group = []
        group.insert(0, node)
        self.group_of[node.output] = group

    def _may_join(self, node: Node, readers: list[Node], group: list[Node]) -> bool:
        graph = self._graph
        if node.op == VIEW or len(group) >= _LARGEST_GROUP:
            return False
        if any(is_anchor(member, graph) for member in (node, *group)):
            return False
        # A value that its reader repeats or picks from is computed once, in a kernel of its own.
        size = graph.types[node.output].size
        for reader in readers:
            repeated = graph.types[reader.output].size > size and reader.op not in ("Concat", "Pad")
            if repeated or reader.op not in _ABSORBING or reader.op in operators.INDEXING:
                return False
        return node.op in _INLINED or all(member.op in operators.ELEMENTWISE for member in group)
