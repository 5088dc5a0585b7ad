"""What a kind of work adds to the engine: how to prepare a sandbox, talk to it, and read what it left."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import BaseModel, ValidationError

from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.checkpoints import Write
from pinfold.protocols.endings import Exit
from pinfold.protocols.limits import Kind, Shape
from pinfold.protocols.problems import Problem
from pinfold.protocols.worker.interface import Process, Sandbox, Worker
from pinfold.protocols.worker.specs import SandboxSpec
from pinfold.store.blobs import Blob
from pinfold.store.events import NewEvent
from pinfold.store.runs import UNREADABLE_SHAPE, Report, RunRecord
from pinfold.store.store import StorageUnavailable

# A driver imports nothing from the store. The values that it shares with the store come from here.
__all__ = [
    "RETRIED_ATTEMPTS",
    "Blob",
    "Driver",
    "NewEvent",
    "NewRun",
    "Report",
    "RunRecord",
    "StorageUnavailable",
    "Write",
]

S = TypeVar("S", bound=BaseModel)

#: For work that is safe to repeat, such as a check.
RETRIED_ATTEMPTS = 3


@dataclass(frozen=True, slots=True)
class NewRun:
    driver: type["Driver[Any]"]
    #: Stored as JSON, and given back to the driver. It names blobs by digest and holds no secret.
    spec: BaseModel
    #: A reference that the tenant may use.
    image: str
    shape: Shape
    #: Kept for as long as the run.
    blobs: Sequence[Blob] = ()
    priority: int = 0
    pool: str | None = None
    #: A lost attempt is followed by another until there have been this many.
    max_attempts: int = 1
    #: Withholds all but the result and score until it is released.
    seal: str | None = None
    id_prefix: str = "run"
    labels: Mapping[str, str] = field(default_factory=dict)
    #: A held digest that `image` once meant. A built-in image's name comes to mean another with an upgrade.
    runner: str | None = None
    #: This is only for display.
    command: Sequence[str] | None = None
    #: For `Kind.SANDBOX`, the kept sandbox's id. A job names its own steps.
    step: str | None = None
    #: A worker whose cache has what the run needs. While it is ready, it is preferred, or if `pinned` is waited for.
    worker: str | None = None
    pinned: bool = False

    @property
    def timeout_seconds(self) -> float | None:
        """The time limit to show with the run, if the spec has `timeout_seconds` or `limits`."""
        return getattr(getattr(self.spec, "limits", self.spec), "timeout_seconds", None)


class UnreadableRun(Problem):
    def __init__(self, cause: str) -> None:
        detail = f"This release of Pinfold cannot read the stored run ({cause}). Submit it again."
        super().__init__(409, "unreadable_run", detail)


class Driver(ABC, Generic[S]):
    #: Stored with each run, so it never changes.
    name: ClassVar[str]
    kind: ClassVar[Kind]
    spec: type[S]
    #: Stored with each run. Raise it when `spec` changes so that an older one would be misread.
    version: ClassVar[int] = 1
    #: True if the driver has `resume`. Otherwise a restart of the daemon loses its attempts, which are then retried.
    resumable: ClassVar[bool] = False
    #: True if the driver has `salvage`, and its sandboxes have `keep_files`.
    keeps_files: ClassVar[bool] = False

    @classmethod
    def read_spec(cls, run: RunRecord) -> S:
        """Parse a run's spec, or raise UnreadableRun.

        A driver that has raised its version converts older specs here.
        """
        if run.shape is UNREADABLE_SHAPE:
            raise UnreadableRun("its kind or shape is damaged")
        if run.spec_version != cls.version:
            raise UnreadableRun(f"its spec has version {run.spec_version}, and not {cls.version}")
        try:
            return cls.spec.model_validate_json(run.spec)
        except ValidationError:
            # No more is said, since a sealed run's spec must not be quoted.
            raise UnreadableRun("its spec is not valid") from None

    @classmethod
    def needs_trust(cls, spec: S) -> bool:
        """Whether its sandbox gets a secret or a credential, which only a trusted worker may see.

        A run with a seal needs such a worker whatever this says.
        """
        return False

    async def plan(self, tenant: str, request: Any) -> NewRun:
        """Turn a body of `POST /v1/runs` into a run. Only the driver named like the body's kind is asked."""
        raise NotImplementedError

    async def prepare(self, worker: Worker, run: RunRecord, spec: S) -> None:
        """Before `sandbox`: see that the worker's cache has what the sandbox will mount."""

    @abstractmethod
    def sandbox(self, run: RunRecord, spec: S) -> SandboxSpec:
        """The sandbox that each attempt gets. It does no I/O."""

    @abstractmethod
    async def run(self, attempt: Attempt, box: Sandbox, spec: S) -> Report:
        """Fill the sandbox, `attempt.spawn` the guest, and read what it left.

        Raising a Problem ends the run as `failed_to_start`, with that detail. Until the spawn, it must be
        harmless to start again with a new sandbox, as happens after a fault of the host.
        """

    async def resume(
        self, attempt: Attempt, box: Sandbox, spec: S, process: Process, checkpoint: Mapping[str, Any]
    ) -> Report:
        """Go on with the process that an earlier daemon spawned, from what it gave to `attempt.save`."""
        raise NotImplementedError

    async def salvage(self, attempt: Attempt, box: Sandbox, spec: S, exit: Exit) -> Report:
        """Make the report of an attempt that was cut short, when only its sandbox's files are left."""
        raise NotImplementedError

    def report_for_exit(self, exit: Exit) -> Report:
        """The report of a run that `run` never returned from: lost, cancelled, or never started."""
        return Report(exit)
