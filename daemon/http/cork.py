"""A JSON reply leaves in one write with its head, so that the peer wakes only once."""

from typing import Any, cast

from hypercorn.typing import HTTPResponseStartEvent, HTTPScope

#: Where a connection's ASGI state has its `Cork`.
STATE_KEY = "pinfold.cork"


class Cork:
    """Holds back one write of a connection, until the next."""

    def __init__(self) -> None:
        #: Set this just before the write that is to wait.
        self.holds_next = False
        self._held = b""

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def pass_on(self, data: bytes) -> bytes:
        """Take the data of a write, and return what is to be sent now."""
        data, self._held = self._held + data, b""
        if self.holds_next:
            self.holds_next, self._held = False, data
            return b""
        return data


def hold_head(scope: HTTPScope, start: HTTPResponseStartEvent) -> None:
    """Hold this head back if its body follows at once. Not on HTTP/2, where the next write may be another reply's."""
    headers = dict(start["headers"])
    is_whole = headers.get(b"content-type") == b"application/json" and b"content-length" in headers
    if is_whole and scope["http_version"].startswith("1"):
        cast(dict[str, Any], scope)["state"][STATE_KEY].holds_next = True
