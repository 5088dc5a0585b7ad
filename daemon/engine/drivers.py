"""What a kind of work adds to the engine: how to prepare a sandbox, talk to it, and read what it left."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import BaseModel

from pinfold.daemon.engine.attempt import Attempt
from pinfold.protocols.endings import Exit
from pinfold.protocols.limits import Kind, Shape
from pinfold.store.blobs import Blob
from pinfold.store.events import NewEvent
from pinfold.store.runs import Report, RunRecord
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

    @property
    def timeout_seconds(self) -> float | None:
        """To show with the run, where the spec has `timeout_seconds` or `limits`."""
        return getattr(getattr(self.spec, "limits", self.spec), "timeout_seconds", None)


class Driver(ABC, Generic[S]):
    #: Stored with each run, so it never changes.
    name: ClassVar[str]
    kind: ClassVar[Kind]
    spec: type[S]

    async def plan(self, tenant: str, request: Any) -> NewRun:
        """Turn a body of `POST /v1/runs` into a run. Only the driver named like the body's kind is asked."""
        raise NotImplementedError

    @abstractmethod
    async def run(self, attempt: Attempt, spec: S) -> Report:
        """See one attempt through. Raising a Problem ends it as `failed_to_start`, with that detail."""

    def report_for_exit(self, spec: S, exit: Exit) -> Report:
        """The report of a run that `run` never returned from: lost, cancelled, or never started."""
        return Report(exit)
