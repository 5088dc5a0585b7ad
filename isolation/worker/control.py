"""The worker's end of the socket to a sandbox's shim and init. init/pinfold-init.h describes the messages."""

import os
import socket
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import IntEnum, IntFlag
from typing import NamedTuple

import trio

MAX_PROCESSES = 256
_MESSAGE = struct.Struct("iiiiiiqqq")


class Flag(IntFlag):
    KILL_OTHERS = 0o1000
    LOGIN = 0o2000
    TERMINAL = 0o4000
    FILE_TOOL = 0o10000
    TELL_PID = 0o20000


class Kind(IntEnum):
    CREATED = 1
    READY = 2
    LAUNCH = 3
    SIGNAL = 4
    NOT_CONFINED = 5
    NO_FOLDER = 6
    NO_PROGRAM = 7
    ENDED = 8
    STARTED = 9


class Message(NamedTuple):
    kind: int
    process: int = 0
    value: int = 0
    flags: int = 0
    user: int = 0
    group: int = 0
    wall_ns: int = 0
    max_rss_kib: int = 0
    written_blocks: int = 0


class Control:
    def __init__(self) -> None:
        #: `far` is for the shim. Close it once the shim has it.
        self._near, self.far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._near.setblocking(False)

    async def receive(self) -> Message | None:
        """Return the next message, or None once the other end has closed."""
        while True:
            try:
                packet = self._near.recv(_MESSAGE.size)
            except BlockingIOError:
                await trio.lowlevel.wait_readable(self._near)
            except ConnectionResetError:
                # The other end closed with a message of ours unread. Its own last one may still follow.
                continue
            else:
                return Message(*_MESSAGE.unpack(packet)) if packet else None

    def launch(
        self,
        process: int,
        argv: Sequence[str],
        env: Mapping[str, str],
        cwd: str,
        stdio: Sequence[int],
        *,
        flags: int,
        user: int = 0,
        group: int = 0,
        groups: Sequence[int] = (),
        cgroups: Sequence[int] = (),
    ) -> None:
        """Tell the init to start a process.

        `flags` holds the umask too. Raises ValueError for text it cannot pass on.
        """
        strings = [
            " ".join(map(str, groups)),
            cwd,
            *argv,
            *(f"{name}={value}" for name, value in env.items()),
        ]
        if not argv:
            raise ValueError("there is no command to run")
        if any("\0" in text for text in strings):
            raise ValueError("the command, its folder or its environment holds a NUL character")
        # A file, unlike a packet, holds a command line of any length without blocking.
        file = os.memfd_create("launch")
        try:
            os.write(file, "\0".join([*strings, ""]).encode())
            message = Message(Kind.LAUNCH, process, len(argv), flags, user, group)
            # An init that has died is reported by `receive`.
            with suppress(ConnectionError):
                socket.send_fds(self._near, [_MESSAGE.pack(*message)], [*stdio, file, *cgroups])
        finally:
            os.close(file)

    def signal(self, process: int, number: int) -> None:
        with suppress(ConnectionError, BlockingIOError):
            self._near.send(_MESSAGE.pack(*Message(Kind.SIGNAL, process, number)))

    def close(self) -> None:
        self._near.close()
        self.far.close()
