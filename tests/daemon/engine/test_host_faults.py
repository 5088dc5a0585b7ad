"""Accepted work waits out a fault of the host. On a real daemon."""

import os
import shutil
import subprocess

import pytest

from tests.support.daemon import Daemon, eventually
from tests.support.guests import output, request, shell

pytestmark = pytest.mark.slow


def waits(client, run):
    """The reason, once the run waits for the host."""

    def look():
        found = client.runs.get(run.id)
        assert found.state != "finished", found.outcome
        return found.waiting_for and found.waiting_for.code == "host" and found.waiting_for.detail

    return eventually(look)


def ran_once(client, run):
    run = client.runs.get(run.id, wait=60)
    return [attempt.ending for attempt in run.attempts] == ["exited"] and run.outcome.exit_code == 0


def test_runs_wait_for_a_runtime_that_is_broken_and_for_descriptors():
    with Daemon() as daemon:
        broken = daemon.folder / "broken"
        script = f'#!/bin/sh\n[ -e {broken} ] && echo out of order >&2 && exit 1\nexec {shutil.which("crun")} "$@"\n'
        (runtime := daemon.write("crun", script)).chmod(0o755)
        daemon.write("pinfold.toml", f'[scheduler]\nspare_sandboxes = 0\n[sandbox]\nruntime = "{runtime}"')
        client = daemon.start().client()
        assert output(shell(client, "echo ran")) == "ran"

        broken.touch()
        queue = [client.runs.submit(request("true")) for _ in range(3)]
        assert all("can make no sandbox" in waits(client, run) for run in queue)
        assert "out of order" in daemon.log()
        broken.unlink()
        assert all(ran_once(client, run) for run in queue)

        def limit(descriptors):
            command = ("prlimit", f"--pid={daemon.worker_pid()}", f"--nofile={descriptors}:")
            subprocess.run(daemon.account.command(*command), check=True)

        worker = daemon.worker_pid()
        limit(min(set(range(1000)) - set(map(int, os.listdir(f"/proc/{worker}/fd")))))
        run = client.runs.submit(request("true"))
        assert "Too many open files" in waits(client, run)
        limit(1000)
        assert ran_once(client, run)
        assert daemon.worker_pid() == worker
