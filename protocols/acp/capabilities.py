"""What a harness can declare in its reply to `initialize`, and what trying each thing can show."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from pinfold.protocols.acp import framing
from pinfold.protocols.acp.framing import Json, member
from pinfold.protocols.acp.grammar import quote
from pinfold.protocols.api.harnesses import Capability

STEER = "_pinfold/steer"
SUBAGENT = "_pinfold/subagent"

#: The path at which each capability is declared in that reply.
DECLARATIONS = {
    "mcp_http": ("agentCapabilities", "mcpCapabilities", "http"),
    "mcp_sse": ("agentCapabilities", "mcpCapabilities", "sse"),
    "prompt_image": ("agentCapabilities", "promptCapabilities", "image"),
    "prompt_audio": ("agentCapabilities", "promptCapabilities", "audio"),
    "prompt_embedded_context": ("agentCapabilities", "promptCapabilities", "embeddedContext"),
    "steering": ("_meta", "pinfold", "steering"),
    "subagents": ("_meta", "pinfold", "subagents"),
    "interrupt": ("_meta", "pinfold", "interrupt"),
    "session_list": ("agentCapabilities", "sessionCapabilities", "list"),
    "session_load": ("agentCapabilities", "loadSession"),
    "session_resume": ("agentCapabilities", "sessionCapabilities", "resume"),
    "session_close": ("agentCapabilities", "sessionCapabilities", "close"),
    "session_delete": ("agentCapabilities", "sessionCapabilities", "delete"),
    "additional_directories": ("agentCapabilities", "sessionCapabilities", "additionalDirectories"),
    "logout": ("agentCapabilities", "auth", "logout"),
}

# One black pixel, and one silent sample.
_PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
_WAV = "UklGRiYAAABXQVZFZm10IBAAAAABAAEAQB8AAIA+AAACABAAZGF0YQIAAAAAAA=="
_NOTE = "The heron keeps ledger 4417."

#: For each capability, a block to put in a prompt, and the text that proves it reached the model.
ATTACHMENTS: dict[str, tuple[Json, str]] = {
    "prompt_image": ({"type": "image", "mimeType": "image/png", "data": _PNG}, _PNG[:16]),
    "prompt_audio": ({"type": "audio", "mimeType": "audio/wav", "data": _WAV}, _WAV[:16]),
    "prompt_embedded_context": (
        {"type": "resource", "resource": {"uri": "file:///workspace/note.txt", "text": _NOTE}},
        _NOTE,
    ),
}


@dataclass(frozen=True, slots=True)
class Trial:
    """The result of trying one capability.

    It is no fault if the capability was not `realized`. It is a fault if it is `broken`: the harness does not serve
    what it declared.
    """

    realized: bool
    detail: str | None = None
    broken: bool = False


def shown(realized: bool, otherwise: str) -> Trial:
    return Trial(realized, None if realized else otherwise)


def declared(initialize: Json) -> list[str]:
    """List the declared capabilities. ACP declares some with `true` and others with an object, which may be empty."""
    values = {name: member(initialize, *path) for name, path in DECLARATIONS.items()}
    return [name for name, value in values.items() if value is True or isinstance(value, dict)]


def of_reply(method: str, reply: Json | None) -> Trial:
    if reply is None:
        return Trial(False, f"{method} was never answered.", broken=True)
    if member(reply, "error", "code") == framing.METHOD_NOT_FOUND:
        return Trial(False, f"{method} is declared, but was answered with 'method not found'.", broken=True)
    return shown("error" not in reply, f"{method} was refused: {quote(reply.get('error'))}")


def of_subagents(messages: Iterable[Json]) -> Trial:
    """Check the subagent messages of one turn: each subagent must start once, and then end once."""
    running: list[object] = []
    ended = 0
    for params in (message.get("params") for message in messages if message.get("method") == SUBAGENT):
        name, status = member(params, "subagentId"), member(params, "status")
        if status == "started" and name not in running:
            running.append(name)
        elif status in ("completed", "failed") and name in running:
            running.remove(name)
            ended += 1
        else:
            return Trial(False, f"This is out of order: {quote(params)}", broken=True)
    if running:
        return Trial(False, f"Subagent {quote(running[0])} outlived its turn.", broken=True)
    return shown(ended > 0, "It started no subagent when asked to.")


def summarise(names: list[str], trials: Mapping[str, Trial]) -> tuple[list[Capability], str | None]:
    """Each capability that was declared or shown, and the first declaration that was broken."""
    untried = Trial(False, "It was not exercised.")
    shown_only = [name for name, trial in trials.items() if trial.realized and name not in names]
    results = {name: trials.get(name, untried) for name in (*names, *shown_only)}
    broken = (f"{name}: {trial.detail}" for name, trial in results.items() if trial.broken)
    return [
        Capability(name=name, declared=name in names, realized=trial.realized, detail=trial.detail)
        for name, trial in results.items()
    ], next(broken, None)
