"""The certificate authorities that git hosts are checked against, by the daemon and by git alike."""

from collections.abc import Iterator
from contextlib import contextmanager

from pinfold.daemon.config.builds import BuildSettings
from pinfold.daemon.services.outbound import Outbound
from pinfold.isolation.net import trust
from pinfold.isolation.net.transport import CheckedTransport
from pinfold.protocols.addresses import AllowList
from pinfold.protocols.problems import Problem


@contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except OSError:
        detail = (
            "The daemon cannot read its certificate authorities. Ask the operator to check [builds] ca_file."
        )
        raise Problem(503, "authorities_unreadable", detail) from None


async def bundle(outbound: Outbound, settings: BuildSettings) -> bytes:
    with _readable():
        return await outbound.bundle(trust.bundle(settings.ca_file))


async def transport(outbound: Outbound, settings: BuildSettings, listed: AllowList) -> CheckedTransport:
    with _readable():
        return await outbound.transport(listed, trust.bundle(settings.ca_file))
