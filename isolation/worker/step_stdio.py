"""The standard streams of a step's program."""

import os
import shutil
from contextlib import ExitStack
from typing import BinaryIO

from pinfold.isolation.worker.process import guest_pipe

#: An input up to this size is given from the worker's memory. It is small, since a guest can hold on to it.
MEMORY_INPUT_BYTES = 4096


class Pipe:
    def __init__(self, files: ExitStack) -> None:
        self.reading, self.writing = guest_pipe()
        files.callback(os.close, self.reading)
        files.callback(self.close_writing_end)

    def close_writing_end(self) -> None:
        if self.writing >= 0:
            os.close(self.writing)
            self.writing = -1


class Stdio:
    def __init__(self, stdin: int) -> None:
        """This takes ownership of `stdin`. Raises OSError."""
        with ExitStack() as files:
            files.callback(os.close, stdin)
            self.stdin, self.stdout, self.stderr = stdin, Pipe(files), Pipe(files)
            self.close = files.pop_all().close


def input_in_memory(content: bytes) -> int:
    """Return a read-only descriptor of a small input."""
    unnamed = os.memfd_create("stdin")
    try:
        os.write(unnamed, content)
        return _read_only(unnamed)
    finally:
        os.close(unnamed)


def input_on_disk(source: BinaryIO, folder: str) -> int:
    """Return a read-only descriptor of an unnamed copy. Locks on the blob itself would link tenants. Blocks."""
    with open(os.open(folder, os.O_TMPFILE | os.O_WRONLY), "wb") as file:
        shutil.copyfileobj(source, file)
        file.flush()
        return _read_only(file.fileno())


def _read_only(fd: int) -> int:
    os.fchmod(fd, 0o444)
    return os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
