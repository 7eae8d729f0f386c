"""Workers on an old Python, with a stand-in for an old TVM; and the light install."""

import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from support.fleet import RPC_MAGIC, RawPeer, start_server, wait_for_log

STAND_IN = """
import os
__version__ = "{version}"

def serve(channel):
    os.read(channel, 64)
    os.write(2, b"oh dear")
    os.abort()

def get_global_func(name, allow_missing=False):
    return serve if name == "{loop}" else None
"""


def oldest_python():
    if shutil.which("pyenv"):
        found = subprocess.run(
            ["pyenv", "prefix", "3.6"], capture_output=True, text=True, check=False
        )
        if found.returncode == 0:
            return Path(found.stdout.strip(), "bin/python")
    return sys.executable


@pytest.mark.parametrize(
    ("version", "loop", "before_text"),
    [
        ("0.6.1", "rpc._ServerLoop", struct.pack("<i", 3)),
        ("0.15.dev0", "rpc.ServerLoop", struct.pack("<iii", 5, 1, 11)),
        ("0.21.0", "rpc.ServerLoop", struct.pack("<iii", 5, 1, 8)),
    ],
)
def test_errors_come_in_the_workers_own_encoding(processes, tmp_path, version, loop, before_text):
    (package := tmp_path / "old/tvm/rpc").mkdir(parents=True)
    (package.parent / "__init__.py").write_text(STAND_IN.format(version=version, loop=loop))
    (package / "__init__.py").touch()
    (package / "server.py").write_text("def _server_env(libraries, folder): folder.relpath('x')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "old")}
    server = start_server(processes, None, "--python", oldest_python(), key="", env=environment)

    client = RawPeer(server.port, hello=False)
    assert (client.greet("client:"), client.reply()) == (RPC_MAGIC, b"server:")
    client.socket.sendall(struct.pack("<Qi", 4, 2))
    packet = client.read(1 << 16)
    if version != "0.6.1":
        header, packet = packet[:8], packet[8:]
        assert header == struct.pack("<Q", len(packet))
    size, text = packet[len(before_text) :][:8], packet[len(before_text) + 8 :]
    assert (packet[: len(before_text)], size) == (before_text, struct.pack("<Q", len(text)))
    assert b"SIGABRT" in text
    assert text.endswith(b"oh dear")


def test_the_light_install_has_all_that_a_board_needs(processes, tmp_path):
    absent = [
        "cryptography",
        "numpy",
        "onnx",
        "onnxruntime",
        "platformdirs",
        "psutil",
        "tvm",
        "ziglang",
    ]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); import tunefleet.__main__"
    light = [sys.executable, "-c", script]
    tracker = processes.listener([*light, "tracker"])
    server = processes.listener([*light, "serve", "--tracker", f"127.0.0.1:{tracker.port}"])
    wait_for_log(server, "Registered")
    assert "free" in subprocess.check_output(
        [*light, "status", "--port", str(tracker.port)], text=True
    )
