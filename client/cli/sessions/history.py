"""A conversation so far, as the updates with which an ACP agent answers `session/load`."""

from collections.abc import Iterator
from typing import Any

from pinfold.cli.sessions import opening
from pinfold.client import Client
from pinfold.protocols.acp import events
from pinfold.protocols.acp.framing import Json, member
from pinfold.protocols.api.pages import Event
from pinfold.protocols.api.sessions import Session

#: Updates that add to the transcript. The others tell of the agent's present state.
_SPOKEN = (
    "user_message_chunk",
    "agent_message_chunk",
    "agent_thought_chunk",
    "tool_call",
    "tool_call_update",
    "plan",
)


def update_of(event: Event) -> Any:
    if event.type == events.RECEIVED and event.data.get("method") == "session/update":
        return member(event.data, "params", "update")
    return None


def is_spoken(event: Event) -> bool:
    return member(update_of(event), "sessionUpdate") in _SPOKEN


def prompted(event: Event) -> list[Json]:
    """Turn the event of a sent `session/prompt` into `user_message_chunk` updates."""
    return [{"sessionUpdate": "user_message_chunk", "content": b} for b in event.data["params"]["prompt"]]


def is_past(event: Event, session: Session) -> bool:
    """Whether this is the last event that must already have been logged when `session` was seen to be ready."""
    if not session.turns:
        return event.type == events.READY
    last = events.TURN_STARTED if session.state == "busy" else events.TURN_ENDED
    return event.type == last and event.data["turn"] == session.turns


def _log(client: Client, session: Session) -> Iterator[Event]:
    for event in client.sessions.events(session.id):
        yield event
        if not session.end and is_past(event, session):
            return


def _replayed(client: Client, session: Session) -> bool:
    """Whether the agent replayed the earlier conversation itself while it loaded."""
    if session.memory == "restored":
        for event in _log(client, session):
            if event.type == events.READY:
                break
            if member(update_of(event), "sessionUpdate") == "user_message_chunk":
                return True
    return False


def transcript(client: Client, session: Session) -> Iterator[Json]:
    """Yield the conversation's updates, up to the event for which `is_past` holds."""
    chain, replayed = [], False
    for link in opening.lineage(client, session):
        chain.append(link)
        if replayed := _replayed(client, link):
            break
    for link in reversed(chain):
        wanted = link is chain[-1] and (replayed or not link.resumed_from)
        for event in _log(client, link):
            if event.type == events.SENT and event.data.get("method") == "session/prompt":
                wanted = True
                yield from prompted(event)
            elif wanted and is_spoken(event):
                yield update_of(event)
