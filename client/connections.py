"""The blocking client's connections to the daemon.

They are urllib3's. httpx imports trio and rich wherever those are installed, which takes as long as all the rest of a
command.
"""

import socket
import ssl
import time
from contextlib import suppress
from typing import Any

from urllib3 import HTTPConnectionPool, HTTPResponse, connection_from_url
from urllib3.connection import HTTPConnection, HTTPSConnection

CONNECT_SECONDS = 10
#: A connection is not used again this long after its last reply began. Something on the way may have forgotten it, or
#: the daemon may be about to close it.
IDLE_SECONDS = 5
MAX_IDLE_CONNECTIONS = 100


class _Plain(HTTPConnection):
    _answered_at = 0.0

    def connect(self) -> None:
        # urllib3's own limit on connecting also applies to sending, and an upload may rightly be held up for long.
        self.timeout = CONNECT_SECONDS
        super().connect()
        assert self.sock is not None
        self.timeout = None
        self.sock.settimeout(None)

    def getresponse(self) -> HTTPResponse:  # type: ignore[override]
        response = super().getresponse()
        self._answered_at = time.monotonic()
        return response

    @property
    def is_connected(self) -> bool:
        return time.monotonic() - self._answered_at < IDLE_SECONDS and super().is_connected


class _Tls(_Plain, HTTPSConnection):
    def request(self, *arguments: Any, **options: Any) -> None:
        # The daemon may refuse an upload and hang up. Without TLS, urllib3 goes on to read that reply by itself.
        with suppress(ssl.SSLEOFError):
            super().request(*arguments, **options)


class _Unix(_Plain):
    def __init__(self, *arguments: Any, socket_path: str, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._socket_path = socket_path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(self._socket_path)


def open_pool(url: str, socket_path: str | None, tls: ssl.SSLContext | None) -> HTTPConnectionPool:
    """Make a pool that threads may share. It connects at the first request."""
    options: dict[str, Any] = (
        {"ssl_context": tls} if tls else {"socket_path": socket_path} if socket_path else {}
    )
    pool = connection_from_url(url, maxsize=MAX_IDLE_CONNECTIONS, retries=False, **options)
    pool.ConnectionCls = _Tls if tls else _Unix if socket_path else _Plain
    return pool
