"""Accepted work waits out a fault of the host, or the daemon mends it. On a real daemon."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from pinfold.packages import package_request, read_package
from tests.support.daemon import Daemon, eventually
from tests.support.guests import QUICK, output, request, running, shell

pytestmark = pytest.mark.slow
ANSWER = "exec python3 -c 'import json; print(6 * 7)'"
LABELS = Path(__file__).parents[3] / "examples/checkers/labels"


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

        client.contracts.upload(package_request(read_package(LABELS), client.blobs.upload), wait=120)
        entrant = daemon.client(
            client.contracts.add_participant("labels", {"name": "a", "max_submissions": 1}).token
        )
        right = {
            "role": "predictions",
            "filename": "p.json",
            "text": (LABELS / "reference/labels.json").read_text(),
        }

        broken.touch()
        submission = entrant.verifications.submit({"contract": "labels", "artifacts": [right]})
        queue = [client.runs.submit(request("true")) for _ in range(3)]
        assert all("can make no sandbox" in waits(client, run) for run in queue)
        assert "out of order" in daemon.log()
        broken.unlink()
        assert all(ran_once(client, run) for run in queue)
        assert {stage.result for stage in entrant.verifications.get(submission.id, wait=60).stages} == {
            "verified"
        }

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


def test_deleted_layers_are_unpacked_again():
    with Daemon() as daemon:
        client, state = daemon.start().client(), daemon.state_dir
        assert output(shell(client, ANSWER, limits=QUICK)) == "42"

        victim = running(client, f"until [ -e go ]; do :; done; {ANSWER}", limits=QUICK)
        shutil.rmtree(state / "cache/layers")
        for workspace in (state / "scratch/sandboxes").glob("*.0"):
            (workspace / "go").touch()
        outcome = client.runs.get(victim.id, wait=60).outcome
        assert (outcome.ending, "layers were deleted" in outcome.detail) == ("lost", True)
        assert output(shell(client, ANSWER, limits=QUICK)) == "42"


@pytest.mark.system
def test_a_built_in_image_is_packed_again_under_a_daemon_and_at_its_start():
    with Daemon() as daemon:
        client, state = daemon.start().client(), daemon.state_dir
        assert output(shell(client, ANSWER, limits=QUICK)) == "42"
        for folder in (state / "cache/layers").glob("*/usr"):
            shutil.rmtree(folder)
        shutil.rmtree(state / "data/images")
        assert output(shell(client, ANSWER, limits=QUICK)) == "42"

        assert daemon.stop() == 0
        for folder in ("cache", "data/images"):
            shutil.rmtree(state / folder)
        assert output(shell(daemon.start().client(), ANSWER, limits=QUICK)) == "42"


@pytest.mark.parametrize(
    "work", [{"command": ["true"]}, {"steps": [{"command": ["true"]}]}], ids=["one", "steps"]
)
def test_a_run_waits_if_its_sandbox_is_ready_and_the_host_has_no_process_left(start_daemon, work):
    daemon = start_daemon()
    client, body = daemon.client(), {"kind": "command", **work}
    client.runs.submit(body, wait=60)
    eventually(lambda: b'pinfold_sandboxes{state="spare"} 2' in client.host.metrics())
    [limit] = daemon.cgroup("pids").glob("pinfold-*/pids.max")
    limit.write_text("1")
    run = client.runs.submit(body)
    assert waits(client, run)
    limit.write_text("max")
    assert ran_once(client, run)
