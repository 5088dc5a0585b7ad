"""What the daemon sees of a process: its three streams and its ending. guest.py launches it and keeps its limits."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import BinaryIO

import trio

from pinfold.isolation.worker.spool import Spool
from pinfold.isolation.worker.stdin import Stdin
from pinfold.protocols.endings import Exit
from pinfold.protocols.worker.errors import WorkerError
from pinfold.protocols.worker.facts import Chunk, Pieces, ProcessInfo, ProcessStatus
from pinfold.protocols.worker.interface import CHUNK_BYTES
from pinfold.protocols.worker.specs import Output, ProcessSpec, TerminalSize


def guest_pipe() -> tuple[int, int]:
    """Make a pipe that a guest can reopen, and return its reading and writing ends."""
    ends = os.pipe()
    # Opening /dev/stdout checks the pipe's own permissions.
    os.fchmod(ends[0], 0o666)
    return ends


class Process:
    def __init__(self, wall_seconds: float, stdin: Stdin, stdout: Spool, stderr: Spool) -> None:
        self.send_signal: Callable[[int], None] = lambda number: None
        self.note = b""
        self._pid = 0
        self._started = trio.Event()
        self._wall_seconds = wall_seconds
        self._started_at = time.monotonic()
        self._stdin = stdin
        self._spools = {Output.STDOUT: stdout, Output.STDERR: stderr}
        self._exit: Exit | None = None
        self._ended = trio.Event()

    def started(self, pid: int) -> None:
        self._pid = pid
        self._started.set()

    async def describe(self, process_id: str) -> ProcessInfo:
        """Describe the process. If it has a note, first wait until the init has reported its pid."""
        if self.note:
            await self._started.wait()
        return ProcessInfo(process_id, self.note, self._pid, self._exit)

    def forget(self) -> None:
        """Kill the process, since nobody will read it again."""
        self.send_signal(signal.SIGKILL)

    async def follow(self, offset: int) -> Pieces:
        raise WorkerError("The process has no journal.")

    async def resize(self, size: TerminalSize) -> None:
        raise WorkerError("The process has no terminal.")

    def end(self, exit: Exit) -> None:
        """Record the process's ending. A later call does not change it."""
        self._exit = self._exit or exit
        self._stdin.close()
        self._ended.set()
        self._started.set()
        for spool in self._spools.values():
            spool.wake()

    async def read(
        self, output: Output, offset: int, max_bytes: int, keep_from: int, gather_seconds: float
    ) -> Chunk:
        spool, max_bytes = self._spools[output], min(max_bytes, CHUNK_BYTES)
        spool.check(offset)
        spool.drop_before(min(keep_from, offset))

        def is_over() -> bool:
            return self._exit is not None and spool.closed

        while spool.end == offset and not is_over():
            await spool.changed()
        if gather_seconds and not is_over():
            with trio.move_on_after(gather_seconds):
                while spool.end < offset + max_bytes and not is_over():
                    await spool.changed()
        data = spool.take(offset, max_bytes)
        is_last = is_over() and offset + len(data) == spool.end
        return Chunk(data, self._exit if is_last else None, spool.truncated)

    async def write(self, offset: int, data: bytes) -> bool:
        return await self._stdin.write(offset, data)

    async def close_stdin(self) -> None:
        self._stdin.close()

    async def signal(self, number: int) -> None:
        self.send_signal(number)

    async def status(self) -> ProcessStatus:
        spent = time.monotonic() - self._started_at
        left = max(0, self._wall_seconds - spent)
        return ProcessStatus(spent, left, self._stdin.offset, self._spools[Output.STDOUT].end)

    async def wait(self) -> Exit:
        await self._ended.wait()
        assert self._exit is not None
        return self._exit


class PipedProcess(Process):
    def __init__(self, spec: ProcessSpec, input: BinaryIO | None) -> None:
        """This takes ownership of `input`. Raises OSError."""
        self._input = input
        #: The guest's stdin, stdout and stderr, until `close_guest_ends`.
        self.guest_ends: list[int] = []
        with ExitStack() as on_error:
            on_error.callback(self.close_guest_ends)
            if input:
                on_error.callback(input.close)
            stdin = Stdin(None if spec.stdin is None else self._pipe(guest_reads=True))
            on_error.callback(stdin.close)
            if spec.stdin is None:
                self.guest_ends.append(os.open(os.devnull, os.O_RDONLY))
            stdout = Spool(self._pipe(guest_reads=False), spec.output_bytes)
            on_error.callback(stdout.close)
            stderr = Spool(self._pipe(guest_reads=False) if spec.separate_stderr else None, spec.output_bytes)
            if not spec.separate_stderr:
                self.guest_ends.append(os.dup(self.guest_ends[1]))
            on_error.pop_all()
        super().__init__(spec.wall_seconds, stdin, stdout, stderr)

    def _pipe(self, *, guest_reads: bool) -> int:
        theirs, ours = guest_pipe() if guest_reads else reversed(guest_pipe())
        self.guest_ends.append(theirs)
        return ours

    def close_guest_ends(self) -> None:
        while self.guest_ends:
            os.close(self.guest_ends.pop())

    def reading_ends(self) -> list[int]:
        return [spool.pipe for spool in self._spools.values() if spool.pipe is not None]

    def start_streams(self, nursery: trio.Nursery) -> None:
        for spool in self._spools.values():
            if not spool.closed:
                nursery.start_soon(spool.fill)
        if self._input:
            nursery.start_soon(self._stdin.feed, self._input)

    def close(self) -> None:
        if self._input:
            self._input.close()

    def abandon(self) -> None:
        """Close everything, when the process will not be launched."""
        self.close_guest_ends()
        self._stdin.close()
        for spool in self._spools.values():
            spool.close()
        self.close()
