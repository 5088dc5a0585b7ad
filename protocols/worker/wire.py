"""The messages that carry `interface.py` between two processes, in MessagePack.

The daemon opens with `Hello`, and the worker answers with a `Reply` of id 0. Each `Call` then names a method of
the interface, and its arguments and result have the types that the method declares. A sandbox or a process
that is a result goes as `true`, since the caller knows its id, and a stream as a number.
"""

import inspect
from dataclasses import dataclass
from types import NoneType
from typing import Any, get_args, get_type_hints

from msgspec import Raw, Struct, msgpack

from pinfold.protocols.limits import MB
from pinfold.protocols.worker.interface import Process, Sandbox, Stream, Worker

#: Raise it with any change to this package, or to how a worker calls its helper programs. A daemon stops a
#: local worker of another version and starts its own, and refuses a remote one.
VERSION = 3
#: Room for the largest request that the API takes, which a command line and its inputs may fill.
MAX_MESSAGE_BYTES = 64 * MB


class Hello(Struct, tag=True, array_like=True):
    """This one message keeps its form in every version."""

    version: int
    #: Higher for each daemon that starts. The worker hangs up on every lower one.
    epoch: int


class Call(Struct, tag=True, array_like=True):
    #: None if no reply is wanted.
    id: int | None
    #: `()` is the worker, `(sandbox,)` a sandbox, `(sandbox, process)` a process, and a number a stream.
    target: tuple[str, ...] | int
    method: str
    arguments: Raw


class Cancel(Struct, tag=True, array_like=True):
    id: int


class Reply(Struct, array_like=True):
    id: int
    value: Raw
    #: A name in `errors.ERRORS`, and the message.
    error: tuple[str, str] | None = None


encode = msgpack.Encoder().encode
decode_request = msgpack.Decoder(Hello | Call | Cancel).decode
A_REPLY = msgpack.Decoder(Reply)
NOTHING = Raw(encode(None))


@dataclass(frozen=True, slots=True)
class Method:
    arguments: msgpack.Decoder[Any]
    result: msgpack.Decoder[Any]
    #: The interface of its result, if that is an object which stays in the worker.
    gives: type | None
    is_async: bool


def _methods(interface: type) -> dict[str, Method]:
    methods = {}
    for name, function in inspect.getmembers(interface, inspect.isfunction):
        if not name.startswith("_"):
            hints = get_type_hints(function)
            result = hints.pop("return")
            gives = next((t for t in (result, *get_args(result)) if t in (Sandbox, Process, Stream)), None)
            if gives:
                result = int if gives is Stream else bool
            methods[name] = Method(
                msgpack.Decoder(tuple[*hints.values()]),  # type: ignore[misc]
                msgpack.Decoder(None if result is NoneType else result),
                gives,
                inspect.iscoroutinefunction(function),
            )
    return methods


#: Every method that a daemon can call.
METHODS: dict[type, dict[str, Method]] = {each: _methods(each) for each in (Worker, Sandbox, Process, Stream)}


def interface_of(target: tuple[str, ...] | int) -> type:
    return Stream if isinstance(target, int) else (Worker, Sandbox, Process)[len(target)]
