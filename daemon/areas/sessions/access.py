"""Routes into a running session. They are a kept sandbox's, and each use goes in the session's log first."""

from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import replace
from functools import wraps
from typing import Any

from pinfold.daemon.areas.sandboxes.live import LiveSandbox
from pinfold.daemon.areas.sessions.live import LiveSession
from pinfold.daemon.areas.sessions.views import Sessions
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import Handler, Route, Routes
from pinfold.protocols.acp import events

#: The fields of a request that the log shows. Input and the values of variables may be secret.
_LOGGED = {"command", "cwd", "path", "to", "port", "signal"}
#: The session that this request has found, and whose log has its entry.
_entered: ContextVar[LiveSession] = ContextVar("entered")


async def reach(tenant: str, session_id: str) -> LiveSandbox:
    """Return the sandbox of the request's session, for work beside the agent. Only `routes` may lead here."""
    if (live := _entered.get()).talk.end:
        raise events.ended(live.talk.end.detail)
    return live.inside


def routes(sessions: Sessions, tables: Iterable[Routes]) -> Routes:
    """Copy a sandbox's routes for sessions. `tables` come from `sandboxes.access`, made with `reach`."""
    api = Routes("Sessions")
    for route in (route for table in tables for route in table.table):
        path = route.path.replace("/sandboxes/<sandbox_id>", "/sessions/<session_id>")
        api.table.append(replace(route, tag=api.tag, path=path, handler=_logged(sessions, route)))
    return api


def _logged(sessions: Sessions, route: Route) -> Handler:
    @wraps(route.handler)
    async def handler(call: Call, session_id: str, **arguments: Any) -> Any:
        live = await sessions.open_one(call.tenant, session_id)
        asked = arguments.get("body") or arguments.get("query")
        subject = asked.model_dump(include=_LOGGED) if asked else {}
        # Keys, output and polling continue something that began earlier. Logging each would flood the log.
        going_on = call.token.id, route.name, arguments.get("process_id")
        if subject or going_on not in live.noted:
            where = call.request.path.partition(session_id)[2]
            what = {"token": call.token.id, "method": route.method, "route": where, **subject}
            await live.act(lambda talk, now: talk.access(what, now))
            live.noted.add(going_on)
        _entered.set(live)
        return await route.handler(call, session_id, **arguments)

    in_name = "sandbox" in route.name
    handler.__name__ = route.name.replace("sandbox", "session") if in_name else f"{route.name}_in_session"
    return handler
