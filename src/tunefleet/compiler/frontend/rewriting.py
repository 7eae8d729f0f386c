"""Lowers operators to fewer, simpler kinds, and float16 arithmetic to float32.

For example, Gemm becomes MatMul and Add, and BatchNormalization becomes Mul and Add, which
passes/folding.py then folds into a convolution. Each rule takes the new graph, a node and its
output's type, appends what replaces the node, and returns the result.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tunefleet.compiler import operators
from tunefleet.compiler.frontend.corrections import correct
from tunefleet.compiler.ir import Graph, Node
from tunefleet.core.errors import InputError
from tunefleet.core.tensors import Shape, TensorType, ceil_div


def simplify(source: Graph) -> Graph:
    """Applies the rules. Only inputs and outputs stay float16, as few CPUs compute in it."""
    graph = source.successor()
    renamed = {"": ""}
    for tensor in source.inputs.values():
        with graph.originating(source.origin(tensor)):
            renamed[tensor] = _cast(graph, tensor, _widened(source.types[tensor]).dtype)
    for tensor, value in source.constants.items():
        wide = value.dtype == np.float16
        renamed[tensor] = graph.constant(value.astype(np.float32)) if wide else tensor
    for node in source.nodes:
        inputs = tuple(renamed[name] for name in node.inputs)
        rule = _RULES.get(node.op, _keep)
        rewired = Node(node.op, inputs, node.output, node.attributes)
        try:
            with graph.originating(source.origin(node.output)):
                renamed[node.output] = rule(graph, rewired, source.types[node.output])
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise InputError(f"{node.op} is unsupported in this form: {error}") from None
    for name, tensor in source.outputs.items():
        with graph.originating(source.origin(tensor).conversion()):
            graph.outputs[name] = _cast(graph, renamed[tensor], source.types[tensor].dtype)
    return graph.prune()


def _widened(kind: TensorType) -> TensorType:
    return TensorType(kind.shape, "float32") if kind.dtype == "float16" else kind


def _cast(graph: Graph, tensor: str, dtype: str) -> str:
    if graph.types[tensor].dtype == dtype:
        return tensor
    if tensor in graph.constants:
        return graph.constant(graph.constants[tensor].astype(dtype))
    if dtype == "bool":  # a compiled cast would keep the lowest bit
        zero = graph.constant(np.zeros((), graph.types[tensor].dtype))
        return graph.apply("Not", graph.apply("Equal", tensor, zero))
    if dtype == "float16":  # TVM supplies only this conversion to half precision
        tensor = _cast(graph, tensor, "float32")
    return graph.apply("Cast", tensor, to=_element(dtype))


def _keep(graph: Graph, node: Node, kind: TensorType) -> str:
    wide = _widened(kind)
    return correct(graph, node, wide) or graph.append(node.op, node.inputs, wide, **node.attributes)


def _view(graph: Graph, node: Node, kind: TensorType) -> str:
    return graph.view(node.inputs[0], kind.shape)


def _explicit_cast(graph: Graph, node: Node, kind: TensorType) -> str:
    return _cast(graph, _cast(graph, node.inputs[0], kind.dtype), _widened(kind).dtype)


def _view_if_same_size(graph: Graph, node: Node, kind: TensorType) -> str:
    same = graph.types[node.inputs[0]].size == kind.size
    return (_view if same else _keep)(graph, node, kind)


def _transpose(graph: Graph, node: Node, kind: TensorType) -> str:
    reverse = list(range(len(kind.shape)))[::-1]
    return graph.transpose(node.inputs[0], node.attributes.get("perm", reverse))


def _concat(graph: Graph, node: Node, kind: TensorType) -> str:
    parts = [name for name in node.inputs if graph.types[name].size]
    axis = node.attributes["axis"] % len(kind.shape)
    return graph.apply("Concat", *parts, axis=axis) if len(parts) > 1 else parts[0]


def _scaled(graph: Graph, tensor: str, factor: float) -> str:
    scale = np.array(factor, graph.types[tensor].dtype)
    if factor == 1:
        return tensor
    if tensor in graph.constants:
        return graph.constant(graph.constants[tensor] * scale)
    return graph.apply("Mul", tensor, graph.constant(scale))


def _pairwise(graph: Graph, node: Node, kind: TensorType) -> str:
    op = node.op if node.op in ("Min", "Max") else "Add"
    result = reduce(lambda left, right: graph.apply(op, left, right), node.inputs)
    return _scaled(graph, result, 1 / len(node.inputs)) if node.op == "Mean" else result


def _power(graph: Graph, node: Node, kind: TensorType) -> str:
    base, exponent = node.inputs
    value = graph.constants.get(exponent)
    if value is not None and value.size == 1 and graph.shape(base) == kind.shape:
        if value.item() in (1, 2, 3, 4):
            factors = [base] * int(value.item())
            return reduce(lambda left, right: graph.apply("Mul", left, right), factors)
        if value.item() == 0.5 and kind.is_float:
            return graph.apply("Sqrt", base)
    return graph.apply("Pow", base, _cast(graph, exponent, graph.types[base].dtype))


def _gemm(graph: Graph, node: Node, kind: TensorType) -> str:
    left, right = (
        graph.transpose(name, (1, 0)) if node.attributes.get(flag) else name
        for name, flag in zip(node.inputs, ("transA", "transB"), strict=False)
    )
    product = _scaled(graph, graph.apply("MatMul", left, right), node.attributes.get("alpha", 1))
    bias, beta = _optional(node, 2), node.attributes.get("beta", 1)
    return graph.apply("Add", product, _scaled(graph, bias, beta)) if bias and beta else product


def _per_channel(graph: Graph, tensor: str, rank: int) -> str:
    return graph.view(tensor, (1, graph.types[tensor].size) + (1,) * (rank - 2))


def _batch_normalisation(graph: Graph, node: Node, kind: TensorType) -> str:
    """With constant statistics it is a scale and a shift, which can fold into a convolution."""
    data, dtype = node.inputs[0], _widened(kind).dtype
    names = [_per_channel(graph, name, len(kind.shape)) for name in node.inputs[1:]]
    epsilon = np.array(node.attributes.get("epsilon", 1e-5), dtype)
    if all(name in graph.constants for name in names):
        scale, bias, mean, variance = (graph.constants[name].astype(np.float64) for name in names)
        factor = scale / np.sqrt(variance + epsilon)
        scaled = graph.apply("Mul", data, graph.constant(factor.astype(dtype)))
        return graph.apply("Add", scaled, graph.constant((bias - mean * factor).astype(dtype)))
    deviation = graph.apply("Sqrt", graph.apply("Add", names[3], graph.constant(epsilon)))
    normal = graph.apply("Div", graph.apply("Sub", data, names[2]), deviation)
    return graph.apply("Add", graph.apply("Mul", normal, names[0]), names[1])


def _window(node: Node, sizes: Shape, kernel: Shape, results: Shape) -> dict[str, Any]:
    """A sliding window's attributes, with every default and automatic padding spelt out."""
    attributes: dict[str, Any] = dict(node.attributes, kernel_shape=list(kernel))
    strides = attributes.setdefault("strides", [1] * len(kernel))
    dilations = attributes.setdefault("dilations", [1] * len(kernel))
    automatic = attributes.pop("auto_pad", "NOTSET")
    attributes.setdefault("pads", [0] * 2 * len(kernel))
    if automatic.startswith("SAME"):
        totals = [
            max(0, (results[axis] - 1) * strides[axis] + (taps - 1) * dilations[axis] + 1 - size)
            for axis, (size, taps) in enumerate(zip(sizes, kernel, strict=True))
        ]
        less, more = [total // 2 for total in totals], [ceil_div(total, 2) for total in totals]
        attributes["pads"] = less + more if automatic == "SAME_UPPER" else more + less
    return attributes


def _conv(graph: Graph, node: Node, kind: TensorType) -> str:
    """Makes the padding explicit, the bias an Add, and a 1D convolution a 2D one."""
    data, weights = node.inputs[:2]
    attributes = _window(node, graph.shape(data)[2:], graph.shape(weights)[2:], kind.shape[2:])
    if len(kind.shape) == 3:  # one row of a 2D convolution
        data, weights = (
            graph.view(name, (*graph.shape(name)[:2], 1, graph.shape(name)[2]))
            for name in (data, weights)
        )
        for name in ("kernel_shape", "strides", "dilations"):
            attributes[name] = [1, *attributes[name]]
        attributes["pads"] = [0, attributes["pads"][0], 0, attributes["pads"][1]]
    result = graph.apply("Conv", data, weights, **attributes)
    if bias := _optional(node, 2):
        result = graph.apply("Add", result, _per_channel(graph, bias, len(graph.shape(result))))
    return graph.view(result, kind.shape)


def _pool(graph: Graph, node: Node, kind: TensorType) -> str:
    sizes = graph.shape(node.inputs[0])[2:]
    attributes = _window(node, sizes, tuple(node.attributes["kernel_shape"]), kind.shape[2:])
    if set(attributes["dilations"]) == {1}:  # AveragePool gained the attribute only in opset 19
        del attributes["dilations"]
    elif node.attributes.get("auto_pad", "").startswith("SAME"):
        raise InputError(
            f"{node.op} with both dilations and auto_pad is unsupported, as ONNX Runtime and the "
            "standard disagree on its size. Export it with explicit pads"
        )
    return graph.append(node.op, node.inputs, _widened(kind), **attributes)


def _global_pool(graph: Graph, node: Node, kind: TensorType) -> str:
    op = "ReduceMean" if node.op == "GlobalAveragePool" else "ReduceMax"
    return graph.apply(op, node.inputs[0], graph.integers(range(2, len(kind.shape))))


def _dropout(graph: Graph, node: Node, kind: TensorType) -> str:
    training = _optional(node, 2)
    if training and (training not in graph.constants or graph.constants[training]):
        raise InputError("Dropout in training mode is unsupported. Export the model for inference")
    return _view(graph, node, kind)


def _lp_normalisation(graph: Graph, node: Node, kind: TensorType) -> str:
    """As in ONNX Runtime, zeros stay zeros."""
    data, axes = node.inputs[0], graph.integers([node.attributes.get("axis", -1)])
    norm = graph.apply(f"ReduceL{node.attributes.get('p', 2)}", data, axes)
    least = graph.constant(np.array(np.finfo(np.float32).tiny, graph.types[data].dtype))
    return graph.apply("Div", data, graph.apply("Max", norm, least))


def _one_hot(graph: Graph, node: Node, kind: TensorType) -> str:
    """A negative index counts from the end, and one out of range marks nothing."""
    axis = node.attributes.get("axis", -1) % len(kind.shape)
    depth, after = kind.shape[axis], kind.shape[axis + 1 :]
    indices = graph.view(_cast(graph, node.inputs[0], "int64"), (*kind.shape[:axis], 1, *after))
    places = np.arange(depth).reshape(depth, *[1] * len(after))
    hits = (graph.apply("Equal", indices, graph.constant(at)) for at in (places, places - depth))
    off, on = (graph.constant(np.asarray(value)) for value in graph.constants[node.inputs[2]])
    return graph.apply("Where", graph.apply("Or", *hits), on, off)


def _clip(graph: Graph, node: Node, kind: TensorType) -> str:
    return (_keep if any(node.inputs[1:]) else _view)(graph, node, kind)


def _reduction(graph: Graph, node: Node, kind: TensorType) -> str:
    """A reduction of one value at a time is elementwise. With no axes, TVM would skip that step."""
    if graph.types[node.inputs[0]].size != kind.size:
        return _keep(graph, node, kind)
    data = node.inputs[0]
    if node.op == "ReduceSumSquare":
        data = graph.apply("Mul", data, data)
    elif op := {"ReduceL1": "Abs", "ReduceL2": "Abs", "ReduceLogSum": "Log"}.get(node.op):
        data = graph.apply(op, data)
    return graph.view(data, kind.shape)


def _element(dtype: str) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _optional(node: Node, position: int) -> str:
    return node.inputs[position] if position < len(node.inputs) else ""


_RULES: dict[str, Callable[[Graph, Node, TensorType], str]] = {
    **dict.fromkeys(operators.RESHAPING, _view),
    **dict.fromkeys(("Cast", "CastLike"), _explicit_cast),
    **dict.fromkeys(("Expand", "Tile"), _view_if_same_size),
    **dict.fromkeys(operators.REDUCING - {"ArgMax", "ArgMin"}, _reduction),
    **dict.fromkeys(("Max", "Mean", "Min", "Sum"), _pairwise),
    **dict.fromkeys(("AveragePool", "MaxPool"), _pool),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _global_pool),
    "BatchNormalization": _batch_normalisation,
    "Clip": _clip,
    "Concat": _concat,
    "Conv": _conv,
    "Dropout": _dropout,
    "Gemm": _gemm,
    "LpNormalization": _lp_normalisation,
    "OneHot": _one_hot,
    "Pow": _power,
    "Transpose": _transpose,
}
