"""A command run: one program or many steps, with files that go in and come out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pinfold.daemon.areas.runs import requests, steps
from pinfold.daemon.areas.runs.collecting import collect
from pinfold.daemon.areas.runs.specs import WORKSPACE, CommandSpec
from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.drivers import Driver, NewRun, Report, RunRecord
from pinfold.daemon.engine.output import MAX_LOG_BYTES
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.workspaces import as_problems, check_tar, lay_tar
from pinfold.protocols.api.runs import CommandRequest
from pinfold.protocols.endings import Ending
from pinfold.protocols.limits import Kind, Shape
from pinfold.protocols.problems import invalid
from pinfold.protocols.worker.interface import Process, Sandbox
from pinfold.protocols.worker.specs import (
    GUEST_USER,
    File,
    ProcessSpec,
    SandboxSpec,
    Scratch,
    SecurityProfile,
)
from pinfold.protocols.worker.steps import STREAMS, interactor_mount
from pinfold.scheduler.shapes import for_command

_MOUNTS = (Scratch(WORKSPACE), Scratch("/tmp", mode=0o1777))


class CommandDriver(Driver[CommandSpec]):
    name = "command"
    kind = Kind.COMMAND
    spec = CommandSpec
    resumable = True

    def __init__(self, blobs: Blobs, shape_table: Callable[[], Sequence[Shape]]) -> None:
        self._blobs = blobs
        self._shape_table = shape_table

    async def plan(self, tenant: str, request: CommandRequest) -> NewRun:
        shape = for_command(self._shape_table(), request.limits)
        requests.check(request, shape)
        contents = requests.contents(request)
        blobs = dict(zip(contents, await self._blobs.take(tenant, contents), strict=True))
        if request.workspace:
            await check_tar(self._blobs, blobs["workspace"], shape)
        return NewRun(
            CommandDriver,
            requests.spec_of(request, shape, blobs),
            request.image,
            shape,
            list({blob.digest: blob for blob in blobs.values()}.values()),
            request.priority,
            request.pool,
            1 + request.retries,
            command=request.steps[0].command if request.steps else request.command,
        )

    def sandbox(self, run: RunRecord, spec: CommandSpec) -> SandboxSpec:
        mounts: tuple[Scratch, ...] = (*_MOUNTS, STREAMS) if spec.steps else _MOUNTS
        if any(step.interactor for step in spec.steps):
            mounts += (interactor_mount(GUEST_USER),)
        profile = SecurityProfile.STEPS if spec.steps else SecurityProfile.STRICT
        return SandboxSpec(run.tenant, run.runner, run.shape, mounts, profile, as_image_user=True)

    async def run(self, attempt: Attempt, box: Sandbox, spec: CommandSpec) -> Report:
        work = await (steps.plan_of if spec.steps else _process_of)(attempt, spec)
        if spec.workspace:
            await lay_tar(box, await attempt.source(spec.workspace), attempt.run.shape)
        files = [
            File(WORKSPACE, path, await attempt.source(digest), 0o755, GUEST_USER)
            for path, digest in spec.files.items()
        ]
        with as_problems():
            await attempt.put(box, files)
        return await self.resume(attempt, box, spec, await attempt.spawn(box, work), {})

    async def resume(
        self,
        attempt: Attempt,
        box: Sandbox,
        spec: CommandSpec,
        process: Process,
        checkpoint: Mapping[str, Any],
    ) -> Report:
        if spec.steps:
            exit, results = await steps.follow(attempt, process, spec, checkpoint)
        else:
            exit, results = await attempt.follow(process), []
        if exit.ending is Ending.LOST:
            return Report(exit)
        streams = await steps.keep_streams(attempt, box, self._blobs, results)
        report = Report(exit, steps=tuple(results), streams=streams)
        if spec.outputs and exit.ending is not Ending.CANCELLED:
            evidence, missing = await collect(attempt, box, self._blobs, spec.outputs)
            return replace(report, evidence=evidence, missing_outputs=missing)
        return report


async def _process_of(attempt: Attempt, spec: CommandSpec) -> ProcessSpec:
    image = attempt.image
    if not (argv := spec.command or [*image.entrypoint, *image.cmd]):
        raise invalid("command", "the image has no command of its own, so give one")
    return ProcessSpec(
        tuple(argv),
        {"HOME": WORKSPACE} | spec.env,
        # An image's own command may depend on its working directory.
        WORKSPACE if spec.command else image.workdir,
        spec.timeout_seconds,
        stdin=await attempt.source(spec.stdin) if spec.stdin else None,
        output_bytes=MAX_LOG_BYTES,
    )
