"""The plain command: a program, its files and its input."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.drivers import Driver, NewRun, Report, RunRecord
from pinfold.daemon.engine.output import MAX_LOG_BYTES
from pinfold.daemon.services.blobs import Blobs
from pinfold.protocols.api.files import Content
from pinfold.protocols.api.runs import CommandRequest
from pinfold.protocols.limits import MB, Kind, Shape
from pinfold.protocols.model import Reply
from pinfold.protocols.problems import invalid
from pinfold.protocols.worker.interface import Process, Sandbox
from pinfold.protocols.worker.specs import (
    GUEST_USER,
    File,
    ProcessSpec,
    SandboxSpec,
    Scratch,
)
from pinfold.scheduler.shapes import for_command

WORKSPACE = "/workspace"
_MOUNTS = (Scratch(WORKSPACE), Scratch("/tmp", mode=0o1777))


class CommandSpec(Reply):
    command: list[str] | None
    env: dict[str, str]
    #: Digests, by file name.
    files: dict[str, str]
    stdin: str | None
    timeout_seconds: float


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
        contents: dict[str, Content] = {f"files[{index}]": file for index, file in enumerate(request.files)}
        blobs = await self._blobs.take(tenant, contents | ({"stdin": request.stdin} if request.stdin else {}))
        if (size := sum(blob.size for blob in blobs[: len(request.files)])) >= shape.disk_mb * MB:
            raise invalid(
                "files",
                f"take {size // MB} MB, and the shape {shape.name} has {shape.disk_mb} MB of disk; "
                "raise limits.disk_mb",
            )
        spec = CommandSpec(
            command=request.command,
            env=request.env,
            files={file.filename: blob.digest for file, blob in zip(request.files, blobs, strict=False)},
            stdin=blobs[-1].digest if request.stdin else None,
            timeout_seconds=request.limits.timeout_seconds,
        )
        return NewRun(
            CommandDriver,
            spec,
            request.image,
            shape,
            blobs,
            request.priority,
            request.pool,
            1 + request.retries,
            command=request.command,
        )

    def sandbox(self, run: RunRecord, spec: CommandSpec) -> SandboxSpec:
        return SandboxSpec(run.tenant, run.runner, run.shape, _MOUNTS, as_image_user=True)

    async def run(self, attempt: Attempt, box: Sandbox, spec: CommandSpec) -> Report:
        image = attempt.image
        if not (argv := spec.command or [*image.entrypoint, *image.cmd]):
            raise invalid("command", "the image has no command of its own, so give one")
        files = [
            File(WORKSPACE, name, await attempt.source(digest), 0o755, GUEST_USER)
            for name, digest in spec.files.items()
        ]
        await attempt.put(box, files)
        command = ProcessSpec(
            tuple(argv),
            {"HOME": WORKSPACE} | spec.env,
            # An image's own command may depend on its working directory.
            WORKSPACE if spec.command else image.workdir,
            spec.timeout_seconds,
            stdin=await attempt.source(spec.stdin) if spec.stdin else None,
            output_bytes=MAX_LOG_BYTES,
        )
        return await self.resume(attempt, box, spec, await attempt.spawn(box, command), {})

    async def resume(
        self,
        attempt: Attempt,
        box: Sandbox,
        spec: CommandSpec,
        process: Process,
        checkpoint: Mapping[str, Any],
    ) -> Report:
        return Report(await attempt.follow(process))
