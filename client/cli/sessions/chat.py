"""A session in a terminal: its turns, its permission requests, and what the agent says in between."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pinfold.cli import terminal
from pinfold.cli.sessions import history
from pinfold.cli.sessions.feed import Feed, Line, LogOver
from pinfold.cli.sessions.screen import Screen
from pinfold.cli.terminal import one_line
from pinfold.client import Client
from pinfold.protocols.acp import events
from pinfold.protocols.acp.events import Reason, TurnOutcome
from pinfold.protocols.acp.framing import member
from pinfold.protocols.api.pages import Event
from pinfold.protocols.api.sessions import PermissionRequest, Session
from pinfold.protocols.problems import Problem

#: Once the agent has been silent for this long, the user is asked for a line again.
QUIET_SECONDS = 0.5
_ALLOW, _REJECT = ("allow_once", "allow_always"), ("reject_once", "reject_always")


def _of_kind(question: PermissionRequest, kinds: tuple[str, ...]) -> str | None:
    return next((o.option_id for kind in kinds for o in question.options if o.kind == kind), None)


class Chat:
    def __init__(self, client: Client, session: Session, screen: Screen, *, yes: bool) -> None:
        """`session` must be ready."""
        #: The titles of the permission requests that were not allowed, by whomever.
        self.refused: list[str] = []
        self._sessions, self._screen, self._yes, self._feed = client.sessions, screen, yes, Feed(client)
        self._following = False
        self.move_to(session)

    def move_to(self, session: Session) -> None:
        """Switch to the session that resumed this one. Call `finish` first."""
        self.session, self.ended, self._closing = session, False, False
        self._last = 0
        # When joining a session, skip its earlier turns. Also skip a resumed agent's replay of them.
        self._showing = not session.turns
        self._replaying = bool(session.resumed_from) and not self._screen.as_json
        self._outcomes: dict[int, TurnOutcome] = {}
        self._requests: dict[int, Any] = {}
        self._questions: list[PermissionRequest] = []
        self._follow()

    def _follow(self) -> None:
        if not self._following:
            self._following = True
            self._feed.follow(self.session.id, self._last)

    def lines(self) -> Iterator[str]:
        """Yield the user's prompts, and show the session's events while waiting for each."""
        invite = True
        while True:
            self._feed.want_line()
            if invite:
                self._screen.invite("Number, y or n: " if self._questions else "> ")
            item = self._feed.take(None if invite else QUIET_SECONDS)
            invite = item is None or isinstance(item, Line)
            if isinstance(item, Line) and not self._questions:
                self._screen.answered()
                if item.text is None:
                    return
                if item.text.strip():
                    yield item.text
            elif item is not None:
                try:
                    self._handle(item)
                except Problem as problem:  # The daemon may well be back by the next prompt.
                    self._screen.aside(f"pinfold: {problem.detail}")

    def turn(self, text: str) -> TurnOutcome:
        return self.follow(self._sessions.prompt(self.session.id, text).turn)

    def follow(self, turn: int) -> TurnOutcome:
        """Show that turn to its end. The first Ctrl-C cancels it, and a second leaves."""
        canceller = threading.Thread(target=self._cancel, daemon=True)

        def interrupt(*_: object) -> None:
            # Raising in the middle of an event would show it twice, or not at all.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            canceller.start()

        self._follow()
        before = signal.signal(signal.SIGINT, interrupt)
        try:
            self._until(lambda: turn in self._outcomes or not self._following)
        finally:
            signal.signal(signal.SIGINT, before)
        if canceller.is_alive():
            canceller.join()  # Otherwise it could cancel the next turn.
        self.ended = self._sessions.get(self.session.id).state in ("closing", "ended")
        return self._outcomes.get(turn, TurnOutcome.LOST)

    def finish(self) -> None:
        """Show the remaining events of a session that has ended."""
        self._closing = True
        self._questions.clear()
        self._until(lambda: not self._following)
        self._screen.end_line()

    def _cancel(self) -> None:
        terminal.note("\n[cancelling; Ctrl-C again to leave]")
        with suppress(Problem):
            self._sessions.cancel(self.session.id)

    def _until(self, done: Callable[[], bool]) -> None:
        while not done():
            if self._questions:
                self._screen.invite("Number, y or n: ")
                self._feed.want_line()
            if item := self._feed.take():
                self._handle(item)

    def _handle(self, item: Event | Line | LogOver) -> None:
        if isinstance(item, Event):
            self._hear(item)
        elif isinstance(item, Line):
            self._screen.answered()
            if self._questions:
                self._decide(self._questions[0], item.text)
            elif item.text and not self._closing:
                self._screen.aside(f"[not sent, as its question was withdrawn] {one_line(item.text)}")
        else:
            self._following = False
            if item.error:
                raise item.error

    def _hear(self, event: Event) -> None:
        kind, data, self._last = event.type, event.data, event.id
        self._replaying &= kind != events.TURN_STARTED
        if not self._showing:
            self._showing = history.is_past(event, self.session)
            if not (self._showing and kind == events.TURN_STARTED):
                return
        closed = kind == events.ENDED and self._closing and data["reason"] == Reason.CLOSED
        if self._screen.as_json or not (closed or (self._replaying and history.is_spoken(event))):
            self._screen.show(event)
        if kind == events.TURN_ENDED:
            self._outcomes[data["turn"]] = TurnOutcome(data["outcome"])
        elif kind == events.PERMISSION_REQUESTED:
            self._requests[data["permission"]] = data["request"]
            if data["ask"]:
                self._permit(data["permission"])
        elif kind == events.PERMISSION_RESOLVED:
            self._resolved(data["permission"], data["option_id"])

    def _permit(self, number: int) -> None:
        for question in self._sessions.get(self.session.id).questions:
            if question.permission == number and self._yes:
                self._answer(number, _of_kind(question, _ALLOW))
            elif question.permission == number:
                self._questions.append(question)
                if len(self._questions) == 1:
                    self._put(question)

    def _put(self, question: PermissionRequest) -> None:
        menu = "  ".join(f"{number}) {one_line(o.name)}" for number, o in enumerate(question.options, 1))
        self._screen.aside(f"[permission] {one_line(question.title)}\n  {menu}")

    def _decide(self, question: PermissionRequest, line: str | None) -> None:
        allow, reject = _of_kind(question, _ALLOW), _of_kind(question, _REJECT)
        choices = {"y": allow, "yes": allow, "n": reject, "no": reject}
        choices |= {str(number): option.option_id for number, option in enumerate(question.options, 1)}
        if line is None:
            self._screen.aside("[permission] Refused, as input has ended. --yes allows such requests.")
        if (word := "no" if line is None else line.strip().lower()) not in choices:
            return self._put(question)
        self._answer(question.permission, choices[word])
        self._drop(question.permission)

    def _answer(self, number: int, option_id: str | None) -> None:
        with _unless_answered():
            self._sessions.answer(self.session.id, number, option_id)

    def _drop(self, number: int) -> None:
        shown = self._questions[:1]
        self._questions = [question for question in self._questions if question.permission != number]
        if self._questions and self._questions[:1] != shown:
            self._put(self._questions[0])

    def _resolved(self, number: int, option_id: str | None) -> None:
        self._drop(number)
        if number not in self._requests:
            return
        options = member(request := self._requests.pop(number), "options")
        chosen = (
            (o for o in options if member(o, "optionId") == option_id) if isinstance(options, list) else ()
        )
        if option_id is None or not any(member(option, "kind") in _ALLOW for option in chosen):
            self.refused.append(str(member(request, "toolCall", "title") or f"request {number}"))


@contextmanager
def _unless_answered() -> Iterator[None]:
    """Ignore a 409: another client may have answered, or the turn may have ended, while the user thought."""
    try:
        yield
    except Problem as problem:
        if problem.status != 409:
            raise


def leave_on_hangup() -> None:
    """Exit normally on SIGTERM and SIGHUP, so that the session is still closed and the folder brought up to date."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
