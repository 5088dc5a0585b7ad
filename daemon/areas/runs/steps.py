"""The daemon's side of a run in steps: the plan that the worker gets, and the results that it gives."""

import base64
import codecs
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from pinfold.daemon.areas.runs.specs import WORKSPACE, CommandSpec, StepSpec
from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.drivers import NewEvent
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.events import event
from pinfold.daemon.workers.plans import PlanReader
from pinfold.daemon.workers.streams import download
from pinfold.protocols.api.steps import MAX_STREAM_MB, StepResult, Stream
from pinfold.protocols.endings import Exit
from pinfold.protocols.limits import MB
from pinfold.protocols.worker import steps
from pinfold.protocols.worker.interface import Process, Sandbox
from pinfold.protocols.worker.specs import StoredBlob, Tar

#: The steps' results share `TEXT_BYTES` of text, but each stream gets between the minimum and the maximum.
TEXT_BYTES, MIN_TEXT_BYTES, MAX_TEXT_BYTES = 256 * 1024, 256, 64 * 1024
#: A result waits this long for more, since each commit takes as much CPU as a short step.
GATHER_SECONDS = 0.1
_PUBLISHED_KEY = "steps"
_EVENT_FIELDS = {"name", "ending", "exit_code", "signal", "matched", "usage"}


async def plan_of(attempt: Attempt, spec: CommandSpec) -> steps.Plan:
    digests = {digest for step in spec.steps for digest in step.inputs()}
    return _plan(spec, {digest: await attempt.source(digest) for digest in digests})


def _plan(spec: CommandSpec, inputs: dict[str, bytes | StoredBlob]) -> steps.Plan:
    return steps.Plan(
        steps=tuple(map(_planned, spec.steps)),
        inputs=inputs,
        env={"HOME": WORKSPACE} | spec.env,
        wall_seconds=spec.timeout_seconds,
        head_bytes=min(max(MIN_TEXT_BYTES, TEXT_BYTES // (2 * len(spec.steps))), MAX_TEXT_BYTES),
        kept_bytes=MAX_STREAM_MB * MB,
    )


def _planned(step: StepSpec) -> steps.Step:
    judge = step.interactor
    return steps.Step(
        argv=tuple(step.command),
        cwd=step.cwd,
        memory_mb=step.memory_mb,
        output_bytes=round(step.output_mb * MB),
        env=step.env,
        wall_seconds=step.timeout_seconds,
        cpu_seconds=step.cpu_seconds,
        stdin=step.stdin,
        expect=step.expect,
        interactor=steps.Interactor(tuple(judge.command), judge.env, judge.files) if judge else None,
        required=step.required,
    )


async def follow(
    attempt: Attempt, process: Process, spec: CommandSpec, checkpoint: Mapping[str, Any]
) -> tuple[Exit, list[StepResult]]:
    """Read and publish the steps' results. A new daemon reads them all, and publishes only the new ones."""
    attempt.resumed.set()
    results: list[StepResult] = []
    published = checkpoint.get(_PUBLISHED_KEY, 0)
    reader = PlanReader(process, _plan(spec, inputs={}))
    while True:
        arrived, exit = await reader.read(GATHER_SECONDS)
        for result in arrived:
            results.append(shown(result, spec.steps[len(results)].name))
        news = [_event(index, results[index]) for index in range(published, len(results))]
        if exit:
            attempt.last_events += news
            attempt.allow(0)
            return exit, results
        if news:
            await attempt.save(news, {_PUBLISHED_KEY: (published := len(results))})


def _event(index: int, result: StepResult) -> NewEvent:
    return event("step", {"index": index} | result.model_dump(mode="json", include=_EVENT_FIELDS))


def shown(result: steps.StepResult, name: str | None = None) -> StepResult:
    """A worker's result, as the API gives it."""
    changed = {
        "name": name,
        "stdout": _stream(result.stdout),
        "stderr": _stream(result.stderr),
        "interactor": shown(result.interactor) if result.interactor else None,
    }
    return StepResult.model_validate(msgspec.structs.asdict(result) | changed)


def _stream(captured: steps.Captured) -> Stream:
    whole = len(captured.head) == captured.size
    # A character that was cut in two is left out.
    text, length = codecs.utf_8_decode(captured.head, "replace", whole)
    head = captured.head[:length]
    return Stream(
        text=text,
        size_bytes=captured.size,
        truncated=not whole,
        base64=None if text.encode() == head else base64.b64encode(head).decode(),
        kept=whole or captured.in_file,
    )


async def keep_streams(
    attempt: Attempt, box: Sandbox, blobs: Blobs, results: Sequence[StepResult]
) -> str | None:
    """Store all the long streams as one tar, and return its digest. A thousand blobs would each need a sync."""
    programs = (program for result in results for program in (result, result.interactor) if program)
    if not any(
        stream.truncated and stream.kept for each in programs for stream in (each.stdout, each.stderr)
    ):
        return None
    async with download(box, steps.STREAMS.path, Tar(), 2 * MAX_STREAM_MB * MB) as chunks:
        attempt.kept.append(blob := await blobs.stage_stream(chunks))
    return blob.digest
