"""When something was last in use."""

from collections.abc import Iterator
from contextlib import contextmanager

import trio


class Use:
    def __init__(self) -> None:
        self.used_at = trio.current_time()
        self._users = 0

    @property
    def idle_seconds(self) -> float:
        return 0 if self._users else trio.current_time() - self.used_at

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Mark it as in use for the length of the block."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            self.used_at = trio.current_time()
