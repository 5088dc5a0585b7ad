"""The daemon's HTTP app, with E2B's headers for the token and E2B's shapes for errors."""

from collections.abc import Sequence

import trio
from quart import Request, Response

from pinfold.daemon.areas.e2b import wire
from pinfold.daemon.areas.e2b.inside import SANDBOX_HEADER
from pinfold.daemon.areas.e2b.keys import AccessKeys
from pinfold.daemon.http.app import HttpApp
from pinfold.daemon.http.connection import LINGER_SECONDS, body_of
from pinfold.daemon.http.readers import Readers
from pinfold.daemon.http.routes import Route
from pinfold.daemon.http.storing import Storing
from pinfold.daemon.services.tenants import Tenants
from pinfold.protocols.api.tenants import Token
from pinfold.protocols.problems import Problem
from pinfold.store.store import Store

#: The E2B features that Pinfold lacks, keyed by a word in the request's path.
_LACKING = {
    "templates": ("template builds", "Pull or import an image, and give its name as the template."),
    "volumes": ("volumes", "Pause the sandbox to keep its files."),
    "snapshots": ("memory snapshots", "`pinfold sandbox snapshot` makes a template of the files."),
    "fork": ("memory snapshots", "`pinfold sandbox snapshot` makes a template of the files."),
}


class E2bApp(HttpApp):
    def __init__(
        self,
        routes: Sequence[Route],
        store: Store,
        storing: Storing,
        tenants: Tenants,
        readers: Readers,
        keys: AccessKeys,
    ) -> None:
        super().__init__(routes, store, storing, tenants, readers)
        self._access = keys

    async def handle_request(self, request: Request) -> Response:
        response = await super().handle_request(request)
        # The Python SDK may break its connection, and lose a refusal, if that comes while it is still sending.
        with trio.move_on_after(LINGER_SECONDS):
            async for _ in body_of(request):
                pass
        return response

    async def authenticate(self, route: Route, request: Request) -> Token:
        headers = request.headers
        if route.refresh is None:
            # Only a route with `refresh` can convert a stored reply to E2B's shape.
            headers.remove("Idempotency-Key")
        if "/sandboxes" in route.path:
            if not (key := headers.get("X-API-Key", "").strip()):
                raise Problem(401, "missing_token", "Set E2B_API_KEY to a Pinfold token.")
            return await self._tenants.authenticate(f"Bearer {key}", "E2B_API_KEY")
        if "signature" in request.args:
            raise wire.unsupported("signed URLs", "Use files.read and files.write.")
        sandbox_id = headers.get(SANDBOX_HEADER, "")
        if route.path.startswith("/contexts") and "X-Access-Token" not in headers:
            token_id = self._access.token_id(
                "contexts", headers.get("E2B-Traffic-Access-Token", ""), sandbox_id
            )
        else:
            token_id = self._access.token_id("access", headers.get("X-Access-Token", ""), sandbox_id)
        return await self._tenants.valid_token(token_id)

    def json_of(self, request: Request, body: bytes) -> bytes:
        return wire.only_message(body) if request.mimetype == wire.STREAM else body

    def no_route(self, request: Request) -> Problem:
        known = (_LACKING[word] for word in request.path.split("/") if word in _LACKING)
        return wire.unsupported(*next(known, (f"E2B's {request.method} {request.path}",)))

    def refusal(self, request: Request, problem: Problem) -> Response:
        status = wire.status_of(problem)
        if request.mimetype == wire.STREAM:
            return Response(wire.last_frame(problem), content_type=wire.STREAM)
        if request.path.startswith(("/process.", "/filesystem.")):
            return wire.reply(wire.rpc_error(problem), status)
        return wire.reply({"code": status, "message": problem.detail}, status)
