"""Claims keep a blob's file while no row names it, for whoever has just staged or found it.

To delete a file, `condemn` it, check that it has no row, and then remove it if it is still condemned. A claim cancels
the condemnation, so a row that is added meanwhile keeps its file.
"""

import threading
import time
from collections import Counter
from collections.abc import Iterable

#: A claim without a holder lasts this long, which is ample for the commit that follows.
GRACE_SECONDS = 3600


class Grace:
    """One claim without a holder."""

    def __init__(self, digest: str) -> None:
        self.digest = digest
        self.ends = time.monotonic() + GRACE_SECONDS


class Claims:
    """The claims on blob files. It is safe to call from any thread, but only one deletion may go on at a time."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._held: Counter[str] = Counter()
        #: Those that end soonest come first. Each also counts in `_held`.
        self._timed: dict[Grace, None] = {}
        self._condemned: set[str] = set()

    def claim(self, digest: str, holder: set[str] | None) -> Grace | None:
        """Claim a file. Its digest is added to `holder`, for `release`.

        Without a holder, return a `Grace` for `end`.
        """
        with self.lock:
            self._condemned.discard(digest)
            if holder is None:
                self._timed[grace := Grace(digest)] = None
                self._held[digest] += 1
                return grace
            if digest not in holder:
                holder.add(digest)
                self._held[digest] += 1
            return None

    def release(self, digests: Iterable[str]) -> None:
        with self.lock:
            for digest in digests:
                self._uncount(digest)

    def end(self, grace: Grace) -> None:
        """End a timed claim early, so that what is stored and soon deleted does not stay on the disk."""
        with self.lock:
            self._end(grace)

    def _end(self, grace: Grace) -> None:
        if grace in self._timed:
            del self._timed[grace]
            self._uncount(grace.digest)

    def _uncount(self, digest: str) -> None:
        self._held[digest] -= 1
        if not self._held[digest]:
            del self._held[digest]

    def condemn(self, digests: Iterable[str]) -> list[str]:
        """Condemn and return the digests that nobody claims. They replace any that were condemned before."""
        with self.lock:
            while self._timed and (soonest := next(iter(self._timed))).ends <= time.monotonic():
                self._end(soonest)
            self._condemned = {d for d in digests if d not in self._held}
            return list(self._condemned)

    def is_condemned(self, digest: str) -> bool:
        """Whether the file may be deleted. Hold `lock` from this call until the file is gone."""
        return digest in self._condemned
