import asyncio
import json
import subprocess

import acp
import pytest
from acp.schema import TextContentBlock

from pinfold.protocols.gateway import scripted
from tests.support.agents import REFERENCE, SCRIPTED_AGENT, published, release_of, verified_profile
from tests.support.daemon import LAUNCHER


@pytest.mark.slow
def test_the_official_sdk_completes_a_turn_and_finds_the_edit_in_its_own_folder(daemon, client, tmp_path):
    agent = published(client, verified_profile(client, release_of(REFERENCE)), model="builtin:scripted")
    target, heard = tmp_path / "src" / "hello.txt", []

    class Editor:
        async def session_update(self, session_id, update, **_):
            heard.append(update)

        async def request_permission(self, options, session_id, tool_call, **_):
            heard.append(tool_call)
            return {"outcome": {"outcome": "selected", "optionId": options[0].option_id}}

    async def edit():
        environment = daemon.environment(client.link.token)
        async with acp.spawn_agent_process(Editor(), LAUNCHER, "acp", agent, env=environment) as (link, _):
            await link.initialize(protocol_version=1)
            session = await link.new_session(cwd=str(tmp_path), mcp_servers=[])
            order = scripted.order("write_file", {"path": str(target), "content": "hello"})
            reply = await link.prompt(
                session_id=session.session_id, prompt=[TextContentBlock(type="text", text=order)]
            )
            assert (reply.stop_reason, target.read_text()) == ("end_turn", "hello")
            return session.session_id

    session = asyncio.run(edit())
    assert [update.locations[0].path for update in heard[:2]] == [str(target)] * 2
    assert client.sessions.get(session, wait=60).end.reason == "closed"


class RawEditor:
    def __init__(self, process):
        self.process = process

    def send(self, **message):
        print(json.dumps({"jsonrpc": "2.0", **message}), file=self.process.stdin, flush=True)

    def hear(self):
        return json.loads(self.process.stdout.readline())

    def call(self, method, **params):
        self.send(id=method, method=method, params=params)
        return self.hear()

    def prompt(self, session, code):
        self.send(
            id=0,
            method="session/prompt",
            params={"sessionId": session, "prompt": [{"type": "text", "text": code}]},
        )


@pytest.fixture
def editor(daemon, client):
    agent = published(
        client, verified_profile(client, release_of(SCRIPTED_AGENT), {"on_new": "update('early', odd=1)"})
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [LAUNCHER, "acp", agent], env=daemon.environment(client.link.token), **pipes
    ) as process:
        yield RawEditor(process)
    assert process.returncode == 0


def test_unknown_fields_requests_cancels_and_crashes_are_relayed_faithfully(editor, tmp_path):
    session = editor.call("session/new", cwd=str(tmp_path), mcpServers=[])["result"]["sessionId"]
    assert editor.hear()["params"] == {"sessionId": session, "update": {"sessionUpdate": "early", "odd": 1}}
    echo = editor.call("_vendor/thing", sessionId=session, path=f"{tmp_path}/a", text=f"{tmp_path}/a")
    assert (echo["id"], echo["result"]["echo"]["path"]) == ("_vendor/thing", f"{tmp_path}/a")

    (tmp_path / "later.txt").write_text("typed since")
    editor.prompt(session, f"say(open('{tmp_path}/later.txt').read()); ask()")
    assert editor.hear()["params"]["update"]["content"]["text"] == "typed since"
    assert editor.hear()["method"] == "session/request_permission"
    assert "still running" in editor.call("session/prompt", sessionId=session, prompt=[])["error"]["message"]
    editor.send(method="session/cancel", params={"sessionId": session})
    assert editor.hear() == {"jsonrpc": "2.0", "id": 0, "result": {"stopReason": "cancelled"}}

    editor.prompt(session, "open('last.txt', 'w').write('saved'); os._exit(7)")
    assert "status 7" in editor.hear()["error"]["message"]
    assert (tmp_path / "last.txt").read_text() == "saved"
    assert (
        "Open a new session"
        in editor.call("session/prompt", sessionId=session, prompt=[{}])["error"]["message"]
    )
    assert editor.call("session/close", sessionId=session)["result"] == {}


@pytest.mark.slow
def test_bad_requests_get_errors_and_the_agent_goes_on(editor, tmp_path):
    print("not json", file=editor.process.stdin, flush=True)
    replies = [
        editor.hear(),
        editor.call("authenticate"),
        editor.call("session/new", cwd="relative"),
        editor.call("session/new", cwd=str(tmp_path / "missing")),
        editor.call("session/prompt", sessionId="unknown"),
    ]
    assert [reply["error"]["code"] for reply in replies] == [-32700, -32601, -32602, -32602, -32602]
    assert editor.call("initialize", protocolVersion=2)["result"]["protocolVersion"] == 1
