"""One session of `pinfold acp`: its log relayed to the editor, and the editor's requests to the daemon.

Messages keep every field, known or not. Only session ids, request ids and paths are changed.
"""

import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pinfold.cli import terminal
from pinfold.cli.sessions import chat
from pinfold.cli.sessions.mirror import Mirror
from pinfold.client import Client
from pinfold.protocols.acp import events, framing
from pinfold.protocols.acp.events import TurnOutcome
from pinfold.protocols.acp.framing import Json, Message, RequestId, member
from pinfold.protocols.acp.paths import Translation
from pinfold.protocols.acp.pins import WORKSPACE
from pinfold.protocols.api.pages import Event
from pinfold.protocols.problems import Problem

_CANCELLED = {"result": {"stopReason": "cancelled"}}


def _failure(detail: str) -> Json:
    return {"error": {"code": framing.INTERNAL_ERROR, "message": detail}}


class Editor:
    """The ACP client, on stdout."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ids = itertools.count(1)
        self._awaited: dict[RequestId | None, Callable[[Json], None]] = {}

    def send(self, message: Json) -> None:
        data = memoryview(framing.dump(message).encode() + b"\n")
        # Unbuffered: a relay's thread may be here when the interpreter exits.
        with self._lock, suppress(BrokenPipeError):
            while data:
                data = data[os.write(sys.stdout.fileno(), data) :]

    def ask(self, method: str, params: Json, then: Callable[[Json], None]) -> None:
        self._awaited[number := next(self._ids)] = then
        self.send(framing.request(number, method, params))

    def answered(self, reply: Message) -> None:
        if then := self._awaited.pop(reply.id, None):
            then(reply.body)


@dataclass(slots=True)
class _Turn:
    request: RequestId | None
    #: The daemon's, once the prompt is sent.
    number: int | None = None
    cancelled: bool = False


class Relay:
    def __init__(self, client: Client, editor: Editor, agent: str, cwd: Path) -> None:
        self._client, self._sessions, self._editor = client, client.sessions, editor
        self._mirror = Mirror(client, agent, cwd)
        self.id = self._mirror.session.id
        self._inward, self._outward = Translation(str(cwd), WORKSPACE), Translation(WORKSPACE, str(cwd))
        #: Held from sending the daemon something until noting it here, since its answer may be in the log first.
        self._lock = threading.Lock()
        self._syncing = threading.Lock()
        self._turn: _Turn | None = None
        #: The editor's ids, by the daemon's.
        self._requests: dict[RequestId, RequestId | None] = {}
        self._prompt_id: RequestId | None = None
        self._last_reply: Json = {}
        self._pump: threading.Thread | None = None

    def start(self, request: RequestId | None) -> None:
        """Answer `session/new`, and only then pass on what the agent said before its own answer."""
        chat.await_ready(self._client, self._mirror.session)
        log, early = self._sessions.events(self.id), []
        while (event := next(log)).type != events.READY:
            early.append(event)
        self._editor.send(framing.result(request, self._out(event.data["session"])))
        self._pump = threading.Thread(target=self._follow, args=(itertools.chain(early, log),), daemon=True)
        self._pump.start()

    def _out(self, params: Any) -> Any:
        moved = self._outward.message(params)
        return moved | {"sessionId": self.id} if member(moved, "sessionId") is not None else moved

    def _reply(self, request: RequestId | None, reply: Json) -> None:
        self._editor.send({**self._outward.message(reply), "jsonrpc": "2.0", "id": request})

    # From the editor

    def begin_turn(self, request: RequestId | None, prompt: Any) -> Callable[[], None]:
        """Claim the turn now, so that a cancel right behind it finds it. Gives the slow part."""
        with self._lock:
            if self._turn:
                raise Problem(409, "turn_in_progress", "A turn is still running. Wait for it, or cancel it.")
            self._turn = _Turn(request)
            return partial(self._prompt, self._turn, self._inward.message({"prompt": prompt})["prompt"])

    def _prompt(self, turn: _Turn, blocks: Any) -> None:
        try:
            self._sync(push=True)
            with self._lock:
                if not turn.cancelled:
                    turn.number = self._sessions.prompt(self.id, blocks).turn
        finally:
            if turn.number is None:
                self._turn = None
        if turn.number is None:
            self._reply(turn.request, _CANCELLED)

    def cancel(self) -> None:
        with self._lock:
            if turn := self._turn:
                turn.cancelled = True
                if turn.number is not None:
                    self._sessions.cancel(self.id)

    def request(self, request: RequestId | None, method: str, params: Json) -> None:
        with self._lock:
            self._requests[self._sessions.request(self.id, method, self._inward.message(params)).id] = request

    def close(self) -> None:
        self._sessions.close(self.id)
        if self._pump:
            self._pump.join()

    # From the log

    def _follow(self, log: Iterator[Event]) -> None:
        detail = "The session has ended."
        try:
            for event in log:
                self._hear(event.type, event.data)
        except Problem as problem:
            detail = problem.detail
        finally:
            with self._lock:
                unanswered, self._requests = list(self._requests.values()), {}
                if self._turn and self._turn.number is not None:
                    unanswered.append(self._turn.request)
                    self._turn = None
            for request in unanswered:
                self._reply(request, _failure(detail))

    def _hear(self, kind: str, data: Any) -> None:
        if kind == events.RECEIVED and "id" not in data:
            self._editor.send(data | ({"params": self._out(data["params"])} if "params" in data else {}))
        elif kind == events.RECEIVED and "method" not in data:
            if data["id"] == self._prompt_id:
                self._last_reply = data
            with self._lock:
                if data["id"] in self._requests:
                    self._reply(self._requests.pop(data["id"]), data)
        elif kind == events.SENT and data.get("method") == "session/prompt":
            self._prompt_id, self._last_reply = data["id"], {}
        elif kind == events.PERMISSION_REQUESTED and data["ask"]:
            answer = partial(self._answer, data["permission"])
            self._editor.ask("session/request_permission", self._out(data["request"]), answer)
        elif kind == events.TURN_ENDED:
            self._end_turn(data)
        elif kind in (events.STDERR, events.NOISE):
            terminal.note(data["text"])

    def _answer(self, permission: int, reply: Json) -> None:
        chosen = member(reply, "result", "outcome", "optionId")
        # An answer that was not on offer counts as none. One that comes too late does no harm.
        for option in (chosen, None):
            with suppress(Problem):
                self._sessions.answer(self.id, permission, option)
                return

    def _end_turn(self, ending: Json) -> None:
        with self._lock:
            turn = self._turn
        if turn is None or turn.number != ending["turn"]:
            return
        try:
            self._sync(push=False)
        except (Problem, OSError) as error:
            self._tell(f"The agent's changes were not copied to your folder. {error}")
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
        update = {"sessionUpdate": "agent_message_chunk", "content": content}
        self._editor.send(framing.notification("session/update", {"sessionId": self.id, "update": update}))
