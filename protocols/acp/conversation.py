"""The client's side of one ACP session, with bytes and time passed in.

Invariants:

- `records` holds every line of both directions in the order it was seen, whatever the line is.
- At most one turn is open. It ends here only by the reply to its own prompt, once. A turn that is open when
  the sandbox dies is ended by `events.last_records`, from the stored state.
- Each request of the agent is answered once, with its own id.
- Every wait has a deadline. The first `end` stands.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from pinfold.protocols.acp import events, framing, handshake
from pinfold.protocols.acp.events import End, Reason, Record, TurnOutcome
from pinfold.protocols.acp.framing import Json, Lines, Message, Noise, RequestId, dump, member
from pinfold.protocols.acp.handshake import Handshake, Opened, Refused, Request
from pinfold.protocols.acp.pins import Permissions, Pins
from pinfold.protocols.endings import duration
from pinfold.protocols.problems import Problem, invalid, not_found

PROTOCOL_VERSION = handshake.PROTOCOL_VERSION
#: A longer line of stderr is recorded in pieces. A longer line of stdout that is not JSON-RPC is cut.
MAX_TEXT_BYTES = 64 * 1024
MAX_DETAIL_CHARACTERS = 1000
MAX_OPEN_PERMISSIONS = 64
#: So many lines are checked together. If one of them is no plain notification, each is parsed by itself.
BURST_LINES = 50
MAX_OPTIONS = 32
MAX_UNREAD_BYTES = 2 * framing.MAX_LINE_BYTES

_PREFERRED = {
    Permissions.ALLOW: ("allow_once", "allow_always"),
    Permissions.DENY: ("reject_once", "reject_always"),
}


@dataclass(frozen=True, slots=True)
class Bounds:
    handshake_seconds: float = 120
    #: How long an agent has to answer a cancel, or to exit once its stdin is closed.
    grace_seconds: float = 5
    max_events: int = 2_000_000
    max_log_bytes: int = 512 * 1024 * 1024


@dataclass(slots=True)
class _Turn:
    request_id: int
    deadline: float
    #: Set once the turn has been told to stop. This is then its outcome, whatever the agent answers.
    stopped: TurnOutcome | None = None


@dataclass(frozen=True, slots=True)
class Question:
    """A permission request that waits for the user."""

    request_id: RequestId
    title: str
    options: list[dict[str, str]]


def _brief(value: Any) -> str:
    """Shorten and clean a value from the agent, so that it can be stored and shown outside the raw log."""
    text = value if isinstance(value, str) else dump(value)
    return text[:MAX_DETAIL_CHARACTERS].encode(errors="replace").decode()


def _options(params: Any) -> list[dict[str, str]]:
    offered = member(params, "options")
    return [
        {"option_id": key, "name": _brief(option.get("name", key)), "kind": _brief(option.get("kind", ""))}
        for option in (offered[:MAX_OPTIONS] if isinstance(offered, list) else [])
        if isinstance(key := member(option, "optionId"), str) and key == _brief(key)
    ]


class Conversation:
    def __init__(
        self, pins: Pins, bounds: Bounds, mcp_servers: Callable[[Json], list[Json]], now: float
    ) -> None:
        #: `records` is to be logged, and `unsent` is to be written to the agent. The caller empties both.
        self.records: list[Record] = []
        self.unsent = bytearray()
        self.ready = False
        self.turns = 0
        self.questions: dict[int, Question] = {}
        #: Once set, stdin is to be closed; `kill` follows at once or after the grace period.
        self.end: End | None = None
        self.kill = False

        self._pins, self._bounds = pins, bounds
        self._stdout, self._stderr = Lines(), b""
        self._turn: _Turn | None = None
        self._handshake = Handshake(pins.agent_session, mcp_servers)
        self._session_id: str | None = None
        self._next_id = self._permissions = self._events = self._log_bytes = 0
        self._started = self._handshake_began = self._active = self._attended = now
        self._kill_at = 0.0
        hello = self._handshake.begin()
        self._handshake_id = self._ask(hello.method, hello.params)

    @property
    def open_turn(self) -> int | None:
        return self.turns if self._turn else None

    # Saving and restoring, for a restart of the daemon.

    @property
    def unheard_stdout(self) -> int:
        """The number of bytes in an unfinished line of stdout. They are in no record and no snapshot."""
        return self._stdout.waiting

    @property
    def unheard_stderr(self) -> int:
        return len(self._stderr)

    def snapshot(self, now: float) -> dict[str, Any]:
        """Return the state, in named parts. A part that may be large stays the same object until it changes."""
        turn, shake = self._turn, self._handshake
        small = {
            "ids": [self.turns, self._next_id, self._handshake_id, self._permissions],
            "log": [self._events, self._log_bytes],
            "ready": self.ready,
            "handshake": [shake.method, shake.openings_refused, shake.logins_tried],
            "turn": turn and [turn.request_id, turn.deadline - now, turn.stopped],
            "idle": now - self._active,
            "end": self.end and [self.end.reason, self.end.detail, self.end.turn],
            "kill": self.kill,
            "grace": self._kill_at - now,
        }
        parts: dict[str, Any] = {
            "conversation": small,
            "initialized": shake.initialized,
            "session_id": self._session_id,
        }
        parts |= {f"question {number}": question for number, question in self.questions.items()}
        return {key: part for key, part in parts.items() if part is not None}

    def restore(self, parts: Mapping[str, Any], unsent: bytes, age: float, now: float) -> None:
        """Restore a snapshot that has been through JSON, `age` seconds after the agent's start.

        Only the session's total time kept running meanwhile. The other deadlines were paused, since an agent is not
        late if nobody was reading its answer.
        """
        small = parts["conversation"]
        self.records, self.unsent = [], bytearray(unsent)
        self.turns, self._next_id, self._handshake_id, self._permissions = small["ids"]
        self._events, self._log_bytes = small["log"]
        self.ready, self.kill = small["ready"], small["kill"]
        shake = self._handshake
        shake.initialized, self._session_id = parts.get("initialized"), parts.get("session_id")
        before_logins = ["session/new" if shake.initialized else "initialize", 0, 0]
        shake.method, shake.openings_refused, shake.logins_tried = small.get("handshake", before_logins)
        self._started, self._active, self._kill_at = now - age, now - small["idle"], now + small["grace"]
        self._handshake_began = self._attended = now
        if turn := small["turn"]:
            self._turn = _Turn(turn[0], now + turn[1], turn[2] and TurnOutcome(turn[2]))
        if end := small["end"]:
            self.end = End(Reason(end[0]), end[1], TurnOutcome(end[2]))
        asked = ((key.partition(" "), part) for key, part in parts.items())
        self.questions = dict(
            sorted((int(n), Question(**part)) for (noun, _, n), part in asked if noun == "question")
        )

    # What the user does.

    def prompt(self, blocks: list[Json], now: float) -> int:
        self._require_ready(now)
        if self._turn:
            detail = f"Turn {self.turns} is still running. Wait for its turn.ended event, or cancel it."
            raise Problem(409, "turn_in_progress", detail)
        self.turns += 1
        self.record(events.TURN_STARTED, dump({"turn": self.turns}))
        request_id = self._ask("session/prompt", {"sessionId": self._session_id, "prompt": blocks})
        self._turn = _Turn(request_id, now + self._pins.turn_seconds)
        return self.turns

    def cancel(self, now: float, outcome: TurnOutcome = TurnOutcome.CANCELLED) -> None:
        if self._turn and not self._turn.stopped and not self.end:
            self._turn.stopped, self._turn.deadline = outcome, now + self._bounds.grace_seconds
            self._send(framing.notification("session/cancel", {"sessionId": self._session_id}))
            self._drop_questions()

    def answer(self, permission: int, option_id: str | None, now: float) -> None:
        if permission not in self.questions:
            if not 0 < permission <= self._permissions:
                raise not_found("permission request", str(permission))
            raise Problem(409, "already_answered", f"Permission request {permission} is no longer open.")
        offered = [option["option_id"] for option in self.questions[permission].options]
        if option_id is not None and option_id not in offered:
            raise invalid("option_id", f"must be null or one of {offered}")
        self._active = now
        self._resolve(permission, self.questions.pop(permission).request_id, option_id, "user")

    def request(self, method: str, params: Json, now: float) -> int:
        """Send the agent a request, and return its id. The reply is logged like any other message."""
        self._require_ready(now)
        return self._ask(method, {**params, "sessionId": self._session_id})

    def access(self, what: Json, now: float) -> None:
        """Record that someone is about to use the sandbox beside the agent. The agent need not be ready."""
        self._require_open(now)
        self.record(events.ACCESSED, dump(what))

    def note_people(self, used_at: float, attended_at: float) -> None:
        """Note when someone last worked beside the agent, and when someone last read the session's events."""
        self._active, self._attended = max(self._active, used_at), max(self._attended, attended_at)

    def close(self, now: float, end: End = events.CLOSED) -> None:
        """Begin to close the session. The agent has the grace period to finish what is in flight."""
        if not self.end:
            self._drop_questions()
            self.end, self._kill_at = self.end or end, now + self._bounds.grace_seconds

    def _require_ready(self, now: float) -> None:
        if not (self.ready or self.end):
            raise Problem(409, "session_not_ready", "The agent is still starting. Try again shortly.")
        self._require_open(now)

    def _require_open(self, now: float) -> None:
        if self.end:
            raise events.ended(self.end.detail)
        if self._full():
            raise events.ended("The session's log is full.")
        self._active = now

    # What time does.

    @property
    def deadline(self) -> float:
        """When `tick` next has something to do."""
        if self.end:
            return float("inf") if self.kill else self._kill_at
        return min(self._started + self._pins.total_seconds, self._phase_deadline(), self._reader_deadline())

    def _reader_deadline(self) -> float:
        return self._attended + (self._pins.unattended_seconds or float("inf"))

    def _phase_deadline(self) -> float:
        if not self.ready:
            return self._handshake_began + self._bounds.handshake_seconds
        return self._turn.deadline if self._turn else self._active + self._pins.idle_seconds

    def tick(self, now: float) -> None:
        if now < self.deadline:
            return
        if self.end:
            self.kill = True
        elif (unattended := self._pins.unattended_seconds) and now >= self._reader_deadline():
            detail = f"Nobody read the session's events for {duration(unattended)}."
            self.close(now, End(Reason.IDLE_TIMEOUT, detail, TurnOutcome.CANCELLED))
        elif now < self._phase_deadline():
            detail = f"The session reached its limit of {duration(self._pins.total_seconds)}."
            self.close(now, End(Reason.TOTAL_TIMEOUT, detail, TurnOutcome.TIMEOUT))
        elif not self.ready:
            step, seconds = self._handshake.method, self._bounds.handshake_seconds
            self._fail(Reason.HANDSHAKE_FAILED, f"The agent did not answer {step} in {seconds:g} s.")
        elif not self._turn:
            detail = f"The session was idle for {duration(self._pins.idle_seconds)}."
            self.close(now, End(Reason.IDLE_TIMEOUT, detail))
        elif not self._turn.stopped:
            self.cancel(now, TurnOutcome.TIMEOUT)
        else:
            detail = f"The agent did not answer a cancel in {self._bounds.grace_seconds:g} s, and was killed."
            self._fail(Reason.UNRESPONSIVE, detail, self._turn.stopped)

    def _fail(self, reason: Reason, detail: str, turn: TurnOutcome = TurnOutcome.FAILED) -> None:
        self.end, self.kill = self.end or End(reason, detail, turn), True

    # What the agent does. Empty data is the end of that stream.

    def stdout(self, data: bytes, now: float) -> None:
        lines = self._stdout.feed(data) if data else self._stdout.finish()
        for start in range(0, len(lines), BURST_LINES):
            if not self._record_burst(burst := lines[start : start + BURST_LINES]):
                for line in burst:
                    if self._full():
                        return
                    self._hear(line, now)
        if self._stdout.overflowed:
            limit = framing.MAX_LINE_BYTES
            self._fail(Reason.OUTPUT_LIMIT, f"The agent wrote a line of more than {limit:,} bytes.")

    def _record_burst(self, lines: list[bytes]) -> bool:
        """Record the lines all at once, if they are only notifications and the log has room for them."""
        bounds, size = self._bounds, sum(map(len, lines))
        fits = (
            self._events + len(lines) <= bounds.max_events and self._log_bytes + size <= bounds.max_log_bytes
        )
        if not (texts := fits and framing.plain_notifications(lines)):
            return False
        self.records += zip(repeat(events.RECEIVED), texts)
        self._events += len(texts)
        self._log_bytes += len("".join(texts).encode())
        return True

    def _hear(self, line: bytes, now: float) -> None:
        if not line.strip():
            # Blank lines are not worth recording, but a flood of them must still count against the limits.
            self._events += 1
            self._log_bytes += len(line)
            return
        try:
            message = framing.parse(line)
        except Noise as noise:
            text = line[:MAX_TEXT_BYTES].decode(errors="replace")
            self.record(events.NOISE, dump({"text": text, "reason": f"The line {noise}."}))
        else:
            self.record(events.RECEIVED, message.text)
            if "id" in message.body:
                self._receive(message, now)

    def stderr(self, data: bytes) -> None:
        *lines, self._stderr = (self._stderr + data).split(b"\n")
        if len(self._stderr) > (MAX_TEXT_BYTES if data else 0):
            lines.append(self._stderr)
            self._stderr = b""
        for line in lines:
            if self._full():
                return
            self.record(events.STDERR, dump({"text": line.decode(errors="replace")}))

    def record(self, kind: str, data: str) -> None:
        self.records.append((kind, data))
        self._events += 1
        self._log_bytes += len(data) if data.isascii() else len(data.encode())

    def _full(self) -> bool:
        if self._events >= self._bounds.max_events:
            limit = f"{self._bounds.max_events:,} events"
        elif self._log_bytes >= self._bounds.max_log_bytes:
            limit = f"{self._bounds.max_log_bytes:,} bytes"
        else:
            return False
        self._fail(Reason.OUTPUT_LIMIT, f"The session's log reached its limit of {limit}.")
        return True

    def _receive(self, message: Message, now: float) -> None:
        if message.method == "session/request_permission" and message.id is not None:
            self._permit(message.id, message.body.get("params"))
        elif message.method is not None:
            self._send(framing.error(message.id, framing.METHOD_NOT_FOUND, "Method not found"))
        elif not self.ready:
            if message.id == self._handshake_id and not self.end:
                self._shake(message.body, now)
        elif self._turn and message.id == self._turn.request_id:
            self._end_turn(self._turn, message.body, now)

    def _shake(self, reply: Json, now: float) -> None:
        match self._handshake.hear(reply):
            case Request(method, params):
                self._handshake_id = self._ask(method, params)
            case Refused(detail, said):
                self._fail(Reason.HANDSHAKE_FAILED, detail + _brief(said))
            case Opened(session_id, facts):
                self.record(events.READY, dump(facts))
                self.ready, self._session_id, self._active = True, session_id, now
                self._handshake.initialized = {}  # The reply may be large, and is in the log now.

    def _end_turn(self, turn: _Turn, reply: Json, now: float) -> None:
        self._drop_questions()
        stop_reason, detail = member(reply, "result", "stopReason"), None
        if isinstance(stop_reason, str):
            stop_reason = _brief(stop_reason)
            outcome = TurnOutcome.CANCELLED if stop_reason == "cancelled" else TurnOutcome.COMPLETED
        else:
            stop_reason, outcome = None, TurnOutcome.FAILED
            detail = _brief(member(reply, "error", "message") or "The agent's reply has no stopReason.")
        if turn.stopped is TurnOutcome.TIMEOUT:
            detail = f"The turn reached its limit of {duration(self._pins.turn_seconds)}."
        self.record(*events.turn_ended(self.turns, turn.stopped or outcome, stop_reason, detail))
        self._turn, self._active = None, now

    def _permit(self, request_id: RequestId, params: Any) -> None:
        self._permissions += 1
        number, options, policy = self._permissions, _options(params), self._pins.permissions
        stopping = self.end or (self._turn and self._turn.stopped)
        asking = policy is Permissions.ASK and not stopping and len(self.questions) < MAX_OPEN_PERMISSIONS
        self.record(
            events.PERMISSION_REQUESTED, dump({"permission": number, "request": params, "ask": asking})
        )
        if asking:
            title = _brief(member(params, "toolCall", "title") or "")
            self.questions[number] = Question(request_id, title, options)
        elif stopping or policy is Permissions.ASK:
            self._resolve(number, request_id, None, "daemon")
        else:
            fitting = (o["option_id"] for kind in _PREFERRED[policy] for o in options if o["kind"] == kind)
            self._resolve(number, request_id, next(fitting, None), "policy")

    def _resolve(self, number: int, request_id: RequestId, option_id: str | None, by: str) -> None:
        self.record(
            events.PERMISSION_RESOLVED, dump({"permission": number, "option_id": option_id, "by": by})
        )
        outcome = (
            {"outcome": "cancelled"} if option_id is None else {"outcome": "selected", "optionId": option_id}
        )
        self._send(framing.result(request_id, {"outcome": outcome}))

    def _drop_questions(self) -> None:
        questions, self.questions = self.questions, {}
        for number, question in questions.items():
            self._resolve(number, question.request_id, None, "daemon")

    def _ask(self, method: str, params: Json) -> int:
        request_id, self._next_id = self._next_id, self._next_id + 1
        self._send(framing.request(request_id, method, params))
        return request_id

    def _send(self, message: Json) -> None:
        if self.end:
            return
        if len(self.unsent) > MAX_UNREAD_BYTES:
            return self._fail(Reason.UNRESPONSIVE, "The agent stopped reading its input, and was killed.")
        self.record(events.SENT, text := dump(message))
        self.unsent += text.encode() + b"\n"
