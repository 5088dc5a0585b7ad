"""Problem documents for the requests that never reach the app. This reaches into Hypercorn, as `server.py` does."""

from urllib.parse import unquote, urlsplit

import h11
from hypercorn.events import Closed
from hypercorn.protocol.h11 import H11Protocol

from pinfold.daemon.http.streams import problem_document
from pinfold.protocols.problems import Problem

_UNREADABLE = {
    431: ("headers_too_large", "The request's line and headers are over 16 KB. Send less in them."),
    501: ("not_implemented", "The only Transfer-Encoding that the daemon reads is chunked."),
}
_MALFORMED = ("malformed_request", "The request is not valid HTTP/1.1. Check the client, and http or https.")


class Http1(H11Protocol):
    async def _create_stream(self, request: h11.Request) -> None:
        if dict(request.headers).get(b"upgrade", b"").strip().lower() == b"websocket":
            detail = (
                "No route takes a WebSocket. Leave out the Upgrade header; streams are server-sent events."
            )
            return await self._refuse(Problem(400, "upgrade_not_supported", detail), request)
        try:
            path = unquote(request.target.partition(b"?")[0].decode())
            is_readable = path.startswith("/") or urlsplit(path).path.startswith("/")
        except ValueError:
            is_readable = False
        if not is_readable:
            return await self._refuse(
                Problem(400, "malformed_request", "The path must begin with /."), request
            )
        await super()._create_stream(request)

    async def _send_error_response(self, status_code: int) -> None:
        await self._refuse(Problem(status_code, *_UNREADABLE.get(status_code, _MALFORMED)))

    async def _refuse(self, problem: Problem, request: h11.Request | None = None) -> None:
        body = problem_document(problem).model_dump_json().encode()
        headers = {
            "content-type": "application/problem+json",
            "content-length": str(len(body)),
            "connection": "close",
        }
        await self._send_h11_event(h11.Response(status_code=problem.status, headers=list(headers.items())))
        if request is None or request.method != b"HEAD":
            await self._send_h11_event(h11.Data(data=body))
        await self._send_h11_event(h11.EndOfMessage())
        if request is not None:  # Otherwise Hypercorn closes it.
            await self.send(Closed())
