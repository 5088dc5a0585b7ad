"""One conversation of `pinfold acp`: its log relayed to the editor, and the editor's requests to the daemon.

Messages keep every field, known or not. Only session ids, request ids and paths are changed. The editor knows
one id, while the session behind it is replaced at each resume.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from pinfold.cli import terminal
from pinfold.cli.sessions import history, modes, opening
from pinfold.cli.sessions.editor import Editor
from pinfold.cli.sessions.git.following import FollowingBranch
from pinfold.cli.sessions.mirror import Mirror
from pinfold.cli.sessions.opening import Terms
from pinfold.client import Client
from pinfold.protocols.acp import events, framing
from pinfold.protocols.acp.events import TurnOutcome
from pinfold.protocols.acp.framing import Json, RequestId, member
from pinfold.protocols.acp.paths import Translation
from pinfold.protocols.acp.pins import WORKSPACE
from pinfold.protocols.api.pages import Event
from pinfold.protocols.api.sessions import Session
from pinfold.protocols.problems import Problem

_CANCELLED = {"result": {"stopReason": "cancelled"}}


def _failure(detail: str) -> Json:
    return {"error": {"code": framing.INTERNAL_ERROR, "message": detail}}


@dataclass(slots=True)
class _Turn:
    request: RequestId | None
    #: The daemon's number for the turn, once the prompt is sent.
    number: int | None = None
    cancelled: bool = False


@dataclass(slots=True)
class _Place:
    """How far one session's log has been relayed."""

    #: The session as it was when the relay joined it.
    session: Session
    #: True while reading the turns that were over before the relay joined.
    in_past: bool
    #: True before a resumed agent's first turn, while it replays turns that the editor has seen.
    in_replay: bool
    last: int = 0


class Relay:
    def __init__(
        self,
        client: Client,
        editor: Editor,
        mirror: Mirror,
        terms: Terms,
        name: str,
        branch: FollowingBranch | None,
    ) -> None:
        self.id, self.cwd = name, mirror.root
        self._client, self._sessions, self._editor = client, client.sessions, editor
        self._mirror, self._terms, self._branch = mirror, terms, branch
        self._inward, self._outward = (
            Translation(str(self.cwd), WORKSPACE),
            Translation(WORKSPACE, str(self.cwd)),
        )
        #: Held from sending a request until it is recorded here, since its answer may reach the log first.
        self._lock = threading.Lock()
        self._syncing, self._attaching = threading.Lock(), threading.Lock()
        self._turn: _Turn | None = None
        #: This event is clear while any turn runs, even one that a killed bridge began.
        self._free = threading.Event()
        #: The editor's ids, by the daemon's.
        self._requests: dict[RequestId, RequestId | None] = {}
        self._prompt_id: RequestId | None = None
        self._last_reply: Json = {}
        self._choices = modes.Choices()
        #: Notes to show the user at the next prompt. An editor may not show what arrives while it loads.
        self._notes: list[str] = []
        #: The session that this relay opened, and so must close.
        self._own: str | None = None
        self._closed = False
        self._place: _Place | None = None
        self._pump: threading.Thread | None = None

    @property
    def session(self) -> Session:
        return self._mirror.session

    def begin(self, request: RequestId | None) -> Callable[[], None]:
        """Take over a session that was just opened.

        Return a function that does the slow part and answers `session/new`.
        """
        self._own = self.session.id
        return partial(self._begin, request)

    def _begin(self, request: RequestId | None) -> None:
        session = opening.await_ready(self._client, self.session)
        # What the agent said before its own answer is passed on only after ours.
        self._editor.send(
            framing.result(request, self._out(opening.ready(self._client, session.id).data["session"]))
        )
        self._listen(session)

    def load(self, request: RequestId | None, *, replay: bool) -> None:
        """Answer `session/load`, or without `replay`, `session/resume`."""
        with self._attaching:
            session = self._live_session()
            if self._mirror.agreed and session.state == "idle":
                with self._syncing:
                    self._notes += self._mirror.sync(push=False)
            for update in history.transcript(self._client, session) if replay else ():
                self._update(self._outward.message(update))
            opened = self._outward.message(opening.ready(self._client, session.id).data["session"])
            self._editor.send(framing.result(request, {k: v for k, v in opened.items() if k != "sessionId"}))
            self._listen(session)

    def _live_session(self) -> Session:
        """Return the conversation's current session, resuming it if it has ended."""
        session = opening.settled(self._client, self.session.id)
        if session.end:
            if self._pump:
                self._pump.join()
            session = opening.settled(self._client, opening.newest(self._client, self.id).id)
        if resumed := bool(session.end):
            session = opening.resume(self._client, session.id, self._terms)
            self._own = session.id
            if self._closed:
                self._sessions.close(session.id)
        session = opening.await_ready(self._client, session)
        if (
            resumed
            and session.memory == "lost"
            and any(s.turns for s in opening.lineage(self._client, session))
        ):
            self._notes.append(f"The session was resumed. {opening.MEMORY_LOST}")
        if session.id != self.session.id:
            with self._syncing:
                self._mirror.move_to(session)
        return session

    def _listen(self, session: Session) -> None:
        """Start relaying the session's log, unless it is already being relayed."""
        if self._place is None or self._place.session.id != session.id:
            self._place = _Place(session, bool(session.turns), bool(session.resumed_from))
        elif self._pump and self._pump.is_alive():
            return
        self._free.clear() if session.state == "busy" else self._free.set()
        self._pump = threading.Thread(target=self._follow, args=(self._place,), daemon=True)
        self._pump.start()

    def _revived(self, work: Callable[[], None]) -> None:
        """Do the work in a live session. A session may end just after it was checked, so this tries twice."""
        for last_try in (False, True):
            with self._attaching:
                before, choices = self.session.id, self._choices.requests()
                self._listen(session := self._live_session())
                for choice in choices if session.id != before else ():
                    if refusal := modes.send(self._client, session.id, choice, 0):
                        self._notes.append(f"Check the agent's mode: a setting was not restored. {refusal}")
            try:
                return work()
            except Problem as problem:
                if problem.code != "session_ended":
                    raise
                if last_try:
                    raise Problem(
                        409, problem.code, "The session ended as it was resumed. Try again."
                    ) from None

    def _out(self, params: Any) -> Any:
        moved = self._outward.message(params)
        return moved | {"sessionId": self.id} if member(moved, "sessionId") is not None else moved

    def _reply(self, request: RequestId | None, reply: Json) -> None:
        self._editor.send({**self._outward.message(reply), "jsonrpc": "2.0", "id": request})

    # From the editor

    def begin_turn(self, request: RequestId | None, prompt: Any) -> Callable[[], None]:
        """Claim the turn now, so that a cancel right behind it finds it. Return a function that sends the prompt."""
        with self._lock:
            if self._turn:
                raise Problem(409, "turn_in_progress", "A turn is still running. Wait for it, or cancel it.")
            self._turn = _Turn(request)
            return partial(self._prompt, self._turn, self._inward.message({"prompt": prompt})["prompt"])

    def _prompt(self, turn: _Turn, blocks: Any) -> None:
        try:
            self._revived(partial(self._send_prompt, turn, blocks))
        except Exception:
            with self._lock:
                if turn.cancelled:
                    return  # The cancel has already answered the request.
                self._turn = None
            raise

    def _send_prompt(self, turn: _Turn, blocks: Any) -> None:
        self._free.wait()
        if turn.cancelled:
            return
        for block in blocks if isinstance(blocks, list) else ():
            if isinstance(text := member(block, "text"), str):
                self._mirror.name(text)
        while self._notes:
            self._tell(self._notes.pop(0))
        self._sync(push=True)
        with self._lock:
            if not turn.cancelled:
                turn.number = self._sessions.prompt(self.session.id, blocks).turn

    def cancel(self) -> None:
        with self._lock:
            turn = self._turn
            if turn and turn.number is None:
                # Answer at once, since the turn waits for a resume that may be queued for long.
                turn.cancelled, self._turn = True, None
                self._reply(turn.request, _CANCELLED)
            if (turn and turn.number is not None) or not self._free.is_set():
                self._sessions.cancel(self.session.id)

    def request(self, request: RequestId | None, method: str, params: Json) -> Callable[[], None] | None:
        """Send the request now, to keep its order.

        If the session has ended, return a function that resumes and sends.
        """

        def send() -> None:
            with self._lock:
                sent = self._sessions.request(self.session.id, method, self._inward.message(params))
                self._requests[sent.id] = request

        try:
            if self._pump and self._pump.is_alive():
                send()
                return None
        except Problem as problem:
            if problem.code != "session_ended":
                raise
        return partial(self._revived, send)

    def close(self) -> None:
        self._closed = True
        self._sessions.close(self.session.id)
        if self._own not in (None, self.session.id):
            self._sessions.close(str(self._own))
        if self._pump:
            self._pump.join()

    def leave(self) -> None:
        """Close the session if this relay opened it. One that was already open is left to whoever opened it."""
        self._closed = True
        if self._own:
            self._sessions.close(self._own)
        if self._own != self.session.id:
            if self._turn:
                self.cancel()
        elif self._pump:
            self._pump.join()

    # From the log

    def _follow(self, place: _Place) -> None:
        detail = "The session has ended."
        try:
            for event in self._sessions.events(place.session.id, after=place.last):
                self._hear(event, place)
                place.last = event.id
        except Problem as problem:
            detail = problem.detail
        finally:
            with self._lock:
                unanswered, self._requests = list(self._requests.values()), {}
                if self._turn and self._turn.number is not None:
                    unanswered.append(self._turn.request)
                    self._turn = None
            self._free.set()
            for request in unanswered:
                self._reply(request, _failure(detail))

    def _hear(self, event: Event, place: _Place) -> None:
        kind, data, past = event.type, event.data, place.in_past
        place.in_past &= not history.is_past(event, place.session)
        place.in_replay &= kind != events.TURN_STARTED
        change = self._choices.hear(event)
        if kind == events.RECEIVED and "id" not in data:
            stale = (past or place.in_replay) and history.is_spoken(event)
            if not stale and (not past or history.update_of(event)):
                self._editor.send(data | ({"params": self._out(data["params"])} if "params" in data else {}))
        elif kind == events.RECEIVED and "method" not in data:
            if data["id"] == self._prompt_id:
                self._last_reply = data
            with self._lock:
                if data["id"] in self._requests:
                    self._reply(self._requests.pop(data["id"]), data)
                elif change:
                    self._update(change)
        elif past:
            return
        elif kind == events.SENT and data.get("method") == "session/prompt":
            self._prompt_id, self._last_reply = data["id"], {}
            for update in () if self._is_prompting() else history.prompted(event):
                self._update(self._outward.message(update))
        elif kind == events.PERMISSION_REQUESTED and data["ask"]:
            self._ask(place.session.id, data["permission"], data["request"])
        elif kind == events.TURN_STARTED:
            self._free.clear()
        elif kind == events.TURN_ENDED:
            self._end_turn(data)
        elif kind in (events.STDERR, events.NOISE):
            terminal.note(data["text"])

    def _is_prompting(self) -> bool:
        """Whether the turn that runs is this editor's."""
        with self._lock:
            return self._turn is not None and self._turn.number is not None

    def _ask(self, session_id: str, permission: int, request: Any) -> None:
        # In a turn that another client began, the request may have been answered long ago.
        if self._is_prompting() or any(
            question.permission == permission for question in self._sessions.get(session_id).questions
        ):
            answer = partial(self._answer, session_id, permission)
            self._editor.ask("session/request_permission", self._out(request), answer)

    def _answer(self, session_id: str, permission: int, reply: Json) -> None:
        chosen = member(reply, "result", "outcome", "optionId")
        # An answer that was not on offer counts as none. One that comes too late does no harm.
        for option in (chosen, None):
            with suppress(Problem):
                self._sessions.answer(session_id, permission, option)
                return

    def _end_turn(self, ending: Json) -> None:
        with self._lock:
            turn = self._turn
            ours = turn is not None and turn.number == ending["turn"]
        try:
            self._sync(push=False)
        except (Problem, OSError) as error:
            self._tell(f"The agent's changes were not copied to your folder. {error}")
        for note in self._branch.update(self.session.id, f"pinfold/{self.id}") if self._branch else ():
            self._tell(note)
        self._free.set()
        if turn is None or not ours:
            return
        reply = self._last_reply
        if ending["outcome"] == TurnOutcome.CANCELLED and ending["stop_reason"] != "cancelled":
            reply = _CANCELLED
        elif ending["outcome"] not in (TurnOutcome.COMPLETED, TurnOutcome.CANCELLED) and "error" not in reply:
            reply = _failure(ending["detail"])
        self._turn = None
        self._reply(turn.request, reply)

    def _sync(self, *, push: bool) -> None:
        with self._syncing:
            notes = self._mirror.sync(push=push)
        for note in notes:
            self._tell(note)

    def _tell(self, text: str) -> None:
        content = {"type": "text", "text": f"\n\n[pinfold] {text}\n\n"}
        self._update({"sessionUpdate": "agent_message_chunk", "content": content})

    def _update(self, update: Json) -> None:
        self._editor.send(framing.notification("session/update", {"sessionId": self.id, "update": update}))
