"""The cache blocking of a product: the order in which tiles of the input meet the weights.

The tiles are cut into chunks, and the weights into panels. A panel's terms are cut into slices.
A chunk meets one slice after another, and meanwhile fetches the next.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tunefleet.compiler.recipes import Knobs
from tunefleet.core.hardware import Target
from tunefleet.core.tensors import ceil_div

if TYPE_CHECKING:
    from tunefleet.compiler.schedules.writer import KernelWriter, Place

Expr = Any

_CYCLES_FROM_MEMORY, _CYCLES_FROM_LAST_CACHE = 1.4, 0.45  # for one value, on one core
_USABLE_CACHE = 0.7
_FEWEST_TERMS = 96  # in a slice, to pay for storing and loading its sums


def chunk_counts(target: Target) -> list[int]:
    """Beyond one, each thread gets whole chunks."""
    return sorted({1, *(target.threads * count for count in (1, 2, 4, 12))})


def slice_counts(units: int, terms: int) -> list[int]:
    """A slice has whole units. Counts that are close together would differ too little."""
    counts = [1]
    for count in range(2, terms // _FEWEST_TERMS + 1):
        if units % count == 0 and count >= 2.5 * counts[-1]:
            counts.append(count)
    return counts


@dataclass(frozen=True)
class Blocking:
    panels: int
    chunks: int
    slices: int = 1

    def cycles(
        self, arithmetic: float, inputs: int, weights: int, ahead: int, target: Target
    ) -> float:
        """Of all threads together, for so many values. Fetching ahead overlaps waits with work."""
        room = _USABLE_CACHE * target.profile.l2_bytes / 4
        chunk, readers = inputs / self.chunks, min(self.chunks, target.threads)
        far = inputs * target.threads / readers
        if chunk + weights > room:
            far += weights * (self.chunks - readers)
        one_slice = weights / self.panels / self.slices
        crowding = (chunk + (1 + bool(ahead)) * one_slice) / room
        far += inputs * self.panels * min(1, max(0, crowding - 1))
        waits = _CYCLES_FROM_MEMORY if target.cold_weights else _CYCLES_FROM_LAST_CACHE
        waits = waits * weights * readers + _CYCLES_FROM_LAST_CACHE * far
        outgrown = math.log2(max(1, 4 * one_slice / target.profile.l1_bytes))
        arithmetic *= 1 + 0.1 * min(crowding, 2) + 0.03 * outgrown + 0.015 * ahead
        return max(arithmetic, waits) + (0.25 if ahead else 0.7) * min(arithmetic, waits)

    def imbalance(self, target: Target) -> float:
        """Where a thread takes a whole chunk and panel at a time."""
        items = self.chunks * self.panels
        return ceil_div(items, target.threads) * target.threads / items

    def steps(self, terms: int, target: Target) -> float:
        """How many terms' time a tile's reduction takes, with its starts and ends."""
        return (terms + 4 * self.slices) * (self.imbalance(target) if self.slices > 1 else 1)

    @classmethod
    def of(cls, knobs: Knobs, panels: int) -> "Blocking":
        return cls(panels, knobs["chunks"], knobs["slices"])

    def visits(self, code: "KernelWriter", tiles: int) -> Iterator["Visit"]:
        """A parallel loop. Without slices, threads can divide a chunk as finely as they like."""
        size = ceil_div(tiles, self.chunks)
        whole_chunks, rest = divmod(tiles, size)
        if self.slices > 1:
            for item in code.parallel(self.chunks * self.panels):
                chunk, panel = code.unravel(item, (self.chunks, self.panels))
                first, stop = (code.share((chunk + end) * tiles // self.chunks) for end in (0, 1))
                for part in code.loop(0, self.slices):
                    for tile in code.loop(first, stop):
                        sharers = tiles // self.chunks
                        yield Visit(code, self.slices, tile, panel, part, tile - first, sharers)
            return
        for item in code.parallel(tiles * self.panels):
            chunk, within = code.unravel(item, (ceil_div(tiles, size), size * self.panels))
            turn, panel = within % size, within // size
            if rest:
                turn = code.select(chunk == whole_chunks, within % rest, turn)
                panel = code.select(chunk == whole_chunks, within // rest, panel)
            tile, panel, turn = map(code.share, (chunk * size + turn, panel, turn))
            yield Visit(code, 1, tile, panel, 0, turn, size)


@dataclass(frozen=True)
class Visit:
    """A tile at one slice of one panel. Between slices, its sums wait in the output."""

    code: "KernelWriter"
    slices: int
    tile: Expr
    panel: Expr
    slice: Expr
    turn: Expr  # the tile's place in its chunk
    sharers: int  # the chunk's tiles

    def prefetch(self, weights: Expr, terms: int, width: int, term: Expr, count: int = 1) -> None:
        """This tile's share of the slice after the one at `weights`, a little for each term."""
        stride = ceil_div(width, self.sharers)
        start = weights + terms * width + (self.turn * terms + term) * stride
        self.code.prefetch(self.code.weights, start, stride * count)

    def resume(self, sums: Sequence[tuple[Any, "Place"]]) -> None:
        code = self.code
        for _ in code.when(self.slices > 1 and self.slice > 0):
            for total, place in sums:
                lanes = total[0].ty.dtype.lanes
                code.assign(total, code.load(code.result, code.result_offset(place), lanes))

    def leave(self, sums: Sequence[tuple[Any, "Place"]]) -> None:
        code = self.code
        for is_last in code.either(self.slice == self.slices - 1) if self.slices > 1 else [True]:
            for total, place in sums:
                if is_last:
                    code.finish(total, place)
                else:
                    code.store(code.result, code.result_offset(place), total[0])
