"""Routes for submissions. A participant's token reaches its own contract and its own verifications."""

from functools import partial

from quart import Response

from pinfold.daemon.areas.checks.driver import input_of
from pinfold.daemon.areas.checks.receipts import signed_receipt
from pinfold.daemon.areas.contracts import views
from pinfold.daemon.areas.contracts.verification import VerificationSpec, VerificationWorkflow
from pinfold.daemon.areas.runs import outputs
from pinfold.daemon.areas.runs.uploads import Uploads
from pinfold.daemon.engine.jobs import Jobs
from pinfold.daemon.http import streams
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import READ, WRITE, Routes
from pinfold.daemon.http.streams import EventStreams
from pinfold.daemon.services.blobs import Blobs
from pinfold.protocols.api.contracts import (
    Brief,
    PostedResult,
    RankingQuery,
    Score,
    Standing,
    SubmissionRequest,
    Verification,
    VerificationQuery,
    VerificationState,
)
from pinfold.protocols.api.files import StoredBlob
from pinfold.protocols.api.host import Signed
from pinfold.protocols.api.pages import EventQuery, Page, WaitQuery
from pinfold.protocols.api.runs import Verdict
from pinfold.protocols.api.tenants import Scope
from pinfold.protocols.ids import new_id
from pinfold.protocols.problems import Problem, invalid, not_found
from pinfold.protocols.signatures import Signer
from pinfold.protocols.tfp.stages import Submission
from pinfold.protocols.tfp.verdicts import broken_rule
from pinfold.store import blobs as blob_rows
from pinfold.store import contracts, participants, runs, verifications
from pinfold.store.contracts import Revision
from pinfold.store.db import Db

SEE = READ | {Scope.SUBMIT}
SUBMIT = WRITE | {Scope.SUBMIT}
#: How long a cancel waits for the kill before it answers with the verification as it is.
CANCEL_SECONDS = 10


def _revision(db: Db, call: Call, contract: str) -> Revision:
    revision, participant = contracts.newest(db, call.tenant, contract), call.token.subject
    if participant and participants.contract_of(db, call.tenant, participant) != revision.contract:
        raise not_found("contract", contract)
    return revision


def _score(db: Db, call: Call, verification_id: str) -> Score:
    return verifications.get(db, call.tenant, verification_id, call.token.subject)


def _view(db: Db, call: Call, verification_id: str) -> Verification:
    return views.verification(db, call.tenant, verification_id, call.token.subject)


def _admissible(db: Db, call: Call, body: SubmissionRequest) -> Revision:
    revision, participant = _revision(db, call, body.contract), call.token.subject
    roles, given = revision.package.contract.roles, [artifact.role for artifact in body.artifacts]
    if sorted(given) != sorted(roles):
        raise invalid("artifacts", f"has the roles {given}; the contract takes exactly {roles}")
    if not roles and not (body.summary_md or "").strip():
        raise invalid("summary_md", "is required, because the contract takes only text")
    if participant:
        participants.check_cap(db, call.tenant, participant)
        for index, artifact in enumerate(body.artifacts):
            if artifact.blob and not participants.uploaded(db, call.tenant, participant, artifact.blob):
                advice = f"upload it with POST /v1/contracts/{revision.contract}/blobs"
                raise invalid(f"artifacts[{index}].blob", f"you have no such blob; {advice}", "unknown_blob")
    return revision


async def _run_of(call: Call, verification_id: str, key: str) -> str:
    def find(db: Db) -> str:
        if run := runs.of_step(db, call.tenant, _score(db, call, verification_id).id, key):
            return run.id
        raise not_found("run of the stage", key)

    return await call.read(find)


def routes(jobs: Jobs, blobs: Blobs, uploads: Uploads, signer: Signer, event_streams: EventStreams) -> Routes:
    api = Routes("Verifications")

    async def _await(call: Call, view: Verification, query: WaitQuery) -> Verification:
        return await get_verification(call, view.id, query)

    @api.get("/v1/contracts/<contract>/brief", scopes=SEE)
    async def get_brief(call: Call, contract: str) -> Brief:
        """Get what a participant may know of a contract: its description, roles and stages."""
        return views.brief(await call.read(lambda db: _revision(db, call, contract)))

    @api.post("/v1/contracts/<contract>/blobs", scopes=SUBMIT, upload=streams.OCTET_STREAM)
    async def upload_artifact(call: Call, contract: str) -> StoredBlob:
        """Upload a large artifact, to name by its digest in a submission."""
        participant = call.token.subject

        def count(db: Db) -> None:
            roles = _revision(db, call, contract).package.contract.roles
            if participant:
                participants.count_upload(db, call.tenant, participant, len(roles))

        await call.write(count)
        stored = await uploads.take(call)
        if participant:
            blob = await blobs.get(call.tenant, stored.blob)
            await call.write(lambda db: blob_rows.refer(db, call.tenant, blob, participant))
        return stored

    @api.post("/v1/verifications", scopes=SUBMIT, refresh=_await)
    async def submit(call: Call, body: SubmissionRequest, query: WaitQuery) -> Verification:
        """Submit to a contract. The verification stays pinned to the revision that is newest now."""
        tenant, participant = call.tenant, call.token.subject
        await call.read(lambda db: _admissible(db, call, body))
        taken = await blobs.take(tenant, {f"artifacts[{i}]": file for i, file in enumerate(body.artifacts)})
        files = {
            a.role: input_of(a.role, a, b, new_id("art")) for a, b in zip(body.artifacts, taken, strict=True)
        }

        def add(db: Db) -> Verification:
            revision = _admissible(db, call, body)
            wanted = revision.package.contract.submission_requirements.required_artifacts
            artifacts = tuple(
                files[w.role].model_copy(update={"media_type": files[w.role].media_type or w.media_type})
                for w in wanted
            )
            submission = Submission(id=new_id("sub"), artifacts=artifacts, summary_md=body.summary_md)
            spec = VerificationSpec(revision=revision.id, submission=submission)
            job = jobs.add(
                db, tenant, VerificationWorkflow, spec, inputs=taken, subject=participant, seal=revision.seal
            )
            verifications.add(db, revision, job.id, participant, submission)
            if participant:
                participants.count_submission(db, tenant, participant)
            return _view(db, call, job.id)

        view = await call.commit(add)
        return await _await(call, view, query) if query.wait else view

    @api.get("/v1/verifications", scopes=SEE)
    async def list_verifications(call: Call, query: VerificationQuery) -> Page[Score]:
        """List results and scores, newest first."""

        def page(db: Db) -> Page[Score]:
            contract = _revision(db, call, query.contract).contract if query.contract else None
            items, following = verifications.page(
                db,
                call.tenant,
                query.cursor,
                query.limit,
                contract=contract,
                participant=call.token.subject,
                state=query.state,
            )
            return Page(items=items, next_cursor=following)

        return await call.read(page)

    @api.get("/v1/contracts/<contract>/ranking")
    async def get_ranking(call: Call, contract: str, query: RankingQuery) -> Page[Standing]:
        """List each participant's best verified submission, best first. Those after label release come last."""
        items, following = await call.read(
            lambda db: verifications.ranking(db, call.tenant, _revision(db, call, contract).contract, query)
        )
        return Page(items=items, next_cursor=following)

    @api.get("/v1/verifications/<verification_id>", scopes=SEE)
    async def get_verification(call: Call, verification_id: str, query: WaitQuery) -> Verification:
        """Get a verification, with the stages that it has reached."""
        if query.wait and not (await call.read(lambda db: _score(db, call, verification_id))).state.ended:
            await jobs.finished(call.tenant, verification_id, query.wait)
        return await call.read(lambda db: _view(db, call, verification_id))

    @api.get("/v1/verifications/<verification_id>/events", scopes=SEE, download=streams.EVENT_STREAM)
    async def follow_verification(call: Call, verification_id: str, query: EventQuery) -> Response:
        """Follow a verification's events: `awaiting_result`, `stage`, and finally `finished`."""
        await call.read(lambda db: _score(db, call, verification_id))
        await jobs.finished(call.tenant, verification_id, 0)  # A score outlives its job and its events.
        return event_streams.follow(call, verification_id, query)

    @api.post("/v1/verifications/<verification_id>/cancel", status=200)
    async def cancel_verification(call: Call, verification_id: str) -> Verification:
        """Cancel a verification. A finished verification stays as it is."""

        def cancel(db: Db) -> None:
            if not _score(db, call, verification_id).state.ended:
                jobs.cancel(db, call.tenant, verification_id)

        await call.write(cancel)
        return await get_verification(call, verification_id, WaitQuery(wait=CANCEL_SECONDS))

    @api.post("/v1/verifications/<verification_id>/stages/<key>/result", status=200)
    async def post_result(call: Call, verification_id: str, key: str, body: PostedResult) -> Verification:
        """Give the result of the `review` or `external` stage that a verification is waiting at."""
        document = body.model_dump(exclude_none=True)

        def post(db: Db) -> Verification:
            score = _score(db, call, verification_id)
            reached = verifications.reached(db, call.tenant, verification_id).get(key)
            if score.state is not VerificationState.AWAITING_RESULT or reached is None or reached.verdict:
                raise Problem(
                    409, "not_awaited", f"The verification is not waiting for a result of stage {key!r}."
                )
            contract = contracts.revision(db, call.tenant, score.revision_id).package.contract
            if rule := broken_rule(document, contract.kind_of(contract.stage(key))):
                raise invalid("score", f"the result {rule}")
            verifications.settle(db, call.tenant, verification_id, key, Verdict.model_validate(document))
            verifications.move(db, call.tenant, verification_id, VerificationState.RUNNING)
            db.on_commit(partial(jobs.wake, verification_id))
            return _view(db, call, verification_id)

        return await call.commit(post)

    @api.get("/v1/verifications/<verification_id>/stages/<key>/log", scopes=SEE, download="text/plain")
    async def get_stage_log(call: Call, verification_id: str, key: str) -> Response:
        """Get a stage's log, which TfP names `tfp://verifications/{id}/stages/{key}/log`."""
        return await outputs.log(call, await _run_of(call, verification_id, key))

    @api.get(
        "/v1/verifications/<verification_id>/stages/<key>/evidence/<path:path>",
        scopes=SEE,
        download=streams.OCTET_STREAM,
    )
    async def get_stage_evidence(call: Call, verification_id: str, key: str, path: str) -> Response:
        """Download one file of a stage's evidence."""
        return await outputs.evidence(call, blobs, await _run_of(call, verification_id, key), path)

    @api.get("/v1/verifications/<verification_id>/stages/<key>/receipt", scopes=SEE)
    async def get_stage_receipt(call: Call, verification_id: str, key: str) -> Signed:
        """Get the signed receipt of a sandbox stage."""
        return await signed_receipt(call, signer, await _run_of(call, verification_id, key))

    return api
