"""Today's client against a server whose replies hold values and keys that it has never heard of."""

import copy
import inspect
import json
import pickle
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import get_type_hints

import pytest
from pydantic import BaseModel, ValidationError

from pinfold import AsyncClient, Client, Problem, Run
from pinfold.protocols.api.contracts import Conformance
from pinfold.protocols.api.images import ImageView
from pinfold.protocols.api.runs import RunState
from pinfold.protocols.api.tenants import Token
from pinfold.protocols.endings import Ending
from pinfold.protocols.limits import Kind
from tests.support.daemon import Daemon

NEW = "from-the-future"
SAMPLES = {"string": "sha256:" + "0" * 64, "integer": 1, "number": 1, "boolean": True, "null": None}


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.dumps(self.server.reply).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server():
    """It answers every request with its `reply`."""
    with HTTPServer(("127.0.0.1", 0), Handler) as own:
        own.url = f"http://127.0.0.1:{own.server_port}"
        threading.Thread(target=own.serve_forever, args=(0.02,), daemon=True).start()
        yield own
        own.shutdown()


@pytest.fixture
def client(server):
    with Client(server.url, "token") as own:
        yield own


def newer(model):
    """A reply with every field filled in, and `NEW` wherever the schema lists the values."""
    top = model.model_json_schema(mode="serialization")

    def sample(schema, within=()):
        if "$ref" in schema:
            name = schema["$ref"].rpartition("/")[2]
            # A model may hold one of its own kind, as a step's result holds its interactor's.
            return None if within.count(name) > 1 else sample(top["$defs"][name], (*within, name))
        if "anyOf" in schema:
            return sample(schema["anyOf"][0], within)
        if "enum" in schema or "const" in schema:
            return NEW
        if schema.get("type") == "array":
            return [sample(schema["items"], within)]
        if schema.get("type") == "object":
            return {name: sample(field, within) for name, field in schema.get("properties", {}).items()}
        return SAMPLES[schema.get("type", "null")]

    return sample(top)


def methods_that_give_a_model(client):
    for resource in (name for cls in Client.__mro__ for name in inspect.get_annotations(cls)):
        for name, method in inspect.getmembers(getattr(client, resource), inspect.ismethod):
            if not resource.startswith("_") and not name.startswith("_"):
                reply = get_type_hints(method)["return"]
                if inspect.isclass(reply) and issubclass(reply, BaseModel):
                    yield f"{resource}.{name}", method, reply


def test_every_method_keeps_the_values_that_it_does_not_know(server, client):
    tried = set()
    for name, method, reply in methods_that_give_a_model(client):
        server.reply = newer(reply)
        needed = [p for p in inspect.signature(method).parameters.values() if p.default is p.empty]
        got = method(*(b"x" if "bytes" in str(p.annotation) else "x" for p in needed))
        assert got.model_dump(mode="json") == server.reply, name
        tried.add(name)
    assert tried >= {"runs.list", "sessions.get", "host.status", "tokens.list", "agents.catalog"}


async def test_the_async_client_keeps_them_too(server):
    server.reply = newer(Run)
    async with AsyncClient(server.url, "token") as client:
        assert (await client.runs.get("x")).outcome.ending == NEW


def test_known_values_are_the_enums_own_members_beside_unknown_ones(server, client):
    server.reply = newer(Run) | {"state": "finished"}
    server.reply["outcome"]["ending"] = "timeout"
    run = client.runs.get("x")
    assert run.state is RunState.FINISHED
    assert run.outcome.ending is Ending.TIMEOUT
    assert run.kind not in list(Kind)


def test_an_unknown_value_can_be_used_as_a_member_can(server, client):
    server.reply = newer(ImageView)
    image = client.images.get("x")
    assert (image.state.value, f"{image.state}") == (NEW, NEW)
    assert image.state.settled is False
    assert copy.deepcopy(image) == image
    assert pickle.loads(pickle.dumps(image)) == image


def test_an_unknown_key_is_dropped_even_from_a_request_that_the_reply_quotes(server, client):
    server.reply = newer(Conformance)
    server.reply["fixtures"][0]["expected"]["margin"] = 1
    assert client.contracts.conformance("x").model_dump(mode="json") == newer(Conformance)


@pytest.mark.parametrize("kind", [7, None, ["command"]])
def test_a_value_that_is_not_text_is_still_a_bad_reply(server, client, kind):
    server.reply = newer(Run) | {"kind": kind}
    with pytest.raises(Problem, match="not Pinfold's"):
        client.runs.get("x")


def test_a_model_read_as_the_daemon_reads_stored_rows_refuses_what_the_client_took(server, client):
    server.reply = newer(Token)
    assert client.tokens.revoke("x").scopes == [NEW]
    with pytest.raises(ValidationError, match="scopes"):
        Token.model_validate_json(json.dumps(server.reply))


@pytest.mark.parametrize(
    ("method", "path", "body", "field"),
    [
        ("GET", f"/v1/runs?kind={NEW}", None, "kind"),
        ("POST", "/v1/tokens", {"scopes": [NEW]}, "scopes"),
        ("POST", "/v1/agents", {"name": "a", "harness": "h", "permissions": NEW}, "permissions"),
    ],
)
def test_the_daemon_refuses_an_unknown_value_in_a_request(daemon, method, path, body, field):
    reply = daemon.http().request(method, path, json=body)
    assert reply.status_code == 422
    assert reply.json()["detail"].startswith(field)


@pytest.mark.slow
def test_the_daemon_refuses_an_unknown_value_in_its_config():
    with Daemon(f'[pools.other]\nkinds = ["{NEW}"]') as daemon:
        refused = subprocess.run(daemon.command(), capture_output=True, text=True, cwd="/", timeout=60)
    assert refused.returncode == 2
    assert "pools.other.kinds" in refused.stderr
