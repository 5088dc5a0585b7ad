"""The tools of `pinfold mcp`, and the sandbox in which they work."""

import base64
import codecs
import signal
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Annotated, Any, cast

import trio
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, ContentBlock, ImageContent, TextContent, ToolAnnotations
from pydantic import Field

from pinfold.client import AsyncClient
from pinfold.link import Link
from pinfold.protocols.api.code import MAX_CODE_SECONDS, CodeValue
from pinfold.protocols.api.sandboxes import MAX_SECONDS
from pinfold.protocols.limits import MB
from pinfold.protocols.problems import Problem
from pinfold.protocols.version import VERSION
from pinfold.sandbox import AsyncSandbox

#: A model reads all that a tool returns, so each stream, value, list or piece of a file is cut to this length.
MAX_TEXT = 30_000
MAX_OFFSET_BYTES = 100 * MB
MAX_IMAGE_BYTES, MAX_VALUES = 3 * MB, 20
_IMAGE_TYPES = {b"\x89PNG\r\n\x1a\n": "image/png", b"\xff\xd8\xff": "image/jpeg"}
_INSTRUCTIONS = (
    "These tools work in one Linux sandbox, which is yours alone and is deleted when this server ends. "
    "Paths are from /workspace. The network is closed, but for any hosts that the operator has listed."
)

Timeout = Annotated[float, Field(gt=0, le=MAX_CODE_SECONDS)]
Path = Annotated[str, Field(description="Absolute, or relative to /workspace.")]


def _text(text: str, heading: str = "") -> list[ContentBlock]:
    if len(text) > MAX_TEXT:
        half = MAX_TEXT // 2
        text = f"{text[:half]}\n[{len(text) - MAX_TEXT:,} characters left out]\n{text[-half:]}"
    return [TextContent(text=heading + text)] if text else []


def _image_type(data: bytes) -> str | None:
    return next((name for start, name in _IMAGE_TYPES.items() if data.startswith(start)), None)


def _image(data: bytes) -> list[ContentBlock]:
    if (media_type := _image_type(data)) is None:
        return []
    if len(data) > MAX_IMAGE_BYTES:
        return _text(f"[An image of over {MAX_IMAGE_BYTES // MB} MB was left out. Make it smaller.]")
    return [ImageContent(data=base64.b64encode(data).decode(), mime_type=media_type)]


def _value(value: CodeValue) -> list[ContentBlock]:
    for media_type in _IMAGE_TYPES.values():
        with suppress(ValueError):
            if image := _image(base64.b64decode(value.data.get(media_type, ""))):
                return image
    return _text(value.text)


class Tools:
    """The MCP tools. Their sandbox is made at the first call, and expires unless this process keeps renewing it."""

    def __init__(self, client: AsyncClient, options: dict[str, Any], linger: float) -> None:
        self._client, self._linger = client, linger
        self._options: dict[str, Any] = options | {"timeout_seconds": linger, "idle_seconds": MAX_SECONDS}
        self._box: AsyncSandbox | None = None
        self._opening = trio.Lock()
        self._has_state = False

    async def keep_alive(self) -> None:
        while True:
            await trio.sleep(self._linger / 4)
            with suppress(Problem, RuntimeError):  # The sandbox may have ended, or have no id yet.
                if self._box:
                    await self._box.set_timeout(self._linger)

    async def close(self) -> None:
        with suppress(Problem):  # If this fails, the sandbox expires by itself.
            if self._box:
                await self._box.aclose()

    @asynccontextmanager
    async def _sandbox(self) -> AsyncIterator[AsyncSandbox]:
        box = None
        try:
            async with self._opening:
                if self._box is None:
                    self._box = AsyncSandbox(self._client, **self._options)
                    try:
                        await self._box.open()
                    except BaseException:
                        self._box = None
                        raise
                box = self._box
            yield box
        except Problem as problem:
            if box and problem.code in ("sandbox_ended", "not_found"):
                self._box, self._has_state = None if self._box is box else self._box, False
                raise ToolError(
                    "The sandbox has ended, with its files. The next call gets a new one."
                ) from None
            if box and problem.code == "sandbox_paused":
                with suppress(Problem):
                    await box.resume()
                raise ToolError(
                    "The sandbox had been paused, which ended its processes. Call again."
                ) from None
            raise ToolError(problem.detail) from None

    async def run_code(self, code: str, timeout_seconds: Timeout = 120) -> CallToolResult:
        """Run Python, as in a notebook: variables and imports are kept from call to call.

        Gives what it prints, the value of its last expression, and any matplotlib figures as images.
        """
        async with self._sandbox() as box:
            result = await box.run_code(code, timeout_seconds=timeout_seconds)
        forgot, self._has_state = result.fresh and self._has_state, result.ending != "lost"
        content = _text(
            "[The interpreter was started again, so earlier variables are gone.]" if forgot else ""
        )
        content += _text(result.stdout) + _text(result.stderr, "stderr:\n")
        # The last result is always kept, since it is the expression's value.
        for value in result.results[: MAX_VALUES - 1] + result.results[MAX_VALUES - 1 :][-1:]:
            content += _value(value)
        if result.truncated or len(result.results) > MAX_VALUES:
            content += _text("[Some output was left out. Write it to a file instead.]")
        if error := result.error:
            said = f"{error.name}: {error.message}"
            content += _text(
                error.traceback + said if result.ending != "finished" else error.traceback or said
            )
        return CallToolResult(content=content or _text("[No output]"), is_error=bool(error))

    async def run_command(self, command: str, timeout_seconds: Timeout = 120) -> CallToolResult:
        """Run a command with `sh` in /workspace, and give its output. What it starts with `&` goes on running."""
        async with self._sandbox() as box:
            result = await box.exec(command, timeout_seconds=timeout_seconds)
        content = _text(result.stdout.text) + _text(result.stderr.text, "stderr:\n")
        if result.stdout.truncated or result.stderr.truncated:
            content += _text("[The end of the output was left out. Write it to a file instead.]")
        ending = f"exit status {result.exit_code}" if result.ending == "exited" else result.ending
        content += _text(f"[{ending}] {result.detail or ''}".strip())
        return CallToolResult(content=content, is_error=not result.passed)

    async def read_file(
        self,
        path: Path,
        offset: Annotated[int, Field(ge=0, le=MAX_OFFSET_BYTES, description="Where to start, in bytes.")] = 0,
    ) -> CallToolResult:
        """Read a text file, or look at a PNG or JPEG image. A long text comes in pieces, each with the next offset."""
        data, skipped = bytearray(), 0
        async with self._sandbox() as box:
            chunks = cast(AsyncGenerator[bytes, None], self._client.sandboxes.read_file(box.id, path))
            async with aclosing(chunks):
                async for chunk in chunks:
                    data += chunk[offset - skipped :]
                    skipped = min(offset, skipped + len(chunk))
                    if len(data) > (MAX_IMAGE_BYTES if _image_type(bytes(data[:8])) else MAX_TEXT):
                        break
        if image := _image(bytes(data)):
            return CallToolResult(content=image)
        if b"\0" in (piece := data[:MAX_TEXT]):
            raise ToolError(f"{path!r} is neither UTF-8 text nor an image. Read it with run_code.")
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        content = _text(decoder.decode(piece, len(data) <= MAX_TEXT))
        if len(data) > MAX_TEXT:
            content += _text(f"[There is more, at offset {offset + MAX_TEXT - len(decoder.getstate()[0])}.]")
        return CallToolResult(content=content or _text("[Empty]"))

    async def write_file(self, path: Path, content: str) -> CallToolResult:
        """Write a text file, in place of any that is there. Missing folders are made."""
        async with self._sandbox() as box:
            entry = await box.write_file(path, content)
        return CallToolResult(content=_text(f"Wrote {entry.size_bytes} bytes to {entry.path}."))

    async def list_files(self, path: Path = ".") -> CallToolResult:
        """List what a folder holds, with each entry's kind and its size in bytes."""
        async with self._sandbox() as box:
            found = await box.list_files(path)
        lines = [f"{entry.kind}\t{entry.size_bytes}\t{entry.path}" for entry in found.items]
        return CallToolResult(content=_text("\n".join(lines + ["[And more]"] * found.truncated) or "[Empty]"))


async def _close_on_signal(tools: Tools) -> None:
    """On a signal, remove the sandbox and then die of that signal.

    A normal exit is not possible, because the SDK reads its input in a thread that cannot be cancelled.
    """
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        number = await anext(signals)
        await tools.close()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


async def serve(link: Link, options: dict[str, Any], linger: float) -> None:
    """Serve MCP on stdio until the input ends."""
    server: MCPServer[None] = MCPServer(
        "pinfold", instructions=_INSTRUCTIONS, version=VERSION, log_level="WARNING"
    )
    async with AsyncClient(link.url, link.token) as client, trio.open_nursery() as nursery:
        tools = Tools(client, options, linger)
        for changing in (tools.run_code, tools.run_command, tools.write_file):
            server.add_tool(changing)
        for reading in (tools.read_file, tools.list_files):
            server.add_tool(reading, annotations=ToolAnnotations(read_only_hint=True))
        nursery.start_soon(tools.keep_alive)
        nursery.start_soon(_close_on_signal, tools)
        try:
            await server.run_stdio_async()
        finally:
            await tools.close()
        nursery.cancel_scope.cancel()
