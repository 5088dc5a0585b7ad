import json
import signal
import subprocess

import pytest

from tests.support.agents import REFERENCE, SCRIPTED_AGENT, release_of, verified_profile
from tests.support.daemon import LAUNCHER, eventually


@pytest.fixture(scope="module")
def tenant(daemon):
    """Has the agents `reference` and `scripted_agent`."""
    client = daemon.tenant()
    for name, program in (("reference", REFERENCE), ("scripted_agent", SCRIPTED_AGENT)):
        profile = verified_profile(client, release_of(program))
        for words in (
            ("create", name, "--harness", profile, "--model", "builtin:scripted"),
            ("publish", name),
        ):
            daemon.cli("agent", *words, token=client.link.token, check=True)
    return client


@pytest.fixture
def cli(daemon, tenant):
    return lambda *words, **options: daemon.cli("session", *words, token=tenant.link.token, **options)


def test_chat_streams_text_tools_and_permission_prompts_and_leaves_a_patch(tenant, cli, tmp_path):
    (tmp_path / "a.txt").write_text("one\n")
    typed = "hello\r\n!echo two >> a.txt\nwhat?\ny\n!rm a.txt\n2\n"
    done = cli("chat", "reference", "--workspace", tmp_path, input=typed)
    assert (done.returncode, done.stdout) == (0, "You said: hello\nThe user said no.\n")
    for line in (
        "[permission] run rm a.txt\n  1) Allow  2) Reject",
        "[tool completed] run echo two >> a.txt",
    ):
        assert line in done.stderr
    [session] = tenant.sessions.list(limit=1).items
    assert (session.end.reason, (tmp_path / "a.txt").read_text()) == ("closed", "one\n")
    assert " one\n+two\n" in cli("patch", session.id).stdout
    assert "> hello" in cli("events", session.id).stderr


@pytest.mark.slow
def test_with_sync_even_a_crashed_agents_edit_reaches_the_folder_and_its_text_cannot_drive_the_terminal(
    cli, tmp_path
):
    code = r"say('\x1b[2J'); sys.stdout.flush(); open('new.txt', 'w').write('hi'); os._exit(1)"
    done = cli("chat", "scripted_agent", "--workspace", tmp_path, "--sync", "-p", code, "-p", "say('never')")
    assert (done.returncode, done.stdout, (tmp_path / "new.txt").read_text()) == (1, "\\x1b[2J\n", "hi")
    assert "exited with status 1" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "cue"), [("update('tool_call'); receive()", "[tool]"), ("ask()", "[permission]")]
)
def test_ctrl_c_cancels_the_turn_and_the_chat_goes_on(daemon, tenant, code, cue):
    command = [LAUNCHER, "session", "chat", "scripted_agent", "-p", code, "-p", "say('next')"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=daemon.environment(tenant.link.token), text=True, **pipes) as chat:
        assert any(line.startswith(cue) for line in chat.stderr)
        chat.send_signal(signal.SIGINT)
        output, notes = chat.stdout.read(), chat.stderr.read()
    assert (chat.returncode, output, "[turn cancelled]" in notes) == (1, "next\n", True)


@pytest.mark.slow
def test_an_open_session_can_be_joined_in_the_middle_of_a_turn(tenant, cli):
    session = cli("open", "scripted_agent").stdout.strip()
    assert cli("attach", session, "-p", "say('first')").stdout == "first\n"
    tenant.sessions.prompt(session, "say(ask()['result']['outcome']['optionId'])")
    eventually(lambda: tenant.sessions.get(session).questions)
    assert cli("attach", session, "--yes", "-p", "say('third')").stdout == "allow\nthird\n"
    assert json.loads(cli("close", session, "--json").stdout)["turns"] == 3


@pytest.mark.slow
def test_apply_changes_a_folder_below_a_repositorys_top_or_says_why_not(tenant, cli, tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (project := tmp_path / "project").mkdir()
    (project / "a.txt").write_text("one\n")
    cli("chat", "reference", "--workspace", project, "--yes", "-p", "!echo two >> a.txt", check=True)
    [session] = tenant.sessions.list(limit=1).items
    done, again = cli("apply", session.id, project), cli("apply", session.id, project)
    assert (done.returncode, done.stdout, (project / "a.txt").read_text()) == (0, "a.txt\n", "one\ntwo\n")
    assert (again.returncode, "a.txt: patch does not apply" in again.stderr) == (2, True)
