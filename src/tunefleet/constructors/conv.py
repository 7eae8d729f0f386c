"""Direct convolution: a register tile of pixels in a row by blocks of output channels."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tunefleet.constructors import tiling
from tunefleet.constructors.base import LoopConstructor
from tunefleet.constructors.tiling import TileRun
from tunefleet.constructors.window import Axis, Window, is_conv
from tunefleet.graph.tasks import Task
from tunefleet.hardware import Target
from tunefleet.kernels import Knobs, Packing
from tunefleet.tensors import ceil_div

if TYPE_CHECKING:
    from tunefleet.constructors.writer import KernelWriter


class DirectConv(LoopConstructor):
    """Knobs: the tile's `pixels` and `vectors`, and how many tiles in a `chunk` meet the same
    weights before the next ones.
    """

    name = "conv"

    @classmethod
    def applies(cls, task: Task) -> bool:
        return is_conv(task) and not Window.of(task).is_depthwise

    def __init__(self, task: Task, target: Target) -> None:
        super().__init__(task, target)
        window = Window.of(task)
        if window.rows.is_pointwise and window.columns.is_pointwise:  # one long row tiles better
            pixels = window.rows.size * window.columns.size
            row, columns = Axis(1, 1, 1, 1, 1, 0), Axis(pixels, pixels, 1, 1, 1, 0)
            window = replace(window, rows=row, columns=columns)
        self._window = window
        self._group_blocks = window.output_blocks // window.groups
        self._tiles = {
            pixels: window.columns.tiles(pixels)
            for pixels in tiling.useful_widths(window.columns.results, target.registers - 2)
        }

    def choices(self) -> dict[str, Sequence[int]]:
        return {
            "pixels": list(self._tiles),
            "vectors": [count for count in (1, 2, 3, 4, 6) if count <= self._group_blocks],
            "chunk": [1, 4, 16, 64, 0],  # zero: all tiles
        }

    def estimate(self, knobs: Knobs) -> float:
        window, columns = self._window, self._tiles[knobs["pixels"]]
        tiles = window.batch * window.rows.results * tiling.tile_count(columns)
        straddles_groups = window.groups > 1 and self._group_blocks % knobs["vectors"]
        if knobs["chunk"] >= tiles or straddles_groups:
            return math.inf
        vectors = tiling.full_tiles(self._group_blocks, knobs["vectors"])
        tile_bytes = 4 * knobs["pixels"] * window.group_inputs * window.columns.stride
        terms = window.group_inputs * window.rows.taps * window.columns.taps
        traffic = tiling.traffic_penalty(
            knobs, tiles, tile_bytes, terms, window.outputs, self.target
        )
        return tiling.product_cycles(columns, vectors, self.target) * traffic

    def packing(self, knobs: Knobs) -> Packing:
        """[channel tile, column tap, input block, row tap, input channel, output channel]"""
        window = self._window
        width = knobs["vectors"] * window.lanes
        blocks = ceil_div(window.group_inputs, window.input_block)
        channel_tiles = ceil_div(self._group_blocks, knobs["vectors"])
        taps = (window.rows.taps, window.columns.taps)
        return Packing(
            (window.groups * channel_tiles * width, blocks * window.input_block, *taps),
            (window.groups * channel_tiles, width, blocks, window.input_block, *taps),
            (0, 5, 2, 4, 3, 1),
        )

    def write(self, knobs: Knobs, code: "KernelWriter") -> None:
        window, columns = self._window, self._tiles[knobs["pixels"]]
        vectors = tiling.full_tiles(window.output_blocks, knobs["vectors"])
        per_row = tiling.tile_count(columns)
        tiles = window.batch * window.rows.results * per_row
        for tile, channel_tile in code.parallel_pairs(
            tiles, tiling.tile_count(vectors), knobs["chunk"] or tiles
        ):
            image, row, in_row = code.unravel(tile, (window.batch, window.rows.results, per_row))
            for blocks, first_block in code.dispatch(channel_tile, vectors):
                for run, column in code.dispatch(in_row, columns):
                    sums = [[code.sum(window.lanes) for _ in range(blocks.width)]
                            for _ in range(run.width)]  # fmt: skip
                    self._reduce(code, knobs, sums, run, (image, channel_tile, row, column))
                    self._finish(code, sums, (image, first_block, row, column))

    def _reduce(
        self, code: "KernelWriter", knobs: Knobs, sums: list[list[Any]], run: TileRun, at: Any
    ) -> None:
        window, (image, channel_tile, row, column) = self._window, at
        block, lanes = window.input_block, window.lanes
        data_shape = (
            window.batch,
            window.input_blocks,
            window.rows.size,
            window.columns.size,
            block,
        )
        weights_shape = self.packing(knobs).shape
        tiles_per_group = ceil_div(self._group_blocks, knobs["vectors"])
        group_start = channel_tile // tiles_per_group * (window.group_inputs // block)
        first_block = group_start if window.groups > 1 else 0

        # Column taps are outermost: nearer in, LLVM would share their loads and spill the tile.
        for first_tap, last_tap, pixels in window.columns.tap_runs(run.start, run.width):
            for tap in code.loop(first_tap, last_tap):
                for channels in tiling.full_tiles(window.group_inputs, block):
                    for source in code.loop(channels.first, channels.first + channels.tiles):
                        for row_tap in window.rows.taps_inside(code, row):
                            corner = (
                                window.rows.source(row, row_tap),
                                window.columns.source(column, tap),
                            )
                            data = code.offset(
                                data_shape, (image, first_block + source, *corner, 0)
                            )
                            weights = code.offset(
                                weights_shape, (channel_tile, tap, source, row_tap, 0, 0)
                            )
                            for channel in code.loop(0, channels.width):
                                code.add_outer_product(
                                    [sums[pixel] for pixel in pixels],
                                    data + channel,
                                    [pixel * window.columns.stride * block for pixel in pixels],
                                    weights + channel * (knobs["vectors"] * lanes),
                                )

    def _finish(self, code: "KernelWriter", sums: list[list[Any]], at: Any) -> None:
        image, first_block, row, column = at
        first_pixel = row * self._window.columns.results + column
        for vector in range(len(sums[0])):
            for pixel, pixel_sums in enumerate(sums):
                place = [(image, 1), (first_block + vector, 1), (first_pixel + pixel, 2), (0, 1)]
                code.finish(pixel_sums[vector], place)
