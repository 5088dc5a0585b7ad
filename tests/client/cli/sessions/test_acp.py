import asyncio
import json
import subprocess
from contextlib import ExitStack

import acp
import pytest
from acp.schema import TextContentBlock

from pinfold.protocols.gateway import scripted
from tests.support.agents import REFERENCE, SCRIPTED_AGENT, of_type, published, release_of, verified_profile
from tests.support.daemon import LAUNCHER, eventually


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

    def until_reply(self):
        """The updates before the next message that has an id, and that message."""
        updates = []
        while "id" not in (message := self.hear()):
            updates.append(message["params"]["update"])
        return updates, message

    def load(self, session, cwd):
        self.send(
            id="load", method="session/load", params={"sessionId": session, "cwd": str(cwd), "mcpServers": []}
        )
        updates, reply = self.until_reply()
        assert "result" in reply, reply
        return spoken(updates)

    def prompt(self, session, code):
        self.send(
            id=0,
            method="session/prompt",
            params={"sessionId": session, "prompt": [{"type": "text", "text": code}]},
        )


def spoken(updates):
    chunks = (update for update in updates if update["sessionUpdate"].endswith("_message_chunk"))
    return [(chunk["sessionUpdate"].partition("_")[0], chunk["content"]["text"]) for chunk in chunks]


@pytest.fixture
def start_editor(daemon, client):
    def start(*words):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        environment = daemon.environment(client.link.token)
        return RawEditor(
            stack.enter_context(subprocess.Popen([LAUNCHER, "acp", *words], env=environment, **pipes))
        )

    with ExitStack() as stack:
        yield start


@pytest.fixture
def editor(client, start_editor):
    profile = verified_profile(client, release_of(SCRIPTED_AGENT), {"on_new": "update('early', odd=1)"})
    editor = start_editor(published(client, profile))
    yield editor
    editor.process.stdin.close()
    assert editor.process.wait() == 0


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
    editor.prompt(session, "say(open('last.txt').read())")
    updates, reply = editor.until_reply()
    assert "memory of the conversation did not" in spoken(updates)[0][1]
    assert (spoken(updates)[1:], reply["result"]) == ([("agent", "saved")], {"stopReason": "end_turn"})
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
        editor.call("session/list", cursor="odd"),
        editor.call("session/load", sessionId="ses_unknown", cwd=str(tmp_path)),
    ]
    assert [reply["error"]["code"] for reply in replies] == [-32700, -32601, *[-32602] * 4, -32002]
    assert editor.call("initialize", protocolVersion=2)["result"]["protocolVersion"] == 1


@pytest.mark.slow
def test_a_killed_bridges_conversation_is_listed_joined_in_its_turn_and_resumed_in_its_mode(
    client, start_editor, tmp_path
):
    agent = published(client, verified_profile(client, release_of(SCRIPTED_AGENT)))
    first, second = (start_editor(agent, "--unattended-seconds", "2", "--label", "from=editor") for _ in "12")
    session = first.call("session/new", cwd=str(tmp_path))["result"]["sessionId"]
    first.call("session/set_mode", sessionId=session, modeId="plan")
    first.prompt(session, one := "say('one')")
    first.until_reply()
    first.prompt(session, two := "open('made', 'w').write('agent'); say('two'); ask()")
    assert first.until_reply()[1]["method"] == "session/request_permission"

    [listed] = second.call("session/list", cwd=str(tmp_path))["result"]["sessions"]
    assert (listed["sessionId"], listed["cwd"], listed["title"]) == (session, str(tmp_path), one)
    assert second.call("session/list", cwd=str(tmp_path / "other"))["result"] == {"sessions": []}
    assert second.load(session, tmp_path) == [("user", one), ("agent", "one")]
    updates, question = second.until_reply()
    assert updates[0] == {"sessionUpdate": "current_mode_update", "currentModeId": "plan"}
    assert spoken(updates) == [("user", two), ("agent", "two")]
    first.process.kill()
    second.send(id=question["id"], result={"outcome": {"outcome": "selected", "optionId": "allow"}})
    second.prompt(session, "pass")
    assert second.until_reply()[1]["result"] == {"stopReason": "end_turn"}
    assert (tmp_path / "made").read_text() == "agent"

    client.sessions.close(session)
    second.prompt(session, "pass")
    assert second.until_reply()[1]["result"] == {"stopReason": "end_turn"}
    second.process.kill()
    later = client.sessions.get(session).resumed_by
    ended = eventually(lambda: (found := client.sessions.get(later)).end and found)
    assert (ended.end.reason, ended.labels) == ("idle_timeout", {"from": "editor"})
    sent = of_type(client.sessions.events(later), "acp.sent")
    assert [(m["method"], m["params"].get("modeId")) for m in sent[2:]] == [
        ("session/set_mode", "plan"),
        ("session/prompt", None),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("restored_by", ["session/resume", "session/load"])
def test_a_load_replays_each_message_once_whether_or_not_the_agent_does(
    client, start_editor, tmp_path, restored_by
):
    release = release_of(REFERENCE)
    if restored_by == "session/load":
        release["args"][1] = release["args"][1].replace('{"resume": {}}', "{}")
    editor = start_editor(published(client, verified_profile(client, release), model="builtin:scripted"))

    def answer(text):
        editor.prompt(session, text)
        return "".join(words for _, words in spoken(editor.until_reply()[0]))

    session = editor.call("session/new", cwd=str(tmp_path))["result"]["sessionId"]
    assert answer("heron") == "You said: heron"
    client.sessions.close(session)
    assert answer("otter") == "You said: otter"
    editor.call("session/close", sessionId=session)
    told = "".join(f"<{words}>" if who == "user" else words for who, words in editor.load(session, tmp_path))
    assert told == "<heron>You said: heron<otter>You said: otter"
    assert answer("stoat") == "You said: stoat"
    [newest] = client.sessions.list(conversation=session, limit=1).items
    ready = next(event for event in client.sessions.events(newest.id) if event.type == "session.ready")
    assert ready.data["restored_by"] == restored_by
