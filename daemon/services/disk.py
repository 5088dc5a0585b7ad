"""How one filesystem's free space is shared out.

    above the headroom    a tenant adds what its quota allows
    in the headroom       a tenant adds only its small share, so that everyone's small work goes on
    below the floor       nothing is accepted and no sandbox starts, so that the database has room

A share is a part of what is left above the floor, and so all the shares together never reach it.
"""

import threading
import time
from collections import Counter
from collections.abc import AsyncIterable, AsyncIterator
from pathlib import Path

from pinfold.isolation.files.space import DiskFloor
from pinfold.protocols.limits import MB
from pinfold.store.store import StorageUnavailable

SHARES = 16
#: After this long each tenant gets a new share, so that a host which stays in its headroom goes on working.
SHARE_SECONDS = 3600
#: A run's results cannot be refused. Once a tenant has used this many shares, its next runs wait instead.
SHARES_FOR_RESULTS = 2
#: One run checks the disk ten times. With this much free above the headroom, a reading is reused for this long.
PLENTY_BYTES, PLENTY_SECONDS = 4096 * MB, 0.05


class DiskSpace:
    """Shares out one filesystem's free space. It is safe to call from any thread."""

    def __init__(self, folder: Path, floor: DiskFloor, headroom_mb: int) -> None:
        self._folder = folder
        self._floor = floor
        self._headroom = headroom_mb * MB
        #: The bytes that each tenant has added since the disk was last above the headroom, or the shares were renewed.
        self._added: Counter[str] = Counter()
        self._renewed_at = time.monotonic()
        self._plenty, self._plenty_until = 0, 0.0
        self._lock = threading.RLock()  # The garbage collector may close a transfer at any line.

    def _spare(self) -> int:
        if (now := time.monotonic()) < self._plenty_until:
            return self._plenty
        try:
            spare = self._floor.spare_bytes(self._folder)
        except FileNotFoundError:
            # Whoever needs a folder that was deleted reports that. The one above it is on the same disk.
            spare = self._floor.spare_bytes(self._folder.parent)
        if spare >= self._headroom or now - self._renewed_at >= SHARE_SECONDS:
            self._added.clear()
            self._renewed_at = now
        if spare >= self._headroom + PLENTY_BYTES:
            self._plenty, self._plenty_until = spare, now + PLENTY_SECONDS
        return spare

    def shortage(self) -> str | None:
        """The cause, if the disk is below its floor."""
        return f"less than sandbox.min_free_mb, {self._floor.mb} MB, is free" if self._spare() < 0 else None

    def _refusal(self) -> StorageUnavailable:
        kept = self._floor.mb + self._headroom // MB
        return StorageUnavailable(
            f"its last {kept} MB, sandbox.min_free_mb and headroom_mb, are kept for small and accepted work"
        )

    def check_bulk(self, size: int = 0) -> None:
        """Refuse bulk data, such as an image, that would reach into the headroom."""
        if self._spare() - size < self._headroom:
            raise self._refusal()

    def check(self, tenant: str, size: int) -> None:
        spare = self._spare()
        if spare - size < self._headroom and self._added[tenant] + size > spare // SHARES:
            raise self._refusal()

    def charge(self, tenant: str, size: int) -> int:
        """Record bytes that a tenant added, and return how many count against its share."""
        if self._spare() >= self._headroom:
            return 0
        with self._lock:
            self._added[tenant] += size
        return size

    def refund(self, tenant: str, size: int) -> None:
        with self._lock:
            self._added[tenant] = max(0, self._added[tenant] - size)

    def is_overdrawn(self, tenant: str) -> bool:
        """Whether the tenant has overspent its share. It is false below the floor, where everyone waits."""
        return (
            tenant in self._added and 0 <= self._spare() * SHARES_FOR_RESULTS < self._added[tenant] * SHARES
        )


class Intake:
    """The bytes of one upload or other transfer, as they arrive."""

    def __init__(self, disk: DiskSpace, tenant: str) -> None:
        self._disk = disk
        self._tenant = tenant
        self._charged = 0

    def expect(self, size: int) -> None:
        self._disk.check(self._tenant, size)

    def add(self, size: int) -> None:
        """Count more bytes. If that raises StorageUnavailable, nothing of the transfer counts."""
        try:
            self._disk.check(self._tenant, size)
        except StorageUnavailable:
            self.undo()
            raise
        self._charged += self._disk.charge(self._tenant, size)

    async def pass_on(self, chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        async for chunk in chunks:
            self.add(len(chunk))
            yield chunk

    def undo(self) -> None:
        if self._charged:
            self._disk.refund(self._tenant, self._charged)
        self._charged = 0
