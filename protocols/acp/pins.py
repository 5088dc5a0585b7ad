"""A session's fixed settings, or pins. They are resolved once, at admission, and later changes do not affect them."""

import json
from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated, Any

from pydantic import GetJsonSchemaHandler
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema

from pinfold.protocols.model import Number, Reply

HOME = "/home/checkfu"
WORKSPACE = "/workspace"
#: Everything that a harness may write, but for its private `/dev/shm`.
WRITABLE = (WORKSPACE, "/tmp", HOME)

#: Fixed, because some agents take the gateway's address only as an argument.
MODEL_PORT = 7431
TOOL_PORT = 7432

#: The route that needs no provider. A name in the operator's config cannot hold a colon.
SCRIPTED_ROUTE = "builtin:scripted"

DEFAULT_IDLE_SECONDS = 30 * 60
DEFAULT_TURN_SECONDS = 60 * 60
DEFAULT_TOTAL_SECONDS = 8 * 60 * 60


class Dialect(StrEnum):
    OPENAI_RESPONSES = "openai-responses"
    OPENAI_CHAT = "openai-chat"
    ANTHROPIC_MESSAGES = "anthropic-messages"
    #: Released clients refuse this value in the reply fields that they know, so it goes in separate fields.
    GEMINI = "gemini"

    @property
    def is_later(self) -> bool:
        return self is Dialect.GEMINI

    @classmethod
    def __get_pydantic_json_schema__(
        cls, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        found = handler(schema)
        handler.resolve_ref_schema(found)["enum"] = [dialect.value for dialect in first(cls)]
        return found


def first(dialects: Iterable[Dialect]) -> list[Dialect]:
    """Keep only the dialects that every client knows. A release that names no dialects may speak all of these."""
    return [dialect for dialect in dialects if not dialect.is_later]


def later(dialects: Iterable[Dialect]) -> list[Dialect]:
    return [dialect for dialect in dialects if dialect.is_later]


class _LaterToo:
    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        return {"anyOf": [handler(schema), {"type": "string", "enum": [one.value for one in later(Dialect)]}]}


#: For a field whose schema lists the later dialects too.
AnyDialect = Annotated[Dialect, _LaterToo()]


class Permissions(StrEnum):
    """Who answers `session/request_permission`: the user, or the daemon with a fixed reply."""

    ASK = "ask"
    ALLOW = "allow"
    DENY = "deny"


class Pins(Reply):
    # Where these settings came from. A trial of an unregistered image has none of these fields.
    agent: str | None = None
    profile: str | None = None
    profile_version: int | None = None
    release: str | None = None

    image: str
    #: The digest of the release's image. The release keeps the image from being collected.
    runtime_digest: str | None = None
    #: The whole argv. The image's own ENTRYPOINT and CMD play no part.
    command: tuple[str, ...]
    working_directory: str = WORKSPACE
    #: Already checked against the release's schema.
    configuration: dict[str, Any] = {}
    shape: str

    model_wires: tuple[Dialect, ...] = ()
    route: str | None = None
    token_budget: int | None = None
    #: The granted tools, each as `SERVER/TOOL`.
    grants: tuple[str, ...] = ()

    permissions: Permissions = Permissions.ASK
    idle_seconds: Number = DEFAULT_IDLE_SECONDS
    turn_seconds: Number = DEFAULT_TURN_SECONDS
    total_seconds: Number = DEFAULT_TOTAL_SECONDS
    #: The session ends once nobody has been reading its events for this long.
    unattended_seconds: Number | None = None

    env: dict[str, str] = {}
    #: Maps each environment variable to the name of the secret to put in it.
    secrets: dict[str, str] = {}

    #: For a session that resumes another: the agent's own id for the conversation, and its tokens so far.
    agent_session: str | None = None
    earlier_tokens: int = 0


def environment(pins: Pins, token: str) -> dict[str, str]:
    """The variables of the harness contract. `token` is good for one session alone."""
    origin = f"http://127.0.0.1:{MODEL_PORT}"
    # Set these only if the release declares Gemini: an agent that finds a provider's key may switch to it.
    gemini = {"GOOGLE_GEMINI_BASE_URL": origin, "GEMINI_API_KEY": token}
    return (gemini if Dialect.GEMINI in pins.model_wires else {}) | {
        "HOME": HOME,
        "CHECKFU_HARNESS_CONFIGURATION": json.dumps(pins.configuration, separators=(",", ":")),
        "CHECKFU_MODEL_BASE_URL": f"{origin}/v1",
        "CHECKFU_MODEL_TOKEN": token,
        "OPENAI_BASE_URL": f"{origin}/v1",
        "OPENAI_API_KEY": token,
        "ANTHROPIC_BASE_URL": origin,
        "ANTHROPIC_API_KEY": token,
    }


def is_reserved(variable: str) -> bool:
    """Whether the harness contract or the gateway sets it, so that no user may."""
    every_dialect = Pins(image="", command=(), shape="", model_wires=tuple(Dialect))
    return variable.startswith("CHECKFU_") or variable in environment(every_dialect, "")
