"""The disk's side of every request: its body needs room, and what it refused or deleted is freed at once."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from pinfold.daemon.http.call import Call
from pinfold.daemon.http.connection import exits_of
from pinfold.daemon.http.routes import READ
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.disk import DiskSpace, Intake
from pinfold.daemon.services.tasks import Tasks
from pinfold.protocols.problems import Problem
from pinfold.store.store import StorageUnavailable

#: A JSON body of this size is never refused for want of room, since it may be a cancel or an answer.
TINY_BYTES = 4096


class Storing:
    def __init__(self, disk: DiskSpace, blobs: Blobs, tasks: Tasks) -> None:
        self._disk = disk
        self._blobs = blobs
        self._tasks = tasks

    @asynccontextmanager
    async def around(self, call: Call) -> AsyncIterator[None]:
        """Wrap a route's handler, in its task. A JSON body has been read by now, and an upload has not."""
        intake = Intake(self._disk, call.tenant)
        if call.route.upload and not call.route.passes_through:
            intake.expect(call.request.content_length or 0)
            call.on_chunk = intake.add
        elif call.body_bytes > TINY_BYTES and call.route.scopes != READ:
            intake.add(call.body_bytes)
        # Hold the blobs until the reply is over, since it may be a download.
        exits_of(call.request).enter_context(self._blobs.holding(self._free))
        try:
            yield
        except Problem:
            intake.undo()
            raise
        if call.route.method == "DELETE":
            with suppress(StorageUnavailable):  # The next sweep does it.
                await self._blobs.reclaim()

    def _free(self, digests: list[str]) -> None:
        self._tasks.spawn(self._blobs.free, digests)
