"""How E2B's SDKs frame messages and read errors. Their RPCs are Connect, with JSON."""

import json
import struct
from collections.abc import AsyncIterable, AsyncIterator
from functools import cache
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter
from pydantic.alias_generators import to_camel
from quart import Response

from pinfold.protocols.limits import MB
from pinfold.protocols.problems import Problem
from pinfold.protocols.text import validate

M = TypeVar("M", bound=BaseModel)
Json = dict[str, Any]

JSON, STREAM = "application/json", "application/connect+json"
#: The limit on one message in a stream of input.
MAX_MESSAGE_BYTES = 2 * MB
_HEAD = struct.Struct(">BI")
_LAST = 2
#: Where the SDKs expect another status than Pinfold's own.
_STATUSES = {"sandbox_ended": 404, "sandbox_not_ready": 503, "sandbox_disk_full": 507}
_RPC_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    409: "failed_precondition",
    413: "invalid_argument",
    429: "resource_exhausted",
    501: "unimplemented",
    502: "unavailable",
    504: "deadline_exceeded",
}


class Message(BaseModel):
    """Something an SDK wrote. An unknown key comes from a newer one, so it is ignored."""

    model_config = ConfigDict(alias_generator=to_camel, frozen=True, allow_inf_nan=False, defer_build=True)


@cache
def _adapter(model: type[BaseModel]) -> TypeAdapter[Any]:
    return TypeAdapter(model)


def checked(model: type[M], **fields: object) -> M:
    """Build one of Pinfold's own requests, validated as its own route would. A field that is None is left out."""
    made: M = validate(_adapter(model), {name: value for name, value in fields.items() if value is not None})
    return made


def unsupported(what: str, advice: str = "See docs/differences/e2b.md.") -> Problem:
    return Problem(501, "not_implemented", f"Pinfold does not have {what}. {advice}")


def reply(document: object, status: int = 200) -> Response:
    return Response(json.dumps(document), status, content_type=JSON)


def status_of(problem: Problem) -> int:
    return _STATUSES.get(problem.code, 400 if problem.status == 422 else problem.status)


def rpc_error(problem: Problem) -> Json:
    code = "already_exists" if problem.code == "file_exists" else _RPC_CODES.get(status_of(problem))
    return {"code": code or "internal", "message": problem.detail}


def frame(document: Json, flags: int = 0) -> bytes:
    data = json.dumps(document).encode()
    return _HEAD.pack(flags, len(data)) + data


def last_frame(problem: Problem | None = None) -> bytes:
    return frame({"error": rpc_error(problem)} if problem else {}, _LAST)


def _malformed() -> Problem:
    return Problem(400, "malformed_request", "The body must be whole Connect messages, not compressed.")


def only_message(body: bytes) -> bytes:
    if body[: _HEAD.size] != _HEAD.pack(0, max(0, len(body) - _HEAD.size)):
        raise _malformed()
    return body[_HEAD.size :]


async def messages(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    held = bytearray()
    async for chunk in chunks:
        held += chunk
        while len(held) >= _HEAD.size:
            if (size := _HEAD.unpack_from(held)[1]) > MAX_MESSAGE_BYTES:
                raise Problem(
                    413, "too_large", f"A message is over {MAX_MESSAGE_BYTES} bytes. Send smaller ones."
                )
            if len(held) < (end := _HEAD.size + size):
                break
            yield only_message(bytes(held[:end]))
            del held[:end]
    if held:
        raise _malformed()
