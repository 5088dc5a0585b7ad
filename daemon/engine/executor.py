"""Takes one attempt from its lease to a report, whatever happens to its driver, its guest or the worker."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import trio

from pinfold.daemon.engine.attempt import MAIN_PROCESS, Attempt, FilesWait
from pinfold.daemon.engine.drivers import Driver, UnreadableRun
from pinfold.daemon.engine.renewals import Listing
from pinfold.daemon.services.images.catalog import Images
from pinfold.daemon.workers.fetches import noting_progress
from pinfold.isolation.files.faults import blame_host
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.exception_groups import first_error
from pinfold.protocols.limits import Kind
from pinfold.protocols.model import timestamp
from pinfold.protocols.problems import Problem
from pinfold.protocols.worker.errors import HostFault, HostUnavailable, SandboxLost, StartError, WorkerError
from pinfold.protocols.worker.interface import Sandbox
from pinfold.store.runs import Report, RunRecord
from pinfold.store.store import StorageUnavailable

log = logging.getLogger(__name__)

INTERRUPTED = Exit(Ending.LOST, detail="The daemon stopped while the run was in progress.")
#: A worker may die again while the files that the last one left are being saved.
SALVAGE_TRIES = 5

#: What an attempt has still to do.
Work = Callable[[], Awaitable[Report]]


class Executor:
    def __init__(
        self, images: Images, drivers: Mapping[str, Driver[Any]], files_wait_seconds: Callable[[], float]
    ) -> None:
        self._images = images
        self._drivers = drivers
        self._files_wait_seconds = files_wait_seconds

    def _load(self, run: RunRecord) -> tuple[Driver[Any], Any]:
        if (driver := self._drivers.get(run.driver)) is None:
            raise UnreadableRun(f"there is no driver {run.driver!r}")
        return driver, driver.read_spec(run)

    def report_without_attempt(self, run: RunRecord, exit: Exit) -> Report:
        driver = self._drivers.get(run.driver)
        return driver.report_for_exit(exit) if driver else Report(exit)

    def has_files(self, attempt: Attempt) -> bool:
        """Whether its worker may hold files that are wanted, and that exist nowhere else."""
        driver = self._drivers.get(attempt.run.driver) if attempt.launched else None
        return bool(driver and driver.keeps_files and attempt.files_wanted)

    def start(self, attempt: Attempt, run: RunRecord) -> Work:
        attempt.begin(run, {})
        return partial(self._run, attempt)

    async def create_ahead(self, attempt: Attempt, run: RunRecord) -> None:
        """Create the sandbox while the lease is being committed. Only the guest must wait for that commit."""
        # A fault comes again when the attempt runs, and is reported then.
        with attempt.ahead, noting_progress(attempt.note_fetch), suppress(Exception):
            await self._create(attempt, run, *self._load(run))

    async def _create(self, attempt: Attempt, run: RunRecord, driver: Driver[Any], spec: Any) -> Sandbox:
        if attempt.box is None:
            worker = attempt.worker.client
            await driver.prepare(worker, run, spec)
            attempt.box = await worker.create(attempt.id, driver.sandbox(run, spec))
        return attempt.box

    async def _run(self, attempt: Attempt) -> Report:
        run = attempt.run
        driver, spec = self._load(run)
        attempt.image = self._images.get(run.runner) or await self._images.ready(run.runner)
        try:
            box = await self._create(attempt, run, driver, spec)
        except StartError:
            if not await self._images.restore(run.runner):
                raise
            box = await self._create(attempt, run, driver, spec)
        return await driver.run(attempt, box, spec)

    def take_over(
        self,
        attempt: Attempt,
        run: RunRecord,
        checkpoint: Mapping[str, Any],
        listing: Listing,
        process: str | None,
    ) -> Work:
        """Return the rest of the work of an attempt that an earlier daemon leased to the worker process `process`."""

        async def work() -> Report:
            await listing.heard.wait()
            rest = await self._attach(attempt, checkpoint, listing, process)
            if stopped := attempt.stopped:
                attempt.stop(stopped.ending, stopped.detail)
                await trio.lowlevel.checkpoint_if_cancelled()
            return await rest()

        attempt.begin(run, checkpoint)
        attempt.launched = True  # Until the worker says otherwise.
        if run.cancelled:
            attempt.stop(Ending.CANCELLED)
        return work

    async def _attach(
        self, attempt: Attempt, checkpoint: Mapping[str, Any], listing: Listing, leased_to: str | None
    ) -> Work:
        worker, status = attempt.worker.client, listing.sandboxes.get(attempt.id)
        if status is None and leased_to is not None and leased_to == listing.process:
            return self._start_again(attempt)
        lost = (status.lost if status else None) or INTERRUPTED.detail
        if status and not status.lost:
            try:
                driver, spec = self._load(attempt.run)
                box = await worker.attach(attempt.id)
                if box is None or (process := await box.process(MAIN_PROCESS)) is None:
                    # The answer may be that of a new worker, which knows nothing of what the last one ran.
                    if status not in await worker.renew([attempt.id]):
                        raise SandboxLost(lost)
                    return self._start_again(attempt)
                attempt.box, attempt.process = box, process
                if driver.resumable:
                    attempt.allow((await process.status()).seconds_left)
                    return partial(driver.resume, attempt, box, spec, process, checkpoint)
            except SandboxLost:
                pass
            except UnreadableRun as problem:
                lost = problem.detail
        attempt.stopped = None  # It is lost, even if it was to be cancelled.
        attempt.stop(Ending.LOST, lost, at_once=True)
        return trio.sleep_forever

    def _start_again(self, attempt: Attempt) -> Work:
        """Start an attempt again, which is safe since no guest has run. Its half-filled sandbox is replaced."""
        attempt.worker.client.destroy(attempt.id)
        attempt.launched = False
        attempt.resumed.set()
        return partial(self._run, attempt)

    async def perform(self, attempt: Attempt, work: Work) -> Report:
        """Do an attempt's work, and return its report. When this returns, the guest is dead."""
        try:
            with attempt.scope, noting_progress(attempt.note_fetch):
                await trio.lowlevel.checkpoint_if_cancelled()
                report = await work()
                # A session has told its user of the failure by now.
                if _was_not_launched(report.exit) and attempt.run.kind is not Kind.SESSION:
                    attempt.setback = HostUnavailable(report.exit.detail)
                return _with_log(attempt, report)
        except Exception as raised:
            error = blame_host(first_error(raised))
            if not attempt.stopped and _may_pass(error) and not await _has_guest(attempt):
                attempt.setback, attempt.launched = error, False
            elif not (attempt.stopped or attempt.launched) and _is_refusal(error):
                attempt.refusal = error
            attempt.stopped = attempt.stopped or _exit_for(error, attempt.run)
        finally:
            attempt.resumed.set()
        assert attempt.stopped is not None
        return await self.abandon(attempt, attempt.stopped)

    async def abandon(self, attempt: Attempt, exit: Exit) -> Report:
        """The report of an attempt whose driver did not give one, or gave it too late."""
        attempt.kept.clear()
        attempt.allow(0)
        if self.has_files(attempt) and not attempt.worker.is_local:
            self._wait_for_files(attempt)
        report = None
        with attempt.reaching_worker():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_cancel_at_deadline, attempt, nursery.cancel_scope)
                if attempt.box and attempt.process:
                    attempt.box.stop(exit.ending, exit.detail)
                    # The process may be one that the worker refused to make.
                    with suppress(WorkerError):
                        exit = replace(exit, usage=(await attempt.process.wait()).usage)
                if attempt.launched:
                    report = await self._salvage(attempt, exit)
                nursery.cancel_scope.cancel()
        return _with_log(attempt, report or self.report_without_attempt(attempt.run, exit))

    def _wait_for_files(self, attempt: Attempt) -> None:
        """Give a remote worker time to come back. That time is given once, however often the worker comes and goes."""
        if attempt.files_wait is None:
            seconds = self._files_wait_seconds()
            until = timestamp(datetime.now(UTC) + timedelta(seconds=seconds))
            attempt.files_wait = FilesWait(trio.current_time() + seconds, until)
        if not attempt.worker.answers:
            attempt.deadline = attempt.files_wait.deadline

    async def _salvage(self, attempt: Attempt, exit: Exit) -> Report | None:
        try:
            driver, spec = self._load(attempt.run)
            for _ in range(SALVAGE_TRIES if driver.keeps_files else 0):
                with suppress(SandboxLost):
                    box = await attempt.worker.client.attach(attempt.id)
                    attempt.allow(0)
                    return await driver.salvage(attempt, box, spec, exit) if box else None
        except UnreadableRun:
            pass
        except Exception:
            log.exception("a lost run's files could not be saved", extra={"fields": {"run": attempt.run.id}})
        return None


async def _cancel_at_deadline(attempt: Attempt, scope: trio.CancelScope) -> None:
    """Cancel the scope at the attempt's deadline, which a driver that is saving files moves as it goes."""
    earliest = attempt.files_wait.deadline if attempt.files_wait else 0
    while trio.current_time() < (deadline := max(attempt.deadline, earliest)):
        await trio.sleep_until(deadline)
    scope.cancel()


def _was_not_launched(exit: Exit) -> bool:
    return exit.ending is Ending.FAILED_TO_START and exit.host_fault


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, StorageUnavailable) and isinstance(error.__cause__, HostFault):
        error = error.__cause__
    return isinstance(error, HostUnavailable | StorageUnavailable | SandboxLost)


def _is_refusal(error: BaseException) -> bool:
    """Whether the error is lasting on this worker, though another worker may not have it."""
    return isinstance(error, StartError | HostFault) or type(error) is WorkerError


async def _has_guest(attempt: Attempt) -> bool:
    """Whether the attempt has or may have had a guest. Only the worker knows whether a spawn made a process."""
    if attempt.launched and attempt.box:
        with attempt.reaching_worker(), trio.move_on_at(attempt.deadline), suppress(WorkerError):
            return await attempt.box.process(MAIN_PROCESS) is not None
    return attempt.launched


def _with_log(attempt: Attempt, report: Report) -> Report:
    return replace(report, log_truncated=True) if attempt.output.truncated else report


def _exit_for(error: BaseException, run: RunRecord) -> Exit:
    if isinstance(error, StorageUnavailable | SandboxLost):
        return Exit(Ending.LOST, detail=str(error))
    if isinstance(error, HostFault):
        return Exit(Ending.LOST, detail=f"The host's disk or memory is full or failing ({error}).")
    if isinstance(error, Problem | StartError):
        return Exit(Ending.FAILED_TO_START, detail=str(error))
    if type(error) is WorkerError:
        log.warning("a worker failed a call: %s", error, extra={"fields": {"run": run.id}})
        return Exit(Ending.LOST, detail="The worker failed while attending the run; the log has the cause.")
    log.error("an attempt failed in the daemon", exc_info=error, extra={"fields": {"run": run.id}})
    return Exit(Ending.LOST, detail="The daemon failed while attending the run; its log has the cause.")
