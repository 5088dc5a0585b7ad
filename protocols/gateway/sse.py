"""The data of server-sent events, from bytes cut anywhere."""

import re

_LINE_END = re.compile(rb"\r\n|\n|\r")


class EventData:
    """Gives the `data` of each event. An event over `max_bytes` is dropped, and `overflowed` is set."""

    def __init__(self, max_bytes: int) -> None:
        self.overflowed = False
        self._max_bytes = max_bytes
        self._line = bytearray()
        self._line_is_blank = True
        self._data: list[bytes] = []
        self._size = 0
        self._after_return = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        skip = self._after_return and chunk.startswith(b"\n")
        self._after_return = chunk.endswith(b"\r")
        *ended, rest = _LINE_END.split(chunk[1:] if skip else chunk)
        events = []
        for piece in ended:
            self._extend(piece)
            if self._line_is_blank:
                if self._data and self._size <= self._max_bytes:
                    events.append(b"\n".join(self._data))
                self._data, self._size = [], 0
            elif self._line.startswith(b"data:"):
                self._data.append(bytes(self._line[5:]).removeprefix(b" "))
            self._line.clear()
            self._line_is_blank = True
        self._extend(rest)
        return events

    def _extend(self, piece: bytes) -> None:
        self._line_is_blank &= not piece
        self._size += len(piece)
        if self._size > self._max_bytes:
            self.overflowed = True
        else:
            self._line += piece
