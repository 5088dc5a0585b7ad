"""Describes requests as values, and parses replies. It does no I/O, so the sync and async clients both use it."""

import json
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import IO, Any, Generic, TypeVar
from urllib.parse import quote, urlencode

from pydantic import BaseModel, ValidationError

from pinfold.protocols.api.pages import Event
from pinfold.protocols.problems import Problem, ProblemDocument
from pinfold.protocols.sse import EventParser
from pinfold.protocols.tolerance import read_reply

T = TypeVar("T")

#: Far above the daemon's largest event, so that only a wrong server meets it.
MAX_EVENT_BYTES = 1 << 30

#: A request model, or the JSON that it would be.
Body = BaseModel | Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Ask(Generic[T]):
    method: str
    path: str
    #: The reply's model, or `bytes` for a reply that is not JSON.
    reply: type[T]
    body: Body | None = None
    #: A value that is None is left out.
    query: Mapping[str, Any] = field(default_factory=dict)
    upload: bytes | IO[bytes] | None = None

    def target(self) -> str:
        """The path with its query."""
        query = {
            name: str(value).lower() if isinstance(value, bool) else value
            for name, value in self.query.items()
            if value is not None
        }
        return f"{self.path}?{urlencode(query, doseq=True)}".removesuffix("?")

    def content(self) -> bytes | None:
        if self.body is None:
            return None
        return json.dumps(self.body, default=_plain).encode()

    def read(self, content: bytes) -> T:
        if not issubclass(self.reply, BaseModel):
            assert isinstance(content, self.reply)
            return content
        try:
            return read_reply(self.reply, content)
        except ValidationError:
            detail = f"The reply to {self.method} {self.path} is not Pinfold's. Check PINFOLD_URL."
            raise Problem(502, "bad_reply", detail) from None


class Chunks(Ask[bytes]):
    """A request whose reply is returned as an iterator of byte chunks."""


#: A generator that makes several requests in one call. It yields each request, and is sent the reply or thrown the
#: error. Yielding a number pauses for that many seconds.
Exchange = Generator[Ask[Any] | float, Any, T]


def _plain(value: object) -> object:
    if isinstance(value, BaseModel):
        # Send only the fields that were set: a PATCH changes what it names, and a newer daemon keeps its own defaults.
        tag = {"kind": kind} if (kind := getattr(value, "kind", None)) else {}
        given = {name: getattr(value, name) for name in value.model_fields_set}
        fields = type(value).model_fields
        return tag | {fields[name].alias or name: item for name, item in given.items()}
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{type(value).__name__} cannot be sent as JSON")


def path(*steps: str) -> str:
    """Build a path under /v1. Each segment is escaped, so that it stays one segment whatever it holds."""
    return "/v1/" + "/".join(
        quote(s, safe=":@") if s.strip(".") else s.replace(".", "%2E") or "%00" for s in steps
    )


def refusal(status: int, wait: str, content: bytes) -> Problem:
    """Read a reply that is not a success. `wait` is its Retry-After header, or empty."""
    try:
        found = ProblemDocument.model_validate_json(content)
    except ValidationError:
        detail = f"The server answered {status}, and not as Pinfold would. Check PINFOLD_URL."
        return Problem(status, "bad_reply", detail)
    retry_after = float(wait) if wait.isdigit() else None
    return Problem(found.status, found.code, found.detail, errors=list(found.errors), retry_after=retry_after)


class EventReader:
    """Parses the daemon's server-sent events from chunks of bytes, which may be split anywhere."""

    def __init__(self) -> None:
        self._parser = EventParser(MAX_EVENT_BYTES)

    def feed(self, chunk: bytes) -> list[Event]:
        parsed, events = self._parser.feed(chunk), []
        if self._parser.overflowed:
            detail = f"The server sent an event of over {MAX_EVENT_BYTES:,} bytes. Check PINFOLD_URL."
            raise Problem(502, "bad_reply", detail)
        for number, kind, data in parsed:
            if number is not None and kind is not None:
                events.append(Event(id=int(number), type=kind.decode(), data=json.loads(data)))
            elif kind == b"refused":
                found = ProblemDocument.model_validate_json(data)
                raise Problem(found.status, found.code, found.detail)
        return events
