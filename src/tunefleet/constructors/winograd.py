"""Convolution by Winograd's method, which takes up to four times fewer multiplications.

The image is cut into overlapping patches, which are transformed. Each point of a patch then has its
own matrix product with the transformed weights, and the products are transformed back.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tunefleet.constructors import tiling
from tunefleet.constructors.base import LoopConstructor
from tunefleet.constructors.blocking import Blocking, Visit
from tunefleet.constructors.transforms import Transform, point_counts
from tunefleet.constructors.window import Axis, Window, is_conv
from tunefleet.graph.tasks import Task
from tunefleet.hardware import Target
from tunefleet.kernels import Knobs, Packing
from tunefleet.tensors import ceil_div

if TYPE_CHECKING:
    from tunefleet.constructors.writer import KernelWriter

_CYCLES_TO_TRANSFORM = 6  # one vector at one point
_MOST_SCRATCH = 16 << 20  # values
_VALUES_PER_LINE = 16


class WinogradConv(LoopConstructor):
    """Knobs: the points of a patch in `height` and `width`; the register tile's `patches` and
    `vectors`; how many such tiles in a `chunk` meet the weights together; whether the threads
    `share` all patches and divide the output channels; and whether to fetch weights `ahead`.
    """

    name = "winograd"

    @classmethod
    def applies(cls, task: Task) -> bool:
        if not is_conv(task):
            return False
        window = Window.of(task)
        axes = window.rows, window.columns
        return (
            window.groups == 1
            and window.input_block == window.lanes
            and any(axis.taps > 1 for axis in axes)
            and all(axis.stride == axis.dilation == 1 and point_counts(axis.taps) for axis in axes)
        )

    def __init__(self, task: Task, target: Target) -> None:
        super().__init__(task, target)
        self._window = Window.of(task)

    def choices(self) -> dict[str, Sequence[int]]:
        window, registers = self._window, self.target.registers
        return {
            "height": point_counts(window.rows.taps),
            "width": point_counts(window.columns.taps),
            "patches": [count for count in (2, 3, 4, 5, 6, 7, 8, 9, 12, 14) if count < registers],
            "vectors": [count for count in (1, 2, 3, 4, 6) if count <= window.output_blocks],
            "chunk": [1, 2, 4, 8, 16],
            "share": [0, 1],
            "ahead": [0, 1, 2],
        }

    def estimate(self, knobs: Knobs) -> float:
        window, target = self._window, self.target
        if knobs["patches"] * knobs["vectors"] >= target.registers:
            return math.inf
        shape = _Shape(window, knobs)
        transformed = shape.patches * shape.points * window.group_inputs
        repeats_another = knobs["chunk"] >= 2 * shape.tile_count or knobs["patches"] > max(
            2, shape.tiles[0].width
        )
        if repeats_another or (knobs["share"] and transformed > _MOST_SCRATCH):
            return math.inf
        cycles = tiling.product_cycles(shape.tiles, shape.panels, target)
        cycles *= shape.points * (window.group_inputs + 4)
        blocks = window.input_blocks + window.output_blocks
        cycles += _CYCLES_TO_TRANSFORM * shape.patches * shape.points * blocks
        inputs = transformed if knobs["share"] else window.input_size
        weights = shape.points * window.group_inputs * window.outputs
        blocking = Blocking(shape.panel_count, shape.chunks, shape.points)
        cycles = blocking.cycles(cycles, inputs, weights, knobs["ahead"], target)
        held = shape.chunk_patches * shape.points * (window.group_inputs + shape.panel_width)
        crowding = 1 + 0.2 * held * 4 / target.profile.l2_bytes
        items = blocking if knobs["share"] else Blocking(1, shape.chunks)
        return cycles * crowding * items.imbalance(target)

    def packing(self, knobs: Knobs) -> Packing:
        """[panel, point, input channel, output channel]"""
        shape, inputs = _Shape(self._window, knobs), self._window.group_inputs
        return Packing(
            (shape.panel_count * shape.panel_width, inputs, knobs["height"], knobs["width"]),
            (shape.panel_count, shape.panel_width, inputs, shape.points),
            (0, 3, 2, 1),
            (shape.rows.of_weights, shape.columns.of_weights),
        )

    def write(self, knobs: Knobs, code: "KernelWriter") -> None:
        window, shape = self._window, _Shape(self._window, knobs)
        stages = _Stages(window, shape, knobs, code)
        if knobs["share"]:
            patches = code.scratch(shape.patches * stages.patch_stride)
            for item in code.parallel(shape.patches * window.input_blocks):
                block, patch = code.unravel(item, (window.input_blocks, shape.patches))
                stages.transform(patches, 0, patch, block, code.scratch(stages.square_size))
            for item in code.parallel(shape.chunks * shape.panel_count):
                chunk, panel = code.unravel(item, (shape.chunks, shape.panel_count))
                stages.finish_panel(patches, 0, chunk, panel)
            return
        for chunk in code.parallel(shape.chunks):
            patches = code.scratch(shape.chunk_patches * stages.patch_stride)
            square = code.scratch(stages.square_size)
            first, stop = stages.patch_range(chunk)
            for block in code.loop(0, window.input_blocks):
                for patch in code.loop(first, stop):
                    stages.transform(patches, first, patch, block, square)
            for panel in code.loop(0, shape.panel_count):
                stages.finish_panel(patches, first, chunk, panel)


class _Shape:
    """Patches make register tiles, and those make chunks. Output channels make panels."""

    def __init__(self, window: Window, knobs: Knobs) -> None:
        self.rows = Transform(window.rows.taps, knobs["height"])
        self.columns = Transform(window.columns.taps, knobs["width"])
        self.points = knobs["height"] * knobs["width"]
        self.grid = (
            window.batch,
            ceil_div(window.rows.results, self.rows.results),
            ceil_div(window.columns.results, self.columns.results),
        )
        self.patches = math.prod(self.grid)
        self.tiles = tiling.even_tiles(self.patches, knobs["patches"])
        self.tile_count = tiling.tile_count(self.tiles)
        self.chunks = ceil_div(self.tile_count, knobs["chunk"])
        self.chunk_tiles = ceil_div(self.tile_count, self.chunks)
        self.chunk_patches = self.chunk_tiles * self.tiles[0].width
        self.panels = tiling.full_tiles(window.output_blocks, knobs["vectors"])
        self.panel_count = tiling.tile_count(self.panels)
        self.panel_width = knobs["vectors"] * window.lanes


class _Stages:
    """Transformed patches and their products both lie as [patch, point, channel]."""

    def __init__(self, window: Window, shape: _Shape, knobs: Knobs, code: "KernelWriter") -> None:
        self._window, self._shape, self._code = window, shape, code
        self._ahead, self._shares = knobs["ahead"], bool(knobs["share"])
        self._number = partial(code.number, lanes=window.lanes)
        self._channels = window.input_blocks * window.lanes
        self.square_size = shape.points * window.lanes
        self.patch_stride = _odd_lines(shape.points * self._channels)
        self._product_stride = _odd_lines(shape.points * shape.panel_width)

    def patch_range(self, chunk: Any) -> list[Any]:
        return [self._first_patch(tile) for tile in self._tile_range(chunk)]

    def _first_patch(self, tile: Any) -> Any:
        narrow, wider = divmod(self._shape.patches, self._shape.tile_count)
        return self._code.share(tile * narrow + self._code.min(tile, wider))

    def _tile_range(self, chunk: Any) -> list[Any]:
        return [(chunk + end) * self._shape.tile_count // self._shape.chunks for end in (0, 1)]

    def transform(self, patches: Any, first: Any, patch: Any, block: Any, square: Any) -> None:
        """Along the rows into `square`, and then along its columns."""
        window, shape, code, lanes = self._window, self._shape, self._code, self._window.lanes
        image, top, left = self._corner(patch)
        width = shape.columns.points
        columns = [
            self._source(window.columns, shape.columns, left, point, point)
            for point in range(width)
        ]
        for point in code.loop(0, shape.rows.points):
            row, row_mask = self._source(window.rows, shape.rows, top, point, None)
            start = code.offset(window.input_shape, (image, block, row, 0, 0))
            values = [
                self._masked(code.load(code.data, start + column * lanes, lanes), mask)
                for column, mask in columns
            ]
            for column, value in enumerate(shape.columns.of_data(values, self._number)):
                code.store(square, (point * width + column) * lanes, self._masked(value, row_mask))
        start = code.share((patch - first) * self.patch_stride + block * lanes)
        for column in code.loop(0, width):
            points = [row * width + column for row in range(shape.rows.points)]
            values = [code.named(code.load(square, point * lanes, lanes)) for point in points]
            for point, value in zip(points, shape.rows.of_data(values, self._number), strict=True):
                code.store(patches, start + point * self._channels, value)

    def _corner(self, patch: Any) -> tuple[Any, Any, Any]:
        image, row, column = self._code.unravel(patch, self._shape.grid)
        return image, row * self._shape.rows.results, column * self._shape.columns.results

    def _source(
        self, axis: Axis, transform: Transform, corner: Any, point: Any, known: int | None
    ) -> tuple[Any, Any]:
        """The nearest place in the image, and if it may be padding, a factor for its value."""
        code, last_corner = self._code, (axis.results - 1) // transform.results * transform.results
        lowest, highest = (0, transform.points - 1) if known is None else (known, known)
        place = axis.source(corner, point)
        if axis.source(0, lowest) >= 0 and axis.source(last_corner, highest) < axis.size:
            return place, None
        nearest = code.share(code.max(0, code.min(place, axis.size - 1)))
        return nearest, code.one_if(nearest == place)

    def _masked(self, value: Any, mask: Any) -> Any:
        code = self._code
        return code.named(value if mask is None else value * code.spread(mask, self._window.lanes))

    def finish_panel(self, patches: Any, first_held: Any, chunk: Any, panel: Any) -> None:
        shape, code = self._shape, self._code
        products = code.scratch(shape.chunk_patches * self._product_stride)
        square = code.scratch(self.square_size)
        first, stop = self.patch_range(chunk)
        first_tile, stop_tile = map(code.share, self._tile_range(chunk))
        for blocks, _ in code.dispatch(panel, shape.panels):
            for point in code.loop(0, shape.points):
                for tile in code.loop(first_tile, stop_tile):
                    if self._ahead > 1:
                        for patch in code.loop(
                            self._first_patch(tile), self._first_patch(tile + 1)
                        ):
                            self._prefetch(patch, stop - first, panel, blocks.width, point)
                    for run, patch in code.dispatch(tile, shape.tiles):
                        source = (patch - first_held) * self.patch_stride + point * self._channels
                        turn, sharers = tile - first_tile, shape.tile_count // shape.chunks
                        visit = Visit(code, shape.points, tile, panel, point, turn, sharers)
                        sums = self._multiply(visit, patches, source, (run.width, blocks.width))
                        start = (patch - first) * self._product_stride + point * shape.panel_width
                        self._keep(products, code.share(start), sums)
        vectors = shape.panel_width // self._window.lanes
        for block in code.loop(0, code.min(vectors, self._window.output_blocks - panel * vectors)):
            for patch in code.loop(first, stop):
                start = (patch - first) * self._product_stride + block * self._window.lanes
                self._restore(products, code.share(start), patch, panel * vectors + block, square)

    def _prefetch(self, patch: Any, chunk_size: Any, panel: Any, blocks: int, point: Any) -> None:
        """One pixel at each point: first of the next chunk's input, last of this one's output."""
        window, shape, code = self._window, self._shape, self._code
        results = (shape.rows.results, shape.columns.results)
        for _ in code.when(not self._shares and point < math.prod(results)):
            (image, top, left), (row, column) = (
                self._corner(patch + chunk_size),
                code.unravel(point, results),
            )
            row = window.rows.source(top + row, window.rows.taps - 1)
            column = window.columns.source(left + column, window.columns.taps - 1)
            each = ceil_div(window.input_blocks, shape.panel_count)
            for block in code.loop(panel * each, (panel + 1) * each):
                code.prefetch(
                    code.data, code.offset(window.input_shape, (image, block, row, column, 0))
                )
        pixel = point - (shape.points - math.prod(results))
        for _ in code.when(pixel >= 0):
            (image, top, left), (row, column) = self._corner(patch), code.unravel(pixel, results)
            for block in range(blocks):
                first_block = panel * (shape.panel_width // window.lanes)
                code.prefetch_finish(
                    _place(image, first_block + block, top + row, left + column), 1
                )

    def _multiply(
        self, visit: Visit, patches: Any, source: Any, size: tuple[int, int]
    ) -> list[list[Any]]:
        code, width, terms = self._code, self._shape.panel_width, self._window.group_inputs
        sums = [[code.sum(self._window.lanes) for _ in range(size[1])] for _ in range(size[0])]
        matrix = visit.panel * visit.slices + visit.slice
        source, weights = code.share(source), code.share(matrix * (terms * width))
        for term in code.loop(0, terms):
            if self._ahead:
                visit.prefetch(weights, terms, width, term)
            places = [source + term + patch * self.patch_stride for patch in range(size[0])]
            scalars = [code.load(patches, place, 1) for place in places]
            code.add_outer_product(sums, scalars, weights + term * width)
        return sums

    def _keep(self, products: Any, start: Any, sums: list[list[Any]]) -> None:
        for patch, row in enumerate(sums):
            for block, total in enumerate(row):
                distance = patch * self._product_stride + block * self._window.lanes
                self._code.store(products, start + distance, total[0])

    def _restore(self, products: Any, start: Any, patch: Any, block: Any, square: Any) -> None:
        window, shape, code, lanes = self._window, self._shape, self._code, self._window.lanes
        image, top, left = self._corner(patch)
        width = shape.columns.points
        for column in code.loop(0, width):
            points = [row * width + column for row in range(shape.rows.points)]
            values = [
                code.named(code.load(products, start + point * shape.panel_width, lanes))
                for point in points
            ]
            for row, value in enumerate(shape.rows.of_products(values, self._number)):
                code.store(square, points[row] * lanes, value)
        always_inside = window.columns.results % shape.columns.results or shape.columns.results
        for row in code.loop(0, code.min(shape.rows.results, window.rows.results - top)):
            values = [
                code.named(code.load(square, (row * width + column) * lanes, lanes))
                for column in range(width)
            ]
            for column, value in enumerate(shape.columns.of_products(values, self._number)):
                for _ in code.when(
                    column < always_inside or left + column < window.columns.results
                ):
                    code.finish(
                        code.variable(value), _place(image, block, top + row, left + column)
                    )


def _place(*indices: Any) -> list[tuple[Any, int]]:
    return [(index, 1) for index in (*indices, 0)]


def _odd_lines(size: int) -> int:
    """Rows so far apart do not compete for the same sets of a cache."""
    return (ceil_div(size, _VALUES_PER_LINE) | 1) * _VALUES_PER_LINE
