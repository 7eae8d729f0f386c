"""Convolution by Winograd's method, in three launches.

The first transforms patches of the image. The second multiplies them by the transformed weights,
with one matrix product for each point of a patch. The third transforms the products back.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from tunefleet.compiler.graph.ir import WEIGHT_BITS
from tunefleet.compiler.schedules.base import LoopTemplate
from tunefleet.compiler.schedules.gpu import costs
from tunefleet.compiler.schedules.gpu.convolution import is_on_image, load_pixel
from tunefleet.compiler.schedules.gpu.direct import DirectProduct
from tunefleet.compiler.schedules.gpu.products import WIDEST_UNIT, Product
from tunefleet.compiler.schedules.gpu.staged import StagedProduct
from tunefleet.compiler.schedules.gpu.tiled import unlike_tiles
from tunefleet.compiler.schedules.window import Window, is_conv, place_in_image
from tunefleet.compiler.schedules.winograd_matrices import Transform, point_counts
from tunefleet.compiler.tasks.recipes import Knobs, Packing
from tunefleet.compiler.tasks.task import Task
from tunefleet.core.hardware import Target
from tunefleet.core.sizes.symbolic import typical, upper_bound
from tunefleet.core.tensors import ceil_div

if TYPE_CHECKING:
    from tunefleet.compiler.schedules.gpu.writer import GpuWriter

Expr = Any

_MOST_SCRATCH = 64 << 20  # values


class GpuWinograd(LoopTemplate["GpuWriter"]):
    """The template for Winograd. Its knobs are a patch's side in `points`, and a tile's knobs."""

    name = "winograd"

    @classmethod
    def applies(cls, task: Task) -> bool:
        """Its transforms are in float32, and know nothing of narrow weights."""
        is_float32_conv = is_conv(task) and not task.graph.nodes[0][WEIGHT_BITS]
        return is_float32_conv and Window.of(task).suits_winograd

    @classmethod
    def suits(cls, task: Task, target: Target) -> bool:
        """A model with narrow layers may have wider blocks of channels than a vector holds."""
        return Window.of(task).lanes == target.lanes

    def __init__(self, task: Task, target: Target) -> None:
        super().__init__(task, target)
        window = Window.of(task)
        counts = point_counts(max(window.rows.taps, window.columns.taps))
        self._patches = {points: _Patches(window, points) for points in counts}
        assert target.gpu
        stages = target.gpu.has_shared_memory and not target.gpu.is_processor
        family = StagedProduct if stages else DirectProduct
        self._products = {n: family(task, target, each) for n, each in self._patches.items()}

    def choices(self) -> dict[str, Sequence[int]]:
        """The smallest patches are the most numerous, and so allow the most tiles."""
        return {"points": list(self._products), **self._products[min(self._products)].choices()}

    def estimate(self, knobs: Knobs) -> float:
        points, tile = _split(knobs)
        return self._transform_cycles(points) + self._products[points].estimate(tile)

    def _estimate_all(self) -> list[tuple[float, Knobs]]:
        pairs = [
            (transforms + cycles, {"points": points, **tile})
            for points, products in self._products.items()
            if (transforms := self._transform_cycles(points)) < math.inf
            for cycles, tile in products.estimated()
        ]
        return sorted(pairs, key=lambda pair: pair[0])

    def first_choices(self) -> list[Knobs]:
        return unlike_tiles(self.estimated())

    def _transform_cycles(self, points: int) -> float:
        window, gpu = Window.of(self.task), self.target.gpu
        assert gpu
        transformed, products = map(math.prod, self._patches[points].shapes)
        if upper_bound(transformed + products) > _MOST_SCRATCH:
            return math.inf
        sizes = window.input_size + transformed, products + self.task.output_type.size
        return float(sum(costs.pass_cycles(4 * typical(size), gpu) for size in sizes))

    def packing(self, knobs: Knobs) -> Packing | None:
        points, tile = _split(knobs)
        return self._products[points].packing(tile)

    def write(self, knobs: Knobs, code: "GpuWriter") -> None:
        points, tile = _split(knobs)
        self._patches[points].write(code, partial(self._products[points].write, tile, code))


def _split(knobs: Knobs) -> tuple[int, Knobs]:
    return knobs["points"], {name: value for name, value in knobs.items() if name != "points"}


class _Patches(Product):
    """The middle launch as a `Product`: a batch for each point, and a row for each patch."""

    unit = WIDEST_UNIT

    def __init__(self, window: Window, points: int) -> None:
        super().__init__(window.lanes)
        self._window, self._axes = window, (window.rows, window.columns)
        self._transforms = [Transform(a.taps, points if a.taps > 1 else 1) for a in self._axes]
        rows, columns = self._transforms
        down = ceil_div(window.rows.results, rows.results)
        self._grid = window.batch, down, ceil_div(window.columns.results, columns.results)
        self.batches, self.rows = rows.points * columns.points, math.prod(self._grid)
        self.columns = window.output_blocks * window.lanes
        self.groups = window.input_blocks * window.lanes // self.unit
        # These are the shapes of the transformed patches and of their products.
        self.shapes = [
            (self.batches, blocks, self.rows, self.lanes)
            for blocks in (window.input_blocks, window.output_blocks)
        ]
        weights = self.batches * self.words * self.columns
        self.traffic = 4 * typical(weights + sum(map(math.prod, self.shapes)))

    def packing(self, width: int) -> Packing:
        rows, columns = self._transforms
        panels = ceil_div(self.columns, width)
        return Packing(
            (panels * width, self.words, rows.points, columns.points),
            (panels, width, self.words, self.batches),
            (3, 0, 2, 1),
            (rows.of_weights, columns.of_weights),
        )

    def locate(self, code: "GpuWriter", batch: Expr, row: Expr) -> Sequence[Expr]:
        return [code.offset(self.shapes[0], (batch, 0, row, 0))]

    def load_floats(
        self, code: "GpuWriter", row: Sequence[Expr], group: Sequence[Expr], is_real: Expr
    ) -> Expr:
        block, part = group[0], 0
        if self.lanes > self.unit:
            block, part = code.unravel(block, (self.shapes[0][1], self.lanes // self.unit))
        offset = row[0] + (block * self.rows * self.lanes + part * self.unit)
        return code.load_if(is_real, self._transformed, offset, self.unit)

    def finish(self, code: "GpuWriter", total: Any, batch: Expr, row: Expr, column: Expr) -> None:
        offset = code.offset(self.shapes[1], (batch, column // self.lanes, row, 0))
        code.store(self._products, offset, total[0])

    def write(self, code: "GpuWriter", multiply: Callable[[], None]) -> None:
        self._transformed, self._products = (code.scratch(math.prod(s)) for s in self.shapes)
        self._transform_patches(code)
        multiply()
        self._transform_products(code)

    def _transform_patches(self, code: "GpuWriter") -> None:
        window, lanes, shape = self._window, self.lanes, self.shapes[0]
        for index in code.each(window.input_blocks * self.rows):
            block, patch = code.unravel(index, shape[1:3])
            image, *corner = code.unravel(patch, self._grid)
            ys, xs = (
                [code.bind(axis.source(at * each.results, point)) for point in range(each.points)]
                for axis, each, at in zip(self._axes, self._transforms, corner, strict=True)
            )
            square = [
                [
                    load_pixel(
                        code, window, (image, y, x), block, lanes, is_on_image(code, window, y, x)
                    )
                    for x in xs
                ]
                for y in ys
            ]
            transformed = self._both_ways(code, Transform.of_data, square)
            for point, value in enumerate(chain(*transformed)):
                code.store(self._transformed, code.offset(shape, (point, block, patch, 0)), value)

    def _transform_products(self, code: "GpuWriter") -> None:
        window, shape, (rows, columns) = self._window, self.shapes[1], self._transforms
        for index in code.each(window.output_blocks * self.rows):
            block, patch = code.unravel(index, shape[1:3])
            image, down, across = code.unravel(patch, self._grid)
            offsets = (code.offset(shape, (n, block, patch, 0)) for n in range(self.batches))
            loaded = (code.named(code.load(self._products, at, self.lanes)) for at in offsets)
            square = [[next(loaded) for _ in range(columns.points)] for _ in range(rows.points)]
            for row, values in enumerate(self._both_ways(code, Transform.of_products, square)):
                for column, value in enumerate(values):
                    y, x = down * rows.results + row, across * columns.results + column
                    inside = code.all(
                        code.below(y, window.rows.results, self._grid[1] * rows.results),
                        code.below(x, window.columns.results, self._grid[2] * columns.results),
                    )
                    for _ in code.when(inside):
                        code.finish(code.variable(value), place_in_image(image, block, y, x))

    def _both_ways(
        self, code: "GpuWriter", apply: Callable[..., list[Expr]], square: Sequence[Sequence[Expr]]
    ) -> Sequence[Sequence[Expr]]:
        number = partial(code.number, lanes=self.lanes)
        for transform in self._transforms:
            columns = zip(*square, strict=True)
            square = [list(map(code.named, apply(transform, each, number))) for each in columns]
        return square
