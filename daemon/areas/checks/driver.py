"""A check: TfP's run protocol, with the harness's work done from outside the sandbox."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pinfold.daemon.areas.checks import bundle, results
from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.drivers import RETRIED_ATTEMPTS, Blob, Driver, NewRun, Report, RunRecord
from pinfold.daemon.engine.output import MAX_LOG_BYTES
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.schemas import SchemaValidator
from pinfold.protocols.api.files import Content
from pinfold.protocols.api.runs import DEFAULT_IMAGE, Artifact, CheckRequest, ReferenceInput
from pinfold.protocols.endings import Exit
from pinfold.protocols.limits import Kind, Limits, Shape
from pinfold.protocols.model import Reply
from pinfold.protocols.oci.references import parse_reference
from pinfold.protocols.problems import Problem, invalid
from pinfold.protocols.tfp import verdicts
from pinfold.protocols.tfp.builtins import BUILTINS, PREFIX, builtin_faults
from pinfold.protocols.tfp.manifest import Check, InputFile, image_command, manifest
from pinfold.protocols.worker.interface import Process, Sandbox, Worker
from pinfold.protocols.worker.specs import (
    CacheMount,
    File,
    ProcessSpec,
    SandboxSpec,
    Scratch,
)
from pinfold.scheduler.shapes import smallest_covering

SCRIPT_NAME = "checker.py"

_INPUT = "/input"
_MOUNTS = (Scratch(_INPUT, writable=False, owner=0), Scratch(results.OUTPUT), Scratch("/tmp", mode=0o1777))
# Unbuffered, so that a checker that is killed has a log. -P, so that a script may be called `random.py`.
_PYTHON = ("python3", "-uP")


class CheckSpec(Reply):
    check: Check
    limits: Limits
    #: The salt of a sealed check's commitments.
    salt: str | None = None


def image_of(implementation: str, script: str | None) -> str:
    return DEFAULT_IMAGE if script or implementation in BUILTINS else implementation


def input_of(
    key: str, file: Artifact | ReferenceInput, blob: Blob, artifact_id: str | None = None
) -> InputFile:
    return InputFile(
        key=key,
        filename=file.filename,
        content_hash=blob.digest,
        size_bytes=blob.size,
        media_type=file.media_type,
        artifact_id=artifact_id,
    )


def new_check(
    shape_table: Sequence[Shape],
    check: Check,
    limits: Limits,
    blobs: Sequence[Blob] = (),
    *,
    priority: int = 0,
    pool: str | None = None,
    seal: str | None = None,
    id_prefix: str = "run",
) -> NewRun:
    return NewRun(
        CheckDriver,
        CheckSpec(check=check, limits=limits, salt=seal and secrets.token_hex(16)),
        image_of(check.implementation, check.script),
        smallest_covering(shape_table, limits),
        blobs,
        priority,
        pool,
        RETRIED_ATTEMPTS,
        seal,
        id_prefix,
    )


def _check_implementation(name: str, request: CheckRequest) -> None:
    if name.startswith(PREFIX):
        roles, slots = [a.role for a in request.artifacts], [r.key for r in request.reference]
        if faults := builtin_faults(name, roles, slots):
            raise invalid("implementation", "; ".join(faults))
        return
    try:
        parse_reference(name)
    except Problem as problem:
        raise invalid("implementation", problem.detail, problem.code) from None


class CheckDriver(Driver[CheckSpec]):
    name = "check"
    kind = Kind.CHECK
    spec = CheckSpec
    resumable = True

    def __init__(
        self,
        blobs: Blobs,
        schemas: SchemaValidator,
        shape_table: Callable[[], Sequence[Shape]],
        builtins: bundle.Bundle,
    ) -> None:
        self._blobs = blobs
        self._schemas = schemas
        self._shape_table = shape_table
        self._bundle = builtins

    async def plan(self, tenant: str, request: CheckRequest) -> NewRun:
        if request.implementation is not None:
            _check_implementation(request.implementation, request)
        if request.evidence_schema and (
            faults := await self._schemas.faults(tenant, request.evidence_schema)
        ):
            raise invalid("evidence_schema", faults[0])
        contents: dict[str, Content] = {f"artifacts[{i}]": file for i, file in enumerate(request.artifacts)}
        contents |= {f"reference[{i}]": file for i, file in enumerate(request.reference)}
        if request.script is not None:
            contents["script"] = Content(text=request.script)
        blobs = await self._blobs.take(tenant, contents)
        taken = iter(blobs)
        check = Check(
            implementation=request.implementation or SCRIPT_NAME,
            artifacts=tuple(input_of(file.role, file, next(taken)) for file in request.artifacts),
            reference=tuple(input_of(file.key, file, next(taken)) for file in request.reference),
            script=None if request.script is None else next(taken).digest,
            summary_md=request.summary_md,
            result_kind=request.result_kind,
            evidence_schema=request.evidence_schema,
        )
        return new_check(
            self._shape_table(), check, request.limits, blobs, priority=request.priority, pool=request.pool
        )

    async def prepare(self, worker: Worker, run: RunRecord, spec: CheckSpec) -> None:
        if not spec.check.script and spec.check.implementation in BUILTINS:
            await self._bundle.provide(worker, run.tenant)

    def sandbox(self, run: RunRecord, spec: CheckSpec) -> SandboxSpec:
        program: list[Scratch | CacheMount] = []
        if spec.check.script:
            program.append(Scratch(bundle.GUEST_PATH, writable=False, owner=0))
        elif spec.check.implementation in BUILTINS:
            program.append(CacheMount(bundle.GUEST_PATH, self._bundle.key(run.tenant)))
        return SandboxSpec(run.tenant, run.runner, run.shape, (*_MOUNTS, *program), as_image_user=True)

    async def run(self, attempt: Attempt, box: Sandbox, spec: CheckSpec) -> Report:
        check, image = spec.check, attempt.image
        files, env, cwd = list[File](), dict[str, str](), "/tmp"
        if check.script:
            files.append(File(bundle.GUEST_PATH, check.implementation, await attempt.source(check.script)))
            argv = [*_PYTHON, f"{bundle.GUEST_PATH}/{check.implementation}"]
        elif builtin := BUILTINS.get(check.implementation):
            argv, env = (
                [*_PYTHON, "-m", f"{bundle.PACKAGE}.{builtin.module}"],
                {"PYTHONPATH": bundle.GUEST_PATH},
            )
        elif argv := image_command(image.entrypoint, image.cmd):
            cwd = image.workdir
        else:
            raise invalid("implementation", "the image has no command; give it a CMD that runs the checker")
        files += [
            File(_INPUT, path, await attempt.source(file.content_hash)) for path, file in check.placed()
        ]
        files.append(File(_INPUT, "manifest.json", manifest(check, attempt.run.id, spec.limits)))
        await attempt.put(box, files)
        checker = ProcessSpec(tuple(argv), env, cwd, spec.limits.timeout_seconds, output_bytes=MAX_LOG_BYTES)
        return await self.resume(attempt, box, spec, await attempt.spawn(box, checker), {})

    async def resume(
        self, attempt: Attempt, box: Sandbox, spec: CheckSpec, process: Process, checkpoint: Mapping[str, Any]
    ) -> Report:
        exit = await attempt.follow(process)
        return await results.judge(attempt, box, self._blobs, self._schemas, spec.check, exit)

    def report_for_exit(self, exit: Exit) -> Report:
        return Report(exit, verdicts.from_ending(exit))
