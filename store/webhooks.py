"""Webhooks, and the outbox of what each has yet to be told."""

import sqlite3

from pinfold.protocols.api.webhooks import MAX_WEBHOOKS, Delivery, NewWebhook, Topic, WebhookRequest
from pinfold.protocols.ids import new_id
from pinfold.protocols.problems import Problem, not_found
from pinfold.store import people
from pinfold.store.db import Db


def _webhook(row: sqlite3.Row) -> NewWebhook:
    return NewWebhook.model_validate({**dict(row), "topics": row["topics"].split()})


def _select(db: Db) -> str:
    return f"SELECT * FROM webhooks WHERE {people.own(db, 'webhooks')}"


def create(db: Db, tenant: str, request: WebhookRequest, secret: str) -> NewWebhook:
    if db.value("SELECT count(*) FROM webhooks WHERE tenant = ?", tenant) >= MAX_WEBHOOKS:
        raise Problem(
            409, "too_many_webhooks", f"A tenant may have {MAX_WEBHOOKS} webhooks. Delete one first."
        )
    webhook_id, topics = new_id("whk"), " ".join(dict.fromkeys(request.topics))
    db.insert(
        "webhooks",
        id=webhook_id,
        tenant=tenant,
        url=request.url,
        topics=topics,
        secret=secret,
        person=people.limited_to(db),
        created_at=db.now,
    )
    return get(db, tenant, webhook_id)


def get(db: Db, tenant: str, webhook_id: str) -> NewWebhook:
    """Get a webhook, including its secret."""
    if (row := db.one(f"{_select(db)} AND id = ? AND tenant = ?", webhook_id, tenant)) is None:
        raise not_found("webhook", webhook_id)
    return _webhook(row)


def page(db: Db, tenant: str, cursor: str | None, limit: int) -> tuple[list[NewWebhook], str | None]:
    rows, following = db.page(_select(db), cursor, limit, tenant=tenant)
    return [_webhook(row) for row in rows], following


def delete(db: Db, tenant: str, webhook_id: str) -> NewWebhook:
    webhook = get(db, tenant, webhook_id)
    db.run("DELETE FROM webhooks WHERE id = ?", webhook_id)
    return webhook


def forget_deliveries(db: Db, tenant: str, webhook_id: str, limit: int) -> int:
    some = "SELECT id FROM deliveries WHERE webhook = ? LIMIT ?"
    return db.run(f"DELETE FROM deliveries WHERE id IN ({some})", get(db, tenant, webhook_id).id, limit)


def announce(db: Db, tenant: str, topic: Topic, subject: str) -> list[str]:
    """Queue a delivery for each webhook that wants this topic, and return those webhooks' ids."""
    whose = f"SELECT person FROM {'runs' if topic is Topic.RUN else 'jobs'} WHERE id = ?"
    sql = f"SELECT id FROM webhooks WHERE tenant = ? AND instr(topics, ?) AND (person IS NULL OR person = ({whose}))"
    ids = [row[0] for row in db.all(sql, tenant, topic, subject)]
    if ids:  # In one statement, since each hands the GIL over.
        rows = ", ".join(["(?, ?, ?, ?, ?, ?)"] * len(ids))
        values = [value for each in ids for value in (new_id("dlv"), each, topic, subject, db.now, db.now)]
        db.run(
            f"INSERT INTO deliveries (id, webhook, topic, subject, created_at, due_at) VALUES {rows}", *values
        )
    return ids


def deliveries(
    db: Db, tenant: str, webhook_id: str, cursor: str | None, limit: int
) -> tuple[list[Delivery], str | None]:
    rows, following = db.page(
        "SELECT * FROM deliveries", cursor, limit, webhook=get(db, tenant, webhook_id).id
    )
    return [Delivery.model_validate(dict(row)) for row in rows], following


def behind(db: Db) -> list[sqlite3.Row]:
    """The tenant and id of every webhook that has something to deliver."""
    return db.all(
        "SELECT tenant, id FROM webhooks WHERE EXISTS "
        "(SELECT 1 FROM deliveries WHERE webhook = webhooks.id AND due_at IS NOT NULL)"
    )


def soonest(db: Db, webhook_id: str, limit: int) -> list[Delivery]:
    sql = "SELECT * FROM deliveries WHERE webhook = ? AND due_at IS NOT NULL ORDER BY due_at LIMIT ?"
    return [Delivery.model_validate(dict(row)) for row in db.all(sql, webhook_id, limit)]


def record_try(db: Db, delivery_id: str, error: str | None, due_at: str | None) -> None:
    db.run(
        "UPDATE deliveries SET tries = tries + 1, error = ?, due_at = ?, delivered_at = ? WHERE id = ?",
        *(error, due_at, None if error else db.now, delivery_id),
    )


def give_up(db: Db, webhook_id: str, before: str, error: str, limit: int) -> int:
    """Give up on deliveries that are due and were created before `before`. Return how many."""
    old = "SELECT id FROM deliveries WHERE webhook = ? AND due_at <= ? AND created_at < ? ORDER BY due_at LIMIT ?"
    sql = f"UPDATE deliveries SET error = ?, due_at = NULL WHERE id IN ({old})"
    return db.run(sql, error, webhook_id, db.now, before, limit)


def forget_settled(db: Db, before: str, limit: int) -> int:
    settled = "SELECT id FROM deliveries WHERE due_at IS NULL AND created_at < ? LIMIT ?"
    return db.run(f"DELETE FROM deliveries WHERE id IN ({settled})", before, limit)
