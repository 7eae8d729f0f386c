"""Products in tiles: a block of threads takes one, and each thread keeps a part in registers."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from tunefleet.constructors.base import LoopConstructor
from tunefleet.constructors.gpu.products import product_of
from tunefleet.constructors.window import is_depthwise
from tunefleet.graph.tasks import Task
from tunefleet.hardware import Gpu, Target
from tunefleet.kernels import Knobs, Packing
from tunefleet.tensors import ceil_div

if TYPE_CHECKING:
    from tunefleet.constructors.gpu.writer import GpuWriter

Expr = Any

_MOST_THREADS = 256  # phones allow a kernel with many registers no more
_MOST_SUMS = 16  # vectors
_WARPS_TO_FILL_A_UNIT = 8
# Costs, as a multiple of one instruction of one thread.
_LOAD, _STORE, _LAUNCH = 12, 24, 400_000
_FINISHING_THREADS = 64


class Tile(NamedTuple):
    rows: int
    vectors: int
    down: int
    across: int
    depth: int
    slices: int

    @property
    def threads(self) -> int:
        return self.down * self.across

    @property
    def height(self) -> int:
        return self.rows * self.down


@dataclass(frozen=True)
class Thread:
    """Its place in the product. Its rows and columns are counted within its block's tile."""

    code: "GpuWriter"
    tile: Tile
    number: Expr
    batch: Expr
    panel: Expr
    top: Expr
    first_step: Expr
    rows: list[Expr]
    columns: list[Expr]
    sums: list[list[Any]]

    def add_products(self, lefts: Sequence[Any], term: int, rights: Sequence[Expr]) -> None:
        code, vectors = self.code, [self.code.named(each) for each in rights]
        for left, sums in zip(lefts, self.sums, strict=True):
            spread = code.named(code.spread(left[term], vectors[0].ty.dtype.lanes))
            for total, vector in zip(sums, vectors, strict=True):
                code.add(total, spread * vector)


class TiledProduct(LoopConstructor["GpuWriter"]):
    """Knobs: each thread's `rows` and `vectors`; the block's threads `down` and `across`; the
    groups of terms in one step (`depth`); and the `slices` of the sum, each for a block of its own.
    """

    @classmethod
    def applies(cls, task: Task) -> bool:
        return task.anchor is not None and not is_depthwise(task)

    def __init__(self, task: Task, target: Target) -> None:
        super().__init__(task, target)
        assert target.gpu
        self._gpu: Gpu = target.gpu
        self._product = product_of(task, target.lanes)
        self._vectors = ceil_div(self._product.columns, target.lanes)

    @abstractmethod
    def _deepest(self) -> int: ...

    @abstractmethod
    def _step_cost(self, tile: Tile) -> float:
        """Of one thread's memory traffic in one step; infinite if the GPU cannot do it."""

    @abstractmethod
    def _reduce(self, thread: Thread) -> None: ...

    def choices(self) -> dict[str, Sequence[int]]:
        product = self._product

        def reaching(extent: int, *counts: int) -> list[int]:
            return [count for count in counts if count < 2 * extent]

        depths = [n for n in range(1, self._deepest() + 1) if product.inner % n == 0]
        groups = product.outer * product.inner
        return {
            "rows": reaching(product.rows, 1, 2, 4, 7, 8),
            "vectors": reaching(self._vectors, 1, 2, 4),
            "down": reaching(product.rows, 1, 4, 8, 16, 32, 64),
            "across": reaching(self._vectors, 1, 2, 4, 8, 16, 32),
            "depth": depths[-3:],
            "slices": [n for n in (1, 2, 3, 4, 9, 16, 36) if n == 1 or groups % (4 * n) == 0],
        }

    def estimate(self, knobs: Knobs) -> float:
        tile, product, gpu = Tile(**knobs), self._product, self._gpu
        if (
            tile.threads > min(gpu.threads, gpu.block[0], _MOST_THREADS)
            or tile.rows * tile.vectors > _MOST_SUMS
            or product.outer * product.inner % (tile.depth * tile.slices)
            or not product.allows_panels(self._width(tile))
        ):
            return math.inf
        sums, blocks = tile.rows * tile.vectors, math.prod(self._grid(tile))
        arithmetic = tile.depth * product.unit * sums * (1 if gpu.is_processor else product.lanes)
        each = self._steps(tile) * (arithmetic + self._step_cost(tile)) + sums * _STORE
        on_a_unit = ceil_div(blocks, gpu.units) * tile.threads
        if not gpu.is_processor:
            in_warps = on_a_unit * ceil_div(tile.threads, gpu.warp) * gpu.warp / tile.threads
            on_a_unit = round(in_warps + _WARPS_TO_FILL_A_UNIT * gpu.warp)
        parts = tile.slices * product.batches * product.rows * self._vectors
        return each * on_a_unit + (tile.slices > 1) * (_LAUNCH + parts * 2 * _STORE / gpu.units)

    def packing(self, knobs: Knobs) -> Packing | None:
        return self._product.packing(self._width(Tile(**knobs)))

    def write(self, knobs: Knobs, code: "GpuWriter") -> None:
        tile, product, lanes = Tile(**knobs), self._product, self.target.lanes
        grid, width = self._grid(tile), self._width(tile)
        in_parts = (tile.slices, product.batches, product.rows, self._vectors * lanes)
        parts = code.scratch(math.prod(in_parts)) if tile.slices > 1 else None
        for block, number in code.launch(math.prod(grid), tile.threads):
            part, batch, panel, band = code.unravel(block, grid)
            if product.rows_are_neighbours:
                across, down = code.unravel(number, (tile.across, tile.down))
            else:
                down, across = code.unravel(number, (tile.down, tile.across))
            # Interleaved, so that neighbouring threads touch neighbouring memory.
            rows = [down + index * tile.down for index in range(tile.rows)]
            columns = [(across + index * tile.across) * lanes for index in range(tile.vectors)]
            sums = [[code.sum(lanes) for _ in columns] for _ in rows]
            top, first_step = band * tile.height, part * self._steps(tile)
            self._reduce(
                Thread(code, tile, number, batch, panel, top, first_step, rows, columns, sums)
            )
            for row, row_sums in zip((top + each for each in rows), sums, strict=True):
                for column, total in zip(
                    (panel * width + c for c in columns), row_sums, strict=True
                ):
                    inside = code.all(
                        code.below(row, product.rows, grid[3] * tile.height),
                        code.below(column, self._vectors * lanes, grid[2] * width),
                    )
                    for _ in code.when(inside):
                        if parts is None:
                            self._finish(code, total, batch, row, column)
                        else:
                            place = code.offset(in_parts, (part, batch, row, column))
                            code.store(parts, place, total[0])
        if parts is not None:
            self._add_up(code, parts, tile.slices)

    def _add_up(self, code: "GpuWriter", parts: Any, slices: int) -> None:
        lanes, shape = self.target.lanes, (self._product.batches, self._product.rows, self._vectors)
        count, threads = math.prod(shape), min(_FINISHING_THREADS, self._gpu.threads)
        for block, number in code.launch(ceil_div(count, threads), threads):
            for _ in code.when((index := code.share(block * threads + number)) < count):
                total = code.sum(lanes)
                for part in code.loop(0, slices):
                    code.add(total, code.load(parts, (part * count + index) * lanes, lanes))
                batch, row, vector = code.unravel(index, shape)
                self._finish(code, total, batch, row, vector * lanes)

    def _finish(self, code: "GpuWriter", total: Any, batch: Expr, row: Expr, column: Expr) -> None:
        product, lanes = self._product, self.target.lanes
        if product.columns % lanes == 0:
            code.finish(total, product.place(code, batch, row, column))
            return
        code.store(values := code.private(lanes), 0, total[0])
        for lane in code.loop(0, code.min(lanes, product.columns - column)):
            code.finish(code.variable(values[lane]), product.place(code, batch, row, column + lane))

    def _locate(self, thread: Thread, row: Expr) -> Sequence[Expr]:
        """Rows past the end repeat the last, and are never stored."""
        code, reach = thread.code, self._grid(thread.tile)[3] * thread.tile.height
        row = code.clamp(thread.top + row, self._product.rows, reach)
        return self._product.locate(code, thread.batch, row)

    def _outer_and_inner(self, thread: Thread, step: Expr) -> tuple[Expr, Expr]:
        depth, product = thread.tile.depth, self._product
        shape = (product.outer, product.inner // depth)
        outer, inner = thread.code.unravel(thread.first_step + step, shape)
        return outer, inner * depth

    def _load_right(self, thread: Thread, step: Expr, term: Expr, column: Expr) -> Expr:
        tile, product = thread.tile, self._product
        term = (thread.first_step + step) * tile.depth * product.unit + term
        width = self._width(tile)
        return product.load_right(thread.code, thread.batch, thread.panel, width, term, column)

    def _width(self, tile: Tile) -> int:
        return tile.vectors * tile.across * self.target.lanes

    def _steps(self, tile: Tile) -> int:
        return self._product.outer * self._product.inner // (tile.depth * tile.slices)

    def _grid(self, tile: Tile) -> tuple[int, int, int, int]:
        product = self._product
        panels = ceil_div(self._vectors, tile.vectors * tile.across)
        return tile.slices, product.batches, panels, ceil_div(product.rows, tile.height)


class DirectProduct(TiledProduct):
    """Reads through the caches, which suits GPUs that have no shared memory of their own."""

    name = "direct"

    def _deepest(self) -> int:
        return 2 if self._product.unit > 1 else 4

    def _step_cost(self, tile: Tile) -> float:
        loads = tile.depth * (tile.rows + self._product.unit * tile.vectors)
        # What a block's threads have in common comes from the cache.
        fresh = tile.depth * (
            tile.rows / tile.across + self._product.unit * tile.vectors / tile.down
        )
        return _LOAD + (loads * 2 if self._gpu.is_processor else loads * _LOAD / 2) + fresh * _LOAD

    def _reduce(self, thread: Thread) -> None:
        code, product = thread.code, self._product
        rows = [self._locate(thread, row) for row in thread.rows]
        for step in code.loop(0, self._steps(thread.tile)):
            outer, inner = self._outer_and_inner(thread, step)
            for group in range(thread.tile.depth):
                lefts = [code.private(product.unit) for _ in rows]
                for row, left in zip(rows, lefts, strict=True):
                    product.load_left(code, row, outer, inner + group, left)
                for term in range(product.unit):
                    at = group * product.unit + term
                    rights = [self._load_right(thread, step, at, each) for each in thread.columns]
                    thread.add_products(lefts, term, rights)
