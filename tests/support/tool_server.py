"""The MCP SDK's own server, on loopback."""

import json
import socket
import threading

import uvicorn
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.streamable_http import EventMessage, EventStore
from starlette.requests import Request
from starlette.responses import Response

LATEST = "2026-07-28"


def text(words):
    return types.CallToolResult(content=[types.TextContent(text=words)])


class _Events(EventStore):
    def __init__(self):
        self._kept = []

    async def store_event(self, stream_id, message):
        self._kept.append((stream_id, message))
        return str(len(self._kept) - 1)

    async def replay_events_after(self, last_event_id, send_callback):
        wanted = self._kept[int(last_event_id)][0]
        for number, (stream_id, message) in enumerate(self._kept):
            if number > int(last_event_id) and stream_id == wanted and message:
                await send_callback(EventMessage(message, str(number)))
        return wanted


class McpServer:
    """It lists one tool a page. An `older` one refuses the latest revision, and so has sessions.

    Replace `perform` to change what a tool does, or `intercept` to give a response in the server's place.
    """

    def __init__(self, tools=("lookup", "erase"), *, older=False, streams=True):
        self.tools, self.older, self._streams = list(tools), older, streams
        self.requests, self.called = [], []

    async def perform(self, context, name, arguments):
        return text(f"{name} got {json.dumps(arguments)}")

    def intercept(self, request):
        return None

    async def _list(self, context, params):
        at = int((params and params.cursor) or 0)
        tool = types.Tool(name=self.tools[at], input_schema={"type": "object"})
        return types.ListToolsResult(tools=[tool], next_cursor=str(at + 1) if self.tools[at + 1 :] else None)

    async def _call(self, context, params):
        self.called.append(params.name)
        return await self.perform(context, params.name, params.arguments)

    def _application(self):
        """Made in its own thread, since the SDK's locks bind to the loop that is running."""
        server = Server("test", on_list_tools=self._list, on_call_tool=self._call)
        app = server.streamable_http_app(
            json_response=not self._streams, event_store=_Events(), retry_interval=10
        )

        async def front(scope, receive, send):
            response = None
            if scope["type"] == "http":
                self.requests.append(request := Request(scope))
                response = self.intercept(request)
                if not response and self.older and request.headers.get("mcp-protocol-version") == LATEST:
                    response = Response(status_code=400)
            await (response or app)(scope, receive, send)

        return front

    def __enter__(self):
        listener = socket.create_server(("127.0.0.1", 0))
        self.origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.url = f"{self.origin}/mcp"
        self._server = uvicorn.Server(
            uvicorn.Config(
                self._application, factory=True, log_config=None, ws="none", timeout_graceful_shutdown=0.1
            )
        )
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self._server.should_exit = True
        self._thread.join()
