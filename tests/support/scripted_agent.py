"""An ACP agent that runs each prompt as Python, so that a test can have it do anything. Runs in a sandbox.

The code may call `say`, `send`, `raw`, `receive` and `ask`. The turn is answered after it, unless it sets
`stop` to None. The configuration's `on_new` is run in the same way before `session/new` is answered, and
`on_close` when stdin ends. Its `opened` is added to the reply to `session/new`.
"""

import json
import os
import sys

CONFIGURATION = json.loads(os.environ["CHECKFU_HARNESS_CONFIGURATION"])
#: How the prompts of conformance begin. They are not code.
CONFORMANCE = ("This is conformance", "Count from", "Call the tool")


def raw(data):
    sys.stdout.buffer.write(data)


def send(**message):
    raw(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")


def update(kind, /, **fields):
    send(method="session/update", params={"sessionId": "guest", "update": {"sessionUpdate": kind, **fields}})


def say(text):
    update("agent_message_chunk", content={"type": "text", "text": text})


def receive():
    sys.stdout.flush()
    line = sys.stdin.buffer.readline()
    return json.loads(line) if line else None


def ask(request_id="p", **call):
    options = [{"optionId": kind, "name": kind, "kind": f"{kind}_once"} for kind in ("allow", "reject")]
    params = {"sessionId": "guest", "toolCall": {"toolCallId": "t", **call}, "options": options}
    send(id=request_id, method="session/request_permission", params=params)
    return receive()


def run(code, request=None):
    scope = {**globals(), "request": request, "stop": "end_turn"}
    exec(code, scope)
    return scope["stop"]


while request := receive():
    method = request.get("method")
    if method == "initialize":
        send(id=request["id"], result={"protocolVersion": 1})
    elif method == "session/new":
        run(CONFIGURATION.get("on_new", ""))
        send(id=request["id"], result={"sessionId": "guest", **CONFIGURATION.get("opened", {})})
    elif method == "session/prompt":
        text = request["params"]["prompt"][0]["text"]
        if stop := "end_turn" if text.startswith(CONFORMANCE) else run(text, request):
            send(id=request["id"], result={"stopReason": stop})
    elif method and "id" in request:
        send(id=request["id"], result={"echo": request["params"]})
run(CONFIGURATION.get("on_close", ""))
