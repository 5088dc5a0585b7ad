"""Many ACP sessions at once: what the durable log carries, and what it and the gateway add."""

import json
import os
import selectors
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack

from bench.report import Row, p50, spread
from pinfold.asks import EventReader
from pinfold.protocols.acp.pins import MODEL_PORT
from tests.support import leaks
from tests.support.agents import SCRIPTED_AGENT, Talk, published, release_of, said, updates, verified_profile
from tests.support.daemon import Daemon
from tests.support.providers import Provider

SESSIONS = 50
PACED_PER_SECOND = 10
CONFIG = """
[scheduler]
max_leases = 128
max_leases_per_runner = 128
cpu_overcommit = 64
spare_sandboxes = 0

[shapes.small]
vcpu = 1
memory_mb = 48
disk_mb = 64

[models.mock]
dialects = ["openai-chat"]
base_url = "{}"
model = "m"
"""
#: As real agents do, it writes each update by itself.
FLOOD = "for n in range({}): say(str(n)); sys.stdout.flush()"
PACED = """
import random, time
for _ in range({}):
    time.sleep(random.expovariate({}))
    say(repr(time.monotonic())); sys.stdout.flush()
"""
FIRST_TOKENS = """
import http.client, time
connection, waits = http.client.HTTPConnection("127.0.0.1", {}), []
messages = [dict(role="system", content="word " * 2000), dict(role="user", content="Hello")]
body = json.dumps(dict(model="m", stream=True, messages=messages)).encode()
headers = dict(Authorization="Bearer " + os.environ.get("OPENAI_API_KEY", ""))
for _ in range({}):
    start = time.monotonic()
    connection.request("POST", "/v1/chat/completions", body, headers)
    reply = connection.getresponse()
    assert reply.readline().startswith(b"data:")
    waits.append(time.monotonic() - start)
    reply.read()
    time.sleep(0.02)
say(json.dumps(waits))
"""

#: What a reader got, and when.
Arrivals = list[tuple[float, bytes]]


def _direct(code: str) -> Iterator[tuple[float, str]]:
    """What the same agent says over a bare pipe, and when that arrives."""
    prompt = {"id": 1, "method": "session/prompt", "params": {"prompt": [{"text": code}]}}
    env, pipe = os.environ | {"CHECKFU_HARNESS_CONFIGURATION": "{}"}, subprocess.PIPE
    with subprocess.Popen([sys.executable, SCRIPTED_AGENT], stdin=pipe, stdout=pipe, env=env) as agent:
        agent.stdin.write(json.dumps(prompt).encode() + b"\n")
        agent.stdin.close()
        for line in agent.stdout:
            now = time.monotonic()
            if params := json.loads(line).get("params"):
                yield now, params["update"]["content"]["text"]


def turn_in_all(daemon: Daemon, talks: list[Talk], code: str) -> tuple[float, list[list[tuple[float, str]]]]:
    """The seconds until every reader had its turn's end, and what each agent said, with its time of arrival."""
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        streams: list[Arrivals] = [[] for _ in talks]
        for talk, arrivals in zip(talks, streams, strict=True):
            reader = stack.enter_context(socket.socket(socket.AF_UNIX))
            reader.connect(daemon.url.removeprefix("unix:"))
            # HTTP/1.0, so that the body comes without chunk framing.
            request = f"GET /v1/sessions/{talk.id}/events?after={talk.last} HTTP/1.0\r\nHost: pinfold\r\n"
            reader.sendall(f"{request}Authorization: Bearer {daemon.token}\r\n\r\n".encode())
            selector.register(reader, selectors.EVENT_READ, arrivals)
        start = time.monotonic() + 1 + len(talks) * 0.02
        for talk in talks:
            talk.start(f"import time; time.sleep({start} - time.monotonic())\n{code}")
        while selector.get_map():
            for key, _ in selector.select():
                data = key.fileobj.recv(1 << 20)
                assert data, "the stream ended early"
                key.data.append((time.monotonic(), data))
                if b"event: turn.ended" in b"".join(chunk for _, chunk in key.data[-2:]) and data.endswith(
                    b"\n\n"
                ):
                    selector.unregister(key.fileobj)
        seconds = time.monotonic() - start
    heard = []
    for talk, arrivals in zip(talks, streams, strict=True):
        parser = EventReader()
        timed = [(at, event) for at, chunk in arrivals for event in parser.feed(chunk)]
        talk.last = timed[-1][1].id
        heard.append([(at, said([event])) for at, event in timed if updates([event])])
    return seconds, heard


def _added(measure: str, through: list[float], direct: list[float]) -> Row:
    detail = f"{spread(through)}; direct {spread(direct)}"
    return Row(measure, (p50(through) - p50(direct)) * 1000, "ms", at_most=10, detail=detail)


def measure(quick: bool) -> list[Row]:
    flood, paced, calls = (500, 20, 30) if quick else (4000, 100, 200)
    with Provider() as provider, Daemon(CONFIG.format(provider.base_url)) as daemon:
        client = daemon.start().client()
        agent = published(client, verified_profile(client, release_of(SCRIPTED_AGENT)), model="mock")
        before = leaks.memory_mb(daemon)
        talks = [Talk(client, agent) for _ in range(SESSIONS)]
        for talk in talks:
            talk.turn("say('hello')")
        after = leaks.memory_mb(daemon)

        pacing = PACED.format(paced, PACED_PER_SECOND)
        delays = [at - float(text) for heard in turn_in_all(daemon, talks, pacing)[1] for at, text in heard]
        bare_delays = [at - float(text) for at, text in _direct(pacing)]

        tokens = json.loads(said(talks[0].turn(FIRST_TOKENS.format(MODEL_PORT, calls))))
        [(_, bare_tokens)] = _direct(FIRST_TOKENS.format(provider.origin.rpartition(":")[2], calls))

        _, heard = turn_in_all(daemon, talks, FLOOD.format(flood))
        expected = [str(n) for n in range(flood)]
        damaged = sum([text for _, text in stream] != expected for stream in heard)
        # Read again after a crash, so that what is counted is what reached the disk.
        daemon.kill()
        daemon.kill_worker()
        daemon.start()
        damaged += sum(not said(talk.log()).endswith("".join(expected)) for talk in talks)
    return [
        Row(
            f"Streams of {SESSIONS} sessions with an event lost, repeated or out of order",
            damaged,
            "",
            at_most=0,
        ),
        _added(f"Added to an update, at {SESSIONS * PACED_PER_SECOND} a second in all", delays, bare_delays),
        _added("Added to a model's first token", tokens, json.loads(bare_tokens)),
        Row(
            "Daemon and worker memory for each idle session",
            (after - before) / SESSIONS,
            "MB",
            at_most=1,
            detail=f"{before:.0f} MB, then {after:.0f} MB with {SESSIONS}",
        ),
    ]
