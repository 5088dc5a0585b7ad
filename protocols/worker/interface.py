"""A worker, as the daemon sees it. tests/isolation/worker/test_contract.py holds every implementation to this.

The daemon chooses ids and offsets, so a repeated call is harmless, and a daemon that starts again can go on
where the last one stopped. A method that is not async gives no answer, and takes effect before any later call.
Any call may raise `SandboxLost`.
"""

from collections.abc import Sequence
from typing import Protocol

from pinfold.protocols.endings import Ending, Exit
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

#: The most that one `Stream.receive`, `Process.read` or `Sandbox.upload` carries, and one message of a `Stream.send`.
CHUNK_BYTES = 512 * 1024


class Stream(Protocol):
    """A connection, a download or a tool's stdio. It ends with its sandbox, and with the daemon that opened it."""

    async def receive(self) -> bytes:
        """Wait for the next bytes. An empty result marks the end."""

    async def send(self, data: bytes) -> None: ...

    async def send_eof(self) -> None: ...

    def close(self) -> None: ...


class Process(Protocol):
    """A process in a sandbox. The worker enforces its limits and holds its output, whether or not anyone is waiting."""

    async def read(
        self, output: Output, offset: int, max_bytes: int, keep_from: int, gather_seconds: float
    ) -> Chunk:
        """Wait for output at `offset`, or for the end. Once there is some, wait up to `gather_seconds` for more.

        Output before `keep_from` is dropped, and cannot be read again.
        """

    async def follow(self, offset: int) -> Pieces:
        """Wait for what its journal has from `offset` on, or for the end. The oldest may have been dropped."""

    async def resize(self, size: TerminalSize) -> None: ...

    async def write(self, offset: int, data: bytes) -> bool:
        """Write the part of `data` that stdin does not have yet. Return False if the process no longer reads it."""

    async def close_stdin(self) -> None: ...

    async def signal(self, number: int) -> None: ...

    async def status(self) -> ProcessStatus: ...

    async def wait(self) -> Exit: ...


class Sandbox(Protocol):
    """One sandbox. A `folder` is the path of one of its mounts.

    Files are reached from outside, never through a link.
    """

    async def put(self, files: Sequence[File]) -> None:
        """Write inputs. Raises HostDiskFull if the disk has no room now, and StartError if it never will."""

    async def upload(self, name: str, offset: int, data: bytes) -> None:
        """Add to the source `Upload(name)`, which the guest cannot see."""

    def discard_upload(self, name: str) -> None: ...

    async def unpack(self, folder: str, archive: Source, owner: int, max_bytes: int) -> None:
        """Lay a tar over a folder. It never replaces a mount, and leaves out what would go in a read-only one.

        Raises BadFiles. Once a process has been spawned it may raise OverQuota, and then changes nothing.
        """

    async def remove(self, folder: str, paths: Sequence[str]) -> None: ...

    async def read_file(self, folder: str, path: str, max_bytes: int) -> bytes:
        """Read a whole file. Raises NoSuchFile, or BadFiles if it is over `max_bytes` or is not a regular file."""

    async def list_files(self, folder: str, path: str, max_entries: int) -> list[FileInfo]:
        """List all beneath `path`, in name order, with paths relative to `folder`. Raises NoSuchFile or BadFiles."""

    async def find_files(self, folder: str, patterns: Sequence[str], most: int) -> list[FileInfo]:
        """List up to `most` matches, in name order, without folders. `protocols/workspace/globs.py` has the rules."""

    async def get(self, folder: str, export: Export, max_bytes: int) -> Stream:
        """Start a download. Its `receive` raises NoSuchFile, or BadFiles once the files pass `max_bytes`."""

    async def save_cache(self, folder: str, path: str, key: CacheKey, limit: TreeSize | None) -> bool:
        """End the guest, and move a folder to the cache. False if it is over `limit` or outdated, or too late."""

    async def spawn(self, process_id: str, spec: ProcessSpec | Plan | Hold) -> Process:
        """Start a process. A command that cannot run is reported as an ending, not raised.

        This need not wait for the worker, so the first call on the process may raise what this would have.
        """

    async def stdio(self, process_id: str) -> Stream:
        """Reach the stdin and stdout of a run of the file tool, which its `write` and `read` do not.

        `send` raises StreamBroken once the tool has ended. `forget` closes the stream too.
        """

    async def process(self, process_id: str) -> Process | None: ...

    async def list_processes(self) -> list[ProcessInfo]:
        """List the processes, oldest first, including those that have ended."""

    def forget(self, process_id: str) -> None:
        """Kill a process if it runs, and drop it with its output. It need not exist."""

    async def listen(self, port: int) -> None:
        """Listen on the guest's 127.0.0.1. Its connections wait until they are accepted, however long."""

    async def accept(self, port: int) -> Stream: ...

    async def allow_egress(self, endpoints: Sequence[str], port: int) -> dict[str, str]:
        """Serve a proxy to these `host:port`s on `port`, or on any free port if that is 0.

        Return the environment variables that point at the proxy, and at the operator's certificate authorities unless
        the image names its own.
        """

    async def refused(self, known: int, wait: bool) -> list[str]:
        """The endpoints that the proxy has refused, after the first `known`. With `wait`, at least one."""

    async def inspect(self) -> Posture: ...

    def stop(self, ending: Ending, detail: str | None) -> None:
        """Kill every process, for good. Those that had ended keep their endings, and the files stay."""


class Worker(Protocol):
    async def info(self) -> WorkerInfo: ...

    async def statistics(self) -> Statistics: ...

    async def configure(self, settings: Settings) -> None: ...

    async def logs(self) -> list[LogRecord]:
        """Wait for what the worker has logged since the last call."""

    async def create(self, sandbox_id: str, spec: SandboxSpec) -> Sandbox:
        """Create a sandbox that has run nothing, with a new lease. Raises StartError."""

    async def attach(self, sandbox_id: str) -> Sandbox | None: ...

    async def renew(self, sandbox_ids: Sequence[str]) -> list[SandboxStatus]:
        """Renew these leases, unless they have run out. Lists every sandbox that was not destroyed."""

    def destroy(self, sandbox_id: str) -> None:
        """Kill its guest, and remove it with its files. It need not exist."""

    async def unpack_layer(self, digest: str, limit: TreeSize) -> TreeSize:
        """Unpack a layer, so that it is ready to mount. Raises BadImage."""

    async def unpack_progress(self, digest: str) -> int:
        """How many of a layer's packed bytes have been read, while it is being unpacked."""

    async def load_image(self, digest: str) -> None:
        """Check that an image can run. Raises BadImage."""

    async def prune_images(self, removed: Sequence[str], wanted_blobs: Sequence[str]) -> None:
        """Let go of the `removed` images, and of every layer that is not among `wanted_blobs`."""

    async def has_cache(self, key: CacheKey) -> bool:
        """Whether the cache has this folder. Asking counts as a use."""

    async def fill_cache(self, key: CacheKey, archive: bytes) -> None:
        """Make a folder of the cache from a small tar, unless the key is taken."""

    async def trim_cache(self, group: str, limits: CacheLimits) -> None:
        """Remove folders that are too old, then the least recently used until the group is within its limits."""
