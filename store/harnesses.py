"""Releases, profiles with their revisions, and agents. A profile or agent is found by name or id."""

import hashlib
import json
import sqlite3

from pinfold.protocols.api.agents import Agent
from pinfold.protocols.api.harnesses import Contract, Findings, Profile, Release, Revision
from pinfold.protocols.api.host import Signed
from pinfold.protocols.api.pages import Page, PageQuery
from pinfold.protocols.ids import new_id
from pinfold.protocols.problems import Problem, not_found
from pinfold.store.db import Db

_PROFILES = "SELECT * FROM harness_profiles JOIN harness_revisions ON profile = id"
_NEWEST = "(SELECT max(version) FROM harness_revisions AS newest WHERE newest.profile = id)"


def _fingerprint(contract: Contract) -> str:
    fields = contract.model_dump(mode="json", include=Contract.model_fields.keys() - {"image"})
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def add_release(db: Db, tenant: str, release: Release) -> Release:
    """Add a release and return it, or return an earlier one that has the same digest and contract."""
    fingerprint = _fingerprint(release)
    same = "SELECT document FROM harness_releases WHERE tenant = ? AND fingerprint = ?"
    if document := db.value(same, tenant, fingerprint):
        return Release.model_validate_json(document)
    document = release.model_dump_json()
    db.insert("harness_releases", id=release.id, tenant=tenant, fingerprint=fingerprint, document=document)
    return release


def release(db: Db, tenant: str, release_id: str) -> Release:
    text = db.value("SELECT document FROM harness_releases WHERE id = ? AND tenant = ?", release_id, tenant)
    if text is None:
        raise not_found("harness release", release_id)
    return Release.model_validate_json(text)


def releases(db: Db, tenant: str, query: PageQuery) -> Page[Release]:
    rows, following = db.page("SELECT * FROM harness_releases", query.cursor, query.limit, tenant=tenant)
    items = [Release.model_validate_json(row["document"]) for row in rows]
    return Page[Release](items=items, next_cursor=following)


def remove_release(db: Db, tenant: str, release_id: str) -> Release:
    found = release(db, tenant, release_id)
    if user := db.one(f"{_PROFILES} WHERE tenant = ? AND release = ? LIMIT 1", tenant, release_id):
        detail = f"Version {user['version']} of profile {user['name']!r} uses it. Remove that profile first."
        raise Problem(409, "in_use", detail)
    db.run("DELETE FROM harness_releases WHERE id = ? AND tenant = ?", release_id, tenant)
    return found


def _profile(row: sqlite3.Row) -> Profile:
    fields = dict(row) | {"configuration": json.loads(row["configuration"])}
    if row["evidence"] is not None:
        findings = Findings.model_validate(json.loads(row["evidence"])["payload"])
        fields.update(
            verified=True,
            conformance=findings.conformance,
            declared=[one.name for one in findings.capabilities if one.declared],
            realized=[one.name for one in findings.capabilities if one.realized],
        )
    return Profile(**fields)


def _revision_row(db: Db, tenant: str, name: str, version: int | None) -> sqlite3.Row:
    wanted = f"tenant = ? AND ? IN (name, id) AND version = coalesce(?, {_NEWEST})"
    row = db.one(f"{_PROFILES} WHERE {wanted} ORDER BY id LIMIT 1", tenant, name, version)
    if row is None:
        raise not_found("harness profile" if version is None else f"version {version} of profile", name)
    return row


def profile(db: Db, tenant: str, name: str, version: int | None = None) -> Profile:
    return _profile(_revision_row(db, tenant, name, version))


def profiles(db: Db, tenant: str, query: PageQuery) -> Page[Profile]:
    rows, following = db.page("SELECT id FROM harness_profiles", query.cursor, query.limit, tenant=tenant)
    return Page[Profile](items=[profile(db, tenant, row["id"]) for row in rows], next_cursor=following)


def revisions(db: Db, tenant: str, name: str, query: PageQuery) -> Page[Profile]:
    owner = profile(db, tenant, name).id
    rows, following = db.page(_PROFILES, query.cursor, query.limit, key="version", tenant=tenant, id=owner)
    return Page[Profile](items=[_profile(row) for row in rows], next_cursor=following)


def add_profile(db: Db, tenant: str, name: str, first: Revision) -> Profile:
    if db.one("SELECT 1 FROM harness_profiles WHERE tenant = ? AND name = ?", tenant, name):
        detail = f"Profile {name!r} exists. Change it with `pinfold harness update`, or choose another name."
        raise Problem(409, "already_exists", detail)
    profile_id = new_id("hprof")
    db.insert("harness_profiles", id=profile_id, tenant=tenant, name=name, created_at=db.now)
    return add_revision(db, tenant, profile_id, first)


def add_revision(db: Db, tenant: str, profile_id: str, revision: Revision) -> Profile:
    release(db, tenant, revision.release)
    columns = revision.model_dump(include={"version", "release", "driver", "revised_at"})
    configuration = json.dumps(revision.configuration)
    db.insert("harness_revisions", profile=profile_id, configuration=configuration, **columns)
    return profile(db, tenant, profile_id, revision.version)


def remove_profile(db: Db, tenant: str, name: str) -> Profile:
    found = profile(db, tenant, name)
    if user := db.value("SELECT name FROM agents WHERE tenant = ? AND profile = ? LIMIT 1", tenant, found.id):
        raise Problem(409, "in_use", f"Agent {user!r} uses this profile. Remove or update that agent first.")
    db.run("DELETE FROM harness_profiles WHERE id = ? AND tenant = ?", found.id, tenant)
    return found


def mark_verified(db: Db, tenant: str, profile_id: str, version: int, evidence: Signed) -> None:
    db.run(
        "UPDATE harness_revisions SET evidence = ? WHERE version = ? "
        "AND profile = (SELECT id FROM harness_profiles WHERE id = ? AND tenant = ?)",
        *(evidence.model_dump_json(), version, profile_id, tenant),
    )


def evidence(db: Db, tenant: str, name: str, version: int | None) -> Signed | None:
    text = _revision_row(db, tenant, name, version)["evidence"]
    return None if text is None else Signed.model_validate_json(text)


def put_agent(db: Db, tenant: str, agent: Agent) -> Agent:
    other = "SELECT 1 FROM agents WHERE tenant = ? AND name = ? AND id != ?"
    if db.one(other, tenant, agent.name, agent.id):
        detail = (
            f"Agent {agent.name!r} exists. Change it with `pinfold agent update`, or choose another name."
        )
        raise Problem(409, "already_exists", detail)
    profile_id = profile(db, tenant, agent.harness).id
    db.run(
        "INSERT OR REPLACE INTO agents (id, tenant, name, profile, document) VALUES (?, ?, ?, ?, ?)",
        *(agent.id, tenant, agent.name, profile_id, agent.model_dump_json()),
    )
    return agent


def agent(db: Db, tenant: str, name: str) -> Agent:
    text = db.value(
        "SELECT document FROM agents WHERE tenant = ? AND ? IN (name, id) ORDER BY id", tenant, name
    )
    if text is None:
        raise not_found("agent", name)
    return Agent.model_validate_json(text)


def agents(db: Db, tenant: str, query: PageQuery) -> Page[Agent]:
    rows, following = db.page("SELECT * FROM agents", query.cursor, query.limit, tenant=tenant)
    return Page[Agent](items=[Agent.model_validate_json(r["document"]) for r in rows], next_cursor=following)


def remove_agent(db: Db, tenant: str, name: str) -> Agent:
    found = agent(db, tenant, name)
    db.run("DELETE FROM agents WHERE id = ? AND tenant = ?", found.id, tenant)
    return found
