"""Short ways to run something in a sandbox."""

import os
import textwrap
from pathlib import Path

from tests.support.daemon import eventually

LITE = {"vcpu": 0.0625, "memory_mb": 256, "disk_mb": 2000}
#: Half a core, so that a guest which has work to do is not throttled for long.
QUICK = {"vcpu": 0.5}


def request(script, **fields):
    return {"kind": "command", "command": ["sh", "-c", script], **fields}


def shell(client, script, **fields):
    """The finished run, and its log as text."""
    run = client.runs.submit(request(script, **fields), wait=280)
    assert run.state == "finished"
    return run, client.runs.log(run.id).decode(errors="replace")


def python(client, source, **fields):
    files = [{"filename": "main.py", "text": textwrap.dedent(source)}]
    return shell(client, "exec python3 main.py", files=files, **fields)


def output(done):
    """The log of a run that must have succeeded."""
    run, log = done
    assert (run.outcome.ending, run.outcome.exit_code) == ("exited", 0), (run.outcome, log)
    return log.strip()


def running(client, script="sleep 600", **fields):
    """A run whose guest has started."""
    run = client.runs.submit(request(f"echo started; {script}", **fields))
    eventually(lambda: client.runs.log(run.id))
    return run


def processes(marker):
    """The host's ids of processes that have `marker` as an argument."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            if marker.encode() in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0"):
                found.append(int(pid))
        except OSError:
            continue
    return found
