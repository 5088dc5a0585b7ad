"""Opening a session, new or resumed, and the flags that describe it."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import IO, Any

from pinfold.cli import labels, terminal
from pinfold.cli.sandboxes.options import variables
from pinfold.client import Client
from pinfold.protocols.acp import events
from pinfold.protocols.api.pages import Event
from pinfold.protocols.api.sessions import Session
from pinfold.protocols.problems import Problem, not_found

POLL_SECONDS = 1
STDERR_LINES = 20
MEMORY_LOST = "The files came back, but the agent's memory of the conversation did not."

#: Fields of a `NewSession`.
Terms = Mapping[str, Any]


def terms_of(label: list[str] | None, env: list[str] | None, secret: list[str] | None) -> Terms:
    given = {"labels": labels.parse(label), **variables(env, secret)}
    return {name: value for name, value in given.items() if value}


def open_session(client: Client, agent: str, tar: IO[bytes] | None, terms: Terms) -> Session:
    if tar is None:
        return client.sessions.create({"agent": agent, **terms})
    client.agents.get(agent)  # Check the agent's name before paying for an upload.
    digest = client.blobs.upload(tar).blob
    try:
        return client.sessions.create({"agent": agent, "workspace": {"blob": digest}, **terms})
    finally:
        with suppress(Problem):
            client.blobs.delete(digest)


def await_ready(client: Client, session: Session) -> Session:
    """Wait until the session is ready. If it ends first, raise Problem with the end of the agent's stderr."""
    said = None
    while (session := client.sessions.get(session.id, wait=POLL_SECONDS)).state not in (
        "idle",
        "busy",
        "ended",
    ):
        if session.waiting_for and session.waiting_for.detail != said:
            terminal.note(f"pinfold: queued. {(said := session.waiting_for.detail)}")
    if session.end:
        lines = [e.data["text"] for e in client.sessions.events(session.id) if e.type == events.STDERR]
        raise Problem(409, "session_ended", "\n".join([session.end.detail, *lines[-STDERR_LINES:]]))
    return session


def ready(client: Client, session_id: str) -> Event:
    """Return the session's ready event, which holds the agent's replies to the handshake."""
    return next(event for event in client.sessions.events(session_id) if event.type == events.READY)


def settled(client: Client, session_id: str) -> Session:
    """Wait while the session is starting or closing, since it can then be neither talked to nor resumed.

    After a restart of the daemon, a session that turns out to be lost is `starting` at first.
    """
    session = client.sessions.get(session_id)
    while session.state in ("starting", "closing"):
        session = client.sessions.get(session_id, wait=POLL_SECONDS)
    return session


def resume(client: Client, session_id: str, terms: Terms) -> Session:
    return client.sessions.create({"resume": settled(client, session_id).id, **terms})


def newest(client: Client, name: str) -> Session:
    """Return a conversation's newest session, given any session's id. The first one's id works even once deleted."""
    found = client.sessions.list(conversation=name, limit=1).items
    found = found or client.sessions.list(conversation=client.sessions.get(name).conversation, limit=1).items
    if not found:
        raise not_found("session", name)
    return found[0]


def lineage(client: Client, session: Session) -> Iterator[Session]:
    """The session, the one that it resumed, and so on, as far as they are kept."""
    yield session
    while session.resumed_from:
        try:
            session = client.sessions.get(session.resumed_from)
        except Problem as problem:
            if problem.status != 404:
                raise
            return
        yield session
