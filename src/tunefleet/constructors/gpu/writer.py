"""The vocabulary of `KernelWriter`, with launches, threads and their memories."""

from collections.abc import Iterator
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder

from tunefleet.constructors.writer import Expr, KernelWriter
from tunefleet.tensors import Shape


class GpuWriter(KernelWriter):
    """A vector is read or written only at a multiple of its lanes."""

    _INDEX_TYPE, _VARIABLE_SCOPE = "int32", "local"

    def launch(self, blocks: int, threads: int) -> Iterator[tuple[Expr, Expr]]:
        with (
            builder.launch_thread("blockIdx.x", blocks) as block,
            builder.launch_thread("threadIdx.x", threads) as thread,
        ):
            yield self.share(block + 0), self.share(thread + 0)

    def shared(self, size: int) -> Any:
        """Only at the top of a launch."""
        return builder.alloc_buffer((size,), "float32", scope="shared")

    def private(self, size: int) -> Any:
        return builder.alloc_buffer((size,), "float32", scope="local")

    def barrier(self) -> None:
        builder.evaluate(builder.tvm_storage_sync("shared"))

    def all(self, *conditions: Expr) -> Expr:
        uncertain = [each for each in conditions if each is not True]
        return tirx.all(*uncertain) if uncertain else True

    def below(self, index: Expr, limit: int, reach: int) -> Expr:
        """Whether an index that stays below `reach` is below the limit too."""
        return reach <= limit or index < limit

    def clamp(self, index: Expr, limit: int, reach: int) -> Expr:
        return self.share(index if reach <= limit else self.min(index, limit - 1))

    def unravel(self, index: Expr, shape: Shape) -> list[Expr]:
        """No index is negative, and this division is the cheaper one."""
        if isinstance(index, int):
            return super().unravel(index, shape)
        positions, rest = [], self.share(index)
        for size in reversed(shape[1:]):
            positions.append(self.share(tirx.truncmod(rest, size)) if size > 1 else 0)
            rest = self.share(tirx.truncdiv(rest, size))
        return [rest if shape[0] > 1 else 0, *reversed(positions)] if shape else []

    def _lanes_from(self, offset: Expr, lanes: int) -> Expr:
        """Spelled so that TVM can see the multiple."""
        return super()._lanes_from(offset // lanes * lanes if lanes > 1 else offset, lanes)
