"""Products through shared memory. Each step's operands are fetched during the step before."""

import math
from typing import Any

from tunefleet.constructors.gpu.tiles import Thread, Tile, TiledProduct
from tunefleet.tensors import ceil_div

Expr = Any

_MOST_TERMS = 32  # in one step
_MOST_FETCHED = 12  # vectors that a thread holds for the next step
# Costs, as a multiple of one instruction of one thread.
_SHARED_LOAD, _FETCH, _BARRIERS = 3, 24, 48
_WITHOUT_SHARED_MEMORY = 3


class StagedProduct(TiledProduct):
    name = "staged"

    def _deepest(self) -> int:
        return min(_MOST_TERMS // self._product.unit, _MOST_TERMS // 2)

    def _sizes(self, tile: Tile) -> tuple[int, int]:
        """A spare row puts the groups of terms in different banks."""
        terms = tile.depth * self._product.unit
        return terms * (tile.height + 1), terms * self._width(tile)

    def _fetches(self, tile: Tile) -> tuple[int, int]:
        return tile.depth * tile.height, self._sizes(tile)[1] // self.target.lanes

    def _step_cost(self, tile: Tile) -> float:
        fetched = sum(ceil_div(count, tile.threads) for count in self._fetches(tile))
        if fetched > _MOST_FETCHED or 4 * sum(self._sizes(tile)) > self._gpu.shared_bytes:
            return math.inf
        loads = tile.depth * (tile.rows + self._product.unit * tile.vectors)
        cost = loads * _SHARED_LOAD + fetched * _FETCH + _BARRIERS
        return cost if self._gpu.has_shared_memory else cost * _WITHOUT_SHARED_MEMORY

    def _reduce(self, thread: Thread) -> None:
        code, tile, product, lanes = thread.code, thread.tile, self._product, self.target.lanes
        unit, width, steps = product.unit, self._width(tile), self._steps(tile)
        shared_left, shared_right = map(code.shared, self._sizes(tile))

        def shares(*shape: int) -> list[list[Expr]]:
            """Of a tile's elements. Threads that have none left repeat the last."""
            count, numbers = math.prod(shape), range(0, math.prod(shape), tile.threads)
            indices = (code.clamp(thread.number + n, count, n + tile.threads) for n in numbers)
            return [code.unravel(index, shape) for index in indices]

        def left_offset(group: Expr, row: Expr) -> Expr:
            return (group * (tile.height + 1) + row) * unit

        if product.rows_are_neighbours:
            groups_and_rows = shares(tile.depth, tile.height)
        else:
            groups_and_rows = [each[::-1] for each in shares(tile.height, tile.depth)]
        next_left = [
            (group, row, self._locate(thread, row), code.private(unit))
            for group, row in groups_and_rows
        ]
        next_right = [
            (term, vector * lanes, code.sum(lanes))
            for term, vector in shares(tile.depth * unit, width // lanes)
        ]

        def fetch(step: Expr) -> None:
            outer, inner = self._outer_and_inner(thread, step)
            for group, _, located, held in next_left:
                product.load_left(code, located, outer, inner + group, held)
            for term, column, held in next_right:
                code.assign(held, self._load_right(thread, step, term, column))

        fetch(0)
        for step in code.loop(0, steps):
            for group, row, _, held in next_left:
                code.store(shared_left, left_offset(group, row), code.load(held, 0, unit))
            for term, column, held in next_right:
                code.store(shared_right, term * width + column, held[0])
            code.barrier()
            for _ in code.when(step + 1 < steps):
                fetch(step + 1)
            for group in code.loop(0, tile.depth):
                lefts = [code.private(unit) for _ in thread.rows]
                for row, left in zip(thread.rows, lefts, strict=True):
                    code.store(left, 0, code.load(shared_left, left_offset(group, row), unit))
                for term in range(unit):
                    start = (group * unit + term) * width
                    rights = [code.load(shared_right, start + c, lanes) for c in thread.columns]
                    thread.add_products(lefts, term, rights)
            code.barrier()
