"""A running session: the pipes, clock and log around a `Conversation`, which makes every decision.

The agent is sent nothing before it is in the log. Its output is read no faster than the log takes it, and
the log never waits for a reader.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import trio

from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.drivers import NewEvent
from pinfold.daemon.services.events import EventLog
from pinfold.isolation.worker.sandbox import Sandbox
from pinfold.protocols.acp import events
from pinfold.protocols.acp.conversation import Conversation
from pinfold.protocols.acp.events import Reason
from pinfold.protocols.acp.framing import dump
from pinfold.protocols.endings import Ending, Exit

T = TypeVar("T")

#: Each read is one transaction, so these bound how long a flood of short lines holds the writer.
STDOUT_READ_BYTES = 32 * 1024
STDERR_READ_BYTES = 8 * 1024
WRITE_BYTES = 256 * 1024

_TIMEOUTS = (Reason.IDLE_TIMEOUT, Reason.TOTAL_TIMEOUT)


class LiveSession:
    def __init__(self, attempt: Attempt, box: Sandbox, talk: Conversation, log: EventLog) -> None:
        self.id = attempt.run.id
        self.tenant = attempt.tenant
        #: The conformance test that drives it, if one does.
        self.job = attempt.run.job
        self.box = box
        self.talk = talk
        #: Held while the workspace is in use. Once `gone`, only the copy kept with the run is left.
        self.workspace_lock = trio.Lock()
        self.gone = False
        self._log = log
        self._news, self._logged, self._sendable = trio.Event(), trio.Event(), trio.Event()
        #: Bytes for the agent: how many it has been sent, and how many are in the log.
        self._written = self._cleared = 0

    async def act(self, action: Callable[[Conversation, float], T]) -> T:
        """Do something to the conversation now, and return once that is in the log."""
        value = action(self.talk, trio.current_time())
        await self.commit()
        return value

    def note(self, kind: str, data: dict[str, Any]) -> None:
        self.talk.record(kind, dump(data))
        self._news.set()

    async def record(self, kind: str, data: dict[str, Any]) -> None:
        self.note(kind, data)
        await self.commit()

    async def commit(self) -> None:
        """Return once all that the conversation has recorded is durable."""
        self._news.set()
        await self._logged.wait()

    async def keep_log(self) -> None:
        """Runs until cancelled, which must come after the last `commit`."""
        talk, writing = self.talk, self._logged
        try:
            while True:
                with trio.move_on_at(talk.deadline):
                    await self._news.wait()
                talk.tick(trio.current_time())
                if talk.kill and talk.end:
                    ending = Ending.TIMEOUT if talk.end.reason in _TIMEOUTS else Ending.CANCELLED
                    self.box.stop(ending, talk.end.detail)
                writing, self._logged, self._news = self._logged, trio.Event(), trio.Event()
                records, talk.records, cleared = talk.records, [], self._written + len(talk.unsent)
                if records:
                    await self._log.emit(self.tenant, self.id, *(NewEvent(*record) for record in records))
                if cleared > self._cleared or talk.end:
                    self._cleared = cleared
                    self._sendable.set()
                writing.set()
        finally:
            writing.set()
            self._logged.set()

    async def converse(self, timeout: float) -> Exit:
        """Until the guest is dead and all that it wrote has been read."""
        self._news.set()
        async with trio.open_nursery() as writer:
            writer.start_soon(self._write)
            async with trio.open_nursery() as readers:
                readers.start_soon(self._read, self.box.stdout, STDOUT_READ_BYTES, self.talk.stdout)
                readers.start_soon(
                    self._read, self.box.stderr, STDERR_READ_BYTES, lambda data, _: self.talk.stderr(data)
                )
                exit = await self.box.wait(timeout)
            writer.cancel_scope.cancel()
        self.talk.close(trio.current_time(), events.end_of(exit))
        return exit

    async def _read(
        self, stream: trio.abc.ReceiveStream, size: int, hear: Callable[[bytes, float], None]
    ) -> None:
        while True:
            data = bytes(await stream.receive_some(size))
            hear(data, trio.current_time())
            await self.commit()
            if not data:
                return

    async def _write(self) -> None:
        unsent = self.talk.unsent
        with suppress(trio.BrokenResourceError):
            while unsent or not self.talk.end:
                if size := min(self._cleared - self._written, WRITE_BYTES):
                    await self.box.stdin.send_all(bytes(unsent[:size]))
                    del unsent[:size]
                    self._written += size
                else:
                    self._sendable = trio.Event()
                    await self._sendable.wait()
            await self.box.stdin.aclose()
