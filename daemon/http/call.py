"""One authenticated request, as its route sees it."""

import hashlib
import json
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import trio
from pydantic import BaseModel
from quart import Request

from pinfold.daemon.http.connection import body_of, exits_of
from pinfold.daemon.http.routes import OPERATOR, Route
from pinfold.protocols.api.tenants import Scope, Token
from pinfold.protocols.problems import Problem, invalid
from pinfold.store import audit, idempotency
from pinfold.store.db import Db
from pinfold.store.store import Store

T = TypeVar("T")
R = TypeVar("R", bound=BaseModel)

MAX_KEY_CHARACTERS = 255
#: A body that sends nothing for this long is given up.
BODY_IDLE_SECONDS = 60


def too_large(max_bytes: int, advice: str) -> Problem:
    return Problem(413, "too_large", f"The body is over the limit of {max_bytes} bytes. {advice}")


class Call:
    def __init__(
        self, store: Store, route: Route, request: Request, token: Token, check_valid: Callable[[Token], None]
    ) -> None:
        self._store = store
        self._check_valid = check_valid
        self.route = route
        self.request = request
        self.token = token
        self.tenant = token.tenant
        #: Whose limits the call counts against. Participants have separate limits, so none can lock out the contract's
        #: author.
        self.party = token.tenant, token.subject is None
        self.operator = Scope.OPERATOR in token.scopes
        #: The parsed body, for the audit trail.
        self.document: Any = None
        #: The reply from this request's write, or from the earlier request that it repeats.
        self.stored_reply: BaseModel | None = None
        self.replayed = False
        #: What the request holds only until it has made its write, or never will.
        self.until_commit = ExitStack()
        #: How much of the body has been read, and who is told the size of each piece before the route gets it.
        self.body_bytes = 0
        self.on_chunk: Callable[[int], None] = lambda size: None
        self.key = None
        #: A hash of the path, the query and the body, if the request has an idempotency key.
        self.fingerprint = hashlib.sha256()
        key = request.headers.get("Idempotency-Key")
        if key is not None and route.method == "POST":
            if not 0 < len(key) <= MAX_KEY_CHARACTERS:
                raise invalid("Idempotency-Key", f"must be 1 to {MAX_KEY_CHARACTERS} characters")
            subject = f"person {token.person}" if token.own_only else token.subject or ""
            self.key = idempotency.Key(token.tenant, subject, key)
            asked = [request.path, sorted(item for item in request.args.items() if item[0] != "wait")]
            self.fingerprint.update(json.dumps(asked).encode())

    async def read(self, function: Callable[[Db], T]) -> T:
        return await self._store.read(function)

    async def write(self, function: Callable[[Db], T]) -> T:
        """A write that does not make the reply, such as a cancel that is then waited for."""
        return await self._store.write(function)

    async def commit(self, function: Callable[[Db], R]) -> R:
        """Make the request's write. Its idempotency key and audit entry go into the same transaction."""

        def write(db: Db) -> R:
            self.record(db, reply := function(db))
            return reply

        reply = self.stored_reply = await self._store.write(write)
        self.until_commit.close()
        return reply

    async def outlast_caller(self) -> None:
        """From here until the reply, go on even if the caller leaves. A caller that has left already starts nothing."""
        body_of(self.request).stay(True)
        await trio.lowlevel.checkpoint_if_cancelled()

    def afterwards(self, tidy: Callable[[], object]) -> None:
        """Call `tidy` when the request is over, even if its reply was cut short or never begun."""
        exits_of(self.request).callback(tidy)

    @property
    def audited(self) -> bool:
        return self.route.scopes == OPERATOR and self.route.method != "GET"

    def record(self, db: Db, reply: object) -> None:
        if self.key is not None and isinstance(reply, BaseModel):
            kept = reply.model_copy(update={self.route.secret: None}) if self.route.secret else reply
            idempotency.remember(db, self.key, self.fingerprint.hexdigest(), kept.model_dump_json())
        if self.audited:
            audit.record(db, self.token.id, self.route.name, self.request.path, self.document)

    async def chunks(self, max_bytes: int, advice: str = "Send less.") -> AsyncIterator[bytes]:
        """Yield the raw body, reading no faster than it is taken. It stops if the token is no longer valid."""
        if ((declared := self.request.content_length) or 0) > max_bytes:
            raise too_large(max_bytes, advice)
        size, body = 0, body_of(self.request)
        while size != declared:
            with trio.move_on_after(BODY_IDLE_SECONDS) as idle:
                chunk = await anext(body, b"")
            if idle.cancelled_caught:
                detail = f"No part of the body came for {BODY_IDLE_SECONDS} seconds. Send it again."
                raise Problem(408, "body_timeout", detail)
            if not chunk:
                break
            self._check_valid(self.token)
            if (size := size + len(chunk)) > max_bytes:
                raise too_large(max_bytes, advice)
            self.body_bytes = size
            self.on_chunk(len(chunk))
            if self.key is not None:
                self.fingerprint.update(chunk)
            yield chunk
        self._check_valid(self.token)
