"""The routes of E2B's code interpreter: `run_code`, answered as JSON lines, and its contexts."""

import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from quart import Response

from pinfold.daemon.areas.e2b.inside import Inside, from_home
from pinfold.daemon.areas.e2b.wire import JSON, Json, Message, checked, reply, unsupported
from pinfold.daemon.areas.sandboxes import code, files
from pinfold.daemon.areas.sandboxes.live import LiveSandbox
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.connection import CutShort
from pinfold.daemon.http.routes import WRITE, Routes
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.api.code import DEFAULT_CONTEXT, Code, CodeError, CodeValue
from pinfold.protocols.api.sandboxes import FileQuery
from pinfold.protocols.ids import new_id
from pinfold.protocols.limits import MB
from pinfold.protocols.problems import Problem, not_found

LINES = "application/x-ndjson"
#: The SDKs keep their own time, and hang up, which interrupts the code.
MAX_SECONDS = 3600
#: Parsed, a guest's JSON takes up to forty times its size. A longer result stays text.
MAX_JSON_CHARACTERS = MB
_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/javascript": "javascript",
}


class Language(Message):
    language: str | None = None

    def check(self) -> None:
        if (self.language or "python").lower() != "python":
            raise unsupported("run_code for other languages than Python", "Use commands.run.")


class NewContext(Language):
    cwd: str | None = None


class Execute(Language, alias_generator=None):
    code: str
    context_id: str | None = None
    env_vars: dict[str, str] | None = None


def _line(kind: str, **fields: object) -> bytes:
    return json.dumps({"type": kind, **fields}, allow_nan=False).encode() + b"\n"


def _result(value: CodeValue) -> bytes:
    shown: Json = {_FORMATS[media]: data for media, data in value.data.items() if media in _FORMATS}
    extra = {media: data for media, data in value.data.items() if media not in _FORMATS}
    if 0 < len(extra.get(JSON, "")) <= MAX_JSON_CHARACTERS:
        with suppress(ValueError, RecursionError):
            rest = {media: data for media, data in extra.items() if media != JSON}
            return _line(
                "result", is_main_result=value.main, extra=rest, json=json.loads(extra[JSON]), **shown
            )
    return _line("result", is_main_result=value.main, extra=extra, **shown)


async def _lines(live: LiveSandbox, request: Code) -> AsyncGenerator[bytes, None]:
    async with aclosing(code.events(live, request)) as events:
        async for event in events:
            if isinstance(event, code.Text):
                yield _line(
                    "stderr" if event.is_stderr else "stdout", text=event.text, timestamp=time.time_ns()
                )
            elif isinstance(event, CodeValue):
                yield await in_thread(_result, event)
            elif isinstance(event, CodeError):
                yield _line("error", name=event.name, value=event.message, traceback=event.traceback)
            elif event.truncated:
                notice = "Pinfold left out output or results over its limits. Write them to a file.\n"
                yield _line("stderr", text=notice, timestamp=time.time_ns())


def _ending(problem: Problem | None) -> bytes:
    if problem is None:
        return _line("end_of_execution")
    if problem.code == "not_running":
        raise CutShort  # The SDKs then ask what became of the sandbox.
    return _line("error", name=problem.code, value=problem.detail, traceback="")


def _view(context: str, cwd: str) -> Json:
    return {"id": context, "language": "python", "cwd": cwd}


async def _begin(live: LiveSandbox, context: str, cwd: str) -> Json:
    folder = await files.simple(live, None, "stat", checked(FileQuery, path=from_home(cwd)).path)
    if error := (await code.run(live, checked(Code, code="", context=context, cwd=folder.path))).error:
        await code.remove(live, context)
        raise Problem(422, "failed_to_start", f"The context did not start. {error.name}: {error.message}")
    return _view(context, folder.path)


async def _folder_of(live: LiveSandbox, context: str) -> str:
    if (folder := (await code.first_folders(live)).get(context)) is None:
        raise not_found("context", context)
    return folder


def routes(inside: Inside) -> Routes:
    api = Routes("E2B")

    @api.post("/execute", download=LINES)
    async def execute(call: Call, body: Execute) -> Response:
        body.check()
        live, context = await inside.enter(call), body.context_id or DEFAULT_CONTEXT
        home = None
        if context not in await code.contexts(live):
            if context != DEFAULT_CONTEXT:
                raise not_found("context", context)
            home = (await files.simple(live, None, "stat", "~")).path
        request = checked(
            Code, code=body.code, context=context, env=body.env_vars, cwd=home, timeout_seconds=MAX_SECONDS
        )
        return inside.stream(call, live, _lines(live, request), LINES, _ending)

    @api.post("/contexts")
    async def create_context(call: Call, body: NewContext) -> Response:
        body.check()
        return reply(await _begin(await inside.enter(call), new_id("ctx"), body.cwd or "~"))

    @api.get("/contexts", scopes=WRITE)
    async def list_contexts(call: Call) -> Response:
        return reply([_view(*each) for each in (await code.first_folders(await inside.enter(call))).items()])

    @api.post("/contexts/<context>/restart")
    async def restart_context(call: Call, context: str) -> Response:
        folder = await _folder_of(live := await inside.enter(call), context)
        await code.remove(live, context)
        return reply(await _begin(live, context, folder))

    @api.delete("/contexts/<context>")
    async def remove_context(call: Call, context: str) -> Response:
        await _folder_of(live := await inside.enter(call), context)
        await code.remove(live, context)
        return reply({})

    return api
