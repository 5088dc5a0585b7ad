"""What a call cost, read from its reply as that passes by."""

import json
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from pinfold.protocols.acp.framing import member
from pinfold.protocols.acp.pins import Dialect
from pinfold.protocols.gateway.dialects import Call, estimate_tokens
from pinfold.protocols.gateway.estimates import ATTACHMENT_BYTES, content_bytes
from pinfold.protocols.gateway.gemini import Progress
from pinfold.protocols.gateway.sse import EventData
from pinfold.protocols.limits import MB

#: The most of one JSON reply or one event that is read for its usage. More is passed on, and estimated.
MAX_METERED_BYTES = 16 * MB
#: A larger figure is a provider's fault, and would overflow the ledger's sums.
MAX_REPORTED_TOKENS = 10**9
#: A model's usual pace. If an unstreamed reply is cancelled, its output can be estimated only from this.
TOKENS_PER_SECOND = 50
#: A stream that has shown no content after this long is taken to be reasoning, which is billed unseen.
REASONING_SECONDS = 10

#: Where in `usage` each dialect puts each figure.
_PLACES: dict[Dialect, dict[str, tuple[str, ...]]] = {
    Dialect.OPENAI_CHAT: {
        "input": ("prompt_tokens",),
        "output": ("completion_tokens",),
        "total": ("total_tokens",),
        "cached": ("prompt_tokens_details", "cached_tokens"),
        "cache_writes": ("prompt_tokens_details", "cache_write_tokens"),
    },
    Dialect.OPENAI_RESPONSES: {
        "input": ("input_tokens",),
        "output": ("output_tokens",),
        "total": ("total_tokens",),
        "cached": ("input_tokens_details", "cached_tokens"),
        "cache_writes": ("input_tokens_details", "cache_write_tokens"),
    },
    Dialect.ANTHROPIC_MESSAGES: {
        "input": ("input_tokens",),
        "output": ("output_tokens",),
        "cached": ("cache_read_input_tokens",),
        "cache_writes": ("cache_creation_input_tokens",),
        "searches": ("server_tool_use", "web_search_requests"),
    },
    Dialect.GEMINI: {
        "input": ("promptTokenCount",),
        "tool_input": ("toolUsePromptTokenCount",),
        "output": ("candidatesTokenCount",),
        "thoughts": ("thoughtsTokenCount",),
        "total": ("totalTokenCount",),
        "cached": ("cachedContentTokenCount",),
    },
}
_TOOL_PLACES: dict[str, tuple[str, ...]] = {
    "input": ("image_gen", "input_tokens"),
    "output": ("image_gen", "output_tokens"),
    "cached": ("image_gen", "cached_tokens"),
    "searches": ("web_search", "num_requests"),
}
#: The iterations that the figures beside them may already include.
_OWN_ITERATIONS = ("message", "fallback_message")


@dataclass(frozen=True, slots=True)
class Weights:
    """How much of a budget each of these uses, where an ordinary token uses 1."""

    cached: float = 1
    cache_write: float = 1
    search: int = 0


@dataclass(frozen=True, slots=True)
class Tokens:
    input: int = 0
    output: int = 0
    #: True if the provider did not report both figures.
    estimated: bool = False
    #: These two are parts of `input`.
    cached: int = 0
    cache_writes: int = 0
    searches: int = 0

    @property
    def total(self) -> int:
        return self.input + self.output

    def charge(self, weights: Weights) -> int:
        # Rounded first, since 0.1 is not exact and the least excess would cost a token.
        cache = math.ceil(round(self.cached * weights.cached + self.cache_writes * weights.cache_write, 6))
        return self.total - self.cached - self.cache_writes + cache + self.searches * weights.search


def _figures(usage: Any, places: dict[str, tuple[str, ...]]) -> dict[str, int]:
    found = {name: member(usage, *place) for name, place in places.items()}
    return {name: n for name, n in found.items() if type(n) is int and 0 <= n <= MAX_REPORTED_TOKENS}


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _contents(reply: Any) -> list[Any]:
    return [member(candidate, "content") for candidate in _items(member(reply, "candidates"))]


def _written(event: Any) -> int:
    """The bytes of content that an event adds. Events that repeat earlier ones add none."""
    if not isinstance(event, dict):
        return 0
    if "audio.delta" in str(event.get("type")):
        return min(content_bytes(event.get("delta")), ATTACHMENT_BYTES)
    deltas = [member(choice, "delta") for choice in _items(event.get("choices"))]
    return content_bytes([event.get("delta"), *deltas, *_contents(event)])


class Meter:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._places = _PLACES[call.endpoint.dialect]
        self._events: EventData | None = None
        self._document = bytearray()
        self._received = 0
        #: How much content has been seen, in bytes and in deltas.
        self._bytes, self._deltas = 0, 0
        self._reported: dict[str, int] = {}
        #: What is billed beside the reported figures: the model's own iterations, other work, and the provider's tools.
        self._own, self._other, self._tools = Counter[str](), Counter[str](), Counter[str]()
        self._progress = Progress()

    def expect_events(self) -> None:
        self._events = EventData(MAX_METERED_BYTES)

    def feed(self, chunk: bytes) -> None:
        self._received += len(chunk)
        if self._events is None:
            if self._received <= MAX_METERED_BYTES:
                self._document += chunk
            return
        for data in self._events.feed(chunk):
            try:
                self._read(event := json.loads(data))
                size = _written(event)
            except (ValueError, RecursionError):
                size = 0 if data == b"[DONE]" else len(data)
            self._bytes, self._deltas = self._bytes + size, self._deltas + bool(size)

    def tokens(self, seconds: float = 0) -> Tokens:
        """Return the call's cost after `seconds`.

        What the provider has not reported is estimated, so no call is free.
        """
        call = self._call
        if not call.endpoint.billed:
            return Tokens()
        estimate = min(self._output_estimate(seconds), call.output_ceiling)
        billed = (Counter(self._reported) | self._own) + self._other
        if call.endpoint.dialect is Dialect.ANTHROPIC_MESSAGES:
            # Anthropic counts cached input apart; OpenAI includes it.
            billed["input"] += billed["cached"] + billed["cache_writes"]
        elif "input" in self._reported:
            # Some servers count reasoning in the total alone.
            billed["output"] = max(billed["output"], billed["total"] - billed["input"])
        billed += self._tools
        if "input" not in self._reported:
            billed["input"] = max(billed["input"], call.input_estimate)
        if "output" not in self._reported:
            billed["output"] = max(billed["output"], estimate)
        cached = min(billed["cached"], billed["input"])
        return Tokens(
            billed["input"],
            billed["output"],
            estimated=not self._reported.keys() >= {"input", "output"},
            cached=cached,
            cache_writes=min(billed["cache_writes"], billed["input"] - cached),
            searches=billed["searches"],
        )

    def _output_estimate(self, seconds: float) -> int:
        """Estimate the output tokens. If the reply came as one document, this also reads its usage."""
        if self._call.streamed and seconds > REASONING_SECONDS and not (self._deltas or self._document):
            return math.ceil(seconds * TOKENS_PER_SECOND)
        if self._events is not None:
            return max(estimate_tokens(self._bytes), self._deltas)
        if not self._received:
            return 0 if self._call.streamed else math.ceil(seconds * TOKENS_PER_SECOND)
        try:
            self._read(document := json.loads(self._document))
            written = [member(document, key) for key in ("choices", "output", "content")]
            return estimate_tokens(content_bytes([*written, *_contents(document)]))
        except (ValueError, RecursionError):
            return estimate_tokens(self._received)

    def _read_gemini(self, event: Any) -> None:
        """Read usage from a Gemini event.

        Any event may hold the figures so far, but only those at the end are complete.
        """
        self._progress.read(event)
        self._tools["searches"] = self._progress.searches
        seen = Counter(_figures(member(event, "usageMetadata"), self._places))
        if not seen["input"]:
            return
        read = seen["input"] + seen["tool_input"]
        written = max(seen["output"] + seen["thoughts"], seen["total"] - read)
        self._reported = {"input": read, "cached": seen["cached"]}
        self._own = Counter(output=written)
        if self._progress.ended:
            self._reported["output"] = written

    def _read(self, event: Any) -> None:
        if self._call.endpoint.dialect is Dialect.GEMINI:
            self._read_gemini(event)
            return
        reply = member(event, "response") or member(event, "message") or event
        if not isinstance(usage := member(reply, "usage"), dict):
            return
        if iterations := _items(usage.get("iterations")):
            self._own, self._other = Counter(), Counter()
            for one in iterations:
                kept = self._own if member(one, "type") in _OWN_ITERATIONS else self._other
                kept.update(_figures(one, self._places))
        self._tools = Counter(_figures(member(reply, "tool_usage"), _TOOL_PLACES))
        for item in _items(member(reply, "output")):
            self._tools.update(_figures(member(item, "svg_usage"), self._places))
        figures = _figures(usage, self._places)
        if not (any(figures.values()) or self._own.total() or self._other.total()):
            return  # Some servers send zeros until the end.
        if member(event, "type") == "message_start":
            figures.pop("output", None)  # A placeholder: nothing has been written yet.
        self._reported |= figures
