"""Fixes the symbolic dimensions of a model's inputs, from the user's shapes and samples."""

import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence

import onnx
from onnx import helper

from tunefleet.compiler.frontend.support import tensors_read
from tunefleet.compiler.operators import DTYPES
from tunefleet.core.errors import InputError
from tunefleet.core.samples import Sample
from tunefleet.core.tensors import Shape, TensorType, shape_text

Dimensions = tuple[int | str, ...]
_UNNAMED = "?"


def bind_shapes(
    model: onnx.ModelProto, shapes: Mapping[str, Shape], samples: Sequence[Sample] = ()
) -> dict[str, TensorType]:
    """Make every input static, and return their types. The empty name stands for the only input."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = {value.name: value for value in model.graph.input if value.name not in weights}
    declared = {name: _declared(value, model.graph) for name, value in inputs.items()}
    given = {next(iter(inputs)) if not name and len(inputs) == 1 else name: shape
             for name, shape in shapes.items()}  # fmt: skip
    for name, shape in given.items():
        _check_given(name, shape, declared)
    for sample in samples[:1]:
        for name, array in sample.named(declared).inputs.items():
            if name not in given:
                _check_given(name, array.shape, declared, f" in {sample.name}")
                given[name] = array.shape

    named_sizes = defaultdict(set)
    for name, shape in given.items():
        for dimension, size in zip(declared[name] or (), shape, strict=False):
            named_sizes[dimension].add(size)
    known = {name: min(sizes) for name, sizes in named_sizes.items() if len(sizes) == 1}
    known.pop(_UNNAMED, None)

    types, unbound = {}, []
    for name, dimensions in declared.items():
        sizes = given.get(name) or [known.get(size, size) for size in dimensions or ()]
        static = tuple(size for size in sizes if isinstance(size, int))
        if len(static) < len(sizes) or (dimensions is None and name not in given):
            unbound.append(name)
            continue
        element = inputs[name].type.tensor_type.elem_type
        inputs[name].type.CopyFrom(helper.make_tensor_type_proto(element, static))
        types[name] = TensorType(static, helper.tensor_dtype_to_np_dtype(element).name)
    if unbound:
        request = _ask_for_shapes({name: declared[name] for name in unbound})
        empty = [inputs[name] for name in unbound if _is_declared_empty(inputs[name])]
        notes = (
            f"{_describe(value, model.graph)} has a size of 0. Empty tensors are unsupported, so "
            "it counts as symbolic."
            for value in empty
        )
        raise InputError("\n".join([*notes, request]))
    return types


def _describe(value: onnx.ValueInfoProto, graph: onnx.GraphProto) -> str:
    readers = sorted({node.op_type for node in graph.node if value.name in tensors_read(node)})
    if not readers:
        return f"the input {value.name!r}, which no operator reads,"
    return f"the input {value.name!r} of {', '.join(readers)}"


def _is_declared_empty(value: onnx.ValueInfoProto) -> bool:
    sizes = value.type.tensor_type.shape.dim
    return any(size.HasField("dim_value") and size.dim_value == 0 for size in sizes)


def _declared(value: onnx.ValueInfoProto, graph: onnx.GraphProto) -> Dimensions | None:
    tensor = value.type.tensor_type
    if not tensor.elem_type or helper.tensor_dtype_to_np_dtype(tensor.elem_type).name not in DTYPES:
        element = onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
        kind = element if tensor.elem_type else value.type.WhichOneof("value")
        raise InputError(
            f"{_describe(value, graph)} has an unsupported type, {kind}. "
            "Export the model with float, integer or boolean tensors"
        )
    if not tensor.HasField("shape"):
        return None
    return tuple(
        size.dim_value if size.dim_value > 0 else size.dim_param or _UNNAMED
        for size in tensor.shape.dim
    )


def _check_given(
    name: str, shape: Shape, declared: Mapping[str, Dimensions | None], source: str = ""
) -> None:
    if name not in declared:
        problem = f"the model has no input named {name!r}" if name else "--shape needs a NAME="
        raise InputError(f"{problem}. Its inputs are: {', '.join(declared)}")
    dimensions = declared[name]
    if dimensions is None:
        return
    if (
        0 in shape
        or len(dimensions) != len(shape)
        or any(
            isinstance(fixed, int) and fixed != size
            for fixed, size in zip(dimensions, shape, strict=True)
        )
    ):
        raise InputError(
            f"the shape {shape_text(shape)}{source} does not fit the input {name!r}, which is "
            f"{list(dimensions)}. Only its symbolic dimensions can be chosen"
        )


def _ask_for_shapes(unbound: Mapping[str, Dimensions | None]) -> str:
    lines, flags = [], []
    for name, dimensions in unbound.items():
        lines.append(f"  {name}: {list(dimensions) if dimensions else 'any shape'}")
        example = tuple(size if isinstance(size, int) else 1 for size in dimensions or (1,))
        flags.append("--shape " + shlex.quote(f"{name}={shape_text(example)}"))
    return "\n".join(
        [
            "these inputs have symbolic dimensions:",
            *lines,
            "Give their sizes, as in " + " ".join(flags) + ", or real inputs with --samples",
        ]
    )
