"""Replaces the forms of operators for which TVM's result would differ from ONNX Runtime's."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from tunefleet.compiler import operators
from tunefleet.compiler.frontend.resizing import resize
from tunefleet.compiler.ir import Graph, Node, type_proto
from tunefleet.core.errors import InputError
from tunefleet.core.tensors import TensorType


def correct(graph: Graph, node: Node, kind: TensorType) -> str | None:
    """Appends a replacement for the node and returns its result, or None if it needs none."""
    rule = _RULES.get(node.op)
    return rule(graph, node, kind) if rule else None


def _apply(graph: Graph, op: str, *inputs: str, **attributes: Any) -> str:
    """Like `Graph.apply`, but evaluates constants here: a kernel without inputs cannot be built."""
    if not all(name in graph.constants for name in inputs):
        return graph.apply(op, *inputs, **attributes)
    evaluator = ReferenceEvaluator(helper.make_node(op, inputs, ["result"], **attributes))
    (value,) = evaluator.run(None, {name: graph.constants[name] for name in inputs})
    return graph.constant(np.asarray(value))


def _clamp_indices(graph: Graph, node: Node, kind: TensorType) -> str | None:
    """Compiled code checks no bounds, and a bad index must not crash the caller's program."""
    data, indices, *rest = node.inputs
    if indices in graph.constants:
        return None
    limits = operators.index_limits(node, graph.types)
    with graph.originating(replace(graph.origin(node.output), part="indices")):
        indices = graph.apply("Min", indices, graph.constant(np.asarray(limits - 1)))
        indices = graph.apply("Max", indices, graph.constant(np.asarray(-limits)))
    return graph.append(node.op, [data, indices, *rest], kind, **node.attributes)


def _bit_shift(graph: Graph, node: Node, kind: TensorType) -> str:
    """A shift out of range moves every bit out, where a processor would wrap it round."""
    apply, element = partial(_apply, graph), type_proto(kind).tensor_type.elem_type
    zero, last = (graph.constant(np.array(n)) for n in (0, 8 * np.dtype(kind.dtype).itemsize - 1))
    amount = apply("Cast", node.inputs[1], to=TensorProto.INT64)
    fits = apply("Equal", apply("Max", apply("Min", amount, last), zero), amount)
    amount = apply("Cast", apply("Where", fits, amount, last), to=element)
    shifted = graph.apply(node.op, node.inputs[0], amount, **node.attributes)
    if node.attributes["direction"] == "RIGHT" and kind.dtype.startswith("int"):
        return shifted
    return graph.apply("Mul", shifted, apply("Cast", fits, to=element))


def _extreme_of_booleans(graph: Graph, node: Node, kind: TensorType) -> str | None:
    """TVM knows no least or greatest boolean to start from."""
    if kind.dtype != "bool":
        return None
    numbers = graph.apply("Cast", node.inputs[0], to=TensorProto.INT32)
    extreme = graph.apply(node.op, numbers, *node.inputs[1:], **node.attributes)
    return graph.apply("Greater", extreme, graph.constant(np.zeros((), np.int32)))


def _in_a_batch(graph: Graph, node: Node, kind: TensorType) -> str | None:
    """TVM cannot normalise over every axis."""
    if node.attributes.get("axis", -1) % len(kind.shape):
        return None
    batch = graph.view(node.inputs[0], (1, *kind.shape))
    result = graph.apply(node.op, batch, *node.inputs[1:], **node.attributes | {"axis": 1})
    return graph.view(result, kind.shape)


def _is_infinite(graph: Graph, node: Node, kind: TensorType) -> str | None:
    """TVM's importer ignores which signs are asked for."""
    data = node.inputs[0]
    signs = (("detect_positive", np.inf), ("detect_negative", -np.inf))
    sought = [value for name, value in signs if node.attributes.get(name, 1)]
    if len(sought) == 2:
        return None
    value = np.array(sought[0] if sought else np.nan, graph.types[data].dtype)
    return graph.apply("Equal", data, graph.constant(value))


def _modulo(graph: Graph, node: Node, kind: TensorType) -> str | None:
    """TVM's flooring form divides, which makes NaN of an infinite divisor."""
    if node.attributes.get("fmod") or not kind.is_float:
        return None
    divisor, zero = node.inputs[1], graph.constant(np.zeros((), kind.dtype))
    rest = graph.apply("Mod", *node.inputs, fmod=1)
    opposed = graph.apply("Less", graph.apply("Mul", _apply(graph, "Sign", divisor), rest), zero)
    return graph.apply("Where", opposed, graph.apply("Add", rest, divisor), rest)


def _pad(graph: Graph, node: Node, kind: TensorType) -> None:
    if node.attributes.get("mode") == "wrap" and (graph.constants[node.inputs[1]] < 0).any():
        raise InputError("Pad that both wraps and crops is unsupported. Crop with Slice instead")


def _space_to_depth(graph: Graph, node: Node, kind: TensorType) -> str | None:
    """TVM's importer knows only the default order."""
    if node.attributes.get("mode") != "CRD":
        return None
    size, (batch, _, height, width) = node.attributes["blocksize"], kind.shape
    channels = graph.shape(node.inputs[0])[1]
    blocks = graph.view(node.inputs[0], (batch, channels, height, size, width, size))
    return graph.view(graph.transpose(blocks, (0, 1, 3, 5, 2, 4)), kind.shape)


_RULES: dict[str, Callable[[Graph, Node, TensorType], str | None]] = {
    **dict.fromkeys(operators.INDEXING, _clamp_indices),
    **dict.fromkeys(("ReduceMax", "ReduceMin"), _extreme_of_booleans),
    "BitShift": _bit_shift,
    "IsInf": _is_infinite,
    "Mod": _modulo,
    "Pad": _pad,
    "Resize": resize,
    "RMSNormalization": _in_a_batch,
    "SpaceToDepth": _space_to_depth,
}
