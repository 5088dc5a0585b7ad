"""The route table. A route is a typed function; validation, scopes and the API reference come from it.

    def routes(engine: Engine) -> Routes:
        api = Routes("Things")

        @api.post("/v1/things/<name>/parts")
        async def add_part(call: Call, name: str, body: PartRequest, query: WaitQuery) -> Part:
            \"\"\"The summary in the API reference.\"\"\"

        return api

`body` and `query` are optional. A function returns a model, or a `Response` of its `download` type.
One that may give a `LongList` in place of its model is declared `-> Model | LongList`.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from types import UnionType
from typing import Any, TypedDict, TypeVar, Unpack, get_args, get_type_hints

from pydantic import TypeAdapter

from pinfold.protocols.api.tenants import Scope

Handler = Callable[..., Awaitable[Any]]
H = TypeVar("H", bound=Handler)

#: No token is needed. The function gets no `call`.
PUBLIC: frozenset[Scope] = frozenset()
OPERATOR = frozenset({Scope.OPERATOR})
READ = OPERATOR | {Scope.READ}
WRITE = OPERATOR | {Scope.WRITE}
ANYONE = frozenset(Scope)


class Options(TypedDict, total=False):
    #: The status of a success. By default 201 for POST, and otherwise 200.
    status: int
    #: A token needs one of these. By default READ for GET, and otherwise WRITE.
    scopes: frozenset[Scope]
    #: The media type of a raw body, which the function reads from `call.chunks()`.
    upload: str
    #: The upload goes to a guest as it comes, and so needs no room on the disk.
    passes_through: bool
    #: The media type of a reply that is not JSON.
    download: str
    #: A field of the reply that is shown once. It is null when an idempotency key replays the reply.
    secret: str
    #: Brings a stored reply up to date: `async (call, reply, query) -> reply`. A POST that takes `wait` has
    #: this, and waits only after `call.commit`.
    refresh: Handler


@dataclass(frozen=True)
class Route:
    tag: str
    method: str
    path: str
    handler: Handler
    status: int
    scopes: frozenset[Scope]
    upload: str | None = None
    passes_through: bool = False
    download: str | None = None
    secret: str | None = None
    refresh: Handler | None = None

    @property
    def name(self) -> str:
        return self.handler.__name__

    @cached_property
    def types(self) -> dict[str, Any]:
        """The handler's type hints, by parameter name and `return`."""
        return get_type_hints(self.handler, include_extras=True)

    @cached_property
    def reply(self) -> Any:
        """The model of a JSON reply."""
        returned = self.types["return"]
        return get_args(returned)[0] if isinstance(returned, UnionType) else returned

    @cached_property
    def body(self) -> TypeAdapter[Any] | None:
        return TypeAdapter(self.types["body"]) if "body" in self.types else None


class Routes:
    def __init__(self, tag: str) -> None:
        self.tag = tag
        self.table: list[Route] = []

    def _add(self, method: str, path: str, options: Options) -> Callable[[H], H]:
        defaults: Options = {
            "status": 201 if method == "POST" else 200,
            "scopes": READ if method == "GET" else WRITE,
        }

        def register(handler: H) -> H:
            self.table.append(Route(self.tag, method, path, handler, **(defaults | options)))
            return handler

        return register

    def get(self, path: str, **options: Unpack[Options]) -> Callable[[H], H]:
        return self._add("GET", path, options)

    def post(self, path: str, **options: Unpack[Options]) -> Callable[[H], H]:
        return self._add("POST", path, options)

    def put(self, path: str, **options: Unpack[Options]) -> Callable[[H], H]:
        return self._add("PUT", path, options)

    def patch(self, path: str, **options: Unpack[Options]) -> Callable[[H], H]:
        return self._add("PATCH", path, options)

    def delete(self, path: str, **options: Unpack[Options]) -> Callable[[H], H]:
        return self._add("DELETE", path, options)
