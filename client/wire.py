"""Sends requests. `SyncWire` blocks and `AsyncWire` does not, and the two have the same methods."""

import ssl
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import IO, TYPE_CHECKING, Any, TypeVar, cast
from urllib.parse import urlsplit

import urllib3

from pinfold.asks import Ask, EventReader, Exchange, refusal
from pinfold.connections import CONNECT_SECONDS, open_pool
from pinfold.link import Link, Unreachable
from pinfold.protocols.api.pages import Event

if TYPE_CHECKING:
    import httpx

T = TypeVar("T")

#: An event stream has a heartbeat, so a long silence means that the connection is dead. Nothing limits the wait for any
#: other reply: `wait`, an import or a backup may rightly take an hour.
STREAM_SILENCE_SECONDS = 60
#: A broken event stream is resumed for this long, which covers a restart of the daemon.
RESUME_SECONDS = 60
RESUME_PAUSE_SECONDS = 0.25
CLEAN_UP_SECONDS = 30
_UPLOAD_BYTES = 1 << 20
_READ_BYTES = 1 << 16


class _Wire:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.headers = {"Authorization": f"Bearer {link.token}"}
        self._base = "http://pinfold" if link.socket_path else link.url.rstrip("/")
        # Load the CA certificates only for HTTPS, since that takes longer than a run does.
        self._tls = ssl.create_default_context() if self._base.startswith("https:") else None

    def _headers(self, ask: Ask[Any]) -> dict[str, str]:
        media_type = "application/json" if ask.upload is None else "application/octet-stream"
        return self.headers | {"Content-Type": media_type}

    @contextmanager
    def _unreachable_on(self, *errors: type[Exception]) -> Iterator[None]:
        try:
            yield
        except errors as error:
            # The libraries' own errors wrap the one that says what happened.
            wrapped = (each for each in (*error.args, error.__cause__) if isinstance(each, Exception))
            cause = str(next(wrapped, error)).rstrip(".") or type(error).__name__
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


class _Unreadable(Exception):
    """Carries a file's error through urllib3, which would take it for the connection's."""


def _pieces(file: IO[bytes]) -> Iterator[bytes]:
    try:
        yield from iter(partial(file.read, _UPLOAD_BYTES), b"")
    except (OSError, ValueError) as error:
        raise _Unreadable(error) from None


class SyncWire(_Wire):
    def __init__(self, link: Link) -> None:
        super().__init__(link)
        #: Gives the pool, which is made at the first request. A copy of this wire shares it.
        self._pool = cache(partial(open_pool, self._base, link.socket_path, self._tls))

    def close(self) -> None:
        """Close the connections. A later request opens a new one."""
        if self._pool.cache_info().currsize:
            pool = self._pool()
            self._pool.cache_clear()
            pool.close()

    def chunks(self, ask: Ask[Any], silence_seconds: float | None = None) -> Iterator[bytes]:
        upload = ask.upload if isinstance(ask.upload, bytes | None) else _pieces(ask.upload)
        body = upload or ask.content()
        try:
            # A header that cannot be sent is a ValueError.
            with self._unreachable_on(urllib3.exceptions.HTTPError, ValueError):
                response = self._pool().urlopen(
                    ask.method,
                    urlsplit(self._base).path + ask.target(),
                    body,
                    self._headers(ask),
                    redirect=False,
                    timeout=urllib3.Timeout(connect=None, read=silence_seconds),
                    preload_content=False,
                    decode_content=False,
                )
                with response:
                    if not 200 <= response.status < 300:
                        raise refusal(
                            response.status, response.headers.get("Retry-After", ""), response.read()
                        )
                    yield from iter(partial(response.read1, _READ_BYTES), b"")
        except _Unreadable as unreadable:
            raise unreadable.args[0] from None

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
                for chunk in self.chunks(place.ask, STREAM_SILENCE_SECONDS):
                    yield from place.feed(chunk)
                return
            except Unreachable:
                if not place.worth_retrying():
                    raise
            time.sleep(RESUME_PAUSE_SECONDS)


class AsyncWire(_Wire):
    """Sends requests under trio or asyncio."""

    def __init__(self, link: Link) -> None:
        import httpx

        super().__init__(link)
        self._transport = httpx.AsyncHTTPTransport(
            uds=link.socket_path, verify=self._tls or False, limits=httpx.Limits(max_connections=None)
        )

    async def aclose(self) -> None:
        await self._transport.aclose()

    def _reaching(self) -> AbstractContextManager[None]:
        import httpx

        return self._unreachable_on(httpx.TransportError, httpx.InvalidURL)

    async def _open(self, ask: Ask[Any], silence_seconds: float | None = None) -> "httpx.Response":
        import httpx

        upload = ask.upload if isinstance(ask.upload, bytes | None) else _read(ask.upload)
        request = httpx.Request(
            ask.method,
            self._base + ask.target(),
            headers=self._headers(ask),
            content=upload or ask.content(),
            extensions={"timeout": httpx.Timeout(silence_seconds, connect=CONNECT_SECONDS).as_dict()},
        )
        response = await self._transport.handle_async_request(request)
        if not response.is_success:
            raise refusal(
                response.status_code, response.headers.get("Retry-After", ""), await response.aread()
            )
        return response

    async def chunks(self, ask: Ask[Any], silence_seconds: float | None = None) -> AsyncIterator[bytes]:
        with self._reaching():
            response = await self._open(ask, silence_seconds)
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
                async for chunk in self.chunks(place.ask, STREAM_SILENCE_SECONDS):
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
