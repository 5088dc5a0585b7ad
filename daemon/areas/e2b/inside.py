"""What the calls into a sandbox share: which sandbox, as whom, from where, and how a reply is streamed."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing

from quart import Response

from pinfold.daemon.areas.e2b import wire
from pinfold.daemon.areas.sandboxes.access import Reach, enter
from pinfold.daemon.areas.sandboxes.live import LiveSandbox
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.streams import as_problem
from pinfold.daemon.services.tenants import Tenants
from pinfold.protocols.problems import Problem, invalid
from pinfold.protocols.worker.errors import SandboxLost, StartError

SANDBOX_HEADER = "E2b-Sandbox-Id"


def user_of(call: Call) -> str | None:
    """Return the user that a call names, or None for the sandbox's own user."""
    if not call.request.headers.get("Authorization", "").isascii():
        raise invalid("Authorization", "must be ASCII, with the user's name in base64")
    basic = call.request.authorization
    return call.request.args.get("username") or (basic and basic.username) or None


def from_home(path: str) -> str:
    return path if path == "~" or path.startswith(("/", "~/")) else f"~/{path}"


def _stopped() -> Problem:
    detail = "During the call, the sandbox was killed or reached its end of life, or was paused"
    return Problem(502, "not_running", detail)


class Inside:
    def __init__(self, reach: Reach, tenants: Tenants) -> None:
        self._reach = reach
        self._tenants = tenants

    async def enter(self, call: Call) -> LiveSandbox:
        try:
            return await enter(self._reach, call, call.request.headers[SANDBOX_HEADER])
        except Problem as problem:
            if problem.code not in ("not_found", "sandbox_ended", "sandbox_paused"):
                raise
            # The SDKs look for this status and these words.
            raise Problem(502, "not_running", f"The sandbox was not found. {problem.detail}") from None

    def check_token(self, call: Call) -> None:
        """Check, during a long call, that its token is still valid."""
        self._tenants.check_valid(call.token)

    def stream(
        self,
        call: Call,
        live: LiveSandbox,
        pieces: AsyncGenerator[bytes, None],
        media_type: str = wire.STREAM,
        ending: Callable[[Problem | None], bytes] = wire.last_frame,
    ) -> Response:
        """Stream `pieces` as the reply. `ending` makes the last piece from the refusal, or from None."""

        async def body() -> AsyncIterator[bytes]:
            problem = None
            try:
                async with aclosing(pieces):
                    async for piece in pieces:
                        if live.stopping:
                            raise _stopped()
                        self.check_token(call)
                        yield piece
            except (Problem, SandboxLost, StartError) as error:
                problem = _stopped() if live.stopping or isinstance(error, SandboxLost) else as_problem(error)
            yield ending(problem)

        return Response(body(), headers={"X-Accel-Buffering": "no"}, content_type=media_type)
