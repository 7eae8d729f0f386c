"""A convolution or a matrix multiplication, seen as batches of rows times columns.

The terms of a sum are counted in `outer` steps of `inner` groups, each of `unit` neighbours.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tunefleet.constructors.matrices import Matrices
from tunefleet.constructors.window import Window, is_conv, place_in_image
from tunefleet.graph.tasks import Task
from tunefleet.kernels import Packing
from tunefleet.tensors import ceil_div

if TYPE_CHECKING:
    from tunefleet.constructors.gpu.writer import GpuWriter

Expr = Any

_WIDEST_UNIT = 4


class Product(ABC):
    batches: int
    rows: int
    columns: int
    outer: int
    inner: int
    unit: int
    rows_are_neighbours: bool  # in memory, so that neighbouring threads should take them

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes

    @property
    def terms(self) -> int:
        return self.outer * self.inner * self.unit

    def allows_panels(self, width: int) -> bool:
        return True

    @abstractmethod
    def packing(self, width: int) -> Packing | None:
        """[batch, panel, term, column]"""

    @abstractmethod
    def locate(self, code: "GpuWriter", batch: Expr, row: Expr) -> Sequence[Expr]:
        """What `load_left` needs to know of a row."""

    @abstractmethod
    def load_left(
        self, code: "GpuWriter", row: Sequence[Expr], outer: Expr, inner: Expr, into: Any
    ) -> None:
        """A group of terms, into a private array."""

    @abstractmethod
    def place(self, code: "GpuWriter", batch: Expr, row: Expr, column: Expr) -> list[Any]: ...

    def load_right(
        self, code: "GpuWriter", batch: Expr, panel: Expr, width: int, term: Expr, column: Expr
    ) -> Expr:
        """The vector at a column of a panel."""
        matrix = batch * ceil_div(self.columns, width) + panel
        return code.load(code.weights, (matrix * self.terms + term) * width + column, self.lanes)


def product_of(task: Task, lanes: int) -> Product:
    return _Convolution(task, lanes) if is_conv(task) else _Multiplication(task, lanes)


class _Convolution(Product):
    """A batch is a group, a row is a pixel, and the outer steps are the taps."""

    rows_are_neighbours = True

    def __init__(self, task: Task, lanes: int) -> None:
        super().__init__(lanes)
        self._window = window = Window.of(task)
        self._taps = window.rows.taps, window.columns.taps
        self._pixels = window.batch, window.rows.results, window.columns.results
        self.batches, self.rows = window.groups, math.prod(self._pixels)
        self.columns = window.output_blocks * lanes // window.groups
        self.unit = min(_WIDEST_UNIT, window.input_block)
        self.outer, self.inner = math.prod(self._taps), ceil_div(window.group_inputs, self.unit)

    def allows_panels(self, width: int) -> bool:
        return self.batches == 1 or self.columns % width == 0

    def packing(self, width: int) -> Packing:
        panels = self.batches * ceil_div(self.columns, width)
        rest = (self.inner * self.unit, *self._taps)
        return Packing((panels * width, *rest), (panels, width, *rest), (0, 3, 4, 2, 1))

    def locate(self, code: "GpuWriter", batch: Expr, row: Expr) -> Sequence[Expr]:
        return batch, *code.unravel(row, self._pixels)

    def load_left(
        self, code: "GpuWriter", row: Sequence[Expr], outer: Expr, inner: Expr, into: Any
    ) -> None:
        window, (group, image, *pixel) = self._window, row
        inside, source = [], []
        for axis, result, tap in zip(
            (window.rows, window.columns), pixel, code.unravel(outer, self._taps), strict=True
        ):
            source.append(code.share(axis.source(result, tap)))
            inside += [not axis.padding or source[-1] >= 0]
            inside += [code.below(source[-1], axis.size, axis.reach)]
        units = (window.input_blocks, window.input_block // self.unit)
        block, unit = code.unravel(group * self.inner + inner, units)
        code.store(into, 0, code.number(0, self.unit))
        for _ in code.when(code.all(*inside)):
            offset = code.offset(window.input_shape, (image, block, *source, unit * self.unit))
            code.store(into, 0, code.load(code.data, offset, self.unit))
        # Lanes past the last channel may hold anything, even NaN.
        real = window.group_inputs % self.unit
        for _ in code.when(bool(real) and inner >= self.inner - 1):
            for lane in range(real, self.unit):
                code.store(into, lane, code.number(0, 1))

    def place(self, code: "GpuWriter", batch: Expr, row: Expr, column: Expr) -> list[Any]:
        image, y, x = code.unravel(row, self._pixels)
        return place_in_image(image, (batch * self.columns + column) // self.lanes, y, x)


class _Multiplication(Product):
    rows_are_neighbours = False
    outer = 1

    def __init__(self, task: Task, lanes: int) -> None:
        super().__init__(lanes)
        self._matrices = shapes = Matrices(task)
        self.batches, self.rows, self.columns = shapes.batches, shapes.rows, shapes.columns
        in_vectors = shapes.left.strides[-1] == 1 and shapes.terms % _WIDEST_UNIT == 0
        self.unit = _WIDEST_UNIT if in_vectors else 1
        self.inner = shapes.terms // self.unit

    def packing(self, width: int) -> Packing | None:
        return self._matrices.packing(width)

    def locate(self, code: "GpuWriter", batch: Expr, row: Expr) -> Sequence[Expr]:
        shapes = self._matrices
        start = shapes.left.offset(code.unravel(batch, shapes.batch_shape), 0, 0)
        return [code.share(start + row * shapes.left.strides[-2])]

    def load_left(
        self, code: "GpuWriter", row: Sequence[Expr], outer: Expr, inner: Expr, into: Any
    ) -> None:
        offset = row[0] + inner * self.unit * self._matrices.left.strides[-1]
        code.store(into, 0, code.load(code.data, offset, self.unit))

    def load_right(
        self, code: "GpuWriter", batch: Expr, panel: Expr, width: int, term: Expr, column: Expr
    ) -> Expr:
        shapes, lanes = self._matrices, self.lanes
        batches, first = code.unravel(batch, shapes.batch_shape), panel * width + column
        if shapes.is_packed:
            matrix = shapes.right.offset(batches, 0, 0) // (shapes.terms * self.columns)
            return super().load_right(code, matrix, panel, width, term, column)
        if self.columns % lanes == 0 and shapes.right.strides[-1] == 1:
            first = code.min(first, self.columns - lanes)
            return code.load(code.weights, shapes.right.offset(batches, term, first), lanes)
        gathered = code.private(lanes)
        for lane in code.loop(0, lanes):
            offset = shapes.right.offset(batches, term, code.min(first + lane, self.columns - 1))
            code.store(gathered, lane, code.load(code.weights, offset, 1))
        return code.load(gathered, 0, lanes)

    def place(self, code: "GpuWriter", batch: Expr, row: Expr, column: Expr) -> list[Any]:
        return self._matrices.place(code.unravel(batch, self._matrices.batch_shape), row, column)
