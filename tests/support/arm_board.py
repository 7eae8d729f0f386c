"""An aarch64 board: TVM's own server, which hands the libraries that it is sent to qemu-user."""

import argparse
import struct
import subprocess
import tempfile
from pathlib import Path

from tunefleet.core.platforms import Platform, elf_architecture
from tunefleet.runtime import toolchain

_SYSROOT = Path("/usr/aarch64-linux-gnu")


def _runner_command(library, folder):
    """Links a program that serves the runner in `library` over its standard streams."""
    source = Path(__file__).parents[1] / "runtime/host.c"
    host = toolchain.compile_c(source, Platform("aarch64"), folder / "host.o")
    parts = [_SYSROOT / "lib" / name for name in ("Scrt1.o", "crti.o", "crtn.o", "libc.so.6")]
    loader = "--dynamic-linker=/lib/ld-linux-aarch64.so.1"
    linking = ["ld.lld", "-pie", loader, "--allow-shlib-undefined", host, library, *parts]
    toolchain._zig(folder / "host", *linking)
    return ["qemu-aarch64", "-L", str(_SYSROOT), str(folder / "host")]


def _serve():
    import tvm
    from tvm.rpc import server

    def emulating_env(*arguments):
        work = stock_env(*arguments)

        @tvm.register_global_func("tvm.rpc.server.load_module", override=True)
        def load_module(name):
            work.library = Path(work.relpath(name))
            if elf_architecture(work.library.read_bytes()) != "aarch64":
                raise RuntimeError(f"{name}: cannot open shared object file")
            return tvm.runtime.system_lib()

        @tvm.register_global_func("tvm.rpc.server.ModuleGetFunction", override=True)
        def get_function(*_):
            command = _runner_command(work.library, Path(tempfile.mkdtemp(dir=work.path)))
            work.qemu = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            return step

        def step(request, _):
            work.qemu.stdin.write(struct.pack("<Q", len(request)) + request)
            work.qemu.stdin.flush()
            return work.qemu.stdout.read(*struct.unpack("<Q", work.qemu.stdout.read(8)))

        return work

    parser = argparse.ArgumentParser()
    for flag in ("--host", "--port", "--port-end", "--tracker-port", "--key"):
        parser.add_argument(flag, type=str if flag in ("--host", "--key") else int)
    flags = parser.parse_args()
    stock_env, server._server_env = server._server_env, emulating_env
    tracker = ("127.0.0.1", flags.tracker_port)
    server.PopenRPCServerState(
        flags.host, flags.port, flags.port_end, tracker_addr=tracker, key=flags.key
    ).thread.join()


if __name__ == "__main__":
    _serve()
