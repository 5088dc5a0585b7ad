"""Google's dialect. It names the model and the streaming in the path, and spells each key in two ways."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from pinfold.protocols.acp.framing import member
from pinfold.protocols.gateway.choices import at, plain
from pinfold.protocols.problems import Problem

VERSION = "/v1beta"
GENERATE = "/models/{model}:generateContent"
STREAM = "/models/{model}:streamGenerateContent"
COUNT = "/models/{model}:countTokens"
#: The query that asks for server-sent events. Google's SDKs always send it.
EVENTS = "alt=sse"
#: The least budget for thinking that every model takes.
MIN_THINKING_TOKENS = 512

_CALL = re.compile(r"/v1(?:beta|alpha)?/(?:models|tunedModels)/.+:(\w+)")
_STATUSES = {
    401: "UNAUTHENTICATED",
    402: "FAILED_PRECONDITION",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    405: "UNIMPLEMENTED",
    502: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


def owns(path: str) -> bool:
    return path.startswith(("/v1beta/", "/v1alpha/", "/upload/")) or bool(_CALL.fullmatch(path))


def template(path: str) -> str:
    """A call's path without the version and the model that the agent chose. Any other path is left as it is."""
    call = _CALL.fullmatch(path)
    return f"{VERSION}/models/{{model}}:{call[1]}" if call else path


def _resource(model: str) -> str:
    return model if model.startswith(("models/", "tunedModels/")) else f"models/{model}"


def target(path: str, model: str) -> str:
    return path.replace("models/{model}", quote(_resource(model))) + (f"?{EVENTS}" if path == STREAM else "")


def _objects(value: Any, place: str) -> list[dict[str, Any]]:
    return [one for one in at(value, place) if isinstance(one, dict)]


def counted(request: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the whole requests that are nested in a call to count tokens."""
    return _objects(request, "generateContentRequest")


def _number(value: object) -> int:
    """Read a number, which may be written as text. Return 0 for anything but a positive number."""
    with suppress(ValueError, OverflowError):
        if isinstance(value, int | float | str):
            return max(int(float(value)), 0)
    return 0


def _keys(holder: dict[str, Any], name: str) -> list[str]:
    return [key for key in holder if plain(key) == plain(name)]


def fit(request: dict[str, Any], model: str, cap: int | None) -> None:
    """Name the route's model where the body names one, and lower the output limit to `cap`."""
    for inner in counted(request):
        for key in _keys(inner, "model"):
            del inner[key]
        inner["model"] = _resource(model)
    if not cap:
        return
    for config in _objects(request, "generationConfig"):
        for key in _keys(config, "maxOutputTokens"):
            if _number(config[key]) > cap or isinstance(config[key], str):
                config[key] = min(_number(config[key]) or cap, cap)
        # Thinking is a part of the output, and would leave no room for an answer.
        for thinking in _objects(config, "thinkingConfig"):
            for key in _keys(thinking, "thinkingBudget"):
                if (budget := _number(thinking[key])) >= cap:
                    thinking[key] = min(budget, max(cap // 2, MIN_THINKING_TOKENS))


def output_ceiling(request: dict[str, Any], default: int) -> int:
    def largest(name: str) -> int:
        return max(map(_number, at(request, f"generationConfig.{name}")), default=0)

    return (largest("maxOutputTokens") or default) * (largest("candidateCount") or 1)


def error_document(problem: Problem) -> dict[str, Any]:
    status = _STATUSES.get(problem.status, "INTERNAL" if problem.status >= 500 else "INVALID_ARGUMENT")
    cause = {"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": problem.code, "domain": "pinfold"}
    return {
        "error": {"code": problem.status, "message": problem.detail, "status": status, "details": [cause]}
    }


class Progress:
    """Tracks a reply's searches, and whether it has ended. No single event marks the end of the whole reply."""

    def __init__(self) -> None:
        self._blocked = False
        self._finished: dict[int, bool] = {}
        self._queries: set[tuple[str, str]] = set()

    @property
    def ended(self) -> bool:
        return self._blocked or (bool(self._finished) and all(self._finished.values()))

    @property
    def searches(self) -> int:
        return len(self._queries)

    def read(self, event: Any) -> None:
        self._blocked |= bool(member(event, "promptFeedback", "blockReason"))
        for candidate in _objects(event, "candidates"):
            index = _number(candidate.get("index"))
            self._finished[index] = self._finished.get(index, False) or bool(candidate.get("finishReason"))
            for kind in ("webSearchQueries", "imageSearchQueries"):
                asked = at(candidate, f"groundingMetadata.{kind}")
                self._queries.update((kind, query) for query in asked if query and isinstance(query, str))
