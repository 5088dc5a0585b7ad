"""A connection to one upstream MCP server, through the official SDK."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import httpx
import httpx2
import trio
from mcp import (
    Client,
    ConnectionClosedError,
    InputRequiredRoundsExceededError,
    MCPError,
    SessionNotFoundError,
)
from mcp.client.streamable_http import streamable_http_client
from mcp.types import Implementation
from pydantic import BaseModel

from pinfold.daemon.config.agents import ToolServer
from pinfold.daemon.services.gateway.mcp_transport import BrokeOff, Fault, KeyedTransport
from pinfold.daemon.services.gateway.upstreams import ToolServerFault, read_key
from pinfold.protocols.acp.framing import Json
from pinfold.protocols.gateway.mcp import RpcError, older_result, older_tool
from pinfold.protocols.version import VERSION

T = TypeVar("T")

MAX_PAGES = 100
#: A tool may run for long, but a list of tools is waited for by a user or by a starting agent.
LIST_SECONDS = 20

_NOT_MCP = "sent something that is not an MCP reply"

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Link:
    client: Client
    transport: KeyedTransport
    #: Set once the link takes no new request. It closes when its last request is over.
    retired: trio.Event = field(default_factory=trio.Event)
    requests: int = 0
    answered: trio.Event = field(default_factory=trio.Event)


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


class McpClient:
    """An MCP client. It raises `RpcError` for the server's own errors, and `Problem` if the server cannot be reached.

    It connects at the first request. The connection lives in `nursery`, and says goodbye when that is cancelled.
    """

    def __init__(self, nursery: trio.Nursery, http: httpx.AsyncClient, name: str, server: ToolServer) -> None:
        self._nursery, self._http, self._name, self.server = nursery, http, name, server
        self._connecting = trio.Lock()
        self._link: _Link | None = None

    async def tools(self) -> list[Json]:
        found: list[Json] = []
        cursor = None
        with trio.move_on_after(min(LIST_SECONDS, self.server.timeout_seconds)):
            for _ in range(MAX_PAGES):
                page = await self._request(partial(Client.list_tools, cursor=cursor))
                found += [older_tool(_wire(tool)) for tool in page.tools]
                if not (cursor := page.next_cursor):
                    return found
        raise ToolServerFault(self._name, "did not finish listing its tools")

    async def call(self, tool: str, arguments: Json) -> Json:
        """Call a tool. If this is cancelled, or the time runs out, the server is told to stop."""
        with trio.move_on_after(self.server.timeout_seconds):
            return older_result(_wire(await self._request(lambda client: client.call_tool(tool, arguments))))
        what = f"did not answer in {self.server.timeout_seconds:g} s"
        raise ToolServerFault(self._name, what, may_have_acted=True)

    def retire(self) -> None:
        if self._link:
            self._link.retired.set()

    async def _request(self, send: Callable[[Client], Awaitable[T]]) -> T:
        # Read only here, so that after a reload a new key never goes to the old address, even with a goodbye.
        key = await read_key(self._name, self.server)
        # A forgotten session means that the request was not run, so even a call is safe to send again.
        for _ in range(2):
            link = await self._connected(key)
            link.transport.key = key
            link.requests += 1
            try:
                return await send(link.client)
            except SessionNotFoundError:
                link.retired.set()
            except ConnectionClosedError as error:
                cause = error.__cause__
                what = str(cause) if isinstance(cause, Fault) else f"gave no answer ({error.message})"
                sent = isinstance(cause, BrokeOff) or not isinstance(cause, Fault)
                raise ToolServerFault(self._name, what, may_have_acted=sent) from None
            except MCPError as error:
                raise RpcError(error.code, error.message) from None
            except InputRequiredRoundsExceededError:
                raise ToolServerFault(self._name, "keeps asking for more input") from None
            except ValueError:
                raise ToolServerFault(self._name, _NOT_MCP, may_have_acted=True) from None
            finally:
                link.requests -= 1
                link.answered.set()
        raise ToolServerFault(self._name, "keeps forgetting its session")

    async def _connected(self, key: str | None) -> _Link:
        async with self._connecting:
            if self._link is None or self._link.retired.is_set():
                self._link = await self._nursery.start(self._hold, key)
            return self._link

    async def _hold(self, key: str | None, task_status: trio.TaskStatus[_Link]) -> None:
        """Hold one connection open. This is a task of its own, since one task must enter and leave the SDK's client."""
        link, failure = None, None
        transport = KeyedTransport(self._http, self.server.timeout_seconds)
        transport.key = key
        http = httpx2.AsyncClient(transport=transport, trust_env=False)
        streams = streamable_http_client(
            self.server.url,
            http_client=http,
            max_sse_event_size=None,  # The transport bounds each reply.
            keep_open_on_network_error=True,
        )
        we = Implementation(name="pinfold", version=VERSION)
        try:
            # Checking a result against its schema is the agent's business.
            async with (
                http,
                Client(streams, client_info=we, cache=None, validate_tool_results=False) as client,
            ):
                transport.connected = True
                task_status.started(link := _Link(client, transport))
                await link.retired.wait()
                while link.requests:
                    link.answered = trio.Event()
                    await link.answered.wait()
        except* Exception as errors:
            failure = _first(errors)
        finally:
            if link:
                link.retired.set()
        if failure and not link:
            raise ToolServerFault(self._name, _why_unconnected(failure, transport.status))
        if failure:
            # Its requests have been failed, and the next one connects again.
            log.warning("the connection to tool server %s ended (%s)", self._name, type(failure).__name__)


def _why_unconnected(error: BaseException, status: int) -> str:
    if isinstance(error.__cause__, Fault):
        return str(error.__cause__)
    if status >= 300:
        return f"answered HTTP {status}"
    return (
        f"refused to connect ({str(error)[:200]})" if isinstance(error, MCPError | RuntimeError) else _NOT_MCP
    )


def _wire(model: BaseModel) -> Json:
    return model.model_dump(mode="json", by_alias=True, exclude_unset=True)
