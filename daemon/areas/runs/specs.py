"""A command run as it is stored. Files are named by their digests."""

from pinfold.protocols.model import Reply

WORKSPACE = "/workspace"


class InteractorSpec(Reply):
    command: list[str]
    env: dict[str, str]
    files: dict[str, str]


class StepSpec(Reply):
    name: str | None
    command: list[str]
    env: dict[str, str]
    cwd: str
    stdin: str | None
    expect: str | None
    interactor: InteractorSpec | None
    required: bool
    cpu_seconds: float | None
    timeout_seconds: float | None
    memory_mb: int
    output_mb: float

    def inputs(self) -> list[str]:
        files = self.interactor.files.values() if self.interactor else ()
        return [digest for digest in (self.stdin, self.expect, *files) if digest]


class CommandSpec(Reply):
    command: list[str] | None
    env: dict[str, str]
    #: The files' digests, by path.
    files: dict[str, str]
    stdin: str | None
    timeout_seconds: float
    steps: list[StepSpec] = []
    workspace: str | None = None
    outputs: list[str] = []
