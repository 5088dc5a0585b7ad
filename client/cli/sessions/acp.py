"""`pinfold acp`: an ACP agent on stdio, which relays each of its client's sessions to an agent in a sandbox."""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from pinfold.cli import terminal
from pinfold.cli.labels import Label
from pinfold.cli.sandboxes.options import Env, Secret
from pinfold.cli.sessions import chat, ledger, opening
from pinfold.cli.sessions.editor import Editor
from pinfold.cli.sessions.git.following import FollowingBranch
from pinfold.cli.sessions.mirror import Mirror
from pinfold.cli.sessions.opening import Terms
from pinfold.cli.sessions.relay import Relay
from pinfold.cli.terminal import Json as JsonFlag
from pinfold.client import Client
from pinfold.protocols.acp import framing
from pinfold.protocols.acp.conversation import PROTOCOL_VERSION
from pinfold.protocols.acp.framing import Json, Lines, Message, Noise, member
from pinfold.protocols.api.sessions import Session
from pinfold.protocols.problems import Problem, invalid
from pinfold.protocols.version import VERSION

UNATTENDED_SECONDS = 60
#: Conversations in one reply to `session/list`.
PAGE = 50
RESOURCE_NOT_FOUND = -32002
_READ_BYTES = 64 * 1024


def acp(
    agent: str,
    git: Annotated[
        bool, typer.Option("--git", help="Send the folder's history, and bring commits back as a branch.")
    ] = False,
    depth: Annotated[int | None, typer.Option(min=1, help="With --git: send only this many commits.")] = None,
    label: Label = None,
    env: Env = None,
    secret: Secret = None,
    unattended_seconds: Annotated[
        int, typer.Option(min=1, help="If this process is killed, its sessions end after this long.")
    ] = UNATTENDED_SECONDS,
    as_json: JsonFlag = False,
) -> None:
    """Act as an ACP agent on stdio. The client's folder is copied to a sandbox, and mirrored at each turn."""
    if depth and not git:
        raise invalid("--depth", "needs --git")
    terms = {**opening.terms_of(label, env, secret), "unattended_seconds": unattended_seconds}
    chat.leave_on_hangup()
    with Client() as client:
        following = partial(FollowingBranch, client, depth=depth) if git else lambda _: None
        bridge, lines = _Bridge(client, agent, terms, following), Lines()
        try:
            while not lines.overflowed and (data := os.read(sys.stdin.fileno(), _READ_BYTES)):
                for line in lines.feed(data):
                    bridge.hear(line)
            for line in lines.finish():
                bridge.hear(line)
        finally:
            bridge.leave()
    if lines.overflowed:
        raise Problem(413, "too_large", f"The client sent a line of over {framing.MAX_LINE_BYTES:,} bytes.")


def _cwd(params: object) -> Path:
    if not isinstance(cwd := member(params, "cwd"), str) or not cwd.startswith("/") or "\0" in cwd:
        raise invalid("cwd", "must be the absolute path of a folder")
    if member(params, "mcpServers"):
        terminal.note(
            "pinfold: the client's MCP servers are not passed on. Grant tools to the agent instead."
        )
    return Path(cwd)


class _Bridge:
    def __init__(
        self, client: Client, agent: str, terms: Terms, following: Callable[[Path], FollowingBranch | None]
    ) -> None:
        self._client, self._agent, self._terms, self._editor = client, agent, terms, Editor()
        self._following = following
        #: Two loads of one conversation must not both resume it.
        self._loading: dict[str, threading.Lock] = {}
        self._relays: dict[str, Relay] = {}
        self._workers: list[threading.Thread] = []
        self._leaving = False

    def hear(self, line: bytes) -> None:
        try:
            message = framing.parse(line)
        except Noise as noise:
            if line.strip():
                self._editor.send(framing.error(None, framing.PARSE_ERROR, f"The line {noise}."))
            return
        if message.method is None:
            self._editor.answered(message)
        else:
            self._guarded(message, partial(self._dispatch, message))

    def _guarded(self, message: Message, work: Callable[[], object]) -> None:
        """Do the work. If it raises, answer the request with an error."""
        try:
            work()
            return
        except Problem as problem:
            code = framing.INVALID_PARAMS if problem.status in (404, 422) else framing.INTERNAL_ERROR
            detail = problem.detail
        except Exception as error:
            terminal.note(traceback.format_exc())
            code, detail = framing.INTERNAL_ERROR, str(error)
        if "id" in message.body:
            self._editor.send(framing.error(message.id, code, detail))

    def _start(self, message: Message, work: Callable[[], object]) -> None:
        """Do the work in a new thread, so that the reader stays free to receive a cancel."""
        worker = threading.Thread(target=self._guarded, args=(message, work), daemon=True)
        self._workers = [*filter(threading.Thread.is_alive, self._workers), worker]
        worker.start()

    def _dispatch(self, message: Message) -> None:
        method, params = str(message.method), message.body.get("params", {})
        name = member(params, "sessionId")
        relay = self._relays.get(name) if isinstance(name, str) else None
        if "id" not in message.body:
            if relay and method == "session/cancel":
                relay.cancel()
        elif method == "initialize":
            self._editor.send(framing.result(message.id, self._greeting()))
        elif method == "session/new":
            self._start(message, partial(self._open, message))
        elif method in ("session/load", "session/resume"):
            self._start(message, partial(self._load, message))
        elif method == "session/list":
            self._start(message, partial(self._list, message))
        elif name is None:
            self._editor.send(framing.error(message.id, framing.METHOD_NOT_FOUND, "Method not found"))
        elif relay is None:
            raise invalid(
                "sessionId", "is not a session that this process opened; call session/new or session/load"
            )
        elif method == "session/prompt":
            self._start(message, relay.begin_turn(message.id, params.get("prompt")))
        elif method == "session/close":
            self._start(message, partial(self._close, message, self._relays.pop(name)))
        elif slow := relay.request(message.id, method, params):
            self._start(message, slow)

    def _greeting(self) -> Json:
        """Build the reply to `initialize`.

        No sandbox exists yet, so the capabilities come from conformance evidence.
        """
        agent = self._client.agents.get(self._agent)
        declared = self._client.profiles.get(agent.harness).declared
        kinds = {
            "image": "prompt_image",
            "audio": "prompt_audio",
            "embeddedContext": "prompt_embedded_context",
        }
        return {
            "protocolVersion": PROTOCOL_VERSION,
            "agentCapabilities": {
                "promptCapabilities": {kind: name in declared for kind, name in kinds.items()},
                "loadSession": True,
                "sessionCapabilities": {"close": {}, "list": {}, "resume": {}},
            },
            "agentInfo": {"name": "pinfold", "title": agent.name, "version": VERSION},
            "authMethods": [],
            "_meta": {"pinfold": {name: name in declared for name in ("steering", "interrupt", "subagents")}},
        }

    def _open(self, message: Message) -> None:
        branch = self._following(cwd := _cwd(message.body.get("params")))
        mirror = Mirror(self._client, self._agent, cwd, self._terms, branch.history if branch else None)
        relay = Relay(self._client, self._editor, mirror, self._terms, mirror.session.id, branch)
        self._adopt(relay, relay.begin(message.id))

    def _adopt(self, relay: Relay, start: Callable[[], None]) -> None:
        self._relays[relay.id] = relay
        try:
            if self._leaving:
                relay.leave()
            start()
        except Exception:
            self._relays.pop(relay.id, None)
            with suppress(Problem):
                relay.leave()
            raise

    def _newest(self, name: str) -> Session | None:
        try:
            return opening.newest(self._client, name)
        except Problem as problem:
            if problem.status in (404, 422):
                return None
            raise

    def _load(self, message: Message) -> None:
        params, replay = message.body.get("params"), message.method == "session/load"
        cwd = _cwd(params)
        if not isinstance(name := member(params, "sessionId"), str) or not name.isidentifier():
            return self._not_found(message, name)
        with self._loading.setdefault(name, threading.Lock()):
            if relay := self._relays.get(name):
                if relay.cwd != cwd:
                    raise invalid(
                        "cwd", f"must be {relay.cwd}, where this session is open; or close it first"
                    )
                return relay.load(message.id, replay=replay)
            if (session := self._newest(name)) is None:
                return self._not_found(message, name)
            if session.agent != (agent := self._client.agents.get(self._agent).name):
                raise invalid("sessionId", f"is a conversation with {session.agent}, and this is {agent}")
            mirror = Mirror(self._client, session, cwd)
            relay = Relay(self._client, self._editor, mirror, self._terms, name, self._following(cwd))
            try:
                self._adopt(relay, partial(relay.load, message.id, replay=replay))
            except Problem as problem:
                # Clients take "invalid params" to mean that the session is gone, and quietly start a new one.
                raise Problem(409, problem.code, problem.detail) from None

    def _not_found(self, message: Message, name: object) -> None:
        detail = (
            f"There is no session {name!r}. It may have been deleted, or have passed the daemon's retention."
        )
        self._editor.send(framing.error(message.id, RESOURCE_NOT_FOUND, detail))

    def _list(self, message: Message) -> None:
        """Answer `session/list`.

        The local ledger knows each conversation's folder, and the daemon whether it exists.
        """
        params = message.body.get("params")
        folder = None if member(params, "cwd") is None else _cwd(params)
        cursor = member(params, "cursor")
        if cursor is not None and not (isinstance(cursor, str) and cursor.isdecimal() and len(cursor) < 20):
            raise invalid("cursor", "must be the nextCursor of an earlier reply")
        found: list[Json] = []
        result: Json = {"sessions": found}
        for entry in ledger.recent(self._client.agents.get(self._agent).name, folder):
            if (cursor and entry.used > int(cursor)) or self._newest(entry.conversation) is None:
                continue
            if len(found) == PAGE:
                result["nextCursor"] = str(entry.used)
                break
            found.append(
                {
                    "sessionId": entry.conversation,
                    "cwd": str(folder or entry.folder),
                    "title": entry.title,
                    "updatedAt": datetime.fromtimestamp(entry.used / 1e9, UTC).isoformat(timespec="seconds"),
                }
            )
        self._editor.send(framing.result(message.id, result))

    def _close(self, message: Message, relay: Relay) -> None:
        relay.close()
        self._editor.send(framing.result(message.id, {}))

    def leave(self) -> None:
        self._leaving = True
        for relay in list(self._relays.values()):
            with suppress(Problem):
                relay.leave()
        for worker in self._workers:
            worker.join()
