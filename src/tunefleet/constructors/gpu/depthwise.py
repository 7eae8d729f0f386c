"""A depthwise convolution: each thread takes one vector of channels of a few pixels in a row."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tunefleet.constructors.base import LoopConstructor
from tunefleet.constructors.gpu.fallback import block_sizes
from tunefleet.constructors.window import Window, is_depthwise, place_in_image
from tunefleet.graph.tasks import Task
from tunefleet.hardware import Target
from tunefleet.kernels import Knobs, Packing
from tunefleet.tensors import ceil_div

if TYPE_CHECKING:
    from tunefleet.constructors.gpu.writer import GpuWriter

_MOST_UNROLLED_TAPS = 7


class GpuDepthwise(LoopConstructor["GpuWriter"]):
    """Knobs: each thread's `pixels`, and the `threads` in a block."""

    name = "depthwise"

    @classmethod
    def applies(cls, task: Task) -> bool:
        return is_depthwise(task)

    def __init__(self, task: Task, target: Target) -> None:
        super().__init__(task, target)
        self._window = Window.of(task)

    def choices(self) -> dict[str, Sequence[int]]:
        pixels = [count for count in (1, 2, 4, 7) if count <= self._window.columns.results]
        return {"pixels": pixels, "threads": block_sizes(self.target)}

    def estimate(self, knobs: Knobs) -> float:
        misfit = abs(math.log2(knobs["pixels"] / 2)) + abs(math.log2(knobs["threads"] / 64))
        return self.task.flops * (1 + 0.05 * misfit)

    def packing(self, knobs: Knobs) -> Packing:
        return self._window.depthwise_packing

    def write(self, knobs: Knobs, code: "GpuWriter") -> None:
        window, pixels, threads = self._window, knobs["pixels"], knobs["threads"]
        rows, columns, lanes = window.rows, window.columns, window.lanes
        shape = window.batch, window.output_blocks, rows.results, ceil_div(columns.results, pixels)
        weights = (window.output_blocks, rows.taps, columns.taps, lanes)
        for block, number in code.launch(ceil_div(math.prod(shape), threads), threads):
            for _ in code.when((index := code.share(block * threads + number)) < math.prod(shape)):
                image, channels, y, run = code.unravel(index, shape)
                sums = [(run * pixels + pixel, code.sum(lanes)) for pixel in range(pixels)]
                for row_tap in rows.taps_inside(code, y):
                    is_short = columns.taps <= _MOST_UNROLLED_TAPS
                    for tap in range(columns.taps) if is_short else code.loop(0, columns.taps):
                        at = code.offset(weights, (channels, row_tap, tap, 0))
                        weight = code.named(code.load(code.weights, at, lanes))
                        for x, total in sums:
                            source = (rows.source(y, row_tap), code.share(columns.source(x, tap)))
                            for _ in code.when(code.all(source[1] >= 0, source[1] < columns.size)):
                                at = code.offset(window.input_shape, (image, channels, *source, 0))
                                code.add(total, code.load(code.data, at, lanes) * weight)
                for x, total in sums:
                    for _ in code.when(code.below(x, columns.results, shape[3] * pixels)):
                        code.finish(total, place_in_image(image, channels, y, x))
