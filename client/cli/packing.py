"""A folder, sent as a tar archive without a copy of it in memory or on disk."""

import contextlib
import os
import tarfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO


@contextlib.contextmanager
def packed(fill: Callable[[tarfile.TarFile], None]) -> Iterator[IO[bytes]]:
    """Stream the tar that `fill` writes. It can be read once. An error in `fill` is raised in place of any other."""
    reading, writing = os.pipe()

    def write() -> None:
        with (
            contextlib.suppress(BrokenPipeError),
            open(writing, "wb") as pipe,
            tarfile.open(fileobj=pipe, mode="w|", bufsize=1 << 16) as archive,
        ):
            fill(archive)

    with ThreadPoolExecutor(1) as thread:
        written = thread.submit(write)
        try:
            with open(reading, "rb") as pipe:
                yield pipe
        finally:
            written.result()
