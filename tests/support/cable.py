"""A forwarded port on loopback, as adb or ssh would make, which can be pulled out."""

import math
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress


class Cable:
    cuts_after_bytes = (
        math.inf
    )  # each connection, once it has carried so many away from its dialler

    def __init__(self, to_port, round_trip_s=0):
        self._to_port, self._delay_s = to_port, round_trip_s / 2
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = set()
        self._plugged = threading.Event()
        self._plugged.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def pull(self):
        """Nothing passes, and nobody is told."""
        self._plugged.clear()

    def plug(self):
        self._plugged.set()

    def drop_connections(self):
        for each in list(self._sockets):
            self._hang_up(each)

    def close(self):
        self._hang_up(self._listener)
        self._listener.close()
        self.drop_connections()
        self.plug()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._join, args=[near], daemon=True).start()

    def _join(self, near):
        self._plugged.wait()
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", self._to_port)) as far:
            for each in (near, far):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets |= {near, far}
            back = threading.Thread(target=self._carry, args=[far, near, False], daemon=True)
            back.start()
            self._carry(near, far, True)
            back.join()
            self._sockets -= {near, far}

    def _carry(self, source, sink, is_upload):
        def deliver(data, due):
            time.sleep(max(0, due - time.monotonic()))
            self._plugged.wait()
            sink.sendall(data)

        carried = 0
        with ThreadPoolExecutor(1) as in_order, suppress(OSError):
            while data := source.recv(1 << 20):
                carried += len(data)
                if is_upload and carried > self.cuts_after_bytes:
                    break
                in_order.submit(deliver, data, time.monotonic() + self._delay_s)
        self._plugged.wait()
        self._hang_up(source), self._hang_up(sink)

    @staticmethod
    def _hang_up(connection):
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
