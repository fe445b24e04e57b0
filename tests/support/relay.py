"""A loopback relay in front of one of the tests' own servers, which can be taken away and brought back."""

import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, port):
        self._target, self._open, self.port = ("127.0.0.1", port), [], 0

    def __enter__(self):
        listener = socket.create_server(("127.0.0.1", self.port))
        self.port, self._open = listener.getsockname()[1], [listener]
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()
        return self

    def __exit__(self, *_):
        for each in self._open:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def away_until_noticed(self):
        """Gives a function to announce with. A warning of waiting brings the server back."""
        self.__exit__()
        return lambda text, *_: text.startswith("warning: waiting for") and self.__enter__()

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                self._open += (pair := [listener.accept()[0], socket.create_connection(self._target)])
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=_pass_on, args=ends, daemon=True).start()


def _pass_on(source, target):
    with suppress(OSError):
        while content := source.recv(2**16):
            target.sendall(content)
        target.shutdown(socket.SHUT_WR)
