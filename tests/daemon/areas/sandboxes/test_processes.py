import json
import os
import signal
import socket
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest

from pinfold import Problem
from pinfold.daemon.areas.sandboxes.live import MAX_CALLS
from tests.support.daemon import eventually
from tests.support.sandboxes import Box, refusal


def text(events, kind="stdout"):
    return "".join(event.data["text"] for event in events if event.type == kind)


def until(events, wanted):
    seen = ""
    while wanted not in seen:
        seen += text([next(events)])
    return seen


def test_a_command_runs_as_root_or_a_chosen_user_on_a_root_that_lasts(box):
    box.sh("echo 'app:x:1200:1201::/home/app:/bin/sh' >> /etc/passwd; echo extra:x:1300:app >> /etc/group")
    assert box.sh("id -u; pwd; echo kept > /usr/note; chown 1200 /usr/note") == "0\n/workspace"
    assert box.sh("id -u; id -G; echo $HOME $USER; cat /usr/note", user="app").split("\n") == [
        *("1200", "1201 1300", "/home/app app", "kept")
    ]
    assert "Permission denied" in box.run("echo > /usr/other", user="1200").stderr.text
    missing = box.run("true", user="nobody-here")
    assert (missing.ending, "no user or group 'nobody-here'" in missing.detail) == ("failed_to_start", True)


def test_a_user_that_the_image_lacks_is_made_with_a_home(client):
    box = Box(client, user="user", env={"A": "a"})
    assert box.sh("id -un; pwd; touch x /workspace/x; echo $A", cwd="~") == "user\n/home/user\na"


def test_root_has_a_package_managers_capabilities_and_cannot_reach_the_init_or_its_limits(box):
    script = """grep -E '^(CapEff|NoNewPrivs)' /proc/self/status | cut -f2; kill -9 1; kill -STOP 1
        cat /proc/1/environ 2>/dev/null || echo hidden; ls /proc/self/fd | wc -l
        for file in $(find /sys/fs/cgroup -name cgroup.procs); do (echo 0 > $file) 2>/dev/null && echo left; done
        python3 -c 'import ctypes; c = ctypes.CDLL(None); print(c.unshare(0x10000000), c.ptrace(16, 1, 0, 0))'
        rm /.pinfold-init"""
    assert box.sh(script).split() == ["00000000800004fb", "1", "hidden", "4", "-1", "-1"]
    assert box.stat("/").kind == "folder"


def test_a_limit_ends_a_command_with_all_that_it_started_and_the_sandbox_goes_on(box):
    assert box.run("setsid sleep 60180 & sleep 99", timeout_seconds=0.2).ending == "timeout"
    assert box.run("while :; do :; done", cpu_seconds=0.05).ending == "cpu_limit"
    assert box.run("python3 -c 'b\"x\" * (300 << 20)'").ending == "out_of_memory"
    assert box.run("yes", output_mb=1).ending == "output_limit"
    assert box.run("cat", stdin={"text": "1 2"}, expect={"text": "1\n2\n"}).matched
    assert "60180" not in box.sh("cat /proc/[0-9]*/cmdline").replace("cat /proc", "")


def test_what_a_command_leaves_running_lives_on_and_may_print(box):
    box.sh("(until [ -e go ]; do sleep 0.02; done; seq 100000; echo > done) &")
    box.sh("touch go; until [ -e done ]; do sleep 0.02; done")


def test_an_empty_input_is_a_file_like_any_other(box):
    assert box.sh("test -f /dev/stdin && wc -c") == "0"


def test_a_background_process_costs_the_worker_few_descriptors(start_daemon):
    box = Box((daemon := start_daemon("[scheduler]\nspare_sandboxes = 0")).client())
    descriptors = f"/proc/{daemon.worker_pid()}/fd"
    before = len(os.listdir(descriptors))
    for _ in range(20):
        box.spawn("sleep 9999")
    assert len(os.listdir(descriptors)) - before <= 20 * 5


@contextmanager
def calling(daemon, box, script, key=None):
    """Ask for a command, and hang up at the end of the block."""
    body, token = json.dumps({"command": ["sh", "-c", script]}), box.client.link.token
    with socket.socket(socket.AF_UNIX) as caller:
        caller.connect(daemon.url.removeprefix("unix:"))
        head = f"Host: pinfold\r\nAuthorization: Bearer {token}\r\nContent-Length: {len(body)}"
        head += f"\r\nIdempotency-Key: {key}" if key else ""
        caller.sendall(f"POST /v1/sandboxes/{box.id}/exec HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        yield


def test_a_command_whose_caller_leaves_runs_to_its_end(daemon, box):
    with calling(daemon, box, "touch begun; until [ -e go-on ]; do sleep 0.02; done; touch ended"):
        box.sh("until [ -e begun ]; do sleep 0.02; done")
    box.sh("sleep 0.2; touch go-on; until [ -e ended ]; do sleep 0.02; done", timeout_seconds=60)


def test_a_retry_with_the_key_of_a_caller_that_left_gets_that_commands_result(daemon, box):
    script = "echo once >> times; sleep 1; cat times"
    with calling(daemon, box, script, key="left"):
        box.sh("until [ -e times ]; do sleep 0.02; done")
    reply = daemon.http(box.client.link.token).post(
        f"/v1/sandboxes/{box.id}/exec",
        content=json.dumps({"command": ["sh", "-c", script]}),
        headers={"Idempotency-Key": "left"},
    )
    assert (reply.json()["stdout"]["text"], reply.headers["Idempotent-Replayed"]) == ("once\n", "true")


def test_commands_whose_callers_left_count_against_the_limit_until_they_end(daemon, box):
    def is_admitted():
        with suppress(Problem):
            return box.run("true").passed

    gate = box.spawn("mkfifo begun; echo ready; cat <> begun & read line; touch go-on", stdin=True)
    with closing(box.events(gate)) as said:
        until(said, "ready")
        for number in range(MAX_CALLS):
            with calling(daemon, box, f"echo {number}. > begun; until [ -e go-on ]; do sleep 0.2; done"):
                until(said, f"{number}.")
    assert refusal(box.run, "true") == (429, "too_many_calls")
    box.input(gate, b"\n")
    eventually(is_admitted)


def test_a_command_whose_caller_left_does_not_hold_up_a_restart(start_daemon):
    box = Box((daemon := start_daemon()).client())
    with calling(daemon, box, "touch begun; until [ -e go-on ]; do sleep 0.02; done; touch ended"):
        box.sh("until [ -e begun ]; do sleep 0.02; done")
    daemon.restart()
    box.sh("touch go-on; until [ -e ended ]; do sleep 0.02; done", timeout_seconds=60)


def test_a_background_process_takes_input_and_is_followed_again_from_any_offset(box):
    process = box.spawn("echo $$; read line; echo é$line >&2; cat; exit 4", stdin=True, name="echo")
    [listed] = box.processes().items
    assert (listed.name, listed.outcome, until(box.events(process), "\n")) == (
        "echo",
        None,
        f"{listed.pid}\n",
    )
    box.input(process, b"one\n")
    box.input(process, b"two", close=True)
    events = list(box.events(process))
    assert (text(events), text(events, "stderr")) == (f"{listed.pid}\ntwo", "éone\n")
    assert (events[-1].type, events[-1].data["exit_code"], box.process(process).outcome.exit_code) == (
        "exit",
        4,
        4,
    )
    assert text(box.events(process, after=events[-2].id - 2)) == "wo"
    assert refusal(box.input, process, b"late") == (409, "input_closed")
    assert refusal(box.process, "main") == refusal(box.events, "main") == (404, "not_found")


@pytest.mark.slow
def test_a_reader_gets_every_byte_of_a_flood_and_with_none_the_oldest_is_dropped(box):
    assert len(text(box.events(box.spawn("yes | head -c 8000000")))) == 8_000_000
    unread = box.spawn("yes | head -c 3000000")
    eventually(lambda: box.process(unread).outcome)
    dropped, *rest = box.events(unread)
    assert (dropped.type, dropped.data["bytes"] + len(text(rest))) == ("dropped", 3_000_000)


def test_a_terminal_is_real_and_can_be_resized_and_interrupted(box):
    process = box.start(
        {"command": ["bash", "--norc"], "terminal": {"columns": 100, "rows": 30}, "user": "1000"}
    ).id
    events, size = (
        box.events(process),
        b"python3 -c 'import os; print(*os.get_terminal_size(), os.ttyname(0))'\n",
    )
    box.input(process, size)
    until(events, "100 30 /dev/pts/0")
    box.resize(process, 50, 20)
    box.input(process, size + b"sh -c 'echo $((6 * 7)); exec sleep 999'\n")
    assert "50 20" in until(events, "42\r\n")
    box.input(process, b"\x03")
    until(events, "^C")
    box.input(process, b"exit $?\n")
    assert list(events)[-1].data["exit_code"] == 128 + signal.SIGINT


def test_a_signal_reaches_a_process_and_a_kill_all_that_it_started(box):
    polite, tree = box.spawn("exec sleep 999"), box.spawn("setsid sleep 60181 & echo up; wait")
    until(box.events(tree), "up")
    box.signal(polite)
    assert list(box.events(polite))[-1].data["signal"] == signal.SIGTERM
    assert box.signal(tree, 9).outcome.signal == 9
    assert "60181" not in box.sh("cat /proc/[0-9]*/cmdline")
    assert list(box.events(box.start({"command": ["nothing"]}).id))[-1].data["ending"] == "failed_to_start"
    assert refusal(box.spawn, "true", user="nobody-here") == (422, "failed_to_start")


@pytest.mark.slow
def test_background_processes_are_bounded_and_ended_ones_make_room(box):
    first, *_ = [box.start({"command": ["sleep", "999"]}).id for _ in range(64)]
    assert refusal(box.spawn, "true") == (429, "too_many_processes")
    box.signal(first, 9)
    box.spawn("true")
    assert refusal(box.process, first) == (404, "not_found")


def test_a_port_is_reached_in_both_directions(box):
    assert refusal(box.connect, 8000) == (409, "port_closed")
    server = """import socket
listener = socket.create_server(("::1", 8000), family=socket.AF_INET6); print("up", flush=True)
peer = listener.accept()[0]; peer.sendall(peer.makefile("rb").read()[::-1])"""
    until(box.events(box.start({"command": ["python3", "-c", server]}).id), "up")
    connection, data = box.connect(8000).id, bytes(range(256)) * 8000
    box.send(connection, data, close=True)
    assert b"".join(box.receive(connection)) == data[::-1]
    assert refusal(box.receive, connection) == (404, "not_found")


def test_a_long_command_runs_whole_and_only_its_beginning_is_listed(box):
    started = box.start({"command": ["sh", "-c", "echo ${#0} $1", "x" * 100_000, "last"]})
    assert started.command == ["sh", "-c", "echo ${#0} $1", "x" * 4076]
    assert next(iter(box.events(started.id))).data["text"] == "100000 last\n"


def test_a_group_holds_for_root_too_and_only_the_start_of_a_huge_table_is_read(box):
    box.sh("echo early:x:7:8::/: >> /etc/passwd; seq 1000 >> /etc/passwd; echo late:x:9:9::/: >> /etc/passwd")
    assert [box.sh("id -g", user=user) for user in ("root:7", "early")] == ["7", "8"]
    assert {box.run("true", user=user).ending for user in ("late", "early:unknown")} == {"failed_to_start"}


@pytest.mark.slow
def test_only_so_many_pipes_are_kept_open_for_what_commands_left_running(daemon, box):
    def held():
        return {Path(os.path.realpath(fd)).name for fd in Path(f"/proc/{daemon.worker_pid()}/fd").iterdir()}

    links = [box.sh("sleep 600 & readlink /proc/$$/fd/1 /proc/$$/fd/2") for _ in range(40)]
    pipes = set(" ".join(links).split())
    eventually(lambda: len(pipes & held()) == 64)
