"""Sends requests. `SyncWire` blocks and `AsyncWire` does not, and the two have the same methods."""

import ssl
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import IO, Any, TypeVar, cast

import httpx

from pinfold.asks import Ask, EventReader, Exchange, refusal
from pinfold.link import Link, Unreachable
from pinfold.protocols.api.pages import Event

T = TypeVar("T")

#: Nothing limits the wait for a reply: `wait`, an import or a backup may rightly take an hour.
TIMEOUT = httpx.Timeout(None, connect=10)
#: An event stream has a heartbeat, so a long silence means that the connection is dead.
STREAM_TIMEOUT = httpx.Timeout(60, connect=10)
#: A broken event stream is resumed for this long, which covers a restart of the daemon.
RESUME_SECONDS = 60
RESUME_PAUSE_SECONDS = 0.25
CLEAN_UP_SECONDS = 30
_UPLOAD_BYTES = 1 << 20


class _Wire:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.headers = {"Authorization": f"Bearer {link.token}"}
        self._base = "http://pinfold" if link.socket_path else link.url.rstrip("/")

    def _transport_options(self) -> dict[str, Any]:
        # Load the CA certificates only for HTTPS, since that takes longer than a run does.
        verify = self._base.startswith("https:") and ssl.create_default_context()
        return {"uds": self.link.socket_path, "verify": verify, "limits": httpx.Limits(max_connections=None)}

    def _request(self, ask: Ask[Any], upload: Any = None, timeout: httpx.Timeout = TIMEOUT) -> httpx.Request:
        media_type = "application/json" if ask.upload is None else "application/octet-stream"
        return httpx.Request(
            ask.method,
            self._base + ask.path,
            params={name: value for name, value in ask.query.items() if value is not None},
            headers=self.headers | {"Content-Type": media_type},
            content=upload or ask.upload or ask.content(),
            extensions={"timeout": timeout.as_dict()},
        )

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (httpx.TransportError, httpx.InvalidURL) as error:
            cause = str(error).rstrip(".") or type(error).__name__
            detail = f"The daemon at {self.link.url} did not answer: {cause}. Check that it is running."
            raise Unreachable(detail) from error


class _Resumption:
    """Where an event stream got to, and whether to try again."""

    def __init__(self, ask: Ask[Event]) -> None:
        self.ask = ask
        self._reader = EventReader()
        self._heard = False
        self._give_up_at = 0.0

    def feed(self, chunk: bytes) -> list[Event]:
        self._heard = True
        if events := self._reader.feed(chunk):
            self.ask = replace(self.ask, query={**self.ask.query, "after": events[-1].id})
        return events

    def worth_retrying(self) -> bool:
        if self._heard:
            self._reader, self._heard, self._give_up_at = (
                EventReader(),
                False,
                time.monotonic() + RESUME_SECONDS,
            )
        return time.monotonic() < self._give_up_at


class SyncWire(_Wire):
    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self.transport = httpx.HTTPTransport(**self._transport_options())

    def chunks(self, ask: Ask[Any], timeout: httpx.Timeout = TIMEOUT) -> Iterator[bytes]:
        # httpx would take a pipe's size, which is 0, for its length.
        file = None if isinstance(ask.upload, bytes) else ask.upload
        upload = file and iter(partial(file.read, _UPLOAD_BYTES), b"")
        with self._reaching():
            response = self.transport.handle_request(self._request(ask, upload, timeout))
            try:
                if not response.is_success:
                    response.read()
                    raise refusal(response)
                yield from response.iter_raw()
            finally:
                response.close()

    def send(self, ask: Ask[T]) -> T:
        return ask.read(b"".join(self.chunks(ask)))

    def _carry_out(self, ask: Ask[Any] | float) -> Any:
        if isinstance(ask, Ask):
            return self.send(ask)
        time.sleep(ask)

    def exchange(self, exchange: Exchange[T]) -> T:
        try:
            ask = next(exchange)
            while True:
                try:
                    reply = self._carry_out(ask)
                except BaseException as error:
                    ask = exchange.throw(error)
                else:
                    ask = exchange.send(reply)
        except StopIteration as end:
            return cast(T, end.value)

    def events(self, ask: Ask[Event]) -> Iterator[Event]:
        place = _Resumption(ask)
        while True:
            try:
                for chunk in self.chunks(place.ask, STREAM_TIMEOUT):
                    yield from place.feed(chunk)
                return
            except Unreachable:
                if not place.worth_retrying():
                    raise
            time.sleep(RESUME_PAUSE_SECONDS)


class AsyncWire(_Wire):
    """Sends requests under trio or asyncio."""

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self.transport = httpx.AsyncHTTPTransport(**self._transport_options())

    async def _open(self, ask: Ask[Any], timeout: httpx.Timeout = TIMEOUT) -> httpx.Response:
        upload = None if ask.upload is None or isinstance(ask.upload, bytes) else _read(ask.upload)
        response = await self.transport.handle_async_request(self._request(ask, upload, timeout))
        if not response.is_success:
            await response.aread()
            raise refusal(response)
        return response

    async def chunks(self, ask: Ask[Any], timeout: httpx.Timeout = TIMEOUT) -> AsyncIterator[bytes]:
        with self._reaching():
            response = await self._open(ask, timeout)
            try:
                async for chunk in response.aiter_raw():
                    yield chunk
            finally:
                await response.aclose()

    async def send(self, ask: Ask[T]) -> T:
        with self._reaching():
            return ask.read(await (await self._open(ask)).aread())

    async def exchange(self, exchange: Exchange[T]) -> T:
        import anyio

        failed = False
        try:
            ask = next(exchange)
            while True:
                try:
                    # After a cancellation, the exchange still gets to clean up.
                    with anyio.fail_after(CLEAN_UP_SECONDS if failed else None, shield=failed):
                        reply = await (self.send(ask) if isinstance(ask, Ask) else anyio.sleep(ask))
                except BaseException as error:
                    failed = failed or not isinstance(error, Exception)
                    ask = exchange.throw(error)
                else:
                    ask = exchange.send(reply)
        except StopIteration as end:
            return cast(T, end.value)

    async def events(self, ask: Ask[Event]) -> AsyncIterator[Event]:
        import anyio

        place = _Resumption(ask)
        while True:
            try:
                async for chunk in self.chunks(place.ask, STREAM_TIMEOUT):
                    for event in place.feed(chunk):
                        yield event
                return
            except Unreachable:
                if not place.worth_retrying():
                    raise
            await anyio.sleep(RESUME_PAUSE_SECONDS)


async def _read(file: IO[bytes]) -> AsyncIterator[bytes]:
    import anyio.to_thread

    while chunk := await anyio.to_thread.run_sync(file.read, _UPLOAD_BYTES):
        yield chunk
