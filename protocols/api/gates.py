"""The requests and replies for gates, which run a round's checks on an entry."""

from typing import Annotated, Literal

from pydantic import Field

from pinfold.protocols.api.runs import Failure, ImageReference
from pinfold.protocols.gate.reports import Status
from pinfold.protocols.gate.transcript import Result
from pinfold.protocols.model import Digest, Model, Reply, Time
from pinfold.protocols.tolerance import Open

MAX_ROUND = 1_000_000
MAX_PROJECT_CHARACTERS = 1000

ObjectId = Annotated[str, Field(pattern=r"^[0-9a-f]{40}([0-9a-f]{24})?$")]


class GateRequest(Model):
    """A request to check an entry.

    The daemon sees no repository, so it copies the ids and `checks_touched` into the transcript as they are given.
    """

    project: str = Field(min_length=1, max_length=MAX_PROJECT_CHARACTERS)
    round: int = Field(ge=0, le=MAX_ROUND)
    base: ObjectId
    commit: ObjectId
    tree: ObjectId = Field(description="The id of the commit's tree.")
    checks_touched: bool = Field(description="Whether base and commit differ under `.launchpad/checks`.")
    entry_tar: Digest = Field(description="A blob: `git archive` of the commit.")
    base_tar: Digest = Field(description="A blob: a tar of the base's `.launchpad/checks` and package files.")
    image: ImageReference | None = Field(
        default=None, description="The image to run the checks in. By default, the daemon's `[gate] image`."
    )


class GateCheck(Reply):
    round: int
    name: str
    status: Open[Status]
    tests: int = Field(description="How many tests it reported. The transcript lists them.")
    reason: str | None = Field(default=None, description="Why it did not pass.")
    run: str | None = Field(default=None, description="The run whose log holds its output, or the install's.")


class GateOutcome(Reply):
    result: Open[Result]
    transcript: Digest = Field(description="The SHA-256 of the transcript's bytes.")
    node_version: str
    checks: list[GateCheck]


class Gate(Reply):
    id: str
    state: Open[Literal["running", "finished"]]
    project: str
    round: int
    base: str
    commit: str
    checks_touched: bool
    image: str = Field(description="The pinned reference, as the transcript states it.")
    created_at: Time
    finished_at: Time | None = None
    outcome: GateOutcome | None = None
    error: Failure | None = Field(default=None, description="Why a finished gate has no outcome.")
