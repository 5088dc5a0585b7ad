"""The places where a model request chooses another model or a higher price, or makes the provider act.

They are those of the providers' own SDKs. Each is looked for in every dialect, since a router that speaks
several takes one's fields in another.
"""

from collections.abc import Collection, Iterator
from enum import StrEnum
from typing import Any

from pinfold.protocols.problems import Problem


class Choice(StrEnum):
    """Each value is the key of a model route that allows it."""

    MODEL = "allow_other_models"
    PRICE = "allow_higher_prices"
    SERVER = "allow_remote_servers"
    TOOL = "allow_provider_tools"


_EFFECTS = {
    Choice.MODEL: "chooses another model",
    Choice.PRICE: "chooses a higher price",
    Choice.SERVER: "names a server for the provider to call",
    Choice.TOOL: "has the provider run a tool or fetch a URL",
}

#: A place in a request, what it chooses, and the values that choose nothing.
_FIELDS: tuple[tuple[str, Choice, tuple[str, ...]], ...] = (
    ("fallbacks", Choice.MODEL, ()),
    ("moderation.model", Choice.MODEL, ()),
    ("generationConfig.routingConfig", Choice.MODEL, ()),
    ("generationConfig.modelConfig", Choice.MODEL, ()),
    ("speed", Choice.PRICE, ("standard",)),
    ("fallbacks.speed", Choice.PRICE, ("standard",)),
    ("service_tier", Choice.PRICE, ("auto", "default", "flex", "standard_only", "standard", "unspecified")),
    ("inference_geo", Choice.PRICE, ("global",)),
    ("reasoning.mode", Choice.PRICE, ("standard",)),
    ("modalities", Choice.PRICE, ("text",)),
    ("generationConfig.responseModalities", Choice.PRICE, ("TEXT", "text", "MODALITY_UNSPECIFIED")),
    ("mcp_servers", Choice.SERVER, ()),
    ("web_search_options", Choice.TOOL, ()),
    ("multi_agent.enabled", Choice.TOOL, ()),
    # A stored prompt or context brings its own tools.
    ("prompt.id", Choice.TOOL, ()),
    ("cachedContent", Choice.TOOL, ()),
)
#: Tools are also defined in the middle of a conversation.
_TOOL_PLACES = (
    "tools",
    "input.tools",
    "input.tools.add",
    "input.tools.replace",
    "messages.content.tool.definition",
    "messages.content.tool_changes.tool.definition",
)
_TOOL_FIELDS = (
    ("model", Choice.MODEL),
    ("svg.model", Choice.MODEL),
    ("server_url", Choice.SERVER),
    ("connector_id", Choice.SERVER),
    ("tunnel_id", Choice.SERVER),
    ("mcp_server_name", Choice.SERVER),
    ("mcpServers", Choice.SERVER),
    ("retrieval.externalApi", Choice.SERVER),
    ("container.network_policy.allowed_domains", Choice.SERVER),
    ("environment.network_policy.allowed_domains", Choice.SERVER),
)
#: Prefixes of the types of tools that the agent runs, or that only search for those. The provider runs any other.
_AGENTS_TOOLS = (
    *("function", "custom", "namespace", "tool_search", "local_shell", "apply_patch"),
    *("bash_", "text_editor_", "memory_", "computer", "browser_toolset_", "wait_"),
)
#: Gemini's tools have no type: each is a key. These keys, and those below, are spelled as `plain` gives them.
_AGENTS_TOOL_KEYS = ("functiondeclarations", "computeruse")
_PROVIDERS_TOOL_KEYS = (
    *("googlesearch", "googlesearchretrieval", "googlemaps", "urlcontext", "codeexecution", "filesearch"),
    *("retrieval", "enterprisewebsearch", "exaaisearch", "parallelaisearch", "mcpservers"),
)
#: Content holds more content, as a tool's result holds an image.
_CONTENT_KEYS = (
    *("messages", "input", "content", "output", "source", "imageurl", "videourl", "audio", "frames"),
    *("contents", "systeminstruction", "parts", "functionresponse", "filedata"),
)
_URL_KEYS = ("url", "imageurl", "fileurl", "audiourl", "fileuri")
#: The types of blocks that only record an earlier call, or where it found something.
_RECORDS = (["web_search_result"], ["web_fetch_result"], ["tool_use"], ["server_tool_use"])


def plain(key: str) -> str:
    """Normalise a key. Some servers ignore case, and Google's take `fileUri` and `file_uri` alike."""
    return key.casefold().replace("_", "")


def at(value: Any, place: str) -> list[Any]:
    """Return the values that are set at a dotted path, through any lists, however its keys are spelled."""
    found = [value]
    for name in plain(place).split("."):
        members = [v for one in found if isinstance(one, dict) for k, v in one.items() if plain(k) == name]
        found = [item for one in members for item in (one if isinstance(one, list) else [one])]
    return [one for one in found if one is not None and one is not False]


def _runs_at_provider(tool: Any) -> bool:
    if at(tool, "type") == ["video_read"]:
        return at(tool, "execution") != ["client"]
    if at(tool, "type") == ["shell"]:
        return any(kind != "local" for kind in at(tool, "environment.type"))
    return not all(str(kind).startswith(_AGENTS_TOOLS) for kind in at(tool, "type"))


def _providers_keys(tool: Any) -> list[str]:
    """Return the keys that ask for a provider's tool. In Gemini's form, with no type or name, any unknown key does."""
    keys = [key for key, value in tool.items() if value is not None] if isinstance(tool, dict) else []
    if any(plain(key) in ("type", "name", "function") for key in keys):
        return [key for key in keys if plain(key) in _PROVIDERS_TOOL_KEYS]
    return [key for key in keys if plain(key) not in _AGENTS_TOOL_KEYS]


def _of_tools(request: dict[str, Any], model: str) -> Iterator[tuple[str, Choice]]:
    for place in _TOOL_PLACES:
        for tool in at(request, place) + at(request, f"{place}.tools"):
            for field, choice in _TOOL_FIELDS:
                if any(choice is not Choice.MODEL or value != model for value in at(tool, field)):
                    yield f"{place}.{field}", choice
            if _runs_at_provider(tool):
                yield f"{place}.type = {str(at(tool, 'type')[0])[:60]}", Choice.TOOL
            yield from ((f"{place}.{key[:60]}", Choice.TOOL) for key in _providers_keys(tool))


def _fetched_url(request: dict[str, Any]) -> str | None:
    """The key of a URL that the provider would fetch content from."""
    waiting = [request]
    while waiting:
        part = waiting.pop()
        for key, value in part.items():
            if plain(key) in _URL_KEYS and isinstance(value, str) and not value.startswith("data:"):
                return key
            if plain(key) in _CONTENT_KEYS:
                inner = [v for v in (value if isinstance(value, list) else [value]) if isinstance(v, dict)]
                # Only a content block is exempt by its type. On a message or a request, a provider may ignore the type.
                waiting += [v for v in inner if key != "content" or at(v, "type") not in _RECORDS]
    return None


def _made(request: dict[str, Any], model: str, allowed: Collection[Choice]) -> Iterator[tuple[str, Choice]]:
    for place, choice, neutral in _FIELDS:
        if any(value not in neutral for value in at(request, place)):
            yield place, choice
    yield from _of_tools(request, model)
    if Choice.TOOL not in allowed and (key := _fetched_url(request)):
        yield key, Choice.TOOL


def check(request: dict[str, Any], model: str, allowed: Collection[Choice]) -> None:
    """Refuse a request that makes a choice which is not allowed. `model` is the admitted one."""
    for place, choice in _made(request, model, allowed):
        if choice not in allowed:
            # 400 is the one status that no agent tries again.
            raise Problem(
                400,
                "unsupported_parameter",
                f"`{place}` {_EFFECTS[choice]}, which this model route does not allow. "
                f"Leave it out, or ask the operator to set `{choice} = true` on the route.",
            )
