"""The supervisor, with the tests in systemd's place: over a real daemon, and over scripts that misbehave."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from pinfold.daemon import supervisor
from tests.support.daemon import Daemon, eventually
from tests.support.guests import processes, running

#: What a script in the daemon's place may use. `starts` counts it and those before it.
PRELUDE = """
import os, signal, subprocess, sys, time
from pinfold.daemon.systemd import listen_fds, notify, watchdog_seconds
with open("starts", "a") as file:
    file.write(".")
starts = os.path.getsize("starts")
"""


class Systemd:
    def __init__(self, inbox):
        self._inbox = inbox
        self.env = {"NOTIFY_SOCKET": "@" + inbox.getsockname()[1:].decode()}

    def hears(self, words):
        while words not in (message := self._inbox.recv(4096).decode()):
            pass
        return message


@pytest.fixture
def systemd():
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as inbox:
        inbox.bind("")
        inbox.settimeout(120)
        yield Systemd(inbox)


@pytest.fixture
def supervise(systemd, tmp_path):
    @contextmanager
    def run(script, variables="", **options):
        command = [sys.executable, "-m", supervisor.__name__, sys.executable, "-uc", PRELUDE + script]
        options |= {"cwd": tmp_path, "env": os.environ | systemd.env, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(["sh", "-c", f'{variables} exec "$@" 3<&0', "-", *command], **options) as main:
            try:
                yield main
            finally:
                main.terminate()

    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(run(*arguments, **options))


@pytest.mark.parametrize(
    ("exits", "status", "starts"), [(0, 0, 1), (2, 2, 1), (70, 1, supervisor.MAX_FAILURES)]
)
def test_only_a_failure_that_may_pass_is_tried_again_and_not_for_ever(supervise, exits, status, starts):
    main = supervise(f"print(starts); notify('READY=1'); sys.exit({exits})")
    assert (len(main.stdout.readlines()), main.wait()) == (starts, status)


def test_a_caller_waits_in_the_activated_socket_for_the_next_daemon(supervise):
    script = "(s,) = listen_fds(); sys.exit(1) if starts == 1 else s.accept()[0].send(b'second')"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        caller = socket.create_connection(listener.getsockname(), timeout=120)
        supervise(script, "LISTEN_PID=$$ LISTEN_FDS=1", stdin=listener)
    with caller:
        assert caller.recv(10) == b"second"


def test_a_daemon_that_stops_pinging_is_replaced_while_systemd_is_pinged(supervise, systemd):
    script = "print(watchdog_seconds())\nif starts == 1: notify('READY=1'); time.sleep(600)"
    main = supervise(script, "WATCHDOG_PID=$$ WATCHDOG_USEC=100000")
    systemd.hears("READY=1")
    systemd.hears("WATCHDOG=1")
    systemd.hears("STATUS=Starting")
    assert (main.stdout.read(), main.wait()) == ("0.1\n0.1\n", 0)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT])
def test_a_restarting_daemon_gets_a_signal_once_it_is_ready(supervise, systemd, number):
    script = f"""
notify('READY=1'); notify('RELOADING=1'); sys.stdin.readline(); time.sleep(0.05)
signal.pthread_sigmask(signal.SIG_BLOCK, [{number:d}]); notify('READY=1'); print(int(signal.sigwait([{number:d}])))"""
    main = supervise(script, stdin=subprocess.PIPE)
    systemd.hears("STATUS=Starting")
    main.send_signal(number)
    assert (main.communicate("\n")[0], main.returncode) == (f"{number:d}\n", 0)


def test_a_stop_ends_a_daemon_that_never_served_and_what_it_left(supervise):
    main = supervise("print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid); time.sleep(600)")
    orphan = int(main.stdout.readline())
    main.terminate()
    assert (main.wait(), Path(f"/proc/{orphan}").exists()) == (0, False)


def test_it_imports_no_library():
    program = "import sys, pinfold.daemon.supervisor; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"trio", "pydantic", "typer"} & set(imported)


@pytest.mark.slow
def test_a_guest_outlasts_a_kill_and_a_restart_of_the_daemon_and_a_stop_leaves_nothing(systemd):
    with Daemon("[server]\ndrain_seconds = 0", env=systemd.env) as service:
        main, client = service.start().process.pid, service.client()
        run, worker = running(client, "sleep 612"), service.worker_pid()
        guest = eventually(lambda: processes("612"))
        (daemon,) = set(processes(str(service.state_dir))) - {main}
        systemd.hears("READY=1")
        os.kill(daemon, signal.SIGKILL)
        systemd.hears("READY=1\nSTATUS=Serving since")
        os.kill(main, signal.SIGUSR2)
        systemd.hears("READY=1\nSTATUS=Serving since")
        service.write("pinfold.toml", "nonsense")
        os.kill(main, signal.SIGUSR2)
        systemd.hears("STATUS=Serving, but refused")

        assert [attempt.ending for attempt in service.client().runs.get(run.id).attempts] == [None]
        assert (service.worker_pid(), processes("612")) == (worker, guest)
        assert service.stop() == 0
        systemd.hears("STOPPING=1")
        assert (service.worker_pid(), processes("612"), processes(str(service.state_dir))) == (None, [], [])
