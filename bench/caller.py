"""One HTTP connection, kept open. It does as little as it can, since it shares the cores with the daemon."""

import json
import re
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from tests.support.daemon import Daemon, eventually
from tests.support.images import Packed

#: Before each timed call, so that it meets a machine that has finished with the last.
PAUSE_SECONDS = 0.06
WAIT = "/v1/runs?wait=600"
_LENGTH = re.compile(rb"content-length: (\d+)", re.I)


class Caller:
    def __init__(self, daemon: Daemon, token: str | None = None) -> None:
        host, _, port = daemon.url.removeprefix("http://").partition(":")
        self.socket = socket.create_connection((host, int(port)))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._headers = f"Host: pinfold\r\nAuthorization: Bearer {token or daemon.token}\r\n"
        #: When the last call began, by the wall clock, and what it gave.
        self.began = 0.0
        self.reply: Any = None

    def send(self, path: str, body: object = None) -> None:
        content = b"" if body is None else json.dumps(body).encode()
        method = "POST" if content else "GET"
        head = f"{method} {path} HTTP/1.1\r\n{self._headers}Content-Length: {len(content)}\r\n\r\n"
        self.began = time.time()
        self.socket.sendall(head.encode() + content)

    def call(self, path: str, body: object = None) -> float:
        """The seconds that it took. A run that was waited for must have succeeded."""
        self.send(path, body)
        received = b""
        while True:
            chunk = self.socket.recv(1 << 16)
            assert chunk, "the daemon closed the connection"
            head, ended, content = (received := received + chunk).partition(b"\r\n\r\n")
            if ended and (length := _LENGTH.search(head)) and len(content) == int(length[1]):
                break
        taken = time.time() - self.began
        self.reply = json.loads(content)
        assert head.startswith(b"HTTP/1.1 2"), self.reply
        assert path != WAIT or self.reply["outcome"]["exit_code"] == 0, self.reply
        return taken


@contextmanager
def serving(image: Packed, config: str = "", **options: Any) -> Iterator[tuple[Daemon, dict[str, Any]]]:
    """A warm daemon, and the request that runs `true` in the image."""
    with Daemon(config, tcp=True, **options) as daemon:
        reference = daemon.start().client().images.upload(image.archive()).image
        request = {"kind": "command", "image": reference, "command": ["true"]}
        Caller(daemon).call(WAIT, request)
        yield daemon, request


def await_removals(daemon: Daemon) -> None:
    """Sandboxes are removed after the reply. The peers pay for that on the clock, so Pinfold must too."""
    with daemon.client() as client:
        eventually(lambda: b'pinfold_sandboxes{state="changing"} 0.0' in client.host.metrics())


def per_second(daemon: Daemon, request: object, at_once: int, seconds: float) -> float:
    def work(caller: Caller) -> int:
        count = 0
        while time.perf_counter() < began + seconds:
            caller.call(WAIT, request)
            count += 1
        return count

    callers, began = [Caller(daemon) for _ in range(at_once)], time.perf_counter()
    with ThreadPoolExecutor(at_once) as pool:
        count = sum(pool.map(work, callers))
    await_removals(daemon)
    return count / (time.perf_counter() - began)
