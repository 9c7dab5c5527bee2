"""A TCP proxy in front of the tests' PostgreSQL, which loses a connection at a chosen moment."""

import socket
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, port):
        self._target, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._marker = self._when = None
        self.cuts = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self, when, marker):
        """Once, at the next request with these bytes: "before" the server gets it, or "after" it has done it."""
        self._when, self._marker = when, marker

    def close(self):
        _hang_up(self._listener)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                ends = client, socket.create_connection(("127.0.0.1", self._target)), threading.Event()
                for relay in (self._requests, self._replies):
                    threading.Thread(target=relay, args=ends, daemon=True).start()

    def _requests(self, client, server, loses_reply):
        with suppress(OSError):
            while data := client.recv(65536):
                if self._marker and self._marker in data:
                    self._marker, self.cuts = None, self.cuts + 1
                    if self._when == "before":
                        break
                    loses_reply.set()
                server.sendall(data)
        _hang_up(client, server)

    def _replies(self, client, server, loses_reply):
        with suppress(OSError):
            while (data := server.recv(65536)) and not loses_reply.is_set():
                client.sendall(data)
        _hang_up(client, server)


def _hang_up(*ends):
    for end in ends:
        with suppress(OSError), end:
            end.shutdown(socket.SHUT_RDWR)
