"""A running session: the streams, clock and log around a `Conversation`, which makes every decision.

The agent is sent nothing before it is in the log. Its output is read no faster than the log takes it, and
the log never waits for a reader. Each commit also stores the conversation's state and how far the agent's
output is accounted for, so the next daemon goes on with no line lost or repeated.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import starmap
from typing import Any, TypeVar

import trio

from pinfold.daemon.areas.sandboxes.live import LiveSandbox
from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.drivers import NewEvent, Write
from pinfold.daemon.services.use import Use
from pinfold.protocols.acp import events
from pinfold.protocols.acp.conversation import Conversation
from pinfold.protocols.acp.events import Reason
from pinfold.protocols.acp.framing import dump
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.model import Reply
from pinfold.protocols.worker.interface import Process
from pinfold.protocols.worker.specs import Output

T = TypeVar("T")

#: A read's events usually fit in what a follower holds, so that it need not fetch them from the database.
READ_BYTES = {Output.STDOUT: 96 * 1024, Output.STDERR: 8 * 1024}
#: The most lines in one transaction, so that a flood of short ones does not hold the writer.
COMMIT_LINES = 1000
#: After a read of this many lines, the next waits this long for more to gather, since most of a commit's cost is fixed.
BURST_LINES, GATHER_SECONDS = 32, 0.02
WRITE_BYTES = 256 * 1024
POSITION_KEY = "position"

_TIMEOUTS = (Reason.IDLE_TIMEOUT, Reason.TOTAL_TIMEOUT)


class Position(Reply):
    """How much of each stream is in the log."""

    stdin: int = 0
    stdout: int = 0
    stderr: int = 0
    #: Endpoints that the egress proxy refused.
    refusals: int = 0


def _in_parts(data: bytes) -> Iterator[bytes]:
    """Cut output into parts of at most `COMMIT_LINES` lines."""
    while data.count(b"\n") > COMMIT_LINES:
        rest = data.split(b"\n", COMMIT_LINES)[-1]
        yield data[: len(data) - len(rest)]
        data = rest
    if data:
        yield data


class LiveSession:
    def __init__(
        self,
        attempt: Attempt,
        inside: LiveSandbox,
        readers: Use,
        talk: Conversation,
        checkpoint: Mapping[str, Any],
    ) -> None:
        """`talk.unsent` holds the end of the logged input, which the agent has not been given."""
        self.id = attempt.run.id
        self.tenant = attempt.tenant
        self.shape = attempt.run.shape
        #: The conformance test that drives it, if one does.
        self.job = attempt.run.job
        self.box = inside.box
        #: The sandbox, as those who work beside the agent reach it.
        self.inside = inside
        #: Uses that are logged only once, such as one token's input to one process.
        self.noted: set[tuple[str | None, ...]] = set()
        self._readers = readers
        self.talk = talk
        #: Held while the workspace is in use. Once `gone`, only the copy kept with the run is left.
        self.workspace_lock = trio.Lock()
        self.gone = False
        #: Set when the agent has exited, and all that it wrote has been heard.
        self.exited = trio.Event()
        self._save = attempt.save
        #: Pending writes that must share a commit with the records.
        self._writes: list[Write] = []
        self._news, self._logged, self._sendable = trio.Event(), trio.Event(), trio.Event()
        self.position = position = Position(**checkpoint.get(POSITION_KEY, {}))
        self._read = {Output.STDOUT: position.stdout, Output.STDERR: position.stderr}
        self._written = position.stdin - len(talk.unsent) if position.stdin else 0
        self._refusals = position.refusals
        #: The conversation as it was last stored, and whether it had ended and was to be killed.
        self._stored = talk.snapshot(trio.current_time()) if position.stdin else {}
        self._stored_end = talk.end, talk.kill

    async def act(self, action: Callable[[Conversation, float], T]) -> T:
        """Do something to the conversation now, and return once that is in the log."""
        value = action(self.talk, trio.current_time())
        await self.commit()
        return value

    def note(self, kind: str, data: dict[str, Any]) -> None:
        self.talk.record(kind, dump(data))
        self._news.set()

    def note_refusal(self, endpoint: str) -> None:
        self._refusals += 1
        self.note(events.EGRESS_REFUSED, {"endpoint": endpoint})

    async def record(self, kind: str, data: dict[str, Any]) -> None:
        self.note(kind, data)
        await self.commit()

    async def commit(self) -> None:
        """Return once all that the conversation has recorded is durable."""
        self._news.set()
        await self._logged.wait()

    async def commit_with(self, write: Write) -> None:
        """As `commit`, with `write` in the same transaction. Raises Problem if the session was lost first."""
        self._writes.append(write)
        await self.commit()
        if write in self._writes:
            raise events.ended("The session has ended.")

    async def keep_log(self, process: Process) -> None:
        """Write the log until cancelled. Cancel it only after the last `commit`."""
        talk, writing = self.talk, self._logged
        # How much the agent had written when a deadline was found to have passed. The daemon may have been paused, so
        # that output is read before the agent is called late.
        owed: int | None = None
        try:
            while True:
                with trio.move_on_at(talk.deadline if owed is None else math.inf):
                    await self._news.wait()
                if owed is None and (due := trio.current_time()) >= talk.deadline:
                    owed = (await process.status()).stdout_offset
                if owed is not None and self._read[Output.STDOUT] >= owed:
                    now = trio.current_time()
                    talk.note_people(now - self.inside.idle_seconds, now - self._readers.idle_seconds)
                    talk.tick(due)
                    owed = None
                writing, self._logged, self._news = self._logged, trio.Event(), trio.Event()
                cleared, end, kill = self.position.stdin, talk.end, talk.kill
                await self._store()
                # Kill only after the commit, so that a daemon which finds the agent killed also finds why.
                if kill and end:
                    self.box.stop(Ending.TIMEOUT if end.reason in _TIMEOUTS else Ending.CANCELLED, end.detail)
                if self.position.stdin > cleared or end:
                    self._sendable.set()
                writing.set()
        finally:
            writing.set()
            self._logged.set()

    async def _store(self) -> None:
        talk = self.talk
        position = Position(
            stdin=self._written + len(talk.unsent),
            stdout=self._read[Output.STDOUT] - talk.unheard_stdout,
            stderr=self._read[Output.STDERR] - talk.unheard_stderr,
            refusals=self._refusals,
        )
        unchanged = position == self.position and (talk.end, talk.kill) == self._stored_end
        if unchanged and not talk.records and not self._writes:
            return
        records, talk.records, writes = talk.records, [], list(self._writes)
        state, end = talk.snapshot(trio.current_time()), (talk.end, talk.kill)
        changes = {key: value for key, value in state.items() if value is not self._stored.get(key)}
        changes |= dict.fromkeys(self._stored.keys() - state.keys()) | {POSITION_KEY: dict(position)}
        await self._save(list(starmap(NewEvent, records)), changes, writes)
        del self._writes[: len(writes)]
        self.position, self._stored, self._stored_end = position, state, end

    async def converse(self, process: Process) -> Exit:
        """Exchange messages until the agent is dead and all that it wrote has been read."""
        self._news.set()
        async with trio.open_nursery() as writer:
            writer.start_soon(self._write, process)
            async with trio.open_nursery() as reader:
                reader.start_soon(
                    self._listen, process, Output.STDERR, lambda data, _: self.talk.stderr(data)
                )
                exit = await self._listen(process, Output.STDOUT, self.talk.stdout)
            writer.cancel_scope.cancel()
        self.talk.close(trio.current_time(), events.end_of(exit))
        self.exited.set()
        return exit

    async def _listen(self, process: Process, output: Output, hear: Callable[[bytes, float], None]) -> Exit:
        gather = 0.0
        while True:
            logged = self.position.stdout if output is Output.STDOUT else self.position.stderr
            chunk = await process.read(output, self._read[output], READ_BYTES[output], logged, gather)
            gather = GATHER_SECONDS if chunk.data.count(b"\n") >= BURST_LINES else 0
            for data in _in_parts(chunk.data):
                self._read[output] += len(data)
                hear(data, trio.current_time())
                await self.commit()
            if chunk.exit:
                hear(b"", trio.current_time())
                await self.commit()
                return chunk.exit

    async def _write(self, process: Process) -> None:
        unsent = self.talk.unsent
        while unsent or not self._stored_end[0]:
            if size := min(self.position.stdin - self._written, WRITE_BYTES):
                if not await process.write(self._written, bytes(unsent[:size])):
                    return
                del unsent[:size]
                self._written += size
            else:
                self._sendable = trio.Event()
                await self._sendable.wait()
        await process.close_stdin()
