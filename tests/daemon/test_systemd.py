import os
import socket
import subprocess
import sys

import pytest
import trio

from pinfold.daemon import systemd


@pytest.fixture(params=["path", "abstract"])
def supervisor(request, tmp_path, monkeypatch):
    name = str(tmp_path / "n") if request.param == "path" else f"@pinfold-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as inbox:
        inbox.bind(name.replace("@", "\0"))
        inbox.setblocking(False)
        monkeypatch.setenv("NOTIFY_SOCKET", name)
        yield inbox


def test_a_state_reaches_systemd(supervisor):
    systemd.notify("READY=1")
    assert supervisor.recv(100) == b"READY=1"


def test_an_unreachable_systemd_is_only_logged(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "gone"))
    systemd.notify("READY=1")
    assert "could not send READY=1" in caplog.text


async def test_the_watchdog_pings_several_times_per_deadline(supervisor, monkeypatch, autojump_clock):
    monkeypatch.setenv("WATCHDOG_USEC", "30000000")
    with trio.move_on_after(29):
        await systemd.watchdog()
    assert [supervisor.recv(100) for _ in range(3)] == [b"WATCHDOG=1"] * 3


async def test_another_process_s_watchdog_is_left_alone(supervisor, monkeypatch):
    monkeypatch.setenv("WATCHDOG_USEC", "30000000")
    monkeypatch.setenv("WATCHDOG_PID", "1")
    await systemd.watchdog()
    with pytest.raises(BlockingIOError):
        supervisor.recv(100)


def test_another_process_s_sockets_are_left_alone(monkeypatch):
    monkeypatch.setenv("LISTEN_PID", "1")
    monkeypatch.setenv("LISTEN_FDS", "1")
    assert systemd.listen_fds() == []
    assert "LISTEN_FDS" not in os.environ


def test_activated_sockets_are_taken_once_and_kept_from_children():
    program = (
        "from pinfold.daemon.systemd import listen_fds; (s,) = listen_fds();"
        "print(s.getsockname()[1], s.get_inheritable(), listen_fds())"
    )
    activate = 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0'
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = ["sh", "-c", activate, "sh", sys.executable, "-c", program]
        output = subprocess.check_output(command, stdin=listener, text=True)
        assert output == f"{listener.getsockname()[1]} False []\n"
