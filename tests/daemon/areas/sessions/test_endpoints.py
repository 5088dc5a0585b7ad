import json

import pytest

from pinfold.protocols.gateway import scripted
from pinfold.protocols.problems import Problem
from tests.support.agents import REFERENCE, Talk, of_type, published, release_of, said, verified_profile
from tests.support.providers import Provider
from tests.support.tool_server import McpServer

KEY = "sk-the-providers-own-key"
HTTP = """
import http.client
def call(port, path, token=os.environ['OPENAI_API_KEY']):
    connection = http.client.HTTPConnection('127.0.0.1', port)
    body = json.dumps({'model': 'mine', 'messages': [{'role': 'user', 'content': 'hi'}]})
    connection.request('POST', path, body, {'Authorization': 'Bearer ' + token})
    return connection.getresponse().status
"""


@pytest.fixture
def upstreams():
    with Provider() as provider, McpServer() as tools:
        yield provider, tools


@pytest.fixture
def base(stage):
    """The shared daemon's config, which is put back afterwards."""
    text = stage.daemon.config.read_text()
    yield text
    assert stage.daemon.reload(text)


def test_the_model_and_tools_are_reached_through_doors_under_the_operators_rules(stage, base, upstreams):
    (provider, tools), client = upstreams, stage.client
    config = f"""
        [models.primary]
        dialects = ["openai-chat"]
        base_url = "{provider.base_url}"
        model = "admitted"
        api_key_file = "{stage.daemon.write("key", KEY)}"
        tenants = TENANTS
        [tools.wiki]
        url = "{tools.url}"
        tenants = TENANTS
    """
    assert stage.daemon.reload(base + config.replace("TENANTS", '["default"]'))
    profile = verified_profile(client, release_of(REFERENCE))
    talk = Talk(client, published(client, profile, model="primary", grants=["lookup"], permissions="allow"))

    earlier = client.agents.usage().calls
    events = talk.turn(scripted.order("lookup", {"q": 1}))
    assert said(events) == 'The tool returned: lookup got {"q": 1}'
    assert said(talk.turn(scripted.order("erase", {}))) == "I was offered no tool named erase."
    assert [(call["tool"], call["outcome"]) for call in of_type(events, "tool.call")] == [
        ("lookup", "served")
    ]
    assert {(r.json["model"], r.headers["authorization"]) for r in provider.requests} == {
        ("admitted", f"Bearer {KEY}")
    }
    assert client.sessions.get(talk.id).usage.calls == client.agents.usage().calls - earlier == 3

    variables = dict(line.split("=", 1) for line in said(talk.turn("!env")).splitlines())
    token, origin = variables["CHECKFU_MODEL_TOKEN"], variables["ANTHROPIC_BASE_URL"]
    assert variables["OPENAI_API_KEY"] == variables["ANTHROPIC_API_KEY"] == token
    assert variables["OPENAI_BASE_URL"] == variables["CHECKFU_MODEL_BASE_URL"] == f"{origin}/v1"

    other = stage.talk(model="primary", token_budget=1)
    path = "7431, '/v1/chat/completions'"
    assert other.value(f"[call({path}, {token!r}), call({path}), call({path})]", HTTP) == [401, 200, 402]

    stranger = stage.daemon.tenant()
    theirs = verified_profile(stranger, release_of(REFERENCE))
    for settings, why in (({"model": "primary"}, "no model route"), ({"grants": ["wiki/lookup"]}, "no tool")):
        with pytest.raises(Problem, match=why):
            published(stranger, theirs, **settings)
    assert stranger.agents.catalog().model_dump() == {"models": [], "tool_servers": []}

    provider.answer = lambda request: (401, {}, [])
    chat = stage.daemon.cli("session", "attach", talk.id, "-p", "hello")
    assert "[model] The provider of model route 'primary' answered HTTP 401" in chat.stderr
    talk.until("turn.ended")

    assert stage.daemon.reload(base + config.replace("TENANTS", "[]"))
    assert "no model route" in talk.turn("hello")[-1].data["detail"]
    talk.close()
    assert KEY not in json.dumps([event.data for event in talk.log()]) + stage.daemon.log()


def test_the_proxy_admits_only_what_the_operator_lists(stage, base, upstreams):
    listed, unlisted = (upstream.origin.removeprefix("http://") for upstream in upstreams)
    assert stage.daemon.reload(f'{base}\n[egress]\nsession = ["{listed}"]\n')
    talk, path = stage.talk(), "/v1/chat/completions"
    port = "int(os.environ['https_proxy'].rpartition(':')[2])"
    calls = f"[call({port}, 'http://{listed}{path}'), call({port}, 'http://{unlisted}{path}')]"
    assert talk.value(calls, HTTP) == [200, 403]
    talk.close()
    assert of_type(talk.log(), "egress.refused") == [{"endpoint": unlisted}]
    assert upstreams[1].requests == []


def test_with_an_empty_list_there_is_no_way_out(stage, upstreams):
    talk, port = stage.talk(), upstreams[0].origin.rpartition(":")[2]
    assert talk.value("[name for name in os.environ if 'proxy' in name.lower()]") == []
    assert talk.value(f"socket.socket().connect_ex(('127.0.0.1', {port}))", "import socket") != 0
    assert talk.value("call(7431, '/v1/chat/completions')", HTTP) == 403
