"""A run of the file tool. Its stdin and stdout are one socket, so the worker holds none of what passes."""

import os
from contextlib import ExitStack

import trio

from pinfold.isolation.net.pairs import PairEnd, large_pair
from pinfold.isolation.worker.process import Process, guest_pipe
from pinfold.isolation.worker.spool import Spool
from pinfold.isolation.worker.stdin import Stdin
from pinfold.protocols.worker.interface import Stream
from pinfold.protocols.worker.specs import ProcessSpec


class ToolProcess(Process):
    def __init__(self, spec: ProcessSpec) -> None:
        """Raises OSError."""
        #: The tool's stdin, stdout and stderr, until `close_guest_ends`.
        self.guest_ends: list[int] = []
        with ExitStack() as on_error:
            on_error.callback(self.close_guest_ends)
            ours, theirs = large_pair()
            on_error.enter_context(ours)
            self.guest_ends.append(theirs.detach())
            self.guest_ends.append(os.dup(self.guest_ends[0]))
            reading, writing = guest_pipe()
            self.guest_ends.append(writing)
            on_error.pop_all()
        self._tidy = ExitStack()
        self._stderr = Spool(reading, spec.output_bytes)
        self.stdio = PairEnd(ours, self._tidy.close)
        super().__init__(spec.wall_seconds, Stdin(None), Spool(None, None), self._stderr)

    def list_in(self, open_streams: set[Stream]) -> None:
        """Keep `stdio` in this set until it is closed."""
        open_streams.add(self.stdio)
        self._tidy.callback(open_streams.discard, self.stdio)

    def forget(self) -> None:
        super().forget()
        self.stdio.close()

    def close_guest_ends(self) -> None:
        while self.guest_ends:
            os.close(self.guest_ends.pop())

    def reading_ends(self) -> list[int]:
        """Return no pipe to drain, since the tool leaves nothing running."""
        return []

    def start_streams(self, nursery: trio.Nursery) -> None:
        nursery.start_soon(self._stderr.fill)

    def close(self) -> None:
        """Leave `stdio` open, since the last of the output may be unread."""

    def abandon(self) -> None:
        """Close everything, when the process will not be launched."""
        self.close_guest_ends()
        self._stderr.close()
        self.stdio.close()
