"""Routes for a contract's author. A participant's token reaches none of them."""

from datetime import UTC, datetime, timedelta

import trio

from pinfold.daemon.areas.contracts import conformance, views
from pinfold.daemon.areas.contracts.conformance import ConformanceWorkflow
from pinfold.daemon.areas.contracts.packages import Packages
from pinfold.daemon.engine.jobs import Jobs
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import Routes
from pinfold.daemon.services.images.catalog import Images
from pinfold.daemon.services.tenants import Tenants
from pinfold.protocols.api.contracts import (
    Conformance,
    ConformanceState,
    ContractSummary,
    ContractView,
    Implementation,
    ImplementationQuery,
    NewParticipant,
    PackageRequest,
    Participant,
    ParticipantRequest,
    TrialRequest,
)
from pinfold.protocols.api.images import ImageState
from pinfold.protocols.api.pages import Page, PageQuery, WaitQuery
from pinfold.protocols.ids import new_id
from pinfold.protocols.model import timestamp
from pinfold.protocols.problems import Problem
from pinfold.store import blobs, contracts, holds, participants, seals, verifications
from pinfold.store.db import Db


def routes(jobs: Jobs, images: Images, tenants: Tenants, packages: Packages) -> Routes:
    api = Routes("Contracts")

    async def _settled(call: Call, implementations: list[Implementation], seconds: float) -> None:
        """Wait until each has passed, has failed, or has an image that failed."""
        with trio.move_on_after(seconds):
            for each in implementations:
                if each.conformance[0].state is ConformanceState.PENDING:
                    image = await images.status(call.tenant, each.runtime_digest, seconds)
                    if image.state is ImageState.AVAILABLE:
                        await jobs.finished(call.tenant, each.conformance[0].id)

    async def _await_contract(call: Call, view: ContractView, query: WaitQuery) -> ContractView:
        await _settled(call, view.implementations, query.wait)
        return await call.read(
            lambda db: views.contract(db, contracts.revision(db, call.tenant, view.revision_id))
        )

    async def _await_conformance(call: Call, view: Conformance, query: WaitQuery) -> Conformance:
        return await get_conformance(call, view.id, query)

    def _implementation(db: Db, call: Call, implementation_id: str) -> Implementation:
        return views.implementation(db, contracts.implementation(db, call.tenant, implementation_id))

    @api.post("/v1/contracts", refresh=_await_contract)
    async def upload_contract(call: Call, body: PackageRequest, query: WaitQuery) -> ContractView:
        """Upload a verifier package. Its images are registered, and its conformance begins.

        A changed contract is a new revision, and a changed checker or limit is a new Implementation.
        """
        staged = await packages.take(call.tenant, body)
        view = await call.commit(lambda db: views.contract(db, packages.register(db, call.tenant, staged)))
        return await _await_contract(call, view, query) if query.wait else view

    @api.get("/v1/contracts")
    async def list_contracts(call: Call, query: PageQuery) -> Page[ContractSummary]:
        """List contracts, newest first."""
        found, following = await call.read(
            lambda db: contracts.page(db, call.tenant, query.cursor, query.limit)
        )
        return Page(items=[views.summary(revision) for revision in found], next_cursor=following)

    @api.get("/v1/contracts/<contract>")
    async def get_contract(call: Call, contract: str, query: WaitQuery) -> ContractView:
        """Get a contract's newest revision, by name or id. `wait` waits for its conformance."""
        view = await call.read(lambda db: views.contract(db, contracts.newest(db, call.tenant, contract)))
        return await _await_contract(call, view, query) if query.wait else view

    @api.delete("/v1/contracts/<contract>")
    async def delete_contract(call: Call, contract: str) -> ContractSummary:
        """Delete a contract with its scores and participants. What is sealed stays sealed."""
        tenant = call.tenant

        def delete(db: Db) -> ContractSummary:
            revision = contracts.newest(db, tenant, contract)
            doomed = revision.contract
            for job in (
                *verifications.unfinished(db, tenant, doomed),
                *contracts.conforming(db, tenant, doomed),
            ):
                jobs.cancel(db, tenant, job)
            for name in participants.names(db, tenant, doomed):
                tenants.revoke(db, tenant, participants.dismiss(db, tenant, doomed, name))
            holds.let_go(db, tenant, doomed)
            blobs.drop(db, tenant, doomed)
            contracts.remove(db, tenant, doomed)
            return views.summary(revision)

        return await call.commit(delete)

    @api.post("/v1/contracts/<contract>/release-labels", status=200)
    async def release_labels(call: Call, contract: str) -> ContractSummary:
        """Reveal everything that the sealed stages of every revision so far have withheld. This cannot be undone."""

        def release(db: Db) -> ContractSummary:
            found = contracts.seals_of(db, call.tenant, contracts.newest(db, call.tenant, contract).contract)
            if not found:
                raise Problem(
                    409, "nothing_sealed", "The contract has no sealed slot, so nothing is withheld."
                )
            for seal in found:
                seals.release(db, call.tenant, seal)
            return views.summary(contracts.newest(db, call.tenant, contract))

        return await call.commit(release)

    @api.post("/v1/contracts/<contract>/participants", secret="token")
    async def add_participant(call: Call, contract: str, body: ParticipantRequest) -> NewParticipant:
        """Make a token that submits to this contract, and sees only its own submissions."""
        lifetime = body.expires_in_seconds
        expires_at = timestamp(datetime.now(UTC) + timedelta(seconds=lifetime)) if lifetime else None

        def add(db: Db) -> NewParticipant:
            contract_id = contracts.newest(db, call.tenant, contract).contract
            return participants.add(db, call.tenant, contract_id, body.name, body.max_submissions, expires_at)

        return await call.commit(add)

    @api.get("/v1/contracts/<contract>/participants")
    async def list_participants(call: Call, contract: str, query: PageQuery) -> Page[Participant]:
        """List a contract's participants, newest first."""

        def page(db: Db) -> Page[Participant]:
            contract_id = contracts.newest(db, call.tenant, contract).contract
            items, following = participants.page(db, call.tenant, contract_id, query.cursor, query.limit)
            return Page(items=items, next_cursor=following)

        return await call.read(page)

    @api.post("/v1/contracts/<contract>/participants/<name>/revoke", status=200)
    async def revoke_participant(call: Call, contract: str, name: str) -> Participant:
        """Revoke a participant's token. Their scores stay."""

        def revoke(db: Db) -> Participant:
            contract_id = contracts.newest(db, call.tenant, contract).contract
            tenants.revoke(db, call.tenant, participants.dismiss(db, call.tenant, contract_id, name))
            return participants.get(db, call.tenant, contract_id, name)

        return await call.commit(revoke)

    @api.get("/v1/implementations")
    async def list_implementations(call: Call, query: ImplementationQuery) -> Page[Implementation]:
        """List the Implementations of every revision, newest first, each with its conformance records."""
        tenant = call.tenant
        runner = (await images.status(tenant, query.image)).runtime_digest if query.image else None

        def page(db: Db) -> Page[Implementation]:
            contract = contracts.newest(db, tenant, query.contract).contract if query.contract else None
            found, following = contracts.implementations(
                db, tenant, query.cursor, query.limit, contract, runner
            )
            return Page(items=[views.implementation(db, record) for record in found], next_cursor=following)

        return await call.read(page)

    @api.get("/v1/implementations/<implementation_id>")
    async def get_implementation(call: Call, implementation_id: str, query: WaitQuery) -> Implementation:
        """Get an Implementation. `wait` waits for its conformance."""
        if query.wait:
            await _settled(
                call, [await call.read(lambda db: _implementation(db, call, implementation_id))], query.wait
            )
        return await call.read(lambda db: _implementation(db, call, implementation_id))

    @api.post("/v1/implementations/<implementation_id>/yank", status=200)
    async def yank_implementation(call: Call, implementation_id: str) -> Implementation:
        """Stop an Implementation from judging.

        Its verdicts stay, and the next highest version that passed takes over.
        """

        def yank(db: Db) -> Implementation:
            contracts.yank(db, call.tenant, implementation_id)
            view = _implementation(db, call, implementation_id)
            conformance.wake_submissions(jobs, db, call.tenant, view.contract_id)
            return view

        return await call.commit(yank)

    @api.post("/v1/implementations/<implementation_id>/rerun", refresh=_await_conformance)
    async def rerun_conformance(call: Call, implementation_id: str, query: WaitQuery) -> Conformance:
        """Run a failed Implementation's fixtures again. This adds a record, and changes none."""

        def rerun(db: Db) -> Conformance:
            record = contracts.implementation(db, call.tenant, implementation_id)
            if record.state is not ConformanceState.FAILED:
                raise Problem(
                    409, "not_failed", f"Its conformance is {record.state}; only a failed one is run again."
                )
            return conformance.view(db, call.tenant, conformance.begin(jobs, db, record).id)

        return await _await_conformance(call, await call.commit(rerun), query)

    @api.post("/v1/conformances", refresh=_await_conformance)
    async def test_package(call: Call, body: TrialRequest, query: WaitQuery) -> Conformance:
        """Run a package's fixtures as an upload would, and register no contract."""
        tenant = call.tenant
        staged = await packages.take(tenant, body)
        seal = None if body.reveal else new_id("prv")

        def begin(db: Db) -> Conformance:
            spec = conformance.trial(staged.package, list(staged.runners.values()), seal)
            job = jobs.add(db, tenant, ConformanceWorkflow, spec)
            if seal is not None:
                seals.create(db, tenant, seal)
            staged.keep(db, tenant, job.id, seal)
            tenants.check_storage(db, tenant)
            return conformance.view(db, tenant, job.id)

        return await _await_conformance(call, await call.commit(begin), query)

    @api.get("/v1/conformances/<conformance_id>")
    async def get_conformance(call: Call, conformance_id: str, query: WaitQuery) -> Conformance:
        """Get a conformance record: what each fixture expected, and what happened."""
        await jobs.finished(call.tenant, conformance_id, query.wait, ConformanceWorkflow.name)
        return await call.read(lambda db: conformance.view(db, call.tenant, conformance_id))

    return api
