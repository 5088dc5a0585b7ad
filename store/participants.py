"""Participants: each has a token that submits to one contract, up to a cap."""

import sqlite3

from pinfold.protocols.api.contracts import NewParticipant, Participant
from pinfold.protocols.api.tenants import Scope
from pinfold.protocols.ids import new_id
from pinfold.protocols.problems import Problem, not_found
from pinfold.store import blobs, tokens
from pinfold.store.db import Db

#: Several uploads are allowed for each artifact that a participant may submit, so a mistake costs no submission.
UPLOADS_PER_ARTIFACT = 3

_SELECT = "SELECT *, (SELECT revoked_at FROM tokens WHERE tokens.id = token) AS revoked_at FROM participants"


def add(db: Db, tenant: str, contract: str, name: str, cap: int, expires_at: str | None) -> NewParticipant:
    if db.one(
        "SELECT 1 FROM participants WHERE contract = ? AND name = ? AND tenant = ?", contract, name, tenant
    ):
        raise Problem(409, "name_taken", f"The contract has a participant {name!r}. Choose another name.")
    subject = new_id("par")
    token = tokens.issue(db, tenant, name, [Scope.SUBMIT], subject=subject, expires_at=expires_at)
    db.insert(
        "participants",
        id=subject,
        tenant=tenant,
        contract=contract,
        name=name,
        token=token.id,
        max_submissions=cap,
        created_at=db.now,
    )
    return NewParticipant(
        id=subject, name=name, max_submissions=cap, submissions=0, created_at=db.now, token=token.token
    )


def contract_of(db: Db, tenant: str, subject: str) -> str | None:
    found: str | None = db.value(
        "SELECT contract FROM participants WHERE id = ? AND tenant = ?", subject, tenant
    )
    return found


def page(
    db: Db, tenant: str, contract: str, cursor: str | None, limit: int
) -> tuple[list[Participant], str | None]:
    rows, following = db.page(_SELECT, cursor, limit, tenant=tenant, contract=contract)
    return [Participant(**dict(row)) for row in rows], following


def _named(db: Db, tenant: str, contract: str, name: str) -> sqlite3.Row:
    sql = f"{_SELECT} WHERE contract = ? AND name = ? AND tenant = ?"
    if (row := db.one(sql, contract, name, tenant)) is None:
        raise not_found("participant", name)
    return row


def get(db: Db, tenant: str, contract: str, name: str) -> Participant:
    return Participant(**dict(_named(db, tenant, contract, name)))


def names(db: Db, tenant: str, contract: str) -> list[str]:
    return [
        row[0]
        for row in db.all("SELECT name FROM participants WHERE contract = ? AND tenant = ?", contract, tenant)
    ]


def dismiss(db: Db, tenant: str, contract: str, name: str) -> str:
    """Drop the participant's uploads. Return the id of their token, for the caller to revoke."""
    row = _named(db, tenant, contract, name)
    blobs.drop(db, tenant, row["id"])
    return str(row["token"])


def _spent(what: str) -> Problem:
    return Problem(
        403, "submission_cap_reached", f"This token has used all its {what}. Ask the contract's author."
    )


def check_cap(db: Db, tenant: str, subject: str) -> None:
    sql = "SELECT submissions < max_submissions FROM participants WHERE id = ? AND tenant = ?"
    if not db.value(sql, subject, tenant):
        raise _spent("submissions")


def count_submission(db: Db, tenant: str, subject: str) -> None:
    db.run(
        "UPDATE participants SET submissions = submissions + 1 WHERE id = ? AND tenant = ?", subject, tenant
    )


def count_upload(db: Db, tenant: str, subject: str, roles: int) -> None:
    sql = "UPDATE participants SET uploads = uploads + 1 WHERE id = ? AND tenant = ?"
    if not db.run(f"{sql} AND uploads < max_submissions * ?", subject, tenant, roles * UPLOADS_PER_ARTIFACT):
        raise _spent("uploads")


def uploaded(db: Db, tenant: str, subject: str, digest: str) -> bool:
    sql = "SELECT 1 FROM blob_refs WHERE digest = ? AND tenant = ? AND owner = ?"
    return db.one(sql, digest, tenant, subject) is not None
