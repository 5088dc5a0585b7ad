"""Agents, and the record of what their sessions spent and called."""

from typing import Annotated, Any, Literal

from pydantic import Field

from pinfold.protocols.acp import pins
from pinfold.protocols.api.harnesses import Id, RouteName
from pinfold.protocols.api.pages import MAX_INTEGER, PageQuery
from pinfold.protocols.api.steps import Variable
from pinfold.protocols.api.variables import Env, Secrets
from pinfold.protocols.model import Digest, Model, Name, Number, Reply, Time
from pinfold.protocols.tolerance import Open

MAX_GRANTS = 500
MAX_SESSION_SECONDS = 7 * 24 * 60 * 60

Grants = Annotated[list[Annotated[str, Field(min_length=1, max_length=200)]], Field(max_length=MAX_GRANTS)]
Seconds = Annotated[Number, Field(gt=0, le=MAX_SESSION_SECONDS)]
TokenBudget = Annotated[int, Field(ge=1, le=MAX_INTEGER)]


class NewAgent(Model):
    name: Name
    harness: Id = Field(description="A profile's name or id.")
    model: RouteName | None = None
    shape: Name | None = None
    token_budget: TokenBudget | None = Field(
        default=None, description="The most model tokens that one session may spend."
    )
    grants: Grants = Field(
        default=[],
        description="The tools that the agent may call, each as `TOOL`, `SERVER/TOOL` or `SERVER/*`.",
    )
    permissions: pins.Permissions = pins.Permissions.ASK
    idle_seconds: Seconds = pins.DEFAULT_IDLE_SECONDS
    turn_seconds: Seconds = pins.DEFAULT_TURN_SECONDS
    total_seconds: Seconds = pins.DEFAULT_TOTAL_SECONDS
    env: Env = {}
    secrets: Secrets = {}


class AgentPatch(Model):
    """A change to an agent. Fields that are left out or null stay as they are. Running sessions are not affected."""

    harness: Id | None = None
    model: RouteName | None = None
    shape: Name | None = None
    token_budget: TokenBudget | None = None
    grants: Grants | None = None
    permissions: pins.Permissions | None = None
    idle_seconds: Seconds | None = None
    turn_seconds: Seconds | None = None
    total_seconds: Seconds | None = None
    env: Env = Field(default={}, description="Adds to or overrides the agent's variables. So does `secrets`.")
    secrets: Secrets = {}
    unset: list[Variable] = Field(default=[], max_length=1000, description="Variables to remove first.")
    clear: list[Literal["model", "token_budget"]] = Field(default=[], max_length=2)


class Agent(Reply):
    id: str
    name: str
    harness: str
    model: str | None
    shape: str
    token_budget: int | None
    grants: list[str]
    permissions: Open[pins.Permissions]
    idle_seconds: Number
    turn_seconds: Number
    total_seconds: Number
    env: dict[str, str] = {}
    secrets: dict[str, str] = {}
    published: bool = False
    created_at: Time


CachedTokens = Annotated[int, Field(description="The part of the input that was read from a cache.")]
CacheWriteTokens = Annotated[int, Field(description="The part of the input that was written to a cache.")]
ChargedTokens = Annotated[
    int, Field(description="The tokens that count against budgets, after the route's weights are applied.")
]


def _unweighted(fields: dict[str, Any]) -> int:
    """The default for charged tokens when a daemon does not report them: input plus output."""
    return int(fields.get("input_tokens", 0) + fields.get("output_tokens", 0))


class ModelUsage(Reply):
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_input_tokens: CachedTokens = 0
    cache_write_tokens: CacheWriteTokens = 0
    web_searches: int = 0
    charged_tokens: ChargedTokens = Field(default_factory=_unweighted)


class TenantUsage(ModelUsage):
    """A tenant's model usage in the current budget period. The scripted model is free, and is not counted."""

    since: Time
    token_budget: int | None


class ModelCall(Reply):
    id: str
    session: str
    route: str
    dialect: Open[pins.Dialect] = Field(
        description="The model API that the call used. It is a placeholder if `later_dialect` is set."
    )
    later_dialect: Open[pins.AnyDialect] | None = Field(
        default=None, description="The call's dialect, if `dialect` cannot name it."
    )
    started_at: Time
    status: int | None = Field(
        default=None, description="The provider's HTTP status. Null if it had not answered."
    )
    input_tokens: int
    output_tokens: int
    estimated: bool = Field(description="True if the provider did not report both token counts.")
    cached_input_tokens: CachedTokens = 0
    cache_write_tokens: CacheWriteTokens = 0
    web_searches: int = 0
    charged_tokens: ChargedTokens = Field(default_factory=_unweighted)

    @staticmethod
    def naming(dialect: pins.Dialect) -> dict[str, Any]:
        """The fields that give a call's dialect."""
        if dialect.is_later:
            return {"dialect": pins.Dialect.OPENAI_CHAT, "later_dialect": dialect}
        return {"dialect": dialect}


class ToolCall(Reply):
    id: str
    session: str
    server: str | None
    tool: str
    arguments_digest: Digest
    started_at: Time
    outcome: Open[Literal["served", "failed", "denied", "interrupted"]] = Field(
        description="`interrupted` means sent, with no answer seen: the tool may have acted."
    )


class CallQuery(PageQuery):
    session: Id | None = None


class RouteSummary(Reply):
    name: str
    model: str
    dialects: list[Open[pins.Dialect]]
    later_dialects: list[Open[pins.AnyDialect]] = Field(
        default=[], description="Newer dialects, which `dialects` cannot name."
    )


class ToolServerSummary(Reply):
    name: str
    tools: list[str]
    unavailable: str | None = None


class Catalog(Reply):
    """What this tenant may give to an agent."""

    models: list[RouteSummary]
    tool_servers: list[ToolServerSummary]
