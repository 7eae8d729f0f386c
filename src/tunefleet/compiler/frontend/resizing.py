"""Lowers the forms of Resize that TVM lacks to gathers and weighted sums.

TVM resizes only the spatial axes of an image, and only by scales that give whole sizes.
"""

from functools import partial, reduce
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from tunefleet.compiler.ir import Graph, Node
from tunefleet.core.tensors import Array, TensorType

_PERIOD = 8  # wider than any mode's filter, so that a result samples one tooth of each comb


def resize(graph: Graph, node: Node, kind: TensorType) -> str | None:
    """Appends a replacement for the node and returns its result, or None to keep the node."""
    attributes = {name: value for name, value in node.attributes.items() if name != "axes"}
    transformation = attributes.get("coordinate_transformation_mode")
    policy = attributes.get("keep_aspect_ratio_policy", "stretch")
    if transformation == "tf_crop_and_resize" or policy != "stretch":
        return None
    data, rank = node.inputs[0], len(kind.shape)
    given = graph.constants.get((*node.inputs, "", "")[2], np.array([]))
    axes = [axis % rank for axis in node.attributes.get("axes", range(rank))]
    scales = {axis: scale for axis, scale in zip(axes, given, strict=False) if scale != 1}
    sizes = graph.shape(data)
    whole = all(sizes[axis] * scale == kind.shape[axis] for axis, scale in scales.items())
    if whole and 3 <= rank <= 5 and sizes[:2] == kind.shape[:2]:
        if "axes" not in node.attributes:
            return None
        return graph.append(
            "Resize", [data, "", "", graph.integers(kind.shape)], kind, **attributes
        )
    if not kind.is_float:
        return None
    for axis in axes:
        if axis in scales or sizes[axis] != kind.shape[axis]:
            taps = _taps(attributes, sizes[axis], kind.shape[axis], scales.get(axis))
            data = _weighted_sum(graph, data, axis, taps)
    return data


def _weighted_sum(graph: Graph, data: str, axis: int, taps: list[tuple[Array, Array]]) -> str:
    kind, terms = graph.types[data], []
    for indices, weights in taps:
        term = graph.apply("Gather", data, graph.constant(indices), axis=axis)
        spread = weights.astype(kind.dtype).reshape(-1, *[1] * (len(kind.shape) - axis - 1))
        terms.append(graph.apply("Mul", term, graph.constant(spread)))
    return reduce(partial(graph.apply, "Add"), terms)


def _taps(
    attributes: dict[str, Any], size: int, results: int, scale: float | None
) -> list[tuple[Array, Array]]:
    """For one axis, the input positions that each result samples, and their weights.

    They are measured by having ONNX Runtime resize a probe, so they match it in every mode. A ramp
    shows roughly where each result samples. Combs, which are 1 at every eighth position and 0
    elsewhere, then show the weight of each position near there.
    """
    ramp = np.arange(size)
    probe = np.column_stack([np.eye(_PERIOD)[ramp % _PERIOD], ramp]).astype(np.float32)
    inputs = ["x", "", "to"] if scale else ["x", "", "", "to"]
    to = np.array([scale, 1], np.float32) if scale else np.array([results, probe.shape[1]])
    graph = helper.make_graph(
        [helper.make_node("Resize", inputs, ["y"], **attributes)],
        "probe",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, probe.shape)],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(to, "to")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    (seen,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": probe})
    first = seen[:, -1].astype(np.int64) - _PERIOD // 2 + 1
    taps = (
        (indices.clip(0, size - 1), seen[np.arange(len(seen)), indices % _PERIOD])
        for indices in (first + step for step in range(_PERIOD))
    )
    return [(indices, weights) for indices, weights in taps if weights.any()]
