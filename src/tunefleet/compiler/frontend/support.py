"""Finds, all at once, the operators that stop a model from being compiled."""

from collections import Counter

import onnx

from tunefleet.compiler import operators
from tunefleet.core.errors import InputError


def refuse_unsupported(graph: onnx.GraphProto) -> None:
    """Raises one error that lists them. Most operators are allowed on constants, as they fold."""
    from_data = {value.name for value in graph.input} - {each.name for each in graph.initializer}
    unsupported: Counter[str] = Counter()
    data_shaped = []
    for node in needed_nodes(graph):
        op = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        if op in operators.TYPE_READING:
            continue
        reached = [position for position, name in enumerate(node.input) if name in from_data]
        if reached or op in operators.RANDOM or any(map(_subgraphs, node.attribute)):
            from_data.update(filter(None, node.output))
        if op in operators.RANDOM or not onnx.defs.has(op) or op in ("Loop", "Scan"):
            unsupported[op] += 1
        elif reached and (
            op in operators.DATA_SHAPED or set(reached) & set(operators.SETTINGS.get(op, ()))
        ):
            data_shaped.append(describe(node))
        elif reached and op not in operators.SUPPORTED | operators.RETIRED:
            unsupported[op] += 1
        elif reached:
            needed = operators.IGNORED_ATTRIBUTES.get(op, {})
            set_otherwise = (a.name for a in node.attribute if needed.get(a.name, a.i) != a.i)
            unsupported.update(f"{op} with {name}" for name in set_otherwise)

    problems = []
    if unsupported:
        listed = ", ".join(f"{op} (x{count})" for op, count in sorted(unsupported.items()))
        advice = "Export the model without them, for example without its pre- and post-processing"
        if any(op in operators.QUANTISED for op in unsupported):
            advice = "Quantised models are not supported: tune the float model instead"
        problems.append(f"the model has unsupported operators: {listed}.\n{advice}")
    if data_shaped:
        problems.append(data_dependent_shapes(data_shaped))
    if problems:
        raise InputError("\n".join(problems))


def data_dependent_shapes(nodes: list[str]) -> str:
    return (
        f"some shapes depend on the data, at: {', '.join(nodes)}.\n"
        "Every shape must follow from the inputs' shapes: export the model without these nodes"
    )


def describe(node: onnx.NodeProto) -> str:
    return f"{node.op_type} {node.name or node.output[0]!r}"


def needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes that the graph's outputs depend on, in order."""
    needed, kept = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        if needed.intersection(filter(None, node.output)):
            needed.update(tensors_read(node))
            kept.append(node)
    return kept[::-1]


def tensors_read(node: onnx.NodeProto) -> set[str]:
    """The node's inputs, and the tensors that its subgraphs read."""
    names = set(node.input)
    for attribute in node.attribute:
        for subgraph in _subgraphs(attribute):
            names.update(*map(tensors_read, subgraph.node), (v.name for v in subgraph.output))
    return names


def _subgraphs(attribute: onnx.AttributeProto) -> list[onnx.GraphProto]:
    return [attribute.g] if attribute.HasField("g") else []
