"""Routes for runs and blobs."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import trio
from quart import Response

from pinfold.daemon.areas.runs import outputs
from pinfold.daemon.areas.runs.uploads import Uploads
from pinfold.daemon.areas.runs.views import show
from pinfold.daemon.engine.admission import Admission
from pinfold.daemon.engine.engine import Engine
from pinfold.daemon.http import streams
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.readers import LongList
from pinfold.daemon.http.routes import Routes
from pinfold.daemon.http.streams import EventStreams
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.buffers import PIECE_BYTES
from pinfold.daemon.services.images.catalog import Images
from pinfold.isolation.sharing.turns import turn
from pinfold.protocols.api import labels
from pinfold.protocols.api.files import StoredBlob
from pinfold.protocols.api.pages import EventQuery, Page, WaitQuery
from pinfold.protocols.api.runs import (
    Batch,
    BatchRequest,
    Cancelled,
    CancelRequest,
    CheckRequest,
    CommandRequest,
    Run,
    RunQuery,
    RunRequest,
)
from pinfold.protocols.model import timestamp
from pinfold.protocols.problems import FieldError, Problem, not_found
from pinfold.store import blobs as blob_rows
from pinfold.store import runs
from pinfold.store.db import Db
from pinfold.store.run_search import Filter
from pinfold.store.runs import RunRecord

#: How long a cancel waits for the kill before it answers with the run as it is.
CANCEL_SECONDS = 10
#: Runs that are cancelled in one transaction.
CANCEL_BATCH = 50


def routes(
    engine: Engine, blobs: Blobs, images: Images, uploads: Uploads, event_streams: EventStreams
) -> Routes:
    api = Routes("Runs")

    def _view(run: RunRecord) -> Run:
        return show(run, engine.waiting_for(run))

    async def _admit(call: Call, request: CommandRequest | CheckRequest) -> Admission:
        engine.check_room(call.tenant)
        try:
            new = await engine.drivers[request.kind].plan(call.tenant, request)
            if isinstance(request, CommandRequest):
                image = await images.pin(call.tenant, new.image)
            else:
                await images.admit(call.tenant, image := new.image, checker=True)
            return await engine.admit(call.tenant, replace(new, image=image, labels=request.labels))
        except Problem as problem:
            if not problem.errors and problem.code.startswith(
                ("image_", "invalid_reference", "wrong_platform")
            ):
                field = "image" if isinstance(request, CommandRequest) else "implementation"
                problem.errors = [FieldError(field=field, message=problem.detail)]
            raise

    async def _await_run(call: Call, run: Run, query: WaitQuery) -> Run:
        return _view(await engine.finished(call.tenant, run.id, query.wait))

    async def _await_batch(call: Call, batch: Batch, query: WaitQuery) -> LongList:
        run_ids = [run.id for run in batch.runs]
        if query.wait:
            with trio.move_on_after(query.wait):
                for run_id in await call.read(lambda db: runs.unfinished_among(db, call.tenant, run_ids)):
                    await engine.finished(call.tenant, run_id)

        async def read(start: int) -> list[Run]:
            found = await call.read(lambda db: runs.first_of(db, call.tenant, run_ids[start:], PIECE_BYTES))
            return [_view(record) for record in found]

        return LongList("runs", len(run_ids), read)

    @api.post("/v1/runs", refresh=_await_run)
    async def create_run(call: Call, body: RunRequest, query: WaitQuery) -> Run:
        """Submit a command or a check.

        Once this has answered, the run will get exactly one outcome, whatever happens to the daemon.
        """
        run = await _submit(call, body)
        del body  # A wait may last an hour, and the body may hold megabytes.
        return await _await_run(call, run, query) if query.wait else run

    async def _submit(call: Call, body: CommandRequest | CheckRequest) -> Run:
        admission = await _admit(call, body)
        async with engine.storing_inputs([admission]) if admission.inputs else nullcontext():
            with engine.reserve_or_lease(admission):
                run = await call.commit(lambda db: show(engine.add(db, admission)))
        wait = engine.waiting_for(admission.run)
        return run.model_copy(update={"waiting_for": wait}) if wait else run

    @api.post("/v1/runs/batch", refresh=_await_batch)
    async def create_batch(call: Call, body: BatchRequest, query: WaitQuery) -> Batch | LongList:
        """Submit many runs: all are stored, or none."""
        batch = await _submit_batch(call, body)
        del body
        return await _await_batch(call, batch, query) if query.wait else batch

    async def _submit_batch(call: Call, body: BatchRequest) -> Batch:
        admissions = []
        engine.check_room(call.tenant, len(body.runs))
        for index, request in enumerate(body.runs):
            try:
                async with turn():
                    admissions.append(await _admit(call, request))
            except Problem as problem:
                problem.detail = f"runs[{index}]: {problem.detail}"
                problem.errors = [
                    FieldError(field=f"runs[{index}].{e.field}", message=e.message) for e in problem.errors
                ]
                raise
        with engine.reserve(call.tenant, len(admissions)):
            async with engine.storing_inputs(admissions), turn():
                return await call.commit(
                    lambda db: Batch(runs=[show(engine.add(db, each)) for each in admissions])
                )

    @api.get("/v1/runs")
    async def list_runs(call: Call, query: RunQuery) -> Page[Run]:
        """List runs, newest first."""
        wanted = Filter(
            kind=query.kind,
            state=query.state,
            job=query.job,
            person=query.person,
            ending=query.ending,
            result=query.result,
            text=query.search,
            labels=[labels.split(selector) for selector in query.label],
            since=timestamp(query.since) if query.since else None,
            until=timestamp(query.until) if query.until else None,
        )
        found, following = await call.read(
            lambda db: runs.page_as_shown(db, call.tenant, query.cursor, query.limit, wanted)
        )
        return Page(items=[_view(run) for run in found], next_cursor=following)

    @api.get("/v1/runs/<run_id>")
    async def get_run(call: Call, run_id: str, query: WaitQuery) -> Run:
        """Get a run."""
        return _view(await engine.finished(call.tenant, run_id, query.wait))

    @api.post("/v1/runs/<run_id>/cancel", status=200)
    async def cancel_run(call: Call, run_id: str) -> Run:
        """Cancel a run. A finished run stays as it is."""
        await call.write(lambda db: engine.cancel(db, call.tenant, run_id))
        return _view(await engine.finished(call.tenant, run_id, CANCEL_SECONDS))

    @api.post("/v1/runs/cancel", status=200)
    async def cancel_runs(call: Call, body: CancelRequest) -> Cancelled:
        """Cancel every unfinished run that has these labels.

        Runs that are submitted meanwhile are left alone. If the request is cut short, send it again.
        """

        def cancel(db: Db, run_ids: list[str]) -> None:
            for run_id in run_ids:
                engine.cancel(db, call.tenant, run_id)

        # The queued ones come first, or they would take the leases that the running ones give up.
        found = await call.read(lambda db: runs.unfinished_with(db, call.tenant, body.labels))
        for start in range(0, len(found), CANCEL_BATCH):
            batch = found[start : start + CANCEL_BATCH]
            async with turn():
                await call.write(partial(cancel, run_ids=batch))
            # Waiting also keeps a long queue's outcomes from crowding out other tenants' writes.
            with trio.move_on_after(CANCEL_SECONDS):
                for run_id in batch:
                    await engine.finished(call.tenant, run_id)
        return Cancelled(count=len(found))

    @api.get("/v1/runs/<run_id>/log", download="text/plain")
    async def get_log(call: Call, run_id: str) -> Response:
        """Get the bytes that the newest attempt has written to stdout and stderr."""
        return await outputs.log(call, run_id)

    @api.get("/v1/runs/<run_id>/evidence/<path:path>", download=streams.OCTET_STREAM)
    async def get_evidence(call: Call, run_id: str, path: str) -> Response:
        """Download one file of a run's evidence."""
        return await outputs.evidence(call, blobs, run_id, path)

    @api.get("/v1/runs/<run_id>/steps/<index>/<stream>", download=streams.OCTET_STREAM)
    async def get_step_stream(call: Call, run_id: str, index: str, stream: str) -> Response:
        """Download every byte of a step's `stdout` or `stderr`. Steps count from 0."""
        return await outputs.step_stream(call, blobs, run_id, index, stream)

    @api.get("/v1/runs/<run_id>/steps/<index>/interactor/<stream>", download=streams.OCTET_STREAM)
    async def get_interactor_stream(call: Call, run_id: str, index: str, stream: str) -> Response:
        """Download every byte of an interactor's `stderr`, or of the `stdout` that came after its step ended."""
        return await outputs.step_stream(call, blobs, run_id, index, stream, of_interactor=True)

    @api.get("/v1/runs/<run_id>/events", download=streams.EVENT_STREAM)
    async def follow_run(call: Call, run_id: str, query: EventQuery) -> Response:
        """Follow a run's events: `queued`, `started`, `output` or `step`, `lost`, and finally `finished`.

        `queued` comes again, with a `detail`, if the host failed before the guest was launched.
        """
        await call.read(lambda db: runs.get(db, call.tenant, run_id, spec=False))
        return event_streams.follow(call, run_id, query)

    @api.post("/v1/blobs", upload=streams.OCTET_STREAM)
    async def create_blob(call: Call) -> StoredBlob:
        """Upload a file, to name by its digest in later requests."""
        return await uploads.take(call)

    @api.delete("/v1/blobs/<digest>")
    async def delete_blob(call: Call, digest: str) -> StoredBlob:
        """Delete an upload. Runs and contracts that use it keep it for as long as they last."""

        def delete(db: Db) -> StoredBlob:
            if (blob := blob_rows.find(db, call.tenant, digest)) is None:
                raise not_found("blob", digest)
            blob_rows.drop(db, call.tenant, blob_rows.UPLOAD, digest)
            return StoredBlob(blob=blob.digest, size_bytes=blob.size)

        return await call.commit(delete)

    return api
