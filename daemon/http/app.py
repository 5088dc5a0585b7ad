"""What happens around every route: token, scope, rate, validation, idempotency, and problem documents."""

import logging
import math
import re
import sys
import time
from collections.abc import Awaitable, Sequence
from contextlib import nullcontext
from functools import partial
from http import HTTPStatus
from itertools import islice
from typing import Any, get_origin

import trio
from pydantic import BaseModel, ValidationError
from quart import Request, Response
from quart_trio import QuartTrio
from werkzeug.exceptions import HTTPException, MethodNotAllowed

from pinfold.daemon.http.call import Call
from pinfold.daemon.http.connection import Connection, body_of
from pinfold.daemon.http.readers import Readers
from pinfold.daemon.http.routes import PUBLIC, Route
from pinfold.daemon.http.storing import Storing
from pinfold.daemon.http.streams import as_problem, problem_document
from pinfold.daemon.services.tenants import Tenants
from pinfold.isolation.sharing.turns import in_thread, turn
from pinfold.protocols.api.pages import WaitQuery
from pinfold.protocols.api.tenants import Token
from pinfold.protocols.exception_groups import first_error
from pinfold.protocols.keyed import ByKey
from pinfold.protocols.limits import MB
from pinfold.protocols.people import Actor, current_actor
from pinfold.protocols.problems import Problem
from pinfold.protocols.sharing import activity, current_tenant
from pinfold.protocols.text import Unreadable, decode_text, field_errors, parse_json, refusal, validate
from pinfold.protocols.worker.errors import SandboxLost, StartError
from pinfold.store import idempotency
from pinfold.store.store import Store

log = logging.getLogger(__name__)

MAX_JSON_BYTES = 16 * MB
#: A larger body is parsed in a thread, and a tenant gets few of them in memory at once.
SMALL_JSON_BYTES = 64 * 1024
LARGE_BODIES_PER_TENANT = 2
#: A value of two bytes takes up to a thousand times that in memory, once it is parsed and found wrong.
MAX_JSON_VALUES = 100_000
#: Matches up to the next comma or opening bracket that is outside a string.
_VALUE = re.compile(r'(?:"(?:[^"\\]++|\\.?)*+"?|[^",\[{]++)*+(?:[,\[{]|\Z)', re.DOTALL)
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


class HttpApp(QuartTrio):
    asgi_http_class = Connection

    def __init__(
        self, routes: Sequence[Route], store: Store, storing: Storing, tenants: Tenants, readers: Readers
    ) -> None:
        super().__init__(
            "pinfold", static_folder=None, template_folder=None, root_path="/", instance_path="/"
        )
        self.config.update(PROVIDE_AUTOMATIC_OPTIONS=False, MAX_CONTENT_LENGTH=None)
        self.url_map.merge_slashes = False
        self._routes = {f"{route.method} {route.path}": route for route in routes}
        for endpoint, route in self._routes.items():
            self.add_url_rule(route.path, endpoint, methods=[route.method])
        self._urls = self.url_map.bind("pinfold")
        self._store = store
        self._storing = storing
        self._tenants = tenants
        self._readers = readers
        self._keys = ByKey[idempotency.Key, trio.Semaphore](partial(trio.Semaphore, 1))
        self._large = ByKey[tuple[str, bool], trio.Semaphore](
            partial(trio.Semaphore, LARGE_BODIES_PER_TENANT)
        )
        self._long_polls: dict[Call, trio.CancelScope] = {}

    def end_waits(self) -> None:
        """Have each `?wait=` answer now. A POST that has yet to make its write is left for a later call."""
        for call, scope in self._long_polls.items():
            if call.route.method == "GET" or call.stored_reply is not None:
                scope.cancel()

    async def handle_request(self, request: Request) -> Response:
        """Handle a request. This replaces Quart's method, whose contexts, sessions and signals no route uses."""
        try:
            endpoint, arguments = self._urls.match(request.path, request.method)
            route = self._routes[endpoint]
            reply = await self._call(route, request, dict(arguments))
        except Exception as error:
            return self._refused(request, first_error(error))
        if not isinstance(reply, Response):
            reply = Response(reply.model_dump_json(), route.status, content_type="application/json")
        given = {name.lower() for name, _ in reply.headers}
        for name, value in _HEADERS.items():
            if name.lower() not in given:
                reply.headers.add(name, value)
        return reply

    # A listener for another product's API overrides these four methods.

    async def authenticate(self, route: Route, request: Request) -> Token:
        return await self._tenants.authenticate(request.headers.get("Authorization"))

    def json_of(self, request: Request, body: bytes) -> bytes:
        return body

    def no_route(self, request: Request) -> Problem:
        return Problem(404, "not_found", "There is no such route. /openapi.json lists them all.")

    def refusal(self, request: Request, problem: Problem) -> Response:
        document = problem_document(problem).model_dump_json()
        return Response(document, problem.status, content_type="application/problem+json")

    def _refused(self, request: Request, error: BaseException) -> Response:
        headers = dict(_HEADERS)
        if isinstance(error, Problem | SandboxLost | StartError):
            problem = as_problem(error)
        elif isinstance(error, MethodNotAllowed):
            headers["Allow"] = ", ".join(sorted(error.valid_methods or ()))
            problem = Problem(405, "method_not_allowed", f"This route takes {headers['Allow']}.")
        elif isinstance(error, HTTPException):
            problem = self.no_route(request)
        else:
            log.error("a request failed in the daemon", exc_info=error)
            problem = Problem(500, "internal_error", "The daemon failed. Its log has the cause.")
        if problem.retry_after is not None:
            headers["Retry-After"] = str(math.ceil(problem.retry_after))
        if problem.status == HTTPStatus.UNAUTHORIZED:
            headers["WWW-Authenticate"] = "Bearer"
        response = self.refusal(request, problem)
        response.headers.update(headers)
        return response

    async def _call(self, route: Route, request: Request, arguments: dict[str, Any]) -> Any:
        if route.scopes == PUBLIC:
            return await route.handler(**arguments)
        token = await self.authenticate(route, request)
        self._tenants.check_rate(token)
        current_tenant.set(token.tenant)
        current_actor.set(Actor(token.id, token.person, token.own_only))
        activity.note(token.tenant, time.monotonic())
        if route.scopes.isdisjoint(token.scopes):
            needed = " or ".join(sorted(route.scopes))
            raise Problem(403, "forbidden", f"This needs a token with the scope {needed}. Ask the operator.")
        call = Call(self._store, route, request, token, self._tenants.check_valid)
        self._readers.admit(call)
        response = await self._readers.respond(call, await self._reply(call, arguments))
        if call.replayed:
            response.headers["Idempotent-Replayed"] = "true"
        return response

    async def _reply(self, call: Call, arguments: dict[str, Any]) -> Any:
        route, request = call.route, call.request
        if route.upload is not None:
            body_of(request).read_ahead()
        elif route.body is None:
            body_of(request).close()
        if "query" in route.types:
            arguments["query"] = _query(route.types["query"], request)
        with call.until_commit:
            if route.body is not None:
                arguments["body"] = await self._body(call)
                # A route without `refresh` may run a program for any length of time, and never commit.
                if route.refresh is None:
                    call.until_commit.close()
            if call.key is None:
                return await self._perform(call, arguments)
            # A retry that overlaps the first request waits until that has committed or failed, and no longer.
            await _hold_until_commit(call, self._keys[call.key])
            if (earlier := await call.read(partial(idempotency.find, key=call.key))) is None:
                return await self._perform(call, arguments)
        arguments.pop("body", None)
        return await self._replay(call, earlier, arguments)

    async def _body(self, call: Call) -> Any:
        data = bytearray()
        async for chunk in call.chunks(MAX_JSON_BYTES, "Upload large files to /v1/blobs, and name them."):
            if len(data) <= SMALL_JSON_BYTES < len(data) + len(chunk):
                await _hold_until_commit(call, self._large[call.party])
            data += chunk
        if len(data) <= SMALL_JSON_BYTES:
            return _parse(call, self.json_of(call.request, bytes(data)))
        return await in_thread(_parse, call, self.json_of(call.request, bytes(data)))

    async def _perform(self, call: Call, arguments: dict[str, Any]) -> Any:
        async with self._storing.around(call):
            performing = call.route.handler(call, **arguments)
            arguments.pop("body", None)  # So that a route can let go of it before a long wait.
            reply = await self._answer(call, arguments, performing)
        if call.stored_reply is None and (call.key or call.audited):
            await self._store.write(lambda db: call.record(db, reply))
        return reply

    async def _answer(self, call: Call, arguments: dict[str, Any], answering: Awaitable[Any]) -> Any:
        """Await the handler's reply. After `end_waits`, reply as if the request had `wait=0`."""
        query, route = arguments.get("query"), call.route
        if not (isinstance(query, WaitQuery) and query.wait):
            return await answering
        with trio.CancelScope() as self._long_polls[call]:
            try:
                return await answering
            finally:
                del self._long_polls[call]
        query = query.model_copy(update={"wait": 0})
        if route.method == "GET":
            return await route.handler(call, **arguments | {"query": query})
        assert route.refresh is not None
        return await route.refresh(call, call.stored_reply, query)

    async def _replay(self, call: Call, earlier: idempotency.Remembered, arguments: dict[str, Any]) -> Any:
        route = call.route
        if route.upload:
            async for _ in call.chunks(sys.maxsize):
                pass  # Only its fingerprint matters.
        if earlier.fingerprint != call.fingerprint.hexdigest():
            detail = "That Idempotency-Key was used for another request. Use a new key for each new request."
            raise Problem(409, "idempotency_key_reused", detail)
        call.replayed = True
        async with turn() if len(earlier.reply) > SMALL_JSON_BYTES else nullcontext():
            reply = route.reply.model_validate_json(earlier.reply)
        if route.refresh is not None:
            call.stored_reply = reply
            reply = await self._answer(call, arguments, route.refresh(call, reply, arguments.get("query")))
        return reply


async def _hold_until_commit(call: Call, place: trio.Semaphore) -> None:
    await place.acquire()
    call.until_commit.callback(place.release)


def _query(model: type[BaseModel], request: Request) -> BaseModel:
    """Validate a request's query. A parameter that is a list may be repeated."""
    given: dict[str, object] = {}
    for name, values in request.args.lists():
        field = model.model_fields.get(name)
        given[name] = values if field and get_origin(field.annotation) is list else values[0]
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise refusal(field_errors(error)) from None


def _parse(call: Call, data: bytes) -> Any:
    assert call.route.body is not None
    try:
        text = decode_text(data or b"{}")
        if len(text) > MAX_JSON_VALUES and next(islice(_VALUE.finditer(text), MAX_JSON_VALUES, None), None):
            detail = (
                f"The body holds more than {MAX_JSON_VALUES} JSON values. Split it, or send data as files."
            )
            raise Problem(413, "too_large", detail)
        document = parse_json(text)
    except Unreadable as error:
        raise Problem(400, "malformed_json", f"The body {error}.") from None
    if call.audited:
        call.document = document
    return validate(call.route.body, document)
