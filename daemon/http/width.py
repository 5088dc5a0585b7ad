"""Much of the cost of a read or a write is fixed, so a few connections at a time move files in large pieces."""

import socket
from contextlib import ExitStack, suppress
from typing import Any, cast

import trio
from quart import Request

from pinfold.daemon.http.connection import exits_of
from pinfold.protocols.limits import MB

WIDE_BYTES = MB
#: Each holds several pieces while the other end stalls. Further connections work as usual.
MAX_WIDE = 8
#: Where a connection's ASGI state has its `Width`.
STATE_KEY = "pinfold.width"
_UNSENT = socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT


class Width:
    """Whether one connection is among its server's `wide` ones."""

    def __init__(self, stream: trio.SocketStream, wide: set["Width"]) -> None:
        self._stream = stream
        self._wide = wide

    @property
    def is_wide(self) -> bool:
        return self in self._wide

    def widen(self, until: ExitStack) -> None:
        if self.is_wide or len(self._wide) >= MAX_WIDE:
            return
        self._wide.add(self)
        until.callback(self._wide.remove, self)
        # Trio lets the kernel hold only 16 KB that is unsent, so each piece would take many writes.
        with suppress(OSError):  # A Unix socket has no such limit.
            until.callback(self._limit_unsent, self._stream.getsockopt(*_UNSENT))
            self._limit_unsent(WIDE_BYTES)

    def _limit_unsent(self, size: int) -> None:
        with suppress(OSError):  # It may have been closed.
            self._stream.setsockopt(*_UNSENT, size)


def widen(request: Request) -> None:
    """Move this request's body and its reply in large pieces, unless too many others do."""
    cast(dict[str, Any], request.scope)["state"][STATE_KEY].widen(exits_of(request))
