"""The model APIs: their paths, how a request is rewritten, and how each spells an error."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from pinfold.protocols.acp.framing import MAX_VALUES, member, too_many_values
from pinfold.protocols.acp.pins import Dialect
from pinfold.protocols.gateway import choices, gemini
from pinfold.protocols.gateway.choices import Choice
from pinfold.protocols.gateway.estimates import content_bytes
from pinfold.protocols.problems import Problem

#: The usual figure for English and code. It sizes reservations, and charges calls that report nothing.
BYTES_PER_TOKEN = 4
#: The least that Anthropic takes as a budget for thinking.
MIN_THINKING_TOKENS = 1024

# Each dialect's own output limits. A provider may ignore another dialect's, so that must not cap what a broken stream
# is charged.
_OUTPUT_LIMITS = {
    Dialect.OPENAI_CHAT: ("max_tokens", "max_completion_tokens"),
    Dialect.OPENAI_RESPONSES: ("max_output_tokens",),
    Dialect.ANTHROPIC_MESSAGES: ("max_tokens",),
}
_PASSED_HEADERS = ("accept", "anthropic-version", "anthropic-beta", "openai-beta")
# Some servers match keys without regard to case, and routers take a list of fallback `models`.
_MODEL_KEYS = ("model", "models")
_ANTHROPIC_ERRORS = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


@dataclass(frozen=True, slots=True)
class Endpoint:
    dialect: Dialect
    #: The path after the API's version.
    path: str
    #: False where the provider only counts tokens.
    billed: bool = True

    def streams(self, request: Mapping[str, Any]) -> bool:
        return self.path == gemini.STREAM if self.dialect is Dialect.GEMINI else bool(request.get("stream"))


ENDPOINTS = {
    (gemini.VERSION if endpoint.dialect is Dialect.GEMINI else "/v1") + endpoint.path: endpoint
    for endpoint in (
        Endpoint(Dialect.OPENAI_CHAT, "/chat/completions"),
        Endpoint(Dialect.OPENAI_RESPONSES, "/responses"),
        Endpoint(Dialect.OPENAI_RESPONSES, "/responses/compact"),
        Endpoint(Dialect.OPENAI_RESPONSES, "/responses/input_tokens", billed=False),
        Endpoint(Dialect.ANTHROPIC_MESSAGES, "/messages"),
        Endpoint(Dialect.ANTHROPIC_MESSAGES, "/messages/count_tokens", billed=False),
        Endpoint(Dialect.GEMINI, gemini.GENERATE),
        Endpoint(Dialect.GEMINI, gemini.STREAM),
        Endpoint(Dialect.GEMINI, gemini.COUNT, billed=False),
    )
}


@dataclass(frozen=True, slots=True)
class Call:
    """A request as it goes to the provider."""

    endpoint: Endpoint
    body: bytes
    input_estimate: int
    output_ceiling: int
    streamed: bool = False

    @property
    def reservation(self) -> int:
        return self.input_estimate + self.output_ceiling


@dataclass(frozen=True, slots=True)
class Terms:
    """What a route allows, and what its provider cannot take."""

    allowed: frozenset[Choice] = frozenset({Choice.TOOL})
    output_cap: int | None = None
    omit_stream_options: bool = False


_USUAL_TERMS = Terms()


def estimate_tokens(size_bytes: int) -> int:
    return -(-size_bytes // BYTES_PER_TOKEN)


def admit_path(method: str, path: str, declared: Collection[Dialect], query: str = "") -> Endpoint:
    """Return the endpoint that a path names, or refuse it. The path is never forwarded, so it needs no normalising."""
    endpoint = ENDPOINTS.get(gemini.template(path))
    if endpoint is None:
        served = ", ".join(name for name, known in ENDPOINTS.items() if known.dialect in declared)
        raise Problem(404, "unknown_path", f"The gateway serves only these paths: {served or 'none'}.")
    if endpoint.dialect not in declared:
        raise Problem(
            403,
            "dialect_not_declared",
            f"This release does not declare {endpoint.dialect}. "
            f"Register one with --model-wire {endpoint.dialect}.",
        )
    if method != "POST":
        raise Problem(405, "method_not_allowed", f"{path} takes only POST.")
    if endpoint.path == gemini.STREAM and gemini.EVENTS not in query.split("&"):
        detail = f"The gateway streams only server-sent events. Add ?{gemini.EVENTS} to the path."
        raise Problem(400, "unsupported_parameter", detail)
    return endpoint


def provider_target(endpoint: Endpoint, model: str, query: str) -> str:
    """What follows a route's `base_url`. Of a query, only what the providers' SDKs add is passed on."""
    if endpoint.dialect is Dialect.GEMINI:
        return gemini.target(endpoint.path, model)
    return endpoint.path + ("?beta=true" if query == "beta=true" else "")


def _positive(value: object) -> int:
    return int(value) if isinstance(value, int | float) and value >= 1 else 0


def _cap_output(request: dict[str, Any], dialect: Dialect, cap: int) -> None:
    for key in _OUTPUT_LIMITS[dialect]:
        if _positive(request.get(key)) > cap or isinstance(
            request.get(key), str
        ):  # Some servers read "9" as 9.
            request[key] = cap
    # Thinking is a part of the output, and the provider refuses a budget that leaves no room for an answer.
    if _positive(member(request, "thinking", "budget_tokens")) >= cap:
        lowered = request["thinking"] | {"budget_tokens": max(cap // 2, MIN_THINKING_TOKENS)}
        request["thinking"] = lowered if cap > MIN_THINKING_TOKENS else {"type": "disabled"}


def _fit(request: dict[str, Any], dialect: Dialect, model: str, terms: Terms) -> None:
    if dialect is Dialect.GEMINI:
        gemini.fit(request, model, terms.output_cap)
        return
    request["model"] = model
    if terms.output_cap:
        _cap_output(request, dialect, terms.output_cap)
    if terms.omit_stream_options:
        request.pop("stream_options", None)
    elif dialect is Dialect.OPENAI_CHAT and request.get("stream"):
        options = request.get("stream_options")
        request["stream_options"] = (options if isinstance(options, dict) else {}) | {"include_usage": True}


def _output_ceiling(request: dict[str, Any], dialect: Dialect, default: int) -> int:
    if dialect is Dialect.GEMINI:
        return gemini.output_ceiling(request, default)
    each = max(_positive(request.get(key)) for key in _OUTPUT_LIMITS[dialect]) or default
    return each * (_positive(request.get("n")) or 1)


def rewrite(
    endpoint: Endpoint, body: bytes, model: str, default_output: int, terms: Terms = _USUAL_TERMS
) -> Call:
    """Rewrite a request for the provider: set the route's model, enforce its terms, and have usage reported."""
    if too_many_values(body):
        raise Problem(413, "request_too_large", f"A request may hold {MAX_VALUES:,} JSON values. Send less.")
    try:
        sent = json.loads(body.decode("utf-8-sig"))
        if not isinstance(sent, dict):
            raise ValueError("not an object")
        request = {key: value for key, value in sent.items() if key.casefold() not in _MODEL_KEYS}
        _fit(request, endpoint.dialect, model, terms)
        # Written afresh, so that the provider cannot read a repeated key differently than we did.
        rewritten = json.dumps(request, separators=(",", ":"), allow_nan=False).encode()
        input_estimate = max(estimate_tokens(content_bytes(request)), 1)
    except (ValueError, OverflowError, RecursionError):
        raise Problem(400, "invalid_json", "The body must be one JSON object, in UTF-8.") from None
    if any(choices.at(request, "background")):
        raise Problem(400, "unsupported_parameter", "A background call reports no usage. Leave it out.")
    for one in (request, *gemini.counted(request)):
        choices.check(one, model, terms.allowed)
    if not endpoint.billed:
        return Call(endpoint, rewritten, 0, 0)
    ceiling = _output_ceiling(request, endpoint.dialect, default_output)
    return Call(endpoint, rewritten, input_estimate, ceiling, endpoint.streams(request))


def provider_headers(dialect: Dialect, received: Mapping[str, str], key: str | None) -> dict[str, str]:
    """Build the provider's headers. Few are passed on, since headers can choose an organisation, project or model."""
    headers = {name: received[name] for name in _PASSED_HEADERS if received.get(name, "\xff").isascii()}
    headers |= {"content-type": "application/json", "accept-encoding": "identity"}
    if key is not None and dialect is Dialect.ANTHROPIC_MESSAGES:
        headers["x-api-key"] = key
    elif key is not None and dialect is Dialect.GEMINI:
        headers["x-goog-api-key"] = key
    elif key is not None:
        headers["authorization"] = f"Bearer {key}"
    return headers


def error_document(path: str, problem: Problem) -> dict[str, Any]:
    """The refusal in the form that an SDK which asked for `path` can read."""
    if gemini.owns(path):
        return gemini.error_document(problem)
    ours = problem.status >= 500
    if path.startswith("/v1/messages"):
        kind = _ANTHROPIC_ERRORS.get(problem.status, "api_error" if ours else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": problem.detail, "code": problem.code}}
    kind = "server_error" if ours else "invalid_request_error"
    if problem.status == 402:
        kind = "insufficient_quota"
    return {"error": {"message": problem.detail, "type": kind, "param": None, "code": problem.code}}
