"""What each NAME:TAG means to a tenant: one of its references, by that row's id."""

import json
from collections.abc import Sequence

from pinfold.protocols.api.images import MAX_IMAGE_NAMES
from pinfold.protocols.oci.references import Reference
from pinfold.protocols.problems import Problem
from pinfold.store import people
from pinfold.store.db import Db

_WITH_STATE = """
    image_names JOIN image_references ON image_references.id = reference JOIN images ON images.digest = image
"""
_AMONG = "image_names.tenant = ? AND image_names.name IN (SELECT value FROM json_each(?)) AND tag = ?"


def _among(tenant: str, names: Sequence[Reference]) -> tuple[str, str, str | None]:
    """Return the SQL parameters that select these names, which must share one tag."""
    return tenant, json.dumps([name.name for name in names]), names[0].tag


def give(db: Db, tenant: str, reference: str, names: Sequence[Reference]) -> None:
    for name in names:
        sql = "INSERT OR REPLACE INTO image_names (tenant, name, tag, reference) VALUES (?, ?, ?, ?)"
        db.run(sql, tenant, name.name, name.tag, reference)
    if names and len(of(db, reference)) > MAX_IMAGE_NAMES:
        detail = (
            f"An image may have {MAX_IMAGE_NAMES} names. Remove one with `pinfold image remove NAME:TAG`."
        )
        raise Problem(409, "too_many_names", detail)


def settle(db: Db, image: str) -> None:
    """Remove this image's names from older images.

    It does nothing until this image is available, so a failed pull loses nothing.
    """
    db.run(
        "DELETE FROM image_names WHERE id IN (SELECT older.id FROM "
        f"(SELECT image_names.*, person FROM {_WITH_STATE} WHERE image = ? AND state = 'available') AS newer "
        "JOIN image_names AS older USING (tenant, name, tag) WHERE older.id < newer.id "
        "AND newer.person = (SELECT person FROM image_references WHERE id = older.reference))",
        image,
    )


def meaning(db: Db, tenant: str, names: Sequence[Reference]) -> str | None:
    order = "state = 'provisioning_failed', image_names.id DESC"
    usable = people.usable("image_references")
    sql = f"SELECT reference FROM {_WITH_STATE} WHERE {_AMONG} AND {usable} ORDER BY {order} LIMIT 1"
    found: str | None = db.value(sql, *_among(tenant, names))
    return found


def of(db: Db, reference: str) -> list[str]:
    sql = "SELECT name || ':' || tag FROM image_names WHERE reference = ? ORDER BY name, tag"
    return [row[0] for row in db.all(sql, reference)]


def take_away(db: Db, tenant: str, names: Sequence[Reference]) -> bool:
    """Take a tag from the image that it means, unless it is that image's only one."""
    reference, tag = meaning(db, tenant, names), names[0].tag
    others = "EXISTS (SELECT 1 FROM image_names WHERE reference = ?1 AND tag != ?2)"
    return bool(
        db.run(f"DELETE FROM image_names WHERE reference = ?1 AND tag = ?2 AND {others}", reference, tag)
    )
