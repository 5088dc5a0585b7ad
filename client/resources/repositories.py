"""Routes for clones and bundles. Each returns a run, which you can follow with `client.runs`."""

from pinfold.asks import Ask, Body, path
from pinfold.protocols.api.runs import Run
from pinfold.resource import Resource, W, endpoint


class Repositories(Resource[W]):
    @endpoint
    def clone(self, request: Body, *, wait: float | None = None) -> Ask[Run]:
        """Clone a repository from a `NewClone`.

        The evidence's `content_hash` is a blob to use as a session's workspace.
        """
        return Ask("POST", path("clones"), Run, request, {"wait": wait})

    @endpoint
    def bundle(self, session_id: str, request: Body | None = None, *, wait: float | None = None) -> Ask[Run]:
        """Pack a session's commits as a `NewBundle` asks.

        The run's evidence is `summary.json` and, if there are new commits, `commits.bundle`.
        """
        return Ask("POST", path("sessions", session_id, "bundles"), Run, request or {}, {"wait": wait})
