"""Unpack layers in worker processes: each layer once, a few at a time, and never for ever."""

import errno
import json
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from weakref import WeakValueDictionary

import trio

from pinfold.isolation.files import safe_paths
from pinfold.isolation.files.tar_stream import BadImage
from pinfold.isolation.images.depot import Depot
from pinfold.isolation.images.layer import Size, Unpacked

#: At least two, so that one large layer does not keep every small image waiting.
MAX_WORKERS = max(2, min(len(os.sched_getaffinity(0)), 8))
POLL_SECONDS = 0.1
#: A worker reads its blob in steps, and one step of a well-packed layer may be many thousand files.
STALL_SECONDS = 600


class Unpacker:
    def __init__(self, depot: Depot, min_free_bytes: int) -> None:
        self._depot = depot
        self._min_free_bytes = min_free_bytes
        self._workers = trio.Semaphore(MAX_WORKERS)
        self._layers: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()
        #: Held while a layer gets its name, which takes several steps.
        self.keeping = trio.Lock()

    def check_room(self, folder: Path) -> None:
        """Images stop short of the end of the disk, which the database needs."""
        if shutil.disk_usage(folder).free < self._min_free_bytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    async def unpack(self, digest: str, room: Callable[[], Size], report: Callable[[int], None]) -> Unpacked:
        """`room` gives what is left of the image's limits. `report` is told how much of the blob is read."""
        async with self._layers.setdefault(digest, trio.Lock()):
            if unpacked := await trio.to_thread.run_sync(self._depot.unpacked, digest):
                return unpacked
            async with self._workers:
                folder = self._depot.new_folder()
                try:
                    unpacked = await self._work(digest, folder, room(), report)
                    async with self.keeping:
                        await trio.to_thread.run_sync(self._depot.keep_layer, digest, folder, unpacked)
                finally:
                    with trio.CancelScope(shield=True):
                        await trio.to_thread.run_sync(safe_paths.remove, folder)
        return unpacked

    async def _work(self, digest: str, folder: Path, limit: Size, report: Callable[[int], None]) -> Unpacked:
        command = [sys.executable, "-P", "-m", f"{__package__}.unpack_process", str(folder)]
        command += [str(limit.bytes), str(limit.files)]
        trouble = None
        with self._depot.blob(digest).open("rb", buffering=0) as blob:
            async with trio.open_nursery() as nursery:

                async def watch() -> None:
                    nonlocal trouble
                    trouble = await self._watch(blob.fileno(), report)
                    nursery.cancel_scope.cancel()

                nursery.start_soon(watch)
                worker = await trio.run_process(command, stdin=blob, capture_stdout=True, check=False)
                nursery.cancel_scope.cancel()
        if trouble:
            raise trouble
        if worker.returncode != 0:
            raise OSError(errno.EIO, f"the unpacking process ended with status {worker.returncode}")
        answer = json.loads(worker.stdout)
        if "refused" in answer:
            raise BadImage(f"layer {digest} is refused: {answer['refused']}")
        if "errno" in answer:
            raise OSError(answer["errno"], os.strerror(answer["errno"]))
        return Unpacked(answer["diff_id"], Size(answer["bytes"], answer["files"]))

    async def _watch(self, blob: int, report: Callable[[int], None]) -> OSError:
        """The worker shares the blob's file offset, which is therefore its progress."""
        seen, moved_at = 0, trio.current_time()
        while trio.current_time() < moved_at + STALL_SECONDS:
            try:
                self.check_room(self._depot.layers)
            except OSError as error:
                return error
            if (offset := os.lseek(blob, 0, os.SEEK_CUR)) != seen:
                seen, moved_at = offset, trio.current_time()
                report(offset)
            await trio.sleep(POLL_SECONDS)
        return OSError(errno.ETIMEDOUT, f"unpacking made no progress for {STALL_SECONDS} seconds")
