"""The operator's model routes and tool servers: who may use each, its key, and its replies."""

import logging
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import httpx
import trio

from pinfold.daemon.config.agents import Upstream
from pinfold.protocols.problems import Problem
from pinfold.protocols.text import Unreadable, decode_text

U = TypeVar("U", bound=Upstream)

#: The status for what only the operator can mend. It is the one status that no agent retries.
FINAL_STATUS = 400

_KEY = re.compile(r"[\x21-\x7e]{1,8192}")

log = logging.getLogger(__name__)


class ToolServerFault(Problem):
    def __init__(self, name: str, what: str, *, may_have_acted: bool = False) -> None:
        super().__init__(502, "tool_server_unavailable", f"Tool server {name!r} {what}. Tell the operator.")
        self.may_have_acted = may_have_acted


def open_to(upstreams: Mapping[str, U], tenant: str) -> dict[str, U]:
    return {name: upstream for name, upstream in upstreams.items() if tenant in upstream.tenants}


def permitted(upstreams: Mapping[str, U], noun: str, name: str, tenant: str, status: int = 403) -> U:
    """Return the tenant's upstream of that name. A missing one and another tenant's raise the same Problem."""
    available = open_to(upstreams, tenant)
    if name not in available:
        raise Problem(
            status,
            f"unknown_{noun.replace(' ', '_')}",
            f"Tenant {tenant!r} has no {noun} {name!r}. It has: {', '.join(available) or 'none'}. "
            f"The operator adds one in the daemon's config, and lists the tenant under its `tenants`.",
        )
    return available[name]


async def read_key(name: str, upstream: Upstream) -> str | None:
    if upstream.api_key_file is None:
        return None
    try:
        key = decode_text(await trio.Path(upstream.api_key_file).read_bytes()).strip()
        if _KEY.fullmatch(key):
            return key
        cause = "must hold one key and nothing else"
    except OSError as error:
        cause = f"cannot be read: {error.strerror}"
    except Unreadable as error:
        cause = str(error)
    log.error("the api_key_file of %s, %s, %s", name, upstream.api_key_file, cause)
    raise Problem(
        FINAL_STATUS, "key_unavailable", f"The api_key_file of {name!r} {cause}. Tell the operator."
    )


@asynccontextmanager
async def chunks_of(reply: httpx.Response) -> AsyncIterator[AsyncIterator[bytes]]:
    """Yield a reply's chunks, and clean up even if they are not read to the end."""
    chunks = reply.aiter_bytes()
    try:
        yield chunks
    finally:
        await abandon(chunks)


async def abandon(chunks: AsyncIterator[bytes]) -> None:
    # httpx stacks generators that do not close each other. Only an error in the innermost ends all.
    with trio.CancelScope() as scope, suppress(httpx.HTTPError):
        scope.cancel()
        async for _ in chunks:
            pass
