"""The whole model as a program that times each of its kernels where it will run.

Its inputs and weights are zeros that the device makes. So it costs no packing and almost no
upload, and its answers mean nothing.
"""

import io
from collections.abc import Mapping

from tunefleet import toolchain
from tunefleet.assemble.memory import aligned
from tunefleet.assemble.planning import ARENA, plan_model, write_constant
from tunefleet.graph.tasks import Model
from tunefleet.kernels import Kernel, Packing
from tunefleet.tensors import Array, TensorType
from tunefleet.wire.plan import Placed
from tunefleet.wire.runner import Blob, Output, Program

_MADE_UP = ARENA + 1


def rehearsal(model: Model, kernels: Mapping[str, Kernel], threads: int) -> Program:
    real, made_up_size = io.BytesIO(), 0

    def store(array: Array, packing: Packing | None) -> Placed:
        nonlocal made_up_size
        if array.dtype.kind != "f":  # indices must be valid
            return write_constant(real, array, packing)
        kind = TensorType(packing.shape if packing else array.shape, array.dtype.name)
        placed = Placed(_MADE_UP, made_up_size, kind)
        made_up_size += aligned(kind.nbytes)
        return placed

    plan, arena_size = plan_model(model, kernels, store)
    return Program(
        Blob(toolchain.link_bytes([kernel.object_code for kernel in kernels.values()])),
        [Blob(real.getvalue())],
        [Output(size, discarded=True) for size in (arena_size, made_up_size)],
        threads,
        plan,
        [kernel.symbol for kernel in kernels.values()],
        by_kernel=True,
    )
