"""Contracts, their revisions, and their stages' Implementations."""

import sqlite3
from dataclasses import dataclass
from functools import lru_cache

from pinfold.protocols.api.contracts import ConformanceState
from pinfold.protocols.api.images import ImageState
from pinfold.protocols.ids import new_id
from pinfold.protocols.problems import not_found
from pinfold.protocols.tfp.stages import Checker, Package
from pinfold.store import images, seals
from pinfold.store.db import Db


@dataclass(frozen=True, slots=True)
class Revision:
    id: str
    tenant: str
    contract: str
    number: int
    hash: str
    seal: str | None
    created_at: str
    package: Package
    released_at: str | None

    @property
    def withheld(self) -> bool:
        return self.seal is not None and self.released_at is None


@dataclass(frozen=True, slots=True)
class ImplementationRecord:
    id: str
    tenant: str
    contract: str
    revision: str
    stage_key: str
    version: int
    checker: Checker
    #: The runtime digest of what it runs on.
    runner: str
    created_at: str
    yanked_at: str | None
    #: The state of its newest conformance.
    state: ConformanceState


# A revision never changes, and every step of every submission reads it.
_package = lru_cache(32)(Package.model_validate_json)

_REVISIONS = "SELECT *, (SELECT released_at FROM seals WHERE seals.id = seal) AS released_at FROM revisions"
_IMPLEMENTATIONS = """SELECT *, (
    SELECT CASE WHEN finished_at IS NULL THEN 'pending' ELSE coalesce(json_extract(result, '$.state'), 'failed') END
    FROM conformances JOIN jobs USING (id) WHERE implementation = implementations.id
    ORDER BY conformances.rowid DESC LIMIT 1) AS state FROM implementations"""


def _revision(row: sqlite3.Row) -> Revision:
    return Revision(**{**dict(row), "package": _package(row["package"])})


def _implementation(row: sqlite3.Row) -> ImplementationRecord:
    fields = dict(row)
    state = ConformanceState(row["state"] or ConformanceState.PENDING)
    fields.update(checker=Checker.model_validate_json(row["checker"]), state=state)
    return ImplementationRecord(**fields)


def find(db: Db, tenant: str, name_or_id: str) -> str | None:
    sql = "SELECT id FROM contracts WHERE tenant = ?1 AND (id = ?2 OR name = ?2) ORDER BY id = ?2 DESC"
    found: str | None = db.value(sql, tenant, name_or_id)
    return found


def newest(db: Db, tenant: str, name_or_id: str) -> Revision:
    sql = f"{_REVISIONS} WHERE contract = ? AND tenant = ? ORDER BY number DESC LIMIT 1"
    if (row := db.one(sql, find(db, tenant, name_or_id), tenant)) is None:
        raise not_found("contract", name_or_id)
    return _revision(row)


def revision(db: Db, tenant: str, revision_id: str) -> Revision:
    if (row := db.one(f"{_REVISIONS} WHERE id = ? AND tenant = ?", revision_id, tenant)) is None:
        raise not_found("revision", revision_id)
    return _revision(row)


def page(db: Db, tenant: str, cursor: str | None, limit: int) -> tuple[list[Revision], str | None]:
    rows, following = db.page("SELECT id FROM contracts", cursor, limit, tenant=tenant)
    return [newest(db, tenant, row["id"]) for row in rows], following


def revise(db: Db, tenant: str, package: Package, digest: str) -> Revision:
    """Return the contract's newest revision if `digest` is its hash, or else add a new revision."""
    name = package.contract.name
    contract, number = db.value("SELECT id FROM contracts WHERE tenant = ? AND name = ?", tenant, name), 1
    if contract is None:
        db.insert("contracts", id=(contract := new_id("vct")), tenant=tenant, name=name)
    elif (last := newest(db, tenant, contract)).hash == digest:
        return last
    else:
        number = last.number + 1
    revision_id = new_id("prv")
    seal = revision_id if any(slot.sealed for slot in package.contract.reference_inputs) else None
    if seal:
        seals.create(db, tenant, seal)
    db.insert(
        "revisions",
        id=revision_id,
        tenant=tenant,
        contract=contract,
        number=number,
        hash=digest,
        seal=seal,
        created_at=db.now,
        package=package.model_dump_json(),
    )
    return revision(db, tenant, revision_id)


def seals_of(db: Db, tenant: str, contract: str) -> list[str]:
    sql = "SELECT seal FROM revisions WHERE contract = ? AND tenant = ? AND seal IS NOT NULL"
    return [row[0] for row in db.all(sql, contract, tenant)]


def remove(db: Db, tenant: str, contract: str) -> None:
    # The runs keep their seal. Their jobs lose it, or collection would wait for a release that cannot come.
    for seal in seals_of(db, tenant, contract):
        db.run("UPDATE jobs SET seal = NULL WHERE tenant = ? AND seal = ?", tenant, seal)
    db.run("DELETE FROM contracts WHERE id = ? AND tenant = ?", contract, tenant)


def add_implementation(db: Db, of: Revision, stage_key: str, checker: Checker, runner: str) -> str:
    """Add an Implementation. Versions keep counting across revisions, so that a stage has one history."""
    sql = "SELECT max(version) FROM implementations WHERE contract = ? AND stage_key = ? AND tenant = ?"
    db.insert(
        "implementations",
        id=(implementation_id := new_id("vim")),
        tenant=of.tenant,
        contract=of.contract,
        revision=of.id,
        stage_key=stage_key,
        version=(db.value(sql, of.contract, stage_key, of.tenant) or 0) + 1,
        checker=checker.model_dump_json(),
        runner=runner,
        created_at=db.now,
    )
    return implementation_id


def implementation(db: Db, tenant: str, implementation_id: str) -> ImplementationRecord:
    if (row := db.one(f"{_IMPLEMENTATIONS} WHERE id = ? AND tenant = ?", implementation_id, tenant)) is None:
        raise not_found("implementation", implementation_id)
    return _implementation(row)


def of_stage(db: Db, tenant: str, revision_id: str, stage_key: str) -> list[ImplementationRecord]:
    """List a stage's Implementations, highest version first."""
    sql = f"{_IMPLEMENTATIONS} WHERE revision = ? AND stage_key = ? AND +tenant = ? ORDER BY version DESC"
    return [_implementation(row) for row in db.all(sql, revision_id, stage_key, tenant)]


def current(versions: list[ImplementationRecord]) -> ImplementationRecord | None:
    return next((v for v in versions if v.state is ConformanceState.PASSED and not v.yanked_at), None)


def implementations(
    db: Db, tenant: str, cursor: str | None, limit: int, contract: str | None, runner: str | None
) -> tuple[list[ImplementationRecord], str | None]:
    rows, following = db.page(
        _IMPLEMENTATIONS, cursor, limit, tenant=tenant, contract=contract, runner=runner
    )
    return [_implementation(row) for row in rows], following


def yank(db: Db, tenant: str, implementation_id: str) -> None:
    sql = "UPDATE implementations SET yanked_at = ? WHERE id = ? AND tenant = ? AND yanked_at IS NULL"
    db.run(sql, db.now, implementation_id, tenant)


def add_conformance(db: Db, tenant: str, implementation_id: str, job: str) -> None:
    db.insert("conformances", id=job, tenant=tenant, implementation=implementation_id)


def conformances(db: Db, tenant: str, implementation_id: str) -> list[str]:
    """List the ids of an Implementation's conformance jobs, newest first."""
    sql = "SELECT id FROM conformances WHERE implementation = ? AND tenant = ? ORDER BY rowid DESC"
    return [row[0] for row in db.all(sql, implementation_id, tenant)]


def conforming(db: Db, tenant: str, contract: str) -> list[str]:
    """The contract's unfinished conformance jobs."""
    sql = """SELECT jobs.id FROM implementations JOIN conformances ON implementation = implementations.id
        JOIN jobs ON jobs.id = conformances.id WHERE contract = ? AND jobs.tenant = ? AND finished_at IS NULL"""
    return [row[0] for row in db.all(sql, contract, tenant)]


def provisioning_failure(db: Db, runner: str) -> str | None:
    row = images.state(db, runner)
    return str(row["state_reason"]) if row and row["state"] == ImageState.PROVISIONING_FAILED else None
