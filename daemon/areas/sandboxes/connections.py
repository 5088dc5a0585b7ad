"""Connections to ports inside a sandbox. Each is a run of the file tool, whose two directions are two routes."""

from collections.abc import AsyncIterable

import trio

from pinfold.daemon.areas.sandboxes import files
from pinfold.daemon.areas.sandboxes.live import LiveSandbox
from pinfold.daemon.areas.sandboxes.tool import Tool
from pinfold.daemon.services.tasks import Tasks
from pinfold.protocols.problems import Problem, not_found

#: A connection that nobody reads within this time is closed.
CLAIM_SECONDS = 30


class Connections:
    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._open: dict[tuple[str, str], Tool] = {}
        self._unread: set[str] = set()

    async def open(self, live: LiveSandbox, port: int) -> str:
        tool = await files.opened(await Tool.start(live, None, "connect", "/", str(port)))
        self._open[live.id, tool.id] = tool
        self._unread.add(tool.id)
        self._tasks.spawn(self._close_unless_read, live, tool.id)
        await tool.receive(1)
        return tool.id

    async def _close_unless_read(self, live: LiveSandbox, connection_id: str) -> None:
        await trio.sleep(CLAIM_SECONDS)
        if connection_id in self._unread:
            self.close(live, connection_id)

    def read(self, live: LiveSandbox, connection_id: str) -> Tool:
        """Claim a connection for its one reader, who must close it afterwards."""
        if connection_id not in self._unread or (live.id, connection_id) not in self._open:
            raise not_found("connection", connection_id)
        self._unread.remove(connection_id)
        return self._open[live.id, connection_id]

    async def write(
        self, live: LiveSandbox, connection_id: str, chunks: AsyncIterable[bytes], *, close: bool
    ) -> None:
        if (tool := self._open.get((live.id, connection_id))) is None:
            raise not_found("connection", connection_id)
        async with live.inputs[tool.id]:  # One request's bytes are never mixed with another's.
            async for chunk in chunks:
                if not await tool.offer(chunk):
                    raise Problem(409, "input_closed", "The connection has ended, or its input was closed.")
            if close:
                await tool.close_stdin()

    def close(self, live: LiveSandbox, connection_id: str) -> None:
        self._unread.discard(connection_id)
        if tool := self._open.pop((live.id, connection_id), None):
            tool.close()
