"""The rules that turn a command's request into what is stored. Each refusal names its field."""

import posixpath
from collections.abc import Mapping

from pinfold.daemon.areas.runs.specs import WORKSPACE, CommandSpec, InteractorSpec, StepSpec
from pinfold.daemon.services.blobs import INLINE_BYTES, Blob
from pinfold.protocols.api.files import Content, File
from pinfold.protocols.api.runs import CommandRequest
from pinfold.protocols.api.steps import MAX_LAUNCH_BYTES, MIN_STEP_MEMORY_MB, TOO_LONG, Step, launch_bytes
from pinfold.protocols.limits import MB, Shape
from pinfold.protocols.problems import invalid

MIN_INTERACTOR_MB = 16
#: The steps' small inputs go to the worker in one message.
MAX_SMALL_INPUTS_MB = 40


def check(request: CommandRequest, shape: Shape) -> None:
    if request.steps and request.command:
        raise invalid("command", "cannot stand beside steps; make it the first step")
    if request.steps and request.stdin:
        raise invalid("stdin", "cannot stand beside steps; give it to the step that reads it")
    for index, step in enumerate(request.steps or ()):
        if fault := _fault(step, request, shape):
            raise invalid(f"steps[{index}].{fault[0]}", fault[1])


def _fault(step: Step, request: CommandRequest, shape: Shape) -> tuple[str, str] | None:
    limits, interactor = request.limits, step.interactor
    for field, asked, most, limit in (
        ("memory_mb", step.memory_mb, limits.memory_mb, "memory_mb"),
        ("timeout_seconds", step.timeout_seconds, limits.timeout_seconds, "timeout_seconds"),
        ("cpu_seconds", step.cpu_seconds, limits.timeout_seconds * max(1, shape.vcpu), "timeout_seconds"),
    ):
        if asked and asked > most:
            return field, f"is above the {most:g} that the run allows; lower it, or raise limits.{limit}"
    if launch_bytes(step.command, request.env | step.env) > MAX_LAUNCH_BYTES:
        return "command", TOO_LONG
    if not step.cwd.startswith("/") and posixpath.normpath(step.cwd).partition("/")[0] == "..":
        return "cwd", "leaves the workspace; use a path without '..', or an absolute one"
    if interactor is None:
        return None
    if step.stdin or step.expect:
        field = "stdin" if step.stdin else "expect"
        return field, "cannot stand beside an interactor, which has both streams; put it in interactor.files"
    if launch_bytes(interactor.command, interactor.env) > MAX_LAUNCH_BYTES:
        return "interactor.command", TOO_LONG
    if shape.memory_mb - _memory_mb(step, shape) < MIN_INTERACTOR_MB:
        return "memory_mb", f"leaves the interactor less than {MIN_INTERACTOR_MB} MB; raise limits.memory_mb"
    return None


def _memory_mb(step: Step, shape: Shape) -> int:
    return step.memory_mb or max(MIN_STEP_MEMORY_MB, shape.memory_mb // (2 if step.interactor else 1))


def contents(request: CommandRequest) -> dict[str, Content]:
    """Every file of the request, by its field."""
    found: dict[str, Content | None] = {"stdin": request.stdin, "workspace": request.workspace}
    found |= _listed("files", request.files)
    for index, step in enumerate(request.steps or ()):
        found |= {f"steps[{index}].stdin": step.stdin, f"steps[{index}].expect": step.expect}
        found |= _listed(f"steps[{index}].interactor.files", step.interactor.files if step.interactor else [])
    return {field: content for field, content in found.items() if content}


def _listed(field: str, files: list[File]) -> dict[str, File]:
    return {f"{field}[{index}]": file for index, file in enumerate(files)}


def spec_of(request: CommandRequest, shape: Shape, blobs: Mapping[str, Blob]) -> CommandSpec:
    """Build the spec to store. `blobs` has a blob for each of the request's `contents`."""

    def digest(field: str) -> str | None:
        return blobs[field].digest if field in blobs else None

    def digests(field: str, files: list[File]) -> dict[str, str]:
        listed = _listed(field, files)
        if (size := sum(blobs[name].size for name in listed)) >= shape.disk_mb * MB:
            raise invalid(
                field,
                f"take {size // MB} MB, and the shape {shape.name} has {shape.disk_mb} MB of disk; "
                "raise limits.disk_mb",
            )
        return {file.place: blobs[name].digest for name, file in listed.items()}

    def step_spec(field: str, step: Step) -> StepSpec:
        judge = step.interactor
        changed = {
            "cwd": posixpath.normpath(posixpath.join(WORKSPACE, step.cwd)),
            "stdin": digest(f"{field}.stdin"),
            "expect": digest(f"{field}.expect"),
            "memory_mb": _memory_mb(step, shape),
            "interactor": judge
            and InteractorSpec(
                command=judge.command, env=judge.env, files=digests(f"{field}.interactor.files", judge.files)
            ),
        }
        return StepSpec.model_validate(dict(step) | changed)

    of_steps = {blob.digest: blob.size for field, blob in blobs.items() if field.startswith("steps")}
    if sum(size for size in of_steps.values() if size <= INLINE_BYTES) > MAX_SMALL_INPUTS_MB * MB:
        raise invalid(
            "steps",
            f"have over {MAX_SMALL_INPUTS_MB} MB of inputs of up to {INLINE_BYTES // 1024} KB each; "
            "split them between two runs",
        )
    return CommandSpec(
        command=request.command,
        env=request.env,
        files=digests("files", request.files),
        stdin=digest("stdin"),
        timeout_seconds=request.limits.timeout_seconds,
        steps=[step_spec(f"steps[{index}]", step) for index, step in enumerate(request.steps or ())],
        workspace=digest("workspace"),
        outputs=request.outputs,
    )
