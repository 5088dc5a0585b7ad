"""The worker's log, held for the daemon to take. So there is one log, however often either starts again."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import trio

from pinfold.protocols.worker.facts import LogRecord
from pinfold.protocols.worker.replies import MAX_LOG_CHARACTERS, MAX_LOG_RECORDS

#: While no daemon takes them, older records give way.
MAX_RECORDS = 1000


class LogBuffer(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._records: deque[LogRecord] = deque(maxlen=MAX_RECORDS)
        self._news = trio.Event()
        self._token = trio.lowlevel.current_trio_token()

    @contextmanager
    def collecting(self) -> Iterator[Self]:
        logging.getLogger().addHandler(self)
        try:
            yield self
        finally:
            logging.getLogger().removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        traceback = logging.Formatter().formatException(record.exc_info) if record.exc_info else None
        message = _text(record.getMessage())[:MAX_LOG_CHARACTERS]
        self._records.append(
            LogRecord(record.levelno, message, traceback and _text(traceback)[-MAX_LOG_CHARACTERS:])
        )
        self._token.run_sync_soon(lambda: self._news.set())

    async def take(self) -> list[LogRecord]:
        while not self._records:
            await self._news.wait()
            self._news = trio.Event()
        return [self._records.popleft() for _ in range(min(len(self._records), MAX_LOG_RECORDS))]


def _text(text: str) -> str:
    """Escape what is not Unicode, since a record may quote a guest's file name."""
    return text.encode(errors="backslashreplace").decode()
