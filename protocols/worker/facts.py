"""What a worker reports. A guest controls none of it, except the bytes of its output and its files."""

from dataclasses import dataclass
from enum import StrEnum

from msgspec import Struct

from pinfold.protocols.endings import Exit


class WorkerInfo(Struct, frozen=True):
    #: A new id for each start. A worker knows of every sandbox that was created under its present id.
    id: str
    #: Identifies the worker's settings and installed code at its start. The daemon that started it chose the value.
    stamp: str
    vcpu: float
    memory_mb: int
    rootless: bool
    cgroup_version: int


class Statistics(Struct, frozen=True):
    """Counts of sandboxes."""

    in_use: int = 0
    spares: int = 0
    #: Sandboxes that are being created or removed.
    changing: int = 0


class SandboxStatus(Struct, frozen=True):
    id: str
    #: Why its guest was ended, if its lease ran out or its worker died. At most its files are left.
    lost: str | None = None


class LogRecord(Struct, frozen=True):
    level: int
    message: str
    traceback: str | None = None


class TreeSize(Struct, frozen=True):
    bytes: int
    files: int


class FileKind(StrEnum):
    FILE = "file"
    FOLDER = "folder"
    #: A link, a pipe, a socket or a device.
    OTHER = "other"


class FileInfo(Struct, frozen=True):
    #: Bytes, since a guest's names need not be UTF-8.
    path: bytes
    kind: FileKind
    size: int


class Chunk(Struct, frozen=True):
    data: bytes
    #: Set if the process has ended and the stream holds nothing more.
    exit: Exit | None = None
    #: True if the stream has passed `output_bytes`.
    truncated: bool = False


class ProcessStatus(Struct, frozen=True):
    seconds_since_start: float
    #: The time until its wall limit.
    seconds_left: float
    #: How much of its standard input has been written.
    stdin_offset: int
    #: How much of its standard output there is so far.
    stdout_offset: int


class Piece(Struct, frozen=True, array_like=True):
    """A piece of a process's journal, in which stdout and stderr count towards one offset."""

    end: int
    is_stderr: bool
    data: bytes


class Pieces(Struct, frozen=True):
    pieces: list[Piece]
    #: Set if the process has ended and the journal holds nothing more.
    exit: Exit | None = None


class ProcessInfo(Struct, frozen=True):
    id: str
    note: bytes
    #: The pid as the guest sees it. 0 if it never started, or if the profile is not DEV.
    pid: int
    exit: Exit | None
    #: Where its journal ends, if it has one.
    output_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Posture:
    """What the kernel says of a sandbox, read from outside."""

    user: int
    #: The bounding set, as a mask: no process of the guest can ever hold another.
    capabilities: int
    no_new_privileges: bool
    seccomp: bool
    read_only_root: bool
    #: The namespaces that the sandbox does not share with the worker.
    namespaces: tuple[str, ...]
    interfaces: tuple[str, ...]
    #: Mount points that are not read-only, outside /proc and /dev.
    writable: tuple[str, ...]
