"""The daemon's own connections to other hosts, all of which follow `[network]`."""

from collections.abc import Callable
from pathlib import Path

import httpx

from pinfold.daemon.config.network import NetworkSettings
from pinfold.isolation.net import trust
from pinfold.isolation.net.transport import CheckedTransport
from pinfold.isolation.net.upstream import proxy_failure_reason
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.addresses import AllowList, AnyEndpoint
from pinfold.protocols.proxies import Proxy


def failure_reason(error: BaseException) -> str | None:
    """What the operator can mend in `[network]`, if that is why a connection failed. A tenant may see it."""
    if why := trust.tls_failure_reason(error):
        return (
            f"its certificate is not trusted: {why}; the operator can name its authority in network.ca_file"
        )
    return proxy_failure_reason(error)


class Outbound(httpx.AsyncBaseTransport):
    """The daemon's outbound connections.

    Used as a transport it checks no address, so give it only the operator's URLs.
    """

    def __init__(self, settings: Callable[[], NetworkSettings] = NetworkSettings) -> None:
        self._settings = settings
        #: Transports by their settings. One that a reload has outdated is kept, since it may still carry a reply.
        self._shared: dict[tuple[Proxy | None, bytes], CheckedTransport] = {}

    async def transport(self, listed: AllowList, ca_file: Path | None = None) -> CheckedTransport:
        """Make a transport with its own connections.

        `ca_file` replaces the host's authorities, and may raise OSError.
        """
        settings = self._settings()
        context = await in_thread(trust.bundle_context, ca_file, settings.authorities)
        return CheckedTransport(listed, context, settings.upstream)

    async def bundle(self, ca_file: Path) -> bytes:
        """Return `ca_file` plus the operator's authorities, for a guest whose config section has one.

        Raises OSError.
        """
        return await in_thread(trust.read_bundle, ca_file) + self._settings().authorities

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        settings = self._settings()
        if (key := (settings.upstream, settings.authorities)) not in self._shared:
            context = await in_thread(trust.bundle_context, None, settings.authorities)
            self._shared.setdefault(key, CheckedTransport(AnyEndpoint(), context, settings.upstream, None))
        return await self._shared[key].handle_async_request(request)

    async def aclose(self) -> None:
        while self._shared:
            await self._shared.popitem()[1].aclose()
