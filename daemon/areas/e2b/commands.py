"""E2B's `process.Process`: commands and terminals, each a background process."""

import signal
import sys
from base64 import b64encode
from collections.abc import AsyncGenerator
from typing import Literal

from pydantic import Base64Bytes, ValidationError
from quart import Response

from pinfold.daemon.areas.e2b import wire
from pinfold.daemon.areas.e2b.inside import Inside, from_home, user_of
from pinfold.daemon.areas.e2b.wire import STREAM, Json, Message, checked, reply
from pinfold.daemon.areas.sandboxes import processes
from pinfold.daemon.areas.sandboxes.live import LiveSandbox
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import WRITE, Routes
from pinfold.daemon.http.streams import HEARTBEAT_SECONDS
from pinfold.protocols.api.sandboxes import MAX_SECONDS, NewProcess, Process, ProcessEnd, TerminalSize
from pinfold.protocols.endings import Ending
from pinfold.protocols.problems import Problem, invalid
from pinfold.protocols.text import field_errors, refusal

_AT = "/process.Process"


class Size(Message):
    cols: int = 80
    rows: int = 24


class Pty(Message):
    size: Size = Size()

    def terminal(self) -> dict[str, int]:
        return {"columns": self.size.cols, "rows": self.size.rows}


class Program(Message):
    cmd: str
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str = ""


class Start(Message):
    process: Program
    pty: Pty | None = None
    tag: str | None = None
    stdin: bool = True


class Selector(Message):
    pid: int | None = None
    tag: str | None = None


class Chosen(Message):
    process: Selector


class Update(Chosen):
    pty: Pty


class SendSignal(Chosen):
    signal: Literal["SIGNAL_SIGTERM", "SIGNAL_SIGKILL"]


class Bytes(Message):
    stdin: Base64Bytes = b""
    pty: Base64Bytes = b""


class Input(Message):
    input: Bytes = Bytes()


class SendInput(Chosen, Input):
    pass


class InputEvent(Message):
    start: Chosen | None = None
    data: Input = Input()


async def _running(live: LiveSandbox, wanted: Selector) -> Process:
    for process in await processes.listed(live):
        if not process.outcome and (process.name == wanted.tag if wanted.tag else process.pid == wanted.pid):
            return process
    raise Problem(404, "not_found", f"No process {wanted.tag or wanted.pid} is running. See commands.list.")


def _seconds(call: Call) -> float | None:
    """Read the call's timeout. As in E2B, a command is killed at that deadline, even if the caller has left."""
    if (text := call.request.headers.get("Connect-Timeout-Ms")) is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) <= 10):
        raise invalid("Connect-Timeout-Ms", "must be a whole number of at most 10 digits")
    return min(int(text) / 1000, MAX_SECONDS) or None


def _check_started(outcome: ProcessEnd) -> None:
    if outcome.ending is Ending.FAILED_TO_START:
        raise Problem(422, "failed_to_start", outcome.detail or "")


def _end(outcome: ProcessEnd) -> Json:
    _check_started(outcome)
    if outcome.ending is Ending.TIMEOUT:
        raise Problem(504, "timeout", "The command reached its timeout, and was killed")
    if outcome.ending is Ending.EXITED:
        code, status = outcome.exit_code, f"exit status {outcome.exit_code}"
    else:
        code, status = -1, outcome.detail or f"signal: {outcome.signal}"
    return {"exitCode": code, "exited": code != -1, "status": status} | ({"error": status} if code else {})


def _event(kind: str, fields: Json) -> bytes:
    return wire.frame({"event": {kind: fields}})


def _data(process: Process, is_stderr: bool, data: bytes) -> bytes:
    name = "pty" if process.terminal else "stderr" if is_stderr else "stdout"
    return _event("data", {name: b64encode(data).decode()})


async def _events(process: Process, place: processes.Follower) -> AsyncGenerator[bytes, None]:
    yield _event("start", {"pid": process.pid})
    while not place.outcome:
        frames, before = [], place.offset
        for piece in await place.take(HEARTBEAT_SECONDS):
            if dropped := piece.end - len(piece.data) - before:  # E2B has no event for this.
                notice = f"[Pinfold dropped {dropped} bytes of output that were not read in time.]\n"
                frames.append(_data(process, True, notice.encode()))
            frames.append(_data(process, piece.is_stderr, piece.data))
            before = piece.end
        yield b"".join(frames) or _event("keepalive", {})
    yield _event("end", _end(place.outcome))


def _view(process: Process) -> Json:
    cwd = None if process.cwd == "~" else process.cwd
    program = {"cmd": process.command[0], "args": process.command[1:], "cwd": cwd}
    return {"config": program, "pid": process.pid, "tag": process.name}


async def _write(live: LiveSandbox, process: Process, given: Bytes) -> None:
    await processes.write(live, process.id, processes.once(given.stdin + given.pty))


def routes(inside: Inside) -> Routes:
    api = Routes("E2B")

    @api.get("/health", scopes=WRITE)
    async def health(call: Call) -> Response:
        await inside.enter(call)
        return Response(b"", 204)

    @api.post(f"{_AT}/Start", download=STREAM)
    async def start(call: Call, body: Start) -> Response:
        request = checked(
            NewProcess,
            command=[body.process.cmd, *body.process.args],
            name=body.tag,
            env=body.process.envs,
            cwd=from_home(body.process.cwd),
            user=user_of(call),
            stdin=body.stdin,
            terminal=body.pty and body.pty.terminal(),
            timeout_seconds=_seconds(call),
        )
        process = await processes.start(live := await inside.enter(call), request)
        if process.outcome:
            _check_started(process.outcome)
        return inside.stream(call, live, _events(process, await processes.follow(live, process.id, 0)))

    @api.post(f"{_AT}/Connect", download=STREAM)
    async def connect(call: Call, body: Chosen) -> Response:
        process = await _running(live := await inside.enter(call), body.process)
        place = await processes.follow(live, process.id, process.output_bytes)
        return inside.stream(call, live, _events(process, place))

    @api.post(f"{_AT}/List")
    async def list_processes(call: Call) -> Response:
        found = await processes.listed(await inside.enter(call))
        return reply({"processes": [_view(process) for process in found if not process.outcome]})

    @api.post(f"{_AT}/Update")
    async def resize(call: Call, body: Update) -> Response:
        process = await _running(live := await inside.enter(call), body.process)
        await processes.resize(live, process.id, checked(TerminalSize, **body.pty.terminal()))
        return reply({})

    @api.post(f"{_AT}/SendSignal")
    async def send_signal(call: Call, body: SendSignal) -> Response:
        process = await _running(live := await inside.enter(call), body.process)
        await processes.send_signal(live, process.id, signal.Signals[body.signal.removeprefix("SIGNAL_")])
        return reply({})

    @api.post(f"{_AT}/SendInput")
    async def send_input(call: Call, body: SendInput) -> Response:
        live = await inside.enter(call)
        await _write(live, await _running(live, body.process), body.input)
        return reply({})

    @api.post(f"{_AT}/StreamInput", upload=STREAM, download=STREAM)
    async def stream_input(call: Call) -> Response:
        live, process = await inside.enter(call), None
        async for message in wire.messages(call.chunks(sys.maxsize)):
            inside.check_token(call)
            try:
                event = InputEvent.model_validate_json(message)
            except ValidationError as error:
                raise refusal(field_errors(error)) from None
            if event.start:
                process = await _running(live, event.start.process)
            elif process is None:
                raise invalid("start", "must be the first message")
            else:
                await _write(live, process, event.data.input)
        return Response(wire.frame({}) + wire.last_frame(), content_type=STREAM)

    @api.post(f"{_AT}/CloseStdin")
    async def close_stdin(call: Call, body: Chosen) -> Response:
        process = await _running(live := await inside.enter(call), body.process)
        await processes.write(live, process.id, processes.once(b""), close=True)
        return reply({})

    return api
