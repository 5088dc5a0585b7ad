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
    client.agents.get(agent)  # A wrong name should not cost an upload.
    digest = client.blobs.upload(tar).blob
    try:
        return client.sessions.create({"agent": agent, "workspace": {"blob": digest}, **terms})
    finally:
        with suppress(Problem):
            client.blobs.delete(digest)


def await_ready(client: Client, session: Session) -> Session:
    """Raises if it ends first, with the last that the agent wrote to stderr."""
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
    """The event of a session that has been ready, with the agent's replies to the handshake."""
    return next(event for event in client.sessions.events(session_id) if event.type == events.READY)


def settled(client: Client, session_id: str) -> Session:
    """One that is starting or closing can be neither talked to nor resumed, so this waits.

    After a restart of the daemon, one that turns out to be lost is `starting` at first.
    """
    session = client.sessions.get(session_id)
    while session.state in ("starting", "closing"):
        session = client.sessions.get(session_id, wait=POLL_SECONDS)
    return session


def resume(client: Client, session_id: str, terms: Terms) -> Session:
    return client.sessions.create({"resume": settled(client, session_id).id, **terms})


def newest(client: Client, name: str) -> Session:
    """The last session of a conversation, by the id of any. The first may be gone, and its id still serves."""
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
