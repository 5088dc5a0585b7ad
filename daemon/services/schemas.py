"""The daemon's one way to apply a tenant's JSON Schema.

A schema is a program: a pattern can backtrack for years while holding the interpreter's lock, and
references can multiply. So it runs in a worker process with CPU and memory limits, and each tenant
uses one worker at a time.
"""

import json
import socket
import subprocess
import sys
from typing import Any

import trio

from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.keyed import ByKey
from pinfold.protocols.limits import MB
from pinfold.protocols.schemas import Unusable

MAX_WORKERS = 4
CPU_SECONDS = 2.0
MEMORY_MB = 512
#: A limit on wall time, for a worker that is stopped or starved, which its CPU limit would never end.
WALL_SECONDS = 60


class _Worker:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        limits = [str(CPU_SECONDS), str(MEMORY_MB * MB)]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "pinfold.daemon.services.schema_worker", *limits],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._socket.settimeout(WALL_SECONDS)

    def ask(self, schema: Any, document: Any) -> list[str] | str:
        self._socket.sendall(json.dumps([schema, document]).encode() + b"\n")
        with self._socket.makefile("rb") as replies:
            answer: list[str] | str = json.loads(replies.readline())
        return answer

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._socket.close()


class SchemaValidator:
    def __init__(self) -> None:
        #: Starting a worker costs a hundred times what a question does, so idle ones are kept.
        self._idle: list[_Worker] = []
        self._turns = ByKey[str, trio.Lock](trio.Lock)
        self._limiter = trio.CapacityLimiter(MAX_WORKERS)

    def close(self) -> None:
        """Stop the idle workers. Call this once no validation is in progress."""
        while self._idle:
            self._idle.pop().close()

    def _take(self) -> _Worker:
        while True:
            try:
                worker = self._idle.pop()
            except IndexError:
                return _Worker()
            if worker.process.poll() is None:
                return worker
            worker.close()

    def _ask(self, schema: Any, document: Any) -> list[str]:
        worker = self._take()
        try:
            answer = worker.ask(schema, document)
        except (OSError, ValueError):
            worker.close()
            raise Unusable(
                f"takes more than {CPU_SECONDS:g} s of CPU or {MEMORY_MB} MB to apply; "
                "simplify its patterns and references"
            ) from None
        self._idle.append(worker)
        if isinstance(answer, str):
            raise Unusable(answer)
        return answer

    async def violations(self, tenant: str, schema: Any, document: Any) -> list[str]:
        """Where the document breaks the schema. Raises `Unusable` for a bad or too costly schema."""
        async with self._turns[tenant], self._limiter:
            return await in_thread(self._ask, schema, document)

    async def faults(self, tenant: str, schema: Any) -> list[str]:
        """Why the schema is unusable, as far as that shows without a real document."""
        try:
            await self.violations(tenant, schema, None)
        except Unusable as fault:
            return [str(fault)]
        return []
