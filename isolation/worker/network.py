"""A guest's ways out: listeners on its own loopback, for the daemon or for the egress proxy."""

import os
from collections.abc import Callable, Sequence

import trio

from pinfold.isolation.files.faults import HOST_ERRORS
from pinfold.isolation.linux.netns import listen_inside
from pinfold.isolation.net.proxy import proxy_environment, serve_proxy
from pinfold.isolation.worker.container import Container
from pinfold.protocols.addresses import AllowList
from pinfold.protocols.proxies import Proxy
from pinfold.protocols.worker.errors import HostUnavailable, SandboxLost, StartError, WorkerError

#: The pause when the worker is out of descriptors or memory. The guest's connection keeps its place meanwhile.
ACCEPT_PAUSE_SECONDS = 0.1


class Network:
    def __init__(
        self, container: Container, nursery: trio.Nursery, upstream: Callable[[], Proxy | None]
    ) -> None:
        self._upstream = upstream
        self._container = container
        self._nursery = nursery
        self._opening = trio.Lock()
        self._listeners: dict[int, trio.SocketListener] = {}
        self._proxy: trio.SocketListener | None = None
        self._refused: list[str] = []
        self._news = trio.Event()
        self._closed = False

    async def _open(self, port: int) -> trio.SocketListener:
        try:
            pidfd = self._container.open_init()
            try:
                plain = await trio.to_thread.run_sync(listen_inside, pidfd, port)
            finally:
                os.close(pidfd)
        except OSError as error:
            if getattr(error, "errno", None) in HOST_ERRORS:
                raise HostUnavailable(f"it cannot open a socket: {error}") from error
            raise StartError(f"Could not listen on port {port} of the sandbox: {error}") from error
        if self._closed:
            plain.close()
            raise SandboxLost("The sandbox has been removed.")
        return trio.SocketListener(trio.socket.from_stdlib_socket(plain))

    async def listen(self, port: int) -> None:
        async with self._opening:
            if port not in self._listeners:
                self._listeners[port] = await self._open(port)

    async def accept(self, port: int) -> trio.SocketStream:
        if port not in self._listeners:
            raise WorkerError(f"Nothing listens on port {port} of the sandbox.")
        while True:
            try:
                return await self._listeners[port].accept()
            except trio.ClosedResourceError:
                raise SandboxLost("The sandbox has been removed.") from None
            except OSError:
                await trio.sleep(ACCEPT_PAUSE_SECONDS)

    async def allow_egress(self, endpoints: Sequence[str], port: int) -> dict[str, str]:
        """Start the egress proxy, and return its variables. A later call does not change the list."""
        async with self._opening:
            if self._proxy is None:
                listed, self._proxy = AllowList(endpoints), await self._open(port)
                self._nursery.start_soon(serve_proxy, self._proxy, listed, self._note_refusal, self._upstream)
        return proxy_environment(self._proxy)

    def _note_refusal(self, endpoint: str) -> None:
        self._refused.append(endpoint)
        self._news.set()
        self._news = trio.Event()

    async def refused(self, known: int, wait: bool) -> list[str]:
        while wait and len(self._refused) <= known:
            if self._closed:
                raise SandboxLost("The sandbox has been removed.")
            await self._news.wait()
        return self._refused[known:]

    def close(self) -> None:
        """Close the listeners. The proxy closes its own when the nursery is cancelled."""
        self._closed = True
        self._news.set()
        for listener in self._listeners.values():
            listener.socket.close()
