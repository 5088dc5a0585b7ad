"""The ACP client of `pinfold acp`."""

import itertools
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from pinfold.protocols.acp import framing
from pinfold.protocols.acp.framing import Json, Message, RequestId


class Editor:
    """Sends messages to the ACP client, which reads this process's stdout."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ids = itertools.count(1)
        self._awaited: dict[RequestId | None, Callable[[Json], None]] = {}

    def send(self, message: Json) -> None:
        data = memoryview(framing.dump(message).encode() + b"\n")
        # Unbuffered: a relay's thread may be here when the interpreter exits.
        with self._lock, suppress(BrokenPipeError):
            while data:
                data = data[os.write(sys.stdout.fileno(), data) :]

    def ask(self, method: str, params: Json, then: Callable[[Json], None]) -> None:
        self._awaited[number := next(self._ids)] = then
        self.send(framing.request(number, method, params))

    def answered(self, reply: Message) -> None:
        if then := self._awaited.pop(reply.id, None):
            then(reply.body)
