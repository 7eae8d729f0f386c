"""Writes a library's facts and tables as assembly, laid out as in runtime/c/model_data.h."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from tunefleet.compiler.link.interface import signature
from tunefleet.compiler.link.program import ModelProgram
from tunefleet.core.binary import pack
from tunefleet.core.tensors import ALIGNMENT
from tunefleet.runtime.formats.gpu import BACKENDS
from tunefleet.runtime.formats.sizes import OPERATIONS, SizeTable, StateLayout
from tunefleet.runtime.model import MARKER, has_data_shapes

_MAX_RANK = 12


def data_source(
    description: Mapping[str, Any],
    symbols: Sequence[str],
    plan: bytes,
    region_sizes: tuple[int, int],
    program: ModelProgram,
    folder: Path,
) -> str:
    """`region_sizes` are the arena's and the weights'. The source includes files from `folder`."""
    table = msgspec.convert(description["sizes"], SizeTable)
    facts = [
        *(BACKENDS.index(description["backend"]), description["threads"], signature(description)),
        *(len(symbols), *region_sizes, len(plan)),
        *(len(table.inputs), len(table.outputs), len(table.states)),
        table.dimension_count,
        *(len(table.constants), len(table.steps), len(table.rules), len(table.symbols)),
        *(len(program.limits), len(program.stretches) - 1, has_data_shapes(description)),
    ]
    states = ([*_layout(s.before), *_layout(s.after), *_padded(s.fresh)] for s in table.states)
    contents = {
        "facts": _numbers([facts]),
        "plan": plan,
        "edges": _numbers(map(_edge, (*table.inputs, *table.outputs))),
        "states": _numbers(states),
        "constants": _numbers([table.constants]),
        "steps": _numbers((list(OPERATIONS).index(name), *slots) for name, *slots in table.steps),
        "rules": _numbers(
            (*rule[:3], at) for at, rule in enumerate(table.rules, len(program.errors))
        ),
        "symbols": _numbers([table.symbols]),
        "program": _numbers([program.words]),
        "stretches": _numbers([program.stretches]),
        "limits": _numbers(program.limits),
        "features": _texts(description["features"]),
        "errors": _texts([*program.errors, *(rule[3] for rule in table.rules)]),
    }
    (folder / "description").write_bytes(MARKER + json.dumps(description).encode() + b"\0")
    lines = [".section .rodata", '.incbin "description"']
    for name, content in contents.items():
        (folder / name).write_bytes(content)
        lines += _symbol(f"model_{name}", f'.incbin "{name}"')
    lines += [
        '.section .data.rel.ro, "aw"',
        *_symbol("model_kernels", *(f".dc.a {s}" for s in symbols)),
    ]
    lines += ['.section .weights, "a"', *_symbol("model_weights", ".byte 0")]
    return "\n".join(lines) + "\n"


def _symbol(name: str, *lines: str) -> list[str]:
    return [f".balign {ALIGNMENT}", f".globl {name}", f"{name}:", *lines]


def _numbers(rows: Iterable[Iterable[int]]) -> bytes:
    numbers = list(chain.from_iterable(rows))
    return pack(f"{len(numbers)}q", *numbers)


def _texts(texts: Sequence[str]) -> bytes:
    return "".join(f"{text}\0" for text in (*texts, "")).encode(errors="replace")


def _padded(slots: list[int]) -> list[int]:
    return slots + [0] * (_MAX_RANK - len(slots))


def _edge(slots: list[int]) -> list[int]:
    return [len(slots), *_padded(slots)]


def _layout(layout: StateLayout) -> list[int]:
    return [*_edge(layout.dimensions), *_padded(layout.strides)]
