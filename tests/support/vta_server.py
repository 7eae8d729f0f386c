"""TVM's own server, with the hook by which VTA's loads a bitstream. It then has the driver open."""

import argparse
import ctypes
from pathlib import Path

import tvm_ffi
from tvm.rpc.server import PopenRPCServerState

parser = argparse.ArgumentParser()
parser.add_argument("driver", type=Path)
parser.add_argument("--port", type=int)
flags, _ = parser.parse_known_args()


@tvm_ffi.register_global_func("tvm.contrib.vta.init")
def program(name):
    uploaded = Path(tvm_ffi.get_global_func("tvm.rpc.server.workpath")(name))
    flags.driver.with_name("programmed").write_bytes(uploaded.read_bytes())
    ctypes.CDLL(flags.driver, ctypes.RTLD_GLOBAL)


PopenRPCServerState("127.0.0.1", flags.port, flags.port + 1).thread.join()
