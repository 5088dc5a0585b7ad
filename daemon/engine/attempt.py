"""One sandbox's life, as a driver sees it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import trio

from pinfold.daemon.engine.checkpoints import Checkpoints, Write
from pinfold.daemon.engine.output import Output
from pinfold.daemon.services.blobs import Blobs, source_of
from pinfold.daemon.workers.registry import Member
from pinfold.protocols.api.runs import Evidence
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.limits import MB
from pinfold.protocols.oci.images import ImageDefaults
from pinfold.protocols.worker.interface import Process, Sandbox
from pinfold.protocols.worker.specs import File, Hold, ProcessSpec, StoredBlob
from pinfold.protocols.worker.steps import Plan
from pinfold.scheduler.leases import Lease
from pinfold.store.blobs import Blob
from pinfold.store.events import NewEvent
from pinfold.store.runs import RunRecord

#: The id of the process whose ending is the attempt's.
MAIN_PROCESS = "main"
#: Small files go to the worker together, about this much at a time.
PUT_BYTES = MB
#: Each range that its worker fetches moves an attempt's deadline by only this much, so that a trickle cannot hold it.
SECONDS_PER_RANGE = 30
_LOG_KEY = "log"


class Recalled(Exception):
    """The setback of an attempt whose worker went away before its guest was launched."""


class FilesWait(NamedTuple):
    """How long a lost attempt waits for the remote worker that has its files."""

    #: On trio's clock.
    deadline: float
    #: The same moment as a timestamp, to show.
    until: str


class Attempt:
    """One try at a run, with its sandbox's id.

    Its lease is renewed only until `deadline`, so no step hangs for ever.
    """

    #: Set once the lease is committed.
    run: RunRecord
    #: Set by `begin`.
    output: Output
    #: Set before a driver's `run`, but not its `resume`.
    image: ImageDefaults

    def __init__(
        self,
        attempt_id: str,
        lease: Lease,
        worker: Member,
        blobs: Blobs,
        checkpoints: Checkpoints,
        step_seconds: Callable[[], float],
    ) -> None:
        self.id = attempt_id
        self.lease = lease
        #: Only the engine uses this. A driver sees only its sandbox.
        self.worker = worker
        self.tenant = lease.ticket.tenant
        self._blobs = blobs
        self._checkpoints = checkpoints
        self._step_seconds = step_seconds
        #: The run's inputs, if they are still in memory from its admission. By digest.
        self.inputs: Mapping[str, Blob] = {}
        #: What the guest left, to be referred to with the outcome.
        self.kept: list[Blob] = []
        #: Events to share the commit of the outcome.
        self.last_events: list[NewEvent] = []
        self.box: Sandbox | None = None
        self.process: Process | None = None
        #: True once the guest may have run.
        self.launched = False
        self.stopped: Exit | None = None
        #: Set if the host failed and no guest ran. The run then waits, and the attempt does not count.
        self.setback: BaseException | None = None
        #: Set if its worker could not start its guest. Another worker may be able to.
        self.refusal: BaseException | None = None
        #: True once the attempt's lease has run out.
        self.expired = False
        #: False once its session or sandbox is being deleted.
        self.files_wanted = True
        self.files_wait: FilesWait | None = None
        self._given_up, self._reaching = False, trio.CancelScope()
        self.leased_at = trio.current_time()
        #: Cancel scopes around the driver's work, and around what is done ahead of the lease's commit.
        self.scope, self.ahead = trio.CancelScope(), trio.CancelScope()
        #: For a lease that is granted with its run's admission: set once that has committed, or has failed.
        self.settled = trio.Event()
        #: Set once a driver that resumes can answer for its run. A new daemon serves no request until then.
        self.resumed = trio.Event()
        self.allow(0)

    def begin(self, run: RunRecord, checkpoint: Mapping[str, Any]) -> None:
        async def publish(event: NewEvent, log_bytes: int) -> None:
            await self._checkpoints.save(run, [event], {_LOG_KEY: log_bytes}, wait_for_disk=False)

        self.run = run
        self.output = Output(publish, run.seal, checkpoint.get(_LOG_KEY, 0))

    def allow(self, seconds: float) -> None:
        """Set the deadline to `seconds` from now, plus one ordinary step. `spawn` does this for its process."""
        self.deadline = trio.current_time() + seconds + self._step_seconds()

    def note_fetch(self) -> None:
        """Move the deadline, to at most one step from now, because the worker has fetched more of what it needs."""
        moved = min(self.deadline + SECONDS_PER_RANGE, trio.current_time() + self._step_seconds())
        self.deadline = max(self.deadline, moved)

    async def blob(self, digest: str) -> Blob:
        """Get one of the run's inputs, sealed or not."""
        return self.inputs.get(digest) or await self._blobs.get(self.tenant, digest, sealed_too=True)

    async def source(self, digest: str) -> bytes | StoredBlob:
        """An input, in the form that a sandbox takes."""
        return source_of(await self.blob(digest))

    async def put(self, box: Sandbox, files: Iterable[File]) -> None:
        """Put files into the sandbox. Each large file gets a whole step's time."""
        batch, size = [], 0
        for file in files:
            batch.append(file)
            size += len(file.content) if isinstance(file.content, bytes) else PUT_BYTES
            if size >= PUT_BYTES:
                await box.put(batch)
                self.allow(0)
                batch, size = [], 0
        if batch:
            await box.put(batch)

    async def spawn(self, box: Sandbox, spec: ProcessSpec | Plan | Hold) -> Process:
        await trio.lowlevel.checkpoint_if_cancelled()
        self.allow(spec.wall_seconds)
        self.launched = True
        self.process = await box.spawn(MAIN_PROCESS, spec)
        self.allow(spec.wall_seconds)  # Its inputs may have taken long to fetch.
        return self.process

    async def follow(self, process: Process) -> Exit:
        """Put the process's output in the log, until it ends. Give it `output_bytes=MAX_LOG_BYTES`."""
        self.resumed.set()
        exit = await self.output.follow(process)
        self.allow(0)
        return exit

    async def save(
        self, batch: Sequence[NewEvent], changes: Mapping[str, Any], also: Sequence[Write] = ()
    ) -> None:
        """Add to the run's event stream, and change the checkpoint that `resume` gets, in one commit."""
        await self._checkpoints.save(self.run, batch, changes, also, wait_for_disk=True)

    def keep(self, path: str, blob: Blob) -> Evidence:
        """Keep a staged blob with the run. It is shown only if the result is in the report's `evidence`."""
        self.kept.append(blob)
        return Evidence(path=path, content_hash=blob.digest, size_bytes=blob.size)

    def stop(self, ending: Ending, detail: str | None = None, *, at_once: bool = False) -> None:
        """Kill the guest. Unless `at_once`, a driver whose guest has started goes on, and sees the ending."""
        # Until a new daemon has attached, no earlier stop has been carried out.
        unattached = self.launched and self.box is None
        if self.stopped is None or (unattached and ending is Ending.LOST):
            self.stopped = Exit(ending, detail=detail)
        if self.box is not None:
            self.box.stop(ending, detail)
        if at_once or not self.launched:
            self.ahead.cancel()
            self.scope.cancel()

    def recall(self, detail: str) -> None:
        """Give its run back to the queue, unless its guest may have run."""
        if not (self.launched or self.stopped):
            self.setback = Recalled(detail)
            self.stop(Ending.LOST, detail)

    def give_up(self) -> None:
        """Stop waiting for the attempt's worker, even for its files."""
        self._given_up = True
        self._reaching.cancel()

    @contextmanager
    def reaching_worker(self) -> Iterator[None]:
        """Wrap calls to the worker that are made after the attempt was stopped, so that `give_up` cancels them."""
        with trio.CancelScope() as self._reaching:
            if self._given_up:
                self._reaching.cancel()
            yield
