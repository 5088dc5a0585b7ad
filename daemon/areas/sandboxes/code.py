"""Python code with its state kept between calls. Each context is one run of `kernel.py`, which is not trusted.

The daemon remembers nothing of a context: it is a helper process, and a call begins wherever its streams stand.
"""

import json
import math
import signal
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import msgspec
import trio

from pinfold.daemon.areas.sandboxes import processes
from pinfold.daemon.areas.sandboxes.live import LiveSandbox, folder
from pinfold.isolation.sharing.turns import turn
from pinfold.protocols.api.code import Code, CodeEnding, CodeError, CodeResult, CodeValue
from pinfold.protocols.endings import Ending, Exit, duration
from pinfold.protocols.ids import new_id
from pinfold.protocols.limits import MB
from pinfold.protocols.problems import Problem
from pinfold.protocols.worker.errors import WorkerError
from pinfold.protocols.worker.interface import Process
from pinfold.protocols.worker.specs import Output, Pipe, ProcessSpec

MAX_CONTEXTS = 8
#: The limits on one call's output: characters of each stream, the number of values, and their size as JSON.
ROOM = {"stdout": MB, "stderr": MB, "values": 100, "value_bytes": 8 * MB}
#: Interrupted code has this long to stop.
GRACE_SECONDS = 5
#: How long a call waits for the code of an earlier one to stop.
EARLIER_CALL_SECONDS = 2 * GRACE_SECONDS
#: A new interpreter has this long to answer, however busy the sandbox is.
START_SECONDS = 60
#: No honest kernel writes this much in one call.
_MAX_WIRE_BYTES = 64 * MB
_MAX_END_BYTES, _MAX_MEDIA_TYPES, _READ_BYTES = MB, 100, 64 * 1024
#: After this many reads, each waits to gather more, so that a trickle costs little.
_PROMPT_READS, _GATHER_SECONDS = 20, 0.02
_PREFIX = f"{processes.HELPER}_code_"
_AFRESH = "Its variables are gone, and the next call starts afresh."


class Text(NamedTuple):
    text: str
    is_stderr: bool


class End(NamedTuple):
    ending: CodeEnding
    fresh: bool
    truncated: bool = False


#: A call has at most one `CodeError`, and its last event is an `End`.
Event = Text | CodeValue | CodeError | End


class _Error(msgspec.Struct):
    name: str
    message: str
    traceback: str


class _Line(msgspec.Struct):
    type: str
    text: str = ""
    main: bool = False
    data: dict[str, str] = {}
    error: _Error | None = None
    timed_out: bool = False
    truncated: bool = False


class _Lost(Exception):
    """The kernel is of no more use. The text says why."""


_NONSENSE = "The interpreter wrote what Pinfold cannot read, so it was ended."


@cache
def _program() -> str:
    # A `json.py` in the workspace must not stand in for what the kernel imports.
    source = (files(__package__) / "kernel.py").read_text()
    return f"import sys; sys.path[:] = filter(None, sys.path); exec(compile({source!r}, '<kernel>', 'exec'))"


def _death(exit: Exit) -> str:
    if exit.ending is Ending.OUT_OF_MEMORY:
        return "The interpreter ran out of memory. Use less, or give a new sandbox more `memory_mb`."
    if exit.ending is Ending.CANCELLED:
        return "The sandbox was paused or removed."
    if exit.signal and not exit.detail:
        return f"The interpreter was ended by signal {exit.signal} ({signal.strsignal(exit.signal)})."
    if exit.ending is Ending.OUT_OF_DISK:
        return exit.describe("The sandbox")
    return exit.describe("The interpreter")


class _Call:
    """One call to a kernel. Only time spent waiting for the kernel counts, so a slow reader does not get it killed."""

    def __init__(self, kernel: Process) -> None:
        self._kernel = kernel
        self._buffer = bytearray()
        self._offset = self._reads = self._size = 0
        self._room = dict(ROOM)
        self._seconds, self._too_late = 0.0, ""
        self.exit: Exit | None = None

    async def begin(self, request: Code, seconds: float) -> None:
        """Send the code. Code that an earlier caller left running is interrupted first, and its output is skipped."""
        mark = f"{new_id('run')}\n"
        cwd = request.cwd and folder(request.cwd)
        message = {"code": request.code, "env": request.env, "cwd": cwd, "room": ROOM, "mark": mark}
        data = f"\n{json.dumps(message | {'seconds': request.timeout_seconds})}\n".encode()
        self._seconds, self._too_late = math.inf, ""
        with trio.move_on_after(seconds) as waiting:
            status = await self._kernel.status()
            self._offset = status.stdout_offset
            # The read drops what nobody took, which may be keeping the kernel from its input.
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._write, status.stdin_offset, data)
                with suppress(_Lost):
                    while mark.encode() not in self._buffer:
                        del self._buffer[: -len(mark)]
                        await self._fill()
                nursery.cancel_scope.cancel()
        if waiting.cancelled_caught:
            raise _Lost("The interpreter was stuck in earlier code, so it was ended. This code did not run.")
        if mark.encode() not in self._buffer:
            raise _Lost(_death(self.exit) if self.exit else _NONSENSE)
        self._buffer = self._buffer.partition(mark.encode())[2]
        self._seconds = request.timeout_seconds + GRACE_SECONDS
        self._too_late = (
            f"The code would not be interrupted after {duration(request.timeout_seconds)}, "
            "so the interpreter was ended."
        )

    async def _write(self, offset: int, data: bytes) -> None:
        with suppress(WorkerError):  # The read gets the same error, and reports it.
            for start in range(0, len(data), _READ_BYTES):
                await self._kernel.write(offset + start, data[start : start + _READ_BYTES])

    async def _fill(self) -> None:
        if self.exit:
            raise _Lost(_death(self.exit))
        if self._size > _MAX_WIRE_BYTES or len(self._buffer) > ROOM["value_bytes"] + _READ_BYTES:
            raise _Lost(_NONSENSE)
        self._reads += 1
        began, gather = trio.current_time(), _GATHER_SECONDS if self._reads > _PROMPT_READS else 0
        with trio.move_on_after(max(0, self._seconds)) as waiting:
            chunk = await self._kernel.read(Output.STDOUT, self._offset, _READ_BYTES, self._offset, gather)
        if waiting.cancelled_caught:
            raise _Lost(self._too_late)
        self._seconds -= trio.current_time() - began
        self._offset += len(chunk.data)
        self._size += len(chunk.data)
        self._buffer += chunk.data
        self.exit = chunk.exit

    async def lines(self) -> list[_Line]:
        searched = 0
        while (end := self._buffer.rfind(b"\n", searched)) < 0:
            searched = len(self._buffer)
            await self._fill()
        whole, self._buffer = self._buffer[:end], self._buffer[end + 1 :]
        async with turn():
            return list(map(self._checked, whole.split(b"\n")))

    def _checked(self, data: bytearray) -> _Line:
        try:
            line = msgspec.json.decode(data, type=_Line)
        except (ValueError, msgspec.DecodeError, RecursionError):
            raise _Lost(_NONSENSE) from None
        if line.type in ("stdout", "stderr") and line.text:
            self._room[line.type] -= len(line.text)
        elif line.type == "value" and len(line.data) <= _MAX_MEDIA_TYPES:
            self._room["values"] -= 1
            self._room["value_bytes"] -= len(data)
        elif line.type != "end" or len(data) > _MAX_END_BYTES:
            raise _Lost(_NONSENSE)
        if min(self._room.values()) < 0:
            raise _Lost(_NONSENSE)
        return line


async def _kernel(live: LiveSandbox, request: Code) -> tuple[Process, bool, Exit | None]:
    """The context's kernel, whether it is new, and how the last one ended if nobody has been told."""
    process_id = _PREFIX + request.context
    async with live.inputs[_PREFIX]:
        found = {info.id: info for info in await live.box.list_processes() if info.id.startswith(_PREFIX)}
        known = found.pop(process_id, None)
        if known and not known.exit and (kernel := await live.box.process(process_id)):
            if request.user and request.user != json.loads(known.note)["user"]:
                detail = f"The context {request.context!r} was begun with another `user`. Name a new context."
                raise Problem(409, "context_has_user", detail)
            return kernel, False, None
        if len(found) >= MAX_CONTEXTS:
            if (ended := next((info for info in found.values() if info.exit), None)) is None:
                detail = f"The sandbox has {MAX_CONTEXTS} contexts. Remove one, or use it again."
                raise Problem(409, "too_many_contexts", detail)
            live.box.forget(ended.id)
        live.box.forget(process_id)
        spec = ProcessSpec(
            *(("python3", "-c", _program()), dict(await live.environment()), folder("."), math.inf),
            stdin=Pipe(),
            separate_stderr=True,
            survives_oom_kills=True,
            user=request.user,
            note=json.dumps({"user": request.user, "cwd": folder(request.cwd or ".")}).encode(),
        )
        return await live.box.spawn(process_id, spec), True, known.exit if known else None


async def _unstartable(kernel: Process, exit: Exit) -> Problem:
    if exit.ending is Ending.OUT_OF_DISK:
        return Problem(413, "sandbox_disk_full", exit.describe("The sandbox"))
    said = (await kernel.read(Output.STDERR, 0, _READ_BYTES, 0, 0)).data.decode(errors="replace")
    cause = exit.detail or f"{_death(exit)} {said.strip()[-300:]}".strip()
    detail = (
        f"Python did not start in the sandbox: {cause.rstrip('.')}. Code needs `python3`, 3.8 or later, on PATH. "
        "Install it there, or use an image that has it, such as builtin:python."
    )
    return Problem(422, "no_python", detail)


async def events(live: LiveSandbox, request: Code) -> AsyncGenerator[Event, None]:
    """Run code, and yield its events. Calls to one context take turns.

    Close this with `aclosing`. If it is closed or cancelled early, it interrupts the code. It holds no cancel scope
    across a yield, so each event may be taken in another task.
    """
    process_id = _PREFIX + request.context
    with live.call():
        async with live.turns[process_id]:
            kernel, fresh, died = await _kernel(live, request)
            call, running, begun = _Call(kernel), True, False
            try:
                await call.begin(request, START_SECONDS if fresh else EARLIER_CALL_SECONDS)
                begun = True
                if died:
                    yield Text(f"{_death(died)} That was before this call, which starts afresh.\n", True)
                while running:
                    for line in await call.lines():
                        running = line.type != "end"
                        for event in _events_of(line, request, fresh):
                            yield event
                        if not running:
                            break
            except _Lost as lost:
                running = False
                refusal = fresh and not begun and call.exit and await _unstartable(kernel, call.exit)
                live.box.forget(process_id)
                if refusal:
                    raise refusal from None
                yield CodeError(name="InterpreterLost", message=f"{lost} {_AFRESH}")
                yield End("lost", fresh)
            finally:
                if running and (begun or not fresh):
                    with trio.move_on_after(1, shield=True), suppress(WorkerError):
                        await kernel.signal(signal.SIGINT)


def _events_of(line: _Line, request: Code, fresh: bool) -> list[Event]:
    if line.type == "value":
        return [CodeValue(main=line.main, data=line.data)]
    if line.type != "end":
        return [Text(line.text, line.type == "stderr")]
    end = End("timed_out" if line.timed_out else "finished", fresh, line.truncated)
    if line.timed_out:
        message = (
            f"The code was interrupted after {duration(request.timeout_seconds)}. Its variables are kept."
        )
        where = line.error.traceback if line.error else ""
        return [CodeError(name="TimeoutError", message=message, traceback=where), end]
    return [CodeError(**msgspec.structs.asdict(line.error)), end] if line.error else [end]


async def run(live: LiveSandbox, request: Code) -> CodeResult:
    streams: dict[bool, list[str]] = {False: [], True: []}
    values, error = [], None
    async with aclosing(events(live, request)) as coming:
        async for event in coming:
            if isinstance(event, Text):
                streams[event.is_stderr].append(event.text)
            elif isinstance(event, CodeValue):
                values.append(event)
            elif isinstance(event, CodeError):
                error = event
            else:
                end = event
    stdout, stderr = map("".join, streams.values())
    return CodeResult(stdout=stdout, stderr=stderr, results=values, error=error, **end._asdict())


async def first_folders(live: LiveSandbox) -> dict[str, str]:
    """Map each context's name to the folder that it began in, oldest first."""
    running = [
        info for info in await live.box.list_processes() if info.id.startswith(_PREFIX) and not info.exit
    ]
    return {info.id.removeprefix(_PREFIX): json.loads(info.note)["cwd"] for info in running}


async def contexts(live: LiveSandbox) -> list[str]:
    """List the names of the running contexts, oldest first."""
    return list(await first_folders(live))


async def remove(live: LiveSandbox, context: str) -> None:
    """End a context's interpreter, with all that it started. The context need not exist."""
    if kernel := await live.box.process(process_id := _PREFIX + context):
        await kernel.signal(signal.SIGKILL)
        await kernel.wait()
        async with live.turns[process_id]:
            if await live.box.process(process_id) and context not in await contexts(live):
                live.box.forget(process_id)
