"""Parses server-sent events from chunks of bytes, which may be split anywhere."""

from typing import NamedTuple


class ServerEvent(NamedTuple):
    #: This event's own id. An earlier event's id is not carried over.
    id: bytes | None
    type: bytes | None
    data: bytes


class EventParser:
    """An incremental parser. It skips events without data, and drops any over `max_bytes`, setting `overflowed`."""

    def __init__(self, max_bytes: int) -> None:
        self.overflowed = False
        self._max_bytes = max_bytes
        self._line = bytearray()
        self._line_is_blank = True
        self._id: bytes | None = None
        self._type: bytes | None = None
        self._data: list[bytes] = []
        self._size = 0
        self._after_return = False

    def feed(self, chunk: bytes) -> list[ServerEvent]:
        if not chunk:
            return []
        skip = self._after_return and chunk.startswith(b"\n")
        self._after_return = chunk.endswith(b"\r")
        ended = (chunk[1:] if skip else chunk).splitlines()
        rest = b"" if chunk.endswith((b"\r", b"\n")) else ended.pop()
        events = []
        for piece in ended:
            self._extend(piece)
            if self._line_is_blank:
                if self._data and self._size <= self._max_bytes:
                    events.append(ServerEvent(self._id, self._type, b"\n".join(self._data)))
                self._id, self._type, self._data, self._size = None, None, [], 0
            else:
                self._take_field(bytes(self._line))
            self._line.clear()
            self._line_is_blank = True
        self._extend(rest)
        return events

    def _take_field(self, line: bytes) -> None:
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data":
            self._data.append(value)
        elif name == b"id":
            self._id = value
        elif name == b"event":
            self._type = value

    def _extend(self, piece: bytes) -> None:
        self._line_is_blank &= not piece
        self._size += len(piece)
        if self._size > self._max_bytes:
            self.overflowed = True
        else:
            self._line += piece
