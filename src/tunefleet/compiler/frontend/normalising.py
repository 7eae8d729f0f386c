"""Brings a model into the plain form that the importer expects, keeping ONNX Runtime's meaning.

Afterwards it has no functions of its own, its nodes are in running order, and its outputs' names
all differ.
"""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from itertools import count

import onnx
import onnx.inliner
from onnx import helper

from tunefleet.compiler.frontend.nodes import describe, given_names, subgraphs, tensors_read
from tunefleet.core.errors import InputError


def normalise(model: onnx.ModelProto) -> onnx.ModelProto:
    if model.functions:
        try:
            _bind_function_attributes(model)
            model = onnx.inliner.inline_local_functions(model, True)
        except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
            raise InputError(f"cannot inline its functions: {error}") from None
    _sort_nodes(model.graph)
    _rename_repeated_outputs(model.graph)
    return model


def _bind_function_attributes(model: onnx.ModelProto) -> None:
    """Gives each call a copy of its function with the attributes filled in.

    ONNX's inliner ignores the defaults of a function's attributes.
    """
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    copies: list[onnx.FunctionProto] = []

    def bind(node: onnx.NodeProto, values: Mapping[str, onnx.AttributeProto]) -> None:
        for position, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.ref_attr_name in values:
                name = attribute.name
                attribute.CopyFrom(values[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[position]
            else:
                for inner in attribute.g.node:
                    bind(inner, values)
        if function := functions.get((node.domain, node.op_type, node.overload)):
            copies.append(copy := onnx.FunctionProto())
            copy.CopyFrom(function)
            copy.name = node.op_type = f"{function.name}_{len(copies)}"
            given = {each.name: each for each in (*function.attribute_proto, *node.attribute)}
            for inner in copy.node:
                bind(inner, given)

    for node in model.graph.node:
        bind(node, {})
    del model.functions[:]
    model.functions.extend(copies)


def _sort_nodes(graph: onnx.GraphProto) -> None:
    """Nodes that are already in order stay as they are."""
    nodes = list(graph.node)
    for node in nodes:
        for subgraph in subgraphs(node):
            _sort_nodes(subgraph)
    producers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    sources = {
        at: sorted(producers[name] for name in tensors_read(node) if name in producers)
        for at, node in enumerate(nodes)
    }
    if all(earlier < at for at, each in sources.items() for earlier in each):
        return
    try:
        order = list(TopologicalSorter(sources).static_order())
    except CycleError as error:
        culprit = describe(nodes[error.args[1][0]])
        raise InputError(f"{culprit} depends on its own result. Export the model again") from None
    del graph.node[:]
    graph.node.extend(nodes[at] for at in order)


def _rename_repeated_outputs(graph: onnx.GraphProto) -> None:
    """An output `y` that is listed again is still returned again, as `y_2`."""
    taken = {name for node in graph.node for name in node.output}
    taken |= given_names(graph)
    listed = set()
    for output in graph.output:
        if output.name in listed:
            name = next(new for n in count(2) if (new := f"{output.name}_{n}") not in taken)
            graph.node.append(helper.make_node("Identity", [output.name], [name]))
            taken.add(name)
            output.name = name
        listed.add(output.name)
