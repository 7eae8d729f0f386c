"""Builds the C sources for a platform, once for each user."""

import asyncio
import hashlib
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from threading import Event, Lock
from typing import TypeVar

import msgspec
import platformdirs

from tunefleet import toolchain
from tunefleet.files import replace_file
from tunefleet.platforms import Platform

SOURCES = Path(__file__).with_name("c")
_MODEL_ONLY = ("model", "model_python")
_SHARED = ("bytes", "cores", "plan", "pool", "system", "workspace")
_ONE_BUILD = Lock()  # several devices may ask for the same at once
_T = TypeVar("_T")


class Binaries(msgspec.Struct, frozen=True):
    runner: bytes  # a shared library
    model_parts: dict[str, bytes]  # what model.so is linked from, besides its kernels and data


@cache
def binaries_for(platform: Platform) -> Binaries:
    return _cached("runtime", platform, Binaries, _build_libraries)


async def program_for(platform: Platform, note: Callable[[str], None]) -> bytes:
    """The runner as a program, for a device that has nothing to load it into."""
    loop, unwanted = asyncio.get_running_loop(), Event()

    def build(plain: Platform, scratch: Path) -> bytes:
        notice = f"Compiling the runner for {platform}. That is done once, and may take a minute"
        loop.call_soon_threadsafe(note, notice)
        sources = _sources(without=(*_MODEL_ONLY, "serve_tvm"))
        return toolchain.compile_program(sources, plain, scratch / "runner", unwanted).read_bytes()

    plain = Platform(platform.architecture, platform.passes_floats_as_integers)
    try:
        return await asyncio.to_thread(_cached, "program", plain, bytes, build)
    finally:
        unwanted.set()  # or Ctrl-C would wait for the build


@cache
def probe_for(platform: Platform) -> bytes:
    """A library that loads only on its platform. musl checks no more than its one relocation."""
    with tempfile.TemporaryDirectory(prefix="tunefleet-") as name:
        text = ".data\n.globl probe\nprobe: .dc.a probe"
        code = toolchain.assemble(text, platform, Path(name, "probe.o"))
        stubs = toolchain.system_library_stubs(platform, Path(name))
        return toolchain.link([code, *stubs], Path(name, "probe.so")).read_bytes()


def _cached(
    name: str, platform: Platform, kind: type[_T], build: Callable[[Platform, Path], _T]
) -> _T:
    recipe = [*sorted(SOURCES.glob("*.[ch]")), Path(__file__), Path(toolchain.__file__)]
    digest = hashlib.sha256(b"".join([version("ziglang").encode(), *map(Path.read_bytes, recipe)]))
    folder, system = (
        platformdirs.user_cache_path("tunefleet") / "runners",
        "-android" * platform.is_android,
    )
    cached = folder / f"{name}-{platform.architecture}{system}-{digest.hexdigest()[:16]}"
    with _ONE_BUILD:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.msgpack.decode(cached.read_bytes(), type=kind)
        with tempfile.TemporaryDirectory(prefix="tunefleet-") as scratch:
            built = build(platform, Path(scratch))
        # A home that cannot be written to only costs the build again.
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            replace_file(cached, msgspec.msgpack.encode(built))
    return built


def _sources(without: tuple[str, ...]) -> list[Path]:
    return [path for path in sorted(SOURCES.glob("*.c")) if path.stem not in without]


def _build_libraries(platform: Platform, scratch: Path) -> Binaries:
    def compile_one(source: Path) -> Path:
        return toolchain.compile_c(source, platform, scratch / f"{source.stem}.o")

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        helping = threads.submit(toolchain.arithmetic_helpers, platform, scratch)
        objects = {path.stem: path for path in threads.map(compile_one, _sources(("main",)))}
    common = [*helping.result(), *toolchain.system_library_stubs(platform, scratch)]
    model_parts = [*map(objects.pop, _MODEL_ONLY), *(objects[name] for name in _SHARED), *common]
    runner = toolchain.link([*objects.values(), *common], scratch / "runner.so")
    return Binaries(runner.read_bytes(), {path.name: path.read_bytes() for path in model_parts})
