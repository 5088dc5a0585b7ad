"""A server in front of a real registry, for the faults and habits of hosted ones."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


class FaultyRegistry:
    """`answer(request)` gives `(status, headers, body)`, or None to pass the request to the registry."""

    def __init__(self, registry):
        self._upstream = httpx.Client(base_url=f"http://{registry.address}", trust_env=False)
        self._registry = registry
        self.reset()
        front = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                front.seen.append(self)
                status, headers, body = front.answer(self) or front.forward(self)
                with contextlib.suppress(ConnectionError):
                    self.send_response(status)
                    for name, value in ({"content-length": len(body)} | headers).items():
                        self.send_header(name, str(value))
                    self.end_headers()
                    self.wfile.write(b"" if self.command == "HEAD" else body)

            def do_HEAD(self):
                self.do_GET()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self._server.server_port}"

    def reset(self):
        self.seen = []
        self.answer = lambda _: None

    def forward(self, request):
        headers = {name: request.headers[name] for name in ("accept", "range") if name in request.headers}
        reply = self._upstream.get(request.path, headers=headers)
        return reply.status_code, {"content-type": reply.headers.get("content-type", "")}, reply.content

    def push(self, image, repository="test/image"):
        """Gives the pinned reference, at this address."""
        return self._registry.push(image, repository).replace(self._registry.address, self.address)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        self._upstream.close()
