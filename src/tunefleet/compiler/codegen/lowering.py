"""Defines a task as one unscheduled TIR function, through TVM's ONNX importer where it can."""

import warnings
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax, te, tirx
from tvm.relax.frontend.onnx import from_onnx

from tunefleet.compiler.codegen.ieee import pad_with_infinity
from tunefleet.compiler.frontend.exporting import task_to_onnx
from tunefleet.compiler.recipes import InputOperand, Operand, Packing, TableOperand
from tunefleet.compiler.schedules.epilogue import apply_epilogue
from tunefleet.compiler.schedules.window import Window, is_conv
from tunefleet.compiler.tasks import Task
from tunefleet.core.tensors import TensorType


@dataclass(frozen=True)
class Definition:
    """An unscheduled PrimFunc, and what to pass for each of its parameters before the output."""

    function: Any
    operands: tuple[Operand, ...]


def define(task: Task) -> Definition:
    return _define_conv(task) if is_conv(task) else _define_through_relax(task)


def input_operands(task: Task, packing: Packing | None) -> tuple[Operand, ...]:
    weights = task.anchor and task.anchor.inputs[1]
    return tuple(
        InputOperand(position, packing if name == weights else None)
        for position, name in enumerate(task.inputs)
    )


def stock_function(task: Task) -> Any:
    """What stock TVM's own pipeline makes of the task, if that is one function."""
    if is_conv(task):  # its channel-blocked layout is ours alone
        return None
    with tvm.target.Target("llvm"):
        module = relax.get_pipeline("zero")(_import(task))
    functions = [each for each in module.functions.values() if isinstance(each, tirx.PrimFunc)]
    return functions[0] if len(functions) == 1 else None


def _import(task: Task) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = from_onnx(task_to_onnx(task))
    module = relax.transform.DecomposeOpsForInference()(module)
    return relax.transform.CanonicalizeBindings()(module)


def _define_through_relax(task: Task) -> Definition:
    module, passes = _import(task), relax.transform
    with tvm.target.Target("llvm"):
        for step in (
            relax.backend.DispatchSortScan(),
            passes.LegalizeOps(),
            passes.FoldConstant(),
            passes.DeadCodeElimination(),
        ):
            module = step(module)
    main = module["main"]
    result_type = TensorType(tuple(map(int, main.ret_ty.shape)), str(main.ret_ty.dtype.dtype))
    if result_type != task.output_type:  # kernels check nothing, and would overrun their output
        raise NotImplementedError(f"TVM makes it {result_type}, and ONNX {task.output_type}")
    lifter = _ConstantLifter()
    body = lifter.visit_expr(main.body)
    parameters = [*main.params, *lifter.variables]
    operands: list[Operand] = [*map(InputOperand, range(len(main.params))), *lifter.tables]

    # FuseTIR joins the functions that a primitive function calls, wherever that one is called.
    blocks = relax.BlockBuilder(module)
    fused = relax.Function(parameters, body, main.ret_ty).with_attr("Primitive", 1)
    callee = blocks.add_func(fused, "fused")
    arguments = [relax.Var(f"argument{index}", old.ty) for index, old in enumerate(parameters)]
    with blocks.function("caller", arguments):
        with blocks.dataflow():
            result = blocks.emit_output(callee(*arguments))
        blocks.emit_func_output(result)
    module = blocks.get()
    del module["main"]
    module = passes.FuseTIR()(module)
    call = module["caller"].body.blocks[0].bindings[0].value
    position = {argument.name: index for index, argument in enumerate(arguments)}
    used = tuple(operands[position[argument.name]] for argument in call.args[1].fields)
    return Definition(pad_with_infinity(module[call.args[0]]), used)


@relax.expr_functor.mutator
class _ConstantLifter(relax.PyExprMutator):  # type: ignore[misc]
    """Turns the constant tensors that TVM's importer creates into parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.variables: list[Any] = []
        self.tables: list[TableOperand] = []

    def visit_generic_const_(self, constant: Any) -> Any:
        if not isinstance(constant.ty, relax.TensorType):
            return constant
        array = constant.value.numpy()
        self.tables.append(TableOperand(TensorType.of(array), array.tobytes()))
        self.variables.append(relax.Var(f"table{len(self.tables)}", constant.ty))
        return self.variables[-1]


def _define_conv(task: Task) -> Definition:
    """Defines a channel-blocked convolution. TVM's own needs channels that fill their blocks."""
    window, graph = Window.of(task), task.graph
    rows, columns, lanes, block = window.rows, window.columns, window.lanes, window.input_block
    rest = (window.group_inputs, rows.taps, columns.taps)
    packing = Packing(
        (window.output_blocks * lanes, *rest), (window.output_blocks, lanes, *rest), (0, 2, 3, 4, 1)
    )
    data_name, weights_name = graph.nodes[0].inputs
    shapes = {**{name: graph.shape(name) for name in task.inputs}, weights_name: packing.shape}
    tensors = {name: te.placeholder(shape, "float32", name) for name, shape in shapes.items()}
    data, weights = tensors[data_name], tensors[weights_name]

    def padded_pixel(image: Any, source: Any, y: Any, x: Any, lane: Any) -> Any:
        y, x = y - rows.padding, x - columns.padding
        inside = tirx.all(y >= 0, y < rows.size, x >= 0, x < columns.size)
        return tirx.if_then_else(inside, data[image, source, y, x, lane], tirx.const(0, "float32"))

    reach = [rows.reach, columns.reach]
    padded = data
    if rows.padding or columns.padding or reach[0] > rows.size or reach[1] > columns.size:
        extents = (reach[0] + rows.padding, reach[1] + columns.padding)
        padded = te.compute((*shapes[data_name][:2], *extents, block), padded_pixel, "padded")

    channel, row_tap, tap = (te.reduce_axis((0, extent), "tap") for extent in rest)

    def convolve(image: Any, target: Any, y: Any, x: Any, lane: Any) -> Any:
        y = rows.source(y, row_tap) + rows.padding
        x = columns.source(x, tap) + columns.padding
        if window.is_depthwise:
            value = padded[image, target, y, x, lane]
        else:
            group = target // (window.output_blocks // window.groups) if window.groups > 1 else 0
            source = group * (window.group_inputs // block) + channel // block
            value = padded[image, source, y, x, channel % block]
        term = value * weights[target, channel, row_tap, tap, lane]
        return te.sum(term, [channel, row_tap, tap])

    def finish(*place: Any) -> Any:
        def load(name: str) -> Any:
            aligned = zip(place[len(place) - len(shapes[name]) :], shapes[name], strict=True)
            return tensors[name](*(index if size > 1 else 0 for index, size in aligned))

        return apply_epilogue(task, sums(*place), load, share=lambda value: value)

    result = sums = te.compute(task.output_type.shape, convolve, "conv")
    if len(graph.nodes) > 1:
        result = te.compute(task.output_type.shape, finish, "epilogue")
    function = te.create_prim_func([*tensors.values(), result])
    return Definition(function, input_operands(task, packing))
