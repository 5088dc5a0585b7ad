import fcntl
import json
import os
import signal
import subprocess
import termios
from contextlib import contextmanager
from functools import partial

import httpx
import pytest

from pinfold.cli.sandboxes.copying import Copier
from pinfold.protocols.problems import Problem
from tests.support.daemon import LAUNCHER
from tests.support.sandboxes import Box

pytestmark = pytest.mark.slow


@pytest.fixture
def box(client):
    return Box(client)


@pytest.fixture
def cli(daemon, client):
    return partial(daemon.cli, "sandbox", token=client.link.token)


@pytest.fixture
def started(daemon, client):
    @contextmanager
    def start(*arguments, **options):
        options = {"stdout": subprocess.PIPE, "env": daemon.environment(client.link.token)} | options
        with subprocess.Popen([LAUNCHER, "sandbox", *arguments], **options) as process:
            try:
                yield process
            finally:
                process.kill()

    return start


def test_a_sandbox_is_made_paused_resumed_and_removed(cli, tmp_path):
    (tmp_path / "a").write_text("in ")
    made = cli("create", "--memory-mb=128", "-e", "A=b", "-l", "k=v", "--workspace", tmp_path).stdout.strip()
    assert "paused" in cli("pause", made).stdout
    refused = cli("exec", made, "true")
    assert (refused.returncode, "Resume it first" in refused.stderr) == (2, True)
    assert json.loads(cli("resume", made, "--json").stdout)["state"] == "running"
    data = bytes(range(256)) * 8000
    done = cli("exec", made, "-i", "--", "sh", "-c", "cat a -; echo $A >&2; exit 3", input=data, text=False)
    assert (done.returncode, done.stdout, done.stderr) == (3, b"in " + data, b"b\n")
    assert cli("remove", made).returncode == 0
    assert cli("list", "-l", "k=v").stdout.splitlines()[1].split()[:3] == [made, "ended", "removed"]


def test_output_streams_and_ctrl_c_reaches_the_command(box, started):
    script = "trap 'echo caught; exit 5' INT; echo up; while :; do sleep 0.1; done"
    with started("exec", box.id, "--", "sh", "-c", script) as process:
        assert process.stdout.readline() == b"up\n"
        process.send_signal(signal.SIGINT)
        assert (process.stdout.read(), process.wait()) == (b"caught\n", 5)


def test_a_reader_that_leaves_ends_the_command(box, started):
    with started("exec", box.id, "yes") as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.wait() == 128 + signal.SIGPIPE
    assert box.processes().items[0].outcome


@pytest.mark.parametrize("by_signal", [False, True])
def test_a_shell_is_raw_follows_the_size_and_gives_the_terminal_back(box, started, by_signal):
    ours, theirs = os.openpty()
    termios.tcsetwinsize(ours, (30, 100))
    before = termios.tcgetattr(theirs)

    def answer(keys, wanted):
        os.write(ours, keys)
        seen = b""
        while wanted not in seen:
            seen += os.read(ours, 4096)

    def take_terminal():
        os.setsid()
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    watch = b"""python3 -c 'import os, time
while 1: print(*os.get_terminal_size()); time.sleep(0.05)'\r"""
    with started("shell", box.id, stdin=theirs, stdout=theirs, preexec_fn=take_terminal) as process:
        answer(b"", b"# ")
        answer(watch, b"100 30")
        termios.tcsetwinsize(ours, (20, 50))
        answer(b"", b"50 20")
        answer(b"\x03", b"KeyboardInterrupt")
        process.terminate() if by_signal else os.write(ours, b"exit 4\r")
        assert process.wait() == (128 + signal.SIGHUP if by_signal else 4)
    assert termios.tcgetattr(theirs) == before
    os.close(ours)
    os.close(theirs)


def test_a_forwarded_port_serves_more_clients_at_once_than_the_sandbox_takes(client, started):
    box = Box(client, idle_seconds=5)
    box.write_file("page", data := os.urandom(3_000_000))
    next(box.events(box.spawn("exec python3 -um http.server 8000")))
    with started("forward", box.id, "8000", "--local-port=0") as process:
        address = process.stdout.readline().split()[1].decode()
        assert address.startswith("127.0.0.1:")
        assert httpx.get(f"http://{address}/page", trust_env=False).content == data
        many = ["curl", "-sfZ", "--parallel-immediate", "--noproxy", "*", f"http://{address}/?[1-40]"]
        assert subprocess.run(many, capture_output=True, check=True).stdout.count(b'href="page"') == 40
        box.remove()
        assert process.wait() == 2


def test_files_and_folders_go_both_ways(box, cli, tmp_path):
    (source := tmp_path / "tree/a b").mkdir(parents=True)
    (source / "run").write_text("#!/bin/sh\necho ran")
    (source / "run").chmod(0o755)
    (source / "link").symlink_to("run")
    assert cli("cp", tmp_path / "tree", f"{box.id}:").returncode == 0
    assert cli("cp", f"{box.id}:tree", tmp_path / "back").returncode == 0
    assert subprocess.check_output([tmp_path / "back/a b/link"]) == b"ran\n"
    copier = Copier(box.client.sandboxes, box.id, None)
    assert copier.send(f"{source}/link", "new/name") == "/workspace/new/name"
    assert copier.send(f"{source}/.", "new") == "/workspace/new"
    assert copier.send(f"{source}/run", "/opt/more/") == "/opt/more/run"
    assert box.sh("new/name; new/link; /opt/more/run").split() == ["ran"] * 3
    assert copier.fetch("new/name", str(tmp_path), 100) == str(tmp_path / "name")
    assert subprocess.check_output([tmp_path / "name"]) == b"ran\n"


def test_what_a_guest_gives_stays_in_its_folder_and_within_the_limit(box, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (out := tmp_path / "out").mkdir()
    fetch = Copier(box.client.sandboxes, box.id, None).fetch
    box.sh(f"ln -s {outside} trap; ln -s {outside}/file file; echo a > tool; chmod 6777 tool")
    fetch(".", str(out), 100)
    assert (out / "tool").stat().st_mode & 0o7777 == 0o755
    box.sh("rm trap file; mkdir trap; echo a > trap/b; seq 1000 > file")
    for source, to in ((".", out), ("trap", out), ("file", out), ("file", out / "file")):
        with pytest.raises(Problem, match="link"):
            fetch(source, str(to), 10_000)
        if source == ".":  # That put a file in the link's place.
            (out / "file").unlink()
            (out / "file").symlink_to(outside / "file")
    assert not list(outside.iterdir())
    for source in ("file", "."):
        with pytest.raises(Problem, match="--max-mb"):
            fetch(source, str(tmp_path / "large"), 100)
    assert not list((tmp_path / "large").iterdir())
