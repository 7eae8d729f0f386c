"""Random streams for VTA, with what NumPy makes of them."""

import itertools

import numpy as np

from tunefleet.compiler.schedules.vta.tokens import OrderedStream, Unit
from tunefleet.runtime.formats.vta import Buffer, Loop, Operation, transfer

SPAN = 64  # the elements of each buffer that are used, and twice that of memory
_OPERATIONS = {
    Operation.MIN: np.minimum,
    Operation.MAX: np.maximum,
    Operation.ADD: np.add,
    Operation.SHR: lambda x, by: x >> by if by >= 0 else x << -by,
}


def random_stream(shape, chance):
    """The instructions, the memory that they start with, and the bytes that they store."""
    random, block, stream = (
        np.random.default_rng(chance.getrandbits(32)),
        shape.block,
        OrderedStream(),
    )
    far = {
        Buffer.INP: random.integers(-128, 128, (2 * SPAN, block), np.int8),
        Buffer.WGT: random.integers(-128, 128, (2 * SPAN, block, block), np.int8),
        Buffer.ACC: random.integers(-(2**31), 2**31, (2 * SPAN, block), np.int32),
    }
    near, stored = {buffer: each[:SPAN].astype(np.int32) for buffer, each in far.items()}, []
    uops = [(at, chance.randrange(16), chance.randrange(16)) for at in range(16)]
    stream.append(Unit.COMPUTE, transfer(Buffer.UOP, 0, 0, len(uops)))

    def add(buffer, instruction):
        stream.append(Unit.COMPUTE if buffer == Buffer.ACC else Unit.LOAD, instruction, [buffer])

    def load():
        buffer, pick = chance.choice([*far]), chance.randint
        rows, columns, stride, first, address = (
            pick(1, 4),
            pick(1, 4),
            pick(4, 9),
            pick(0, 9),
            pick(0, 50),
        )
        margins = [pick(0, 1) * (buffer != Buffer.WGT) for _ in range(4)]
        values = far[buffer][address + stride * np.arange(rows)[:, None] + np.arange(columns)]
        values = np.pad(values, [margins[:2], margins[2:], *[(0, 0)] * (values.ndim - 2)])
        values = values.reshape(-1, *values.shape[2:])
        near[buffer][first : first + len(values)] = values
        add(buffer, transfer(buffer, first, address, columns, rows, stride, margins))

    def compute():
        own, sums = (
            range(first := chance.randrange(12), first + chance.randint(3, 4)),
            near[Buffer.ACC],
        )
        outer, inner = (
            Loop(chance.randint(1, 3), by, *random.integers(0, 9, 2).tolist()) for by in (16, 4)
        )
        operation = chance.choice([None, None, *Operation, "reset"])
        immediate = (
            chance.randint(-16, 15)
            if operation == Operation.SHR
            else chance.choice([None, -300, 77])
        )
        for *turns, at in itertools.product(range(outer.turns), range(inner.turns), own):
            to, source, weights = uops[at] + np.dot(turns, [outer[1:], inner[1:]])
            if operation is None:
                sums[to] += near[Buffer.WGT][weights] @ near[Buffer.INP][source]
            elif operation == "reset":
                sums[to] = 0
            else:
                sums[to] = _OPERATIONS[operation](
                    sums[to], sums[source] if immediate is None else immediate
                )
        if isinstance(operation, Operation):
            instruction = shape.alu(own, inner, operation, immediate, outer)
        else:
            instruction = shape.gemm(own, inner, outer, resets=bool(operation))
        stream.append(Unit.COMPUTE, instruction, far)

    def store():
        add(Buffer.ACC, shape.alu(range(1), Loop(SPAN, 1), Operation.ADD, 0))  # which fills OUT
        stream.append(Unit.STORE, transfer(Buffer.OUT, 0, SPAN * len(stored), SPAN), [Buffer.ACC])
        stored.append(near[Buffer.ACC].astype(np.int8))

    for buffer in far:
        add(buffer, transfer(buffer, 0, 0, SPAN))
    for step in (*chance.choices([load, compute, compute, store], k=30), store):
        step()
    memory = {buffer: each.tobytes() for buffer, each in far.items()}
    memory[Buffer.UOP] = np.array([shape.micro_op(*each) for each in uops], "<u4").tobytes()
    memory[Buffer.OUT] = bytes(len(stored) * SPAN * block)
    return stream.finish(), memory, np.ravel(stored)
