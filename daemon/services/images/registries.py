"""How the daemon reaches registries: the operator's lists, and the operator's pull credentials."""

import contextlib
from collections.abc import AsyncIterator

import trio

from pinfold.daemon.config.images import ImagesConfig, PullCredential
from pinfold.daemon.services.images.repository import UNAVAILABLE, Login, Repository
from pinfold.daemon.services.outbound import Outbound
from pinfold.protocols.addresses import AllowList
from pinfold.protocols.oci.references import Reference
from pinfold.protocols.problems import Problem
from pinfold.protocols.text import Unreadable, decode_text


def _login(credential: PullCredential) -> Login:
    try:
        return credential.username, decode_text(credential.password_file.read_bytes()).strip()
    except (OSError, Unreadable):
        detail = "The daemon cannot read its password_file for this registry. Tell the operator."
        raise Problem(503, UNAVAILABLE, detail) from None


@contextlib.asynccontextmanager
async def _open(
    outbound: Outbound, config: ImagesConfig, reference: Reference, login: Login | None, actions: str
) -> AsyncIterator[Repository]:
    # Connections of its own, so that one tenant's slow registry cannot use up another's.
    listed = AllowList((*config.plain_http, *config.private))
    async with await outbound.transport(listed) as transport:
        plain_http = AllowList(config.plain_http)
        yield Repository(transport, reference, plain_http, config.stall_seconds, login=login, actions=actions)


@contextlib.asynccontextmanager
async def for_pull(
    outbound: Outbound, config: ImagesConfig, reference: Reference
) -> AsyncIterator[Repository]:
    async with _open(outbound, config, reference, None, "pull") as repository:
        if credential := config.credentials.get(reference.registry):
            await repository.log_in_if_public(await trio.to_thread.run_sync(_login, credential))
        yield repository


def for_push(
    outbound: Outbound, config: ImagesConfig, reference: Reference, login: Login | None
) -> contextlib.AbstractAsyncContextManager[Repository]:
    """The operator's credentials are never used to write."""
    return _open(outbound, config, reference, login, "pull,push")
