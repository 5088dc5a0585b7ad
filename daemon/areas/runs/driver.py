"""The plain command: a program, its files and its input."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.drivers import Driver, NewRun, Report
from pinfold.daemon.services.blobs import Blobs
from pinfold.isolation.files.ids import host_id
from pinfold.isolation.linux.layout import GUEST_USER, Folder, Layout
from pinfold.protocols.api.files import Content
from pinfold.protocols.api.runs import CommandRequest
from pinfold.protocols.limits import MB, Kind, Shape
from pinfold.protocols.model import Reply
from pinfold.protocols.problems import invalid
from pinfold.scheduler.shapes import smallest_covering

WORKSPACE = "/workspace"
_LAYOUT = Layout((Folder(WORKSPACE), Folder("/tmp", mode=0o1777)))
_WITH_STDIN = replace(_LAYOUT, interactive=True)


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

    def __init__(self, blobs: Blobs, shape_table: Callable[[], Sequence[Shape]]) -> None:
        self._blobs = blobs
        self._shape_table = shape_table

    async def plan(self, tenant: str, request: CommandRequest) -> NewRun:
        shape = smallest_covering(self._shape_table(), request.limits)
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
        )

    async def run(self, attempt: Attempt, spec: CommandSpec) -> Report:
        image = attempt.image
        if not (argv := spec.command or [*image.entrypoint, *image.cmd]):
            raise invalid("command", "the image has no command of its own, so give one")
        box = await attempt.sandbox(_WITH_STDIN if spec.stdin else _LAYOUT)
        for filename, digest in spec.files.items():
            target = box.folder(WORKSPACE) / filename
            await self._blobs.copy(await attempt.blob(digest), target, 0o755, host_id(GUEST_USER))
        # An image's own command may depend on its working directory.
        cwd = WORKSPACE if spec.command else image.workdir
        stdin = await attempt.blob(spec.stdin) if spec.stdin else None
        return Report(
            await attempt.execute(argv, {"HOME": WORKSPACE} | spec.env, cwd, spec.timeout_seconds, stdin)
        )
