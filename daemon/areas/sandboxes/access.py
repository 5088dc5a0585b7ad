"""Routes into a running sandbox: its processes, its files and its ports.

Each runs something there, and can reach its secrets, so each needs a token that may write.
"""

import json
import posixpath
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack
from functools import partial

from quart import Response

from pinfold.daemon.areas.sandboxes import archives, code, files, processes
from pinfold.daemon.areas.sandboxes.connections import Connections
from pinfold.daemon.areas.sandboxes.live import LiveSandbox
from pinfold.daemon.areas.sandboxes.tool import Tool
from pinfold.daemon.engine.output import output_data
from pinfold.daemon.http import streams
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import WRITE, Routes
from pinfold.daemon.http.streams import HEARTBEAT_SECONDS, EventStreams, Frame
from pinfold.daemon.http.width import widen
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.images.chunk_file import as_file
from pinfold.protocols.api.code import Code, CodeResult, ContextQuery
from pinfold.protocols.api.pages import AfterQuery, Page
from pinfold.protocols.api.sandboxes import (
    Connection,
    Done,
    Exec,
    FileEntry,
    FileList,
    FileQuery,
    InputQuery,
    ListQuery,
    Move,
    NewConnection,
    NewProcess,
    Process,
    Signal,
    TerminalSize,
    WatchQuery,
)
from pinfold.protocols.api.steps import StepResult
from pinfold.protocols.limits import MB

#: Finds a running sandbox, given a tenant and the sandbox's id.
Reach = Callable[[str, str], Awaitable[LiveSandbox]]

_AT = "/v1/sandboxes/<sandbox_id>"
_DISK_ADVICE = "That is the sandbox's disk."


async def enter(reach: Reach, call: Call, sandbox_id: str) -> LiveSandbox:
    """Return the running sandbox, marked as in use until the request and its reply are over."""
    live, using = await reach(call.tenant, sandbox_id), ExitStack()
    using.enter_context(live.in_use())
    call.afterwards(using.close)
    return live


async def received(tool: Tool) -> AsyncIterator[bytes]:
    while data := await tool.receive():
        yield data


def process_routes(reach: Reach, blobs: Blobs, event_streams: EventStreams) -> Routes:
    api, inside = Routes("Sandboxes"), partial(enter, reach)

    @api.post(f"{_AT}/exec", status=200)
    async def exec_in_sandbox(call: Call, sandbox_id: str, body: Exec) -> StepResult:
        """Run a command, and return its result. What it leaves running lives on, unless a limit ended it."""
        processes.check(body)
        live = await inside(call, sandbox_id)
        given = {key: content for key, content in (("stdin", body.stdin), ("expect", body.expect)) if content}
        inputs = dict(zip(given, await blobs.take(call.tenant, given), strict=True))
        await call.outlast_caller()
        return await processes.execute(live, body, inputs, call.afterwards)

    @api.post(f"{_AT}/processes")
    async def start_process(call: Call, sandbox_id: str, body: NewProcess) -> Process:
        """Start a process in the background, with a terminal or without."""
        return await processes.start(await inside(call, sandbox_id), body)

    @api.get(f"{_AT}/processes", scopes=WRITE)
    async def list_processes(call: Call, sandbox_id: str) -> Page[Process]:
        """List background processes, oldest first, including those that have ended."""
        return Page(items=await processes.listed(await inside(call, sandbox_id)))

    @api.get(f"{_AT}/processes/<process_id>", scopes=WRITE)
    async def get_process(call: Call, sandbox_id: str, process_id: str) -> Process:
        """Get a background process."""
        return await processes.find(await inside(call, sandbox_id), process_id)

    @api.get(f"{_AT}/processes/<process_id>/events", scopes=WRITE, download=streams.EVENT_STREAM)
    async def follow_process(call: Call, sandbox_id: str, process_id: str, query: AfterQuery) -> Response:
        """Follow a process's events: `stdout`, `stderr`, `dropped`, and finally `exit`.

        An id counts the bytes so far.
        """
        place = await processes.follow(
            await inside(call, sandbox_id), process_id, streams.last_event(call, query)
        )

        async def take() -> list[Frame] | None:
            if place.outcome:
                return None
            frames, before = [], place.offset
            for piece in await place.take(HEARTBEAT_SECONDS):
                if (start := piece.end - len(piece.data)) > before:
                    frames.append(Frame(start, "dropped", json.dumps({"bytes": start - before})))
                kind, before = "stderr" if piece.is_stderr else "stdout", piece.end
                frames.append(Frame(piece.end, kind, json.dumps(output_data(piece.data))))
            return (
                [*frames, Frame(before + 1, "exit", place.outcome.model_dump_json())]
                if place.outcome
                else frames
            )

        return event_streams.live(call, take)

    @api.post(
        f"{_AT}/processes/<process_id>/input", status=200, upload=streams.OCTET_STREAM, passes_through=True
    )
    async def write_to_process(call: Call, sandbox_id: str, process_id: str, query: InputQuery) -> Done:
        """Write bytes to a process's standard input."""
        await processes.write(
            await inside(call, sandbox_id), process_id, call.chunks(sys.maxsize), close=query.close
        )
        return Done()

    @api.post(f"{_AT}/processes/<process_id>/signal", status=200)
    async def signal_process(call: Call, sandbox_id: str, process_id: str, body: Signal) -> Process:
        """Send a process a signal."""
        return await processes.send_signal(await inside(call, sandbox_id), process_id, body.signal)

    @api.post(f"{_AT}/processes/<process_id>/resize", status=200)
    async def resize_terminal(call: Call, sandbox_id: str, process_id: str, body: TerminalSize) -> Process:
        """Change the size of a process's terminal."""
        return await processes.resize(await inside(call, sandbox_id), process_id, body)

    return api


def code_routes(reach: Reach) -> Routes:
    api, inside = Routes("Sandboxes"), partial(enter, reach)

    @api.post(f"{_AT}/code", status=200)
    async def run_code(call: Call, sandbox_id: str, body: Code) -> CodeResult:
        """Run Python, with its state kept between calls. Hanging up interrupts it."""
        return await code.run(await inside(call, sandbox_id), body)

    @api.delete(f"{_AT}/code")
    async def remove_context(call: Call, sandbox_id: str, query: ContextQuery) -> Done:
        """End a context's interpreter, so that its next call starts afresh."""
        await code.remove(await inside(call, sandbox_id), query.context)
        return Done()

    return api


def file_routes(reach: Reach, event_streams: EventStreams) -> Routes:
    api, inside = Routes("Sandboxes"), partial(enter, reach)

    @api.get(f"{_AT}/files", scopes=WRITE, download=streams.OCTET_STREAM)
    async def read_sandbox_file(call: Call, sandbox_id: str, query: FileQuery) -> Response:
        """Download a file."""
        widen(call.request)
        tool = await files.read(await inside(call, sandbox_id), query.user, query.path)
        call.afterwards(tool.close)
        return streams.download(streams.or_cut_short(received(tool)), posixpath.basename(query.path))

    @api.put(f"{_AT}/files", upload=streams.OCTET_STREAM)
    async def write_sandbox_file(call: Call, sandbox_id: str, query: FileQuery) -> FileEntry:
        """Write a file, and make the folders that it lacks."""
        widen(call.request)
        live = await inside(call, sandbox_id)
        return await files.write(
            live, query.user, query.path, call.chunks(live.shape.disk_mb * MB, _DISK_ADVICE)
        )

    @api.delete(f"{_AT}/files")
    async def remove_sandbox_file(call: Call, sandbox_id: str, query: FileQuery) -> FileEntry:
        """Remove a file, or a folder with all that it holds."""
        return await files.simple(await inside(call, sandbox_id), query.user, "remove", query.path)

    @api.get(f"{_AT}/files/stat", scopes=WRITE)
    async def describe_sandbox_file(call: Call, sandbox_id: str, query: FileQuery) -> FileEntry:
        """Describe a file, a folder or a link."""
        return await files.simple(await inside(call, sandbox_id), query.user, "stat", query.path)

    @api.get(f"{_AT}/files/list", scopes=WRITE)
    async def list_sandbox_files(call: Call, sandbox_id: str, query: ListQuery) -> FileList:
        """List what is beneath a folder, in name order."""
        return await files.listing(await inside(call, sandbox_id), query.user, query.path, query.depth)

    @api.post(f"{_AT}/files/mkdir")
    async def make_sandbox_folder(call: Call, sandbox_id: str, body: FileQuery) -> FileEntry:
        """Make a folder, and those above it."""
        return await files.simple(await inside(call, sandbox_id), body.user, "mkdir", body.path)

    @api.post(f"{_AT}/files/move", status=200)
    async def move_sandbox_file(call: Call, sandbox_id: str, body: Move) -> FileEntry:
        """Move or rename a file or a folder."""
        return await files.move(await inside(call, sandbox_id), body.user, body.path, body.to)

    @api.get(f"{_AT}/files/tar", scopes=WRITE, download="application/x-tar")
    async def pack_sandbox_folder(call: Call, sandbox_id: str, query: FileQuery) -> Response:
        """Download what a folder holds, as a tar."""
        widen(call.request)
        tool = await archives.pack(await inside(call, sandbox_id), query.user, query.path)
        call.afterwards(tool.close)
        return streams.download(streams.or_cut_short(archives.as_tar(tool)), "files.tar", "application/x-tar")

    @api.put(f"{_AT}/files/tar", upload="application/x-tar")
    async def unpack_in_sandbox(call: Call, sandbox_id: str, query: FileQuery) -> FileEntry:
        """Unpack a tar, plain or gzipped, over a folder."""
        widen(call.request)
        live = await inside(call, sandbox_id)
        chunks = call.chunks(2 * (most := live.shape.disk_mb * MB), _DISK_ADVICE)
        return await archives.unpack(live, query.path, query.user, as_file(chunks), most)

    @api.get(f"{_AT}/files/events", scopes=WRITE, download=streams.EVENT_STREAM)
    async def watch_sandbox_folder(call: Call, sandbox_id: str, query: WatchQuery) -> Response:
        """Follow the changes in a folder as `change` events. They are not kept, so they cannot be replayed."""
        watch, count = (
            await files.watch(await inside(call, sandbox_id), query.user, query.path, query.depth),
            query.after,
        )
        call.afterwards(watch.close)

        async def take() -> list[Frame]:
            nonlocal count
            change = await watch.take(HEARTBEAT_SECONDS)
            return [Frame(count := count + 1, "change", change.model_dump_json())] if change else []

        return event_streams.live(call, take)

    return api


def port_routes(reach: Reach, connections: Connections) -> Routes:
    api, inside = Routes("Sandboxes"), partial(enter, reach)

    @api.post(f"{_AT}/connections")
    async def connect_to_port(call: Call, sandbox_id: str, body: NewConnection) -> Connection:
        """Connect to a port on the sandbox's loopback. Begin to read the connection within 30 seconds."""
        return Connection(id=await connections.open(await inside(call, sandbox_id), body.port))

    @api.get(f"{_AT}/connections/<connection_id>", scopes=WRITE, download=streams.OCTET_STREAM)
    async def read_connection(call: Call, sandbox_id: str, connection_id: str) -> Response:
        """Read what the server sends, until it closes the connection. Hanging up closes it too."""
        tool = connections.read(live := await inside(call, sandbox_id), connection_id)
        call.afterwards(partial(connections.close, live, connection_id))
        return streams.download(streams.or_cut_short(received(tool)), "connection")

    @api.post(
        f"{_AT}/connections/<connection_id>/input",
        status=200,
        upload=streams.OCTET_STREAM,
        passes_through=True,
    )
    async def write_to_connection(call: Call, sandbox_id: str, connection_id: str, query: InputQuery) -> Done:
        """Send bytes to the server over a connection."""
        live = await inside(call, sandbox_id)
        await connections.write(live, connection_id, call.chunks(sys.maxsize), close=query.close)
        return Done()

    return api
