"""A lock for the path of a short run."""

import trio


class QuickLock:
    """A lock that, unlike trio's, costs no round of the event loop while it is free. So it is not a checkpoint."""

    def __init__(self) -> None:
        self._lock = trio.Lock()

    def locked(self) -> bool:
        return self._lock.locked()

    async def __aenter__(self) -> None:
        try:
            return self._lock.acquire_nowait()
        except trio.WouldBlock:
            pass
        await self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()
