"""Hosts that cannot confine a guest are refused, with the cause and the fix."""

import errno
import json
import os
import subprocess
from pathlib import Path

import pytest

from pinfold.isolation.files.space import DiskFloor
from pinfold.isolation.linux import bootstrap, hierarchy, userns
from pinfold.isolation.linux.doctor import _disk
from pinfold.isolation.linux.errors import UnsupportedHost
from pinfold.isolation.worker.endings import interpret
from tests.support import leaks
from tests.support.daemon import LAUNCHER, Daemon, eventually
from tests.support.guests import request, shell


def test_a_cgroup_v2_host_and_a_v1_host_are_both_found():
    v2 = hierarchy.locate("0::/a/b\n", "1 2 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n")
    assert (v2.version, v2.own["pids"]) == (2, Path("/sys/fs/cgroup/a/b"))
    names = ("memory", "cpu,cpuacct", "pids")
    v1 = hierarchy.locate(
        "".join(f"1:{name}:/x\n" for name in names),
        "".join(f"1 2 0:1 / /sys/fs/cgroup/{name} rw - cgroup cgroup rw,{name}\n" for name in names),
    )
    assert (v1.version, v1.own["cpu"]) == (1, Path("/sys/fs/cgroup/cpu,cpuacct/x"))


def test_a_controller_that_is_not_delegated_is_named_with_the_drop_in(tmp_path):
    (tmp_path / "cgroup.controllers").write_text("memory pids\n")
    with pytest.raises(UnsupportedHost, match=r"cpu controller is not delegated.*delegate\.conf"):
        hierarchy.Hierarchy(2, dict.fromkeys(hierarchy.CONTROLLERS, tmp_path)).check()


def test_an_account_without_subordinate_ids_is_told_the_command_for_a_free_range(tmp_path):
    (tmp_path / "subuid").write_text("someone:100000:65536\n")
    with pytest.raises(UnsupportedHost, match="usermod --add-subuids 165536-231071"):
        userns.first_subordinate(tmp_path / "subuid", 54321)


def test_ubuntus_restriction_is_named_when_a_namespace_is_refused(tmp_path):
    for name, value in (
        ("sys/kernel/apparmor_restrict_unprivileged_userns", "1"),
        ("self/attr/apparmor/current", "unconfined"),
    ):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(value)
    unfit = userns.explain_refusal(OSError(errno.EPERM, "Operation not permitted"), tmp_path)
    assert "AppArmor" in unfit.cause
    assert "etc/apparmor.d/pinfold" in unfit.fix


def test_an_old_kernel_is_refused():
    with pytest.raises(UnsupportedHost, match=r"5\.12"):
        bootstrap.check_kernel("5.4.0-generic")


def test_a_kill_for_memory_that_was_not_the_guests_own_is_never_its_fault():
    assert interpret(9, 1, own_oom=False, survives_oom_kills=False).ending == "lost"
    assert interpret(0, 1, own_oom=True, survives_oom_kills=False).ending == "out_of_memory"
    assert interpret(0, 1, own_oom=True, survives_oom_kills=True).ending == "exited"


def test_a_kill_at_a_parents_limit_is_lost(start_daemon):
    daemon = start_daemon()
    client = daemon.client()
    shell(client, "true")
    (parent,) = daemon.cgroup("memory").glob("pinfold-" + "[0-9a-f]" * 16)
    name = "memory.max" if (parent / "memory.max").exists() else "memory.limit_in_bytes"
    (parent / name).write_text(str(100 << 20))
    outcome = shell(client, "exec dd if=/dev/zero of=/dev/null bs=500M count=1")[0].outcome
    assert (outcome.ending, outcome.detail) == (
        "lost",
        "The host ran out of memory, and the kernel killed the guest.",
    )


def refusal(daemon, *wrapper):
    argv = [
        *wrapper,
        LAUNCHER,
        "serve",
        "--config",
        daemon.config,
        "--state-dir",
        daemon.state_dir,
        "--listen",
        daemon.url,
    ]
    done = subprocess.run(daemon.account.command(*argv), capture_output=True, text=True, cwd="/", timeout=60)
    assert done.returncode == 2
    assert "Traceback" not in done.stderr
    return done.stderr


def test_a_daemon_that_cannot_map_ids_does_not_start():
    with Daemon() as daemon:
        assert "NoNewPrivileges is set" in refusal(daemon, "setpriv", "--no-new-privs")


def test_a_daemon_without_a_runtime_does_not_start():
    with Daemon('[sandbox]\nruntime = "no-such-runtime"') as daemon:
        assert "apt-get install crun" in refusal(daemon)


def test_a_daemon_that_may_not_make_cgroups_does_not_start():
    with Daemon() as daemon:
        for folder in daemon.account.cgroups:
            os.chown(folder, 0, 0)
        daemon.account.delegated = False
        assert "may not make cgroups" in refusal(daemon)


@pytest.mark.parametrize(("wrapper", "status"), [((), 0), (("setpriv", "--no-new-privs"), 1)])
def test_doctor_runs_a_real_sandbox_and_gives_each_fault_its_fix(wrapper, status):
    with Daemon() as daemon:
        argv = daemon.account.command(*wrapper, LAUNCHER, "doctor", "--json", "--state-dir", daemon.state_dir)
        done = subprocess.run(argv, capture_output=True, text=True, cwd="/")
    findings = {finding["topic"]: finding for finding in json.loads(done.stdout)["findings"]}
    assert (done.returncode, findings["sandbox"]["status"]) == (status, "failed" if status else "ok")
    assert all(finding["fix"] for finding in findings.values() if finding["status"] != "ok")
    assert "watched" in findings["disk"]["detail"]


def test_doctor_notes_folders_that_are_kept_in_memory():
    def topics(state_dir, scratch_dir):
        return {finding.topic for finding in _disk(Path(state_dir), Path(scratch_dir), DiskFloor(0))} - {
            "disk"
        }

    assert (topics("/usr", "/dev/shm"), topics("/dev/shm", "/usr")) == ({"scratch"}, {"state"})


@pytest.mark.system
def test_many_runs_leave_no_descriptor_mount_keyring_cgroup_folder_or_zombie(start_daemon):
    daemon = start_daemon("[scheduler]\nspare_sandboxes = 0")
    client = daemon.client()

    def after(count):
        scripts = ["true", "sleep 9 &", "kill -9 $$", "mkdir -p a/b; chmod 0 a"]
        runs = client.runs.submit_batch([request(scripts[n % 4]) for n in range(count)], wait=200).runs
        assert {run.outcome.ending for run in runs} == {"exited", "signaled"}
        eventually(lambda: not any(leaks.sandboxes(daemon).values()))
        return leaks.holdings(daemon)

    before = after(20)
    # SQLite opens a few files when a connection is first used.
    assert all(count <= before[name] + (name == "fds") * 4 for name, count in after(200).items())
