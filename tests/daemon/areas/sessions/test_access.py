"""Commands, files and ports beside the agent, and what the agent and they are given."""

import secrets
import tarfile

import pytest

from pinfold import Problem
from tests.support.agents import Talk, of_type
from tests.support.daemon import eventually

SERVER = """
import socket, threading
server = socket.create_server(('127.0.0.1', 8000))
threading.Thread(target=lambda: server.accept()[0].sendall(b'hello'), daemon=True).start()
"""


def sh(talk, script, **step):
    return talk.client.sessions.inside.exec(talk.id, {"command": ["sh", "-c", script], **step})


def test_a_command_runs_as_the_agent_does_and_its_limits_spare_the_agent(stage):
    talk = Talk(stage.client, stage.agent(env={"GREETING": "hello"}))
    found = sh(talk, "echo $(id -u) $PWD $HOME $GREETING $CHECKFU_MODEL_TOKEN; touch /etc/x 2>&-").stdout.text
    token = talk.value("os.environ['CHECKFU_MODEL_TOKEN']")
    assert found == f"65532 /workspace /home/checkfu hello {token}\n"
    assert sh(talk, "touch /etc/x").exit_code == 1
    assert sh(talk, "sleep 600", timeout_seconds=0.2).ending == "timeout"
    assert sh(talk, "python3 -c 'b\"x\" * 99_000_000'", memory_mb=32).ending == "out_of_memory"
    assert "agent's user" in sh(talk, "true", user="root").detail
    assert talk.value("1 + 1") == 2


@pytest.mark.slow
def test_each_use_is_logged_without_its_input_and_none_is_possible_after_the_end(stage):
    talk, inside = stage.talk(), stage.client.sessions.inside
    inside.write_file(talk.id, "~/note", b"private")
    assert talk.value("open('/home/checkfu/note').read()", before=SERVER) == "private"
    assert b"".join(inside.receive(talk.id, inside.connect(talk.id, 8000).id)) == b"hello"
    shell = inside.start(talk.id, {"command": ["sh"], "terminal": {}, "env": {"KEY": "private"}})
    for keys in (b"echo private > typed", b"; exit 3\n"):
        inside.input(talk.id, shell.id, keys)
    assert list(inside.events(talk.id, shell.id))[-1].data["exit_code"] == 3
    talk.close()

    uses = of_type(talk.log(), "session.accessed")
    assert {use.pop("token") for use in uses} == {stage.client.tokens.identity().token.id}
    assert uses[:2] == [
        {"method": "PUT", "route": "/files", "path": "~/note"},
        {"method": "POST", "route": "/connections", "port": 8000},
    ]
    assert uses[3:] == [
        {"method": "POST", "route": "/processes", "command": ["sh"], "cwd": "."},
        {"method": "POST", "route": f"/processes/{shell.id}/input"},
        {"method": "GET", "route": f"/processes/{shell.id}/events"},
    ]
    shown = stage.daemon.cli("session", "events", talk.id).stderr
    assert all(
        use in shown for use in ("PUT /files '~/note'", "POST /connections 8000", "POST /processes sh")
    )
    with pytest.raises(Problem, match="resume this one"):
        sh(talk, "true")


@pytest.mark.slow
def test_a_session_is_not_idle_while_a_command_runs(stage):
    talk = stage.talk(idle_seconds=4)
    assert sh(talk, "sleep 5").exit_code == 0
    assert of_type(talk.log(), "session.ended")[0]["reason"] == "idle_timeout"


def test_no_route_leads_into_a_session_of_conformance(stage):
    session = next(each for each in stage.client.sessions.list(limit=1000).items if each.conformance)
    for act in (
        lambda: stage.client.sessions.inside.exec(session.id, {"command": ["true"]}),
        lambda: stage.client.sessions.inside.stat(session.id, "."),
        lambda: stage.client.sessions.inside.connect(session.id, 80),
        lambda: stage.client.sessions.create({"resume": session.id}),
    ):
        with pytest.raises(Problem) as refused:
            act()
        assert refused.value.code == "read_only"


@pytest.mark.parametrize("name", ["HOME", "CHECKFU_ANYTHING", "OPENAI_API_KEY", "ANTHROPIC_BASE_URL"])
def test_the_contracts_variables_cannot_be_set(stage, name):
    for act in (
        lambda: stage.agent(env={name: "x"}),
        lambda: stage.client.agents.update("any", {"secrets": {name: "x"}}),
        lambda: stage.client.sessions.create({"agent": "any", "env": {name: "x"}}),
    ):
        with pytest.raises(Problem, match=f"{name} is set by Pinfold"):
            act()


def test_an_update_adds_and_removes_variables_and_a_missing_secret_is_refused(stage):
    agents, name = stage.client.agents, stage.agent(env={"A": "1", "B": "1", "C": "1"})
    stage.client.secrets.set("updated", "x")
    agent = agents.update(name, {"env": {"D": "2"}, "secrets": {"B": "updated"}, "unset": ["C"]})
    assert (agent.env, agent.secrets) == ({"A": "1", "D": "2"}, {"B": "updated"})
    stage.client.secrets.remove("updated")
    with pytest.raises(Problem, match="pinfold secret set updated"):
        stage.client.sessions.create({"agent": name})


@pytest.mark.slow
def test_a_secret_reaches_the_guest_across_a_restart_and_is_stored_nowhere_in_clear(narrow_stage, tmp_path):
    daemon, client = narrow_stage.daemon, narrow_stage.client
    value = secrets.token_hex(16)
    client.secrets.set("key", value)
    talk = Talk(client, narrow_stage.agent(secrets={"OF_AGENT": "key"}), secrets={"OF_SESSION": "key"})
    assert talk.value("os.environ['OF_AGENT'][::-1]") == value[::-1]
    server = client.sessions.inside.start(talk.id, {"command": ["sleep", "600"]})
    daemon.kill()
    talk.client = client = daemon.start().client()
    eventually(lambda: client.sessions.get(talk.id).state == "idle")
    assert client.sessions.inside.process(talk.id, server.id).outcome is None
    assert sh(talk, "echo $OF_SESSION").stdout.text == f"{value}\n"
    talk.close()
    resumed = Talk(client, resume=talk.id)
    assert resumed.value("os.environ['OF_SESSION'][::-1]") == value[::-1]

    backup = tmp_path / "backup.tar"
    assert daemon.cli("backup", backup).returncode == 0
    with tarfile.open(backup) as tar:
        stored = [tar.extractfile(member).read() for member in tar if member.isfile()]
    replies = client.sessions.list(), client.agents.list(), client.runs.list(), *talk.log()
    texts = [daemon.log(), *(reply.model_dump_json() for reply in replies)]
    assert any(b"OF_SESSION" in each for each in stored)
    assert not any(value.encode() in each for each in (*stored, *(text.encode() for text in texts)))
