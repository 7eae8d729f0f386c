"""Resize by a scale that gives no whole size, which TVM would take for the ratio of the sizes."""

from functools import partial, reduce

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from tunefleet.graph.ir import Graph, Node
from tunefleet.tensors import Array, TensorType

_PERIOD = 8  # further than any method reaches, so a comb meets each result with one tooth


def resize(graph: Graph, node: Node, kind: TensorType) -> str | None:
    """As a weighted sum of gathered neighbours, one axis at a time."""
    data, rank = node.inputs[0], len(kind.shape)
    given = graph.constants.get((*node.inputs, "", "")[2], np.array([]))
    axes = [axis % rank for axis in node.attributes.get("axes", range(rank))]
    scales = {axis: scale for axis, scale in zip(axes, given, strict=False) if scale != 1}
    sizes = graph.shape(data)
    whole = all(sizes[axis] * scale == kind.shape[axis] for axis, scale in scales.items())
    crops = node.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if whole or crops or not kind.is_float:
        return None
    for axis, scale in scales.items():
        terms = []
        for indices, weights in _taps(node, sizes[axis], scale):
            term = graph.apply("Gather", data, graph.constant(indices), axis=axis)
            spread = weights.astype(kind.dtype).reshape(-1, *[1] * (rank - axis - 1))
            terms.append(graph.apply("Mul", term, graph.constant(spread)))
        data = reduce(partial(graph.apply, "Add"), terms)
    return data


def _taps(node: Node, size: int, scale: float) -> list[tuple[Array, Array]]:
    """Read off ONNX Runtime: a ramp shows where it samples, and combs show the weights there."""
    ramp = np.arange(size)
    probe = np.column_stack([np.eye(_PERIOD)[ramp % _PERIOD], ramp]).astype(np.float32)
    attributes = {name: value for name, value in node.attributes.items() if name != "axes"}
    graph = helper.make_graph(
        [helper.make_node("Resize", ["x", "", "scales"], ["y"], **attributes)],
        "probe",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, probe.shape)],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(np.array([scale, 1], np.float32), "scales")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    (seen,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": probe})
    first = seen[:, -1].astype(np.int64) - _PERIOD // 2 + 1
    taps = (
        (indices.clip(0, size - 1), seen[np.arange(len(seen)), indices % _PERIOD])
        for indices in (first + step for step in range(_PERIOD))
    )
    return [(indices, weights) for indices, weights in taps if weights.any()]
