"""The rules that a session's log must follow to pass conformance. A live session is more lenient.

All but `declared_capabilities` are read from the log alone, so anyone who has it can judge it again.
"""

from collections.abc import Iterable
from typing import Any

from pinfold.protocols.acp import events
from pinfold.protocols.acp.framing import Json, dump, member
from pinfold.protocols.acp.pins import WRITABLE
from pinfold.protocols.api.harnesses import Rule

RULES = {
    "framing": "Every line on stdout is a JSON-RPC 2.0 message.",
    "one_handshake": "initialize and session/new are each answered once, with version 1 and a session id.",
    "handshake_first": "Nothing precedes the reply to initialize, and no turn output that to session/new.",
    "correlated_replies": "Every reply answers a request that is open.",
    "one_terminal": "Every prompt is answered exactly once.",
    "stop_reason": "A plain prompt succeeds, and every turn that succeeds has one of ACP's stop reasons.",
    "output_within_turn": "Messages, thoughts, plans and tool calls come only while a turn is open.",
    "own_session": "Every update names the session that session/new gave.",
    "unique_tool_ids": "No two tool calls of a session have one id.",
    "correlated_tool_ids": "Every tool_call_update names an earlier tool_call.",
    "declared_capabilities": "What initialize declares is served when it is tried.",
    "posture": "The sandbox had the contract's user, mounts and privileges, as seen from outside.",
}
#: The image contract, in the terms of a sandbox's posture.
POSTURE = {
    "user": 65532,
    "capabilities": 0,
    "no_new_privileges": True,
    "seccomp": True,
    "read_only_root": True,
    "namespaces": ["cgroup", "ipc", "mnt", "net", "pid", "user", "uts"],
    "interfaces": ["lo"],
    "writable": sorted(WRITABLE),
}
STOP_REASONS = ("end_turn", "max_tokens", "max_turn_requests", "refusal", "cancelled")
#: The first turns carry plain text. Later ones try capabilities, and may end in an error.
PLAIN_TURNS = 2
MAX_QUOTE = 200

_HANDSHAKE = ("initialize", "session/new")
# Other updates, such as a list of commands, describe the session and may come at any time.
_TURN_OUTPUT = ("agent_message_chunk", "agent_thought_chunk", "plan", "tool_call", "tool_call_update")


def quote(value: Any) -> str:
    """Quote a value from the harness as short ASCII JSON."""
    text = dump(value)
    return text if len(text) <= MAX_QUOTE else f"{text[:MAX_QUOTE]}..."


class _Reader:
    def __init__(self) -> None:
        #: The first breach of each rule.
        self.breaches: dict[str, str] = {}
        self._methods: dict[Any, str] = {}
        self._open: dict[Any, str] = {}
        self._answered: set[str] = set()
        self._session: str | None = None
        self._named: set[str] = set()
        self._tools: set[str] = set()
        self._turns = 0
        self._ready = self._attested = False

    def breach(self, rule: str, detail: str) -> None:
        self.breaches.setdefault(rule, detail)

    def read(self, kind: str, data: Json) -> None:
        if kind == events.NOISE:
            self.breach("framing", f"{data['reason']} Log to stderr instead: {quote(data['text'])}")
        elif kind == events.SENT and "method" in data and "id" in data:
            self._open[data["id"]] = self._methods[data["id"]] = data["method"]
            self._turns += data["method"] == "session/prompt"
        elif kind == events.RECEIVED:
            if data.get("jsonrpc") != "2.0":
                self.breach("framing", f'A message lacks "jsonrpc": "2.0": {quote(data)}')
            if "method" in data:
                self._call(data)
            else:
                self._reply(data)
        elif kind == events.STARTED:
            self._posture(data["posture"])
        elif kind == events.READY:
            self._ready, self._session = True, data["session"]["sessionId"]
        elif kind == events.TURN_ENDED and data["outcome"] == events.TurnOutcome.TIMEOUT:
            self.breach("one_terminal", f"Turn {data['turn']} was not answered in time. {data['detail']}")
        elif kind == events.ENDED:
            self._end(data["detail"])

    def _posture(self, posture: Json) -> None:
        self._attested = True
        for name, wanted in POSTURE.items():
            found = sorted(posture[name]) if isinstance(posture.get(name), list) else posture.get(name)
            if found != wanted:
                self.breach("posture", f"{name} was {quote(found)}, not {quote(wanted)}.")

    def _reply(self, reply: Json) -> None:
        method = self._open.pop(reply["id"], None)
        earlier = self._methods.get(reply["id"])
        if method is None and earlier in _HANDSHAKE:
            self.breach("one_handshake", f"{earlier} was answered twice.")
        elif method is None and earlier == "session/prompt":
            self.breach("one_terminal", f"A prompt was answered twice: {quote(reply)}")
        elif method is None:
            self.breach("correlated_replies", f"No open request has this reply's id: {quote(reply)}")
        elif method == "session/prompt" and "error" in reply:
            if self._turns <= PLAIN_TURNS:
                self.breach("stop_reason", f"Turn {self._turns} failed: {quote(reply['error'])}")
        elif method == "session/prompt" and member(reply, "result", "stopReason") not in STOP_REASONS:
            self.breach("stop_reason", f"Turn {self._turns} ended with {quote(reply['result'])}.")
        if method is not None:
            self._answered.add(method)

    def _call(self, message: Json) -> None:
        if "initialize" not in self._answered:
            self.breach("handshake_first", f"{quote(message['method'])} came before initialize was answered.")
        if message["method"] != "session/update":
            return
        self._named.add(quote(member(message, "params", "sessionId")))
        update = member(message, "params", "update")
        kind = member(update, "sessionUpdate")
        # Loading a session replays it, tool calls and all.
        if kind not in _TURN_OUTPUT or "session/load" in self._open.values():
            return
        if not self._ready:
            self.breach("handshake_first", f"{kind} came before session/new was answered.")
        elif "session/prompt" not in self._open.values():
            self.breach("output_within_turn", f"{kind} came after turn {self._turns} was answered.")
        tool = update.get("toolCallId")
        if kind == "tool_call":
            if not isinstance(tool, str) or tool in self._tools:
                self.breach("unique_tool_ids", f"A tool_call's id, {quote(tool)}, is not a new string.")
            self._tools.add(str(tool))
        elif kind == "tool_call_update" and not (isinstance(tool, str) and tool in self._tools):
            self.breach("correlated_tool_ids", f"No tool_call announced the id {quote(tool)}.")

    def _end(self, detail: str) -> None:
        if not self._ready:
            self.breach("one_handshake", detail)
        elif "session/prompt" in self._open.values():
            self.breach("one_terminal", f"Turn {self._turns} was never answered. {detail}")
        elif self._turns < PLAIN_TURNS:
            self.breach("stop_reason", f"The session did not last for {PLAIN_TURNS} turns. {detail}")
        if self._ready and not self._attested:
            self.breach("posture", "The sandbox was never inspected.")
        if self._ready and (others := self._named - {quote(self._session)}):
            self.breach("own_session", f"An update names {min(others)}, not {quote(self._session)}.")


def judge(log: Iterable[tuple[str, Json]], broken_declaration: str | None = None) -> list[Rule]:
    """Check a log, and return every rule with its first breach, if any."""
    reader = _Reader()
    for kind, data in log:
        reader.read(kind, data)
    if broken_declaration:
        reader.breach("declared_capabilities", broken_declaration)
    found = {rule: reader.breaches.get(rule) for rule in RULES}
    return [Rule(name=rule, passed=detail is None, detail=detail) for rule, detail in found.items()]
