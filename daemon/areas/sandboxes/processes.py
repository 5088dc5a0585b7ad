"""A sandbox's processes: commands that are waited for, and those that run in the background."""

import math
import signal
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from itertools import accumulate

import trio

from pinfold.daemon.areas.runs import steps
from pinfold.daemon.areas.sandboxes.live import LiveSandbox, folder
from pinfold.daemon.engine.attempt import MAIN_PROCESS
from pinfold.daemon.services.blobs import Blob, source_of
from pinfold.daemon.workers.plans import PlanReader
from pinfold.protocols.api import sandboxes as api
from pinfold.protocols.api.steps import MAX_LAUNCH_BYTES, TOO_LONG, StepResult, launch_bytes
from pinfold.protocols.endings import Exit, StepEnding
from pinfold.protocols.ids import new_id
from pinfold.protocols.limits import MB
from pinfold.protocols.problems import Problem, invalid, not_found
from pinfold.protocols.worker.errors import WorkerError
from pinfold.protocols.worker.facts import Piece, ProcessInfo
from pinfold.protocols.worker.interface import CHUNK_BYTES, Process, Sandbox
from pinfold.protocols.worker.specs import Pipe, ProcessSpec, TerminalSize
from pinfold.protocols.worker.steps import Plan, Step

#: An id's prefix says what a new daemon does with the process. Any other that it finds is ended.
BACKGROUND, EXEC = "prc", "exe"
#: A helper runs for as long as the sandbox, and is not listed.
HELPER = "hlp"
DEFAULT_EXEC_SECONDS, MAX_EXEC_SECONDS = 120, 3600
#: How much of each stream a command's result holds.
EXEC_TEXT_BYTES = MB
#: The most background processes, running or ended. A new one replaces the oldest that has ended.
MAX_BACKGROUND = 64
#: How much of a process's command is kept for listing.
SHOWN_CHARACTERS = 4096
_END_OF_FILE = b"\x04"


async def adopt(box: Sandbox, nursery: trio.Nursery) -> None:
    """Take over a sandbox's processes after a restart. A command whose caller was cut off still runs to its end."""

    async def see_out(process_id: str) -> None:
        with suppress(WorkerError):
            if process := await box.process(process_id):
                await process.wait()
        box.forget(process_id)

    for info in await box.list_processes():
        if info.id.startswith(EXEC):
            nursery.start_soon(see_out, info.id)
        elif not info.id.startswith((BACKGROUND, HELPER, MAIN_PROCESS)):
            box.forget(info.id)


# Commands


def check(request: api.Exec) -> None:
    for field in ("interactor", "required"):
        if getattr(request, field):
            raise invalid(field, "is only for a run in steps; leave it out")
    if (request.timeout_seconds or 0) > MAX_EXEC_SECONDS:
        raise invalid(
            "timeout_seconds", f"must be at most {MAX_EXEC_SECONDS}; start a background process instead"
        )
    if launch_bytes(request.command, request.env) > MAX_LAUNCH_BYTES:
        raise invalid("command", TOO_LONG)


async def execute(
    live: LiveSandbox,
    request: api.Exec,
    inputs: dict[str, Blob],
    after_reply: Callable[[Callable[[], object]], None],
) -> StepResult:
    """Run a command to its end. `inputs` has the blobs of its `stdin` and `expect`, if any."""
    if (request.memory_mb or 0) > live.shape.memory_mb:
        raise invalid("memory_mb", f"is above the sandbox's {live.shape.memory_mb}; lower it")
    seconds = request.timeout_seconds or DEFAULT_EXEC_SECONDS
    step = Step(
        argv=tuple(request.command),
        cwd=folder(request.cwd),
        memory_mb=request.memory_mb or live.shape.memory_mb,
        output_bytes=round(request.output_mb * MB),
        env=request.env,
        wall_seconds=seconds,
        cpu_seconds=request.cpu_seconds,
        stdin="stdin" if "stdin" in inputs else None,
        expect="expect" if "expect" in inputs else None,
        user=request.user,
    )
    sources = {key: source_of(blob) for key, blob in inputs.items()}
    with live.call():
        plan = Plan((step,), sources, dict(await live.environment()), math.inf, EXEC_TEXT_BYTES, 0)
        process = await live.box.spawn(process_id := new_id(EXEC), plan)
        reader, results, exit = PlanReader(process, plan), [], None
        while exit is None:
            arrived, exit = await reader.read(math.inf)
            results += arrived
    after_reply(partial(live.box.forget, process_id))
    result = steps.shown(results[0], request.name)
    if result.ending is StepEnding.SKIPPED:
        return StepResult(name=request.name, ending=StepEnding(exit.ending), detail=exit.detail)
    return result


# Background processes


def outcome_of(exit: Exit) -> api.ProcessEnd:
    return api.ProcessEnd.model_validate(asdict(exit))


def _view(info: ProcessInfo) -> api.Process:
    outcome = outcome_of(info.exit) if info.exit else None
    now = {"pid": info.pid, "output_bytes": info.output_bytes, "outcome": outcome}
    return api.Process.model_validate_json(info.note).model_copy(update=now)


async def listed(live: LiveSandbox) -> list[api.Process]:
    """List the background processes, oldest first."""
    return [_view(info) for info in await live.box.list_processes() if info.id.startswith(BACKGROUND)]


async def find(live: LiveSandbox, process_id: str) -> api.Process:
    if found := next((process for process in await listed(live) if process.id == process_id), None):
        return found
    raise not_found("process", process_id)


async def _handle(live: LiveSandbox, process_id: str) -> Process:
    if process_id.startswith(BACKGROUND) and (process := await live.box.process(process_id)):
        return process
    raise not_found("process", process_id)


def _beginning(command: list[str]) -> list[str]:
    starts = accumulate((len(word) + 1 for word in command), initial=0)
    pairs = zip(command, starts, strict=False)
    return [word[: SHOWN_CHARACTERS - start] for word, start in pairs if start < SHOWN_CHARACTERS]


async def start(live: LiveSandbox, request: api.NewProcess) -> api.Process:
    if launch_bytes(request.command, request.env) > MAX_LAUNCH_BYTES:
        raise invalid("command", TOO_LONG)
    size, cwd = request.terminal, folder(request.cwd)
    note = api.Process(
        id=new_id(BACKGROUND),
        pid=0,
        command=_beginning(request.command),
        name=request.name,
        cwd=cwd,
        user=request.user,
        terminal=bool(size),
    )
    spec = ProcessSpec(
        tuple(request.command),
        dict(await live.environment()) | request.env,
        cwd,
        request.timeout_seconds or math.inf,
        stdin=Pipe() if request.stdin else None,
        survives_oom_kills=True,
        user=request.user,
        terminal=TerminalSize(size.columns, size.rows) if size else None,
        journal=True,
        note=note.model_dump_json().encode(),
    )
    async with live.inputs[BACKGROUND]:
        if len(others := await listed(live)) >= MAX_BACKGROUND:
            if (ended := next((other for other in others if other.outcome), None)) is None:
                detail = f"The sandbox has {MAX_BACKGROUND} background processes. End one first."
                raise Problem(429, "too_many_processes", detail, retry_after=5)
            live.box.forget(ended.id)
        await (await live.box.spawn(note.id, spec)).status()
    return await find(live, note.id)


class Follower:
    """A reader's position in a background process's output."""

    def __init__(self, process: Process, offset: int) -> None:
        self._process = process
        self.offset = offset
        #: Set once all of its output has been taken.
        self.outcome: api.ProcessEnd | None = None

    async def take(self, seconds: float) -> list[Piece]:
        """Return the next output. It is empty if nothing came within `seconds`, or at the end."""
        with trio.move_on_after(seconds):
            news = await self._process.follow(self.offset)
            self.offset = news.pieces[-1].end if news.pieces else self.offset
            self.outcome = outcome_of(news.exit) if news.exit else None
            return news.pieces
        return []


async def follow(live: LiveSandbox, process_id: str, offset: int) -> Follower:
    return Follower(await _handle(live, process_id), offset)


async def feed(live: LiveSandbox, process_id: str, process: Process, chunks: AsyncIterable[bytes]) -> None:
    """Write to a process's input. One request's bytes are never mixed with another's."""
    async with live.inputs[process_id]:
        offset = (await process.status()).stdin_offset
        async for chunk in chunks:
            for start in range(0, len(chunk), CHUNK_BYTES):
                if not await process.write(offset, piece := chunk[start : start + CHUNK_BYTES]):
                    detail = "The process has ended, has closed its input, or was started without `stdin`."
                    raise Problem(409, "input_closed", detail)
                offset += len(piece)


async def once(data: bytes) -> AsyncIterator[bytes]:
    yield data


async def write(
    live: LiveSandbox, process_id: str, chunks: AsyncIterable[bytes], *, close: bool = False
) -> None:
    process = await _handle(live, process_id)
    await feed(live, process_id, process, chunks)
    if close and (await find(live, process_id)).terminal:
        await feed(live, process_id, process, once(_END_OF_FILE))
    elif close:
        await process.close_stdin()


async def send_signal(live: LiveSandbox, process_id: str, number: int) -> api.Process:
    """Send a process a signal. For SIGKILL, wait until it has ended."""
    process = await _handle(live, process_id)
    await process.signal(number)
    if number == signal.SIGKILL:
        await process.wait()
    return await find(live, process_id)


async def resize(live: LiveSandbox, process_id: str, size: api.TerminalSize) -> api.Process:
    if not (found := await find(live, process_id)).terminal:
        raise Problem(409, "no_terminal", "The process has no terminal. Start it with `terminal`.")
    await (await _handle(live, process_id)).resize(TerminalSize(size.columns, size.rows))
    return found
