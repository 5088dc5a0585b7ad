"""Every reply to a tenant passes here. A reader costs a small buffer, and a tenant has only so many readers."""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from pydantic import BaseModel
from quart import Response
from quart.wrappers.response import DataBody

from pinfold.daemon.config.host import QuotaSettings
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.connection import exits_of
from pinfold.daemon.services.buffers import PIECE_BYTES, Buffers, Held
from pinfold.isolation.sharing.turns import turn
from pinfold.protocols.limits import MB
from pinfold.protocols.problems import Problem

JSON = "application/json"
#: With this much of a tenant's large replies unread, it gets no more of them.
MAX_UNREAD_BYTES = 256 * MB
#: A tenant may have this many times as many requests in progress as streams. A waiting request costs much less.
REQUESTS_PER_STREAM = 8


@dataclass(frozen=True, slots=True)
class LongList:
    """Stands in for a model whose one field is a list that may be too large to hold in memory."""

    field: str
    length: int
    #: Returns the items from an index on: at least one, and about a piece's worth.
    read: Callable[[int], Awaitable[Sequence[BaseModel]]]


def _count(counts: Counter[Hashable], call: Call) -> None:
    def uncount() -> None:
        counts[call.party] -= 1

    counts[call.party] += 1
    call.afterwards(uncount)


def _json(call: Call, model: BaseModel) -> Response:
    return Response(model.model_dump_json(), call.route.status, content_type=JSON)


class Readers:
    def __init__(self, buffers: Buffers, quotas: Callable[[], QuotaSettings]) -> None:
        self._buffers = buffers
        self._quotas = quotas
        self._requests, self._streams = Counter[Hashable](), Counter[Hashable]()

    def admit(self, call: Call) -> None:
        """Count a request until it is over, or refuse it. Call this before its route."""
        if self._requests[call.party] >= (most := REQUESTS_PER_STREAM * self._quotas().max_streams):
            detail = (
                f"The tenant has {most} requests in progress. "
                "Wait for runs in batches, or ask the operator to raise quotas.max_streams."
            )
            raise Problem(429, "too_many_requests", detail, retry_after=1)
        _count(self._requests, call)
        if call.route.download is not None:
            self._admit_stream(call)

    def _admit_stream(self, call: Call) -> None:
        if self._streams[call.party] >= (most := self._quotas().max_streams):
            detail = (
                f"The tenant has {most} event streams, downloads and large replies open. "
                "Close some, or ask the operator to raise quotas.max_streams."
            )
            raise Problem(429, "too_many_streams", detail, retry_after=1)
        _count(self._streams, call)

    def _admit_large(self, call: Call) -> None:
        """Refuse a large reply if the tenant has too much unread.

        A request that changed something always gets its reply.
        """
        if call.route.method == "GET" or call.replayed:
            if self._buffers.held[call.party] >= MAX_UNREAD_BYTES:
                detail = (
                    f"The tenant has {MAX_UNREAD_BYTES // MB} MB of replies unread. Read or close them first."
                )
                raise Problem(429, "too_many_streams", detail, retry_after=1)
            if call.route.download is None:
                self._admit_stream(call)

    async def respond(self, call: Call, reply: BaseModel | LongList | Response) -> Response:
        if isinstance(reply, LongList):
            return await self._list(call, reply)
        if isinstance(reply, Response):
            return await self._bounded(call, reply)
        if not self._buffers.held.get(call.party):
            return await self._bounded(call, _json(call, reply))
        # A reply's size shows only once it is made. While one large one is on its way, more are likely.
        async with turn():
            return await self._bounded(call, _json(call, reply))

    async def _bounded(self, call: Call, response: Response) -> Response:
        body = response.response
        if isinstance(body, DataBody) and len(body.data) > PIECE_BYTES:
            self._admit_large(call)
            held = await self._buffers.hold(call.party, body.data, exits_of(call.request))
            response.response = response.iterable_body_class(held.pieces())
        return response

    async def _list(self, call: Call, items: LongList) -> Response:
        done, until_sent = 0, exits_of(call.request).enter_context(ExitStack())

        async def part() -> bytes:
            nonlocal done
            opening = "," if done else f'{{"{items.field}":['
            texts = [item.model_dump_json() for item in await items.read(done)]
            done += len(texts)
            return f"{opening}{','.join(texts)}{']}' if done == items.length else ''}".encode()

        async def parts(held: Held) -> AsyncIterator[bytes]:
            while True:
                async for piece in held.pieces():
                    yield piece
                until_sent.close()
                if done == items.length:
                    return
                async with turn():
                    held = await self._buffers.hold(call.party, await part(), until_sent)

        first = await part()
        if done == items.length:
            return await self._bounded(call, Response(first, call.route.status, content_type=JSON))
        self._admit_large(call)
        held = await self._buffers.hold(call.party, first, until_sent)
        return Response(parts(held), call.route.status, content_type=JSON)
