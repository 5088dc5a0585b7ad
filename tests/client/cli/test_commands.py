import json
import os
import pty
import signal
import subprocess
import sys

import pytest
import typer.main

from pinfold.cli import _COMMANDS, _application
from tests.support.daemon import LAUNCHER, Daemon, eventually
from tests.support.guests import request, running, shell

RUN = ("run", "builtin:python")


def test_run_passes_files_variables_and_input_and_returns_the_status(daemon, tmp_path):
    (tmp_path / "a b.txt").write_text("file\n")
    options = ("-f", tmp_path / "a b.txt", "-e", "X=1=2", "-i")
    done = daemon.cli(*RUN, *options, "--", "sh", "-c", "cat a* -; echo $X; exit 7", input="input\n")
    assert (done.returncode, done.stdout, done.stderr) == (7, "file\ninput\n1=2\n", "")


@pytest.mark.slow
def test_run_keeps_streams_apart_and_takes_a_folder_in_and_files_out(daemon, tmp_path):
    (tmp_path / "in/src").mkdir(parents=True)
    (tmp_path / "in/src/a").write_text("file\n")
    options = ("--separate-stderr", "-i", "--workspace", tmp_path / "in", "--output-dir", tmp_path / "out")
    script = "seq 100000; cat >&2; mkdir p; cp src/a p/a.png; exit 7"
    done = daemon.cli(
        *RUN, *options, "--output", "p/*.png", "--output", "b", "--", "sh", "-c", script, input="in\n"
    )
    assert (done.returncode, done.stdout.split()) == (7, list(map(str, range(1, 100001))))
    assert done.stderr == "in\npinfold: output b: No file matches it.\n"
    assert (tmp_path / "out/p/a.png").read_text() == "file\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        ((*RUN, "--cpu-seconds", "0.05", "--", "sh", "-c", "while :; do :; done"), 152, "cpu_limit"),
        ((*RUN, "--timeout", "0.1", "sleep", "9"), 124, "timeout"),
        ((*RUN, "--", "sh", "-c", "kill $$"), 143, "signaled"),
        ((*RUN, "nothing"), 2, "Could not run 'nothing'"),
        ((*RUN, "-f", "/missing", "true"), 2, "/missing: No such file"),
        (("run", "localhost/python:3", "true"), 2, "no image named"),
        (("runs", "show", "missing", "--json"), 2, '"code": "not_found"'),
    ],
)
def test_a_failure_has_its_status_and_one_line_that_says_why(daemon, arguments, status, said):
    done = daemon.cli(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", 1)
    assert said in done.stderr


def test_ctrl_c_cancels_the_run(daemon, client):
    argv = [LAUNCHER, *RUN, "--", "sh", "-c", "echo up; sleep 600"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, env=daemon.environment(client.link.token)) as process:
        assert process.stdout.readline() == b"up\n"
        process.send_signal(signal.SIGINT)
    assert (process.returncode, client.runs.list().items[0].outcome.ending) == (130, "cancelled")


@pytest.mark.parametrize("arguments", [("--help",), (*RUN, "true")])
def test_the_daemons_modules_are_never_imported(daemon, arguments):
    done = daemon.cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "pinfold.cli" in modules) == (0, True)
    assert not modules & {"pinfold.daemon", "pinfold.store", "pinfold.isolation", "quart", "sqlite3"}


def leaves(command, words=()):
    if not hasattr(command, "commands"):
        return [(words, command)]
    return [leaf for name, inner in command.commands.items() for leaf in leaves(inner, (*words, name))]


def test_every_command_takes_json_and_has_help():
    commands = leaves(typer.main.get_command(_application(list(_COMMANDS))))
    assert len(commands) > len(_COMMANDS)
    assert [
        words for words, c in commands if not c.help or not any("--json" in p.opts for p in c.params)
    ] == []


@pytest.mark.slow
def test_the_shell_completes_commands(daemon):
    env = {"_PINFOLD_COMPLETE": "complete_bash", "COMP_WORDS": "pinfold tenant di", "COMP_CWORD": "2"}
    assert daemon.cli(env=env).stdout.split() == ["disable"]


@pytest.mark.slow
def test_an_operator_manages_tenants_and_tokens(daemon):
    def ask(*arguments, token=None):
        return json.loads(daemon.cli(*arguments, "--json", token=token).stdout)

    first = ask("tenant", "create", "cli-team", "--weight", "3", "--max-leases", "2")["token"]
    assert ask("tenant", "change", "cli-team", "--max-leases", "0")["max_leases"] is None
    assert ask("tenant", "show", token=first)["weight"] == 3
    made = ask("token", "create", "--tenant", "cli-team", "--name", "a\x1b[2J\nb", "--scope", "read")
    assert ask("token", "revoke", made["token"])["id"] == made["id"]
    assert ask("token", "revoke", made["id"])["revoked_at"]
    table = daemon.cli("token", "list", "--tenant", "cli-team").stdout.splitlines()
    assert (table[0].split()[:2], table[1].split()[:2]) == (["ID", "NAME"], [made["id"], "a\\x1b[2J\\nb"])
    assert ask("tenant", "disable", "cli-team")["disabled"]
    assert "create_tenant" in daemon.cli("audit").stdout


@pytest.mark.slow
def test_a_batch_from_a_file_is_awaited_through_a_rate_limit_and_exits_1_if_a_run_fails(daemon, tmp_path):
    client = daemon.tenant(requests_per_second=1)
    (tmp_path / "runs.json").write_text(json.dumps([request("true"), request("false")]), encoding="utf-16")
    done = daemon.cli("runs", "submit", tmp_path / "runs.json", "--wait", token=client.link.token)
    assert (done.returncode, [line[-6:] for line in done.stdout.splitlines()[1:]]) == (
        1,
        ["exit 0", "exit 1"],
    )


def on_a_terminal(daemon, client, arguments, until):
    ours, theirs = pty.openpty()
    env = daemon.environment(client.link.token) | {"TERM": "xterm", "COLUMNS": "200", "LINES": "50"}
    with (
        subprocess.Popen([LAUNCHER, *arguments], stdout=theirs, env=env) as process,
        open(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        seen = b""
        while until.encode() not in seen:
            seen += screen.read(4096)
        process.kill()
    return seen


@pytest.mark.slow
def test_top_shows_what_runs_and_why_the_rest_waits(daemon):
    client = daemon.tenant(max_leases=1)
    holder, waiting = running(client), client.runs.submit(request("true"))
    assert holder.id.encode() in on_a_terminal(daemon, client, ["top"], waiting.waiting_for.detail)
    assert waiting.id in daemon.cli("top", token=client.link.token).stdout
    assert "Queued 1" in daemon.cli("status", token=client.link.token).stdout
    client.runs.cancel(holder.id)


def test_a_stored_log_cannot_drive_a_terminal(daemon, client):
    run, _ = shell(client, r"printf '\033]0;title\007end'")
    assert on_a_terminal(daemon, client, ["runs", "log", run.id], "end") == rb"\x1b]0;title\x07end"


class Alone(Daemon):
    """A user on a machine with no daemon: it has a network of its own, and an empty /run."""

    def shell(self, script):
        env = {k: v for k, v in os.environ.items() if not k.startswith(("PINFOLD_", "XDG_"))}
        env |= {"HOME": str(self.state_dir), "PATH": f"{os.path.dirname(sys.executable)}:{env['PATH']}"}
        apart = 'ip link set lo up && mount -t tmpfs none /run && exec "$@"'
        argv = [
            "unshare",
            "--net",
            "--mount",
            "sh",
            "-c",
            apart,
            "-",
            *self.account.command("sh", "-c", script),
        ]
        return subprocess.run(argv, capture_output=True, text=True, env=env, cwd="/", timeout=200)


@pytest.mark.slow
def test_with_no_daemon_overlapping_commands_share_a_private_one_which_then_stops():
    with Alone() as user:
        done = user.shell(
            "pinfold run builtin:python echo one & pinfold run builtin:python echo two; wait; pinfold status"
        )
        assert sorted(done.stdout.split()) == ["one", "two"]
        assert done.stderr.count("starts a private one") == 2
        assert "No daemon answers" in done.stderr
        eventually(lambda: "message=stopped" in (user.state_dir / ".cache/pinfold/private/log").read_text())


@pytest.mark.system
def test_the_mcp_server_starts_a_private_daemon_even_where_an_earlier_release_had_one():
    from tests.support.mcp_host import OPENING

    earlier = (
        "[server]\ndrain_seconds = 0\n\n[scheduler]\nspare_sandboxes = 0\n\n[pools.default]\n"
        'kinds = ["command", "check", "session", "gate", "build"]\n\n[retention]\ndays = 1\n'
    )
    with Alone() as user:
        done = user.shell(f"""
            mkdir -p ~/.cache/pinfold/private; cd ~/.cache/pinfold/private
            cp {user.write("earlier", earlier)} pinfold.toml
            ask() {{ cat {user.write("in", OPENING)}; until grep -qs '"id":2' ~/out; do sleep 0.1; done; }}
            ask | pinfold mcp > ~/out; cat ~/out; grep -c message=stopped log
        """)
        assert "exit status 0" in done.stdout
        assert done.stdout.endswith("\n1\n")


@pytest.mark.slow
def test_a_daemon_with_no_options_is_found_and_a_user_without_a_token_is_asked_for_one():
    with Alone() as user:
        done = user.shell("""
            pinfold serve 2> ~/log & until grep -q ready ~/log; do kill -0 $! || exit; sleep 0.1; done
            pinfold run builtin:python echo by-socket
            export XDG_STATE_HOME=/nowhere
            pinfold run builtin:python echo never
            PINFOLD_TOKEN=$(cat ~/.local/state/pinfold/admin.token) pinfold run builtin:python echo by-port
            kill $!; wait $!
        """)
        assert (done.returncode, done.stdout.split()) == (0, ["by-socket", "by-port"])
        assert "A token is needed for the daemon at http://127.0.0.1:7420" in done.stderr
        assert "private" not in done.stderr
