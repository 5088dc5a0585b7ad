"""Unpack layers in processes of their own: each layer once, a few at a time, and never for ever."""

import errno
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

import trio

from pinfold.isolation.files import safe_paths
from pinfold.isolation.files.space import DiskFloor
from pinfold.isolation.images.layer import Unpacked
from pinfold.isolation.images.layer_cache import LayerCache
from pinfold.protocols.keyed import ByKey
from pinfold.protocols.worker.errors import BadImage
from pinfold.protocols.worker.facts import TreeSize

#: At least two, so that one large layer does not keep every small image waiting.
MAX_PROCESSES = max(2, min(len(os.sched_getaffinity(0)), 8))
POLL_SECONDS = 0.1
#: A process reads its blob in steps, and one step of a well-packed layer may be many thousand files.
STALL_SECONDS = 600


class Unpacker:
    def __init__(self, cache: LayerCache, blob: Callable[[str], Path], floor: DiskFloor) -> None:
        self._cache = cache
        self._blob = blob
        self._floor = floor
        self._processes = trio.Semaphore(MAX_PROCESSES)
        self._layers = ByKey[str, trio.Lock](trio.Lock)
        #: Held while a layer gets its name, which takes several steps.
        self.keeping = trio.Lock()
        #: How much has been read of each blob that is being unpacked.
        self.progress: dict[str, int] = {}

    async def unpack(self, digest: str, limit: TreeSize) -> Unpacked:
        async with self._layers[digest]:
            if unpacked := await trio.to_thread.run_sync(self._cache.unpacked, digest):
                return unpacked
            async with self._processes:
                folder = self._cache.new_folder()
                try:
                    unpacked = await self._run(digest, folder, limit)
                    async with self.keeping:
                        await trio.to_thread.run_sync(self._cache.keep_layer, digest, folder, unpacked)
                finally:
                    self.progress.pop(digest, None)
                    with trio.CancelScope(shield=True):
                        await trio.to_thread.run_sync(safe_paths.remove, folder)
        return unpacked

    async def _run(self, digest: str, folder: Path, limit: TreeSize) -> Unpacked:
        command = [sys.executable, "-P", "-m", f"{__package__}.unpack_process", str(folder)]
        command += [str(limit.bytes), str(limit.files)]
        trouble = None
        with self._blob(digest).open("rb", buffering=0) as blob:
            async with trio.open_nursery() as nursery:

                async def watch() -> None:
                    nonlocal trouble
                    trouble = await self._watch(digest, blob.fileno())
                    nursery.cancel_scope.cancel()

                nursery.start_soon(watch)
                process = await trio.run_process(command, stdin=blob, capture_stdout=True, check=False)
                nursery.cancel_scope.cancel()
        if trouble:
            raise trouble
        if process.returncode != 0:
            raise OSError(errno.ECHILD, f"the unpacking process ended with status {process.returncode}")
        answer = json.loads(process.stdout)
        if "refused" in answer:
            raise BadImage(f"layer {digest} is refused: {answer['refused']}")
        if "errno" in answer:
            raise OSError(answer["errno"], os.strerror(answer["errno"]))
        return Unpacked(answer["diff_id"], TreeSize(answer["bytes"], answer["files"]))

    async def _watch(self, digest: str, blob: int) -> OSError:
        """Track progress by the blob's file offset, which the process shares.

        Return an error on a stall or a full disk.
        """
        moved_at = trio.current_time()
        while trio.current_time() < moved_at + STALL_SECONDS:
            if self._floor.reached(self._cache.folder):
                return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if (offset := os.lseek(blob, 0, os.SEEK_CUR)) != self.progress.get(digest):
                self.progress[digest], moved_at = offset, trio.current_time()
            await trio.sleep(POLL_SECONDS)
        return OSError(errno.ETIMEDOUT, f"unpacking made no progress for {STALL_SECONDS} seconds")
