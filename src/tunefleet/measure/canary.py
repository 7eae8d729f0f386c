"""The test kernel: a task that any healthy device gets right, on all of its threads."""

from tunefleet.graph.ir import Graph
from tunefleet.graph.reading import OLDEST_OPSET
from tunefleet.graph.tasks import Task
from tunefleet.kernels import Constructed
from tunefleet.tensors import TensorType

RECIPE = Constructed("matmul", {"rows": 4, "vectors": 2, "chunk": 0, "unroll": 1})


def make_task() -> Task:
    graph = Graph(OLDEST_OPSET)
    left, right = (graph.tensor(TensorType((64, 64), "float32")) for _ in range(2))
    graph.inputs = {left: left, right: right}
    graph.outputs = {"result": graph.apply("MatMul", left, right)}
    return Task(graph, frozenset([right]))
