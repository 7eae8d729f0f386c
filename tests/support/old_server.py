"""The bytes of a stock server of v0.6, v0.7 or v0.8 to v0.17, written apart from our own codec."""

import argparse
import ctypes
import io
import socket
import struct
from pathlib import Path

INT, HANDLE, NULL, MODULE, FUNCTION, TEXT, BYTES = 0, 3, 4, 9, 10, 11, 12


class ByteArray(ctypes.Structure):
    _fields_ = (("data", ctypes.c_char_p), ("size", ctypes.c_size_t))


def number(source, layout):
    return struct.unpack(layout, source.read(struct.calcsize(layout)))[0]


def read_arguments(source):
    kinds = [number(source, "<i") for _ in range(number(source, "<i"))]
    assert set(kinds) <= {INT, MODULE, TEXT, BYTES}, kinds
    return [
        (kind, source.read(number(source, "<Q")) if kind >= TEXT else number(source, "<q"))
        for kind in kinds
    ]


def packet(code, *values):
    body = struct.pack(f"<ii{len(values)}i", code, len(values), *(kind for kind, _ in values))
    for kind, value in values:
        body += struct.pack("<Q", len(value)) + value if kind >= TEXT else b""
        body += struct.pack("<q", value) if kind in (INT, HANDLE) else b""
    return struct.pack("<Q", len(body)) + body


class Session:
    def __init__(self):
        self.objects = [None]

    def keep(self, thing):
        self.objects.append(thing)
        return len(self.objects) - 1

    def upload(self, name, data):
        Path(name[1].decode()).write_bytes(data[1])
        return NULL, None

    def download(self, name):
        return BYTES, Path(name[1].decode()).read_bytes()

    def workpath(self, name):
        return TEXT, bytes(Path(name[1].decode()).absolute())

    def load_module(self, name):
        return MODULE, self.keep(ctypes.CDLL(self.workpath(name)[1].decode()))

    def ModuleGetFunction(self, module, name, query_imports):
        assert (module[0], query_imports[0]) == (MODULE, INT)
        function = self.objects[module[1]][name[1].decode()]

        def call(*arguments):
            held = [ByteArray(value, len(value)) for _, value in arguments]
            values, kinds = (ctypes.c_uint64 * len(held))(), (ctypes.c_int * len(held))()
            for at, ((kind, _), array) in enumerate(zip(arguments, held, strict=True)):
                address = ctypes.addressof(array)
                kinds[at] = kind
                values[at] = (
                    address if kind == BYTES else ctypes.c_size_t.from_address(address).value
                )
            assert function(values, kinds, len(held), None, None, None) == 0
            return NULL, None

        return FUNCTION, self.keep(call)

    def answer(self, request):
        code = number(request, "<i")
        if code == 2:
            return packet(4, (NULL, None))
        if code == 9:
            name = read_arguments(request)[0][1].decode().removeprefix("tvm.rpc.server.")
            return packet(4, (HANDLE, self.keep(getattr(self, name)) if hasattr(self, name) else 0))
        function = self.objects[number(request, "<Q")]
        try:
            kind, value = function(*read_arguments(request))
        except OSError as error:
            return packet(5, (TEXT, str(error).encode()))
        return packet(4, (INT, kind), (HANDLE if kind in (MODULE, FUNCTION) else kind, value))


def serve(connection, version):
    source, session = connection.makefile("rb"), Session()
    source.read(4)
    timeout = source.read(number(source, "<i")).partition(b"-timeout=")[2]
    assert timeout.isdigit()  # anything else ends a C++ server
    connection.sendall(struct.pack("<ii7s", 0xFF271, 7, b"server:"))
    while (size := source.read(8)) and (body := source.read(*struct.unpack("<Q", size)))[0] != 1:
        if version == "0.6":
            connection.sendall(struct.pack("<iQ12s", 3, 12, b"Check failed"))
        elif version == "0.7":
            connection.sendall(packet(5, (TEXT, b"server protocol=0.7.0, client protocol=0.8.0")))
        else:
            connection.sendall(session.answer(io.BytesIO(body)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for flag in ("version", "--host", "--port", "--port-end"):
        parser.add_argument(flag)
    flags = parser.parse_args()
    with socket.create_server((flags.host, int(flags.port))) as listener:
        accepted = listener.accept()[0]
        accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        serve(accepted, flags.version)
