"""Each tenant's layer cache: buildah's storage, kept from one build to the next.

    cache/builds/TENANT      idle
    cache/builds/.ATTEMPT    lent to that attempt, or litter from a crash

A build has its cache to itself, so a tenant's second build at the same moment starts with an empty one.
A RUN step can write to the cache, so its content is hostile and is never shared between tenants.
"""

import os
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import trio

from pinfold.isolation.files import safe_paths
from pinfold.isolation.files.ids import host_id

#: What a build adds counts against its disk. A cache that has grown past this much of that disk is dropped.
MAX_DISK_FRACTION = 0.5
MAX_ENTRIES = 300_000
BLOCK_BYTES = 512


@dataclass(slots=True)
class Loan:
    tenant: str
    folder: Path
    #: Another build has asked for an empty cache since, so this one must not come back.
    outdated: bool = False
    #: Set once buildah has ended by itself. After a kill, its storage may be half written.
    sound: bool = False

    def has_base(self, image_id: str) -> bool:
        try:
            safe_paths.read_file(self.folder, f"loaded/{image_id}", 0)
        except (OSError, safe_paths.UnsafePath):
            return False
        return True


def _fits(folder: Path, disk_bytes: int) -> bool:
    try:
        used = sum(entry.status.st_blocks for entry in safe_paths.walk(folder, max_entries=MAX_ENTRIES))
    except (OSError, safe_paths.UnsafePath):
        return False
    return used * BLOCK_BYTES <= disk_bytes * MAX_DISK_FRACTION


class LayerCaches:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        #: By folder name.
        self._lent: dict[str, Loan] = {}
        #: Held to move an idle cache.
        self._moving = threading.Lock()

    @asynccontextmanager
    async def lend(self, tenant: str, attempt: str, disk_bytes: int, *, empty: bool) -> AsyncIterator[Loan]:
        """The guest must be dead before the block ends."""
        idle, loan = self._folder / tenant, Loan(tenant, self._folder / f".{attempt}")
        for other in self._lent.values():
            other.outdated |= empty and other.tenant == tenant
        self._lent[loan.folder.name] = loan
        try:
            await trio.to_thread.run_sync(self._take, idle, loan.folder, empty)
            yield loan
        finally:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(self._give_back, idle, loan, disk_bytes)
            del self._lent[loan.folder.name]

    def _take(self, idle: Path, lent: Path, empty: bool) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            with self._moving:
                idle.rename(lent)
            if not empty:
                return
            safe_paths.remove(lent)
        lent.mkdir()
        os.chown(lent, host_id(0), host_id(0))

    def _give_back(self, idle: Path, loan: Loan, disk_bytes: int) -> None:
        if loan.sound and _fits(loan.folder, disk_bytes):
            # This fails if another build gave one back first, and that one stays.
            with suppress(OSError), self._moving:
                if not loan.outdated:
                    os.utime(loan.folder)
                    loan.folder.rename(idle)
        safe_paths.remove(loan.folder)

    def sweep(self, max_idle_seconds: float) -> None:
        """Remove litter, and the caches that no build has used for so long. Blocks."""
        for path in list(self._folder.glob("*")):
            with suppress(FileNotFoundError):
                if path.name.startswith("."):
                    if path.name not in self._lent:
                        safe_paths.remove(path)
                elif time.time() - path.stat().st_mtime > max_idle_seconds:
                    # Renamed first, so that no build can take half of it.
                    safe_paths.remove(path.rename(path.with_name(f".{path.name}.{time.time_ns()}")))
