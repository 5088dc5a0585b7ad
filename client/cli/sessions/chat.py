"""A session in a terminal: its text, tool calls and permission requests as they come."""

import json
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pinfold.cli import terminal
from pinfold.cli.terminal import one_line, safe
from pinfold.client import Client
from pinfold.protocols.acp import events
from pinfold.protocols.acp.events import TurnOutcome
from pinfold.protocols.acp.framing import member
from pinfold.protocols.api.pages import Event
from pinfold.protocols.api.sessions import PermissionRequest, Session
from pinfold.protocols.problems import Problem

POLL_SECONDS = 1
STDERR_LINES = 20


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


def ask(label: str) -> str | None:
    """A line from the user, or None at the end of input."""
    if sys.stdin.isatty():
        print(label, end="", file=sys.stderr, flush=True)
    line = sys.stdin.buffer.readline()
    return line.decode(errors="replace").removeprefix("\ufeff").rstrip("\r\n") if line else None


class Screen:
    """The agent's message goes to stdout, and all else to stderr. With `as_json`, each event is a line."""

    def __init__(self, *, as_json: bool, verbose: bool, replay: bool = False) -> None:
        self._as_json, self._verbose, self._replay = as_json, verbose, replay
        self._mid_line = False
        self._tools: dict[str, object] = {}

    def aside(self, text: str) -> None:
        self._end_line()
        terminal.note(text)

    def _end_line(self) -> None:
        if self._mid_line:
            print(flush=True)
            self._mid_line = False

    def show(self, event: Event) -> None:
        data = event.data
        if self._as_json:
            print(json.dumps({"id": event.id, "type": event.type, "data": data}), flush=True)
        elif event.type == events.RECEIVED and data.get("method") == "session/update":
            self._update(member(data, "params", "update"))
        elif event.type == events.SENT and data.get("method") == "session/prompt" and self._replay:
            self.aside("> " + " ".join(map(_text, data["params"]["prompt"])))
        elif event.type in (events.STDERR, events.NOISE) and self._verbose:
            self.aside(f"[{event.type}] {one_line(data['text'])}")
        elif event.type == events.MODEL_ERROR:
            self.aside(f"[model] {one_line(data['detail'])}")
        elif event.type == events.TOOL_UNAVAILABLE:
            self.aside(f"[tools] {one_line(data['detail'])}")
        elif event.type == events.EGRESS_REFUSED:
            self.aside(f"[network] {one_line(data['endpoint'])} is not in the daemon's [egress] session list")
        elif event.type == events.PERMISSION_RESOLVED and (data["by"] == "policy" or self._replay):
            self.aside(f"[permission] {one_line(data['option_id'] or 'cancelled')}, by {data['by']}")
        elif event.type == events.TURN_ENDED:
            self._end_line()
            if data["stop_reason"] != "end_turn" or data["outcome"] != TurnOutcome.COMPLETED:
                self.aside(
                    f"[turn {data['outcome']}] {one_line(data['detail'] or data['stop_reason'] or '')}"
                )
        elif event.type == events.ENDED:
            self.aside(f"[session ended] {one_line(data['detail'])}")

    def _update(self, update: Any) -> None:
        kind = member(update, "sessionUpdate")
        if kind == "agent_message_chunk" and (text := safe(_text(update.get("content")))):
            print(text, end="", flush=True)
            self._mid_line = not text.endswith("\n")
        elif kind == "agent_thought_chunk" and self._verbose:
            self.aside(f"[thought] {one_line(_text(update.get('content')))}")
        elif kind in ("tool_call", "tool_call_update"):
            key = str(update.get("toolCallId"))
            title = self._tools[key] = update.get("title") or self._tools.get(key, key)
            if (status := update.get("status")) in ("completed", "failed"):
                self.aside(f"[tool {status}] {one_line(title)}")
            elif kind == "tool_call":
                self.aside(f"[tool] {one_line(title)}")
        elif kind == "plan" and isinstance(entries := update.get("entries"), list):
            for entry in entries:
                self.aside(
                    f"[plan] {one_line(member(entry, 'status'))}: {one_line(member(entry, 'content'))}"
                )


def _text(block: Any) -> str:
    text = member(block, "text")
    return text if isinstance(text, str) else f"[{member(block, 'type')}]"


class _Withdrawn(Exception):
    """The user cancelled the turn in place of answering a question."""


class Chat:
    def __init__(self, client: Client, session_id: str, screen: Screen, *, yes: bool) -> None:
        self.ended = False
        self._sessions, self._id, self._screen, self._yes = client.sessions, session_id, screen, yes
        self._last = 0
        self._asking = False

    def turn(self, text: str) -> TurnOutcome:
        return self.follow(self._sessions.prompt(self._id, text).turn)

    def follow(self, turn: int) -> TurnOutcome:
        """Show that turn to its end. The first Ctrl-C cancels it, and a second leaves."""
        canceller = threading.Thread(target=self._cancel, daemon=True)

        def interrupt(*_: object) -> None:
            # Raising in the middle of an event would show it twice, or not at all.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            canceller.start()
            if self._asking:
                raise _Withdrawn

        before = signal.signal(signal.SIGINT, interrupt)
        try:
            outcome = self._watch(turn)
        finally:
            signal.signal(signal.SIGINT, before)
        if canceller.is_alive():
            canceller.join()  # Or it could cancel the next turn.
        return outcome

    def _cancel(self) -> None:
        terminal.note("\n[cancelling; Ctrl-C again to leave]")
        with suppress(Problem):
            self._sessions.cancel(self._id)

    def _watch(self, turn: int) -> TurnOutcome:
        # Joining a session, earlier turns are passed over.
        showing = turn == 1 or self._last > 0
        for event in self._sessions.events(self._id, after=self._last):
            showing |= event.type == events.TURN_STARTED and event.data["turn"] == turn
            if not showing:
                continue
            self._screen.show(event)
            self._last = event.id
            if event.type == events.TURN_ENDED and event.data["turn"] == turn:
                self.ended = self._sessions.get(self._id).state in ("closing", "ended")
                return TurnOutcome(event.data["outcome"])
            if event.type == events.PERMISSION_REQUESTED and event.data["ask"]:
                self._permit(event.data["permission"])
        self.ended = True
        return TurnOutcome.LOST

    def _permit(self, number: int) -> None:
        for question in self._sessions.get(self._id).questions:
            if question.permission == number:
                try:
                    self._asking = True
                    choice = self._choose(question)
                except _Withdrawn:
                    return
                finally:
                    self._asking = False
                with _unless_answered():
                    self._sessions.answer(self._id, number, choice)

    def _choose(self, question: PermissionRequest) -> str | None:
        def of_kind(*kinds: str) -> str | None:
            return next((o.option_id for kind in kinds for o in question.options if o.kind == kind), None)

        allow, reject = of_kind("allow_once", "allow_always"), of_kind("reject_once", "reject_always")
        if self._yes:
            return allow
        numbered = {str(number): option for number, option in enumerate(question.options, 1)}
        menu = "  ".join(f"{number}) {one_line(option.name)}" for number, option in numbered.items())
        choices = {n: o.option_id for n, o in numbered.items()} | {
            "y": allow,
            "yes": allow,
            "n": reject,
            "no": reject,
        }
        while True:
            self._screen.aside(f"[permission] {one_line(question.title)}\n  {menu}")
            if (line := ask("Number, y or n: ")) is None:
                self._screen.aside("[permission] Refused, as input has ended. --yes allows such requests.")
                return reject
            if line.strip().lower() in choices:
                return choices[line.strip().lower()]


@contextmanager
def _unless_answered() -> Iterator[None]:
    """Another client may have answered, or the turn may have ended, while the user thought."""
    try:
        yield
    except Problem as problem:
        if problem.status != 409:
            raise


def leave_on_hangup() -> None:
    """So that the session is closed, and the folder brought up to date, however the terminal goes."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
