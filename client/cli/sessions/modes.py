"""An agent's mode, such as `plan`, and its other settings. ACP has two ways to set one."""

import queue
import threading
from typing import Any

from pinfold.cli.sessions import history, opening
from pinfold.client import Client
from pinfold.protocols.acp import events
from pinfold.protocols.acp.framing import Json, RequestId, member
from pinfold.protocols.api.pages import Event
from pinfold.protocols.problems import Problem, invalid

SET_MODE, SET_OPTION = "session/set_mode", "session/set_config_option"
ANSWER_SECONDS = 60

#: A method and its parameters.
Request = tuple[str, Json]


def _items(value: Any, *path: str) -> list[Any]:
    found = member(value, *path)
    return found if isinstance(found, list) else []


def offered(opened: Any) -> dict[str, Request]:
    """How to set each mode that the agent's reply to `session/new` names. ACP prefers the config option."""
    ids = (member(mode, "id") for mode in _items(opened, "modes", "availableModes"))
    found: dict[str, Request] = {mode: (SET_MODE, {"modeId": mode}) for mode in ids if isinstance(mode, str)}
    for option in _items(opened, "configOptions"):
        if "mode" in (member(option, "category"), member(option, "id")):
            choices = (
                one for group in _items(option, "options") for one in _items(group, "options") or [group]
            )
            for choice in choices:
                if isinstance(value := member(choice, "value"), str):
                    found[value] = SET_OPTION, {"configId": option.get("id"), "value": value}
    return found


def choose(client: Client, session_id: str, mode: str) -> None:
    """Set the mode of a session that is ready. Raise Problem if the agent lacks that mode or refuses it."""
    ready = opening.ready(client, session_id)
    modes = offered(ready.data["session"])
    if mode not in modes:
        known = f"it has {', '.join(modes)}" if modes else "it has none, so leave this out"
        raise invalid("--mode", f"{mode!r} is not a mode of this agent; {known}")
    if refusal := send(client, session_id, modes[mode], ready.id):
        raise Problem(409, "mode_refused", f"The mode was not set to {mode!r}. {refusal}")


def send(client: Client, session_id: str, request: Request, after: int) -> str | None:
    """Send a request, and wait for its answer in the events past `after`. Return the reason if it is refused."""
    number = client.sessions.request(session_id, *request).id
    verdict: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def listen() -> None:
        try:
            for event in client.sessions.events(session_id, after=after):
                if (
                    event.type == events.RECEIVED
                    and "method" not in event.data
                    and event.data["id"] == number
                ):
                    why = member(event.data, "error", "message")
                    return verdict.put(f"The agent said: {why}" if "error" in event.data else None)
            verdict.put("The session ended first.")
        except Problem as problem:
            verdict.put(problem.detail)

    threading.Thread(target=listen, daemon=True).start()
    try:
        return verdict.get(timeout=ANSWER_SECONDS)
    except queue.Empty:
        return f"The agent did not answer in {ANSWER_SECONDS} s."


class Choices:
    """What has been set in a conversation. A resumed agent starts from its defaults, which may allow it more."""

    def __init__(self) -> None:
        #: By method and option. The order counts, since both methods may set the mode.
        self._made: dict[str, Request] = {}
        self._asked: dict[RequestId, Request] = {}

    def requests(self) -> list[Request]:
        return list(self._made.values())

    def hear(self, event: Event) -> Json | None:
        """Track settings from an event. If the agent accepted one, return the update that tells a client so."""
        data, update = event.data, history.update_of(event)
        if event.type == events.STARTED:
            self._asked.clear()
        elif event.type == events.SENT and data.get("method") in (SET_MODE, SET_OPTION):
            self._asked[data["id"]] = data["method"], data["params"]
        elif member(update, "sessionUpdate") == "current_mode_update":
            # The agent may change it too, as when the user accepts a plan.
            self._note(SET_MODE, {"modeId": update.get("currentModeId")})
        elif update:
            self._follow_options(update)
        elif event.type == events.RECEIVED and "method" not in data:
            if (asked := self._asked.pop(data["id"], None)) is None or "error" in data:
                return None
            self._note(*asked)
            if asked[0] == SET_MODE:
                return {"sessionUpdate": "current_mode_update", "currentModeId": asked[1].get("modeId")}
            if options := _items(data, "result", "configOptions"):
                return {"sessionUpdate": "config_option_update", "configOptions": options}
        return None

    def _note(self, method: str, params: Json) -> None:
        self._made.pop(key := f"{method} {params.get('configId')}", None)
        self._made[key] = method, params

    def _follow_options(self, update: Any) -> None:
        for option in _items(update, "configOptions"):
            if made := self._made.get(f"{SET_OPTION} {member(option, 'id')}"):
                self._note(SET_OPTION, made[1] | {"value": member(option, "currentValue")})
