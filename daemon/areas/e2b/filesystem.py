"""E2B's `/files` and `filesystem.Filesystem`, except for watching."""

import posixpath
import stat
from collections.abc import AsyncIterator

from quart import Response

from pinfold.daemon.areas.e2b import uploads
from pinfold.daemon.areas.e2b.inside import Inside, from_home, user_of
from pinfold.daemon.areas.e2b.wire import Json, Message, checked, reply, unsupported
from pinfold.daemon.areas.sandboxes import files
from pinfold.daemon.areas.sandboxes.access import received
from pinfold.daemon.http import streams
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import WRITE, Routes
from pinfold.daemon.http.width import widen
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.api.sandboxes import MAX_DEPTH, MAX_LISTED, FileEntry, ListQuery
from pinfold.protocols.limits import MB
from pinfold.protocols.problems import Problem, invalid

AT = "/filesystem.Filesystem"
_TYPES = {"folder": "FILE_TYPE_DIRECTORY", "link": "FILE_TYPE_SYMLINK"}
_LETTERS = {"folder": "d", "link": "L"}


class Path(Message):
    path: str = ""


class Folder(Path):
    depth: int = 0


class Move(Message):
    source: str
    destination: str


def place(call: Call, path: str, depth: int = 1) -> ListQuery:
    return checked(ListQuery, path=from_home(path), user=user_of(call), depth=depth)


def view(entry: FileEntry) -> Json:
    folder, name = posixpath.split(entry.path)
    return {
        "name": name or entry.path,
        "type": _TYPES.get(entry.target_kind or entry.kind, "FILE_TYPE_FILE"),
        "path": entry.path,
        "size": str(entry.size_bytes),
        "mode": entry.mode,
        "permissions": _LETTERS.get(entry.kind, "-") + stat.filemode(entry.mode)[1:],
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": entry.modified_at,
        "symlinkTarget": entry.target and posixpath.normpath(posixpath.join(folder, entry.target)),
    }


def routes(inside: Inside) -> Routes:
    api = Routes("E2B")

    async def _simple(call: Call, operation: str, path: str) -> Json:
        at = place(call, path)
        return {"entry": view(await files.simple(await inside.enter(call), at.user, operation, at.path))}

    @api.get("/files", scopes=WRITE, download=streams.OCTET_STREAM)
    async def read(call: Call, query: Path) -> Response:
        at = place(call, query.path)
        widen(call.request)
        tool = await files.read(await inside.enter(call), at.user, at.path)
        call.afterwards(tool.close)
        return streams.download(streams.or_cut_short(received(tool)), posixpath.basename(at.path))

    @api.post("/files", upload=streams.OCTET_STREAM)
    async def write(call: Call, query: Path) -> Response:
        request, written = call.request, []
        if any(name.lower().startswith("x-metadata-") for name, _ in request.headers):
            raise unsupported("metadata on files", "Keep it in a file of its own.")
        live = await inside.enter(call)
        chunks = call.chunks(most := live.shape.disk_mb * MB, uploads.DISK_ADVICE)
        if (encoding := request.headers.get("Content-Encoding", "identity")) == "gzip":
            chunks = uploads.unzipped(chunks, most)
        elif encoding != "identity":
            raise invalid("Content-Encoding", "must be gzip, or be left out")

        async def put(path: str, content: AsyncIterator[bytes]) -> None:
            at = place(call, path)
            path = (await files.write(live, at.user, at.path, content)).path
            written.append({"name": posixpath.basename(path), "type": "file", "path": path})

        if request.mimetype == "multipart/form-data":
            form = uploads.Form(request.mimetype_params.get("boundary", ""), chunks)
            while (filename := await form.next_filename()) is not None:
                await put(query.path or filename, form.content())
        else:
            widen(request)
            await put(query.path, chunks)
        return reply(written)

    @api.post(f"{AT}/Stat")
    async def describe(call: Call, body: Path) -> Response:
        return reply(await _simple(call, "stat", body.path))

    @api.post(f"{AT}/MakeDir")
    async def make_folder(call: Call, body: Path) -> Response:
        return reply(await _simple(call, "mkdir", body.path))

    @api.post(f"{AT}/Remove")
    async def remove(call: Call, body: Path) -> Response:
        if not body.path:
            raise invalid("path", "is empty; name what to remove")
        try:
            await _simple(call, "remove", body.path)
        except Problem as problem:
            if problem.code != "file_not_found":
                raise
        return reply({})

    @api.post(f"{AT}/Move")
    async def move(call: Call, body: Move) -> Response:
        source, target = place(call, body.source), place(call, body.destination)
        moved = await files.move(await inside.enter(call), source.user, source.path, target.path)
        return reply({"entry": view(moved)})

    @api.post(f"{AT}/ListDir", download="application/json")
    async def list_folder(call: Call, body: Folder) -> Response:
        at = place(call, body.path, min(body.depth or 1, MAX_DEPTH))
        found = await files.listing(await inside.enter(call), at.user, at.path, at.depth)
        if found.truncated:  # E2B's reply has no way to say so.
            most = f"{MAX_LISTED} entries or {files.MAX_LIST_BYTES} bytes"
            raise Problem(413, "too_large", f"The list is over {most}. Lower the depth, or run find.")
        return await in_thread(lambda: reply({"entries": list(map(view, found.items))}))

    return api
