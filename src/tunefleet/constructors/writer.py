"""The vocabulary in which constructors write TVM's loop IR.

A method that yields is a loop or a branch: the body of the Python `for` becomes its body.
Buffers are flat, and indices are 64-bit, so that LLVM folds them into addresses.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder

from tunefleet.constructors.epilogue import apply_epilogue
from tunefleet.constructors.tiling import TileRun
from tunefleet.graph.tasks import Task
from tunefleet.hardware import Target
from tunefleet.kernels import Packing
from tunefleet.tensors import Shape, ceil_div

Expr = Any
# A position in the output, as flat indices that each span some number of its axes.
Place = Sequence[tuple[Expr, int]]

_PIECES_PER_THREAD = 8  # as in runtime/c/pool.c


def write_function(
    task: Task, target: Target, packing: Packing | None, body: Callable[["KernelWriter"], None]
) -> Any:
    """A function of the task's inputs and then its output."""
    with IRBuilder() as function, builder.prim_func(s_tir=True):
        builder.func_attr({"tirx.noalias": True})
        body(KernelWriter(task, target, packing))
    return function.get()


def _index(value: Expr) -> Expr:
    return tirx.const(value, "int64") if isinstance(value, int) else value


class KernelWriter:
    def __init__(self, task: Task, target: Target, packing: Packing | None) -> None:
        self._task, self._target = task, target
        data, weights = task.graph.nodes[0].inputs
        sizes = {name: task.graph.types[name].size for name in task.inputs}
        if packing:
            sizes[weights] = math.prod(packing.shape)
        self._buffers = {
            name: builder.arg(name, builder.Buffer((_index(size),), "float32"))
            for name, size in {**sizes, "result": task.output_type.size}.items()
        }
        self.data, self.weights = self._buffers[data], self._buffers[weights]

    def min(self, left: Expr, right: Expr) -> Expr:
        return tirx.min(_index(left), _index(right))

    def max(self, left: Expr, right: Expr) -> Expr:
        return tirx.max(_index(left), _index(right))

    def share(self, value: Expr) -> Expr:
        return value if isinstance(value, int) else builder.bind(value)

    def loop(self, start: Expr, stop: Expr) -> Iterator[Expr]:
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= 1:
            yield from range(start, stop)
            return
        first = self.share(start)
        with builder.serial(_index(0), _index(stop - first)) as step:
            yield first + step

    def unrolled_loop(self, extent: int, unroll: int) -> Iterator[Expr]:
        for turn in self.loop(0, extent // unroll):
            yield from (turn * unroll + step for step in range(unroll))
        yield from self.loop(extent - extent % unroll, extent)

    def parallel(self, extent: int) -> Iterator[Expr]:
        """TVM's own split rounds every share up, which starves the last threads."""
        if self._target.threads == 1 or extent == 1:
            yield from self.loop(0, extent)
            return
        pieces = self._target.threads * _PIECES_PER_THREAD
        with builder.parallel(_index(0), _index(pieces)) as piece:
            yield from self.loop(piece * extent // pieces, (piece + 1) * extent // pieces)

    def parallel_pairs(self, left: int, right: int, chunk: int) -> Iterator[tuple[Expr, Expr]]:
        """Every pair of indices: a chunk of the left ones meets each right one in turn."""
        whole_chunks, rest = divmod(left, chunk)
        for item in self.parallel(left * right):
            number, within = self.unravel(item, (ceil_div(left, chunk), chunk * right))
            step, partner = within % chunk, within // chunk
            if rest:
                in_last = number == whole_chunks
                step = tirx.Select(in_last, within % rest, step)
                partner = tirx.Select(in_last, within // rest, partner)
            yield self.share(number * chunk + step), self.share(partner)

    def dispatch(self, tile: Expr, runs: Sequence[TileRun]) -> Iterator[tuple[TileRun, Expr]]:
        """Branches on the run that a tile belongs to, and gives the tile's start."""
        run, *others = runs
        start = run.start + (tile - run.first) * run.width if run.tiles > 1 else run.start
        if not others:
            yield run, start
            return
        with builder.If(_index(tile) < run.first + run.tiles):
            with builder.Then():
                yield run, start
            with builder.Else():
                yield from self.dispatch(tile, others)

    def unravel(self, index: Expr, shape: Shape) -> list[Expr]:
        return [self.share(position) for position in _unravel(index, shape)]

    def offset(self, shape: Shape, indices: Sequence[Expr]) -> Expr:
        return self.share(_ravel(shape, indices))

    def broadcast_offset(self, shape: Shape, full_shape: Shape, place: Place) -> Expr:
        """Where a tensor that broadcasts to `full_shape` holds its value for `place`."""
        shape = ((1,) * len(full_shape) + shape)[len(shape) :]
        offset, axis = 0, 0
        for index, span in place:
            own, full = shape[axis : axis + span], full_shape[axis : axis + span]
            if own != full:
                positions = zip(_unravel(index, full), own, strict=True)
                index = _ravel(own, [position if size > 1 else 0 for position, size in positions])
            offset, axis = offset * math.prod(own) + index, axis + span
        return offset

    def load(self, buffer: Any, offset: Expr, lanes: int) -> Expr:
        return buffer[self._lanes_from(offset, lanes)]

    def sum(self, lanes: int) -> Any:
        """A running sum, which LLVM keeps in a register."""
        return self._variable(self._spread(tirx.const(0, "float32"), lanes))

    def add(self, total: Any, value: Expr) -> None:
        builder.buffer_store(total, total[0] + value, [0])

    def add_outer_product(
        self, sums: list[list[Any]], data: Expr, distances: list[int], weights: Expr
    ) -> None:
        """Each row of sums gains one value of the data times the vectors at `weights`."""
        widths = [total[0].ty.dtype.lanes for total in sums[0]]
        vectors = [
            self.load(self.weights, weights + index * widths[0], lanes)
            for index, lanes in enumerate(widths)
        ]
        scalars = [self.load(self.data, data + distance, 1) for distance in distances]
        cells = [(row, column) for row in range(len(sums)) for column in range(len(widths))]
        if len(widths) > len(sums):  # the shorter side is the one held in registers
            cells.sort(key=lambda cell: cell[1])
        for row, column in cells:
            self.add(
                sums[row][column], self._spread(scalars[row], widths[column]) * vectors[column]
            )

    def finish(self, total: Any, place: Place) -> None:
        """Apply the epilogue to a sum, and store it."""
        full_shape, lanes = self._task.output_type.shape, total[0].ty.dtype.lanes

        def load(name: str) -> Expr:
            shape, buffer = self._task.graph.shape(name), self._buffers[name]
            offset = self.broadcast_offset(shape, full_shape, place)
            if shape[-1:] == full_shape[-1:]:
                return self.load(buffer, offset, lanes)
            return self._spread(self.load(buffer, offset, 1), lanes)

        value = apply_epilogue(self._task, total[0], load, lambda step: self._variable(step)[0])
        offset = self.broadcast_offset(full_shape, full_shape, place)
        builder.buffer_store(self._buffers["result"], value, [self._lanes_from(offset, lanes)])

    def _variable(self, value: Expr) -> Any:
        """In the default scope: TVM would put a `local` buffer on the heap."""
        variable = builder.alloc_buffer((1,), str(value.ty.dtype))
        builder.buffer_store(variable, value, [0])
        return variable

    def _lanes_from(self, offset: Expr, lanes: int) -> Expr:
        return tirx.Ramp(_index(offset), _index(1), lanes) if lanes > 1 else _index(offset)

    def _spread(self, scalar: Expr, lanes: int) -> Expr:
        return tirx.Broadcast(scalar, lanes) if lanes > 1 else scalar


def _ravel(shape: Shape, indices: Sequence[Expr]) -> Expr:
    offset = 0
    for size, index in zip(shape, indices, strict=True):
        offset = offset * size + index
    return offset


def _unravel(index: Expr, shape: Shape) -> list[Expr]:
    positions = []
    for axis, size in enumerate(shape):
        position = index // math.prod(shape[axis + 1 :])
        outermost = math.prod(shape[:axis]) == 1
        positions.append(0 if size == 1 else position if outermost else position % size)
    return positions
