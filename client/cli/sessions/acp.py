"""`pinfold acp`: an ACP agent on stdio. Each session that its client opens is a sandboxed one, relayed."""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pinfold.cli import terminal
from pinfold.cli.sessions import chat
from pinfold.cli.sessions.relay import Editor, Relay
from pinfold.cli.terminal import Json as JsonFlag
from pinfold.client import Client
from pinfold.protocols.acp import framing
from pinfold.protocols.acp.conversation import PROTOCOL_VERSION
from pinfold.protocols.acp.framing import Json, Lines, Message, Noise, member
from pinfold.protocols.problems import Problem, invalid
from pinfold.protocols.version import VERSION

_READ_BYTES = 64 * 1024


def acp(agent: str, as_json: JsonFlag = False) -> None:
    """Be an ACP agent on stdio. The client's folder is copied to a sandbox, and mirrored at each turn."""
    chat.leave_on_hangup()
    with Client() as client:
        bridge, lines = _Bridge(client, agent), Lines()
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


class _Bridge:
    def __init__(self, client: Client, agent: str) -> None:
        self._client, self._agent, self._editor = client, agent, Editor()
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
        """Whatever goes wrong, a request is answered."""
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
        """Apart from the reader, which must stay free for a cancel."""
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
        elif name is None or method in ("session/load", "session/resume"):
            self._editor.send(framing.error(message.id, framing.METHOD_NOT_FOUND, "Method not found"))
        elif relay is None:
            raise invalid("sessionId", "is not a session that this process opened; call session/new")
        elif method == "session/prompt":
            self._start(message, relay.begin_turn(message.id, params.get("prompt")))
        elif method == "session/close":
            self._start(message, partial(self._close, message, self._relays.pop(name)))
        else:
            relay.request(message.id, method, params)

    def _greeting(self) -> Json:
        """No sandbox exists yet, so what the agent can take comes from its conformance evidence."""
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
                "sessionCapabilities": {"close": {}},
            },
            "agentInfo": {"name": "pinfold", "title": agent.name, "version": VERSION},
            "authMethods": [],
            "_meta": {"pinfold": {name: name in declared for name in ("steering", "interrupt", "subagents")}},
        }

    def _open(self, message: Message) -> None:
        params: Any = message.body.get("params")
        if not isinstance(cwd := member(params, "cwd"), str) or not cwd.startswith("/") or "\0" in cwd:
            raise invalid("cwd", "must be the absolute path of a folder")
        if params.get("mcpServers"):
            terminal.note(
                "pinfold: the client's MCP servers are not passed on. Grant tools to the agent instead."
            )
        relay = Relay(self._client, self._editor, self._agent, Path(cwd))
        self._relays[relay.id] = relay
        if self._leaving:
            relay.close()
        relay.start(message.id)

    def _close(self, message: Message, relay: Relay) -> None:
        relay.close()
        self._editor.send(framing.result(message.id, {}))

    def leave(self) -> None:
        self._leaving = True
        for relay in list(self._relays.values()):
            with suppress(Problem):
                relay.close()
        for worker in self._workers:
            worker.join()
