"""What a call cost, read from its reply as that passes by."""

import json
from dataclasses import dataclass
from typing import Any

from pinfold.protocols.acp.pins import Dialect
from pinfold.protocols.gateway.dialects import Call, estimate_tokens
from pinfold.protocols.gateway.sse import EventData
from pinfold.protocols.limits import MB

#: The most of one JSON reply or one event that is read for its usage. More is passed on, and estimated.
MAX_METERED_BYTES = 16 * MB
#: A larger figure is a provider's fault, and would overflow the ledger's sums.
MAX_REPORTED_TOKENS = 10**9

# Anthropic counts cached input apart; OpenAI includes it.
_INPUT = {
    Dialect.OPENAI_CHAT: ("prompt_tokens",),
    Dialect.OPENAI_RESPONSES: ("input_tokens",),
    Dialect.ANTHROPIC_MESSAGES: ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"),
}
_OUTPUT = {
    Dialect.OPENAI_CHAT: "completion_tokens",
    Dialect.OPENAI_RESPONSES: "output_tokens",
    Dialect.ANTHROPIC_MESSAGES: "output_tokens",
}


@dataclass(frozen=True, slots=True)
class Tokens:
    input: int = 0
    output: int = 0
    #: True if the provider did not report both figures.
    estimated: bool = False

    @property
    def total(self) -> int:
        return self.input + self.output


class Meter:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._events: EventData | None = None
        self._document = bytearray()
        self._received = 0
        self._counts: dict[str, int] = {}

    def expect_events(self) -> None:
        self._events = EventData(MAX_METERED_BYTES)

    def feed(self, chunk: bytes) -> None:
        self._received += len(chunk)
        if self._events is not None:
            for data in self._events.feed(chunk):
                self._read(data)
        elif self._received <= MAX_METERED_BYTES:
            self._document += chunk

    def tokens(self) -> Tokens:
        """The cost so far. What the provider has not said is estimated, so that no call is free."""
        call = self._call
        if not call.endpoint.billed:
            return Tokens()
        self._read(bytes(self._document))
        inputs = [self._counts[key] for key in _INPUT[call.endpoint.dialect] if key in self._counts]
        output = self._counts.get(_OUTPUT[call.endpoint.dialect])
        return Tokens(
            input=sum(inputs) if inputs else call.input_estimate,
            output=min(estimate_tokens(self._received), call.output_ceiling) if output is None else output,
            estimated=not inputs or output is None,
        )

    def _read(self, data: bytes) -> None:
        if b'"usage"' not in data:
            return
        try:
            event: Any = json.loads(data)
            usage = (event.get("response") or event.get("message") or event)["usage"]
            counts = {
                key: value
                for key, value in usage.items()
                if type(value) is int and 0 <= value <= MAX_REPORTED_TOKENS
            }
        except (ValueError, RecursionError, AttributeError, KeyError, TypeError):
            return
        if not any(counts.values()):
            return  # Some servers send zeros until the end.
        if event.get("type") == "message_start":
            counts.pop("output_tokens", None)  # A placeholder: nothing has been written yet.
        self._counts |= counts
