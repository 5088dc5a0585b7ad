"""The least that a harness can be, with the one fault that its configuration names. It runs in a sandbox."""

import json
import os
import sys

FAULT = json.loads(os.environ["CHECKFU_HARNESS_CONFIGURATION"]).get("fault")


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def update(kind, session="only", **fields):
    send(method="session/update", params={"sessionId": session, "update": {"sessionUpdate": kind, **fields}})


def say(text, session="only"):
    update("agent_message_chunk", session, content={"type": "text", "text": text})


def initialize(number):
    if FAULT == "framing":
        print("Starting up", flush=True)
    if FAULT == "handshake_first":
        say("Hello")
    # It claims MCP and narrates tool calls, but never makes one.
    declared = {"mcpCapabilities": {"http": True}, "loadSession": FAULT == "declared_capabilities"}
    for _ in range(2 if FAULT == "one_handshake" else 1):
        send(id=number, result={"protocolVersion": 1, "agentCapabilities": declared})


def prompt(number):
    if FAULT == "crash":
        sys.exit("out of cheese")
    if FAULT == "silence":
        return
    tool = "same" if FAULT == "unique_tool_ids" else f"tool-{number}"
    update("tool_call", toolCallId=tool, title="conformance_probe")
    update("tool_call_update", toolCallId="?" if FAULT == "correlated_tool_ids" else tool, status="completed")
    say("Done", "another" if FAULT == "own_session" else "only")
    if FAULT == "correlated_replies":
        send(id="unasked", result={})
    for _ in range(2 if FAULT == "one_terminal" else 1):
        send(id=number, result={"stopReason": "finished" if FAULT == "stop_reason" else "end_turn"})
    if FAULT == "output_within_turn":
        say("One more thing")


for line in sys.stdin:
    request = json.loads(line)
    if request["method"] == "initialize":
        initialize(request["id"])
    elif request["method"] == "session/new":
        send(id=request["id"], result={"sessionId": "only"})
    elif request["method"] == "session/prompt":
        prompt(request["id"])
    elif "id" in request:
        send(id=request["id"], error={"code": -32601, "message": "Method not found"})
