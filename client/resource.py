"""A group of routes as methods. Each is written once, as the request that it makes, and works in both clients.

class Things(Resource[W]):
    @endpoint
    def get(self, name: str) -> Ask[Thing]:
        return Ask("GET", path("things", name), Thing)
"""

import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from functools import cache, wraps
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, get_args, overload

from pinfold.asks import Ask, Chunks, Exchange
from pinfold.protocols.api.pages import Event
from pinfold.wire import AsyncWire, SyncWire

P = ParamSpec("P")
T = TypeVar("T")
W = TypeVar("W", SyncWire, AsyncWire)
Blocking = TypeVar("Blocking")
Awaited = TypeVar("Awaited")


class Resource(Generic[W]):
    def __init__(self, wire: W) -> None:
        self._wire: W = wire


@cache
def _method(describe: Callable[..., object], how: str, is_async: bool) -> Callable[..., Any]:
    @wraps(describe)
    def method(this: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(this._wire, how)(describe(this, *args, **kwargs))

    # `help` and a shell's hints must name what the caller gets, and not the request.
    written = inspect.signature(describe)
    reply = next(reversed(get_args(written.return_annotation)), bytes)
    whole: Any = Coroutine[Any, Any, reply] if is_async else reply  # type: ignore[valid-type]
    pieces: Any = AsyncIterator if is_async else Iterator
    gives = whole if how in ("send", "exchange") else pieces[reply]
    method.__annotations__ = describe.__annotations__ | {"return": gives}
    vars(method)["__signature__"] = written.replace(return_annotation=gives)
    return method


class _Method(Generic[P, Blocking, Awaited]):
    def __init__(self, describe: Callable[Concatenate[Any, P], object], how: str) -> None:
        self._describe = describe
        self._how = how

    if TYPE_CHECKING:

        @overload
        def __get__(self, resource: Resource[SyncWire], owner: type) -> Callable[P, Blocking]: ...
        @overload
        def __get__(self, resource: Resource[AsyncWire], owner: type) -> Callable[P, Awaited]: ...
        def __get__(self, resource: Any, owner: type) -> Any: ...

    else:

        def __get__(self, resource: Any, owner: type) -> Any:
            is_async = resource is not None and isinstance(resource._wire, AsyncWire)
            return _method(self._describe, self._how, is_async).__get__(resource, owner)


def endpoint(describe: Callable[Concatenate[Any, P], Ask[T]]) -> _Method[P, T, Coroutine[Any, Any, T]]:
    """Make a client method that returns the whole reply."""
    return _Method(describe, "send")


def exchange(describe: Callable[Concatenate[Any, P], Exchange[T]]) -> _Method[P, T, Coroutine[Any, Any, T]]:
    """Make a client method that sends several requests, and returns what the generator returns."""
    return _Method(describe, "exchange")


def stream(
    describe: Callable[Concatenate[Any, P], Ask[Event]],
) -> _Method[P, Iterator[Event], AsyncIterator[Event]]:
    """Make a client method that yields events until the last, and reconnects if the connection breaks."""
    return _Method(describe, "events")


def download(
    describe: Callable[Concatenate[Any, P], Chunks],
) -> _Method[P, Iterator[bytes], AsyncIterator[bytes]]:
    """Make a client method that yields the reply in chunks."""
    return _Method(describe, "chunks")
