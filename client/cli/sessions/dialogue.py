"""What `session chat` and `session attach` do around their turns: mirroring, resuming and the exit status."""

from collections.abc import Iterable

from pinfold.cli import terminal
from pinfold.cli.sessions import modes, opening
from pinfold.cli.sessions.chat import Chat
from pinfold.cli.sessions.mirror import Mirror
from pinfold.cli.sessions.opening import Terms
from pinfold.cli.sessions.screen import Screen
from pinfold.client import Client
from pinfold.protocols.acp.events import Reason, TurnOutcome
from pinfold.protocols.api.sessions import Session
from pinfold.protocols.problems import Problem


def prepare(client: Client, session: Session, mode: str | None) -> Session:
    """Wait until a session that was just opened can take a prompt. If it cannot, it is closed."""
    session = opening.await_ready(client, session)
    if session.memory == "lost":
        terminal.note(f"pinfold: {opening.MEMORY_LOST}")
    if mode is not None:
        try:
            modes.choose(client, session.id, mode)
        except Problem:
            client.sessions.close(session.id)
            raise
    return session


class Dialogue:
    def __init__(self, client: Client, session: Session, screen: Screen, *, yes: bool) -> None:
        self.mirror: Mirror | None = None
        self._client, self._session, self._screen, self._yes = client, session, screen, yes
        self._chat: Chat | None = None
        self._mode: str | None = None
        #: The terms on which to resume the session. None for a session that someone else opened.
        self._terms: Terms | None = None

    def begin(self, terms: Terms, mode: str | None) -> None:
        """Prepare a session that was just opened. If it ends while the user is away, it is resumed with `terms`."""
        self._terms, self._mode = terms, mode
        self._session = prepare(self._client, self._session, mode)
        name = self._session.id
        self._screen.aside(f"Session {name} is open. For its changes: pinfold session patch {name}")

    def run(self, prompts: Iterable[str] | None, *, fail_on_refusal: bool) -> bool:
        """Send each prompt, or else the user's lines. Return whether all went well."""
        chat = self._chat = Chat(self._client, self._session, self._screen, yes=self._yes)
        if self._session.state == "busy":
            chat.follow(self._session.turns)
        completed = True
        for text in prompts or chat.lines():
            if fail_on_refusal and chat.refused:
                break
            self._revive(chat)
            if self.mirror:
                self.mirror.name(text)
            self._sync(push=True)
            completed = chat.turn(text) is TurnOutcome.COMPLETED and completed
            if chat.ended:
                break
            self._sync(push=False)
            if fail_on_refusal and chat.refused:
                break
        if fail_on_refusal and chat.refused:
            self._screen.aside(f"pinfold: a permission was refused: {terminal.one_line(chat.refused[0])}")
            return False
        return completed

    def _revive(self, chat: Chat) -> None:
        if self._terms is None:
            return
        end = opening.settled(self._client, self._session.id).end
        if end and end.reason in (Reason.IDLE_TIMEOUT, Reason.LOST):
            chat.finish()
            self._session = opening.resume(self._client, self._session.id, self._terms)
            self.begin(self._terms, self._mode)
            if self.mirror:
                self.mirror.move_to(self._session)
            chat.move_to(self._session)

    def _sync(self, *, push: bool) -> None:
        for note in self.mirror.sync(push=push) if self.mirror else ():
            self._screen.aside(f"[files] {terminal.one_line(note)}")

    def close(self) -> None:
        try:
            self._client.sessions.close(self._session.id)
            self._sync(push=False)
            if self._chat:
                self._chat.finish()
        except Problem as problem:
            self._screen.aside(f"pinfold: {problem.detail}")
