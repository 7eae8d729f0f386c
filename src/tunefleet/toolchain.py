"""Compiles and links for any device, with the zig that pip installs.

Nothing is linked against a real C library: zig would spend minutes building one. A library only
names the ones it needs, and the device's loader finds their symbols.
"""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import ziglang

from tunefleet.errors import TunefleetError
from tunefleet.files import check_room

_ZIG = Path(ziglang.__file__).with_name("zig")
_OLDEST_GLIBC = "2.17"
_SYSTEM_LIBRARIES = ("libc.so.6", "libm.so.6", "libpthread.so.0")
_DEADLINE_S = 300

C_FLAGS = ("-std=gnu11", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Wshadow", "-Werror")


def compile_c(source: Path, architecture: str, output: Path) -> Path:
    target = f"{architecture}-linux-gnu.{_OLDEST_GLIBC}"
    flags = ("-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-fno-stack-protector", *C_FLAGS)
    _zig(output, "cc", "-target", target, *flags, "-c", source)
    return output


def assemble(text: str, architecture: str, output: Path) -> Path:
    """The text may include files that lie beside the output."""
    source = output.with_suffix(".s")
    source.write_text(text)
    _zig(output, "clang", "-target", f"{architecture}-linux-gnu", "-c", source)
    return output


def link(objects: Sequence[Path], output: Path, *options: str | Path) -> Path:
    """With the System V symbol table that the runner's loader reads."""
    fixed = ("-shared", "-Bsymbolic", "--hash-style=both", "--strip-all", "-z", "noexecstack")
    _zig(output, "ld.lld", *fixed, "--threads=1", *options, *objects)
    return output


def link_bytes(objects: Sequence[bytes]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="tunefleet-") as name:
        paths = [Path(name, f"{number}.o") for number in range(len(objects))]
        for path, content in zip(paths, objects, strict=True):
            path.write_bytes(content)
        return link(paths, Path(name, "kernel.so")).read_bytes()


def system_library_stubs(architecture: str, folder: Path) -> list[Path]:
    """Empty libraries, which leave only their names in whatever is linked against them."""
    empty = assemble("", architecture, folder / "empty.o")
    return [link([empty], folder / name, "-soname", name) for name in _SYSTEM_LIBRARIES]


def _zig(output: Path, *arguments: str | Path) -> None:
    cache = str(output.parent / "zig-cache")
    environment = {"PATH": os.defpath, "ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": cache}
    try:
        subprocess.run(
            [_ZIG, *arguments, "-o", output],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd=output.parent,
            env=environment,
            timeout=_DEADLINE_S,
            start_new_session=True,  # Ctrl-C must not break the model that it asks for
            check=True,
        )
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        check_room(output.parent)
        detail = (error.stderr or b"").decode(errors="replace")
        raise TunefleetError(f"zig {arguments[0]} failed on {output.name}:\n{detail}") from None
