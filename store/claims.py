"""Who may still need a blob's file though no row names it: whoever has just staged it, or has just found it.

To delete a file, `condemn` it, then see that it has no row, and then remove it if it is still condemned. A claim
lifts the sentence, so a row that comes meanwhile keeps its file.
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
    """Safe to call from any thread. One deletion goes on at a time."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._held: Counter[str] = Counter()
        #: Those that end soonest come first. Each also counts in `_held`.
        self._timed: dict[Grace, None] = {}
        self._condemned: set[str] = set()

    def claim(self, digest: str, holder: set[str] | None) -> Grace | None:
        """`holder` gathers the digests, for `release`. With none, the claim can be given to `end`."""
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
        """Early, so that what is stored and soon deleted does not stay on the disk."""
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
        """Those that nobody claims, in place of any that were condemned before."""
        with self.lock:
            while self._timed and (soonest := next(iter(self._timed))).ends <= time.monotonic():
                self._end(soonest)
            self._condemned = {d for d in digests if d not in self._held}
            return list(self._condemned)

    def is_condemned(self, digest: str) -> bool:
        """Hold `lock` from this until the file is gone."""
        return digest in self._condemned
