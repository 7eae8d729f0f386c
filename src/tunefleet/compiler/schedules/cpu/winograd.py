"""Convolution by Winograd's method, which takes up to four times fewer multiplications.

The image is cut into overlapping patches, which are transformed. Each point of a patch then has its
own matrix product with the transformed weights, and the products are transformed back. Bytes are
transformed into int16, and give exactly the direct convolution's sums.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tunefleet.compiler.graph.ir import HALF_TERMS, WEIGHT_BITS
from tunefleet.compiler.schedules import tiling
from tunefleet.compiler.schedules.base import LoopTemplate
from tunefleet.compiler.schedules.cpu.blocking import Blocking
from tunefleet.compiler.schedules.cpu.dots import HALVES, Dot, dot_for, for_shorts
from tunefleet.compiler.schedules.cpu.patches import HALF_ERROR_GROWTH, PatchLayout, PatchWriter
from tunefleet.compiler.schedules.window import Window, is_conv
from tunefleet.compiler.schedules.winograd_matrices import point_counts
from tunefleet.compiler.tasks.recipes import Knobs, Packing
from tunefleet.compiler.tasks.task import Task
from tunefleet.core.hardware import Target
from tunefleet.core.sizes.symbolic import upper_bound
from tunefleet.core.tensors import ceil_div

if TYPE_CHECKING:
    from tunefleet.compiler.schedules.writer import KernelWriter

_CYCLES_TO_TRANSFORM = 6  # one vector at one point
_LEAST_SPAN, _MOST_HALF_POINTS = 16, 4  # in float16. A larger patch would be far less exact.
_MOST_SCRATCH = 16 << 20  # values


class WinogradConv(LoopTemplate["KernelWriter"]):
    """The template for ungrouped convolutions with small filters and stride 1. Its knobs are:

    height, width    the size of an input patch, in points
    patches          the height of the register tile, in patches
    vectors          its width, in vectors of output channels
    chunk            how many tiles are multiplied by the same weights in a row
    share            whether threads share the transformed patches, and divide the output channels
    ahead            what to prefetch: 0 nothing, 1 the weights, 2 the input and output too
    """

    name = "winograd"

    @classmethod
    def applies(cls, task: Task) -> bool:
        if not is_conv(task):
            return False
        node = task.graph.nodes[0]
        if node[WEIGHT_BITS] == 16 and (node[HALF_TERMS] or 0) < _LEAST_SPAN * HALF_ERROR_GROWTH:
            return False
        return Window.of(task).suits_winograd

    @classmethod
    def suits(cls, task: Task, target: Target) -> bool:
        return _dot_for_points(task, target) is not None

    def __init__(self, task: Task, target: Target) -> None:
        super().__init__(task, target)
        self._window, self._typical = Window.of(task), Window.of(task.typical)
        self._dtype = {8: "int16", 16: "float16"}.get(task.graph.nodes[0][WEIGHT_BITS], "float32")
        dot, self._in_integers = _dot_for_points(task, target), self._dtype == "int16"
        assert dot
        self._dot = dot

    def choices(self) -> dict[str, Sequence[int]]:
        window, registers = self._window, self.target.registers
        most = _MOST_HALF_POINTS if self._dtype == "float16" else math.inf
        return {
            "height": [count for count in point_counts(window.rows.taps) if count <= most],
            "width": [count for count in point_counts(window.columns.taps) if count <= most],
            "patches": [count for count in (2, 3, 4, 5, 6, 7, 8, 9, 12, 14) if count < registers],
            "vectors": [count for count in (1, 2, 3, 4, 6) if count <= window.output_blocks],
            "chunk": [1, 2, 4, 8, 16],
            "share": [0, 1],
            "ahead": [0, 1, 2],
        }

    def estimate(self, knobs: Knobs) -> float:
        window, target = self._typical, self.target
        if knobs["patches"] * ceil_div(knobs["vectors"], self._dot.width) >= target.registers:
            return math.inf
        shape = PatchLayout(window, knobs, self._in_integers)
        if self._in_integers and not _is_exact(shape, window):
            return math.inf
        transformed = shape.patches * shape.points * window.group_inputs
        widest = max(2, shape.tiles[0].width)
        repeats_another = knobs["chunk"] >= 2 * shape.tile_count or knobs["patches"] > widest
        most = transformed * upper_bound(self._window.input_size) // window.input_size
        if repeats_another or (knobs["share"] and most > _MOST_SCRATCH):
            return math.inf
        cycles = tiling.product_cycles(shape.tiles, shape.panels, target, self._dot)
        cycles *= shape.points * (window.group_inputs + 4)
        blocks = window.input_blocks + window.output_blocks
        cycles += _CYCLES_TO_TRANSFORM * shape.patches * shape.points * blocks
        inputs = transformed if knobs["share"] else window.input_size
        weights = shape.points * window.group_inputs * window.outputs
        if self._dtype != "float32":  # in words of 32 bits
            inputs, weights = inputs // 2, weights // 2
        blocking = Blocking(shape.panel_count, shape.chunks, shape.points)
        cycles = blocking.cycles(cycles, inputs, weights, knobs["ahead"], target)
        held = shape.chunk_patches * shape.points * (window.group_inputs + shape.panel_width)
        crowding = 1 + 0.2 * held * 4 / target.profile.l2_bytes
        items = shape.chunks * shape.panel_count if knobs["share"] else shape.chunks
        return cycles * crowding * tiling.imbalance(items, target)

    def packing(self, knobs: Knobs) -> Packing:
        """Transforms the weights, and packs them as [panel, point, input channel, output].

        Where an instruction takes several input channels at once, those come last.
        """
        shape, dot = PatchLayout(self._typical, knobs, self._in_integers), self._dot
        inputs = ceil_div(self._window.group_inputs, dot.terms) * dot.terms
        return Packing(
            (shape.panel_count * shape.panel_width, inputs, knobs["height"], knobs["width"]),
            (shape.panel_count, shape.panel_width, inputs // dot.packed, dot.packed, shape.points),
            (0, 4, 2, 1, 3),
            (shape.rows.of_weights, shape.columns.of_weights),
            "int16" if self._in_integers else None,
        )

    def write(self, knobs: Knobs, code: "KernelWriter") -> None:
        PatchWriter(self._window, knobs, code, self._dot, self._dtype).write()


def _dot_for_points(task: Task, target: Target) -> Dot | None:
    dot, bits = dot_for(task, target), task.graph.nodes[0][WEIGHT_BITS]
    if bits == 16:
        return dot if dot.name == HALVES.name else None
    return for_shorts(dot) if bits else dot


def _is_exact(shape: PatchLayout, window: Window) -> bool:
    """Whether no bytes can make the transformed weights pass int16, or the results be lost.

    The sums may wrap round. Dividing them by the scale's power of two loses as many top bits.
    """
    growth = math.prod(
        max(sum(map(abs, row)) for row in x.of_weights) for x in (shape.rows, shape.columns)
    )
    lost = shape.scale & -shape.scale
    return 128 * growth < 2**15 and 255 * 128 * window.terms * lost < 2**31
