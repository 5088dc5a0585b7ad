"""The trail of what operators did."""

import json
from collections.abc import Mapping

from pinfold.protocols.api.tenants import AuditEntry
from pinfold.protocols.ids import new_id
from pinfold.store.db import Db


def record(db: Db, actor: str, action: str, target: str, detail: Mapping[str, object] | None = None) -> None:
    """Add an entry. `actor` is a token's id, or `daemon`. No secret may go into `detail`."""
    text = json.dumps(detail or {})
    db.insert("audit", id=new_id("aud"), at=db.now, actor=actor, action=action, target=target, detail=text)


def page(db: Db, cursor: str | None, limit: int) -> tuple[list[AuditEntry], str | None]:
    rows, following = db.page("SELECT rowid, * FROM audit", cursor, limit, key="rowid")
    return [
        AuditEntry.model_validate({**dict(r), "detail": json.loads(r["detail"])}) for r in rows
    ], following
