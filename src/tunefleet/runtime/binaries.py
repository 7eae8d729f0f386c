"""Builds the C sources for an architecture, once for each user."""

import hashlib
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import msgspec
import platformdirs

from tunefleet import toolchain
from tunefleet.files import replace_file

SOURCES = Path(__file__).with_name("c")
_MODEL_ONLY = ("model", "model_python")
_SHARED = ("bytes", "plan", "pool", "system", "workspace")


class Binaries(msgspec.Struct, frozen=True):
    runner: bytes  # a shared library
    model_parts: dict[str, bytes]  # what model.so is linked from, besides its kernels and data


@cache
def binaries_for(architecture: str) -> Binaries:
    recipe = [*sorted(SOURCES.glob("*.[ch]")), Path(__file__), Path(toolchain.__file__)]
    digest = hashlib.sha256(b"".join([version("ziglang").encode(), *map(Path.read_bytes, recipe)]))
    folder = platformdirs.user_cache_path("tunefleet")
    cached = folder / f"runtime-{architecture}-{digest.hexdigest()[:16]}"
    try:
        return msgspec.msgpack.decode(cached.read_bytes(), type=Binaries)
    except (OSError, msgspec.DecodeError):
        binaries = _build(architecture)
    # A home that cannot be written to only costs the build again.
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        replace_file(cached, msgspec.msgpack.encode(binaries))
    return binaries


def _build(architecture: str) -> Binaries:
    with tempfile.TemporaryDirectory(prefix="tunefleet-") as name:
        scratch = Path(name)

        def compile_one(source: Path) -> Path:
            return toolchain.compile_c(source, architecture, scratch / f"{source.stem}.o")

        with ThreadPoolExecutor(os.cpu_count()) as threads:
            objects = {
                path.stem: path for path in threads.map(compile_one, sorted(SOURCES.glob("*.c")))
            }
        stubs = toolchain.system_library_stubs(architecture, scratch)
        model_parts = [*map(objects.pop, _MODEL_ONLY), *(objects[name] for name in _SHARED), *stubs]
        runner = toolchain.link([*objects.values(), *stubs], scratch / "runner.so")
        return Binaries(runner.read_bytes(), {path.name: path.read_bytes() for path in model_parts})
