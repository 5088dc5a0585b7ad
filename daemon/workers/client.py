"""The interface of `protocols.worker`, as calls over a connection."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

import trio

from pinfold.daemon.workers.connection import Connection, Pending, WorkerGone
from pinfold.isolation.net.pairs import PairEnd
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.worker import replies
from pinfold.protocols.worker.errors import BadFiles, SandboxLost
from pinfold.protocols.worker.facts import (
    Chunk,
    FileInfo,
    LogRecord,
    Pieces,
    Posture,
    ProcessInfo,
    ProcessStatus,
    SandboxStatus,
    Statistics,
    TreeSize,
    WorkerInfo,
)
from pinfold.protocols.worker.interface import CHUNK_BYTES, Process, Sandbox, Stream
from pinfold.protocols.worker.specs import (
    CacheKey,
    CacheLimits,
    Export,
    File,
    Hold,
    Output,
    ProcessSpec,
    SandboxSpec,
    Settings,
    Source,
    TerminalSize,
)
from pinfold.protocols.worker.steps import Plan

#: A call that has seen this many workers die may be what kills them.
MAX_TRIES = 3
#: A download is written in large pieces. After this many small ones, each further one is followed by a pause.
MAX_SMALL_PIECES = 100
SMALL_BYTES, TRICKLE_PAUSE_SECONDS = 4096, 0.05


class _Stream:
    def __init__(self, connection: Connection, number: int, max_bytes: float = math.inf) -> None:
        self._connection, self._number, self._bytes_left = connection, number, max_bytes
        self._receiving: Pending | None = None

    async def receive(self) -> bytes:
        # A receive that is cancelled stays in flight for the next one, or its bytes would be lost.
        self._receiving = self._receiving or self._connection.begin(self._number, "receive")
        await self._receiving.answered.wait()
        answered, self._receiving = self._receiving, None
        self._bytes_left -= len(data := cast(bytes, answered.value()))
        # Not a reason to drop the worker: a guest's files could make an honest one send this much.
        if self._bytes_left < 0:
            raise BadFiles("The download is larger than its limit.")
        return data

    async def send(self, data: bytes) -> None:
        for start in range(0, len(data), CHUNK_BYTES):
            await self._connection.call(self._number, "send", data[start : start + CHUNK_BYTES])

    async def send_eof(self) -> None:
        await self._connection.call(self._number, "send_eof")

    def close(self) -> None:
        self._connection.tell(self._number, "close")


class _Download(_Stream):
    _small_pieces = 0
    _is_trickling = False

    async def receive(self) -> bytes:
        if self._is_trickling:
            await trio.sleep(TRICKLE_PAUSE_SECONDS)
        is_small = len(data := await super().receive()) < SMALL_BYTES
        self._small_pieces += is_small
        self._is_trickling = is_small and self._small_pieces > MAX_SMALL_PIECES
        return data


class _Remote:
    def __init__(self, connection: Connection, *target: str) -> None:
        self._connection, self._target = connection, target

    async def _call(self, method: str, *arguments: object) -> Any:
        return await self._connection.call(self._target, method, *arguments)


class _Process(_Remote):
    #: The call that spawns the process, if this daemon made that call.
    spawning: Pending | None = None
    #: The limit of each stream, if this daemon set one.
    output_bytes: int | None = None

    async def _call(self, method: str, *arguments: object) -> Any:
        try:
            return await super()._call(method, *arguments)
        except SandboxLost:
            if self.spawning and self.spawning.answered.is_set():
                self.spawning.value()  # If the spawn failed, raise that as the cause.
            raise

    async def read(
        self, output: Output, offset: int, max_bytes: int, keep_from: int, gather_seconds: float
    ) -> Chunk:
        chunk: Chunk = await self._call("read", output, offset, max_bytes, keep_from, gather_seconds)
        if chunk.data and self.output_bytes is not None and offset + len(chunk.data) > self.output_bytes:
            raise self._connection.drop("more of a process's output than its limit")
        return chunk

    async def follow(self, offset: int) -> Pieces:
        return cast(Pieces, await self._call("follow", offset))

    async def resize(self, size: TerminalSize) -> None:
        await self._call("resize", size)

    async def write(self, offset: int, data: bytes) -> bool:
        return cast(bool, await self._call("write", offset, data))

    async def close_stdin(self) -> None:
        await self._call("close_stdin")

    async def signal(self, number: int) -> None:
        await self._call("signal", number)

    async def status(self) -> ProcessStatus:
        return cast(ProcessStatus, await self._call("status"))

    async def wait(self) -> Exit:
        return cast(Exit, await self._call("wait"))


def drop_worker_of(process: Process, what_it_sent: str) -> WorkerGone:
    """Drop the worker for what a process's output held. Return the error for the caller to raise."""
    assert isinstance(process, _Process)
    return process._connection.drop(what_it_sent)


class _Sandbox(_Remote):
    async def put(self, files: Sequence[File]) -> None:
        await self._call("put", files)

    async def upload(self, name: str, offset: int, data: bytes) -> None:
        await self._call("upload", name, offset, data)

    def discard_upload(self, name: str) -> None:
        self._connection.tell(self._target, "discard_upload", name)

    async def unpack(self, folder: str, archive: Source, owner: int, max_bytes: int) -> None:
        await self._call("unpack", folder, archive, owner, max_bytes)

    async def remove(self, folder: str, paths: Sequence[str]) -> None:
        await self._call("remove", folder, paths)

    async def read_file(self, folder: str, path: str, max_bytes: int) -> bytes:
        return cast(bytes, await self._call("read_file", folder, path, max_bytes))

    async def list_files(self, folder: str, path: str, max_entries: int) -> list[FileInfo]:
        return cast(list[FileInfo], await self._call("list_files", folder, path, max_entries))

    async def find_files(self, folder: str, patterns: Sequence[str], most: int) -> list[FileInfo]:
        return cast(list[FileInfo], await self._call("find_files", folder, patterns, most))

    async def get(self, folder: str, export: Export, max_bytes: int) -> Stream:
        number = await self._call("get", folder, export, max_bytes)
        return _Download(self._connection, number, replies.max_download_bytes(folder, export, max_bytes))

    async def save_cache(self, folder: str, path: str, key: CacheKey, limit: TreeSize | None) -> bool:
        return cast(bool, await self._call("save_cache", folder, path, key, limit))

    async def spawn(self, process_id: str, spec: ProcessSpec | Plan | Hold) -> Process:
        process = _Process(self._connection, *self._target, process_id)
        process.spawning = self._connection.begin(self._target, "spawn", process_id, spec)
        process.output_bytes = spec.output_bytes if isinstance(spec, ProcessSpec) else None
        # Awaited only if it may have blobs to fetch. Otherwise the first read goes to the worker together with it.
        if process.spawning.id in self._connection.fetches:
            await self._connection.wait(process.spawning)
        return process

    async def stdio(self, process_id: str) -> Stream:
        await self._connection.wait(pending := self._connection.begin(self._target, "stdio", process_id))
        by_calls = _Stream(self._connection, pending.value())
        return PairEnd(pending.enclosed, by_calls.close) if pending.enclosed else by_calls

    async def process(self, process_id: str) -> Process | None:
        exists = await self._call("process", process_id)
        return _Process(self._connection, *self._target, process_id) if exists else None

    async def list_processes(self) -> list[ProcessInfo]:
        return cast(list[ProcessInfo], await self._call("list_processes"))

    def forget(self, process_id: str) -> None:
        self._connection.tell(self._target, "forget", process_id)

    async def listen(self, port: int) -> None:
        await self._call("listen", port)

    async def accept(self, port: int) -> Stream:
        return _Stream(self._connection, await self._call("accept", port))

    async def allow_egress(self, endpoints: Sequence[str], port: int) -> dict[str, str]:
        return cast(dict[str, str], await self._call("allow_egress", endpoints, port))

    async def refused(self, known: int, wait: bool) -> list[str]:
        return cast(list[str], await self._call("refused", known, wait))

    async def inspect(self) -> Posture:
        return cast(Posture, await self._call("inspect"))

    def stop(self, ending: Ending, detail: str | None) -> None:
        self._connection.tell(self._target, "stop", ending, detail)


class WorkerClient:
    """A client that outlasts any one connection. Its calls wait for the next, and are retried if a worker dies.

    A sandbox belongs to the connection that gave it, and raises SandboxLost once that has closed.
    """

    def __init__(self) -> None:
        self._connection: Connection | None = None
        self._connected = trio.Event()

    def use(self, connection: Connection) -> None:
        self._connection = connection
        self._connected.set()
        self._connected = trio.Event()

    @property
    def connected(self) -> bool:
        return self._connection is not None and not self._connection.closed

    async def _call_on(self, method: str, *arguments: object) -> tuple[Connection, Any]:
        for _ in range(MAX_TRIES):
            while (connection := self._connection) is None or connection.closed:
                await self._connected.wait()
            with suppress(WorkerGone):
                return connection, await connection.call((), method, *arguments)
        raise WorkerGone

    async def _call(self, method: str, *arguments: object) -> Any:
        return (await self._call_on(method, *arguments))[1]

    async def info(self) -> WorkerInfo:
        return cast(WorkerInfo, await self._call("info"))

    async def statistics(self) -> Statistics:
        return cast(Statistics, await self._call("statistics"))

    async def configure(self, settings: Settings) -> None:
        await self._call("configure", settings)

    async def logs(self) -> list[LogRecord]:
        return cast(list[LogRecord], await self._call("logs"))

    async def create(self, sandbox_id: str, spec: SandboxSpec) -> Sandbox:
        connection, _ = await self._call_on("create", sandbox_id, spec)
        return _Sandbox(connection, sandbox_id)

    async def attach(self, sandbox_id: str) -> Sandbox | None:
        connection, exists = await self._call_on("attach", sandbox_id)
        return _Sandbox(connection, sandbox_id) if exists else None

    async def renew(self, sandbox_ids: Sequence[str]) -> list[SandboxStatus]:
        return cast(list[SandboxStatus], await self._call("renew", sandbox_ids))

    def destroy(self, sandbox_id: str) -> None:
        """Destroy a sandbox. If the worker is away, the next renewal lists the sandbox, and it is destroyed then."""
        if self._connection:
            self._connection.tell((), "destroy", sandbox_id)

    async def unpack_layer(self, digest: str, limit: TreeSize) -> TreeSize:
        return cast(TreeSize, await self._call("unpack_layer", digest, limit))

    async def unpack_progress(self, digest: str) -> int:
        return cast(int, await self._call("unpack_progress", digest))

    async def load_image(self, digest: str) -> None:
        await self._call("load_image", digest)

    async def prune_images(self, removed: Sequence[str], wanted_blobs: Sequence[str]) -> None:
        await self._call("prune_images", removed, wanted_blobs)

    async def has_cache(self, key: CacheKey) -> bool:
        return cast(bool, await self._call("has_cache", key))

    async def fill_cache(self, key: CacheKey, archive: bytes) -> None:
        await self._call("fill_cache", key, archive)

    async def trim_cache(self, group: str, limits: CacheLimits) -> None:
        await self._call("trim_cache", group, limits)
