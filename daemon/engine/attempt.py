"""One sandbox's life, as a driver sees it."""

import logging
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import trio

from pinfold.daemon.config.host import SchedulerSettings
from pinfold.daemon.engine.output import Output
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.events import EventLog
from pinfold.daemon.services.images.catalog import Images
from pinfold.isolation.linux.errors import StartError
from pinfold.isolation.linux.image import Image
from pinfold.isolation.linux.layout import Layout
from pinfold.isolation.worker.sandbox import Sandbox
from pinfold.isolation.worker.worker import Host
from pinfold.protocols.api.runs import Evidence
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.exception_groups import first_error
from pinfold.protocols.ids import new_id
from pinfold.protocols.problems import Problem
from pinfold.scheduler.leases import Lease
from pinfold.store.blobs import Blob
from pinfold.store.events import NewEvent
from pinfold.store.runs import Report, RunRecord
from pinfold.store.store import StorageUnavailable

log = logging.getLogger(__name__)


class Attempt:
    """Its lease is renewed only until `deadline`, so no step can hang for ever."""

    #: These three are set once the lease is committed, before a driver sees the attempt.
    run: RunRecord
    image: Image
    output: Output

    def __init__(
        self,
        lease: Lease,
        host: Host,
        images: Images,
        blobs: Blobs,
        events: EventLog,
        settings: Callable[[], SchedulerSettings],
    ) -> None:
        self.id = new_id("att")
        self._host = host
        self._images = images
        self._blobs = blobs
        self._events = events
        self._settings = settings
        self.lease = lease
        self.tenant = lease.ticket.tenant
        self.box: Sandbox | None = None
        #: What the guest left, to be referred to with the outcome.
        self.kept: list[Blob] = []
        #: The run's inputs, if they are still in memory from its admission.
        self.inputs: Sequence[Blob] = ()
        self.stopped: Exit | None = None
        self._scope = trio.CancelScope()
        self._launched = False
        self.allow(0)

    def allow(self, seconds: float) -> None:
        """From now, take up to `seconds` and one ordinary step. `execute` does this for its program."""
        self.deadline = trio.current_time() + seconds + self._settings().step_seconds

    async def sandbox(self, layout: Layout) -> Sandbox:
        """The attempt's one sandbox, with empty folders. The engine removes it after the outcome."""
        self.box = await self._host.prepare(self.tenant, self.image, self.run.shape, layout)
        return self.box

    async def blob(self, digest: str) -> Blob:
        """An input, sealed or not. `Blobs.copy` puts it in the sandbox."""
        at_hand = next((blob for blob in self.inputs if blob.digest == digest), None)
        return at_hand or await self._blobs.get(self.tenant, digest, sealed_too=True)

    async def start(self, argv: Sequence[str], env: Mapping[str, str], cwd: str, timeout: float) -> Sandbox:
        """For a driver that talks to the guest itself, and then awaits `box.wait`."""
        assert self.box is not None, "ask for a sandbox first"
        self.allow(timeout)
        await self.box.start(argv, env, cwd)
        self._launched = True
        return self.box

    async def execute(
        self, argv: Sequence[str], env: Mapping[str, str], cwd: str, timeout: float, stdin: Blob | None = None
    ) -> Exit:
        """Run the program to its end, with its output in the log. `stdin` needs an interactive layout."""
        box = await self.start(argv, env, cwd, timeout)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.output.drain, box.stdout)
            if stdin is not None:
                nursery.start_soon(self.output.drain, box.stderr)
                nursery.start_soon(self._feed, box, stdin)
            exit = await box.wait(timeout)
        self.allow(0)
        return exit

    async def _feed(self, box: Sandbox, stdin: Blob) -> None:
        # A guest need not read its input.
        with (
            suppress(trio.BrokenResourceError, trio.ClosedResourceError),
            self._blobs.open(stdin) as file,
        ):
            while chunk := await trio.to_thread.run_sync(file.read, 1 << 18):
                await box.stdin.send_all(chunk)
            await box.stdin.aclose()

    def keep(self, path: str, blob: Blob) -> Evidence:
        """Keep a staged blob with the run. It is shown only if the result is in the report's `evidence`."""
        self.kept.append(blob)
        return Evidence(path=path, content_hash=blob.digest, size_bytes=blob.size)

    async def publish(self, *batch: NewEvent) -> None:
        """Add to the run's event stream."""
        await self._events.publish(self.tenant, self.run.id, *batch)

    def stop(self, ending: Ending, detail: str | None = None, *, at_once: bool = False) -> None:
        """Kill the guest. A driver whose guest has started goes on, unless `at_once`, and sees the ending."""
        self.stopped = self.stopped or Exit(ending, detail=detail)
        if self.box is not None:
            self.box.stop(ending, detail)
        if at_once or not self._launched:
            self._scope.cancel()

    async def perform(
        self,
        run: RunRecord,
        drive: Callable[[], Awaitable[Report]],
        report_for_exit: Callable[[Exit], Report],
    ) -> Report:
        """The engine's side. When this returns, the guest is dead."""
        self.run = run
        self.output = Output(self.publish, run.seal)
        report = None
        try:
            with self._scope:
                # With a spare at hand, nothing else would notice a cancel before the guest starts.
                await trio.lowlevel.checkpoint_if_cancelled()
                self.image = self._images.get(run.runner) or await self._images.ready(run.runner)
                report = await drive()
        except Exception as error:
            self.stopped = self.stopped or _exit_for(first_error(error), run)
        if self.box is not None and self._launched:
            self.box.stop(Ending.LOST)
            usage = (await self.box.wait(math.inf)).usage
            self.stopped = self.stopped and replace(self.stopped, usage=usage)
        if report is None:
            assert self.stopped is not None
            self.kept.clear()
            report = report_for_exit(self.stopped)
        return replace(report, log_truncated=report.log_truncated or self.output.truncated)


def _exit_for(error: BaseException, run: RunRecord) -> Exit:
    if isinstance(error, StorageUnavailable):
        return Exit(Ending.LOST, detail=error.detail)
    if isinstance(error, Problem | StartError):
        return Exit(Ending.FAILED_TO_START, detail=str(error))
    log.error("an attempt failed in the daemon", exc_info=error, extra={"fields": {"run": run.id}})
    return Exit(Ending.LOST, detail="The daemon failed while attending the run; its log has the cause.")
