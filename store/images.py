"""Images, and the per-tenant references through which they are reached."""

import sqlite3
from collections.abc import Mapping, Sequence

from pinfold.protocols.api.images import ImageState, ImageView, Source
from pinfold.protocols.ids import new_id
from pinfold.protocols.oci.references import BUILTIN, DEFAULT_TAG, LOCAL, Reference, names_meant, parse_name
from pinfold.store import image_names, people, tenants
from pinfold.store.db import Db

#: Every name that tenant ?1 can see. Built-in images sort after its own.
_VISIBLE = f"""
    SELECT * FROM (
        SELECT id, name, digest AS pinned, image, source, login, created_at, person FROM image_references
        WHERE tenant = ?1 AND {people.usable("image_references")}
        UNION ALL SELECT name, name, image, image, 'builtin', 0, created_at, '' FROM builtin_images
        WHERE stamp IS NOT NULL OR ?2
    ) JOIN images ON images.digest = image
"""
_NEEDED = """
    SELECT held FROM holds UNION ALL SELECT runner FROM runs WHERE finished_at IS NULL
"""


def _view(db: Db, row: sqlite3.Row) -> ImageView:
    return ImageView(
        image=f"{row['name']}@{row['pinned']}",
        runtime_digest=row["image"],
        names=image_names.of(db, row["id"]),
        source=row["source"],
        login=row["login"],
        person=row["person"] or None,
        state=row["state"],
        state_reason=row["state_reason"],
        size_bytes=row["size"],
        created_at=row["created_at"],
    )


def page(db: Db, tenant: str, cursor: str | None, limit: int) -> tuple[list[ImageView], str | None]:
    sql = f"{_VISIBLE} WHERE ?3 IS NULL OR id < ?3 ORDER BY id DESC LIMIT ?4"
    rows = db.all(sql, tenant, False, cursor, limit + 1)
    return [_view(db, row) for row in rows[:limit]], rows[limit - 1]["id"] if len(rows) > limit else None


def by_digest(db: Db, tenant: str, digest: str) -> list[ImageView]:
    """The tenant's names for a pinned or runtime digest, newest first."""
    return [
        _view(db, r)
        for r in db.all(f"{_VISIBLE} WHERE ?3 IN (pinned, image) ORDER BY id DESC", tenant, True, digest)
    ]


def has(db: Db, tenant: str, image: str, *, by_login: bool = True) -> bool:
    """Whether the tenant has any name for the image with this runtime digest."""
    sql = (
        "SELECT 1 FROM image_references WHERE image = ?1 AND +tenant = ?2 "  # The + picks the image's index.
        f"AND login <= ?3 AND {people.usable('image_references')} "
        "UNION ALL SELECT 1 FROM builtin_images WHERE image = ?1 LIMIT 1"
    )
    return db.one(sql, image, tenant, by_login) is not None


def find(db: Db, tenant: str, reference: Reference) -> ImageView | None:
    """Find the tenant's image for a reference. With no digest, it is the newest image of that name."""
    sql = f"{_VISIBLE} WHERE name = ?3 AND (?4 IS NULL OR pinned = ?4) ORDER BY id DESC LIMIT 1"
    if row := db.one(sql, tenant, reference.digest is not None, reference.name, reference.digest):
        return _view(db, row)
    if reference.digest is None or reference.registry in (BUILTIN, LOCAL):
        return None
    # A host with no network runs `docker.io/…@digest` from an archive of that very digest.
    return next((view for view in by_digest(db, tenant, reference.digest) if view.source != "registry"), None)


def named(db: Db, tenant: str, text: str) -> ImageView | None:
    """What NAME[:TAG] means now. With no tag and no `latest`, it is the newest of the tenant's own of that name."""
    names, written = names_meant(text), parse_name(text)
    if reference := image_names.meaning(db, tenant, names):
        return _view(db, db.all(f"{_VISIBLE} WHERE id = ?3", tenant, False, reference)[0])
    any_tag = written.tag is None or (written.registry, written.tag) == (LOCAL, DEFAULT_TAG)
    return find(db, tenant, names[-1]) if any_tag and names[-1].registry == LOCAL else None


def resolved(db: Db, reference: Reference) -> str | None:
    """Return the runtime digest, if any tenant has resolved this reference at its registry without a login."""
    sql = "SELECT image FROM image_references WHERE digest = ? AND name = ? AND source = 'registry'"
    found: str | None = db.value(f"{sql} AND NOT login LIMIT 1", reference.digest, reference.name)
    return found


def state(db: Db, digest: str) -> sqlite3.Row | None:
    return db.one("SELECT state, state_reason, transient FROM images WHERE digest = ?", digest)


def unsettled(db: Db) -> list[str]:
    return [
        row[0] for row in db.all("SELECT digest FROM images WHERE state IN ('registered', 'provisioning')")
    ]


def is_awaited(db: Db, digest: str) -> bool:
    """Whether a pull of it is under way, or has failed and still has runs to end."""
    if (row := state(db, digest)) is None or row["state"] == ImageState.AVAILABLE:
        return False
    return row["state"] != ImageState.PROVISIONING_FAILED or has_runs(db, digest)


def has_runs(db: Db, digest: str) -> bool:
    """Whether any unfinished run uses the image."""
    return db.one("SELECT 1 FROM runs WHERE finished_at IS NULL AND runner = ?", digest) is not None


def worth_retrying(db: Db, digest: str) -> bool:
    return bool(db.value("SELECT transient FROM images WHERE digest = ?", digest))


def runtime_digest(db: Db, digest: str) -> str | None:
    """Return the runtime digest for any tenant's pinned or runtime digest."""
    found: str | None = db.value("SELECT image FROM image_references WHERE ? IN (digest, image)", digest)
    return found


def count_unsettled(db: Db, tenant: str, but: str | None = None) -> int:
    rows = f"{_VISIBLE} WHERE state IN ('registered', 'provisioning') AND pinned IS NOT ?3"
    return int(db.value(f"SELECT count(DISTINCT image) FROM ({rows})", tenant, False, but))


def sources(db: Db, digest: str) -> dict[str, str]:
    """The registry references that an image may be pulled from, newest first, each with a tenant that named it."""
    sql = "SELECT name || '@' || digest, tenant FROM image_references WHERE image = ? AND source = 'registry'"
    return {row[0]: row[1] for row in db.all(f"{sql} ORDER BY id DESC", digest)}


def _charge(db: Db, tenant: str) -> None:
    """Update the tenant's charge for images.

    Each blob counts once, packed and unpacked, however many images share it.
    """
    owed = db.value(
        "SELECT coalesce(sum(bytes), 0) FROM (SELECT max(size + unpacked) AS bytes FROM image_blobs "
        "WHERE image IN (SELECT image FROM image_references WHERE tenant = ?) GROUP BY digest)",
        tenant,
    )
    paid = db.value("SELECT bytes FROM image_charges WHERE tenant = ?", tenant) or 0
    db.run("INSERT OR REPLACE INTO image_charges VALUES (?, ?)", tenant, owed)
    tenants.charge(db, tenant, stored_bytes=owed - paid)


def _charge_users(db: Db, digest: str) -> None:
    for row in db.all("SELECT DISTINCT tenant FROM image_references WHERE image = ?", digest):
        _charge(db, row[0])


def enqueue(db: Db, digest: str, blobs: Mapping[str, int]) -> None:
    """Record a new image, or give a failed one another try. Any other is left as it is."""
    db.run(
        "INSERT INTO images (digest, state, size) VALUES (?, 'registered', ?) ON CONFLICT DO UPDATE "
        "SET state = 'registered', state_reason = NULL, transient = 0 WHERE state = 'provisioning_failed'",
        *(digest, sum(blobs.values())),
    )
    for blob, size in blobs.items():
        db.run("INSERT OR IGNORE INTO image_blobs (image, digest, size) VALUES (?, ?, ?)", digest, blob, size)
    _charge_users(db, digest)


def begin(db: Db, digest: str) -> None:
    db.run("UPDATE images SET state = 'provisioning' WHERE digest = ? AND state = 'registered'", digest)


def succeed(db: Db, digest: str, unpacked: Mapping[str, int]) -> None:
    db.run("UPDATE images SET state = 'available', state_reason = NULL WHERE digest = ?", digest)
    for blob, size in unpacked.items():
        db.run("UPDATE image_blobs SET unpacked = ? WHERE image = ? AND digest = ?", size, digest, blob)
    image_names.settle(db, digest)
    _charge_users(db, digest)


def fail(db: Db, digest: str, reason: str, *, transient: bool) -> None:
    """Mark an image as failed. One that is available is left alone, since an imported image has no other copy."""
    sql = "UPDATE images SET state = ?, state_reason = ?, transient = ? WHERE digest = ? AND state != 'available'"
    if db.run(sql, ImageState.PROVISIONING_FAILED, reason, transient, digest):
        db.run("DELETE FROM image_blobs WHERE image = ?", digest)
        _charge_users(db, digest)


def mark_public(db: Db, image: str, blob: str) -> None:
    db.run("UPDATE image_blobs SET public = 1 WHERE image = ? AND digest = ?", image, blob)


def is_public(db: Db, blob: str, size: int) -> bool:
    return (
        db.one("SELECT 1 FROM image_blobs WHERE digest = ? AND size = ? AND public", blob, size) is not None
    )


def is_private(db: Db, digest: str) -> bool:
    """Whether the image is here only because someone imported it, built it, or pulled it with a login."""
    sql = "SELECT 1 FROM images JOIN image_blobs ON image = images.digest WHERE image = ? AND state = 'available'"
    return db.one(f"{sql} AND NOT public LIMIT 1", digest) is not None


def usable_blobs(db: Db, tenant: str) -> dict[str, int]:
    """Return the sizes of the blobs in the tenant's available images, which it may use without uploading them."""
    usable = f"SELECT image FROM ({_VISIBLE} WHERE state = 'available')"
    sql = f"SELECT digest, size FROM image_blobs WHERE image IN ({usable})"
    return {row[0]: row[1] for row in db.all(sql, tenant, True)}


def refer(
    db: Db,
    tenant: str,
    reference: Reference,
    image: str,
    source: Source,
    names: Sequence[Reference] = (),
    *,
    login: bool = False,
    snapshot: bool = False,
) -> None:
    """Add a tenant's reference to an image.

    A limited token's `snapshot` belongs to its person alone, until the same image comes in some other way.
    """
    person = (snapshot and people.limited_to(db)) or ""
    # A new id each time, so that importing an older image again makes it the newest of its name.
    row = new_id("img")
    db.run(
        "INSERT INTO image_references VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?7, ?8, ?9) "
        "ON CONFLICT (digest, name, tenant) DO UPDATE SET id = ?1, used_at = ?7, login = login AND ?8, "
        "person = iif(person = ?9, person, '')",
        *(row, tenant, reference.name, reference.digest, image, source, db.now, login, person),
    )
    image_names.give(db, tenant, row, names)
    image_names.settle(db, image)
    _charge(db, tenant)


def touch(db: Db, tenant: str, image: str) -> None:
    db.run("UPDATE image_references SET used_at = ? WHERE image = ? AND tenant = ?", db.now, image, tenant)


def _drop(db: Db, where: str, *parameters: object) -> bool:
    dropped = db.all(f"DELETE FROM image_references WHERE {where} RETURNING tenant", *parameters)
    for tenant in {row[0] for row in dropped}:
        _charge(db, tenant)
    return bool(dropped)


def drop_unproven(db: Db, digest: str) -> bool:
    """Drop references from unfinished pulls before an import completes the image, so those tenants do not gain it."""
    if (row := state(db, digest)) and row["state"] != ImageState.AVAILABLE:
        return _drop(db, "image = ? AND source = 'registry'", digest)
    return False


def remove(db: Db, tenant: str, view: ImageView) -> None:
    _drop(db, "tenant = ? AND name = ? AND digest = ?", tenant, *view.image.split("@"))


def holders(db: Db, tenant: str, image: str) -> list[str]:
    """List the ids of what holds an image. Work that the caller may not see is listed as "a colleague's work"."""
    work = "holder IN (SELECT id FROM sandboxes) OR holder IN (SELECT id FROM jobs)"
    hidden = f"({work}) AND NOT {people.own_id(db, 'holder', 'sandboxes', 'jobs')}"
    sql = f"SELECT DISTINCT iif({hidden}, ?, holder) FROM holds WHERE held = ? AND tenant = ?"
    return [row[0] for row in db.all(sql, "a colleague's work", image, tenant)]


def builtin(db: Db, name: str, stamp: str) -> str | None:
    found: str | None = db.value("SELECT image FROM builtin_images WHERE name = ? AND stamp = ?", name, stamp)
    return found


def builtin_name(db: Db, digest: str) -> str | None:
    found: str | None = db.value("SELECT name FROM builtin_images WHERE image = ?", digest)
    return found


def set_builtin(db: Db, name: str, stamp: str, digest: str, blobs: Mapping[str, int]) -> None:
    enqueue(db, digest, blobs)
    succeed(db, digest, {})
    db.run("UPDATE image_blobs SET public = 1 WHERE image = ?", digest)
    db.run("UPDATE builtin_images SET stamp = NULL WHERE name = ?", name)
    db.run("INSERT OR REPLACE INTO builtin_images VALUES (?, ?, ?, ?)", name, digest, stamp, db.now)


def expire(db: Db, unused_since: str) -> bool:
    """Drop references that have gone unused. Only pulled images expire, since they can be pulled again."""
    return _drop(db, f"source = 'registry' AND used_at < ? AND image NOT IN ({_NEEDED})", unused_since)


def collect(db: Db) -> list[str]:
    """Delete the images that nothing needs, and return their digests."""
    rows = db.all(
        "DELETE FROM images WHERE digest NOT IN (SELECT image FROM image_references) "
        "AND digest NOT IN (SELECT image FROM builtin_images WHERE stamp IS NOT NULL) "
        f"AND digest NOT IN ({_NEEDED}) RETURNING digest"
    )
    return [row[0] for row in rows]


def files(db: Db) -> set[str]:
    """The digest of every file that some image needs."""
    return {row[0] for row in db.all("SELECT digest FROM images UNION ALL SELECT digest FROM image_blobs")}
