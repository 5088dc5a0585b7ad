"""The model proxy: admit a call, reserve for it, relay it with the route's key, and charge for it."""

import logging
from dataclasses import dataclass
from datetime import UTC, datetime

import httpx
import trio

from pinfold.daemon.config.agents import ModelRoute
from pinfold.daemon.services.gateway.upstreams import FINAL_STATUS, chunks_of, permitted, read_key
from pinfold.daemon.services.gateway.usage import MAX_PARALLEL_CALLS, Caller, UsageRecorder
from pinfold.daemon.services.outbound import failure_reason
from pinfold.isolation.net.http_server import Exchange
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.acp.events import MODEL_ERROR
from pinfold.protocols.acp.pins import SCRIPTED_ROUTE, Dialect
from pinfold.protocols.api.agents import ModelCall
from pinfold.protocols.gateway import dialects, scripted
from pinfold.protocols.gateway.budgets import Account
from pinfold.protocols.gateway.choices import Choice
from pinfold.protocols.gateway.dialects import Call, Endpoint, Terms
from pinfold.protocols.gateway.redaction import Redactor, redact
from pinfold.protocols.gateway.replies import scripted_reply
from pinfold.protocols.gateway.usage import Meter, Tokens, Weights
from pinfold.protocols.ids import new_id
from pinfold.protocols.limits import MB
from pinfold.protocols.model import timestamp
from pinfold.protocols.problems import Problem

#: Anthropic's own limit.
MAX_REQUEST_BYTES = 32 * MB
#: A larger request is rewritten in a thread.
MAX_INLINE_BYTES = 256 * 1024
CONNECT_SECONDS = 10
SCRIPTED_OUTPUT_TOKENS = 1024
#: Nothing reaches a provider, so there is nothing to refuse.
SCRIPTED_TERMS = Terms(frozenset(Choice))

_RETURNED_HEADERS = (
    *(b"content-type", b"request-id", b"x-request-id"),
    *(b"retry-after", b"retry-after-ms", b"x-should-retry"),
)

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _CallCost:
    meter: Meter
    status: int | None = None
    #: True from when the provider may have started work, unless it then says that it refused.
    payable: bool = False


class ModelProxy:
    def __init__(self, usage: UsageRecorder, caller: Caller) -> None:
        self._usage, self._caller = usage, caller
        self._slots = trio.Semaphore(MAX_PARALLEL_CALLS)
        remedy = "Open a new session, or raise the agent's token budget."
        budget = usage.limits().of_session(caller.pins.token_budget)
        spent = caller.pins.earlier_tokens + caller.tokens_spent
        self._account = Account("This session", remedy, budget, spent)

    async def __call__(self, exchange: Exchange) -> None:
        try:
            exchange.require_token(self._caller.token)
            declared = self._caller.pins.model_wires
            endpoint = dialects.admit_path(exchange.method, exchange.path, declared, exchange.query)
            try:
                await self._serve(exchange, endpoint)
            except Problem as problem:
                await self._tell_user(problem.code, problem.detail)
                raise
        except Problem as problem:
            if not exchange.answered:
                final = [("x-should-retry", "false")] if problem.status < 500 else []
                await exchange.reply(problem.status, dialects.error_document(exchange.path, problem), final)

    async def _tell_user(self, code: str, detail: str) -> None:
        """Put a model error in the session's log, since an agent may keep quiet for minutes while it retries."""
        if self._caller.record:
            await self._caller.record(MODEL_ERROR, {"code": code, "detail": detail})

    def _route(self, dialect: Dialect) -> tuple[str, ModelRoute | None]:
        name = self._caller.pins.route
        if name is None:
            detail = "This agent has no model route. Give it one: pinfold agent update NAME --model ROUTE."
            raise Problem(403, "no_model_route", detail)
        if name == SCRIPTED_ROUTE:
            return name, None
        route = permitted(self._usage.routes(), "model route", name, self._caller.tenant)
        if dialect not in route.dialects:
            detail = f"Route {name!r} speaks {' and '.join(route.dialects)}, not {dialect}. Choose another."
            raise Problem(403, "dialect_not_routed", detail)
        return name, route

    async def _serve(self, exchange: Exchange, endpoint: Endpoint) -> None:
        name, route = self._route(endpoint.dialect)
        self._caller.count_call()
        terms = (scripted.MODEL, SCRIPTED_OUTPUT_TOKENS, SCRIPTED_TERMS)
        if route:
            terms = (route.model, route.max_output_tokens, route.terms)
        async with self._slots:
            body = await exchange.body(MAX_REQUEST_BYTES)
            if len(body) <= MAX_INLINE_BYTES:
                call = dialects.rewrite(endpoint, body, *terms)
            else:
                call = await in_thread(dialects.rewrite, endpoint, body, *terms)
            del body
            if tap := self._usage.taps.get(self._caller.session):
                await tap(call.body)
            await self._charged(exchange, call, name, route)
        # End the reply last, so that whoever has the whole reply finds the call in the usage.
        await exchange.end()

    async def _charged(self, exchange: Exchange, call: Call, name: str, route: ModelRoute | None) -> None:
        usage, caller = self._usage, self._caller
        accounts = [self._account, *([await usage.tenant_account(caller.tenant)] if route else [])]
        await usage.reserve(accounts, call.reservation)
        bill = _CallCost(Meter(call))
        entry = ModelCall(
            id=new_id("mcall"),
            session=caller.session,
            route=name,
            **ModelCall.naming(call.endpoint.dialect),
            started_at=timestamp(datetime.now(UTC)),
            status=None,
            input_tokens=call.input_estimate,
            output_tokens=0,
            estimated=True,
        )
        started = trio.current_time()
        try:
            await usage.begin(caller, entry)
            if route is None:
                await _recite(exchange, call, bill, entry.id)
            else:
                await self._relay(exchange, call, bill, name, route)
        finally:
            tokens = bill.meter.tokens(trio.current_time() - started) if bill.payable else Tokens()
            charge = tokens.charge(route.weights if route else Weights())
            usage.settle(accounts, call.reservation, charge)
            cost = {
                "input_tokens": tokens.input,
                "output_tokens": tokens.output,
                "cached_input_tokens": tokens.cached,
                "cache_write_tokens": tokens.cache_writes,
                "web_searches": tokens.searches,
                "charged_tokens": charge,
            }
            ended = {"status": bill.status, "estimated": tokens.estimated}
            await usage.finish(caller, entry.model_copy(update=cost | ended))

    async def _relay(
        self, exchange: Exchange, call: Call, bill: _CallCost, name: str, route: ModelRoute
    ) -> None:
        key = await read_key(name, route)
        url = route.base_url + dialects.provider_target(call.endpoint, route.model, exchange.query)
        headers = dialects.provider_headers(call.endpoint.dialect, exchange.headers, key)
        timeout = httpx.Timeout(route.timeout_seconds, connect=CONNECT_SECONDS)
        bill.payable = True
        try:
            async with self._usage.http.stream(
                "POST", url, headers=headers, content=call.body, timeout=timeout
            ) as reply:
                bill.status, bill.payable = reply.status_code, reply.is_success
                if reply.status_code in (401, 403) or 300 <= reply.status_code < 400:
                    # Such a body tends to quote part of the key, and only the operator can act on it.
                    what = f"answered HTTP {reply.status_code}; the operator must check its key and base_url"
                    raise _fault(name, FINAL_STATUS, what)
                if not reply.is_success:
                    detail = f"The provider of model route {name!r} answered HTTP {reply.status_code}."
                    await self._tell_user("provider_error", detail)
                await _pass_on(exchange, reply, bill.meter, key)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            bill.payable = False
            why = failure_reason(error) or "check its base_url"
            raise _fault(name, 502, f"cannot be reached; {why}") from None
        except httpx.TimeoutException:
            raise _fault(name, 504, f"was silent for {route.timeout_seconds:g} s") from None
        except httpx.HTTPError as error:
            # The error's own text can quote a header.
            raise _fault(name, 502, f"broke off ({type(error).__name__})") from None


def _fault(route: str, status: int, what: str) -> Problem:
    log.warning("the provider of model route %s %s", route, what)
    return Problem(status, "provider_unavailable", f"The provider of model route {route!r} {what}.")


async def _pass_on(exchange: Exchange, reply: httpx.Response, meter: Meter, key: str | None) -> None:
    if reply.headers.get("content-type", "").startswith("text/event-stream"):
        meter.expect_events()
    returned = [(name.lower(), value) for name, value in reply.headers.raw]
    headers = [(name.decode(), redact(value, key)) for name, value in returned if name in _RETURNED_HEADERS]
    await exchange.begin(reply.status_code, headers)
    redactor = Redactor(key)
    async with chunks_of(reply) as chunks:
        async for chunk in chunks:
            meter.feed(chunk)
            await exchange.send(redactor.feed(chunk))
    await exchange.send(redactor.flush())


async def _recite(exchange: Exchange, call: Call, bill: _CallCost, serial: str) -> None:
    content_type, chunks = await in_thread(scripted_reply, call.endpoint, call.body, serial)
    bill.status, bill.payable = 200, True
    if content_type == "text/event-stream":
        bill.meter.expect_events()
    await exchange.begin(200, [("content-type", content_type)])
    for chunk in chunks:
        bill.meter.feed(chunk)
        await exchange.send(chunk)
