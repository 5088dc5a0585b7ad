"""A connection to NATS for trio. nats-py needs asyncio, so one thread runs a loop for all of a process's connections.

Delivery is at most once. What is published while there is no connection is dropped, and so is what would pass
`MAX_QUEUED_BYTES` on its way in or out.
"""

import asyncio
import itertools
import logging
import math
import random
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import Any

import nats.errors
import trio
from nats.aio.client import Client
from nats.aio.msg import Msg

from pinfold.isolation.net.nats_login import connect_options
from pinfold.protocols.fleet.join import JoinToken

MAX_QUEUED_BYTES = 16 * 1024 * 1024
#: What a queued message is charged beside its bytes.
MESSAGE_COST = 512
CONNECT_SECONDS = 3
#: The pause after every server has been tried doubles from the first to the second.
RETRY_SECONDS, MAX_RETRY_SECONDS = 0.1, 1.0
#: A server that neither answers a ping nor delivers anything for `PONG_SECONDS` is left for another.
PING_SECONDS, PONG_SECONDS = 1, 3
CLOSE_SECONDS = 1
#: The words with which a server reports a revoked account. Such an account is also allowed no connections.
_REVOKED = ("revoked", "maximum account active connections")

# It would log a traceback for each message that it cannot parse. The missed ping that follows is reported.
logging.getLogger("nats").setLevel(logging.CRITICAL)


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="nats", daemon=True).start()
    return loop


class _Allowance:
    """Limits the bytes on their way from one thread to another. Each count has one writer, so there is no lock."""

    def __init__(self) -> None:
        self._taken = self._returned = 0

    def take(self, data: bytes) -> bool:
        if fits := self._taken - self._returned < MAX_QUEUED_BYTES:
            self._taken += len(data) + MESSAGE_COST
        return fits

    def give_back(self, data: bytes) -> None:
        self._returned += len(data) + MESSAGE_COST


class Bus:
    def __init__(self, token: JoinToken, subject: str) -> None:
        self._login, self._servers, self._subject = connect_options(token), token.servers, subject
        self._trio = trio.lowlevel.current_trio_token()
        self._arrivals, self._inbox = trio.open_memory_channel[bytes](math.inf)
        self._outbox: asyncio.Queue[tuple[str, bytes]] = asyncio.Queue()
        self._incoming, self._outgoing = _Allowance(), _Allowance()
        self._client: Client | None = None
        self._changed = trio.Event()
        # This flag backs up the cancellation, which nats-py swallows if it comes during a flush.
        self._wanted = True
        self._closing: set[asyncio.Task[None]] = set()
        #: Why the last connection failed or ended. None while there is one.
        self.last_error: str | None = None
        #: Set once a server has said that the account is revoked.
        self.revoked = trio.Event()

    # On trio's thread

    @property
    def connected(self) -> bool:
        return self._client is not None

    async def wait_connected(self) -> None:
        while not self.connected:
            await self._changed.wait()

    def publish(self, subject: str, data: bytes) -> None:
        if self.connected and self._outgoing.take(data):
            _loop().call_soon_threadsafe(self._outbox.put_nowait, (subject, data))

    async def receive(self) -> bytes:
        """The next message of the subject that it was opened with."""
        data = await self._inbox.receive()
        self._incoming.give_back(data)
        return data

    def _note(self, client: Client | None, error: str | None) -> None:
        self._client, self.last_error = client, error
        if error and any(words in error.lower() for words in _REVOKED):
            self.revoked.set()
        self._changed.set()
        self._changed = trio.Event()

    # On asyncio's thread

    def _to_trio(self, function: Callable[..., object], *arguments: object) -> None:
        with suppress(trio.RunFinishedError):
            self._trio.run_sync_soon(function, *arguments)

    async def _keep_connected(self) -> None:
        """Connect, and reconnect. nats-py's own way gives up on a refusal, and waits for a cut connection to close."""
        servers, pause = random.sample(self._servers, len(self._servers)), RETRY_SECONDS
        for server in itertools.takewhile(lambda _: self._wanted, itertools.cycle(servers)):
            client, errors = Client(), asyncio.Queue[Exception]()
            try:
                await self._connect(client, server, errors)
                pause = RETRY_SECONDS
                self._to_trio(self._note, client, None)
                await self._carry(client, errors)
            except Exception as error:
                cause = error if errors.empty() else errors.get_nowait()
                self._to_trio(self._note, None, f"{server}: {_describe(cause)}")
            finally:
                self._closing.add(closing := asyncio.create_task(_close(client)))
                closing.add_done_callback(self._closing.discard)
            if server == servers[-1]:
                await asyncio.sleep(pause)
                pause = min(2 * pause, MAX_RETRY_SECONDS)

    async def _connect(self, client: Client, server: str, errors: asyncio.Queue[Exception]) -> None:
        async def failed(error: Exception) -> None:
            if errors.empty() and not isinstance(error, nats.errors.SlowConsumerError):
                # A server that hangs up may have said why.
                errors.put_nowait((client.is_connected and client.last_error) or error)

        async def closed() -> None:
            await failed(client.last_error or nats.errors.ConnectionClosedError())

        login: dict[str, Any] = self._login | {"servers": f"tls://{server}"}
        async with asyncio.timeout(CONNECT_SECONDS):
            await client.connect(
                **login,
                error_cb=failed,
                closed_cb=closed,
                connect_timeout=CONNECT_SECONDS,
                allow_reconnect=False,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
            )
        await client.subscribe(
            self._subject,
            cb=self._arrived,
            pending_bytes_limit=MAX_QUEUED_BYTES,
            pending_msgs_limit=MAX_QUEUED_BYTES // MESSAGE_COST,
        )
        while not errors.empty():
            errors.get_nowait()

    async def _arrived(self, message: Msg) -> None:
        if self._incoming.take(message.data):
            self._to_trio(self._arrivals.send_nowait, message.data)

    async def _carry(self, client: Client, errors: asyncio.Queue[Exception]) -> None:
        """Carry messages until the connection ends, and raise what ended it."""

        async def send() -> None:
            while not ended:
                subject, data = await self._outbox.get()
                self._outgoing.give_back(data)
                await client.publish(subject, data)

        async def ping() -> None:
            while self._wanted and not ended:
                await asyncio.sleep(PING_SECONDS)
                delivered = client.stats["in_msgs"]
                try:
                    await client.flush(PONG_SECONDS)
                except nats.errors.FlushTimeoutError:
                    if client.stats["in_msgs"] == delivered:
                        raise TimeoutError from None

        async def watch() -> None:
            raise await errors.get()

        ended, tasks = False, [asyncio.create_task(each()) for each in (watch, send, ping)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            causes = [task.exception() for task in tasks if task in done and not task.cancelled()]
            raise next(filter(None, causes), nats.errors.ConnectionClosedError())
        finally:
            ended = True
            for task in tasks:
                task.cancel()


async def _close(client: Client) -> None:
    with suppress(Exception):
        await asyncio.wait_for(client.close(), CLOSE_SECONDS)


def _describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "it does not answer"
    return str(error).removeprefix("nats: ").strip("'") or type(error).__name__


@asynccontextmanager
async def open_nats(token: JoinToken, subject: str) -> AsyncIterator[Bus]:
    """Open a bus that connects and reconnects in the background. `Bus.receive` returns the messages of `subject`."""
    bus = Bus(token, subject)
    connecting = asyncio.run_coroutine_threadsafe(bus._keep_connected(), _loop())
    try:
        yield bus
    finally:
        bus._wanted = False
        connecting.cancel()
