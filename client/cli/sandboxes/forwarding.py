"""Forwards a port on this host's loopback to a port in a sandbox."""

import socket
import socketserver
import threading
import time
from contextlib import suppress

from pinfold.cli import terminal
from pinfold.link import Unreachable
from pinfold.protocols.problems import Problem
from pinfold.resources.inside import Inside
from pinfold.wire import SyncWire

HOST = "127.0.0.1"
#: How long a new connection waits when the sandbox is at its limit of connections.
TURN_SECONDS, _TURN_PAUSE_SECONDS = 30, 0.1
#: The sandbox is called at least this often.
_LOOK_SECONDS = 10
_SEND_BYTES = 256 * 1024


class Forwarder(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128

    def __init__(self, sandboxes: Inside[SyncWire], sandbox_id: str, port: int, local_port: int) -> None:
        self._sandboxes, self._id, self._port = sandboxes, sandbox_id, port
        try:
            super().__init__((HOST, local_port), socketserver.BaseRequestHandler)
        except OSError as error:
            detail = (
                f"Cannot listen on {HOST}:{local_port}: {error.strerror}. Choose another with --local-port."
            )
            raise Problem(400, "cannot_listen", detail) from None

    def run(self, idle_seconds: float) -> None:
        """Serve until the sandbox stops. Regular calls keep it from pausing as idle, which would end its server."""
        threading.Thread(target=self.serve_forever, daemon=True).start()
        while True:
            time.sleep(min(_LOOK_SECONDS, idle_seconds / 3))
            with suppress(Unreachable):
                self._sandboxes.processes(self._id)

    def finish_request(self, request: object, _: object) -> None:
        assert isinstance(request, socket.socket)
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        try:
            connection = self._connect()
            threading.Thread(target=self._send, args=(request, connection), daemon=True).start()
            for data in self._sandboxes.receive(self._id, connection):
                request.sendall(data)
        except Problem as problem:
            terminal.note(f"pinfold: {problem.detail}")
        except OSError:
            pass  # The client hung up.
        with suppress(OSError):  # Wakes the other thread.
            request.shutdown(socket.SHUT_RDWR)

    def _connect(self) -> str:
        deadline = time.monotonic() + TURN_SECONDS
        while True:
            try:
                return self._sandboxes.connect(self._id, self._port).id
            except Problem as problem:
                if not problem.retry_after or time.monotonic() > deadline:
                    raise
            time.sleep(_TURN_PAUSE_SECONDS)

    def _send(self, peer: socket.socket, connection: str) -> None:
        with suppress(Problem, OSError):  # The thread for the other direction reports the error.
            try:
                while data := peer.recv(_SEND_BYTES):
                    self._sandboxes.send(self._id, connection, data)
            finally:
                self._sandboxes.send(self._id, connection, b"", close=True)
