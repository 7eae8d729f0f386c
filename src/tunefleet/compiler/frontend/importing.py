"""Turns an ONNX model into a `Graph`, inferring shapes and folding constants node by node."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

from tunefleet.compiler import operators
from tunefleet.compiler.frontend import reading, support
from tunefleet.compiler.frontend.evaluating import NodeSession
from tunefleet.compiler.frontend.points import point_of, tuning_points
from tunefleet.compiler.frontend.rewriting import simplify
from tunefleet.compiler.frontend.shapes import bind_shapes
from tunefleet.compiler.frontend.size_folding import fold_sizes
from tunefleet.compiler.frontend.state_names import match_states, require_states_to_fit
from tunefleet.compiler.frontend.steps import cast
from tunefleet.compiler.frontend.upgrading import upgrade
from tunefleet.compiler.ir import SIZES, Graph, Node, infer_types, type_proto
from tunefleet.compiler.origins import NodeOrigin, OnnxNode
from tunefleet.compiler.varying_shapes import varying_type
from tunefleet.core.errors import InputError
from tunefleet.core.quantities import GivenShape
from tunefleet.core.samples import Sample
from tunefleet.core.sizes import SizeSpace, VaryingSizeError, least, require_equal, upper_bound
from tunefleet.core.tensors import TensorType, ceil_div, shape_text

MAX_RANK = 8
MAX_ELEMENTS = 2**31 - 1
# ONNX's shape inference fails on these, or differs from ONNX Runtime, so that is asked instead.
_SIZED_BY_RUNNING = {
    *("AveragePool", "ConvTranspose", "LpPool", "MaxPool", "Resize", "Upsample"),
    *("GroupNormalization", "MeanVarianceNormalization"),
}


def import_model(
    path: Path,
    shapes: Mapping[str, GivenShape],
    samples: Sequence[Sample] = (),
    states: Mapping[str, str] | None = None,
) -> Graph:
    """Reads, checks and simplifies a model. `shapes`, or else the samples, give its inputs' sizes.

    `states` maps outputs to the inputs that they become. Their names may have a `*`.
    """
    model = reading.read_model(path)
    try:
        support.refuse_unsupported(model.graph)
        states = match_states(model.graph, states or {})
        inputs, space = bind_shapes(model, shapes, samples, states.values())
        model = reading.runnable(model)
        importer = _Importer(reading.default_opset(model), inputs, space)
        names = [value.name for value in model.graph.output]
        results = map(importer.computed, importer.visit(model.graph))
        importer.graph.outputs = dict(zip(names, results, strict=True))
        importer.graph.states = states
        require_states_to_fit(importer.graph)
        dtypes = {name: importer.dtypes_behind(at) for name, at in importer.graph.outputs.items()}
        graph = replace(simplify(importer.graph.prune()), source_dtypes=dtypes)
        sampled = [point_of(graph, sample) for sample in samples]
        space.tuning_points = tuning_points(graph, sampled)
        return graph
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


class _Importer:
    """Builds the graph, and keeps the map from ONNX's tensor names to ours."""

    def __init__(self, opset: int, inputs: Mapping[str, TensorType], space: SizeSpace) -> None:
        self.graph = graph = Graph(max(opset, reading.OLDEST_OPSET), space=space)
        self._opset = opset  # of the nodes that are being visited
        graph.inputs = {
            name: graph.tensor(_checked(kind, repr(name))) for name, kind in inputs.items()
        }
        for name, tensor in graph.inputs.items():
            graph.origins[tensor] = NodeOrigin((), _text(name), graph.shape(tensor))
        self._source_dtypes: dict[str, set[str]] = {}
        self._tensors = {"": "", **graph.inputs}

    def visit(self, source: onnx.GraphProto) -> list[str]:
        """Imports a graph or a subgraph, and returns the tensors that are its outputs."""
        for tensor in source.initializer:
            self._tensors[tensor.name] = self.graph.constant(reading.read_tensor(tensor))
        nodes = support.needed_nodes(source)
        outputs = [value.name for value in source.output]
        used = set(outputs).union(*map(support.tensors_read, nodes))
        for node in nodes:
            inputs = [self._tensor(name) for name in node.input]
            first = len(self.graph.nodes)
            results = self._convert(node, inputs)
            self._record_origins(node, inputs, results)
            for added in self.graph.nodes[first:]:  # the steps on the way to a result
                self.graph.origins.setdefault(added.output, self.graph.origin(results[0]))
            if node.op_type not in operators.TYPE_READING:
                dtypes = set().union(*map(self.dtypes_behind, filter(None, inputs)))
                for result in results:
                    self._source_dtypes.setdefault(result, set()).update(dtypes)
            if used.intersection(filter(None, node.output[len(results) :])):
                raise InputError(
                    f"only the first output of {support.describe(node)} is supported. "
                    "Export the model without the others"
                )
            self._tensors.update({n: r for n, r in zip(node.output, results, strict=False) if n})
        return [self._tensor(name) for name in outputs]

    def computed(self, tensor: str) -> str:
        """The tensor, or for a constant that holds sizes, one that a kernel fills with them."""
        graph = self.graph
        return (
            graph.append(SIZES, [tensor], graph.types[tensor])
            if graph.holds_sizes(tensor)
            else tensor
        )

    def dtypes_behind(self, tensor: str) -> set[str]:
        """The element types of a tensor and of all that it is computed from."""
        return {self.graph.types[tensor].dtype, *self._source_dtypes.get(tensor, ())}

    def _record_origins(self, node: onnx.NodeProto, inputs: list[str], results: list[str]) -> None:
        graph = self.graph
        shapes = tuple(graph.shape(name) for name in inputs if name)
        strides = (size for each in node.attribute if each.name == "strides" for size in each.ints)
        label = _text(node.name or next(filter(None, node.output)))
        source = OnnxNode(label, node.op_type, shapes, max(strides, default=1))
        for name, tensor in zip(node.output, results, strict=False):
            if tensor:
                graph.origins.setdefault(
                    tensor, NodeOrigin((source,), _text(name), graph.shape(tensor))
                )

    def _tensor(self, name: str) -> str:
        if name not in self._tensors:
            raise InputError(
                f"{name!r} is used before anything computes it. Export the model again"
            )
        return self._tensors[name]

    def _convert(self, node: onnx.NodeProto, inputs: list[str]) -> list[str]:
        graph, op = self.graph, node.op_type
        attributes = {entry.name: _attribute(entry) for entry in node.attribute}
        if op == "Constant" and "value" in attributes:
            return [graph.constant(reading.read_tensor(attributes["value"]))]
        if op == "If" and inputs[0] in graph.constants and not graph.holds_sizes(inputs[0]):
            taken = graph.constants[inputs[0]].item()
            return self.visit(attributes["then_branch" if taken else "else_branch"])
        is_known = op in operators.TYPE_READING or all(
            name in graph.constants for name in inputs[: 1 if op == "CastLike" else None] if name
        )
        if not (is_known or op in operators.SUPPORTED | operators.RETIRED):
            raise InputError(
                f"{support.describe(node)} is unsupported. Export the model without it"
            )
        own = Node(op, tuple(inputs), "result", attributes)
        if graph.varies(*inputs) and op not in operators.EXPANDED:
            try:
                return self._convert_varying(node, own, is_known)
            except VaryingSizeError as error:
                raise InputError(
                    f"{support.describe(node)} is unsupported in this form: {error}",
                    "Give --shape one size there",
                ) from None
        if op in _SIZED_BY_RUNNING and not any(node.output[1:] if is_known else ()):
            return [self._size_by_running(node, own, is_known)]
        if op in operators.EXPANDED and not is_known:
            return self._expand(node, inputs)

        own = upgrade(graph, own, self._opset, len(node.output))
        upgraded = helper.make_node(
            own.op, own.inputs, [*map(_text, node.output)], _text(node.name)
        )
        upgraded.attribute.extend(_protos(own, node))
        results = self._fold(upgraded) if is_known else self._append(upgraded, own)
        if own.inputs[:1] != tuple(inputs[:1]):
            results[0] = graph.view(results[0], graph.shape(inputs[0]))
        return results

    def _convert_varying(self, node: onnx.NodeProto, given: Node, is_known: bool) -> list[str]:
        graph, is_resize = self.graph, given.op in ("Resize", "Upsample")
        own = given if is_resize else upgrade(graph, given, self._opset, len(node.output))
        if is_known and (folded := fold_sizes(graph, own)):
            return [folded]
        if own.op == "ConstantOfShape":
            value = own.attributes.get("value")
            filler = np.zeros((), np.float32) if value is None else reading.read_tensor(value)
            own = Node("Expand", (graph.constant(filler.reshape(())), *own.inputs), own.output)
        settings = operators.SETTINGS.get(own.op, ())
        if any(
            name and name not in graph.constants
            for at, name in enumerate(own.inputs)
            if at in settings
        ):
            raise InputError(support.data_dependent_shapes([support.describe(node)]))
        inputs = [
            name if at in settings else self.computed(name) for at, name in enumerate(own.inputs)
        ]
        if own.op == "Split":
            axis, count = own.attributes.get("axis", 0), len(node.output)
            size = graph.shape(inputs[0])[axis]
            ends = [least(size, ceil_div(size, count) * part) for part in range(count + 1)]
            if any(inputs[1:]):
                ends = [*accumulate(graph.constants[inputs[1]].tolist(), initial=0)]
                require_equal(size, ends[-1], "the parts of its Split must add up to the whole")
            return [graph.slice(inputs[0], axis, *part) for part in pairwise(ends)]
        kind = _checked(varying_type(graph, own), f"the output of {support.describe(node)}")
        if kind.size == 0 and not kind.varies:
            return [graph.constant(np.zeros(kind.shape, kind.dtype))]
        attributes = own.attributes | ({"opset": self._opset} if is_resize else {})
        result = graph.append(own.op, inputs, kind, **attributes)
        is_flattened = own.op == given.op and own.inputs[0] != given.inputs[0]
        return [graph.view(result, graph.shape(given.inputs[0])) if is_flattened else result]

    def _append(self, node: onnx.NodeProto, own: Node) -> list[str]:
        graph, kinds = self.graph, self._infer(node)
        if own.op == "Split":
            axis, start, parts = own.attributes.get("axis", 0), 0, []
            for kind in kinds:
                parts.append(graph.slice(own.inputs[0], axis, start, start + kind.shape[axis]))
                start += kind.shape[axis]
            return parts
        if kinds[0].size == 0:
            return [graph.constant(np.zeros(kinds[0].shape, kinds[0].dtype))]
        return [graph.append(own.op, own.inputs, kinds[0], **own.attributes)]

    def _size_by_running(self, node: onnx.NodeProto, own: Node, is_known: bool) -> str:
        graph, is_resize = self.graph, own.op in ("Resize", "Upsample")
        settings = (own.inputs[at] for at in operators.SETTINGS.get(own.op, ()) if own.inputs[at:])
        if any(name and name not in graph.constants for name in settings):
            raise InputError(support.data_dependent_shapes([support.describe(node)]))
        try:
            result = NodeSession(own, self._opset, graph.types).run(graph.constants)
        except Exception as error:
            raise self._misfit(node, own.inputs, error) from None
        kind = _checked(TensorType.of(result), f"the output of {support.describe(node)}")
        if is_known or not kind.size:
            return graph.constant(result)
        attributes = own.attributes | ({"opset": self._opset} if is_resize else {})
        return graph.append(own.op, own.inputs, kind, **attributes)

    def _expand(self, node: onnx.NodeProto, inputs: list[str]) -> list[str]:
        """Imports an operator as the subgraph by which ONNX defines it."""
        graph, outer, opset = self.graph, self._tensors, self._opset
        # Its parts would each round to float16, where ONNX Runtime computes the whole in float32.
        dtype = graph.types[inputs[0]].dtype
        inputs = [
            cast(graph, name, "float32") if name and graph.types[name].dtype == "float16" else name
            for name in inputs
        ]
        own = helper.make_node(node.op_type, inputs, node.output)
        own.attribute.extend(node.attribute)
        given = dict.fromkeys(filter(None, inputs))
        alone = helper.make_graph(
            [own],
            "expand",
            [helper.make_value_info(name, type_proto(graph.types[name])) for name in given],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        self._tensors, self._opset = {name: name for name in ("", *given)}, graph.opset
        try:
            if any(node.output[3:]):  # ONNX Runtime and the standard mask Attention's differently
                raise InputError("its scores are unsupported as an output. Export it without them")
            body = reading.spell_out(alone, graph.opset)
            for part in body.node:  # The model knows the parts only by the name of the whole.
                part.name = _text(node.name or node.output[0])
            results = iter(self.visit(body))
            return [cast(graph, next(results), dtype) if name else "" for name in node.output]
        except InputError as error:
            raise InputError(f"in {support.describe(node)}: {error}") from None
        finally:
            self._tensors, self._opset = outer, opset

    def _infer(self, node: onnx.NodeProto) -> list[TensorType]:
        graph, inputs = self.graph, node.input
        try:
            kinds = infer_types(node, graph.opset, graph.types, graph.constants)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise self._misfit(node, inputs, error) from None
        wanted = kinds if node.op_type == "Split" else kinds[:1]
        static = [
            _checked(kind, f"the output of {support.describe(node)}") for kind in wanted if kind
        ]
        if len(static) < len(wanted):
            raise InputError(support.data_dependent_shapes([support.describe(node)]))
        if node.op_type in operators.RESHAPING and static[0].size != graph.types[inputs[0]].size:
            raise self._misfit(node, inputs, f"it reshapes to {shape_text(static[0].shape)}")
        return static

    def _fold(self, node: onnx.NodeProto) -> list[str]:
        """Evaluates a node at once. An input of which it reads only the type is given as zeros."""
        graph, feeds = self.graph, {}
        for name in filter(None, node.input):
            if name in graph.constants:
                feeds[name] = graph.constants[name]
            else:
                kind = graph.types[name]
                feeds[name] = np.broadcast_to(np.zeros((), kind.dtype), kind.shape)
        alone = helper.make_graph(
            [node],
            "fold",
            [helper.make_empty_tensor_value_info(name) for name in feeds],
            [helper.make_empty_tensor_value_info(name) for name in node.output],
        )
        try:
            with np.errstate(all="ignore"):
                values = ReferenceEvaluator(alone, opsets={"": graph.opset}).run(None, feeds)
            return [graph.constant(np.asarray(value)) for value in values]
        except Exception as error:
            raise self._misfit(node, node.input, error) from None

    def _misfit(self, node: onnx.NodeProto, inputs: Sequence[str], cause: object) -> InputError:
        shapes = ", ".join(shape_text(self.graph.shape(name)) for name in inputs if name)
        return InputError(
            f"{support.describe(node)} cannot take its inputs ({shapes}): {cause}\n"
            "Check --shape, or export the model again"
        )


def _protos(node: Node, source: onnx.NodeProto) -> Iterator[onnx.AttributeProto]:
    """The node's attributes. Those that it kept are the source's, whose types are not in doubt."""
    given = {each.name: each for each in source.attribute}
    for name, value in node.attributes.items():
        is_kept = name in given and _attribute(given[name]) == value
        yield given[name] if is_kept else helper.make_attribute(name, value)


def _attribute(attribute: onnx.AttributeProto) -> Any:
    return _text(helper.get_attribute_value(attribute))


def _text(value: Any) -> Any:
    """Protobuf gives bytes for string attributes, and for a name that is not valid UTF-8."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _checked(kind: TensorType, name: str) -> TensorType:
    if kind.dtype not in operators.DTYPES:
        raise InputError(f"{name} has the unsupported type {kind.dtype}. Export it as float32")
    if len(kind.shape) > MAX_RANK or upper_bound(kind.size) > MAX_ELEMENTS:
        raise InputError(
            f"{name} is {shape_text(kind.shape)}, past the limit of {MAX_RANK} dimensions and "
            f"{MAX_ELEMENTS:,} elements. Use a smaller --shape"
        )
    return kind
