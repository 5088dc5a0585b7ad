"""How a session with an agent opens: `initialize`, then a new or a restored conversation, with a login if need be."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pinfold.protocols.acp.capabilities import declared
from pinfold.protocols.acp.framing import AUTHENTICATION_REQUIRED, Json, member
from pinfold.protocols.acp.pins import WORKSPACE

PROTOCOL_VERSION = 1
MAX_LOGINS = 8

#: The method that restores a conversation, by capability. Resuming comes first, since it replays nothing.
_RESTORING = {"session_resume": "session/resume", "session_load": "session/load"}
_BY_KEY = re.compile("api[-_]?key", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Request:
    method: str
    params: Json


@dataclass(frozen=True, slots=True)
class Opened:
    session_id: str
    #: The data of `session.ready`.
    facts: Json


@dataclass(frozen=True, slots=True)
class Refused:
    detail: str
    #: The agent's own words, to follow the detail.
    said: Any = ""


def logins(initialized: Json) -> list[str]:
    """Return the auth methods to try with `authenticate`.

    A method that takes no key may wait for a browser, so it is tried only if it is the only one.
    """
    offered = initialized.get("authMethods")
    usable = {
        name: method
        for method in (offered if isinstance(offered, list) else [])
        if isinstance(name := member(method, "id"), str) and method.get("type") != "terminal"
    }
    by_key = [
        name
        for name, method in usable.items()
        if _BY_KEY.search(name) or member(method, "_meta", "api-key") is not None
    ]
    return (by_key or (list(usable) if len(usable) == 1 else []))[:MAX_LOGINS]


@dataclass(slots=True)
class Handshake:
    #: The agent's id for a conversation to restore.
    earlier: str | None
    mcp_servers: Callable[[Json], list[Json]]
    initialized: Json | None = None
    #: The method of the request that awaits its reply.
    method: str = "initialize"
    openings_refused: int = 0
    logins_tried: int = 0

    def begin(self) -> Request:
        return Request(self.method, {"protocolVersion": PROTOCOL_VERSION, "clientCapabilities": {}})

    def hear(self, reply: Json) -> Request | Opened | Refused:
        result = reply.get("result")
        step = self._after_refusal(reply) if self._is_refusal(reply) else self._after_result(result or {})
        if isinstance(step, Request):
            self.method = step.method
        return step

    def _is_refusal(self, reply: Json) -> bool:
        """Whether the reply is a failure. Agents for an early ACP answer null when there is nothing to say."""
        may_be_null = self.method not in ("initialize", "session/new") and reply.get("result", "") is None
        return "error" in reply or not (may_be_null or isinstance(reply.get("result"), dict))

    def _after_result(self, result: Json) -> Request | Opened | Refused:
        if self.initialized is None:
            if (version := result.get("protocolVersion")) != PROTOCOL_VERSION:
                return Refused(f"Only ACP {PROTOCOL_VERSION} is served. The agent speaks version ", version)
            self.initialized = result
        if self.method in ("initialize", "authenticate"):
            return self._open(self.initialized)
        restored = self.method != "session/new"
        if not isinstance(session_id := self.earlier if restored else result.get("sessionId"), str):
            return Refused("The agent's reply to session/new has no sessionId.")
        facts = {"initialize": self.initialized, "session": result | {"sessionId": session_id}}
        return Opened(session_id, facts | ({"restored_by": self.method} if restored else {}))

    def _after_refusal(self, reply: Json) -> Request | Refused:
        if self.initialized is not None:
            logging_in = self.method == "authenticate"
            if logging_in or member(reply, "error", "code") == AUTHENTICATION_REQUIRED:
                for name in logins(self.initialized)[self.logins_tried :]:
                    self.logins_tried += 1
                    return Request("authenticate", {"methodId": name})
            if self.method in _RESTORING.values():
                self.openings_refused += 1
                return self._open(self.initialized)
        said = member(reply, "error", "message") or reply.get("result")
        return Refused(f"The agent refused {self.method}: ", said)

    def _open(self, initialized: Json) -> Request:
        able = declared(initialized) if self.earlier is not None else []
        ways = [method for capability, method in _RESTORING.items() if capability in able]
        params = {"cwd": WORKSPACE, "mcpServers": self.mcp_servers(initialized)}
        if self.openings_refused < len(ways):
            return Request(ways[self.openings_refused], params | {"sessionId": self.earlier})
        return Request("session/new", params)
