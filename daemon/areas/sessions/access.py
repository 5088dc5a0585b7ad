"""Routes into a running session. They are a kept sandbox's, and each use goes in the session's log first."""

from collections.abc import Iterable
from dataclasses import replace
from functools import wraps
from typing import Any

from pinfold.daemon.areas.sessions.views import Sessions
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import Handler, Route, Routes

#: The fields of a request that the log shows. Input and the values of variables may be secret.
_LOGGED = {"command", "cwd", "path", "to", "port", "signal"}


def routes(sessions: Sessions, tables: Iterable[Routes]) -> Routes:
    """Copy a sandbox's routes for sessions. `tables` come from `sandboxes.access`, made with `Sessions.reach`."""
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
        return await route.handler(call, session_id, **arguments)

    in_name = "sandbox" in route.name
    handler.__name__ = route.name.replace("sandbox", "session") if in_name else f"{route.name}_in_session"
    return handler
