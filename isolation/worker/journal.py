"""A background process: its two streams in the order they came, for any number of readers, or none."""

import codecs
import errno
import fcntl
import os
import struct
import termios
from collections import deque
from contextlib import ExitStack
from itertools import dropwhile

import trio
from msgspec.structs import replace

from pinfold.isolation.worker.process import Process, guest_pipe
from pinfold.isolation.worker.spool import Spool
from pinfold.isolation.worker.stdin import Stdin
from pinfold.protocols.endings import Exit
from pinfold.protocols.limits import MB
from pinfold.protocols.worker.errors import WorkerError
from pinfold.protocols.worker.facts import Piece, Pieces, ProcessInfo
from pinfold.protocols.worker.specs import ProcessSpec, TerminalSize

#: The newest output that is kept.
KEPT_BYTES, KEPT_PIECES = MB, 4096
#: The process waits for a reader that has read within this time. Otherwise the oldest output goes unread.
PATIENCE_SECONDS = 5
#: With no reader, a flood is taken no faster than this allows.
FLOOD_PAUSE_SECONDS = 0.002
PIECE_BYTES, FOLLOW_BYTES = 64 * 1024, 256 * 1024
_TIOCSPTLCK, _TIOCGPTPEER = 0x40045431, 0x5441


class Journal:
    def __init__(self) -> None:
        self.end = 0
        self._pieces: deque[Piece] = deque()
        self._read_to = 0
        self._read_at = trio.current_time()
        self._changed = trio.Event()

    async def changed(self) -> None:
        await self._changed.wait()

    def wake(self) -> None:
        self._changed.set()
        self._changed = trio.Event()

    def _is_full(self) -> bool:
        first = self._pieces[0] if self._pieces else None
        return bool(first and (self.end - first.end >= KEPT_BYTES or len(self._pieces) > KEPT_PIECES))

    def add(self, is_stderr: bool, data: bytes) -> None:
        self.end += len(data)
        last = self._pieces[-1] if self._pieces else None
        if last and last.is_stderr == is_stderr and len(last.data) + len(data) <= PIECE_BYTES // 16:
            data = self._pieces.pop().data + data
        self._pieces.append(Piece(self.end, is_stderr, data))
        self.wake()

    async def make_room(self) -> None:
        while self._is_full():
            if self._pieces[0].end <= self._read_to:
                self._pieces.popleft()
            elif trio.current_time() < (given_up := self._read_at + PATIENCE_SECONDS):
                with trio.move_on_at(given_up):
                    await self.changed()
            else:
                self._pieces.popleft()
                await trio.sleep(FLOOD_PAUSE_SECONDS)

    def take(self, offset: int) -> list[Piece]:
        taken, size = [], 0
        for piece in dropwhile(lambda piece: piece.end <= offset, self._pieces):
            taken.append(Piece(piece.end, piece.is_stderr, piece.data[offset - piece.end :]))
            self._read_to = max(self._read_to, piece.end)
            if (size := size + len(piece.data)) >= FOLLOW_BYTES:
                break
        self._read_at = trio.current_time()
        self.wake()
        return taken


class BackgroundProcess(Process):
    def __init__(self, spec: ProcessSpec, terminal: int | None, owner: int) -> None:
        """This takes ownership of `terminal`, the master of a new terminal. Raises OSError."""
        self._journal = Journal()
        self._terminal = terminal
        self.guest_ends: list[int] = []
        #: The reading ends of stdout and, unless there is a terminal, of stderr.
        self._outputs = [] if terminal is None else [terminal]
        with ExitStack() as on_error:
            on_error.callback(self.close)
            on_error.callback(self.close_guest_ends)
            stdin = self._open_pipes(spec) if terminal is None else self._open_terminal(spec, terminal, owner)
            on_error.pop_all()
        super().__init__(spec.wall_seconds, Stdin(stdin), Spool(None, None), Spool(None, None))

    def _open_pipes(self, spec: ProcessSpec) -> int | None:
        for _ in range(2):
            reading, writing = guest_pipe()
            self._outputs.append(reading)
            self.guest_ends.append(writing)
        reading, writing = guest_pipe()
        self.guest_ends.insert(0, reading)
        if spec.stdin is not None:
            return writing
        os.close(writing)
        return None

    def _open_terminal(self, spec: ProcessSpec, master: int, owner: int) -> int:
        assert spec.terminal is not None
        _resize(master, spec.terminal)
        fcntl.ioctl(master, _TIOCSPTLCK, bytes(4))
        for _ in range(3):
            self.guest_ends.append(fcntl.ioctl(master, _TIOCGPTPEER, os.O_RDWR | os.O_NOCTTY | os.O_CLOEXEC))
        os.fchown(self.guest_ends[0], owner, owner)
        return os.dup(master)

    def close_guest_ends(self) -> None:
        while self.guest_ends:
            os.close(self.guest_ends.pop())

    def reading_ends(self) -> list[int]:
        """The reading ends of the output pipes. A terminal is left out, so what its shell left behind is hung up on."""
        return self._outputs if self._terminal is None else []

    def start_streams(self, nursery: trio.Nursery) -> None:
        for index, fd in enumerate(self._outputs):
            nursery.start_soon(self._fill, fd, bool(index))

    async def _fill(self, fd: int, is_stderr: bool) -> None:
        """Copy a stream to the journal, in whole characters. If cancelled, take what is waiting at that moment."""
        os.set_blocking(fd, False)
        held = b""
        try:
            while True:
                await self._journal.make_room()
                await trio.lowlevel.wait_readable(fd)
                if (data := _read(fd)) == b"":
                    return
                held += data or b""
                if whole := codecs.utf_8_decode(held, "replace", False)[1]:
                    self._journal.add(is_stderr, held[:whole])
                    held = held[whole:]
        finally:
            while len(held) < KEPT_BYTES and (data := _read(fd)):
                held += data
            if held:
                self._journal.add(is_stderr, held)

    def end(self, exit: Exit) -> None:
        super().end(exit)
        self._journal.wake()

    async def describe(self, process_id: str) -> ProcessInfo:
        return replace(await super().describe(process_id), output_bytes=self._journal.end)

    async def follow(self, offset: int) -> Pieces:
        journal = self._journal
        while journal.end <= offset and self._exit is None:
            await journal.changed()
        pieces = journal.take(offset)
        return Pieces(pieces, self._exit if not pieces or pieces[-1].end == journal.end else None)

    async def resize(self, size: TerminalSize) -> None:
        if self._terminal is None:
            raise WorkerError("The process has no terminal.")
        if self._outputs:
            _resize(self._terminal, size)

    def close(self) -> None:
        while self._outputs:
            os.close(self._outputs.pop())

    def abandon(self) -> None:
        """Close everything, when the process will not be launched."""
        self.close_guest_ends()
        self._stdin.close()
        self.close()


def _read(fd: int) -> bytes | None:
    """Read what is waiting. Return empty bytes at the end, and None if nothing is there yet."""
    try:
        return os.read(fd, PIECE_BYTES)
    except BlockingIOError:
        return None
    except OSError as error:
        if error.errno != errno.EIO:  # That is how a terminal ends.
            raise
        return b""


def _resize(terminal: int, size: TerminalSize) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", size.rows, size.columns, 0, 0))
