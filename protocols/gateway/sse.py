"""The data of a provider's or a tool server's events. The gateway needs none of their other fields."""

from pinfold.protocols.sse import EventParser


class EventData:
    """Extracts the `data` of each event. An event over `max_bytes` is dropped, and `overflowed` is set."""

    def __init__(self, max_bytes: int) -> None:
        self._parser = EventParser(max_bytes)

    @property
    def overflowed(self) -> bool:
        return self._parser.overflowed

    def feed(self, chunk: bytes) -> list[bytes]:
        return [event.data for event in self._parser.feed(chunk)]
