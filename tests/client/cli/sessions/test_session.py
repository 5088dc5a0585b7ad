import json
import signal
import subprocess

import pytest

from tests.support.agents import REFERENCE, SCRIPTED_AGENT, of_type, published, release_of, verified_profile
from tests.support.daemon import LAUNCHER, eventually

CONFIGURATION = {
    "opened": {"modes": {"currentModeId": "code", "availableModes": [{"id": "code"}, {"id": "plan"}]}},
    "on_close": "os.path.exists('farewell') and say('goodbye')",
}


@pytest.fixture(scope="module")
def tenant(daemon):
    """Has the agents `reference` and `scripted_agent`."""
    client = daemon.tenant()
    for name, program in (("reference", REFERENCE), ("scripted_agent", SCRIPTED_AGENT)):
        profile = verified_profile(client, release_of(program), CONFIGURATION)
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


@pytest.mark.slow
def test_a_job_gives_a_file_a_mode_and_variables_and_fails_at_a_refusal(tenant, cli, tmp_path):
    (task := tmp_path / "task.py").write_text("say(os.environ['TICKET'])\nask(title='rm -r')\n")
    files = ("--prompt-file", task) * 2
    done = cli(
        *(
            "chat",
            "scripted_agent",
            *files,
            "--mode",
            "plan",
            "--fail-on-refusal",
            "-e",
            "TICKET=7",
            "-l",
            "job=a",
        ),
        stdin=subprocess.DEVNULL,
    )
    assert (done.returncode, done.stdout) == (1, "7\n")
    assert "a permission was refused: rm -r" in done.stderr
    [session] = tenant.sessions.list(labels={"job": "a"}).items
    sent = [message.get("method") for message in of_type(tenant.sessions.events(session.id), "acp.sent")]
    assert sent[2:] == ["session/set_mode", "session/prompt", None]


@pytest.mark.slow
def test_resume_says_that_the_memory_is_gone_and_an_unknown_mode_leaves_no_session_open(tenant, cli):
    old = tenant.sessions.close(tenant.sessions.create({"agent": "scripted_agent"}, wait=60).id)
    done = cli("resume", old.id, "--mode", "Plan")
    assert (done.returncode, done.stdout) == (2, "")
    assert "memory of the conversation did not" in done.stderr
    assert "'Plan' is not a mode of this agent; it has code, plan" in done.stderr
    assert tenant.sessions.get(tenant.sessions.get(old.id).resumed_by).end.reason == "closed"


@pytest.mark.slow
def test_chat_shows_what_is_said_between_turns_and_goes_on_after_an_idle_end(daemon, tenant):
    agent = published(tenant, tenant.agents.get("scripted_agent").harness, idle_seconds=1)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = daemon.environment(tenant.link.token)
    with subprocess.Popen([LAUNCHER, "session", "chat", agent], env=environment, text=True, **pipes) as chat:
        end_turn = "send(id=request['id'], result={'stopReason': stop}); stop = None"
        print(rf"open('kept', 'w').write('kept'); {end_turn}; say('late\n')", file=chat.stdin, flush=True)
        assert chat.stdout.readline() == "late\n"
        assert any("idle for" in line for line in chat.stderr)
        print("open('farewell', 'w'); say(open('kept').read())", file=chat.stdin)
        chat.stdin.close()
        output, notes = chat.stdout.read(), chat.stderr.read()
    assert (chat.returncode, output) == (0, "kept\ngoodbye\n"), notes
