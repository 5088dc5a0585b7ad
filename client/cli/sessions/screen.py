"""A session's log as a terminal shows it."""

import json
import shlex
import sys
from typing import Any

from pinfold.cli import terminal
from pinfold.cli.terminal import one_line, safe
from pinfold.protocols.acp import events
from pinfold.protocols.acp.events import TurnOutcome
from pinfold.protocols.acp.framing import member
from pinfold.protocols.api.pages import Event


class Screen:
    """The agent's message goes to stdout, and all else to stderr. With `as_json`, each event is a line."""

    def __init__(self, *, as_json: bool, verbose: bool, replay: bool = False) -> None:
        self.as_json, self._verbose, self._replay = as_json, verbose, replay
        self._mid_line = self._inviting = False
        self._tools: dict[str, object] = {}

    def aside(self, text: str) -> None:
        self._leave_invitation()
        self.end_line()
        terminal.note(text)

    def invite(self, label: str) -> None:
        """Show an input prompt on a terminal, unless it is already the last thing shown."""
        if sys.stdin.isatty() and not self._inviting:
            self.end_line()
            print(label, end="", file=sys.stderr, flush=True)
            self._inviting = True

    def answered(self) -> None:
        self._inviting = False

    def _leave_invitation(self) -> None:
        if self._inviting:
            print(file=sys.stderr, flush=True)
            self._inviting = False

    def end_line(self) -> None:
        if self._mid_line:
            print(flush=True)
            self._mid_line = False

    def show(self, event: Event) -> None:
        data = event.data
        if self.as_json:
            self._leave_invitation()
            print(json.dumps({"id": event.id, "type": event.type, "data": data}), flush=True)
        elif event.type == events.RECEIVED and data.get("method") == "session/update":
            self._update(member(data, "params", "update"))
        elif event.type == events.SENT and data.get("method") == "session/prompt" and self._replay:
            self.aside("> " + " ".join(map(_text, data["params"]["prompt"])))
        elif event.type in (events.STDERR, events.NOISE) and self._verbose:
            self.aside(f"[{event.type}] {one_line(data['text'])}")
        elif event.type == events.ACCESSED and self._verbose:
            self.aside(f"[accessed] {one_line(_access(data))}")
        elif event.type == events.MODEL_ERROR:
            self.aside(f"[model] {one_line(data['detail'])}")
        elif event.type == events.TOOL_UNAVAILABLE:
            self.aside(f"[tools] {one_line(data['detail'])}")
        elif event.type == events.EGRESS_REFUSED:
            self.aside(f"[network] {one_line(data['endpoint'])} is not in the daemon's [egress] session list")
        elif event.type == events.PERMISSION_RESOLVED and (data["by"] == "policy" or self._replay):
            self.aside(f"[permission] {one_line(data['option_id'] or 'cancelled')}, by {data['by']}")
        elif event.type == events.TURN_ENDED:
            self.end_line()
            if data["stop_reason"] != "end_turn" or data["outcome"] != TurnOutcome.COMPLETED:
                self.aside(
                    f"[turn {data['outcome']}] {one_line(data['detail'] or data['stop_reason'] or '')}"
                )
        elif event.type == events.ENDED:
            self.aside(f"[session ended] {one_line(data['detail'])}")

    def _update(self, update: Any) -> None:
        kind = member(update, "sessionUpdate")
        if kind == "agent_message_chunk" and (text := safe(_text(update.get("content")))):
            self._leave_invitation()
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


def _access(data: Any) -> str:
    subject = [
        *data.get("command", ()),
        *(str(data[k]) for k in ("path", "to", "port", "signal") if k in data),
    ]
    return f"{data['token']}: {data['method']} {data['route']} {shlex.join(subject)}".strip()


def _text(block: Any) -> str:
    text = member(block, "text")
    return text if isinstance(text, str) else f"[{member(block, 'type')}]"
