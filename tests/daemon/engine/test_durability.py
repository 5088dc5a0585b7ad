"""Faults of the host, which only a real daemon can meet."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pinfold import Problem
from tests.support.agents import SCRIPTED_AGENT, Talk, published, release_of, verified_profile
from tests.support.daemon import Daemon, eventually
from tests.support.guests import output, processes, request, running, shell


def test_a_guest_that_is_killed_from_outside_is_lost(client):
    run = running(client, "exec sleep 60129")
    (pid,) = eventually(lambda: processes("60129"))
    os.kill(int(Path(f"/proc/{pid}/stat").read_text().split()[3]), signal.SIGKILL)
    assert client.runs.get(run.id, wait=60).outcome.ending == "lost"


@pytest.mark.slow
def test_a_runtime_that_hangs_meets_its_deadline():
    with Daemon() as daemon:
        runtime = daemon.write("crun", "#!/bin/sh\nexec sleep 60130\n")
        runtime.chmod(0o755)
        settings = "[scheduler]\nlease_seconds = 1\nstep_seconds = 0.5\nspare_sandboxes = 0"
        daemon.write("pinfold.toml", f'{settings}\n[sandbox]\nruntime = "{runtime}"')
        assert "deadline" in shell(daemon.start().client(), "true")[0].outcome.detail
        assert daemon.stop() == 0
        assert not processes("60130")


def test_a_second_daemon_on_one_state_directory_is_refused_and_disturbs_nothing(daemon, client):
    run = running(client)
    second = subprocess.run(daemon.command(), capture_output=True, text=True, cwd="/")
    assert (second.returncode, "Another daemon is using" in second.stderr) == (2, True)
    assert client.runs.get(run.id).state == "running"


class OnSmallDisk(Daemon):
    """Its data folder is a filesystem of 200 MB, in a mount namespace of its own."""

    def command(self):
        data = self.state_dir / "data"
        data.mkdir(exist_ok=True)
        mount = f'mount -t tmpfs -o size=200m,uid={self.account.uid} none {data} && exec "$@"'
        return ["unshare", "--mount", "--propagation=private", "sh", "-c", mount, "-", *super().command()]

    def fill(self):
        filler = Path(f"/proc/{self.process.pid}/root{self.state_dir}/data/filler")
        subprocess.run(["dd", "if=/dev/zero", f"of={filler}", "bs=64k"], capture_output=True)
        return filler


@pytest.mark.slow
@pytest.mark.parametrize("floor", [0, 16])
def test_a_full_disk_refuses_new_work_keeps_outcomes_and_recovers(floor):
    with OnSmallDisk(f"[sandbox]\nmin_free_mb = {floor}") as daemon:
        client = daemon.start().client()
        run = running(client, "sleep 1; seq 20000")
        filler = daemon.fill()
        for refused in (
            lambda: client.blobs.upload(b"x" * 200_000),
            lambda: client.runs.submit(request("x" * 50_000)),
        ):
            with pytest.raises(Problem, match="disk is full") as problem:
                refused()
            assert (problem.value.status, problem.value.code) == (507, "storage_unavailable")
        eventually(lambda: "waiting for the disk" in daemon.log())
        filler.unlink()
        assert client.runs.get(run.id, wait=60).outcome.exit_code == 0
        assert client.runs.log(run.id).split()[1:] == [b"%d" % n for n in range(1, 20001)]
        assert output(shell(client, "echo again")) == "again"
        assert len(client.runs.list().items) == 2


@pytest.mark.slow
def test_a_workspace_waits_for_room_on_a_full_disk():
    with OnSmallDisk("[sandbox]\nmin_free_mb = 0") as daemon:
        client = daemon.start().client()
        talk = Talk(client, published(client, verified_profile(client, release_of(SCRIPTED_AGENT))))
        talk.turn("open('work', 'wb').write(bytes(8 << 20))")
        filler = daemon.fill()
        os.truncate(filler, filler.stat().st_size - (4 << 20))
        with ThreadPoolExecutor() as pool:
            pool.submit(talk.close)
            eventually(lambda: "waiting for the disk, to save" in daemon.log())
            filler.unlink()
        assert client.runs.get(talk.id, wait=60).evidence[0].size_bytes > 8 << 20
