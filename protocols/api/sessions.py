"""Sessions, their turns and their workspaces."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from pinfold.protocols.acp.events import Reason
from pinfold.protocols.acp.pins import DEFAULT_IDLE_SECONDS, Permissions
from pinfold.protocols.api.agents import ModelUsage, Seconds
from pinfold.protocols.api.files import Content
from pinfold.protocols.api.harnesses import Id
from pinfold.protocols.api.labels import Labels, Selectors
from pinfold.protocols.api.pages import PageQuery
from pinfold.protocols.api.runs import Failure
from pinfold.protocols.api.tenants import Opener, Person
from pinfold.protocols.api.variables import Env, Secrets
from pinfold.protocols.model import Argument, Model, Number, Reply, Time
from pinfold.protocols.tolerance import Open

MAX_PATHS = 100_000

#: The daemon sends these itself, and keeps count of them.
_OWN_METHODS = ("initialize", "session/new", "session/prompt", "session/cancel")

SessionState = Literal["queued", "starting", "idle", "busy", "closing", "ended"]


def _check_method(method: str) -> str:
    if method in _OWN_METHODS:
        raise ValueError("is sent by the daemon; use the session's own routes for prompts and cancels")
    return method


class NewSession(Model):
    agent: Id | None = Field(
        default=None,
        description="A published agent's name or id. With `resume`, by default the same as before.",
    )
    workspace: Content | None = Field(default=None, description="A tar or tar.gz, to unpack in /workspace.")
    resume: Id | None = Field(
        default=None,
        description="An ended session to continue. The new one takes its files, conversation, variables and "
        "labels.",
    )
    labels: Labels = {}
    env: Env = Field(default={}, description="Adds to or overrides the agent's variables. So does `secrets`.")
    secrets: Secrets = {}
    unattended_seconds: Seconds | None = Field(
        default=None, description="End the session once nobody has been reading its events for this long."
    )


class SessionQuery(PageQuery):
    conversation: Id | None = Field(
        default=None,
        description="Only the sessions of this conversation: the session with this id, and those that resume it.",
    )
    person: Person | None = Field(default=None, description="Only sessions that this person opened.")
    label: Selectors = Field(
        default=[],
        description="Filter by a label, as `KEY=VALUE`. If it is repeated, a session must have every label.",
    )


class PermissionOption(Reply):
    option_id: str
    name: str
    kind: str


class PermissionRequest(Reply):
    permission: int
    title: str
    options: list[PermissionOption]


class SessionEnd(Reply):
    reason: Open[Reason]
    detail: str


class Session(Reply):
    """A session is a run, so its id also works under `/v1/runs`."""

    id: str
    state: Open[SessionState]
    agent: str | None
    profile: str | None
    profile_version: int | None
    release: str | None
    conformance: str | None = Field(
        description="The id of the conformance that drives this session, if any. The session is then read-only."
    )
    image: str
    shape: str
    model: str | None
    permissions: Open[Permissions]
    turns: int
    questions: list[PermissionRequest] = Field(description="Permission requests that wait for an answer.")
    usage: ModelUsage
    waiting_for: Failure | None
    created_at: Time
    ended_at: Time | None
    end: SessionEnd | None
    labels: dict[str, str] = {}
    opened_by: Opener | None = Field(
        default=None, description="Who opened the session. Null if an older release did not record it."
    )
    secrets: dict[str, str] = Field(
        default={}, description="Maps each environment variable to the name of the secret in it."
    )
    idle_seconds: Number = DEFAULT_IDLE_SECONDS
    conversation: str | None = Field(default=None, description="The id of the conversation's first session.")
    resumed_from: str | None = None
    resumed_by: str | None = Field(default=None, description="The newest session that resumed it.")
    memory: Open[Literal["restored", "lost"]] | None = Field(
        default=None, description="Once a resumed session is ready: whether the agent has its conversation."
    )
    earlier_tokens: int = Field(
        default=0,
        description="Tokens charged in the conversation's earlier sessions. They count against this session's"
        " budget.",
    )


class Prompt(Model):
    text: str | None = None
    prompt: list[dict[str, JsonValue]] | None = Field(
        default=None, min_length=1, description="ACP content blocks, in place of `text`."
    )

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if (self.text is None) == (self.prompt is None):
            raise ValueError("give exactly one of text and prompt")
        return self


class Turn(Reply):
    session: str
    turn: int


class Answer(Model):
    option_id: str | None = Field(description="One of the request's options, or null to cancel it.")


class AgentRequest(Model):
    method: Annotated[str, Field(min_length=1, max_length=200), AfterValidator(_check_method)]
    params: dict[str, JsonValue] = Field(
        default={}, description="The request's parameters. The daemon fills in `sessionId`."
    )


class SentRequest(Reply):
    id: int = Field(description="The reply is the `acp.received` event with this id and no method.")


class Paths(Model):
    paths: list[Annotated[Argument, Field(min_length=1, max_length=4096)]] = Field(
        default=[], max_length=MAX_PATHS, description="Relative to /workspace."
    )


class ListingQuery(Model):
    ignore_files: bool = Field(default=False, description="Also list each `.gitignore` that ignores itself.")


class Listing(Reply):
    files: dict[str, str] = Field(
        description="For each path, git's mode, a colon, and the content's SHA-256."
    )
