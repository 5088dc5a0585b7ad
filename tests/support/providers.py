"""A model provider on loopback, which keeps the requests that it got."""

import contextlib
import itertools
import json
import threading
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from pinfold.protocols.acp.pins import Dialect
from pinfold.protocols.gateway.dialects import admit_path
from pinfold.protocols.gateway.replies import scripted_reply

JSON = {"content-type": "application/json"}
SSE = {"content-type": "text/event-stream"}


@dataclass
class Received:
    method: str
    target: str
    headers: Message
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        request = Received(self.command, self.path, self.headers, body)
        self.server.upstream.requests.append(request)
        status, headers, chunks = self.server.upstream.answer(request)
        self.send_response(status)
        for name, value in {**headers, "transfer-encoding": "chunked"}.items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in chunks:
            if chunk is None:
                self.close_connection = True
                return
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class Upstream:
    """Replace `answer` to change it. It gives (status, headers, chunks); a chunk of None breaks off."""

    #: Set it to an SSL context, before entering, to serve HTTPS.
    tls = None

    def __enter__(self):
        self.requests = []
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.upstream = self
        if self.tls:
            self._server.socket = self.tls.wrap_socket(self._server.socket, server_side=True)
        self.origin = f"{'https' if self.tls else 'http'}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class Provider(Upstream):
    """Answers as the scripted model does, in every dialect."""

    _serials = itertools.count()

    @property
    def base_url(self):
        return f"{self.origin}/v1"

    def answer(self, request):
        path, _, query = request.target.partition("?")
        endpoint = admit_path(request.method, path, tuple(Dialect), query)
        content_type, chunks = scripted_reply(endpoint, request.body, str(next(self._serials)))
        return 200, {"content-type": content_type}, chunks
