"""Ends a model at the tensors that `--outputs` names."""

import difflib
from collections.abc import Sequence

import onnx
from onnx import helper

from tunefleet.compiler.frontend.nodes import given_names, graphs_within, needed_nodes, tensors_read
from tunefleet.core.errors import InputError


def cut_model(graph: onnx.GraphProto, outputs: Sequence[str]) -> set[str]:
    """Drops all that those do not need. Returns the names of the inputs that went."""
    known = {name for node in graph.node for name in node.output if name} | given_names(graph)
    for name in outputs:
        if name not in known:
            raise _unknown(graph, name, known)
    del graph.output[:]
    graph.output.extend(map(helper.make_empty_tensor_value_info, dict.fromkeys(outputs)))
    needed = set(outputs).union(*map(tensors_read, needed_nodes(graph))) - {""}
    dropped = {each.name for each in graph.input} - needed
    for at in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[at].output):
            del graph.node[at]
    for entries in (graph.input, graph.initializer):
        for at in reversed(range(len(entries))):
            if entries[at].name not in needed:
                del entries[at]
    return dropped


def _unknown(graph: onnx.GraphProto, name: str, known: set[str]) -> InputError:
    for inner in graphs_within(graph):
        for node in inner.node:
            if name in node.output:
                return InputError(f"{name!r} is inside a branch or a loop, where no cut can be")
            if name == node.name and inner is graph:
                given = ", ".join(filter(None, node.output))
                return InputError(f"{name!r} is a node. --outputs takes its tensors: {given}")
    alike = difflib.get_close_matches(name, sorted(map(str, known)))
    advice = f". These are like it: {', '.join(alike)}" if alike else ""
    return InputError(f"--outputs names {name!r}, and the model has no such tensor{advice}")
