"""The blocking client's connections to the daemon.

They are the standard library's. httpx imports trio and rich wherever those are installed, which takes as long as all
the rest of a command.
"""

import http.client
import select
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from pinfold.link import Link

CONNECT_SECONDS = 10
#: A connection is not used after it was idle for this long, since something on the way may have forgotten it.
IDLE_SECONDS = 5


class _UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: str) -> None:
        super().__init__("pinfold")
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(CONNECT_SECONDS)
        self.sock.connect(self._path)


def _was_closed(connection: http.client.HTTPConnection) -> bool:
    """An idle connection has nothing to read but its end."""
    poll = select.poll()
    poll.register(connection.sock, select.POLLIN)
    return bool(poll.poll(0))


class Connections:
    """Lends each request a connection, and keeps it for the next. Threads may share it."""

    def __init__(self, link: Link, address: str, tls: ssl.SSLContext | None) -> None:
        self._socket_path, self._address, self._tls = link.socket_path, address, tls
        self._lock = threading.Lock()
        #: Each with the time at which it became idle, oldest first.
        self._idle: list[tuple[float, http.client.HTTPConnection]] = []

    def _new(self) -> http.client.HTTPConnection:
        if self._socket_path is not None:
            return _UnixConnection(self._socket_path)
        if self._tls:
            return http.client.HTTPSConnection(self._address, timeout=CONNECT_SECONDS, context=self._tls)
        return http.client.HTTPConnection(self._address, timeout=CONNECT_SECONDS)

    def _take(self) -> http.client.HTTPConnection:
        with self._lock:
            while self._idle and self._idle[0][0] < time.monotonic() - IDLE_SECONDS:
                self._idle.pop(0)[1].close()
            while self._idle:
                if not _was_closed(connection := self._idle.pop()[1]):
                    return connection
                connection.close()
        return self._new()

    @contextmanager
    def lend(self) -> Iterator[http.client.HTTPConnection]:
        """Lend one, which may not be connected yet. The block must read its whole reply, or raise."""
        idle, connection = self._idle, self._take()
        try:
            yield connection
        except BaseException:
            connection.close()
            raise
        with self._lock:
            if connection.sock is not None and idle is self._idle:
                idle.append((time.monotonic(), connection))
            else:
                connection.close()

    def close(self) -> None:
        """Close the idle ones now, and each that is lent when it comes back. A later request opens a new one."""
        with self._lock:
            idle, self._idle = self._idle, []
        for _, connection in idle:
            connection.close()
