"""Implements `Client.run` and `run_many`. Each program is a run of one step, returned with its streams and outputs."""

import base64
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Required, TypedDict, TypeVar, cast

from pinfold.asks import Ask, Exchange, path
from pinfold.link import Unreachable
from pinfold.protocols.api.files import Content, StoredBlob
from pinfold.protocols.api.runs import Batch, Cancelled, Run
from pinfold.protocols.api.steps import StepResult, Stream
from pinfold.protocols.endings import StepEnding, Usage
from pinfold.protocols.problems import Problem
from pinfold.wire import RESUME_PAUSE_SECONDS, RESUME_SECONDS

T = TypeVar("T")

#: Text, bytes, or `Content(blob=DIGEST)`.
Data = str | bytes | Content

#: Larger data is uploaded first.
INLINE_BYTES = 64 * 1024
#: One request submits this many programs, or about this much data. At most twice as many are unfinished.
BATCH_PROGRAMS, BATCH_BYTES = 100, 4 << 20
WAIT_SECONDS = 600
#: The label that all the runs of one call share.
CALL_LABEL = "pinfold.call"

_OF_STEP = ("command", "cwd", "stdin", "expect", "cpu_seconds", "output_mb")
_OF_LIMITS = ("vcpu", "memory_mb", "disk_mb", "timeout_seconds", "exact")


class Options(TypedDict, total=False):
    """The options of `Client.run`. Each means the same as the field of that name in a run, a step or `limits`."""

    image: str
    stdin: Data
    expect: Data
    #: The files to put in /workspace, keyed by path.
    files: Mapping[str, Data]
    workspace: bytes | Content
    outputs: Sequence[str]
    env: Mapping[str, str]
    cwd: str
    cpu_seconds: float
    timeout_seconds: float
    vcpu: float
    memory_mb: int
    disk_mb: int
    output_mb: float
    exact: bool
    labels: Mapping[str, str]
    priority: int
    pool: str
    retries: int


class Program(Options, total=False):
    command: Required[Sequence[str]]


@dataclass(frozen=True, slots=True)
class Completed:
    ending: StepEnding
    exit_code: int | None
    signal: int | None
    detail: str | None
    matched: bool | None
    #: True if the program exited 0 and, when `expect` was given, its stdout matched.
    passed: bool
    usage: Usage
    stdout: bytes
    stderr: bytes
    #: The output files, keyed by path. `run.missing_outputs` says why one is missing.
    outputs: dict[str, bytes]
    run: Run


def run_all(
    programs: Iterable[Program], progress: Callable[[int, Completed], object] | None
) -> Exchange[list[Completed]]:
    waiting, label = iter(programs), {CALL_LABEL: secrets.token_hex(8)}
    submitted: deque[Run] = deque()
    done: list[Completed] = []
    ready: list[dict[str, Any]] = []
    most = BATCH_PROGRAMS
    try:
        while True:
            while len(submitted) <= BATCH_PROGRAMS and (
                ready := ready or (yield from _next_batch(waiting, label))
            ):
                batch = ready[:most]
                try:
                    submitted += yield from _submit(batch, len(done) + len(submitted), alone=not submitted)
                    del ready[:most]
                except Problem as problem:
                    if problem.code == "queue_full" and submitted:
                        break  # This call's own runs make room as they finish, however long they take.
                    if len(batch) == 1 or [error.field for error in problem.errors] != ["runs"]:
                        raise
                    most = len(batch) // 2  # The tenant's whole queue is shorter than the batch.
            if not submitted:
                return done
            done.append((yield from _complete(submitted.popleft())))
            if progress:
                progress(len(done), done[-1])
    except GeneratorExit:
        raise
    except BaseException:
        with suppress(Exception):
            yield Ask("POST", path("runs", "cancel"), Cancelled, {"labels": label})
        raise


def _next_batch(programs: Iterator[Program], label: dict[str, str]) -> Exchange[list[dict[str, Any]]]:
    batch, size = [], 0
    for program in programs:
        batch.append(request := (yield from _request(program, label)))
        size += len(str(request))
        if len(batch) == BATCH_PROGRAMS or size >= BATCH_BYTES:
            break
    return batch


def _request(program: Program, label: dict[str, str]) -> Exchange[dict[str, Any]]:
    if unknown := program.keys() - Program.__annotations__.keys():
        raise TypeError(
            f"A program has no option {min(unknown)!r}. It takes {', '.join(Program.__annotations__)}."
        )
    given: dict[str, Any] = {name: value for name, value in program.items() if value is not None}
    for name in given.keys() & {"stdin", "expect", "workspace"}:
        given[name] = yield from _content(given[name])
    files = []
    for place, data in given.pop("files", {}).items():
        files.append({"path": place} | (yield from _content(data)))
    step = {name: given.pop(name) for name in _OF_STEP if name in given}
    limits = {name: given.pop(name) for name in _OF_LIMITS if name in given}
    if "memory_mb" in limits:  # A shape may have more memory than was asked for.
        step["memory_mb"] = limits["memory_mb"]
    labels = {**given.pop("labels", {}), **label}
    return given | {"kind": "command", "steps": [step], "limits": limits, "files": files, "labels": labels}


def _content(data: Data) -> Exchange[dict[str, Any]]:
    if isinstance(data, Content):
        return data.model_dump(include=set(Content.model_fields), exclude_none=True)
    if not isinstance(data, str | bytes | bytearray):
        raise TypeError(f"Data is text, bytes or Content, and not {type(data).__name__}. Read a file first.")
    content = data.encode() if isinstance(data, str) else data
    if len(content) <= INLINE_BYTES:
        return {"base64": base64.b64encode(content).decode()}
    stored = yield from _patiently(Ask("POST", path("blobs"), StoredBlob, upload=content))
    return {"blob": stored.blob}


def _submit(batch: list[dict[str, Any]], first: int, *, alone: bool) -> Exchange[list[Run]]:
    """Submit a batch. Wait for a full queue only if `alone`, meaning that no earlier run can be awaited instead."""
    unless = None if alone else "queue_full"
    try:
        if len(batch) == 1:
            wait = None if first else WAIT_SECONDS
            return [(yield from _patiently(Ask("POST", path("runs"), Run, batch[0], {"wait": wait}), unless))]
        stored = yield from _patiently(Ask("POST", path("runs", "batch"), Batch, {"runs": batch}), unless)
    except Problem as problem:
        if first:
            problem.add_note(f"The request began with program {first}, counting from 0.")
        raise
    return stored.runs


def _complete(run: Run) -> Exchange[Completed]:
    while run.outcome is None:
        run = yield from _patiently(Ask("GET", path("runs", run.id), Run, query={"wait": WAIT_SECONDS}))
    step = run.steps[0] if run.steps else None
    if step is None or step.ending is StepEnding.SKIPPED:
        step = StepResult(ending=StepEnding(run.outcome.ending), detail=run.outcome.detail)
    outputs = {}
    for file in run.evidence:
        outputs[file.path] = yield from _patiently(
            Ask("GET", path("runs", run.id, "evidence", *file.path.split("/")), bytes)
        )
    return Completed(
        *(step.ending, step.exit_code, step.signal, step.detail, step.matched, step.passed, step.usage),
        stdout=(yield from _whole(run, "stdout", step.stdout)),
        stderr=(yield from _whole(run, "stderr", step.stderr)),
        outputs=outputs,
        run=run,
    )


def _whole(run: Run, name: str, stream: Stream) -> Exchange[bytes]:
    if not (stream.truncated and stream.kept):
        return stream.head()
    return (yield from _patiently(Ask("GET", path("runs", run.id, "steps", "0", name), bytes)))


def _patiently(ask: Ask[T], unless: str | None = None) -> Exchange[T]:
    """Make a request, retrying through a rate limit or a restart of the daemon, unless the error's code is `unless`."""
    waited = 0.0
    while True:
        try:
            return cast(T, (yield ask))
        except Problem as problem:
            # A POST that got no answer may have been carried out.
            restarting = isinstance(problem, Unreachable) and ask.method == "GET"
            if waited >= RESUME_SECONDS or problem.code == unless or not (restarting or problem.retry_after):
                raise
            pause = problem.retry_after or RESUME_PAUSE_SECONDS
        waited += pause
        yield pause
