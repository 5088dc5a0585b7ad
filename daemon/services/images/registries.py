"""How the daemon reaches registries: the operator's lists, and the operator's pull credentials."""

import contextlib
import logging
from collections.abc import AsyncIterator

from pinfold.daemon.config.images import ImagesConfig, PullCredential
from pinfold.daemon.services.images.repository import Login, Repository
from pinfold.daemon.services.outbound import Outbound
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.addresses import AllowList
from pinfold.protocols.oci.references import Reference
from pinfold.protocols.text import Unreadable, decode_text

log = logging.getLogger(__name__)


def _operators_login(credential: PullCredential) -> Login | None:
    try:
        return credential.username, decode_text(credential.password_file.read_bytes()).strip()
    except (OSError, Unreadable) as error:
        cause = error.strerror if isinstance(error, OSError) else f"it {error}"
        log.warning("%s cannot be read (%s), so the pull goes on without it", credential.password_file, cause)
        return None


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
    outbound: Outbound,
    config: ImagesConfig,
    reference: Reference,
    login: Login | None = None,
    *,
    known_public: bool = False,
) -> AsyncIterator[Repository]:
    """Open a repository for a pull: with a tenant's `login`, or else for a public image.

    `known_public` must be about this digest in this same repository, since anyone can publish a private image's
    manifest elsewhere.
    """
    async with _open(outbound, config, reference, login, "pull") as repository:
        credential = None if login else config.credentials.get(reference.registry)
        if credential and (operators := await in_thread(_operators_login, credential)):
            await repository.log_in_if_public(operators, known=known_public)
        yield repository


async def check_login(outbound: Outbound, config: ImagesConfig, registry: str, login: Login) -> None:
    async with _open(outbound, config, Reference(registry, "any"), login, "") as repository:
        await repository.check_login()


def for_push(
    outbound: Outbound, config: ImagesConfig, reference: Reference, login: Login | None
) -> contextlib.AbstractAsyncContextManager[Repository]:
    """Open a repository for a push. The operator's credentials are never used to write."""
    return _open(outbound, config, reference, login, "pull,push")
