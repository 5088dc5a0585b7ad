"""A session's log and the user's lines in one queue, so that waiting for either shows the other."""

import queue
import sys
import threading
from dataclasses import dataclass

from pinfold.client import Client
from pinfold.protocols.api.pages import Event

#: With this many events not yet shown, reading the log waits.
BACKLOG = 256


@dataclass(frozen=True, slots=True)
class Line:
    #: None at the end of input.
    text: str | None


@dataclass(frozen=True, slots=True)
class LogOver:
    #: None if the log was read to its end.
    error: Exception | None


class Feed:
    def __init__(self, client: Client) -> None:
        self._sessions = client.sessions
        self._queue: queue.SimpleQueue[Event | Line | LogOver] = queue.SimpleQueue()
        self._room = threading.Semaphore(BACKLOG)
        self._reading = False

    def follow(self, session_id: str, after: int) -> None:
        threading.Thread(target=self._follow, args=(session_id, after), daemon=True).start()

    def _follow(self, session_id: str, after: int) -> None:
        try:
            for event in self._sessions.events(session_id, after=after):
                self._room.acquire()
                self._queue.put(event)
        except Exception as error:
            self._queue.put(LogOver(error))
        else:
            self._queue.put(LogOver(None))

    def want_line(self) -> None:
        """Start reading one line.

        Input is read only on demand, as a script's later lines may be for another program.
        """
        if not self._reading:
            self._reading = True
            threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        line = b""
        try:
            # Unbuffered, since the interpreter cannot exit while a thread holds the lock of `sys.stdin`.
            with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stdin:
                line = stdin.readline()
        finally:
            text = line.decode(errors="replace").removeprefix("\ufeff").rstrip("\r\n")
            self._queue.put(Line(text if line else None))

    def take(self, seconds: float | None = None) -> Event | Line | LogOver | None:
        """Return the next event, line or end of the log, or None if nothing comes within `seconds`."""
        try:
            item = self._queue.get(timeout=seconds)
        except queue.Empty:
            return None
        if isinstance(item, Line):
            self._reading = False
        elif isinstance(item, Event):
            self._room.release()
        return item
