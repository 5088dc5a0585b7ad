"""A small ACP coding agent, in the standard library alone.

It speaks JSON-RPC on stdio, thinks through the model gateway (the `openai-chat` dialect), and takes more
tools from the MCP servers that `session/new` names. A prompt that starts with `!` is run as a shell command,
with no model. A conversation is saved in the home after each turn, for `session/load` and `session/resume`.
"""

import http.client
import itertools
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import uuid
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

CONFIGURATION = json.loads(os.environ.get("CHECKFU_HARNESS_CONFIGURATION", "{}"))
INSTRUCTIONS = CONFIGURATION.get("instructions", "You are a coding agent. The project is in /workspace.")
MAX_STEPS = 50
MAX_OUTPUT = 64 * 1024

#: Name: its ACP kind, what it does, and its arguments.
BUILTIN_TOOLS = {
    "read_file": ("read", "Read a text file.", ["path"]),
    "write_file": ("edit", "Create or replace a text file.", ["path", "content"]),
    "run": ("execute", "Run a shell command.", ["command"]),
}
OPTIONS = [
    {"optionId": "allow", "name": "Allow", "kind": "allow_once"},
    {"optionId": "reject", "name": "Reject", "kind": "reject_once"},
]

ids = itertools.count(1)
output_lock = threading.Lock()


class Cancelled(Exception):
    pass


def send(**message):
    with output_lock:
        sys.stdout.write(json.dumps({"jsonrpc": "2.0", **message}) + "\n")
        sys.stdout.flush()


def post(url, headers, body):
    """The gateway is on the loopback, so this takes no notice of proxy variables."""
    address = urlsplit(url)
    with closing(http.client.HTTPConnection(address.netloc)) as connection:
        connection.request(
            "POST", address.path, json.dumps(body), {"Content-Type": "application/json", **headers}
        )
        response = connection.getresponse()
        if response.status >= 400:
            raise RuntimeError(f"{address.path} answered {response.status}: {response.read().decode()}")
        yield from response


def mcp(server, method, params):
    headers = {header["name"]: header["value"] for header in server.get("headers", [])}
    headers["Accept"] = "application/json, text/event-stream"
    message = {"jsonrpc": "2.0", "method": method, "params": params}
    if not method.startswith("notifications/"):
        message["id"] = next(ids)
    reply = json.loads(b"".join(post(server["url"], headers, message)) or "{}")
    if "error" in reply:
        raise RuntimeError(reply["error"]["message"])
    return reply.get("result")


def text_of(blocks):
    return "\n".join(block.get("text") or block.get("uri", "") for block in blocks)


class Session:
    def __init__(self, params):
        self.id = params.get("sessionId") or str(uuid.uuid4())
        self.file = Path.home() / f"{uuid.UUID(self.id)}.json"
        self.cwd = Path(params["cwd"])
        self.history = [{"role": "system", "content": INSTRUCTIONS}]
        self.cancelled = threading.Event()
        self.steering = queue.SimpleQueue()
        #: Where the turn is waiting, if it is. None put there wakes it.
        self.inbox = queue.SimpleQueue()
        self.servers = {}
        self.tools = []
        for name, (_, description, arguments) in BUILTIN_TOOLS.items():
            properties = {argument: {"type": "string"} for argument in arguments}
            self.offer(name, description, {"type": "object", "properties": properties, "required": arguments})
        for server in params.get("mcpServers", []):
            hello = {"name": "reference", "version": "1"}
            mcp(
                server,
                "initialize",
                {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": hello},
            )
            mcp(server, "notifications/initialized", {})
            for tool in mcp(server, "tools/list", {})["tools"]:
                self.servers[tool["name"]] = server
                self.offer(tool["name"], tool.get("description", ""), tool["inputSchema"])

    def offer(self, name, description, schema):
        function = {"name": name, "description": description, "parameters": schema}
        self.tools.append({"type": "function", "function": function})

    def update(self, kind, /, **fields):
        send(
            method="session/update",
            params={"sessionId": self.id, "update": {"sessionUpdate": kind, **fields}},
        )

    def say(self, text):
        self.update("agent_message_chunk", content={"type": "text", "text": text})

    def save(self):
        self.file.write_text(json.dumps(self.history))

    def replay(self):
        for message in self.history:
            kind = {"user": "user_message_chunk", "assistant": "agent_message_chunk"}.get(message["role"])
            if kind and message["content"]:
                self.update(kind, content={"type": "text", "text": message["content"]})

    def cancel(self):
        self.cancelled.set()
        self.inbox.put(None)

    def interruptible(self, items):
        """Iterate in another thread, so that a cancel need not wait for a stalled model or command."""
        inbox = self.inbox = queue.SimpleQueue()

        def pump():
            try:
                for item in items:
                    inbox.put(item)
                    if self.inbox is not inbox or self.cancelled.is_set():
                        break
            except Exception as error:
                inbox.put(error)
            inbox.put(None)

        threading.Thread(target=pump, daemon=True).start()
        while not self.cancelled.is_set() and (item := inbox.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
        if self.cancelled.is_set():
            raise Cancelled

    def think(self, history):
        """One model call. Text is passed on as it comes."""
        url = os.environ["CHECKFU_MODEL_BASE_URL"] + "/chat/completions"
        headers = {"Authorization": "Bearer " + os.environ["CHECKFU_MODEL_TOKEN"]}
        body = {"model": "any", "messages": history, "tools": self.tools, "stream": True}
        text, calls = "", {}
        for line in self.interruptible(post(url, headers, body)):
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            for choice in json.loads(line[5:]).get("choices", []):
                if piece := choice["delta"].get("content"):
                    text += piece
                    self.say(piece)
                for part in choice["delta"].get("tool_calls") or []:
                    blank = {
                        "id": part.get("id"),
                        "type": "function",
                        "function": {"name": "", "arguments": ""},
                    }
                    function = calls.setdefault(part["index"], blank)["function"]
                    for key in function:
                        function[key] += part.get("function", {}).get(key) or ""
        return {"role": "assistant", "content": text, **({"tool_calls": [*calls.values()]} if calls else {})}

    def permitted(self, call):
        request_id, answers = f"permission-{next(ids)}", queue.SimpleQueue()
        awaited[request_id] = self.inbox = answers
        params = {"sessionId": self.id, "toolCall": call, "options": OPTIONS}
        send(id=request_id, method="session/request_permission", params=params)
        answer = None if self.cancelled.is_set() or input_closed.is_set() else answers.get()
        if answer is None:
            raise Cancelled
        return answer.get("result", {}).get("outcome", {}).get("optionId") == "allow"

    def shell(self, command):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(["sh", "-c", command], cwd=self.cwd, start_new_session=True, **pipes) as child:
            try:
                output = b"".join(self.interruptible(child.stdout))
            except Cancelled:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                raise
        text = output[-MAX_OUTPUT:].decode(errors="replace")
        if child.returncode:
            raise RuntimeError(f"{text}exit status {child.returncode}")
        return text

    def perform(self, name, arguments):
        if name in self.servers:
            result = mcp(self.servers[name], "tools/call", {"name": name, "arguments": arguments})
            if result.get("isError"):
                raise RuntimeError(text_of(result["content"]))
            return text_of(result["content"])
        if name == "run":
            return self.shell(arguments["command"])
        path = self.cwd / arguments["path"]
        if name == "read_file":
            return path.read_text()[:MAX_OUTPUT]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(arguments["content"])
        return f"Wrote {path}"

    def use(self, name, arguments):
        """One tool call: announced, permitted if it changes anything, and settled under one id."""
        kind = BUILTIN_TOOLS[name][0] if name in BUILTIN_TOOLS else "other"
        subject = arguments.get("path") or arguments.get("command") or ""
        call = {"toolCallId": f"call-{next(ids)}", "title": f"{name} {subject}".strip(), "kind": kind}
        if kind in ("read", "edit"):
            call["locations"] = [{"path": str(self.cwd / str(subject))}]
        self.update("tool_call", **call, status="pending", rawInput=arguments)
        status, output = "failed", "Cancelled."
        try:
            if name not in BUILTIN_TOOLS and name not in self.servers:
                raise RuntimeError(f"There is no tool {name}.")
            if kind in ("edit", "execute") and not self.permitted(call):
                raise RuntimeError("The user said no.")
            status, output = "completed", self.perform(name, arguments)
        except (OSError, RuntimeError, KeyError, TypeError, ValueError) as error:
            output = str(error)
        finally:
            content = [{"type": "content", "content": {"type": "text", "text": output}}]
            self.update("tool_call_update", toolCallId=call["toolCallId"], status=status, content=content)
        return output

    def work(self, history):
        for _ in range(MAX_STEPS):
            reply = self.think(history)
            answers = []
            for call in reply.get("tool_calls", []):
                output = self.use(call["function"]["name"], json.loads(call["function"]["arguments"] or "{}"))
                answers.append({"role": "tool", "tool_call_id": call["id"], "content": output})
            while not self.steering.empty():
                answers.append({"role": "user", "content": self.steering.get()})
            history += [reply, *answers]
            if not answers:
                return "end_turn"
        return "max_turn_requests"

    def delegate(self, task):
        """A subagent is the same loop over a history of its own."""
        about = {"sessionId": self.id, "subagentId": f"subagent-{next(ids)}"}
        send(method="_pinfold/subagent", params={**about, "status": "started"})
        status = "failed"
        try:
            stop_reason = self.work([self.history[0], {"role": "user", "content": task}])
            status = "completed"
        finally:
            send(method="_pinfold/subagent", params={**about, "status": status})
        return stop_reason

    def prompt(self, params):
        text = text_of(params["prompt"])
        try:
            if text.startswith("!"):
                self.say(self.use("run", {"command": text[1:]}))
                return {"stopReason": "end_turn"}
            if text.startswith("Delegate to a subagent"):
                return {"stopReason": self.delegate(text)}
            self.history.append({"role": "user", "content": text})
            return {"stopReason": self.work(self.history)}
        except Cancelled:
            return {"stopReason": "cancelled"}
        finally:
            self.save()


sessions = {}
awaited = {}
input_closed = threading.Event()


def initialize(params):
    return {
        "protocolVersion": 1,
        "agentCapabilities": {
            "loadSession": True,
            "sessionCapabilities": {"resume": {}},
            "mcpCapabilities": {"http": True},
        },
        "agentInfo": {"name": "pinfold-reference", "version": "1"},
        "authMethods": [],
        "_meta": {"pinfold": {"steering": True, "interrupt": True, "subagents": True}},
    }


def new_session(params):
    session = Session(params)
    session.save()
    sessions[session.id] = session
    return {"sessionId": session.id}


def resume_session(params):
    session = Session(params)
    session.history = json.loads(session.file.read_text())
    sessions[session.id] = session
    return {}


def load_session(params):
    resume_session(params)
    sessions[params["sessionId"]].replay()
    return {}


def steer(params):
    sessions[params["sessionId"]].steering.put(text_of(params["prompt"]))
    return {}


def answer(request, handler):
    try:
        send(id=request["id"], result=handler(request.get("params", {})))
    except Exception as error:
        send(id=request["id"], error={"code": -32603, "message": str(error)})


def main():
    handlers = {
        "initialize": initialize,
        "session/new": new_session,
        "session/resume": resume_session,
        "session/load": load_session,
        "_pinfold/steer": steer,
    }
    for line in filter(bytes.strip, sys.stdin.buffer):
        message = json.loads(line)
        method, session = message.get("method"), sessions.get(message.get("params", {}).get("sessionId"))
        if method is None and message["id"] in awaited:
            awaited.pop(message["id"]).put(message)
        elif method == "session/cancel" and session:
            session.cancel()
        elif method == "session/prompt" and session:
            session.cancelled.clear()
            threading.Thread(target=answer, args=(message, session.prompt)).start()
        elif method in handlers:
            answer(message, handlers[method])
        elif method and "id" in message:
            send(id=message["id"], error={"code": -32601, "message": "Method not found"})
    # The interpreter now waits for the turns in flight, which can get no more answers.
    input_closed.set()
    for answers in list(awaited.values()):
        answers.put(None)


if __name__ == "__main__":
    main()
