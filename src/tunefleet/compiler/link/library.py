"""Links kernels, their plan and the packed weights into model.so."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tunefleet.compiler.ir import Graph
from tunefleet.compiler.link.elf import fill_last_segment
from tunefleet.compiler.link.memory import aligned
from tunefleet.compiler.link.planning import ARENA, Constants, Planner
from tunefleet.compiler.recipes import Kernel
from tunefleet.compiler.tasks import Model
from tunefleet.core.hardware import Target
from tunefleet.core.memory import map_file
from tunefleet.core.platforms import Platform
from tunefleet.core.tensors import ALIGNMENT, TensorType
from tunefleet.runtime import toolchain
from tunefleet.runtime.binaries import binaries_for
from tunefleet.runtime.formats.gpu import BACKENDS
from tunefleet.runtime.formats.plan import Call, Placed, encode_plan
from tunefleet.runtime.model import FORMAT, MARKER

_EXPORTS = "{ global: tunefleet_*; __tvm_ffi_main; PyInit_model; local: *; };"
# With the weights last, a library that is cut off among them still loads, and can say so.
_LAYOUT = """
SECTIONS { .weights ALIGN(CONSTANT(MAXPAGESIZE)) : { KEEP(*(.weights)) } } INSERT AFTER .bss;
"""
_END_OF_WEIGHTS = b"/\0"  # see runtime/c/engine.h
# An app's libraries are named lib*.so, and newer phones have larger pages.
_ANDROID_OPTIONS = ("-soname=libmodel.so", "-zmax-page-size=65536")


def describe_model(graph: Graph, target: Target) -> dict[str, Any]:
    inputs, outputs = (
        {name: graph.types[tensor] for name, tensor in edges.items()}
        for edges in (graph.inputs, graph.results)
    )
    return describe_edges(inputs, outputs, target)


def describe_edges(
    inputs: Mapping[str, TensorType], outputs: Mapping[str, TensorType], target: Target
) -> dict[str, Any]:
    """The description that model.so carries: its inputs, its outputs and what it needs to run."""

    def entries(kinds: Mapping[str, TensorType]) -> list[dict[str, Any]]:
        return [{"name": n, "shape": list(k.shape), "dtype": k.dtype} for n, k in kinds.items()]

    return {
        "format": FORMAT,
        "architecture": target.profile.architecture,
        "android": target.profile.is_android,
        "features": list(target.required_features),
        "threads": target.threads,
        "backend": target.profile.backend,
        "inputs": entries(inputs),
        "outputs": entries(outputs),
    }


def link_model(model: Model, kernels: Mapping[str, Kernel], target: Target) -> memoryview:
    """Returns the bytes of model.so. `kernels` holds a kernel for each task, by the task's key."""
    planner, weights = Planner(model), Constants()
    planner.add_pass(kernels, weights.place)
    description, checks = describe_model(model.graph, target), model.graph.checks
    return _link(description, kernels, planner.encode(), planner.arena_size, weights, checks)


def link_function(
    kernel: Kernel, arguments: Mapping[str, TensorType], description: Any
) -> memoryview:
    """Links a single kernel as a model. An argument that it reads and writes has one buffer."""
    places, arena_size = {}, 0
    for name, kind in arguments.items():
        places[name] = Placed(ARENA, arena_size, kind)
        arena_size += aligned(kind.nbytes)
    edges = [places[entry["name"]] for entry in (*description["inputs"], *description["outputs"])]
    call = Call(0, range(len(edges), len(edges) + len(places)))
    plan = encode_plan([*edges, *places.values()], [call])
    return _link(description, {"function": kernel}, plan, arena_size, Constants())


def _link(
    description: Any,
    kernels: Mapping[str, Kernel],
    plan: bytes,
    arena_size: int,
    weights: Constants,
    checks: Sequence[str] = (),
) -> memoryview:
    platform = Platform(description["architecture"], description["android"])
    with tempfile.TemporaryDirectory(prefix="tunefleet-") as name:
        scratch = Path(name)
        (scratch / "plan").write_bytes(plan)
        (scratch / "description").write_bytes(MARKER + json.dumps(description).encode() + b"\0")
        for file, texts in (("features", description["features"]), ("check_errors", checks)):
            (scratch / file).write_bytes("".join(f"{text}\0" for text in (*texts, "")).encode())
        (scratch / "exports").write_text(_EXPORTS)
        (scratch / "layout").write_text(_LAYOUT)

        edges = (len(description[side]) for side in ("inputs", "outputs"))
        backend = BACKENDS.index(description["backend"])
        facts = (backend, description["threads"], *edges, len(checks), len(kernels))
        text = _data_source([*facts, arena_size, weights.size, len(plan)], kernels)
        parts = {f"{key}.o": kernel.object_code for key, kernel in kernels.items()}
        parts.update(binaries_for(platform).model_parts(on_gpu=bool(backend)))
        for file, content in parts.items():
            (scratch / file).write_bytes(content)
        data = toolchain.assemble(text, platform, scratch / "data.o")
        objects = [data, *(scratch / file for file in parts)]
        library = scratch / "model.so"
        options = _ANDROID_OPTIONS if platform.is_android else ()
        toolchain.link(objects, library, "--version-script=exports", "--script=layout", *options)
        with (scratch / "whole.so").open("w+b") as whole:

            def write_weights() -> None:
                weights.write(whole)
                whole.write(_END_OF_WEIGHTS)

            fill_last_segment(library.read_bytes(), whole, write_weights)
            return map_file(whole)


def _data_source(facts: list[int], kernels: Mapping[str, Kernel]) -> str:
    """Assembly that embeds the plan, the facts and the table of kernels for runtime/c/model.c."""

    def symbol(name: str, *lines: str) -> list[str]:
        return [f".balign {ALIGNMENT}", f".globl {name}", f"{name}:", *lines]

    lines = [
        ".section .rodata",
        '.incbin "description"',
        *symbol("model_facts", *(f".quad {fact}" for fact in facts)),
        *symbol("model_plan", '.incbin "plan"'),
        *symbol("model_features", '.incbin "features"'),
        *symbol("model_check_errors", '.incbin "check_errors"'),
        '.section .data.rel.ro, "aw"',
        *symbol("model_kernels", *(f".dc.a {kernel.symbol}" for kernel in kernels.values())),
        '.section .weights, "a"',
        *symbol("model_weights", ".byte 0"),
    ]
    return "\n".join(lines) + "\n"
