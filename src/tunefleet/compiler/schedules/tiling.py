"""The arithmetic of register tiles."""

import itertools
import math
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import NamedTuple

from tunefleet.core.hardware import Target
from tunefleet.core.tensors import ceil_div

# Two pipes of multiply-adds, each four cycles deep, need this many independent sums.
_SUMS_IN_FLIGHT = 8
VALUES_PER_LINE = 16  # of a cache


class TileRun(NamedTuple):
    """Neighbouring tiles that one piece of code serves."""

    first: int
    tiles: int
    start: int  # where the first begins
    width: int


@lru_cache(maxsize=1024)
def even_tiles(
    extent: int, widest: int, shape_of: Callable[[int, int], Hashable] = lambda start, width: None
) -> list[TileRun]:
    """Widths differ by one at most, as a narrow last tile would leave the pipes idle."""
    count = ceil_div(extent, widest)
    narrow, wider = divmod(extent, count)
    tiles = [
        TileRun(index, 1, index * narrow + min(index, wider), narrow + (index < wider))
        for index in range(count)
    ]
    groups = itertools.groupby(tiles, lambda tile: (tile.width, shape_of(tile.start, tile.width)))
    runs = [list(group) for _, group in groups]
    return [run[0]._replace(tiles=len(run)) for run in runs]


def full_tiles(extent: int, width: int) -> list[TileRun]:
    """All of one width but the last, which suits packed weights."""
    count, rest = divmod(extent, width)
    runs = [TileRun(0, count, 0, width), TileRun(count, 1, count * width, rest)]
    return [run for run in runs if run.tiles and run.width]


def tile_count(runs: list[TileRun]) -> int:
    return runs[-1].first + runs[-1].tiles


def useful_widths(extent: int, most: int) -> list[int]:
    """One width for each distinct way in which `even_tiles` cuts the extent."""
    return sorted({ceil_div(extent, ceil_div(extent, width)) for width in range(1, most + 1)})


def product_cycles(rows: list[TileRun], vectors: list[TileRun], target: Target) -> float:
    """Cycles for one step of a reduction over all tiles of broadcast values times vectors."""
    total = 0.0
    for row, vector in itertools.product(rows, vectors):
        sums = row.width * vector.width
        if sums + min(row.width, vector.width) + 1 > target.registers:
            return math.inf
        loads = row.width + vector.width
        cycles = max(sums, loads, _SUMS_IN_FLIGHT) / 2 + row.width / 16 + vector.width / 6
        total += row.tiles * vector.tiles * cycles
    return total
