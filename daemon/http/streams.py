"""Replies that are not a route's model: event streams, downloads and problem documents."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import quote

from quart import Response

from pinfold.daemon.http.call import Call
from pinfold.daemon.http.connection import CutShort
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.events import EventLog
from pinfold.daemon.services.tenants import Tenants
from pinfold.protocols.api.pages import MAX_INTEGER, AfterQuery, EventQuery
from pinfold.protocols.problems import Problem, ProblemDocument, invalid
from pinfold.protocols.worker.errors import SandboxLost, StartError
from pinfold.store.blobs import Blob
from pinfold.store.events import StoredEvent

EVENT_STREAM = "text/event-stream"
OCTET_STREAM = "application/octet-stream"
#: A comment this often keeps proxies from closing a quiet stream, and finds a reader that has gone.
HEARTBEAT_SECONDS = 15
#: Whatever a guest wrote must never run as a page of this origin.
_INERT = {"Content-Security-Policy": "default-src 'none'; sandbox"}


def problem_document(problem: Problem) -> ProblemDocument:
    return ProblemDocument(
        title=HTTPStatus(problem.status).phrase,
        status=problem.status,
        code=problem.code,
        # A message may quote a guest's file name, which need not be Unicode.
        detail=problem.detail.encode(errors="replace").decode(),
        errors=tuple(problem.errors),
    )


class Frame(NamedTuple):
    id: int
    type: str
    #: JSON on one line.
    data: str


def as_problem(error: Problem | SandboxLost | StartError) -> Problem:
    """Convert a worker's error, from a call into a sandbox, to a Problem."""
    if isinstance(error, SandboxLost):
        return Problem(409, "call_interrupted", f"The sandbox stopped during the call. {error}")
    return error if isinstance(error, Problem) else Problem(422, "failed_to_start", str(error))


def _refused(problem: Problem) -> bytes:
    return f"event: refused\ndata: {problem_document(problem).model_dump_json()}\n\n".encode()


def last_event(call: Call, query: AfterQuery) -> int:
    last = call.request.headers.get("Last-Event-ID") or str(query.after)
    if not (last.isascii() and last.isdigit() and len(last) < 20 and int(last) <= MAX_INTEGER):
        raise invalid("Last-Event-ID", "must be the id of an event, which is a whole number")
    return int(last)


def _frames(batch: list[StoredEvent]) -> bytes:
    """Encode events as server-sent frames. This empties `batch`, so that a stalled reader does not hold it too."""
    # JSON holds line breaks only between its tokens, where a space does as well.
    lines = [e.data.replace("\r", " ").replace("\n", " ") for e in batch]
    frames = "".join(
        [f"id: {e.seq}\nevent: {e.type}\ndata: {line}\n\n" for e, line in zip(batch, lines, strict=True)]
    ).encode()
    batch.clear()
    return frames or b":\n\n"


class EventStreams:
    def __init__(self, events: EventLog, tenants: Tenants) -> None:
        self._events = events
        self._tenants = tenants

    def follow(self, call: Call, stream: str, query: EventQuery) -> Response:
        """Follow a stream to its end. Look its owner up first, so that a missing one is a 404."""
        last = last_event(call, query)

        async def frames() -> AsyncIterator[bytes]:
            with self._events.follow(call.tenant, stream, last, large=False) as follower:
                yield b":\n\n"  # So that a reader knows at once that it is connected.
                while (batch := await follower.take(HEARTBEAT_SECONDS if query.follow else 0)) is not None:
                    if not (batch or query.follow):
                        return
                    try:
                        self._tenants.check_valid(call.token)
                    except Problem as problem:
                        # Without this, a reader would take the end of the reply for the end of the stream.
                        yield _refused(problem)
                        return
                    large = batch.pop() if batch and not batch[-1].data else None
                    yield _frames(batch)
                    if large:
                        yield f"id: {large.seq}\nevent: {large.type}\ndata: ".encode()
                        async for piece in follower.pieces(large):
                            yield piece.replace(b"\r", b" ").replace(b"\n", b" ")
                        yield b"\n\n"

        return Response(frames(), headers={"X-Accel-Buffering": "no"}, content_type=EVENT_STREAM)

    def live(self, call: Call, take: Callable[[], Awaitable[Sequence[Frame] | None]]) -> Response:
        """Stream events that are in no log. `take` returns None at the end, and an empty list after a quiet while."""

        async def frames() -> AsyncIterator[bytes]:
            yield b":\n\n"
            try:
                while (batch := await take()) is not None:
                    self._tenants.check_valid(call.token)
                    yield (
                        "".join("id: {}\nevent: {}\ndata: {}\n\n".format(*each) for each in batch).encode()
                        or b":\n\n"
                    )
            except (Problem, SandboxLost) as error:
                yield _refused(as_problem(error))

        return Response(frames(), headers={"X-Accel-Buffering": "no"}, content_type=EVENT_STREAM)


async def or_cut_short(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Pass a download on. If it fails once it has begun, break the connection, so nobody takes it for complete."""
    try:
        async for chunk in chunks:
            yield chunk
    except (Problem, SandboxLost) as error:
        raise CutShort from error


def download(body: bytes | AsyncIterator[bytes], filename: str, media_type: str = OCTET_STREAM) -> Response:
    disposition = f"attachment; filename*=UTF-8''{quote(filename, safe='', errors='replace')}"
    return Response(body, headers={"Content-Disposition": disposition, **_INERT}, content_type=media_type)


def download_blob(blobs: Blobs, blob: Blob, filename: str, media_type: str = OCTET_STREAM) -> Response:
    response = download(blobs.chunks(blob) if blob.content is None else blob.content, filename, media_type)
    response.content_length = blob.size
    return response


def plain_text(body: bytes) -> Response:
    return Response(body, headers=_INERT, content_type="text/plain; charset=utf-8")
