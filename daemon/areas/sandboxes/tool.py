"""One run of the file tool in a sandbox. `protocols/worker/file_tool.py` says what it takes and gives."""

import errno
import math
import os
from contextlib import ExitStack, suppress
from typing import Self

from pinfold.daemon.areas.sandboxes.live import LiveSandbox, place
from pinfold.isolation.sharing.turns import Transfer
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.ids import new_id
from pinfold.protocols.problems import Problem
from pinfold.protocols.worker.errors import SandboxLost, StreamBroken
from pinfold.protocols.worker.file_tool import ENTRY_FIELDS, Entry
from pinfold.protocols.worker.interface import CHUNK_BYTES, Process, Stream
from pinfold.protocols.worker.specs import Output, ProcessSpec

#: No field of a record is longer than a path.
_MAX_FIELD_BYTES = 8192
_DENIED = (
    403,
    "permission_denied",
    "The user may not do that to {}. Change its mode or, in a kept sandbox, choose another user, such as root.",
)
_REFUSALS = {
    errno.ENOENT: (404, "file_not_found", "There is no {}."),
    errno.EACCES: _DENIED,
    errno.EPERM: _DENIED,
    errno.EEXIST: (409, "file_exists", "{} exists already."),
    errno.ENOTEMPTY: (409, "file_exists", "{} exists already, and is not empty."),
    errno.EISDIR: (422, "is_a_folder", "{} is a folder. Name a file, or move it as a tar."),
    errno.ENOTDIR: (422, "not_a_folder", "{} is not a folder, or lies beneath a file."),
    errno.EINVAL: (422, "not_a_file", "{} is not a regular file, or cannot go there."),
    errno.ENXIO: (422, "not_a_file", "{} is not a regular file."),
    errno.EXDEV: (
        422,
        "file_error",
        "{} cannot be given a folder of the image, or a file of another mount, by renaming. Run `mv` instead.",
    ),
    errno.ECONNREFUSED: (
        409,
        "port_closed",
        "Nothing in the sandbox listens on the port {}. Start the server first.",
    ),
}


class Tool:
    """A run of the file tool. Always close it, which kills it if it still runs."""

    def __init__(self, process_id: str, process: Process, stdio: Stream, exits: ExitStack) -> None:
        self.id = process_id
        self.close = exits.close
        self._process = process
        self._stdio = stdio
        self._transfer = Transfer()
        self._buffer = bytearray()
        self._last_size = 0
        self._succeeded = False

    @classmethod
    async def start(cls, live: LiveSandbox, user: str | None, operation: str, path: str, *more: str) -> Self:
        cwd, path = place(path)
        spec = ProcessSpec((operation, path, *more), {}, cwd, math.inf, user=user, file_tool=True)
        with ExitStack() as exits:
            exits.enter_context(live.call())
            exits.callback(live.box.forget, process_id := new_id("fil"))
            process = await live.box.spawn(process_id, spec)
            try:
                stdio = await live.box.stdio(process_id)
            except SandboxLost:
                await process.status()  # If the spawn failed, this raises the cause.
                raise
            exits.callback(stdio.close)
            return cls(process_id, process, stdio, exits.pop_all())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _next_piece(self) -> bytes:
        """Wait for more output. An empty result marks the end. Raises Problem if the tool failed."""
        if self._succeeded:
            return b""
        await self._transfer.moved(self._last_size)  # Not after the read, which a cancel would then lose.
        if data := await self._stdio.receive():
            self._last_size = len(data)
            return data
        if (exit := await self._process.wait()).exit_code != 0:
            path = await self._process.read(Output.STDERR, 0, _MAX_FIELD_BYTES, 0, 0)
            raise _refusal(exit, path.data.decode(errors="replace"))
        self._succeeded = True
        return b""

    async def fill(self) -> bool:
        """Wait for more output, and hold it. Return False at the end. Raises Problem if the tool failed."""
        data = await self._next_piece()
        self._buffer += data
        return bool(data)

    async def receive(self, most: int = CHUNK_BYTES) -> bytes:
        """Return up to `most` bytes of output. An empty result marks the end."""
        if not self._buffer:
            if len(data := await self._next_piece()) <= most:
                return data
            self._buffer += data
        data = bytes(self._buffer[:most])
        del self._buffer[:most]
        return data

    async def record(self, count: int) -> list[bytes] | None:
        """Read one record of `count` fields, or return None at the end. Nothing is lost if this is cancelled."""
        while len(fields := self._buffer[: count * _MAX_FIELD_BYTES].split(b"\0", count)) <= count:
            if not await self.fill():
                return None
        del self._buffer[: sum(map(len, fields[:count])) + count]
        return list(map(bytes, fields[:count]))

    async def entry(self) -> Entry | None:
        fields = await self.record(ENTRY_FIELDS)
        return Entry.parse(fields) if fields else None

    async def offer(self, data: bytes) -> bool:
        """Write to the tool's input. Return False if it no longer reads that."""
        try:
            await self._stdio.send(data)
        except StreamBroken:
            return False
        await self._transfer.moved(len(data))
        return True

    async def send(self, data: bytes) -> None:
        """Write to the tool's input. Raises Problem if the tool has failed."""
        if not await self.offer(data):
            await self.result()

    async def close_stdin(self) -> None:
        with suppress(StreamBroken):
            await self._stdio.send_eof()

    async def result(self) -> Entry:
        """Wait for the tool to succeed, and return its one entry."""
        while await self.fill():
            pass
        entry = await self.entry()
        assert entry is not None
        return entry


def _refusal(exit: Exit, path: str) -> Problem:
    if exit.ending is Ending.EXITED and exit.exit_code:
        general = 422, "file_error", f"{{}}: {os.strerror(exit.exit_code)}."
        status, code, text = _REFUSALS.get(exit.exit_code, general)
        return Problem(status, code, text.format(repr(path)))
    if exit.ending is Ending.OUT_OF_DISK:
        return Problem(413, "sandbox_disk_full", exit.describe("The sandbox"))
    if exit.ending is Ending.FAILED_TO_START:
        return Problem(422, "failed_to_start", exit.detail or "")
    return Problem(
        409, "call_interrupted", f"The call was cut short in the sandbox ({exit.ending}). Try again."
    )
