"""How many transfers of workspaces a tenant may have at once."""

import io
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import IO, Any
from weakref import WeakSet

import trio

from pinfold.daemon.services.disk import DiskSpace, Intake
from pinfold.protocols.keyed import ByKey
from pinfold.protocols.problems import Problem

#: For each tenant. Each transfer holds a copy on the scratch disk, so that a slow peer holds up no session.
MAX_TRANSFERS = 16
MAX_PARALLEL_READS = 2


class _Spool(io.BufferedRandom):
    """A temporary file that counts against its tenant's share of the disk for as long as it lasts."""

    def __init__(self, folder: Path, intake: Intake) -> None:
        self._intake = intake
        super().__init__(tempfile.TemporaryFile(dir=folder, buffering=0))  # noqa: SIM115

    def write(self, data: Any, /) -> int:
        self._intake.add(len(data))
        return super().write(data)

    def close(self) -> None:
        self._intake.undo()
        super().close()


class Transfers:
    def __init__(self, folder: Path, disk: DiskSpace) -> None:
        self.folder = folder
        self.disk = disk
        #: A semaphore for each tenant, held while a workspace is read.
        self.readers = ByKey[str, trio.Semaphore](lambda: trio.Semaphore(MAX_PARALLEL_READS))
        self._spools: defaultdict[str, WeakSet[IO[bytes]]] = defaultdict(WeakSet)

    def spool(self, tenant: str) -> IO[bytes]:
        """A temporary file, which counts as a transfer until it is closed."""
        if sum(not file.closed for file in self._spools[tenant]) >= MAX_TRANSFERS:
            detail = (
                f"The tenant has {MAX_TRANSFERS} workspace transfers in progress. Retry when one is done."
            )
            raise Problem(429, "too_many_transfers", detail, retry_after=1)
        self._spools[tenant].add(file := _Spool(self.folder, Intake(self.disk, tenant)))
        return file
