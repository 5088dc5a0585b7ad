"""The two clients. They have the same methods; those of `AsyncClient` are awaited."""

import copy
import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, Unpack

from pinfold.link import Link, require
from pinfold.resource import W
from pinfold.wire import AsyncWire, SyncWire

if TYPE_CHECKING:
    from pinfold.programs import Completed, Options, Program
    from pinfold.resources.agents import Agents
    from pinfold.resources.builds import Builds
    from pinfold.resources.contracts import Contracts, Verifications
    from pinfold.resources.gates import Gates
    from pinfold.resources.harnesses import Profiles, Releases
    from pinfold.resources.host import Host
    from pinfold.resources.images import Images
    from pinfold.resources.repositories import Repositories
    from pinfold.resources.runs import Blobs, Runs
    from pinfold.resources.sandboxes import Sandboxes
    from pinfold.resources.secrets import Secrets
    from pinfold.resources.sessions import Sessions
    from pinfold.resources.tenants import Tenants, Tokens
    from pinfold.resources.webhooks import Webhooks
    from pinfold.resources.workers import Workers

#: A resource is imported on its first use, which keeps the command line's start short.
_MODULES = {
    "runs": "runs",
    "blobs": "runs",
    "images": "images",
    "contracts": "contracts",
    "verifications": "contracts",
    "sandboxes": "sandboxes",
    "sessions": "sessions",
    "repositories": "repositories",
    "agents": "agents",
    "releases": "harnesses",
    "profiles": "harnesses",
    "builds": "builds",
    "gates": "gates",
    "secrets": "secrets",
    "webhooks": "webhooks",
    "tenants": "tenants",
    "tokens": "tenants",
    "workers": "workers",
    "host": "host",
}


class _Client(Generic[W]):
    runs: "Runs[W]"
    blobs: "Blobs[W]"
    images: "Images[W]"
    contracts: "Contracts[W]"
    verifications: "Verifications[W]"
    sandboxes: "Sandboxes[W]"
    sessions: "Sessions[W]"
    repositories: "Repositories[W]"
    agents: "Agents[W]"
    releases: "Releases[W]"
    profiles: "Profiles[W]"
    builds: "Builds[W]"
    gates: "Gates[W]"
    secrets: "Secrets[W]"
    webhooks: "Webhooks[W]"
    tenants: "Tenants[W]"
    tokens: "Tokens[W]"
    workers: "Workers[W]"
    host: "Host[W]"
    _wire: W

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name not in _MODULES:
                raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
            module = importlib.import_module(f"pinfold.resources.{_MODULES[name]}")
            return getattr(module, name.title())(self._wire)

    @property
    def link(self) -> Link:
        return self._wire.link

    def idempotent(self, key: str) -> Self:
        """Return a view of this client that sends `key` as the Idempotency-Key.

        Use it for one request and its retries.
        """
        view = copy.copy(self)
        view._wire = copy.copy(self._wire)
        view._wire.headers = self._wire.headers | {"Idempotency-Key": key}
        return view


class Client(_Client[SyncWire]):
    """The blocking client. A request that the daemon refuses raises `Problem`.

    Without arguments it uses PINFOLD_URL and PINFOLD_TOKEN, or else the daemon on this host.
    """

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._wire = SyncWire(require(url, token))

    def run(self, command: Sequence[str], **options: "Unpack[Options]") -> "Completed":
        """Run one program in a fresh sandbox, and wait for its result."""
        return self.run_many([{"command": command, **options}])[0]

    def run_many(
        self, programs: "Iterable[Program]", *, progress: "Callable[[int, Completed], object] | None" = None
    ) -> "list[Completed]":
        """Run each program in its own sandbox, as many at once as the daemon allows.

        The results are in the programs' order. `progress` is called with the count so far and each result in turn. An
        error cancels the unfinished programs.
        """
        from pinfold.programs import run_all

        return self._wire.exchange(run_all(programs, progress))

    def close(self) -> None:
        self._wire.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Client[AsyncWire]):
    """The async version of `Client`, for trio or asyncio."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._wire = AsyncWire(require(url, token))

    async def run(self, command: Sequence[str], **options: "Unpack[Options]") -> "Completed":
        return (await self.run_many([{"command": command, **options}]))[0]

    async def run_many(
        self, programs: "Iterable[Program]", *, progress: "Callable[[int, Completed], object] | None" = None
    ) -> "list[Completed]":
        from pinfold.programs import run_all

        return await self._wire.exchange(run_all(programs, progress))

    async def aclose(self) -> None:
        await self._wire.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
