"""A TCP proxy on loopback that can act as a network partition: nothing passes, and nothing is refused or closed."""

import socket
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, port):
        self._target, self._listener = ("127.0.0.1", port), socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._open, self._sockets = threading.Event(), [self._listener]
        self._open.set()

    def __enter__(self):
        _beside(self._accept)
        return self

    def __exit__(self, *_):
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
        self._open.set()

    def cut(self):
        self._open.clear()

    def heal(self):
        """What was sent meanwhile arrives now, as it does when TCP retransmits."""
        self._open.set()

    def before(self, address):
        """`address`, but through this proxy."""
        return address.replace(f"127.0.0.1:{self._target[1]}", f"127.0.0.1:{self.port}")

    def _accept(self):
        with suppress(OSError):
            while True:
                _beside(self._connect, self._listener.accept()[0])

    def _connect(self, near):
        self._sockets.append(near)
        self._open.wait()
        with near, suppress(OSError), socket.create_connection(self._target) as far:
            self._sockets.append(far)
            for each in (near, far):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = _beside(self._pump, far, near)
            self._pump(near, far)
            back.join()

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                self._open.wait()
                sink.sendall(data)
        self._open.wait()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def _beside(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread
