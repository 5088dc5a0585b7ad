"""What a guest can see and do, asked from inside. Each runs under both accounts and both runtimes."""

import json
import os
import socket
from pathlib import Path

import pytest

from tests.support.daemon import Daemon, eventually
from tests.support.guests import output, processes, python, running, shell

SETUPS = {"rootless": (False, "crun"), "root": (True, "crun"), "runc": (False, "runc")}


@pytest.fixture(
    scope="module",
    params=["rootless", *(pytest.param(name, marks=pytest.mark.slow) for name in ("root", "runc"))],
)
def daemon(request):
    root, runtime = SETUPS[request.param]
    with Daemon(f'[sandbox]\nruntime = "{runtime}"', root=root, env={"HOST_SECRET": "hunter2"}) as own:
        yield own.start()


def test_the_daemon_says_whether_it_is_rootless(daemon, client):
    assert client.host.status().rootless == (daemon.account.uid != 0)
    assert ("not rootless" in daemon.log()) == (daemon.account.uid == 0)


def test_a_guest_is_nobody_special_and_has_no_capabilities(client):
    status = dict(
        line.split(":\t") for line in output(shell(client, "grep ':\t.' /proc/self/status")).splitlines()
    )
    assert status["Uid"].split() == status["Gid"].split() == ["65532"] * 4
    assert {int(status[f"Cap{name}"], 16) for name in ("Inh", "Prm", "Eff", "Bnd", "Amb")} == {0}
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")


def test_on_the_host_a_guest_is_neither_root_nor_the_daemon_and_shares_no_namespace(daemon, client):
    running(client, "exec sleep 60123")
    (pid,) = eventually(lambda: processes("60123"))
    assert Path(f"/proc/{pid}").stat().st_uid not in (0, daemon.account.uid)
    for name in ("user", "pid", "mnt", "net", "ipc", "uts", "cgroup"):
        others = {os.readlink(f"/proc/{other}/ns/{name}") for other in (os.getpid(), daemon.worker_pid())}
        assert os.readlink(f"/proc/{pid}/ns/{name}") not in others


def test_only_the_scratch_folders_are_writable(client):
    folders = "/ /usr /etc /dev /proc/sys /sys/fs/cgroup /tmp /workspace /dev/shm"
    script = f"for d in {folders}; do touch $d/x 2>&- && echo $d; done; grep ' / ' /proc/mounts"
    *writable, root = output(shell(client, script)).splitlines()
    assert writable == ["/tmp", "/workspace", "/dev/shm"]
    assert root.split()[3].startswith("ro,")


def test_a_guest_has_its_own_loopback_and_no_other_network(client):
    with socket.create_server(("127.0.0.1", 0)) as host_listener:
        source = f"""
            import socket
            print([name for _, name in socket.if_nameindex()], len(open("/proc/net/route").readlines()[1:]))
            print(socket.socket().connect_ex(("127.0.0.1", {host_listener.getsockname()[1]})) != 0)
            with socket.create_server(("localhost", 0)) as own:
                print(socket.socket().connect_ex(own.getsockname()))
        """
        assert output(python(client, source)).splitlines() == ["['lo'] 0", "True", "0"]


def test_a_guest_sees_no_file_variable_descriptor_or_process_of_the_host(daemon, client):
    source = f"""
        import json, os
        fds = [fd for fd in range(3, 1024) if os.path.exists(f"/proc/self/fd/{{fd}}")]
        files = [p for p in {[str(daemon.folder), __file__, "/etc/shadow", "/etc/subuid"]} if os.path.exists(p)]
        pids = [p for p in os.listdir("/proc") if p.isdigit()]
        print(json.dumps([fds, files, sorted(os.environ), pids, os.getpid()]))
    """
    fds, files, variables, pids, own = json.loads(output(python(client, source, env={"GIVEN": "1"})))
    assert (fds, files, pids) == ([], [], ["1", str(own)])
    assert set(variables) - {"PWD"} == {
        "GIVEN",
        "HOME",
        "LANG",
        "PATH",
        "GOMAXPROCS",
        "OMP_NUM_THREADS",
        "PYTHON_CPU_COUNT",
    }


def test_nothing_is_left_from_the_previous_run(client):
    look = (
        "ls -A /tmp . /dev/shm | grep -c left; grep -c . /proc/sysvipc/shm; grep -l '6012[4]' /proc/*/cmdline"
    )
    leave = "touch /tmp/left left /dev/shm/left; "
    leave += "python3 -c 'import ctypes; ctypes.CDLL(None).shmget(7, 4096, 0o1666)'"
    assert shell(client, f"{leave}; setsid sleep $((60123 + 1)) & {look}")[1].split()[:2] == ["3", "2"]
    assert shell(client, look)[1].split() == ["0", "1"]
    assert not processes("60124")


def test_the_calls_that_would_widen_a_sandbox_are_refused(client):
    source = """
        import ctypes, platform
        libc = ctypes.CDLL(None, use_errno=True)
        keyctl = {"x86_64": 250, "aarch64": 219}[platform.machine()]
        calls = {
            "unshare": lambda: libc.unshare(0x10000000),
            "mount": lambda: libc.mount(b"none", b"/tmp", b"tmpfs", 0, None),
            "setns": lambda: libc.setns(0, 0),
            "keyctl": lambda: libc.syscall(keyctl, 1, None),
            "io_uring": lambda: libc.syscall(425, 1, ctypes.create_string_buffer(120)),
            "setuid": lambda: libc.setuid(0),
        }
        print([name for name, call in calls.items() if call() != -1 or ctypes.get_errno() not in (1, 38)])
    """
    assert output(python(client, source)) == "[]"


def test_a_guest_cannot_kill_or_read_the_init_that_reports_on_it(client):
    run, log = shell(client, "kill -9 1; kill -STOP 1; ls /proc/1/fd || echo hidden; exit 7")
    assert (run.outcome.ending, run.outcome.exit_code, log.split()[-1]) == ("exited", 7, "hidden")


def test_the_memory_limit_holds(client):
    run, _ = shell(client, "dd if=/dev/zero of=/dev/null bs=1500M count=1")
    assert run.outcome.ending == "out_of_memory"


def test_a_guest_cannot_hold_the_lock_of_a_pipe_that_the_worker_reads(client):
    script = """
import errno, os, socket
silent, other = socket.socketpair()
silent.setblocking(False)
for wait in (
    lambda: os.splice(silent.fileno(), 1, 1),
    lambda: os.splice(os.pipe()[0], silent.fileno(), 1, flags=os.SPLICE_F_NONBLOCK),
    lambda: os.sendfile(1, silent.fileno(), None, 1),
    lambda: os.sendfile(1, silent.fileno(), 0, 1),
):
    try: wait()
    except OSError as error: print(errno.errorcode[error.errno], flush=True)
open("file", "w").write("sent")
os.sendfile(1, os.open("file", os.O_RDONLY), 0, 4)
"""
    assert output(python(client, script)).split() == ["EINVAL", "EINVAL", "EINVAL", "ESPIPE", "sent"]
