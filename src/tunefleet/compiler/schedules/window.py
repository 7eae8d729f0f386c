"""The geometry of a convolution, and how to skip its padding without copying the image."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tunefleet.compiler.graph.ir import BLOCKED_CONV
from tunefleet.compiler.ops.common import windows
from tunefleet.compiler.schedules.tiling import (
    TileRun,
    even_tiles,
    halved_widths,
    tile_count,
    varying_tiles,
)
from tunefleet.compiler.schedules.winograd_matrices import point_counts
from tunefleet.compiler.tasks.recipes import Packing
from tunefleet.compiler.tasks.task import Task
from tunefleet.core.sizes.symbolic import greatest, least, varies
from tunefleet.core.tensors import Shape, ceil_div

if TYPE_CHECKING:
    from tunefleet.compiler.schedules.writer import KernelWriter


@dataclass(frozen=True)
class Axis(windows.Axis):
    """A window along one spatial axis, and how it is cut into tiles."""

    @classmethod
    def pointwise(cls, size: int) -> "Axis":
        return cls(size, size, taps=1, stride=1, dilation=1, padding=0)

    def tap_runs(self, start: int, width: int) -> tuple[tuple[int, int, tuple[int, ...]], ...]:
        """Groups a tile's taps by the pixels for which they lie inside the image.

        Each entry is (first tap, stop, pixels). Code is written only for those pixels, so padding
        needs neither a test nor a padded copy.
        """
        if self.source(start, 0) >= 0 and self.source(start + width - 1, self.taps - 1) < self.size:
            return ((0, self.taps, tuple(range(width))),)  # as nearly all of a long axis's tiles do

        def inside(tap: int) -> tuple[int, ...]:
            return tuple(p for p in range(width) if 0 <= self.source(start + p, tap) < self.size)

        runs = [
            (pixels, list(taps)) for pixels, taps in itertools.groupby(range(self.taps), inside)
        ]
        return tuple((taps[0], taps[-1] + 1, pixels) for pixels, taps in runs if pixels)

    def tiles(self, widest: int) -> list[TileRun]:
        """Cuts the results into tiles. Those that touch the padding get runs of their own."""
        if self.is_pointwise and not varies(self.size):
            return even_tiles(self.results, widest)
        if not varies(self.size):
            return even_tiles(self.results, widest, self.tap_runs)
        # Where the size varies, each result that touches the padding is a tile of its own.
        head = least(self.results, ceil_div(self.padding, self.stride))
        inside = (self.size - 1 - self.source(0, self.taps - 1)) // self.stride + 1
        stop = greatest(head, least(inside, self.results))
        middle = varying_tiles(stop - head, halved_widths(widest), head, head)
        count = tile_count(middle) if middle else head
        borders = TileRun(0, head, 0, 1, True), TileRun(count, self.results - stop, stop, 1, True)
        return [run for run in (borders[0], *middle, borders[1]) if run.tiles != 0]

    def tile_taps(
        self, code: "KernelWriter", run: TileRun, result: Any, unrolls: bool = False
    ) -> Iterator[tuple[Any, Sequence[int]]]:
        """Loops over a tile's taps. Gives each with the pixels that it finds in the image."""
        if run.is_border:
            yield from ((tap, (0,)) for tap in self.taps_inside(code, result))
            return
        whole = ((0, self.taps, tuple(range(run.width))),)
        for first, stop, pixels in (
            whole if varies(self.size) else self.tap_runs(run.start, run.width)
        ):
            yield from ((tap, pixels) for tap in (range if unrolls else code.loop)(first, stop))

    def taps_inside(self, code: "KernelWriter", result: Any) -> Iterator[Any]:
        """A loop over the taps that lie inside the image for one result."""
        first, stop = 0, self.taps
        if self.padding:
            first = code.max(0, (self.dilation - 1 - self.source(result, 0)) // self.dilation)
        if self.overhangs:
            stop = code.min(stop, (self.size - 1 - self.source(result, 0)) // self.dilation + 1)
        return code.loop(first, stop)


@dataclass(frozen=True)
class Window:
    """The sizes of a task's blocked convolution.

    The input has `input_blocks` blocks of `input_block` channels. The output has `output_blocks`
    blocks of `lanes` channels, of which `outputs` in all are not padding.
    """

    batch: int
    input_blocks: int
    input_block: int
    output_blocks: int
    lanes: int
    outputs: int
    group_inputs: int
    groups: int
    rows: Axis
    columns: Axis

    @classmethod
    def of(cls, task: Task) -> "Window":
        graph, node = task.graph, task.graph.nodes[0]
        batch, input_blocks, *sizes, input_block = graph.shape(node.inputs[0])
        outputs, group_inputs, *taps = graph.shape(node.inputs[1])
        _, output_blocks, *results, lanes = graph.shape(node.output)
        settings = (node[name] for name in ("strides", "dilations", "pads"))
        rows, columns = (Axis(*axis) for axis in zip(sizes, results, taps, *settings, strict=False))
        return cls(
            batch, input_blocks, input_block, output_blocks, lanes,
            outputs, group_inputs, node["group"], rows, columns,
        )  # fmt: skip

    @property
    def input_shape(self) -> Shape:
        return self.batch, self.input_blocks, self.rows.size, self.columns.size, self.input_block

    @property
    def input_size(self) -> int:
        return math.prod(self.input_shape)

    @property
    def terms(self) -> int:
        return self.group_inputs * self.rows.taps * self.columns.taps

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.outputs > 1 and self.group_inputs == 1

    @property
    def suits_winograd(self) -> bool:
        """Whether it is ungrouped, reads whole blocks, and has a small filter with stride 1."""
        axes = self.rows, self.columns
        return (
            self.groups == 1
            and self.input_block == self.lanes
            and any(axis.taps > 1 for axis in axes)
            and all(axis.stride == axis.dilation == 1 and point_counts(axis.taps) for axis in axes)
        )

    @property
    def depthwise_packing(self) -> Packing:
        """Packs depthwise weights as [block, row tap, column tap, lane]."""
        blocks, taps = self.output_blocks, (self.rows.taps, self.columns.taps)
        return Packing((blocks * self.lanes, 1, *taps), (blocks, self.lanes, *taps), (0, 2, 3, 1))


def place_in_image(
    image: Any, block: Any, row: Any, column: Any, lane: Any = 0
) -> list[tuple[Any, int]]:
    return [(index, 1) for index in (image, block, row, column, lane)]


def is_depthwise(task: Task) -> bool:
    return is_conv(task) and Window.of(task).is_depthwise


def is_conv(task: Task) -> bool:
    return task.graph.nodes[0].op == BLOCKED_CONV
